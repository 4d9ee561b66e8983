//! Reads what a trace costs from the kernel's counters. It measures, and decides nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memtrace_common::trace::Hits;
use memtrace_profile::record::Weight;
use memtrace_profile::trace::Flows;

use crate::govern::{Costs, SampleCount, Usage, Watching};
use crate::kernel::{Counters, Kernel, Totals, TraceSlot};
use crate::target::{CpuSupply, Process};

// The programs cannot time what the kernel does around them. These figures were measured in virtual
// machines, where interrupts cost most, as the slowdown of a loop less the time that was counted.

/// The tracer applies each reported mapping call to its model.
const MAPPING_CALL_NS: u64 = 1000;
/// A CPU sample takes a timer's interrupt.
const CPU_SAMPLE_NS: u64 = 4000;
/// That timer is started and stopped each time that its thread gets a CPU.
const CPU_TIMER_NS: u64 = 1500;
/// A gate adds a few instructions to an allocation, and a few to its free.
const GATED_BLOCK_NS: u64 = 4;
/// Behind a gate, a sample takes this many traps at most: one for each end of its block's life, and
/// some for the frees of other blocks.
const TRAPS_PER_SAMPLE: u64 = 4;
/// While tracing takes less than this share of the time, it does not matter what the process can get.
const NEGLIGIBLE: f64 = 0.0005;
/// A process that uses less than this share of what it can get switches too rarely to matter.
const IDLE: f64 = 0.01;

/// The kernel's totals at one instant.
#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    totals: Totals,
}

impl Reading {
    /// Moves on to `now`, and returns the time and the costs in between.
    fn advance(&mut self, now: Self) -> (Duration, Totals) {
        let Self { at, totals: before } = std::mem::replace(self, now);
        let less = |(count, ns): (u64, u64), (old_count, old_ns)| (count - old_count, ns - old_ns);
        let totals = Totals {
            hits: now.totals.hits.combine(before.hits, u64::saturating_sub),
            busy_ns: now.totals.busy_ns - before.busy_ns,
            mappings: less(now.totals.mappings, before.mappings),
            mapping_bytes: now.totals.mapping_bytes.wrapping_sub(before.mapping_bytes),
            cpu_samples: less(now.totals.cpu_samples, before.cpu_samples),
        };
        (now.at.saturating_duration_since(at), totals)
    }
}

pub(super) struct CostMeter {
    kernel: Arc<Kernel>,
    slot: Arc<TraceSlot>,
    supply: CpuSupply,
    /// The last reading for the governor.
    usage: Usage,
    at_last_usage: Reading,
    /// The number of other traces whose links make this one's hits dearer.
    others: u64,
    /// The share of the time that the gates' own instructions have taken lately.
    gate_share: f64,
    /// The mean size of the blocks of the last turn that had any.
    mean_block: u64,
    has_cpu_timers: bool,
    /// What those timers have cost since the last turn.
    cpu_timers: Duration,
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
    pub(super) fn new(kernel: Arc<Kernel>, slot: Arc<TraceSlot>, process: &Process) -> Self {
        let (supply, now) = (CpuSupply::new(process), Instant::now());
        let start = Reading { at: now, totals: Totals::default() };
        Self {
            kernel,
            slot,
            usage: Usage::at_start(now, process.cpu_time().unwrap_or_default(), supply.cores()),
            at_last_usage: start,
            others: 0,
            supply,
            gate_share: 0.0,
            mean_block: 0,
            has_cpu_timers: false,
            cpu_timers: Duration::ZERO,
            at_last_turn: start,
            at_last_second: start,
            samples: 0,
            interval: 0,
            skipping_since: None,
            skipped: Duration::ZERO,
        }
    }

    fn costs(&self, totals: Totals, gate_calls: Duration, cpu_timers: Duration) -> Costs {
        let work = |(count, ns), each| Duration::from_nanos(count * each + ns);
        Costs {
            heap: Duration::from_nanos(
                self.kernel.cost_of(totals.hits, self.others) + totals.busy_ns,
            ),
            gate_calls,
            mappings: work(totals.mappings, MAPPING_CALL_NS),
            cpu_samples: work(totals.cpu_samples, CPU_SAMPLE_NS),
            cpu_timers,
        }
    }

    /// The running totals for the governor. `others` other traces have been probing the same file. A
    /// process that has gone counts as having used no time.
    pub(super) fn usage(&mut self, process: &Process, others: u64) -> Usage {
        let (totals, at, before) = (self.slot.totals(), Instant::now(), self.usage);
        self.others = others;
        let (elapsed, mut added) = self.costs_until(Reading { at, totals });
        let cpu = process.cpu_time().unwrap_or_default();
        let is_active = cpu.saturating_sub(before.cpu) > elapsed.mul_f64(before.cores * IDLE);
        let mut switching = Duration::ZERO;
        if is_active || added.total() > elapsed.mul_f64(NEGLIGIBLE) {
            self.supply.refresh(process, cpu);
            switching = Duration::from_nanos(CPU_TIMER_NS)
                .mul_f64(self.supply.switches_per_second() * elapsed.as_secs_f64());
        }
        if self.has_cpu_timers {
            added.cpu_timers = switching;
            self.cpu_timers += switching;
        }
        self.advance_usage(cpu, added, switching)
    }

    /// The same as of an earlier instant, up to which the process had all but no CPU time. There are none if a
    /// later reading has been taken.
    pub(super) fn idle_usage(&mut self, totals: Totals, at: Instant) -> Option<Usage> {
        (at > self.usage.at).then(|| {
            let (_, added) = self.costs_until(Reading { at, totals });
            self.advance_usage(self.usage.cpu, added, Duration::ZERO)
        })
    }

    /// Moves on to a new reading, and returns the time and the costs since the last.
    fn costs_until(&mut self, reading: Reading) -> (Duration, Costs) {
        let (elapsed, new) = self.at_last_usage.advance(reading);
        (elapsed, self.costs(new, elapsed.mul_f64(self.gate_share), Duration::ZERO))
    }

    /// Brings the running totals up to the last reading.
    fn advance_usage(&mut self, cpu: Duration, added: Costs, switching: Duration) -> Usage {
        let (Reading { at, totals }, before) = (self.at_last_usage, self.usage);
        let cores = self.supply.cores();
        self.usage = Usage {
            at,
            cpu,
            cores,
            available: before.available + (at - before.at).mul_f64(cores),
            costs: before.costs + added,
            switching: before.switching + switching,
            hits: count(totals.hits),
            blocks: self.slot.blocks(),
            mean_block: self.mean_block,
            mapping_calls: totals.mappings.0,
            mapping_bytes: totals.mapping_bytes,
        };
        self.usage
    }

    /// How many cores the process can get.
    pub(super) fn cores(&self) -> f64 {
        self.supply.cores()
    }

    pub(super) fn set_cpu_timers(&mut self, are_on: bool) {
        self.has_cpu_timers = are_on;
    }

    /// Takes in what the heap's samples of one turn stand for.
    pub(super) fn on_allocated(&mut self, Weight { bytes, objects, .. }: Weight) {
        self.mean_block = bytes.checked_div(objects).unwrap_or(self.mean_block);
    }

    /// Notes whether allocations are being recorded from `now` on.
    pub(super) fn set_recording(&mut self, is_recording: bool, now: Instant) {
        let since = std::mem::replace(&mut self.skipping_since, (!is_recording).then_some(now));
        self.skipped += since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since));
    }

    /// The flows up to a turn's `counters`, of a trace that was watched `until` then. Its gates sample
    /// at `gate_interval`, and by their samples about `gated_blocks` have been allocated through them.
    pub(super) fn take_flows(
        &mut self,
        counters: Counters,
        until: Instant,
        gate_interval: u64,
        gated_blocks: u64,
    ) -> Flows {
        let Counters { totals, samples, interval, interval_floor, widest_interval, losses, .. } =
            counters;
        let (elapsed, costs) = self.at_last_turn.advance(Reading { at: until, totals });
        (self.samples, self.interval) = (self.samples + samples, interval);
        if self.skipping_since.is_some_and(|since| since < until) {
            self.set_recording(false, until);
        }
        let cpu_timers = std::mem::take(&mut self.cpu_timers);
        let gate_calls =
            Duration::from_nanos(gated_blocks.saturating_mul(GATED_BLOCK_NS)).min(elapsed);
        // A query's turn may come a moment after another, and then counts for as little.
        let weight = elapsed.as_secs_f64().min(1.0);
        self.gate_share = self.gate_share * (1.0 - weight)
            + gate_calls.div_duration_f64(elapsed.max(Duration::from_secs(1)));
        let direct_interval =
            if costs.hits.thinned == 0 { 0 } else { interval.max(interval_floor).max(2) };
        Flows {
            watched_ms: elapsed.as_millis() as u64,
            skipped_ms: std::mem::take(&mut self.skipped).as_millis() as u64,
            probe_hits: count(costs.hits),
            overhead_ns: self.costs(costs, gate_calls, cpu_timers).total().as_nanos() as u64,
            sample_interval: widest_interval.max(direct_interval).max(gate_interval),
            losses,
            ..Flows::default()
        }
    }

    /// How sampling went from the last call of this up to the last [`Self::take_flows`], in a process that holds
    /// these bytes.
    pub(super) fn take_sample_count(
        &mut self,
        watching: Watching,
        gate_interval: u64,
        held_bytes: u64,
    ) -> SampleCount {
        let (elapsed, Totals { hits, busy_ns, .. }) =
            self.at_last_second.advance(self.at_last_turn);
        let samples = std::mem::take(&mut self.samples);
        let [emulated, called] =
            [hits.emulated, hits.called].map(|hits| hits.min(samples * TRAPS_PER_SAMPLE));
        let traps = Hits { emulated, called, ..Hits::default() };
        let (interval, spent_ns) = match watching {
            Watching::Directly(_) | Watching::BothWays(_) => (self.interval, busy_ns),
            // Behind a gate only samples are trapped, so the traps are part of what a sample costs.
            Watching::ThroughGates => (gate_interval, busy_ns + self.kernel.cost_of(traps, 0)),
        };
        let is_gated = watching == Watching::ThroughGates;
        SampleCount { interval, samples, spent_ns, elapsed, held_bytes, is_gated }
    }
}

fn count(hits: Hits) -> u64 {
    hits.on_instructions() + hits.returns
}
