//! Reads many ranges of a process's memory in pieces, and finds the pointers in them.

use std::cell::Cell;
use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::batch::{Batch, Piece};
use super::blocks::Blocks;
use super::failure::Result;
use super::pulse::Pulse;
use super::scan::Target;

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
        let pages = self.target.pages()?;
        let mut batch = Batch::new(&pages, self.blocks, self.sieve);
        for (tag, range) in ranges {
            let (first, end) = (range.start.next_multiple_of(8), range.end / 8 * 8);
            let mut start = first;
            while start < end {
                let Some(until) = batch.add(tag, start..end, start == first) else {
                    batch.flush(&mut visit)?;
                    continue;
                };
                self.pulse.advance(until - start)?;
                // A range may reserve terabytes, so what is not resident is passed over, up to the last word.
                let resident = || pages.map().first_present(until..end).unwrap_or(end - 8);
                start = if until < end { resident() } else { end };
            }
        }
        batch.flush(&mut visit)?;
        self.is_partial.update(|was| was || pages.fuel().is_spent());
        Ok(())
    }
}
