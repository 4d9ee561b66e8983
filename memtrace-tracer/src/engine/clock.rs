//! Notices when the wall clock, by which history is kept, is set or leaps over a suspend.

use std::time::Instant;

use memtrace_profile::time::{self, UnixMs};

/// Ticks ride out a step that is smaller than this.
const TOLERANCE_MS: u64 = 2000;

pub(super) struct WallClock {
    read_at: Instant,
    last: UnixMs,
}

impl WallClock {
    pub(super) fn new() -> Self {
        Self { read_at: Instant::now(), last: time::now() }
    }

    /// By how many milliseconds the wall clock has stepped since the last call, if it has.
    pub(super) fn step(&mut self) -> Option<i64> {
        let expected = self.last + self.read_at.elapsed().as_millis() as u64;
        *self = Self::new();
        (self.last.abs_diff(expected) > TOLERANCE_MS)
            .then(|| self.last.wrapping_sub(expected) as i64)
    }
}
