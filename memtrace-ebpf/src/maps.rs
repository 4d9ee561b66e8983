//! Every map, and the lookups that all programs start with.

use core::mem::MaybeUninit;

use aya_ebpf::Global;
use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_NOEXIST, BPF_RB_AVAIL_DATA};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::{bpf_map_update_elem, bpf_ringbuf_query};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, RingBuf};
use memtrace_common::event::RING_BYTES;
use memtrace_common::kernel::{Settings, SymbolText};
use memtrace_common::ledger::{
    Block, BlockKey, Change, ChangeKey, Clock, FILTER_ENTRIES, StackKey, Tally,
};
use memtrace_common::shared::Shared;
use memtrace_common::table::{Page, PageId};
use memtrace_common::trace::{Hits, MAX_STACKS, MAX_TRACES, Slot, TraceState};
use memtrace_common::unwind::hotspot::Walker;

use crate::gate::Resizing;
use crate::heap::Calls;
use crate::stack::Walk;
use crate::task::Task;
use crate::{context_pointer, recent};

const FEW_CHANGES: u32 = 1 << 12;
pub(crate) const MORE_CHANGES: u32 = 1 << 17;

/// Entries are allocated as they come, so a hash map at rest costs only its buckets: 16 bytes for
/// each entry that it could hold.
const fn on_demand<K, V>(entries: u32) -> HashMap<K, V> {
    HashMap::with_max_entries(entries, BPF_F_NO_PREALLOC)
}

#[map]
pub(crate) static TRACES: Array<TraceState> =
    Array::with_max_entries(MAX_TRACES as u32, BPF_F_MMAPABLE);
#[map]
pub(crate) static HITS: PerCpuArray<Hits> = PerCpuArray::with_max_entries(MAX_TRACES as u32, 0);
/// The processes being followed, by ID, and the slot of each that is traced.
#[map]
pub(crate) static PROCESSES: HashMap<u32, Slot> = on_demand(1 << 15);
#[map]
static THREADS: HashMap<u32, Thread> = on_demand(1 << 16);
/// Never written: a new thread's state is too large to build on the stack.
#[map]
static BLANK_THREAD: Array<Thread> = Array::with_max_entries(1, 0);
/// A CPU sample may interrupt a probe on the same thread, so it has scratch space of its own.
#[map]
pub(crate) static CPU_WALK: PerCpuArray<Walk> = PerCpuArray::with_max_entries(1, 0);

/// Userspace sizes this to fit the quota.
#[map]
pub(crate) static BLOCKS: HashMap<BlockKey, Block> = on_demand(1);
/// How many blocks fall in each class of [`BlockKey::filter_index`]. It is small enough to stay in the
/// CPU's cache, and spares most frees of unsampled blocks a lookup in `BLOCKS`.
#[map]
pub(crate) static FILTER: Array<Shared> = Array::with_max_entries(FILTER_ENTRIES, BPF_F_MMAPABLE);
/// What each stack has outstanding. Userspace has been told the frames of every stack in here.
#[map]
pub(crate) static STACKS: HashMap<StackKey, Tally> = on_demand(MAX_STACKS);
#[map]
static CLOCK: Array<Clock> = Array::with_max_entries(1, 0);
/// Emptying a map takes a pass over all its buckets, so a tick's changes go to a small one first.
#[map]
pub(crate) static CHANGES_0: HashMap<ChangeKey, Change> = on_demand(FEW_CHANGES);
#[map]
pub(crate) static CHANGES_1: HashMap<ChangeKey, Change> = on_demand(FEW_CHANGES);
#[map]
pub(crate) static MORE_CHANGES_0: HashMap<ChangeKey, Change> = on_demand(MORE_CHANGES);
#[map]
pub(crate) static MORE_CHANGES_1: HashMap<ChangeKey, Change> = on_demand(MORE_CHANGES);

/// For each side, nonzero if its larger map is in use.
#[map]
pub(crate) static SPILLED: Array<Shared> = Array::with_max_entries(2, BPF_F_MMAPABLE);

#[map]
pub(crate) static PAGES: HashMap<PageId, Page> = on_demand(1 << 16);
#[map]
pub(crate) static RECENT: Array<recent::Entry> = Array::with_max_entries(1 << recent::BITS, 0);
#[map]
pub(crate) static SYMBOL: Array<SymbolText> = Array::with_max_entries(1, 0);

/// By trace, for each JVM.
#[map]
pub(crate) static WALKERS: HashMap<u64, Walker> = on_demand(MAX_TRACES as u32);
#[map]
pub(crate) static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES as u32, 0);

/// The IDs of processes that are new, or have a new name or cgroup. Nobody is woken for these.
#[map]
pub(crate) static NEWS: RingBuf = RingBuf::with_byte_size(256 << 10, 0);

#[unsafe(no_mangle)]
pub(crate) static SETTINGS: Global<MaybeUninit<Settings>> = Global::new(MaybeUninit::zeroed());

/// Reads one field of the settings. The verifier sees a constant.
macro_rules! setting {
    ($($field:ident).+) => {{
        let settings = (&raw const $crate::maps::SETTINGS).cast::<memtrace_common::kernel::Settings>();
        // SAFETY: the global is a `Settings`, which the loader has filled in. The read is volatile
        // because the compiler believes it to be zero.
        unsafe { (&raw const (*settings).$($field).+).read_volatile() }
    }};
}
pub(crate) use setting;

/// Per-CPU space would not do for this: a uprobe's program can be preempted.
#[repr(C)]
pub(crate) struct Thread {
    pub(crate) calls: Calls,
    pub(crate) resizing: Resizing,
    pub(crate) walk: Walk,
}

impl Thread {
    #[inline(always)]
    pub(crate) fn id() -> u32 {
        bpf_get_current_pid_tgid() as u32
    }

    #[inline(always)]
    pub(crate) fn current() -> Option<&'static mut Self> {
        // SAFETY: only this thread's programs use its entry. They run one at a time, but for a CPU
        // sample, which only reads integers from it.
        THREADS.get_ptr_mut(Self::id()).map(|thread| unsafe { &mut *thread })
    }

    #[inline(always)]
    pub(crate) fn current_or_new() -> Option<&'static mut Self> {
        Self::current().or_else(|| {
            let blank = context_pointer(BLANK_THREAD.get(0)?);
            let (map, key) = (context_pointer(&THREADS), Self::id());
            // SAFETY: the key and the value have the map's types.
            unsafe { bpf_map_update_elem(map, context_pointer(&key), blank, BPF_NOEXIST.into()) };
            Self::current()
        })
    }

    #[inline(always)]
    pub(crate) fn forget() {
        // Most threads have no entry.
        let _ = THREADS.remove(Self::id());
    }
}

/// Looks up a value that others may be using too.
#[inline(always)]
pub(crate) fn find<K, V: Sync>(map: &'static HashMap<K, V>, key: &K) -> Option<&'static V> {
    // SAFETY: the memory of a deleted entry stays valid, and of the same type, while a program
    // runs; and values change only through `Shared`.
    unsafe { map.get(key) }
}

/// A trace that is recording.
#[derive(Clone, Copy)]
pub(crate) struct Trace {
    pub(crate) id: u64,
    pub(crate) state: &'static TraceState,
}

impl Trace {
    #[inline(always)]
    pub(crate) fn in_slot(slot: Slot) -> Option<Self> {
        let state = TRACES.get(slot.0.into())?;
        let id = state.id.get();
        (id != 0).then_some(Self { id, state })
    }

    #[inline(always)]
    pub(crate) fn of_current_process() -> Option<Self> {
        Self::in_slot(*find(&PROCESSES, &Task::current_pid()?)?)
    }
}

#[inline(always)]
pub(crate) fn clock() -> Option<Clock> {
    // SAFETY: the pointer is to a live map value. Userspace changes it, so it is read just once.
    CLOCK.get_ptr(0).map(|clock| unsafe { clock.read_volatile() })
}

/// Whether a bulky event may be sent. The last of the ring is kept for the small events that
/// cannot be done without, and a trace that has filled its share of a map gets less of it.
#[inline(always)]
pub(crate) fn ring_has_room(is_greedy: bool) -> bool {
    // SAFETY: `EVENTS` is a ring buffer.
    let used = unsafe { bpf_ringbuf_query(context_pointer(&EVENTS), BPF_RB_AVAIL_DATA.into()) };
    used < RING_BYTES as u64 / 8 * if is_greedy { 5 } else { 7 }
}
