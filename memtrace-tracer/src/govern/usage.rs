//! What tracing has cost a process, as running totals and over a stretch of time.

use std::collections::VecDeque;
use std::ops::Add;
use std::time::{Duration, Instant};

/// The cost of continuous tracing is judged over this long.
pub(super) const WINDOW: Duration = Duration::from_secs(1);

/// The CPU time that tracing has added, by what it was for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Costs {
    /// The traps of the heap's probes, and the recording of blocks.
    pub(crate) heap: Duration,
    /// The few instructions that a gate adds to every call, which no sampling saves.
    pub(crate) gate_calls: Duration,
    pub(crate) mappings: Duration,
    pub(crate) cpu_samples: Duration,
    /// Starting and stopping the timers of CPU samples, each time that a thread gets a CPU.
    pub(crate) cpu_timers: Duration,
}

impl Costs {
    pub(crate) fn total(&self) -> Duration {
        self.heap + self.gate_calls + self.mappings + self.cpu_samples + self.cpu_timers
    }

    fn since(&self, earlier: &Self) -> Self {
        Self {
            heap: self.heap.saturating_sub(earlier.heap),
            gate_calls: self.gate_calls.saturating_sub(earlier.gate_calls),
            mappings: self.mappings.saturating_sub(earlier.mappings),
            cpu_samples: self.cpu_samples.saturating_sub(earlier.cpu_samples),
            cpu_timers: self.cpu_timers.saturating_sub(earlier.cpu_timers),
        }
    }
}

impl Add for Costs {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            heap: self.heap + more.heap,
            gate_calls: self.gate_calls + more.gate_calls,
            mappings: self.mappings + more.mappings,
            cpu_samples: self.cpu_samples + more.cpu_samples,
            cpu_timers: self.cpu_timers + more.cpu_timers,
        }
    }
}

/// A trace's running totals, at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) at: Instant,
    /// The process's CPU time, including what tracing added.
    pub(crate) cpu: Duration,
    /// The share of one core that the process can get at present.
    pub(crate) cores: f64,
    /// The time on one core that the process could have had.
    pub(crate) available: Duration,
    pub(crate) costs: Costs,
    /// What the timers of CPU samples would have cost, had they never been off.
    pub(crate) switching: Duration,
    pub(crate) hits: u64,
    /// The number of recorded blocks that are live.
    pub(crate) blocks: u64,
    /// The mean size of the blocks that were allocated lately.
    pub(crate) mean_block: u64,
    /// The number of mapping calls that were reported, and the bytes that they stand for.
    pub(crate) mapping_calls: u64,
    pub(crate) mapping_bytes: u64,
}

impl Usage {
    /// The totals of a trace that has just begun.
    pub(crate) fn at_start(at: Instant, cpu: Duration, cores: f64) -> Self {
        let (available, costs) = (Duration::ZERO, Costs::default());
        Self {
            at,
            cpu,
            cores,
            available,
            costs,
            switching: Duration::ZERO,
            hits: 0,
            blocks: 0,
            mean_block: 0,
            mapping_calls: 0,
            mapping_bytes: 0,
        }
    }

    /// What has happened since `earlier`. A time shorter than `least` counts as that long.
    pub(super) fn since(&self, earlier: &Self, least: Duration) -> Stretch {
        let (costs, elapsed) = (self.costs.since(&earlier.costs), self.at - earlier.at);
        let available = self.available.saturating_sub(earlier.available)
            + least.saturating_sub(elapsed).mul_f64(self.cores);
        // The costs are estimates, and may come to a little more than all of the time.
        let own = self.cpu.saturating_sub(earlier.cpu + costs.total()).max(costs.total() / 50);
        let calls = self.mapping_calls.saturating_sub(earlier.mapping_calls);
        Stretch {
            costs,
            switching: self.switching.saturating_sub(earlier.switching),
            own,
            base: own.max(available.saturating_sub(costs.total())).max(Duration::from_nanos(1)),
            hits_per_second: self.hits.saturating_sub(earlier.hits) as f64
                / elapsed.max(WINDOW).as_secs_f64(),
            mean_mapping: self.mapping_bytes.wrapping_sub(earlier.mapping_bytes) / calls.max(1),
        }
    }
}

/// The difference between two readings.
pub(super) struct Stretch {
    pub(super) costs: Costs,
    pub(super) switching: Duration,
    /// The CPU time of the process's own work.
    pub(super) own: Duration,
    /// What the costs are measured against: the process's own CPU time, or if that is less, all that
    /// was left to it of one core. So for a process that runs flat out, the overhead is its slowdown.
    base: Duration,
    pub(super) hits_per_second: f64,
    pub(super) mean_mapping: u64,
}

impl Stretch {
    pub(super) fn overhead(&self) -> f64 {
        self.share(self.costs.total())
    }

    /// The part of the overhead that this cost makes.
    pub(super) fn share(&self, cost: Duration) -> f64 {
        cost.div_duration_f64(self.base)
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
