//! Follows the private heaps that a program makes for itself, and can destroy with all their blocks.
//!
//! Each block is marked with its heap. When that is destroyed, userspace takes the blocks out of the
//! table, since finding them is far too slow to do here.

use aya_ebpf::bindings::BPF_NOEXIST;
use memtrace_common::event::{HeapDestroyed, Kind};
use memtrace_common::ledger::{BlockKey, HeapId};
use memtrace_common::probe::Role;

use super::account;
use crate::maps::{HEAPS, clock, find};
use crate::ring::{self, Share};
use crate::trace::Trace;

/// The mark for a new block from the heap at `address`, which is 0 for the default heap.
#[inline(always)]
pub(super) fn mark(trace: Trace, address: u64) -> HeapId {
    if address == 0 {
        return HeapId::NONE;
    }
    let key = BlockKey { trace: trace.id, address };
    let id = find(&HEAPS, &key).or_else(|| {
        // If another CPU got there first, its number is as good.
        let _ =
            HEAPS.insert(&key, &HeapId(trace.state.last_heap.add(1) as u32), BPF_NOEXIST.into());
        find(&HEAPS, &key)
    });
    id.copied().unwrap_or_else(|| {
        trace.state.has_unmarked_blocks.set(1);
        HeapId::NONE
    })
}

/// The program is calling a function with this role on the heap at `address`.
#[inline(always)]
pub(super) fn called(trace: Trace, role: Role, address: u64) -> Option<()> {
    let state = trace.state;
    if role == Role::SHARE_HEAP {
        state.has_unmarked_blocks.set(1);
        return None;
    }
    let is_destroyed = role == Role::DESTROY_HEAP;
    // Nobody knows how many blocks the heap had, so each that it may have had counts as a lost free.
    if is_destroyed && state.has_unmarked_blocks.get() != 0 {
        state.losses.frees.add(state.blocks.get());
    }
    let key = BlockKey { trace: trace.id, address };
    let heap = *find(&HEAPS, &key)?;
    HEAPS.remove(&key).ok().filter(|()| is_destroyed)?;
    let (header, clock) = (trace.header(Kind::HEAP_DESTROYED), clock()?);
    account::close_peak(trace, clock);
    let event = HeapDestroyed { header, clock, heap, _padding: 0 };
    if !ring::has_room(Share::Ordinary) || !ring::send_in_time(&event) {
        state.losses.frees.add(state.blocks.get());
    }
    Some(())
}
