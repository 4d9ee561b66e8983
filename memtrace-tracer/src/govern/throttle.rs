//! Thins one kind of sample while it costs too much, and only for its own cost.

use std::time::Duration;

use super::usage::{Stretch, Usage, WINDOW};
use crate::model::Budget;

/// Throttling begins a little short of the budget, since the costs are estimates.
const MARGIN: f64 = 0.8;
/// A source that takes less than this share of the budget is not to blame.
const BLAME: f64 = 0.25;
/// A throttled source is held near this share of the budget, so that all four fit even at one and a
/// half times that.
const AIM: f64 = 0.16;
/// The level changes by at most this factor at once.
const MAX_FACTOR: f64 = 64.0;

/// What can be made cheaper by sampling it less.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// The level is the least number of bytes between a gate's samples.
    Gate,
    /// The level is the mean number of bytes between the mapping calls that are reported.
    Mappings,
    /// The level is how many of the usual samples each one stands for.
    CpuSamples,
    /// The level is 1 while the timers of CPU samples are off. A longer period would save them nothing.
    CpuTimers,
}

impl Source {
    fn cost(self, stretch: &Stretch) -> Duration {
        match self {
            Self::Gate => stretch.costs.heap,
            Self::Mappings => stretch.costs.mappings,
            Self::CpuSamples => stretch.costs.cpu_samples,
            Self::CpuTimers => stretch.switching,
        }
    }

    /// The least level that saves anything, and the greatest that can be carried out.
    fn limits(self) -> (u64, u64) {
        match self {
            Self::Gate => (1 << 10, memtrace_common::sampling::MAX_INTERVAL),
            Self::Mappings => (8 << 10, 1 << 44),
            Self::CpuSamples => (2, 10_000),
            Self::CpuTimers => (1, 1),
        }
    }
}

pub(super) struct Throttle {
    source: Source,
    /// This is 0 while the source is not throttled.
    level: u64,
    /// The cost is judged from this reading on, since the level may have been another before it.
    since: Usage,
}

impl Throttle {
    pub(super) fn new(source: Source, first: Usage) -> Self {
        Self { source, level: 0, since: first }
    }

    pub(super) fn source(&self) -> Source {
        self.source
    }

    pub(super) fn level(&self) -> u64 {
        self.level
    }

    /// Takes in a reading, with the `last_second` up to it. `in_force` is the level at which the source
    /// is sampled anyway. Returns whether the level has changed.
    pub(super) fn adjust(
        &mut self,
        now: Usage,
        last_second: &Stretch,
        in_force: u64,
        Budget(budget): Budget,
    ) -> bool {
        let (least, most) = self.source.limits();
        let excess = |stretch: &Stretch| stretch.share(self.source.cost(stretch)) / (budget * AIM);
        let tighter = |excess: f64| {
            let level = self.level.max(in_force).max(least / 2) as f64 * excess.min(MAX_FACTOR);
            (level as u64).clamp(least, most)
        };
        let is_due = now.at - self.since.at >= WINDOW;
        let level = match self.level {
            0 if last_second.overhead() > budget * MARGIN && excess(last_second) > BLAME / AIM => {
                tighter(excess(last_second))
            }
            0 => 0,
            level => match excess(&now.since(&self.since, WINDOW / 4)) {
                excess @ 1.5.. => tighter(excess),
                excess @ ..0.5 if is_due => {
                    let level = (level as f64 * excess.max(1.0 / MAX_FACTOR)) as u64;
                    if level < least { 0 } else { level }
                }
                _ => level,
            },
        };
        if is_due || level != self.level {
            self.since = now;
        }
        std::mem::replace(&mut self.level, level) != level
    }
}
