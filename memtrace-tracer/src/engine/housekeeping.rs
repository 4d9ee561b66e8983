//! Clears away what ended traces have left: unused modules, and entries in the kernel's maps. A sweep
//! takes a pass over a whole map, so it waits until there is enough to clear.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use memtrace_common::ledger::FEW_BLOCKS;
use memtrace_common::trace::MAX_STACKS;
use memtrace_profile::time;

use super::message::Message;
use super::seats::Seats;
use super::workers::Workers;
use crate::govern::BlockCapacity;
use crate::kernel::Kernel;
use crate::modules::ModuleCache;

/// The table of blocks is swept once ended traces have left this many in it.
const BLOCKS_WORTH_A_SWEEP: u64 = 10_000;
/// A sweep spares the stacks that have come up again within this many seconds.
const STACK_LIFETIME: u32 = 60;

pub(super) struct Housekeeping {
    kernel: Arc<Kernel>,
    modules: Arc<ModuleCache>,
    /// The number of blocks that ended traces have left in the table.
    dead_blocks: u64,
    /// The number of stacks that the kernel has reported since their map was last swept.
    new_stacks: u64,
    is_under_way: bool,
}

impl Housekeeping {
    pub(super) fn new(kernel: Arc<Kernel>, modules: Arc<ModuleCache>) -> Self {
        Self { kernel, modules, dead_blocks: 0, new_stacks: 0, is_under_way: false }
    }

    pub(super) fn count_dead_blocks(&mut self, blocks: u64) {
        self.dead_blocks += blocks;
    }

    pub(super) fn count_stack(&mut self) {
        self.new_stacks += 1;
    }

    /// The room in the table of blocks. It `is_shared` if more traces may come.
    pub(super) fn capacity(&self, seats: &Seats, is_shared: bool) -> BlockCapacity {
        let (all, held) =
            (self.kernel.blocks().capacity(), seats.slots().map(|slot| slot.blocks()));
        BlockCapacity {
            spare: all.saturating_sub(held.sum::<u64>() + self.dead_blocks),
            share: (is_shared || seats.count() > 1).then_some(all / 4 * 3),
        }
    }

    /// Has a worker clear what is worth clearing, unless one is still at it.
    pub(super) fn start(&mut self, seats: &Seats, workers: &Workers) {
        if std::mem::replace(&mut self.is_under_way, true) {
            return;
        }
        let blocks = Some(self.dead_blocks).filter(|&dead| dead > BLOCKS_WORTH_A_SWEEP);
        let sweeps_stacks = self.new_stacks > u64::from(MAX_STACKS) / 4;
        if sweeps_stacks {
            self.new_stacks = 0;
        }
        let is_filling = seats.slots().any(|slot| slot.blocks() > u64::from(FEW_BLOCKS) / 2);
        let slots = seats.slots().filter(|_| blocks.is_some() || sweeps_stacks);
        let live: HashMap<_, _> = slots.map(|slot| (slot.id(), Arc::clone(slot))).collect();
        let (kernel, modules, last_id) =
            (Arc::clone(&self.kernel), Arc::clone(&self.modules), seats.last_id());
        let tidy = move || {
            if is_filling {
                kernel.enlarge_maps();
            }
            modules.evict(Instant::now());
            // A trace may begin while the sweep is under way.
            let is_dead = |id| id <= last_id && !live.contains_key(&id);
            if blocks.is_some() {
                kernel.blocks().sweep(is_dead)?;
            }
            if sweeps_stacks {
                let since = time::tick_of(time::now()) - STACK_LIFETIME;
                kernel.sweep_stacks(since, |id| live.get(&id), is_dead)?;
            }
            Ok(blocks.unwrap_or(0))
        };
        workers.submit(move || Message::Tidied(tidy()));
    }

    pub(super) fn on_finished(&mut self, freed_blocks: u64) {
        (self.dead_blocks, self.is_under_way) = (self.dead_blocks - freed_blocks, false);
    }
}
