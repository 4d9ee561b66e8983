//! Reports the system calls that change a traced process's address space.
//!
//! This runs at the end of every system call on the machine, so all else waits until the call's
//! number has been looked at. The arguments are still in their registers then, which spares a
//! second program at the entry.

use aya_ebpf::bindings::pt_regs;
use memtrace_common::event::syscall::{BRK, MMAP, MPROTECT, MREMAP, MUNMAP, PKEY_MPROTECT};
use memtrace_common::event::{Header, Kind, Mapping};
use memtrace_common::ledger::{StackHash, TraceId};
use memtrace_common::unwind::Registers;

use crate::maps::{EVENTS, Thread, Trace, ring_has_room};
use crate::task::{now_ns, work_since};
use crate::{code, snapshot};

const PROT_EXEC: u64 = 4;
const MAP_ANONYMOUS: u64 = 0x20;
const MAX_ERRNO: u64 = 4095;

#[inline(always)]
pub(crate) fn syscall_exit(registers: &pt_regs, result: &u64) -> Option<()> {
    let number = registers.orig_rax;
    if !matches!(number, MMAP | MPROTECT | MUNMAP | BRK | MREMAP | PKEY_MPROTECT)
        || *result >= MAX_ERRNO.wrapping_neg()
    {
        return None;
    }
    let trace = Trace::of_current_process()?;
    let started = now_ns();
    let (protection, is_anonymous) = (registers.rdx, registers.r10 & MAP_ANONYMOUS != 0);
    let may_add_memory = match number {
        MMAP => is_anonymous && protection != 0,
        MPROTECT | PKEY_MPROTECT => protection != 0,
        _ => number != MUNMAP,
    };
    let stack = if may_add_memory { caller(trace, registers) } else { StackHash::LOST };
    let event = Mapping {
        header: Header { kind: Kind::MAPPING, trace: trace.id as TraceId },
        stack,
        thread: Thread::id().into(),
        number,
        arguments: [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8],
        result: *result,
    };
    if !ring_has_room(false) || EVENTS.output::<Mapping>(event, 0).is_err() {
        trace.state.losses.mappings.add(1);
    }
    if number == MMAP && protection & PROT_EXEC != 0 {
        let descriptor = (!is_anonymous).then_some(registers.r8 as u32);
        code::mapped(trace, *result, registers.rsi, descriptor, registers.r9);
    }
    trace.state.other_ns.add(work_since(started));
    Some(())
}

#[inline(always)]
fn caller(trace: Trace, registers: &pt_regs) -> StackHash {
    let Some(Thread { walk, .. }) = Thread::current_or_new() else {
        trace.state.losses.stacks.add(1);
        return StackHash::LOST;
    };
    walk.stack.find_return_probes();
    let pc = registers.rip.wrapping_sub(1);
    let start = Registers::new(pc, registers.rsp, registers.rbp, registers.rbx);
    snapshot::identify_or_hand_over(trace, walk, start)
}
