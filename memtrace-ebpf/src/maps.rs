//! The maps that userspace uses too. A map that only one module uses is declared in that module.

use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::{self, ArrayOfMaps};
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, RingBuf};
use memtrace_common::event::RING_BYTES;
use memtrace_common::kernel::{Peek, SymbolText};
use memtrace_common::ledger::{
    Block, BlockKey, Change, ChangeKey, Clock, FEW_BLOCKS, FILTER_ENTRIES, HeapId, StackKey,
};
use memtrace_common::shared::Shared;
use memtrace_common::table::{MAX_PAGES, Page, PageId};
use memtrace_common::trace::{Followed, Hits, MAX_STACKS, MAX_TRACES, TraceState};
use memtrace_common::walk::{hotspot, python};

const FEW_CHANGES: u32 = 1 << 12;

/// Entries are allocated as they come, so a hash map at rest costs only its buckets: 16 bytes for
/// each entry that it could hold.
pub(crate) const fn on_demand<K, V>(entries: u32) -> HashMap<K, V> {
    HashMap::with_max_entries(entries, BPF_F_NO_PREALLOC)
}

/// Places for `N` such hash maps, which are empty until userspace has made maps of the size that it wants.
type Later<K, V, const N: usize> =
    ArrayOfMaps<btf_maps::HashMap<K, V, 1, { BPF_F_NO_PREALLOC as usize }>, N>;

#[map]
pub(crate) static TRACES: Array<TraceState> =
    Array::with_max_entries(MAX_TRACES as u32, BPF_F_MMAPABLE);
#[map]
pub(crate) static HITS: PerCpuArray<Hits> = PerCpuArray::with_max_entries(MAX_TRACES as u32, 0);
/// The processes being followed, by ID.
#[map]
pub(crate) static PROCESSES: HashMap<u32, Followed> = on_demand(1 << 15);
/// Counts the forks, execs and exits that the ring had no room for, of traced processes or not.
#[map]
pub(crate) static LOST_LIFE_EVENTS: Array<Shared> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
pub(crate) static BLOCKS: HashMap<BlockKey, Block> = on_demand(FEW_BLOCKS);
#[btf_map]
pub(crate) static MORE_BLOCKS: Later<BlockKey, Block, 1> = Later::new();
/// How many blocks fall in each class of [`BlockKey::filter_index`]. It is small enough to stay in the
/// CPU's cache, and spares most frees of unsampled blocks a lookup in `BLOCKS`.
#[map]
pub(crate) static FILTER: Array<Shared> = Array::with_max_entries(FILTER_ENTRIES, BPF_F_MMAPABLE);
/// The private heaps that hold recorded blocks, or have held any, by their addresses.
#[map]
pub(crate) static HEAPS: HashMap<BlockKey, HeapId> = on_demand(1 << 14);
/// The stacks whose frames userspace has been told, each with the last second in which it was met again.
#[map]
pub(crate) static STACKS: HashMap<StackKey, Shared> = on_demand(MAX_STACKS);
#[map]
static CLOCK: Array<Clock> = Array::with_max_entries(1, 0);
/// Emptying a map takes a pass over all its buckets, so a tick's changes go to a small one first.
#[map]
pub(crate) static CHANGES_0: HashMap<ChangeKey, Change> = on_demand(FEW_CHANGES);
#[map]
pub(crate) static CHANGES_1: HashMap<ChangeKey, Change> = on_demand(FEW_CHANGES);
/// There is one of these for each side of the clock.
#[btf_map]
pub(crate) static MORE_CHANGES: Later<ChangeKey, Change, 2> = Later::new();

/// For each side, nonzero if its larger map is in use.
#[map]
pub(crate) static SPILLED: Array<Shared> = Array::with_max_entries(2, BPF_F_MMAPABLE);

#[map]
pub(crate) static PAGES: HashMap<PageId, Page> = on_demand(MAX_PAGES);
#[map]
pub(crate) static SYMBOL: Array<SymbolText> = Array::with_max_entries(1, 0);
#[map]
pub(crate) static PEEK: Array<Peek> = Array::with_max_entries(1, 0);

/// The layout of each traced JVM, by the number of its trace.
#[map]
pub(crate) static HOTSPOT_WALKERS: HashMap<u64, hotspot::Walker> = on_demand(MAX_TRACES as u32);
/// The same for each traced CPython.
#[map]
pub(crate) static PYTHON_WALKERS: HashMap<u64, python::Walker> = on_demand(MAX_TRACES as u32);
#[map]
pub(crate) static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES as u32, 0);

/// The IDs of processes that are new, or have a new name or cgroup. Nobody is woken for these.
#[map]
pub(crate) static PROCESS_EVENTS: RingBuf = RingBuf::with_byte_size(256 << 10, 0);

/// Looks up a value that others may be using too.
#[inline(always)]
pub(crate) fn find<K, V: Sync>(map: &'static HashMap<K, V>, key: &K) -> Option<&'static V> {
    // SAFETY: the memory of a deleted entry stays valid, and of the same type, while a program
    // runs; and values change only through `Shared` or by being replaced whole.
    unsafe { map.get(key) }
}

#[inline(always)]
pub(crate) fn clock() -> Option<Clock> {
    // SAFETY: the pointer is to a live map value. Userspace changes it, so it is read just once.
    CLOCK.get_ptr(0).map(|clock| unsafe { clock.read_volatile() })
}
