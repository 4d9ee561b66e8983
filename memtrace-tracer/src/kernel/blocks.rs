//! The table of live blocks, which all traces share.

use std::io;

use anyhow::Result;
use memtrace_common::address::Address;
use memtrace_common::ledger::{Block, BlockKey, HeapId};
use memtrace_common::sampling::RawWeight;
use memtrace_common::shared::Shared;
use memtrace_profile::trace::TraceId;

use super::late_map::LateMap;
use super::map::{Map, SharedArray};
use super::programs::Programs;
use super::slots::TraceSlot;

pub(crate) struct BlockTable {
    /// The programs put a block into `more` if `few` has no room.
    few: Map<BlockKey, Block>,
    more: LateMap<BlockKey, Block>,
    filter: SharedArray<Shared>,
    heaps: Map<BlockKey, HeapId>,
    capacity: u64,
}

impl BlockTable {
    pub(super) fn open(programs: &Programs, capacity: u32) -> Result<Self> {
        Ok(Self {
            few: programs.map("BLOCKS")?,
            more: LateMap::new(programs, "MORE_BLOCKS", 0, capacity)?,
            filter: programs.shared_array("FILTER")?,
            heaps: programs.map("HEAPS")?,
            capacity: capacity.into(),
        })
    }

    pub(super) fn enlarge(&self) -> io::Result<()> {
        self.more.make()
    }

    fn maps(&self) -> impl Iterator<Item = &Map<BlockKey, Block>> {
        std::iter::once(&self.few).chain(self.more.get())
    }

    fn for_each(&self, mut visit: impl FnMut(&BlockKey, &Block)) -> io::Result<()> {
        self.maps().try_for_each(|map| map.for_each(&mut visit))
    }

    /// How many blocks all traces together can hold, once the table has been enlarged.
    pub(crate) fn capacity(&self) -> u64 {
        self.capacity
    }

    pub(crate) fn sweep(&self, is_dead: impl Fn(TraceId) -> bool) -> io::Result<()> {
        self.for_each(|key, _| _ = is_dead(TraceId(key.trace as u32)) && self.delete(key))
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
        self.each_of(slot.id(), |address, block| found.push((address, block)))?;
        Ok(found)
    }

    /// The same, one at a time.
    pub(crate) fn each_of(
        &self,
        trace: TraceId,
        mut visit: impl FnMut(Address, Block),
    ) -> io::Result<()> {
        self.for_each(|key, &block| {
            if key.trace == u64::from(trace.0) {
                visit(Address(key.address), block);
            }
        })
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
        let new = Block { weight, ..block.1 };
        let replace = |key| self.maps().any(|map| map.replace(&key, &new).is_ok());
        self.key_if_live(slot, block).is_some_and(replace)
    }

    /// Another block may have been given the address since.
    fn key_if_live(
        &self,
        slot: &TraceSlot,
        (address, block): &(Address, Block),
    ) -> Option<BlockKey> {
        let key = BlockKey { trace: slot.key(), address: address.0 };
        let found = self.maps().find_map(|map| map.get(&key).ok())?;
        (bytemuck::bytes_of(&found) == bytemuck::bytes_of(block)).then_some(key)
    }

    fn delete(&self, key: &BlockKey) -> bool {
        let class = &self.filter.as_slice()[key.filter_index() as usize];
        self.maps().any(|map| map.remove(key)).then(|| class.subtract(1)).is_some()
    }
}
