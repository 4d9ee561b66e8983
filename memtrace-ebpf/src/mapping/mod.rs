//! Reports the system calls that change a traced process's address space.
//!
//! A call is chosen by its arguments, which are still in their registers, and reported with its result.
//! [`effects`] works that result out, and [`syscall_exit`] serves the kernels on which that costs too much.

pub(crate) mod effects;
mod overlay;
mod sampling;

use memtrace_common::arch::syscall::{BRK, MMAP, MPROTECT, MREMAP, MUNMAP, PKEY_MPROTECT};
use memtrace_common::event::{Kind, Mapping};
use memtrace_common::ledger::StackHash;

use crate::arch::pt_regs;
use crate::ring::{self, Share};
use crate::stack::identify_or_hand_over;
use crate::task::{count_work, now_ns};
use crate::thread::Thread;
use crate::trace::Trace;
use crate::{arch, code};

const PROT_EXEC: u64 = 4;
const MAP_FIXED: u64 = 0x10;
const MREMAP_FIXED: u64 = 2;
const MAP_ANONYMOUS: u64 = 0x20;
const MAX_ERRNO: u64 = 4095;

/// This runs at the end of every system call on the machine, so it looks at the call's number first.
#[inline(always)]
pub(crate) fn syscall_exit(registers: &pt_regs, result: &u64) -> Option<()> {
    let trace = is_mapping_call(registers).then(Trace::of_current_process)??;
    report(trace, registers, result, choose(trace, registers)?)
}

#[inline(always)]
fn is_mapping_call(registers: &pt_regs) -> bool {
    let number = arch::syscall_number(registers);
    matches!(number, MMAP | MPROTECT | MUNMAP | BRK | MREMAP | PKEY_MPROTECT)
}

/// Returns the [stride](memtrace_common::event::Mapping::stride) of a call that is to be reported.
#[inline(always)]
fn choose(trace: Trace, registers: &pt_regs) -> Option<u64> {
    sampling::draw(trace, registers).or_else(|| {
        let matters = maps_code(registers)
            || sampling::is_marked(trace, registers)
            || overlay::find(trace, registers).is_some();
        matters.then_some(0)
    })
}

#[inline(always)]
fn report(trace: Trace, registers: &pt_regs, result: &u64, stride: u64) -> Option<()> {
    if *result >= MAX_ERRNO.wrapping_neg() {
        return None;
    }
    overlay::check(trace, registers);
    sampling::mark(trace, registers, *result, stride);
    let started = now_ns();
    let is_walked = stride != 0 && may_add_memory(registers);
    let stack = if is_walked { caller(trace, registers) } else { StackHash::LOST };
    // The arguments are read again, since BPF has too few registers to keep them during the walk.
    let [address, length, third, flags, descriptor, offset] = arch::syscall_arguments(registers);
    let event = Mapping {
        header: trace.header(Kind::MAPPING),
        stack,
        thread: Thread::id().into(),
        number: arch::syscall_number(registers),
        arguments: [address, length, third, flags, descriptor],
        result: *result,
        stride,
    };
    if !ring::admits(trace, Share::Ordinary) || !ring::send_in_time(&event) {
        trace.state.losses.mappings.add(1);
    }
    if maps_code(registers) {
        let descriptor = (flags & MAP_ANONYMOUS == 0).then_some(descriptor as u32);
        code::mapped(trace, *result, length, descriptor, offset);
    }
    let is_anonymous = arch::syscall_number(registers) == MMAP && flags & MAP_ANONYMOUS != 0;
    let [start, end] = &trace.state.held_at_bytes;
    if is_anonymous && (start.get()..end.get()).contains(&length) {
        code::hold(trace);
    }
    count_work(&trace.state.mappings, started);
    Some(())
}

#[inline(always)]
fn may_add_memory(registers: &pt_regs) -> bool {
    let [_, _, protection, flags, ..] = arch::syscall_arguments(registers);
    match arch::syscall_number(registers) {
        MMAP => flags & MAP_ANONYMOUS != 0 && protection != 0,
        MPROTECT | PKEY_MPROTECT => protection != 0,
        number => number != MUNMAP,
    }
}

#[inline(always)]
fn maps_code(registers: &pt_regs) -> bool {
    let [_, _, protection, ..] = arch::syscall_arguments(registers);
    arch::syscall_number(registers) == MMAP && protection & PROT_EXEC != 0
}

#[inline(always)]
fn caller(trace: Trace, registers: &pt_regs) -> StackHash {
    // SAFETY: this is the one use of the thread's state in this run of the program.
    let Some(Thread { walker, .. }) = (unsafe { Thread::current_or_new() }) else {
        trace.state.losses.stacks.add(1);
        return StackHash::LOST;
    };
    walker.stack().find_return_probes();
    let start = arch::frame_at(registers, arch::pc(registers).wrapping_sub(1));
    identify_or_hand_over(trace, walker, start)
}
