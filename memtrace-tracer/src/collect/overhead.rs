//! What tracing costs a process.

use std::time::{Duration, Instant};

/// A shorter time is not judged: one page fault would swing it.
const MIN_WINDOW: Duration = Duration::from_millis(500);

pub(super) struct Meter {
    window_start: Instant,
    cpu_at_start: Duration,
    added: Duration,
    hits: u64,
    pub(super) last: Reading,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Reading {
    /// The added CPU time, as a share of the process's own, or of one core if it uses less.
    pub(super) share: f64,
    pub(super) hits_per_second: f64,
}

impl Meter {
    pub(super) fn new(process_cpu: Duration) -> Self {
        Self {
            window_start: Instant::now(),
            cpu_at_start: process_cpu,
            added: Duration::ZERO,
            hits: 0,
            last: Reading::default(),
        }
    }

    /// Returns whether there is a new reading.
    pub(super) fn add(
        &mut self,
        added: Duration,
        hits: u64,
        process_cpu: Option<Duration>,
    ) -> bool {
        self.added += added;
        self.hits += hits;
        let elapsed = self.window_start.elapsed();
        let Some(process_cpu) = process_cpu.filter(|_| elapsed >= MIN_WINDOW) else {
            return false;
        };
        // The kernel charges the probes to the process, so its own time is what remains.
        let own = process_cpu.saturating_sub(self.cpu_at_start + self.added);
        let last = Reading {
            share: self.added.div_duration_f64(own.max(elapsed)),
            hits_per_second: self.hits as f64 / elapsed.as_secs_f64(),
        };
        *self = Self { last, ..Self::new(process_cpu) };
        true
    }
}
