//! A buffer that slides over a process's memory, for a walk that goes through it in order.

use super::pages::Pages;
use crate::target::page_bytes;

const MAX_BYTES: u64 = 128 << 10;

/// The kernel copies each page twice, by way of a page of its own. Some of AMD's processors make such a copy
/// several times slower if its two ends are aligned almost alike, so the buffer is aligned to a cache line.
#[repr(align(64))]
struct Aligned([u64; MAX_BYTES as usize / 8]);

pub(super) struct Window<'a> {
    pages: &'a Pages,
    buffer: Box<Aligned>,
    /// The address of the buffer's first word, and the number of words that have been read.
    start: u64,
    length: usize,
}

impl<'a> Window<'a> {
    pub(super) fn new(pages: &'a Pages) -> Self {
        Self { pages, buffer: Box::new(Aligned([0; _])), start: 0, length: 0 }
    }

    /// The two words at `address`. If they have to be read, so are up to `ahead` bytes after them.
    #[inline]
    pub(super) fn pair(&mut self, address: u64, ahead: u64) -> [u64; 2] {
        let index = (address.wrapping_sub(self.start) / 8) as usize;
        match self.buffer.0[..self.length].get(index..index + 2) {
            Some(&[first, second]) => [first, second],
            _ => self.slide(address, ahead),
        }
    }

    #[cold]
    fn slide(&mut self, address: u64, ahead: u64) -> [u64; 2] {
        let lead = if ahead > page_bytes() { address % page_bytes() / 8 * 8 } else { 0 };
        (self.start, self.length) =
            (address - lead, (lead + ahead.max(16)).min(MAX_BYTES) as usize / 8);
        self.pages.fill(self.start, &mut self.buffer.0[..self.length]);
        let index = lead as usize / 8;
        [self.buffer.0[index], self.buffer.0[index + 1]]
    }
}
