//! Cuts a filled buffer into the pieces of a sweep, and finds the pointers in them.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use crate::survey::heap::failure::Result;
use crate::survey::heap::table::blocks::{BlockId, Blocks, Cell};

/// Some programs keep a tag in the bits of a pointer above these.
const ADDRESS_MASK: u64 = (1 << 48) - 1;

/// A word that holds an address in the heap, or close to it.
#[derive(Clone, Copy)]
pub(in crate::survey) struct Pointer {
    /// Where the word lies.
    pub(in crate::survey) place: u64,
    pub(in crate::survey) address: u64,
    /// `None` for a *loose* pointer, whose address is in no block of the table. It may be free, or in a newer block.
    pub(in crate::survey) target: Option<BlockId>,
}

/// One range, or a part of a long one.
pub(in crate::survey) struct Piece<'a, T> {
    pub(in crate::survey) tag: T,
    pub(in crate::survey) start: u64,
    pub(in crate::survey) words: &'a [u64],
    pub(in crate::survey) pointers: &'a [Pointer],
    pub(in crate::survey) is_first: bool,
    pub(in crate::survey) is_last: bool,
}

impl<T> Piece<'_, T> {
    pub(in crate::survey) fn targets(&self) -> impl Iterator<Item = BlockId> {
        self.pointers.iter().filter_map(|pointer| pointer.target)
    }

    /// The digests of a range's pieces add up to the same wherever the range is cut, and zeros add nothing.
    pub(in crate::survey) fn digest(&self) -> u16 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let factors = (self.start / 4 + 1..).step_by(2).map(|odd| odd.wrapping_mul(ODD));
        let terms = self.words.iter().zip(factors).map(|(word, it)| word.wrapping_mul(it) >> 48);
        terms.sum::<u64>() as u16
    }
}

/// A piece that has its place in a buffer.
pub(super) struct Slot<T> {
    pub(in crate::survey) tag: T,
    pub(in crate::survey) start: u64,
    pub(in crate::survey) words: Range<usize>,
    pub(in crate::survey) is_first: bool,
    pub(in crate::survey) is_last: bool,
}

/// A word that may be a pointer, since its zone has blocks.
struct Candidate {
    /// Its index in the buffer.
    index: usize,
    word: u64,
    cell_index: usize,
    cell: Cell,
}

pub(super) struct Cutter<'a> {
    blocks: &'a Blocks,
    sieve: Option<&'a FixedBitSet>,
    candidates: Vec<Candidate>,
    pointers: Vec<Pointer>,
}

impl<'a> Cutter<'a> {
    pub(in crate::survey) fn new(blocks: &'a Blocks, sieve: Option<&'a FixedBitSet>) -> Self {
        Self { blocks, sieve, candidates: Vec::new(), pointers: Vec::new() }
    }

    /// Hands the piece in each of the `slots` to `visit`.
    pub(in crate::survey) fn cut<T: Copy>(
        &mut self,
        buffer: &[u64],
        slots: &[Slot<T>],
        visit: &mut impl FnMut(Piece<'_, T>) -> Result<()>,
    ) -> Result<()> {
        self.find_candidates(buffer, slots);
        let mut candidates = self.candidates.iter().peekable();
        for &Slot { tag, start, ref words, is_first, is_last } in slots {
            self.pointers.clear();
            while let Some(&Candidate { index, word, cell, .. }) =
                candidates.next_if(|it| it.index < words.end)
            {
                let (place, address) =
                    (start + 8 * (index - words.start) as u64, word & ADDRESS_MASK);
                let hit = self.blocks.find(cell, address);
                // Random bits would often pass for a tagged pointer, so one must point at a block's start.
                let is_tagged = || address.is_multiple_of(8) && hit.is_some_and(|it| it.is_start);
                if word == address || is_tagged() {
                    self.pointers.push(Pointer { place, address, target: hit.map(|it| it.block) });
                }
            }
            let (words, pointers) = (&buffer[words.clone()], &self.pointers);
            visit(Piece { tag, start, words, pointers, is_first, is_last })?;
        }
        Ok(())
    }

    /// Each lookup misses the cache twice. In tight loops of their own, many such misses overlap.
    fn find_candidates<T>(&mut self, buffer: &[u64], slots: &[Slot<T>]) {
        self.candidates.clear();
        for Slot { words, .. } in slots {
            for (index, &word) in words.clone().zip(&buffer[words.clone()]) {
                if let Some(cell_index) = self.blocks.cell_index(word & ADDRESS_MASK)
                    && self.sieve.is_none_or(|sieve| sieve[cell_index])
                {
                    self.candidates.push(Candidate {
                        index,
                        word,
                        cell_index,
                        cell: Cell::default(),
                    });
                }
            }
        }
        self.candidates.iter_mut().for_each(|it| it.cell = self.blocks.cell(it.cell_index));
        let touched = self.candidates.iter().map(|it| self.blocks.touch(it.cell, it.word));
        std::hint::black_box(touched.fold(0, u32::wrapping_add));
    }
}
