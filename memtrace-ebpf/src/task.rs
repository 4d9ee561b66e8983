//! Asking the kernel: for its structures, the current thread's memory, the time and chance.

use aya_ebpf::cty::c_void;
use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_get_prandom_u32, bpf_ktime_get_ns, bpf_loop, bpf_probe_read_user_str,
};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_probe_read_kernel, bpf_probe_read_user};
use memtrace_common::trace::Work;

use crate::settings::setting;

/// Follows a chain of fields: `field!(task, task_mm, mm_stack_start)`.
macro_rules! field {
    ($base:expr, $offset:ident) => {
        $crate::task::read_kernel($base, $crate::settings::setting!(offsets.$offset))
    };
    ($base:expr, $offset:ident, $($rest:ident),+) => {
        field!(field!($base, $offset), $($rest),+)
    };
}
pub(crate) use field;

/// A reference in the form that the kernel's helpers take.
#[inline(always)]
pub(crate) fn context_pointer<T>(context: &T) -> *mut c_void {
    core::ptr::from_ref(context).cast_mut().cast()
}

/// Gives zero where the read fails, so that a chain of reads through a null pointer ends in zero.
#[inline(always)]
pub(crate) fn read_kernel<T: Default>(base: u64, offset: u32) -> T {
    // SAFETY: the helper checks the address, and `T` is always an integer.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset.into()) as *const T) }
        .unwrap_or_default()
}

#[inline(always)]
pub(crate) fn read_user(address: u64) -> Option<u64> {
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_user(address as *const u64) }.ok()
}

/// The size of a string with its terminator, up to 63 MiB. `cursor` must lie in a map value.
#[inline(always)]
pub(crate) fn string_bytes(start: u64, mut cursor: &mut u64) -> u64 {
    extern "C" fn advance(_: u64, cursor: &mut &mut u64) -> u64 {
        let mut piece = [0_u8; 64];
        // SAFETY: the helper checks the source, and `piece` has the size given.
        let copied =
            unsafe { bpf_probe_read_user_str(piece.as_mut_ptr().cast(), 64, **cursor as _) };
        **cursor = cursor.wrapping_add(copied.max(1) as u64 - 1);
        u64::from(copied < 64)
    }
    *cursor = start;
    // SAFETY: the callback's signature is the helper's, and its context outlives the call.
    unsafe { bpf_loop(1 << 20, advance as *mut _, (&raw mut cursor).cast(), 0) };
    cursor.wrapping_sub(start) + 1
}

#[inline(always)]
pub(crate) fn random() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_prandom_u32() }
}

#[inline(always)]
pub(crate) fn now_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// The nanoseconds since `started`, up to a millisecond. A program that takes longer was preempted,
/// and that is no cost of ours.
#[inline(always)]
pub(crate) fn work_since(started: u64) -> u64 {
    now_ns().wrapping_sub(started).min(1_000_000)
}

#[inline(always)]
pub(crate) fn count_work(work: &Work, started: u64) {
    work.count.add(1);
    work.ns.add(work_since(started));
}

/// The address of a `task_struct`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(crate) struct Task(pub(crate) u64);

impl Task {
    #[inline(always)]
    pub(crate) fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { bpf_get_current_task() })
    }

    #[inline(always)]
    pub(crate) fn leader(self) -> Self {
        Self(field!(self.0, task_leader))
    }

    /// The current process's ID, as the tracer sees it.
    #[inline(always)]
    pub(crate) fn current_pid() -> Option<u32> {
        if setting!(pid_namespace) == 0 {
            return Some((bpf_get_current_pid_tgid() >> 32) as u32);
        }
        Self::current().leader().id()
    }

    /// The thread's ID, as the tracer sees it.
    #[inline(always)]
    pub(crate) fn id(self) -> Option<u32> {
        /// The size of a `struct upid`: a number, then its namespace.
        const UPID_BYTES: u32 = 16;
        /// How many nested PID namespaces the tracer may itself be inside.
        const MAX_LEVEL: u32 = 8;

        let wanted = setting!(pid_namespace);
        let pid: u64 = field!(self.0, task_pid);
        let innermost: u32 = field!(pid, pid_level);
        for level in 0..=MAX_LEVEL {
            let upid = setting!(offsets.pid_numbers) + level * UPID_BYTES;
            let namespace: u32 = field!(read_kernel(pid, upid + 8), pid_namespace_inode);
            if wanted == 0 || wanted == namespace {
                return Some(read_kernel(pid, upid));
            }
            if level >= innermost {
                break;
            }
        }
        None
    }
}
