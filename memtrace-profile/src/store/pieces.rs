//! Reads a long row piece by piece.
//!
//! A checkpoint can take tens of megabytes, of which a query on recent history needs only the start.

use crate::Result;

const PIECE_BYTES: usize = 64 << 10;

/// `read_at` fills a buffer with the row's bytes from an offset on.
pub(crate) struct Pieces<F> {
    read_at: F,
    /// The offsets of the bytes that have not been read yet.
    unread: std::ops::Range<usize>,
    buffer: Vec<u8>,
    /// How much of the buffer has been parsed.
    parsed: usize,
}

impl<F: FnMut(&mut [u8], usize) -> Result<()>> Pieces<F> {
    pub(crate) fn new(length: usize, read_at: F) -> Self {
        Self { read_at, unread: 0..length, buffer: Vec::new(), parsed: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unread.is_empty() && self.parsed == self.buffer.len()
    }

    /// Lets `parser` take what it wants off the front of the row. It sees at least `wanted` bytes, or
    /// else all that are left.
    pub(super) fn parse<T>(
        &mut self,
        wanted: usize,
        parser: impl FnOnce(&mut &[u8]) -> T,
    ) -> Result<T> {
        let left = self.buffer.len() - self.parsed;
        if left < wanted && !self.unread.is_empty() {
            let more = self.unread.len().min(PIECE_BYTES.max(wanted));
            self.buffer.drain(..std::mem::take(&mut self.parsed));
            self.buffer.reserve_exact(more);
            self.buffer.resize(left + more, 0);
            (self.read_at)(&mut self.buffer[left..], self.unread.start)?;
            self.unread.start += more;
        }
        let mut rest = &self.buffer[self.parsed..];
        let outcome = parser(&mut rest);
        self.parsed = self.buffer.len() - rest.len();
        Ok(outcome)
    }
}

/// The pieces of a row that is in memory already.
#[cfg(any(test, feature = "fuzz"))]
pub(crate) fn of_slice(row: &[u8]) -> Pieces<impl FnMut(&mut [u8], usize) -> Result<()>> {
    Pieces::new(row.len(), |buffer: &mut [u8], offset| {
        buffer.copy_from_slice(&row[offset..][..buffer.len()]);
        Ok(())
    })
}
