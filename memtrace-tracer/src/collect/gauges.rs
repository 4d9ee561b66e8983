//! What is measured of a trace, and the steering that follows: of its sampling, and of its bursts.

use std::time::{Duration, Instant};

use anyhow::Result;
use memtrace_common::trace::{self, Hits};
use memtrace_profile::time;
use memtrace_profile::trace::{Flows, Levels, Loss, Losses};
use memtrace_profile::units::percent;

use super::Tools;
use super::live::LiveTrace;
use super::pacing::{Pacer, Phase, Usage};
use super::probes::Target;
use super::tuning::Steering;
use crate::options::{GateUse, Options};
use crate::process::{Limit, Process, Resident};

pub(super) struct Gauges {
    pub(super) levels: Levels,
    pub(super) pacer: Pacer,
    pub(super) steering: Steering,
    limit: Limit,
    resident: Option<Resident>,
    /// When all its memory figures were last read.
    memory_read_at: Instant,
    /// The totals at the last tick.
    hits: Hits,
    busy_ns: u64,
    other_ns: u64,
    read_at: Instant,
    /// Up to when time spent not recording has been counted.
    counted_to: Instant,
    skipped: Duration,
}

fn unused(process: &Process) -> Usage {
    Usage {
        at: Instant::now(),
        cpu: process.cpu_time().unwrap_or_default(),
        added: Duration::ZERO,
        hits: 0,
        blocks: 0,
    }
}

impl Gauges {
    pub(super) fn new(process: &Process, limit: Limit, options: &Options) -> Self {
        Self {
            levels: Levels::default(),
            pacer: Pacer::new(unused(process)),
            steering: Steering::new(options.sample, options.max_blocks.into()),
            limit,
            resident: Resident::open(process).ok(),
            memory_read_at: Instant::now(),
            hits: Hits::default(),
            busy_ns: 0,
            other_ns: 0,
            read_at: Instant::now(),
            counted_to: Instant::now(),
            skipped: Duration::ZERO,
        }
    }

    pub(super) fn start(&mut self, process: &Process) {
        (self.read_at, self.pacer) = (Instant::now(), Pacer::new(unused(process)));
        self.read_memory(process);
    }

    /// Reads what changes often, and now and then the rest.
    pub(super) fn follow_memory(&mut self, process: &Process) {
        const SLOW_FIGURES: Duration = Duration::from_secs(10);
        match self.resident.as_ref().and_then(Resident::read) {
            // Memory that goes may have gone to swap.
            Some((all, anonymous))
                if all >= self.levels.resident_bytes
                    && self.memory_read_at.elapsed() < SLOW_FIGURES =>
            {
                (self.levels.resident_bytes, self.levels.anonymous_bytes) = (all, anonymous);
            }
            _ => self.read_memory(process),
        }
    }

    /// Once the process has gone, the last figures stand.
    pub(super) fn read_memory(&mut self, process: &Process) {
        let Ok(status) = process.thread.status() else { return };
        let Some(resident) = status.bytes("VmRSS") else { return };
        self.levels.resident_bytes = resident;
        self.levels.anonymous_bytes = status.bytes("RssAnon").unwrap_or(0);
        self.levels.swapped_bytes = status.bytes("VmSwap").unwrap_or(0);
        self.levels.limit_bytes = self.limit.bytes();
        self.memory_read_at = Instant::now();
    }

    fn count_skipped_time(&mut self) {
        let elapsed = std::mem::replace(&mut self.counted_to, Instant::now()).elapsed();
        if !self.pacer.phase.records() {
            self.skipped += elapsed;
        }
    }
}

impl LiveTrace {
    /// The flows since the last call. Sampling is retuned by them.
    pub(super) fn flows(&mut self, tools: &Tools) -> Result<Flows> {
        let (state, gauges) = (&self.lease, &mut self.gauges);
        let elapsed = std::mem::replace(&mut gauges.read_at, Instant::now()).elapsed();
        let since_end = self.trace.end.map_or(0, |end| time::now().saturating_sub(end.at_ms));
        let (total, busy_total) = (state.hits()?, state.busy_ns.get());
        let hits = total.combine(std::mem::replace(&mut gauges.hits, total), u64::saturating_sub);
        let busy_ns = busy_total - std::mem::replace(&mut gauges.busy_ns, busy_total);
        let overhead_ns = tools.kernel.costs.of(hits) + busy_ns;
        let other_total = state.other_ns.get();
        let other_ns = other_total - std::mem::replace(&mut gauges.other_ns, other_total);
        gauges.count_skipped_time();
        gauges.levels.overhead = gauges.pacer.overhead;

        let direct =
            if hits.thinned > 0 { state.interval.get().max(state.floor.get()).max(2) } else { 0 };
        let gated = self
            .probes
            .gates()
            .filter_map(|gate| gate.interval().ok())
            .fold(gauges.steering.gate_interval, u64::max);
        // Behind a gate only samples are trapped, so the traps are part of what a sample costs.
        let (interval, spent_ns) = match self.probes.are_all_gated() {
            true => (gated, overhead_ns),
            false => (state.interval.get(), busy_ns),
        };
        gauges.steering.room = tools.room;
        state.spills.set(0);
        gauges.steering.retune(interval, state.samples.take(), spent_ns, elapsed);
        gauges.steering.apply(state, self.probes.gates());
        Ok(Flows {
            watched_ms: (elapsed.as_millis() as u64).saturating_sub(since_end),
            skipped_ms: std::mem::take(&mut gauges.skipped).as_millis() as u64,
            allocated_bytes: 0,
            probe_hits: count(hits),
            overhead_ns: overhead_ns + other_ns,
            sample_interval: state.widest_interval.take().max(direct).max(gated),
            losses: losses(&state.losses),
        })
    }

    /// Measures the overhead, and acts on it. Returns whether it is time for the gate.
    pub(super) fn pace(&mut self, tools: &mut Tools) -> bool {
        if !self.gauges.pacer.is_due(self.policy.budget.0) {
            return false;
        }
        let (Ok(cpu), Ok(hits), true) =
            (self.process.cpu_time(), self.lease.hits(), self.trace.is_live())
        else {
            return false;
        };
        let added = Duration::from_nanos(
            tools.kernel.costs.of(hits) + self.lease.busy_ns.get() + self.lease.other_ns.get(),
        );
        let now = Usage {
            at: Instant::now(),
            cpu,
            added,
            hits: count(hits),
            blocks: self.lease.blocks.get(),
        };
        self.gauges.count_skipped_time();
        let before = self.gauges.pacer.phase;
        self.gauges.pacer.step(now, self.policy.budget.0);
        let Pacer { phase, overhead, hits_per_second, .. } = self.gauges.pacer;
        if phase == before {
            return false;
        }
        if self.policy.gate == GateUse::WhenBusy && tools.options.allows_gate() {
            self.warn(
                "it is too busy for direct probes. A new trace goes on through the gate".to_owned(),
            );
            return true;
        }
        if before == Phase::Continuous {
            let (overhead, budget) = (percent(overhead), percent(self.policy.budget.0));
            let cost = format!(
                "tracing added {overhead} to its CPU time, at {hits_per_second:.0} probe hits a second, and the budget is {budget}"
            );
            if self.probes.are_all_gated() {
                if self.gauges.steering.back_off() {
                    self.warn(format!("{cost}. It is sampled less often from now on. To accept the cost, raise --max-overhead"));
                }
                self.gauges.steering.apply(&self.lease, self.probes.gates());
                self.gauges.pacer = Pacer::new(now);
                return false;
            }
            if self.lease.epoch.get() == 0 {
                self.warn(format!(
                    "{cost}. The probes come off, and it is watched in bursts while it is this busy. For continuous \
                     figures use --gate, or raise --max-overhead"
                ));
            }
        }
        if phase.records() != before.records() {
            self.lease.epoch.add(1);
        }
        let mut target =
            Target { process: &self.process, lease: &self.lease, kernel: &mut tools.kernel };
        if let Err(error) = self.probes.enter(phase, &mut target) {
            self.warn_unless_gone(&error);
        }
        false
    }
}

fn count(hits: Hits) -> u64 {
    hits.emulated + hits.stepped + hits.returns
}

fn losses(counters: &trace::Losses) -> Losses {
    let trace::Losses { allocations, frees, stacks, mappings, cpu_samples, life_events } = counters;
    let counts = [allocations, frees, stacks, mappings, cpu_samples, life_events]
        .map(|counter| counter.take());
    Loss::ALL.into_iter().zip(counts).collect()
}
