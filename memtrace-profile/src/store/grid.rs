//! The periods into which one trace's history is divided.

use std::ops::Range;

use crate::time::{Tick, period_of};

/// A trace ages only while it runs, so the last minutes before a crash keep every second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub(crate) last: Tick,
    /// Every period that starts before this has been folded into one, the baseline.
    pub(crate) horizon: Tick,
}

impl Grid {
    pub(crate) fn period(self, tick: Tick) -> Range<Tick> {
        let unfolded = |tick| {
            let (start, width) = period_of(tick, self.last);
            start..start + width
        };
        match unfolded(tick) {
            period if period.start < self.horizon => Tick::MIN..unfolded(self.horizon - 1).end,
            period => period,
        }
    }

    pub(crate) fn floor(self, tick: Tick) -> Tick {
        self.period(tick).start
    }

    pub(crate) fn ceiling(self, tick: Tick) -> Tick {
        if tick == Tick::MIN { tick } else { self.period(tick - 1).end }
    }
}
