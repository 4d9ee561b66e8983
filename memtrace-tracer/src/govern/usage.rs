//! What tracing has cost a process, as running totals and over the last second.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The cost of continuous tracing is judged over this long.
pub(super) const WINDOW: Duration = Duration::from_secs(1);

/// A trace's running totals, at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) at: Instant,
    /// The process's CPU time, including what tracing added.
    pub(crate) cpu: Duration,
    pub(crate) added: Duration,
    pub(crate) hits: u64,
    /// The number of recorded blocks that are live.
    pub(crate) blocks: u64,
}

impl Usage {
    /// The CPU time added since `earlier`, as a share of the process's own, or of one core if it
    /// used less. A time shorter than `least` counts as that long.
    pub(super) fn overhead(&self, earlier: &Self, least: Duration) -> f64 {
        let added = self.added.saturating_sub(earlier.added);
        let own = self.cpu.saturating_sub(earlier.cpu + added);
        added.div_duration_f64(own.max(self.at - earlier.at).max(least))
    }

    pub(super) fn hits_per_second(&self, earlier: &Self) -> f64 {
        self.hits.saturating_sub(earlier.hits) as f64
            / (self.at - earlier.at).max(WINDOW).as_secs_f64()
    }
}

/// The readings of the last second, and the one before them.
pub(super) struct Window(VecDeque<Usage>);

impl Window {
    pub(super) fn new(first: Usage) -> Self {
        Self([first].into())
    }

    /// Takes in a reading, and returns the one to compare it with.
    pub(super) fn advance(&mut self, now: Usage) -> Usage {
        while self.0.get(1).is_some_and(|second| now.at - second.at >= WINDOW) {
            self.0.pop_front();
        }
        self.0.push_back(now);
        self.0[0]
    }
}
