//! Gathers one tick: each trace's changes, its costs and its memory, with stacks not yet named.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result};
use memtrace_common::ledger::{ChangeKey, StackHash};
use memtrace_common::period::Tick;
use memtrace_common::sampling::Weight;

use memtrace_common::ledger::TraceId;
use memtrace_common::unwind::{Frame, ModuleId};
use memtrace_profile::record::{Account, Location};
use memtrace_profile::time;
use memtrace_profile::trace::{Point, Trace};

use super::live::LiveTrace;
use super::mappings::AllocatorStacks;
use super::tuning::Room;
use super::{Tools, Tracer};
use crate::inspect::Module;
use crate::kernel::{Kernel, RawStack};
use crate::process::is_readable;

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
    /// The frames of JIT code that have been named, or named anew.
    pub(crate) names: Vec<(Frame, Location)>,
    pub(crate) stacks: HashMap<StackHash, RawStack>,
    pub(crate) changes: Vec<RawChange>,
    pub(crate) allocators: AllocatorStacks,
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
        if self.followed.len() < 10 || self.tools.kernel.tick().is_multiple_of(4) {
            self.forget_the_dead();
        }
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

        let held: u64 = self.traces.values().map(|live| live.lease.blocks.get()).sum();
        let (capacity, is_shared) =
            (self.tools.kernel.capacity, self.is_open_ended || self.traces.len() > 1);
        let spare = capacity.saturating_sub(held + self.sweeper.blocks);
        self.tools.room = Room { spare, share: is_shared.then_some(capacity / 4 * 3) };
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
            self.tools.kernel.walkers.remove(&live.trace.id.0.into());
            self.sweeper.blocks += live.lease.blocks.get();
        }
        if !self.traces.is_empty() || self.is_open_ended {
            self.sweeper.sweep(&self.tools.kernel, &self.traces)?;
        }
        self.tools.modules.evict_unused();
        Ok(updates)
    }
}

fn turn_over(kernel: &mut Kernel) -> std::io::Result<HashMap<TraceId, Vec<RawChange>>> {
    let (tick, mut changes) = (kernel.tick(), HashMap::<_, Vec<_>>::new());
    let period_ns = kernel.cpu_period_ns();
    kernel.turn_over(time::tick_of(time::now()).0.max(tick), |key, &weights| {
        changes.entry(key.trace).or_default().push(RawChange::new(key, weights, tick, period_ns));
    })?;
    Ok(changes)
}

impl RawChange {
    fn new(key: &ChangeKey, [allocated, freed]: [Weight; 2], tick: Tick, period_ns: u64) -> Self {
        let (account, born, allocated) = match key.born {
            ChangeKey::CPU => (
                Account::Cpu,
                tick,
                Weight::exact(allocated.objects * period_ns, allocated.objects),
            ),
            born => (Account::Heap, born, allocated),
        };
        Self { account, stack: key.stack, origin: key.stack, born, allocated, freed }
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
            self.gauges.follow_memory(&self.process);
            let mapped = self.lease.code_mapped.get();
            if self.code_events < mapped || self.has_stray_frames() {
                self.code_events = mapped;
                self.reread_code(tools);
            }
        }
        let stacks = self.stacks.values_mut();
        let problem = self.code.jit.name_from_perf_map(stacks, &self.process, &self.code.root);
        self.code.problems.extend(problem);
        self.trace.runtime = self.code.jit.describe();
        self.note_blind_spots();
        let flows = self.flows(tools)?;
        // Those that were counted after the turn belong to the next tick.
        changes.extend(
            self.changes.extract_if(.., |change| change.clock != tools.kernel.clock()).map(
                |change| {
                    let mut weights = [Weight::default(); 2];
                    weights[usize::from(change.is_free != 0)] = change.weight;
                    RawChange::new(&change.key, weights, tick, tools.kernel.cpu_period_ns())
                },
            ),
        );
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
            point: Point {
                start: time::Tick(tick),
                end: time::Tick(tick + 1),
                levels: self.gauges.levels.clone(),
                flows,
            },
            modules: std::mem::take(&mut self.code.new_modules),
            names: self.code.jit.take_names(),
            stacks: std::mem::take(&mut self.stacks),
            changes,
            allocators: self.space.allocators.clone(),
        })
    }

    /// Whether a new stack lies in a file that was made executable by `mprotect`, which the kernel
    /// does not report as new code.
    fn has_stray_frames(&self) -> bool {
        let mut frames = self.stacks.values().flat_map(|stack| &stack.frames);
        frames.any(|frame| frame.module() == ModuleId::NONE && self.space.is_file(frame.address()))
    }
}
