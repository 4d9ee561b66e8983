//! Each trace's share of the kernel's arrays. Userspace steers a trace by writing this memory, and
//! learns what it costs by reading it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use bytemuck::Zeroable;
use memtrace_common::address::Address;
use memtrace_common::event::Ending;
use memtrace_common::ledger::Clock;
use memtrace_common::shared::Shared;
use memtrace_common::table::PageId;
use memtrace_common::trace::{Hits, LossCounters, MAX_TRACES, Slot, TraceState, Work};
use memtrace_profile::trace::{EndReason, Loss, Losses, TraceId};

use super::events::end_reason;
use super::map::{Map, SharedArray};
use super::programs::Programs;
use crate::model::Pid;

type OnRelease = Box<dyn FnOnce() + Send + Sync>;

pub(super) struct Slots {
    states: SharedArray<TraceState>,
    hits: Map<u32, Hits>,
    free: Mutex<VecDeque<Slot>>,
}

impl Slots {
    pub(super) fn open(programs: &Programs) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            states: programs.shared_array("TRACES")?,
            hits: programs.map("HITS")?,
            free: Mutex::new((0..MAX_TRACES as u16).map(Slot).collect()),
        }))
    }

    /// Takes a slot whose state and hits are all zero. `None` if all are in use.
    pub(super) fn take(
        self: &Arc<Self>,
        id: TraceId,
        on_release: OnRelease,
    ) -> Option<Arc<TraceSlot>> {
        let number = self.free.lock().unwrap_or_else(PoisonError::into_inner).pop_front()?;
        let slot = TraceSlot { slots: Arc::clone(self), number, id, on_release: Some(on_release) };
        self.hits.set(&number.0.into(), &Hits::zeroed()).ok()?;
        self.states.clear(number.0.into());
        Some(Arc::new(slot))
    }
}

/// What a trace has cost since it began.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) hits: Hits,
    /// The time that the programs spent recording blocks.
    pub(crate) busy_ns: u64,
    /// The mapping calls that were reported, and the time that the programs spent on them.
    pub(crate) mappings: (u64, u64),
    /// The sum of those calls' lengths, where none counts as less than the interval.
    pub(crate) mapping_bytes: u64,
    /// The CPU samples, and the time that the programs spent on them.
    pub(crate) cpu_samples: (u64, u64),
}

/// A slot as it stood at a turn. A trace that is behind thus still books each figure to the right tick.
pub(crate) struct Counters {
    pub(crate) totals: Totals,
    /// The number of blocks recorded since the last turn.
    pub(crate) samples: u64,
    /// The interval that the direct probes were given, or have raised it to.
    pub(crate) interval: u64,
    /// The least interval that the number of blocks allows.
    pub(crate) interval_floor: u64,
    /// The largest interval that has thinned a sample since the last turn.
    pub(crate) widest_interval: u64,
    /// What the kernel has failed to record since the last turn.
    pub(crate) losses: Losses,
    /// How far the heap's bytes and its blocks rose since the last turn, at their highest.
    pub(crate) rise: [u64; 2],
}

/// The use of one slot. Every link whose cookies name the slot keeps it from being reused.
///
/// A slot is zeroed when it is taken, and stopped when it is dropped. In between, each method that
/// writes says who calls it, and all else is written by the kernel.
pub(crate) struct TraceSlot {
    slots: Arc<Slots>,
    number: Slot,
    id: TraceId,
    on_release: Option<OnRelease>,
}

impl TraceSlot {
    fn state(&self) -> &TraceState {
        &self.slots.states.as_slice()[usize::from(self.number.0)]
    }

    pub(super) fn number(&self) -> Slot {
        self.number
    }

    pub(crate) fn id(&self) -> TraceId {
        self.id
    }

    /// The trace's ID as the keys of maps hold it.
    pub(super) fn key(&self) -> u64 {
        self.id.0.into()
    }

    /// Lets the programs record. `Probes` calls this once, when all probes are in place.
    pub(crate) fn start(&self) {
        self.state().id.set(self.key());
    }

    /// Ends all recording. The engine calls this as soon as it knows that the trace is to end, and
    /// `Probes` does so again, in case it was only starting then.
    pub(crate) fn stop(&self) {
        self.state().id.set(0);
    }

    /// The engine calls this to have the kernel hold back events that the trace has no time for.
    pub(crate) fn set_congested(&self, is_congested: bool) {
        self.state().congested.set(is_congested.into());
    }

    /// How the trace ended, if the ring had no room to report that.
    pub(crate) fn unreported_end(&self) -> Option<EndReason> {
        end_reason(Ending::from_bits(self.state().unreported_end.get())?)
    }

    /// `Probes` calls this to have each thread that maps code stopped by a signal.
    pub(crate) fn hold_on_new_code(&self) {
        self.state().held.set(1);
    }

    /// `ObjectGate` calls this to have each thread that maps so many anonymous bytes stopped too.
    pub(crate) fn hold_on_mappings(&self, bytes: Range<u64>) {
        let [start, end] = &self.state().held_at_bytes;
        start.set(bytes.start);
        end.set(bytes.end);
    }

    /// Whether such a signal has been sent, and has not been claimed yet.
    pub(crate) fn expects_hold(&self) -> bool {
        self.state().holds.get() > 0
    }

    /// `Probes` calls this for each such signal. It returns false if the kernel had sent none.
    pub(crate) fn claim_hold(&self) -> bool {
        self.expects_hold().then(|| self.state().holds.subtract(1)).is_some()
    }

    /// `Probes` calls this to have the exit of the thread that scopes its links reported.
    pub(crate) fn set_link_thread(&self, thread: Pid) {
        self.state().link_tid.set(thread.0.into());
    }

    /// `Probes` calls this once it has moved to classic links, so that no call is drawn twice.
    pub(crate) fn retire_sessions(&self) {
        self.state().sessions_retired.set(1);
    }

    /// Tells the programs the state of the return probes, as one of the values in `trace::returns`.
    pub(crate) fn set_returns(&self, state: u64) {
        self.state().returns.set(state);
    }

    /// `Probes` calls this to switch between recording allocations and watching only frees.
    pub(crate) fn set_recording(&self, is_recording: bool) {
        let epoch = &self.state().epoch;
        epoch.add((epoch.get().is_multiple_of(2) != is_recording).into());
    }

    /// `Probes` calls this so that no direct call that is under way records its block any more.
    pub(crate) fn forget_calls(&self) {
        self.state().epoch.add(2);
    }

    /// `CostControl` calls this with the governor's orders for mapping calls.
    pub(crate) fn set_mapping_interval(&self, bytes: u64) {
        self.state().mapping_interval.set(bytes);
    }

    /// `CostControl` calls this with how many of the usual CPU samples each one stands for.
    pub(crate) fn set_cpu_stride(&self, stride: u64) {
        self.state().cpu_stride.set(stride);
    }

    /// `Probes` calls this just before it looks at the threads' signal stacks.
    pub(crate) fn clear_new_signal_stack(&self) {
        self.state().has_new_signal_stack.set(0);
    }

    /// `CopyGuard` calls this to have the process stopped if it maps a copy over any of this code.
    pub(crate) fn guard_code(&self, mut ranges: impl Iterator<Item = Range<Address>>) {
        for [start, end] in &self.state().probed_code {
            let range = ranges.next().unwrap_or_default();
            // The end is 0 in between, so that the kernel never sees half of each of two ranges.
            end.set(0);
            start.set(range.start.0);
            end.set(range.end.0);
        }
    }

    /// Whether the process has ever mapped something over guarded code.
    pub(crate) fn is_overlaid(&self) -> bool {
        self.state().is_overlaid.get() != 0
    }

    /// Whether the process has done something that puts it in danger until its trace has seen to it.
    pub(crate) fn needs_attention(&self) -> bool {
        self.state().awaits_repair.get() != 0 || self.state().has_new_signal_stack.get() != 0
    }

    /// `CopyGuard` calls this to learn whether the process has been stopped for an overlay.
    pub(crate) fn take_repair(&self) -> bool {
        self.state().awaits_repair.take() != 0
    }

    /// `Probes` calls this with the governor's orders for the direct probes.
    pub(crate) fn steer(&self, is_adaptive: bool, quota: u64, interval: u64, credit: u64) {
        let state = self.state();
        state.adaptive.set(is_adaptive.into());
        state.quota.set(quota);
        state.interval.set(interval);
        state.credit.set(credit);
    }

    /// `CodeTable` calls this with a table of code that shows every mapping up to the serial number
    /// `known`. The kernel reads the three values in the opposite order.
    pub(crate) fn publish_code(&self, salt: u64, root: PageId, known: u64) {
        let state = self.state();
        state.salt.set(salt);
        state.code_ranges.set(root.0.into());
        state.new_code.set_known(known);
    }

    /// The serial number of the latest mapping of code.
    pub(crate) fn code_mapped(&self) -> u64 {
        self.state().new_code.mapped()
    }

    /// The trace and the sweep both come here, through `Kernel::forget_stack`, perhaps at once.
    pub(super) fn count_forgotten_stack(&self) {
        self.state().stacks.subtract(1);
    }

    /// `BlockTable` calls this for a block that userspace has taken out.
    pub(super) fn count_removed_block(&self) {
        self.state().blocks.subtract(1);
    }

    pub(super) fn has_private_heaps(&self) -> bool {
        self.state().last_heap.get() != 0
    }

    /// The number of blocks that the trace holds.
    pub(crate) fn blocks(&self) -> u64 {
        self.state().blocks.get()
    }

    /// The number of CPU samples since the trace began.
    pub(crate) fn cpu_samples(&self) -> u64 {
        self.state().cpu_samples.count.get()
    }

    pub(crate) fn totals(&self) -> Totals {
        // The lookup of an array's element cannot fail.
        let per_cpu = self.slots.hits.get_all(&self.number.0.into()).unwrap_or_default();
        let sum = |sum: Hits, hits| sum.combine(hits, u64::wrapping_add);
        let (state, read) = (self.state(), |work: &Work| (work.count.get(), work.ns.get()));
        Totals {
            hits: per_cpu.into_iter().fold(Hits::default(), sum),
            busy_ns: state.busy_ns.get(),
            mappings: read(&state.mappings),
            mapping_bytes: state.mapping_bytes.get(),
            cpu_samples: read(&state.cpu_samples),
        }
    }

    /// The engine calls this at each turn. It starts afresh the counters that go by turns, of which some are
    /// kept for each side of the clock. The programs have just stopped filling the side before `next`.
    pub(crate) fn take_counters(&self, next: Clock) -> Counters {
        let (state, mut losses) = (self.state(), Losses::default());
        state.spills.set(0);
        Loss::ALL.into_iter().for_each(|loss| losses.add(loss, self.counter(loss).take()));
        Counters {
            totals: self.totals(),
            samples: state.samples.take(),
            interval: state.interval.get(),
            interval_floor: state.floor.get(),
            widest_interval: state.widest_interval.take(),
            losses,
            rise: state.swings[1 - next.side()].each_ref().map(|swing| {
                swing.net.set(0);
                swing.high.take()
            }),
        }
    }

    fn counter(&self, loss: Loss) -> &Shared {
        let LossCounters { allocations, frees, stacks, mappings, cpu_samples, life_events } =
            &self.state().losses;
        match loss {
            Loss::Allocations => allocations,
            Loss::Frees => frees,
            Loss::Stacks => stacks,
            Loss::MappingCalls => mappings,
            Loss::CpuSamples => cpu_samples,
            Loss::ProcessEvents => life_events,
        }
    }
}

impl Drop for TraceSlot {
    fn drop(&mut self) {
        self.stop();
        self.slots.free.lock().unwrap_or_else(PoisonError::into_inner).push_back(self.number);
        self.on_release.take().into_iter().for_each(|on_release| on_release());
    }
}
