//! The calling conventions of x86-64, and the marks that uprobes leave on it.

pub(crate) use aya_ebpf::bindings::pt_regs;
use memtrace_common::arch::Registers;

use crate::task::read_user;

/// The instruction that a uprobe puts in place: `int3`.
const BREAKPOINT: u8 = 0xcc;
/// The result register holds `-ENOSYS` until a system call returns.
const NO_RESULT: u64 = 38_u64.wrapping_neg();
/// The trampoline of return probes lies within this many bytes of the start of a page.
pub(crate) const TRAMPOLINE_BYTES: u64 = 32;
/// The trampoline pushes at most this many bytes below the slot of the return address.
pub(crate) const TRAMPOLINE_STACK_BYTES: u64 = 16;

#[inline(always)]
pub(crate) fn pc(registers: &pt_regs) -> u64 {
    registers.rip
}

#[inline(always)]
pub(crate) fn first_argument(registers: &pt_regs) -> u64 {
    registers.rdi
}

#[inline(always)]
pub(crate) fn result(registers: &pt_regs) -> u64 {
    registers.rax
}

/// Where the return address lies, at a function's entry or at its `ret`.
#[inline(always)]
pub(crate) fn return_slot(registers: &pt_regs) -> u64 {
    registers.rsp
}

/// Where the return address lay, just after a function has returned.
#[inline(always)]
pub(crate) fn last_return_slot(registers: &pt_regs) -> u64 {
    registers.rsp.wrapping_sub(8)
}

/// The return address of the call with this `slot`, which is the innermost. A return probe may have
/// replaced it.
#[inline(always)]
pub(crate) fn return_address(_: &pt_regs, slot: u64) -> Option<u64> {
    read_user(slot)
}

/// A return address stays in its slot, and so is never saved elsewhere.
#[inline(always)]
pub(crate) fn has_saved(_: &pt_regs, _slot: u64, _return_address: u64) -> bool {
    false
}

/// The address of the breakpoint that a thread at `pc` may just have hit, since `int3` traps after it.
#[inline(always)]
pub(crate) fn breakpoint_before(pc: u64) -> Option<u64> {
    let address = pc.wrapping_sub(1);
    (read_user(address)? as u8 == BREAKPOINT).then_some(address)
}

/// The start of a walk at `pc`, in the frame that `registers` belong to.
#[inline(always)]
pub(crate) fn frame_at(registers: &pt_regs, pc: u64) -> Registers {
    Registers::new(pc, registers.rsp, registers.rbp, registers.rbx)
}

/// The start of a walk in the caller of a function that has saved no register yet, or has restored
/// them all. The function's `return_address` lies or lay at `slot`.
#[inline(always)]
pub(crate) fn caller_frame(registers: &pt_regs, slot: u64, return_address: u64) -> Registers {
    let (pc, sp) = (return_address.wrapping_sub(1), slot.wrapping_add(8));
    Registers::new(pc, sp, registers.rbp, registers.rbx)
}

#[inline(always)]
pub(crate) fn syscall_number(registers: &pt_regs) -> u64 {
    registers.orig_rax
}

/// Whether a system call has yet to return.
#[inline(always)]
pub(crate) fn is_syscall_under_way(registers: &pt_regs) -> bool {
    registers.rax == NO_RESULT
}

/// A system call's arguments. They are still in their registers when the call ends.
#[inline(always)]
pub(crate) fn syscall_arguments(registers: &pt_regs) -> [u64; 6] {
    [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9]
}

/// What the gate has left in the registers for [`Role::GATE_SAMPLE`](memtrace_common::probe::Role).
/// It spares `rdx`, in which some functions return a second word.
#[inline(always)]
pub(crate) fn gate_report(registers: &pt_regs) -> [u64; 5] {
    [registers.rdi, registers.rsi, registers.rcx, registers.r8, registers.r9]
}

/// The role that the gate has left for [`Role::GATE_HEAP`](memtrace_common::probe::Role).
#[inline(always)]
pub(crate) fn gate_role(registers: &pt_regs) -> u8 {
    registers.rax as u8
}
