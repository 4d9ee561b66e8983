//! What the programs remember of each thread between hits.

mod calls;

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_map_update_elem;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use memtrace_common::memory::ReturnProbe;

pub(crate) use self::calls::{Call, Calls, Resizing};
use crate::maps::on_demand;
use crate::stack::StackWalker;
use crate::task::context_pointer;

#[map]
static THREADS: HashMap<u32, Thread> = on_demand(1 << 16);
/// A new thread's state is too large to build on the stack, so it is copied from here.
#[map]
static BLANK_THREAD: Array<Thread> = Array::with_max_entries(1, 0);

/// Per-CPU space would not do for this, because a uprobe's program can be preempted.
#[repr(C)]
pub(crate) struct Thread {
    pub(crate) calls: Calls,
    pub(crate) resizing: Resizing,
    pub(crate) walker: StackWalker,
}

// The hash map adds a header of its own, and the kernel allocates from classes of sizes.
const _: () = assert!(size_of::<Thread>() + 64 <= 8192);

impl Thread {
    #[inline(always)]
    pub(crate) fn id() -> u32 {
        bpf_get_current_pid_tgid() as u32
    }

    /// # Safety
    ///
    /// A run of a program may take this reference only once, and not in an interrupt. No other
    /// reference exists then, since only the thread's own programs use its entry, one at a time.
    #[inline(always)]
    pub(crate) unsafe fn current() -> Option<&'static mut Self> {
        // SAFETY: the caller promises that this is the only reference.
        THREADS.get_ptr_mut(&Self::id()).map(|thread| unsafe { &mut *thread })
    }

    /// # Safety
    ///
    /// The rule of [`Self::current`] holds here too.
    #[inline(always)]
    pub(crate) unsafe fn current_or_new() -> Option<&'static mut Self> {
        // SAFETY: the caller's promise covers both lookups, of which one at most gives a reference.
        // The key and the blank value have the map's types.
        unsafe {
            Self::current().or_else(|| {
                let blank = context_pointer(BLANK_THREAD.get(0)?);
                let (map, key) = (context_pointer(&THREADS), Self::id());
                bpf_map_update_elem(map, context_pointer(&key), blank, BPF_NOEXIST.into());
                Self::current()
            })
        }
    }

    /// The thread's last call that was given a return probe, and whether that is still under way.
    /// An interrupt may ask this.
    #[inline(always)]
    pub(crate) fn last_return() -> Option<(ReturnProbe, bool)> {
        // SAFETY: the pointer is to a live map value.
        THREADS.get_ptr(&Self::id()).map(|it| unsafe { Calls::last_return(&raw const (*it).calls) })
    }

    #[inline(always)]
    pub(crate) fn forget() {
        // Most threads have no entry.
        let _ = THREADS.remove(&Self::id());
    }
}
