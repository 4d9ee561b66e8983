//! The table of live blocks. It is two hash maps, of which userspace makes the large one only when the
//! small one may not be enough.

use aya_ebpf::bindings::BPF_NOEXIST;
use memtrace_common::ledger::{Block, BlockKey, FEW_BLOCKS};
use memtrace_common::sampling::floor_for_occupancy;

use crate::maps::{BLOCKS, FILTER, MORE_BLOCKS, find};
use crate::trace::Trace;

/// Adds a block at an address that has none. Fails if there is no room.
#[inline(always)]
pub(super) fn insert(trace: Trace, address: u64, block: &Block) -> Option<()> {
    let key = BlockKey { trace: trace.id, address };
    let may_fit = trace.state.blocks.get() < FEW_BLOCKS.into();
    if !may_fit || BLOCKS.insert(&key, block, BPF_NOEXIST.into()).is_err() {
        MORE_BLOCKS.get(0)?.insert(&key, block, BPF_NOEXIST.into()).ok()?;
    }
    FILTER.get(key.filter_index())?.add(1);
    follow_occupancy(trace, trace.state.blocks.add(1));
    Some(())
}

/// Removes a block from the table, leaving it outstanding until it is released or put back.
#[inline(always)]
pub(super) fn take(trace: Trace, address: u64) -> Option<Block> {
    let key = BlockKey { trace: trace.id, address };
    let class = FILTER.get(key.filter_index()).filter(|class| class.get() != 0)?;
    let (block, removal) = match find(&BLOCKS, &key) {
        Some(&block) => (block, BLOCKS.remove(&key)),
        None => {
            let more = MORE_BLOCKS.get(0)?;
            // SAFETY: the reasons of `find` hold for this map too.
            (*unsafe { more.get(&key) }?, more.remove(&key))
        }
    };
    removal.ok()?;
    class.subtract(1);
    follow_occupancy(trace, trace.state.blocks.subtract(1));
    Some(block)
}

#[inline(always)]
fn follow_occupancy(Trace { state, .. }: Trace, blocks: u64) {
    if state.adaptive.get() != 0 {
        let floor = floor_for_occupancy(blocks, state.quota.get());
        // Every probe reads this cache line, so it is written only when it must be.
        if floor != state.floor.get() {
            state.floor.set(floor);
        }
    }
}
