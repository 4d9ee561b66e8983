//! Reads many ranges of a process's memory in pieces, and finds the pointers in them.

pub(super) mod buffer;
pub(super) mod pieces;

use std::cell::Cell;
use std::ops::Range;

use fixedbitset::FixedBitSet;

use self::buffer::Buffer;
use self::pieces::{Cutter, Piece, Slot};
use crate::survey::heap::failure::Result;
use crate::survey::heap::pulse::Pulse;
use crate::survey::heap::scan::Target;
use crate::survey::heap::table::blocks::Blocks;

/// What every step of a scan works with.
#[derive(Clone, Copy)]
pub(super) struct Sweeper<'a> {
    pub(super) target: &'a dyn Target,
    pub(super) pulse: &'a Pulse<'a>,
    pub(super) blocks: &'a Blocks,
    /// If there is a sieve, only the pointers into these cells of the table are wanted.
    pub(super) sieve: Option<&'a FixedBitSet>,
    /// This is set once a sweep has run out of fuel, and so has taken some memory for zeros.
    pub(super) is_partial: &'a Cell<bool>,
}

impl Sweeper<'_> {
    /// Calls `visit` for each piece of each of the `ranges`, in order. It is fastest if those ascend.
    pub(super) fn sweep<T: Copy>(
        self,
        ranges: impl Iterator<Item = (T, Range<u64>)>,
        mut visit: impl FnMut(Piece<'_, T>) -> Result<()>,
    ) -> Result<()> {
        let (pages, mut cutter) = (self.target.pages()?, Cutter::new(self.blocks, self.sieve));
        let (mut buffer, mut slots) = (Buffer::new(), Vec::new());
        let mut flush = |buffer: &mut Buffer, slots: &mut Vec<Slot<T>>| {
            cutter.cut(buffer.fill(&pages), slots, &mut visit).map(|()| slots.clear())
        };
        for (tag, range) in ranges {
            let (first, end) = (range.start.next_multiple_of(8), range.end / 8 * 8);
            let mut start = first;
            while start < end {
                let Some(words) = buffer.plan(start..end) else {
                    flush(&mut buffer, &mut slots)?;
                    continue;
                };
                let until = start + 8 * words.len() as u64;
                slots.push(Slot {
                    tag,
                    start,
                    words,
                    is_first: start == first,
                    is_last: until == end,
                });
                self.pulse.advance(until - start)?;
                // A range may reserve terabytes, so what is not resident is passed over, up to the last word.
                let resident = || pages.map().first_present(until..end).unwrap_or(end - 8);
                start = if until < end { resident() } else { end };
            }
        }
        flush(&mut buffer, &mut slots)?;
        self.is_partial.update(|was| was || pages.fuel().is_spent());
        Ok(())
    }
}
