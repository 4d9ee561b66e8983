//! Gathers one tick: each trace's changes, its costs and its memory, with stacks not yet named.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memtrace_common::ledger::{ChangeKey, StackHash};
use memtrace_common::period::Tick;
use memtrace_common::sampling::Weight;
use memtrace_common::trace::{Hits, MAX_STACKS};
use memtrace_profile::record::Account;
use memtrace_profile::time;
use memtrace_profile::trace::{EndReason, Flows, Levels, Losses, Point, Trace, TraceId};
use memtrace_profile::units::percent;

use super::live::LiveTrace;
use super::overhead::Meter;
use super::tuning::Tuner;
use super::{Tools, Tracer};
use crate::inspect::Module;
use crate::kernel::{Kernel, RawStack};
use crate::options::Sampling;
use crate::process::{Cgroup, Process, is_readable};

pub(crate) struct RawTick {
    pub(crate) updates: Vec<RawUpdate>,
    /// To be dropped once the updates are stored.
    pub(crate) waiting: Vec<Sender<()>>,
}

pub(crate) struct RawUpdate {
    pub(crate) trace: Trace,
    /// Without the levels and flows that follow from the changes.
    pub(crate) point: Point,
    pub(crate) modules: Vec<Arc<Module>>,
    pub(crate) stacks: Vec<(StackHash, RawStack)>,
    pub(crate) changes: Vec<RawChange>,
}

pub(crate) struct RawChange {
    pub(crate) account: Account,
    pub(crate) stack: StackHash,
    /// For a mapping, the stack that first made the memory accessible.
    pub(crate) origin: StackHash,
    pub(crate) born: Tick,
    pub(crate) allocated: Weight,
    pub(crate) freed: Weight,
}

impl Tracer {
    pub(super) fn gather(&mut self) -> Result<Vec<RawUpdate>> {
        self.forget_the_dead();
        // Only what had ended before the turn is sure to have nothing in the next tick.
        let ended: HashSet<TraceId> = self
            .traces
            .iter()
            .filter(|(_, live)| !live.trace.is_live())
            .map(|(&id, _)| id)
            .collect();
        let stale_tables: Vec<_> = (self.traces.values_mut())
            .flat_map(|live| {
                live.code_tables
                    .drain(..live.code_tables.len().saturating_sub(1))
                    .collect::<Vec<_>>()
            })
            .collect();
        let tick = self.tools.kernel.tick();
        let mut changes =
            turn_over(&mut self.tools.kernel).context("cannot read the kernel's maps")?;
        drop(stale_tables);
        self.handle_events();
        if is_readable(self.tools.kernel.events_fd()) {
            // A stack that these changes name may be waiting behind an event still being written.
            self.tools.kernel.wait_for_programs()?;
            self.handle_events();
        }

        let mut updates = Vec::new();
        for (id, live) in &mut self.traces {
            let mut update =
                live.update(tick, changes.remove(id).unwrap_or_default(), &mut self.tools)?;
            update.trace.end = live.trace.end.filter(|_| ended.contains(id));
            self.sweeper.stacks += update.stacks.len() as u64;
            updates.push(update);
        }
        updates.sort_by_key(|update| update.trace.id);
        for live in ended.iter().filter_map(|id| self.traces.remove(id)) {
            self.sweeper.blocks += live.lease.blocks.get();
        }
        if !self.traces.is_empty() || self.is_supervising {
            self.sweeper
                .sweep(&self.tools.kernel, |id| self.traces.contains_key(&(id as TraceId)))?;
        }
        self.tools.modules.evict_unused();
        Ok(updates)
    }
}

fn turn_over(kernel: &mut Kernel) -> std::io::Result<HashMap<TraceId, Vec<RawChange>>> {
    let (tick, mut changes) = (kernel.tick(), HashMap::<_, Vec<_>>::new());
    let period_ns = kernel.cpu_sampler.as_ref().map_or(0, |sampler| sampler.period_ns);
    kernel.turn_over(time::tick_of(time::now()).max(tick), |key, &[allocated, freed]| {
        let (account, born, allocated) = match key.born {
            ChangeKey::CPU => (
                Account::Cpu,
                tick,
                Weight::exact(allocated.objects * period_ns, allocated.objects),
            ),
            born => (Account::Heap, born, allocated),
        };
        let change =
            RawChange { account, stack: key.stack, origin: key.stack, born, allocated, freed };
        changes.entry(key.trace).or_default().push(change);
    })?;
    Ok(changes)
}

/// Clears the kernel's maps of what ended traces left. That takes a pass over all, so it waits until
/// there is enough to clear.
#[derive(Default)]
pub(super) struct Sweeper {
    blocks: u64,
    /// An upper bound on the stacks in the kernel.
    stacks: u64,
}

impl Sweeper {
    fn sweep(&mut self, kernel: &Kernel, is_live: impl Fn(u64) -> bool) -> std::io::Result<()> {
        if self.blocks > 10_000 {
            self.blocks = 0;
            kernel.blocks.retain(|key, _| is_live(key.trace))?;
        }
        if self.stacks > u64::from(MAX_STACKS) / 2 {
            // A stack that holds nothing can be forgotten: it is reported again if it comes back.
            self.stacks = 0;
            kernel
                .stacks
                .retain(|key, outstanding| is_live(key.trace) && outstanding.objects != 0)?;
        }
        Ok(())
    }
}

/// What is measured of a process each tick, as it stood at the last.
pub(super) struct Gauges {
    pub(super) levels: Levels,
    /// How many of the kernel's reports of new code have arrived.
    pub(super) code_events: u64,
    cgroup: Cgroup,
    meter: Meter,
    tuner: Tuner,
    hits: Hits,
    read_at: Instant,
}

impl Gauges {
    pub(super) fn new(cgroup: Cgroup) -> Self {
        Self {
            levels: Levels::default(),
            code_events: 0,
            cgroup,
            meter: Meter::new(Duration::ZERO),
            tuner: Tuner::new(),
            hits: Hits::default(),
            read_at: Instant::now(),
        }
    }

    pub(super) fn start(&mut self, process: &Process) {
        self.read_at = Instant::now();
        self.meter = Meter::new(process.cpu_time().unwrap_or_default());
        self.read_memory(process);
    }

    /// Once the process has gone, the last figures stand.
    pub(super) fn read_memory(&mut self, process: &Process) {
        let Ok(status) = process.thread.status() else { return };
        let Some(resident) = status.bytes("VmRSS") else { return };
        self.levels.resident_bytes = resident;
        self.levels.anonymous_bytes = status.bytes("RssAnon").unwrap_or(0);
        self.levels.swapped_bytes = status.bytes("VmSwap").unwrap_or(0);
        self.levels.limit_bytes = self.cgroup.memory_limit();
    }
}

impl LiveTrace {
    fn update(
        &mut self,
        tick: Tick,
        mut changes: Vec<RawChange>,
        tools: &mut Tools,
    ) -> Result<RawUpdate> {
        if self.trace.is_live() {
            self.gauges.read_memory(&self.process);
            let mapped = self.lease.code_mapped.get();
            if self.gauges.code_events < mapped || self.has_stray_frames() {
                self.gauges.code_events = mapped;
                self.reread_code(tools);
            }
        }
        self.note_blind_spots();
        let flows = self.flows(tools)?;
        self.space.expire(tick);
        changes.extend(self.space.changes.drain(..).map(|(owner, bytes)| {
            let weight = |bytes: i64| Weight::exact(bytes.max(0) as u64, 0);
            let (stack, origin, born) = (owner.stack, owner.origin, owner.born.min(tick));
            RawChange {
                account: Account::Mapped,
                stack,
                origin,
                born,
                allocated: weight(bytes),
                freed: weight(-bytes),
            }
        }));
        Ok(RawUpdate {
            trace: self.trace.clone(),
            point: Point { start: tick, end: tick + 1, levels: self.gauges.levels.clone(), flows },
            modules: std::mem::take(&mut self.code.new_modules),
            stacks: std::mem::take(&mut self.stacks),
            changes,
        })
    }

    /// Whether a new stack lies in a file that was made executable by `mprotect`, which the kernel
    /// does not report as new code.
    fn has_stray_frames(&self) -> bool {
        let mut frames = self.stacks.iter().flat_map(|(_, stack)| &stack.frames);
        frames.any(|frame| {
            frame.module() == memtrace_common::unwind::ModuleId::NONE
                && self.space.is_file(frame.address())
        })
    }

    fn flows(&mut self, tools: &Tools) -> Result<Flows> {
        let (state, gauges) = (&self.lease, &mut self.gauges);
        let elapsed = std::mem::replace(&mut gauges.read_at, Instant::now()).elapsed();
        let since_end = self.trace.end.map_or(0, |end| time::now().saturating_sub(end.at_ms));
        let total = state.hits()?;
        let hits = total.combine(std::mem::replace(&mut gauges.hits, total), u64::saturating_sub);
        let (samples, busy_ns, widest) =
            (state.samples.take(), state.busy_ns.take(), state.widest_interval.take());
        let interval = state.interval.get();
        let flows = Flows {
            watched_ms: (elapsed.as_millis() as u64).saturating_sub(since_end),
            allocated_bytes: 0,
            probe_hits: hits.emulated + hits.stepped + hits.returns,
            overhead_ns: tools.kernel.costs.of(hits) + busy_ns,
            sample_interval: if hits.thinned > 0 {
                widest.max(interval).max(state.floor.get()).max(2)
            } else {
                widest
            },
            losses: losses(&state.losses),
        };
        if tools.options.sample == Sampling::Auto {
            let setting = gauges.tuner.retune(interval, samples, busy_ns, elapsed);
            state.interval.set(setting.interval);
            state.credit.set(setting.credit);
        }
        let process_cpu = self.process.cpu_time().ok().filter(|_| self.trace.is_live());
        if gauges.meter.add(Duration::from_nanos(flows.overhead_ns), flows.probe_hits, process_cpu)
        {
            let reading = gauges.meter.last;
            gauges.levels.overhead = reading.share;
            if reading.share > tools.budget.0 {
                self.warn(format!(
                    "tracing added {} to its CPU time, at {:.0} probe hits a second, and the budget is {}. \
                     The probes are off. To accept the cost, raise --max-overhead or set it to none",
                    percent(reading.share),
                    reading.hits_per_second,
                    percent(tools.budget.0)
                ));
                self.end(EndReason::OverBudget);
                let _ = tools
                    .kernel
                    .processes
                    .replace(&self.trace.pid, &memtrace_common::trace::Slot::NONE);
            }
        }
        Ok(flows)
    }
}

fn losses(counters: &memtrace_common::trace::Losses) -> Losses {
    let counts = [
        ("allocations", counters.allocations.take()),
        ("frees", counters.frees.take()),
        ("stacks", counters.stacks.take()),
        ("mapping_calls", counters.mappings.take()),
        ("cpu_samples", counters.cpu_samples.take()),
        ("process_events", counters.life_events.take()),
    ];
    counts
        .into_iter()
        .filter(|&(_, count)| count > 0)
        .map(|(name, count)| (name.to_owned(), count))
        .collect()
}
