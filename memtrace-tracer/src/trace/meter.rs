//! Reads what a trace costs from the kernel's counters. It measures, and decides nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memtrace_common::trace::Hits;
use memtrace_profile::trace::Flows;

use crate::govern::{SampleCount, Usage, Watching};
use crate::kernel::{Counters, Kernel, Totals, TraceSlot};
use crate::target::Process;

/// The kernel's totals at one instant.
#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    totals: Totals,
}

impl Reading {
    /// Moves on to `now`, and returns the time and the costs in between.
    fn advance(&mut self, now: Self) -> (Duration, Totals) {
        let before = std::mem::replace(self, now);
        let totals = Totals {
            hits: now.totals.hits.combine(before.totals.hits, u64::saturating_sub),
            busy_ns: now.totals.busy_ns - before.totals.busy_ns,
            other_ns: now.totals.other_ns - before.totals.other_ns,
        };
        (now.at.saturating_duration_since(before.at), totals)
    }
}

pub(super) struct CostMeter {
    kernel: Arc<Kernel>,
    slot: Arc<TraceSlot>,
    at_last_turn: Reading,
    at_last_second: Reading,
    /// The number of blocks recorded between those two readings.
    samples: u64,
    /// The interval of the direct probes at the last turn.
    interval: u64,
    /// The instant since which allocations have not been recorded, if they are not being recorded.
    skipping_since: Option<Instant>,
    /// The time without recording that has not been reported yet.
    skipped: Duration,
}

impl CostMeter {
    pub(super) fn new(kernel: Arc<Kernel>, slot: Arc<TraceSlot>, started: Instant) -> Self {
        let start = Reading { at: started, totals: Totals::default() };
        let (skipping_since, skipped) = (None, Duration::ZERO);
        Self {
            kernel,
            slot,
            at_last_turn: start,
            at_last_second: start,
            samples: 0,
            interval: 0,
            skipping_since,
            skipped,
        }
    }

    fn added_ns(&self, Totals { hits, busy_ns, other_ns }: Totals) -> u64 {
        self.kernel.cost_of(hits) + busy_ns + other_ns
    }

    /// The running totals for the governor. A process that has gone counts as having used no time.
    pub(super) fn usage(&self, process: &Process) -> Usage {
        let totals = self.slot.totals();
        Usage {
            at: Instant::now(),
            cpu: process.cpu_time().unwrap_or_default(),
            added: Duration::from_nanos(self.added_ns(totals)),
            hits: count(totals.hits),
            blocks: self.slot.blocks(),
        }
    }

    /// Notes whether allocations are being recorded from `now` on.
    pub(super) fn set_recording(&mut self, is_recording: bool, now: Instant) {
        let since = std::mem::replace(&mut self.skipping_since, (!is_recording).then_some(now));
        self.skipped += since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since));
    }

    /// The flows up to a turn's `counters`, of a trace that was watched `until` then. Its gates sample
    /// at `gate_interval`.
    pub(super) fn take_flows(
        &mut self,
        counters: Counters,
        until: Instant,
        gate_interval: u64,
    ) -> Flows {
        let Counters { totals, samples, interval, interval_floor, widest_interval, losses } =
            counters;
        let (elapsed, costs) = self.at_last_turn.advance(Reading { at: until, totals });
        (self.samples, self.interval) = (self.samples + samples, interval);
        if self.skipping_since.is_some_and(|since| since < until) {
            self.set_recording(false, until);
        }
        let direct_interval =
            if costs.hits.thinned == 0 { 0 } else { interval.max(interval_floor).max(2) };
        Flows {
            watched_ms: elapsed.as_millis() as u64,
            skipped_ms: std::mem::take(&mut self.skipped).as_millis() as u64,
            allocated_bytes: 0,
            probe_hits: count(costs.hits),
            overhead_ns: self.added_ns(costs),
            sample_interval: widest_interval.max(direct_interval).max(gate_interval),
            losses,
        }
    }

    /// How sampling went from the last call of this up to the last [`Self::take_flows`].
    pub(super) fn take_sample_count(
        &mut self,
        watching: Watching,
        gate_interval: u64,
    ) -> SampleCount {
        let (elapsed, Totals { hits, busy_ns, .. }) =
            self.at_last_second.advance(self.at_last_turn);
        let (interval, spent_ns) = match watching {
            Watching::Directly => (self.interval, busy_ns),
            // Behind a gate only samples are trapped, so the traps are part of what a sample costs.
            Watching::ThroughGates => (gate_interval, busy_ns + self.kernel.cost_of(hits)),
        };
        SampleCount { interval, samples: std::mem::take(&mut self.samples), spent_ns, elapsed }
    }
}

fn count(hits: Hits) -> u64 {
    hits.emulated + hits.stepped + hits.returns
}
