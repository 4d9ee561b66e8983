//! The periods into which one trace's history is divided.

use std::ops::Range;

use memtrace_common::period::period_of;

use crate::time::Tick;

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
            start..start.saturating_add(width)
        };
        match unfolded(tick) {
            period if period.start < self.horizon => 0..unfolded(self.horizon - 1).end,
            period => period,
        }
    }

    pub(crate) fn floor(self, tick: Tick) -> Tick {
        self.period(tick).start
    }

    pub(crate) fn ceiling(self, tick: Tick) -> Tick {
        tick.checked_sub(1).map_or(0, |before| self.period(before).end)
    }
}
