//! Which of a process's pages are resident, from `/proc/PID/pagemap`.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use foldhash::HashMap;

use super::fuel::Fuel;
use crate::target::page_bytes;

/// The bits of an entry, from the kernel's `Documentation/admin-guide/mm/pagemap.rst`.
pub(super) const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
/// A guard page of `MADV_GUARD_INSTALL` has the bit for swap too.
const GUARD: u64 = 1 << 58;
const EXCLUSIVE: u64 = 1 << 56;
const FRAME: u64 = (1 << 55) - 1;

/// Entries are read for this many pages at a time, which is one page table.
const BLOCK_PAGES: u64 = 512;

type Bitmap = [u64; BLOCK_PAGES as usize / 64];

#[derive(Clone, Copy, Default)]
struct Block {
    present: Bitmap,
    exclusive: Bitmap,
    swapped: Bitmap,
}

/// The pages of some range.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PageCount {
    /// Resident, and mapped nowhere else.
    pub(super) exclusive: u64,
    /// Also mapped elsewhere. That includes the kernel's page of zeros, which is not resident memory.
    pub(super) shared: u64,
    pub(super) swapped: u64,
}

/// Each block is read once, so all who ask get the same picture.
pub(super) struct Pagemap {
    file: File,
    page_bytes: u64,
    /// Only the blocks that have a page are kept, since a reservation may span terabytes.
    blocks: RefCell<HashMap<u64, Block>>,
    last: RefCell<(Option<u64>, Block)>,
    fuel: Fuel,
}

fn is_set(bitmap: &Bitmap, page: u64) -> bool {
    bitmap[(page % BLOCK_PAGES / 64) as usize] >> (page % 64) & 1 != 0
}

impl Pagemap {
    pub(super) fn new(file: File, fuel: Fuel) -> Self {
        Self {
            file,
            page_bytes: page_bytes(),
            blocks: RefCell::default(),
            last: RefCell::default(),
            fuel,
        }
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    pub(super) fn fuel(&self) -> &Fuel {
        &self.fuel
    }

    fn page_of(&self, address: u64) -> u64 {
        address >> self.page_bytes.trailing_zeros()
    }

    fn pages_of(&self, range: &Range<u64>) -> Range<u64> {
        self.page_of(range.start)..range.end.div_ceil(self.page_bytes)
    }

    /// The entries of one block. They are all zero where the process has nothing.
    fn entries(&self, number: u64) -> [u64; BLOCK_PAGES as usize] {
        let mut entries = [0; _];
        if self.fuel.spend(1) {
            let _ =
                self.file.read_at(bytemuck::bytes_of_mut(&mut entries), number * BLOCK_PAGES * 8);
        }
        entries
    }

    fn with_block<T>(&self, page: u64, look: impl FnOnce(&Block) -> T) -> T {
        let (number, mut last) = (page / BLOCK_PAGES, self.last.borrow_mut());
        if last.0 != Some(number) {
            let known = self.blocks.borrow().get(&number).copied();
            *last = (Some(number), known.unwrap_or_else(|| self.read_block(number)));
        }
        look(&last.1)
    }

    fn read_block(&self, number: u64) -> Block {
        let (entries, mut block) = (self.entries(number), Block::default());
        if entries.iter().fold(0, |all, entry| all | entry) & (PRESENT | SWAPPED) == 0 {
            return block;
        }
        for (page, entry) in entries.into_iter().enumerate() {
            let bit = |mask: u64, wanted: u64| u64::from(entry & mask == wanted) << (page % 64);
            block.present[page / 64] |= bit(PRESENT, PRESENT);
            block.exclusive[page / 64] |= bit(PRESENT | EXCLUSIVE, PRESENT | EXCLUSIVE);
            block.swapped[page / 64] |= bit(SWAPPED | GUARD, SWAPPED);
        }
        // A process can scatter its pages so that each needs a block, and blocks take memory.
        self.fuel.spend(16);
        self.blocks.borrow_mut().insert(number, block);
        block
    }

    pub(super) fn is_present(&self, address: u64) -> bool {
        let page = self.page_of(address);
        self.with_block(page, |block| is_set(&block.present, page))
    }

    /// Calls `visit` with each word of the bitmaps that covers some of these pages, and their mask in it.
    fn each_word(&self, pages: Range<u64>, mut visit: impl FnMut(&Block, usize, u64)) {
        let mut page = pages.start;
        while page < pages.end && !self.fuel.is_spent() {
            let count = (64 - page % 64).min(pages.end - page);
            let mask = (u64::MAX >> (64 - count)) << (page % 64);
            self.with_block(page, |block| visit(block, (page % BLOCK_PAGES / 64) as usize, mask));
            page += count;
        }
    }

    /// Counts the pages that `range` touches.
    pub(super) fn count(&self, range: Range<u64>) -> PageCount {
        let mut count = PageCount::default();
        self.each_word(self.pages_of(&range), |block, word, mask| {
            let ones = |bits: u64| u64::from((bits & mask).count_ones());
            count.exclusive += ones(block.exclusive[word]);
            count.shared += ones(block.present[word] & !block.exclusive[word]);
            count.swapped += ones(block.swapped[word]);
        });
        count
    }

    /// How many of the bytes of `range` lie in resident pages.
    pub(super) fn resident_bytes(&self, range: Range<u64>) -> u64 {
        if range.is_empty() {
            return 0;
        }
        let (pages, mut present) = (self.pages_of(&range), 0);
        self.each_word(pages.clone(), |block, word, mask| {
            present += u64::from((block.present[word] & mask).count_ones());
        });
        let is_present = |page: u64| self.with_block(page, |block| is_set(&block.present, page));
        let before = u64::from(is_present(pages.start)) * (range.start % self.page_bytes);
        let after =
            u64::from(is_present(pages.end - 1)) * (range.end.wrapping_neg() % self.page_bytes);
        (present * self.page_bytes).saturating_sub(before + after)
    }

    /// The first resident address in `range`.
    pub(super) fn first_present(&self, range: Range<u64>) -> Option<u64> {
        let pages = self.pages_of(&range);
        let mut page = pages.start;
        while page < pages.end && !self.fuel.is_spent() {
            let word = (page % BLOCK_PAGES / 64) as usize;
            match self.with_block(page, |block| block.present[word] >> (page % 64)) {
                0 => page += 64 - page % 64,
                bits => {
                    let found =
                        (page + u64::from(bits.trailing_zeros())).checked_mul(self.page_bytes)?;
                    return Some(found.max(range.start)).filter(|found| range.contains(found));
                }
            }
        }
        None
    }

    /// The physical frame of each resident page in `range`. They are all 0 without `CAP_SYS_ADMIN`.
    pub(super) fn frames(&self, range: Range<u64>) -> impl Iterator<Item = u64> {
        let pages = self.pages_of(&range);
        let blocks = pages.start / BLOCK_PAGES..pages.end.div_ceil(BLOCK_PAGES);
        blocks.take_while(|_| !self.fuel.is_spent()).flat_map(move |number| {
            let pages = pages.clone();
            let entries = self.entries(number).into_iter().zip(number * BLOCK_PAGES..);
            entries
                .filter(move |(entry, page)| pages.contains(page) && entry & PRESENT != 0)
                .map(|(entry, _)| entry & FRAME)
        })
    }
}
