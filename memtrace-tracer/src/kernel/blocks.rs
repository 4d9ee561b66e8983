//! The table of live blocks, which all traces share.

use std::io;

use anyhow::Result;
use memtrace_common::address::Address;
use memtrace_common::ledger::{Block, BlockKey, HeapId};
use memtrace_common::sampling::RawWeight;
use memtrace_common::shared::Shared;
use memtrace_profile::trace::TraceId;

use super::map::{Map, SharedArray};
use super::programs::Programs;
use super::slots::TraceSlot;

pub(crate) struct BlockTable {
    blocks: Map<BlockKey, Block>,
    filter: SharedArray<Shared>,
    heaps: Map<BlockKey, HeapId>,
    capacity: u64,
}

impl BlockTable {
    pub(super) fn open(programs: &Programs, capacity: u64) -> Result<Self> {
        Ok(Self {
            blocks: programs.map("BLOCKS")?,
            filter: programs.shared_array("FILTER")?,
            heaps: programs.map("HEAPS")?,
            capacity,
        })
    }

    /// How many blocks all traces together can hold.
    pub(crate) fn capacity(&self) -> u64 {
        self.capacity
    }

    pub(crate) fn sweep(&self, is_dead: impl Fn(TraceId) -> bool) -> io::Result<()> {
        self.blocks.for_each(|key, _| _ = is_dead(TraceId(key.trace as u32)) && self.delete(key))
    }

    /// Forgets the private heaps of a trace that has ended.
    pub(super) fn forget_heaps(&self, slot: &TraceSlot) -> io::Result<()> {
        if !slot.has_private_heaps() {
            return Ok(());
        }
        self.heaps.for_each(|key, _| _ = key.trace == slot.key() && self.heaps.remove(key))
    }

    /// The blocks of one trace. This takes a pass over the whole table.
    pub(crate) fn of(&self, slot: &TraceSlot) -> io::Result<Vec<(Address, Block)>> {
        let mut found = Vec::new();
        self.blocks.for_each(|key, &block| {
            found.extend((key.trace == slot.key()).then_some((Address(key.address), block)))
        })?;
        Ok(found)
    }

    /// Takes a block out of the table, and leaves it outstanding. Returns false if it has been freed.
    pub(crate) fn remove(&self, slot: &TraceSlot, block: &(Address, Block)) -> bool {
        let is_removed = self.key_if_live(slot, block).is_some_and(|key| self.delete(&key));
        is_removed.then(|| slot.count_removed_block()).is_some()
    }

    /// Sets what a block's free will count as. Returns false if it has been freed.
    pub(crate) fn reweigh(
        &self,
        slot: &TraceSlot,
        block: &(Address, Block),
        weight: RawWeight,
    ) -> bool {
        let replace = |key| self.blocks.replace(&key, &Block { weight, ..block.1 }).is_ok();
        self.key_if_live(slot, block).is_some_and(replace)
    }

    /// Another block may have been given the address since.
    fn key_if_live(
        &self,
        slot: &TraceSlot,
        (address, block): &(Address, Block),
    ) -> Option<BlockKey> {
        let key = BlockKey { trace: slot.key(), address: address.0 };
        let found = self.blocks.get(&key).ok()?;
        (bytemuck::bytes_of(&found) == bytemuck::bytes_of(block)).then_some(key)
    }

    fn delete(&self, key: &BlockKey) -> bool {
        let class = &self.filter.as_slice()[key.filter_index() as usize];
        self.blocks.remove(key).then(|| class.subtract(1)).is_some()
    }
}
