//! The changes to the heap that come through the ring, and not from the kernel's maps. Each waits for the
//! turn that gathers its clock.

use std::collections::HashSet;

use memtrace_common::ledger::{Block, Clock, HeapId};
use memtrace_common::sampling::RawWeight;
use memtrace_profile::record::{Account, Weight};
use memtrace_profile::time::Tick;
use memtrace_profile::trace::{Loss, Losses};

use crate::kernel::{Kernel, TraceSlot};
use crate::model::RawChange;

#[derive(Default)]
pub(super) struct LateChanges {
    /// The changes that the maps had no room for.
    spilled: Vec<(Clock, RawChange)>,
    destroyed_heaps: Vec<(Clock, HeapId)>,
}

impl LateChanges {
    pub(super) fn add_spilled(&mut self, clock: Clock, change: RawChange) {
        self.spilled.push((clock, change));
    }

    pub(super) fn add_destroyed_heap(&mut self, clock: Clock, heap: HeapId) {
        self.destroyed_heaps.push((clock, heap));
    }

    /// The spilled changes from before the programs began to fill `next`.
    pub(super) fn take_spilled(&mut self, next: Clock) -> impl Iterator<Item = RawChange> {
        self.spilled.extract_if(.., move |(clock, _)| *clock != next).map(|(_, change)| change)
    }

    /// Takes the blocks of the heaps that were destroyed before `next` out of the kernel's table, and
    /// returns their frees. That takes a pass over the whole table.
    pub(super) fn take_destroyed(
        &mut self,
        next: Clock,
        (kernel, slot): (&Kernel, &TraceSlot),
        losses: &mut Losses,
    ) -> Vec<RawChange> {
        let due = self.destroyed_heaps.extract_if(.., |(clock, _)| *clock != next);
        let heaps: HashSet<HeapId> = due.map(|(_, heap)| heap).collect();
        if heaps.is_empty() {
            return Vec::new();
        }
        let failed = |_: &_| losses.add(Loss::Frees, heaps.len() as u64);
        let mut blocks = kernel.blocks().of(slot).inspect_err(failed).unwrap_or_default();
        blocks.retain(|live| heaps.contains(&live.1.heap) && kernel.blocks().remove(slot, live));
        blocks.into_iter().map(|(_, block)| free_of(block)).collect()
    }
}

fn free_of(Block { stack, weight, born, .. }: Block) -> RawChange {
    let RawWeight { bytes, objects, variance } = weight;
    let (allocated, freed) = (Weight::default(), Weight { bytes, objects, variance });
    RawChange { account: Account::Heap, stack, origin: stack, born: Tick(born), allocated, freed }
}
