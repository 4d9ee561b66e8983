//! Stops a process that has put a copy of its code in place of the original, as huge-page loaders do.
//!
//! The copy has our breakpoints, but the kernel knows a uprobe only by its file. It would answer them
//! with SIGTRAP. So the process waits until userspace has taken them out.

use aya_ebpf::helpers::generated::bpf_send_signal_thread;
use memtrace_common::arch::syscall::{MMAP, MPROTECT, MREMAP};

use super::{MAP_ANONYMOUS, MAP_FIXED, MREMAP_FIXED, PROT_EXEC};
use crate::arch;
use crate::arch::pt_regs;
use crate::trace::Trace;

/// The loader passes this flag, and may put another library where an unloaded allocator was.
const MAP_DENYWRITE: u64 = 0x800;
const SIGSTOP: u32 = 19;

/// `Some` if the call puts something over probed code. The value tells whether that can run already.
#[inline(always)]
pub(super) fn find(Trace { state, .. }: Trace, registers: &pt_regs) -> Option<bool> {
    let [address, length, third, flags, new_address, _] = arch::syscall_arguments(registers);
    // New anonymous memory is empty. The code is copied into it later, and then made executable.
    let (start, length, has_code) = match arch::syscall_number(registers) {
        MMAP if flags & (MAP_FIXED | MAP_DENYWRITE) == MAP_FIXED => {
            (address, length, flags & MAP_ANONYMOUS == 0)
        }
        MREMAP if flags & MREMAP_FIXED != 0 => (new_address, third, true),
        MPROTECT if third & PROT_EXEC != 0 && state.is_overlaid.get() != 0 => {
            (address, length, true)
        }
        _ => return None,
    };
    let end = start.wrapping_add(length);
    state.probed_code.iter().find(|[first, last]| first.get() < end && start < last.get())?;
    Some(has_code)
}

/// The call has succeeded.
#[inline(always)]
pub(super) fn check(trace: Trace, registers: &pt_regs) -> Option<()> {
    let has_code = find(trace, registers)?;
    trace.state.is_overlaid.set(1);
    // SAFETY: the helper has no preconditions.
    if has_code && unsafe { bpf_send_signal_thread(SIGSTOP) } == 0 {
        trace.state.awaits_repair.set(1);
    }
    Some(())
}
