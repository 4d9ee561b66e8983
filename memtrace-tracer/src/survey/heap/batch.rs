//! One filling of a sweep's buffer: the pieces that it has room for, and the pointers in them.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::blocks::{BlockId, Blocks, Cell};
use super::failure::Result;
use crate::survey::pages::Pages;

const BUFFER_WORDS: usize = 16 << 10;
/// The first piece of a range has at least this many words, if the range has.
pub(super) const HEAD_WORDS: usize = 8;
/// A read begins at a cache line, both in the target and in the buffer. `Window` gives the reason.
const LINE_WORDS: usize = 8;
/// Reading through a gap of this size costs about as much as a second system call.
const MAX_GAP_BYTES: u64 = 2048;
/// Some programs keep a tag in the bits of a pointer above these.
const ADDRESS_MASK: u64 = (1 << 48) - 1;

/// A word that holds an address in the heap, or close to it.
#[derive(Clone, Copy)]
pub(super) struct Pointer {
    /// Where the word lies.
    pub(super) place: u64,
    pub(super) address: u64,
    /// `None` for a *loose* pointer, whose address is in no block of the table. It may be free, or in a newer block.
    pub(super) target: Option<BlockId>,
}

/// One range, or a part of a long one.
pub(super) struct Piece<'a, T> {
    pub(super) tag: T,
    pub(super) start: u64,
    pub(super) words: &'a [u64],
    pub(super) pointers: &'a [Pointer],
    pub(super) is_first: bool,
    pub(super) is_last: bool,
}

impl<T> Piece<'_, T> {
    pub(super) fn targets(&self) -> impl Iterator<Item = BlockId> {
        self.pointers.iter().filter_map(|pointer| pointer.target)
    }

    /// The digests of a range's pieces add up to the same wherever the range is cut, and zeros add nothing.
    pub(super) fn digest(&self) -> u16 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let factors = (self.start / 4 + 1..).step_by(2).map(|odd| odd.wrapping_mul(ODD));
        let terms = self.words.iter().zip(factors).map(|(word, it)| word.wrapping_mul(it) >> 48);
        terms.sum::<u64>() as u16
    }
}

#[repr(align(64))]
struct Buffer([u64; BUFFER_WORDS]);

/// A piece that has its place in the buffer.
struct Slot<T> {
    tag: T,
    start: u64,
    words: Range<usize>,
    is_first: bool,
    is_last: bool,
    /// How many of the batch's candidates lie in this piece and in those before it.
    candidates: usize,
}

/// A word that may be a pointer, since its zone has blocks.
struct Candidate {
    place: u64,
    word: u64,
    cell_index: usize,
    cell: Cell,
}

pub(super) struct Batch<'a, T> {
    pages: &'a Pages,
    blocks: &'a Blocks,
    sieve: Option<&'a FixedBitSet>,
    buffer: Box<Buffer>,
    slots: Vec<Slot<T>>,
    /// The addresses that the next read will fetch, and where in the buffer they will go.
    run: Range<u64>,
    run_index: usize,
    candidates: Vec<Candidate>,
    pointers: Vec<Pointer>,
}

impl<'a, T: Copy> Batch<'a, T> {
    pub(super) fn new(
        pages: &'a Pages,
        blocks: &'a Blocks,
        sieve: Option<&'a FixedBitSet>,
    ) -> Self {
        let (slots, run, run_index, candidates, pointers) = Default::default();
        let buffer = Box::new(Buffer([0; _]));
        Self { pages, blocks, sieve, buffer, slots, run, run_index, candidates, pointers }
    }

    /// Makes room for as much of `range` as fits, and returns where that ends. `None` if the buffer is full.
    #[inline]
    pub(super) fn add(&mut self, tag: T, range: Range<u64>, is_first: bool) -> Option<u64> {
        if range.start.wrapping_sub(self.run.end) > MAX_GAP_BYTES || self.run.is_empty() {
            self.read_run();
            let line = range.start - range.start % (8 * LINE_WORDS as u64);
            self.run = line..line;
        }
        let index = self.run_index + (range.start - self.run.start) as usize / 8;
        let room = BUFFER_WORDS.checked_sub(index).filter(|&room| room >= HEAD_WORDS)?;
        let count = room.min((range.end - range.start) as usize / 8);
        self.run.end = range.start + 8 * count as u64;
        let (words, is_last) = (index..index + count, self.run.end == range.end);
        self.slots.push(Slot { tag, start: range.start, words, is_first, is_last, candidates: 0 });
        Some(self.run.end)
    }

    fn read_run(&mut self) {
        let run = std::mem::take(&mut self.run);
        let words = self.run_index..self.run_index + (run.end - run.start) as usize / 8;
        self.run_index = words.end.next_multiple_of(LINE_WORDS);
        self.pages.fill(run.start, &mut self.buffer.0[words]);
    }

    /// Hands each piece to `visit`, and empties the buffer.
    pub(super) fn flush(
        &mut self,
        visit: &mut impl FnMut(Piece<'_, T>) -> Result<()>,
    ) -> Result<()> {
        self.read_run();
        self.run_index = 0;
        self.find_candidates();
        let mut done = 0;
        for Slot { tag, start, words, is_first, is_last, candidates } in self.slots.drain(..) {
            self.pointers.clear();
            for &Candidate { place, word, cell, .. } in &self.candidates[done..candidates] {
                let address = word & ADDRESS_MASK;
                let hit = self.blocks.find(cell, address);
                // Random bits would often pass for a tagged pointer, so one must point at a block's start.
                let is_tagged = || address.is_multiple_of(8) && hit.is_some_and(|it| it.is_start);
                if word == address || is_tagged() {
                    self.pointers.push(Pointer { place, address, target: hit.map(|it| it.block) });
                }
            }
            done = candidates;
            let (words, pointers) = (&self.buffer.0[words], &self.pointers);
            visit(Piece { tag, start, words, pointers, is_first, is_last })?;
        }
        Ok(())
    }

    /// Each lookup misses the cache twice. In tight loops of their own, many such misses overlap.
    fn find_candidates(&mut self) {
        self.candidates.clear();
        for slot in &mut self.slots {
            for (index, &word) in self.buffer.0[slot.words.clone()].iter().enumerate() {
                if let Some(cell_index) = self.blocks.cell_index(word & ADDRESS_MASK)
                    && self.sieve.is_none_or(|sieve| sieve[cell_index])
                {
                    let (place, cell) = (slot.start + 8 * index as u64, Cell::default());
                    self.candidates.push(Candidate { place, word, cell_index, cell });
                }
            }
            slot.candidates = self.candidates.len();
        }
        self.candidates.iter_mut().for_each(|it| it.cell = self.blocks.cell(it.cell_index));
        let touched = self.candidates.iter().map(|it| self.blocks.touch(it.cell, it.word));
        std::hint::black_box(touched.fold(0, u32::wrapping_add));
    }
}
