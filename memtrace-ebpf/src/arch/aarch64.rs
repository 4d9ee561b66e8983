//! The calling conventions of arm64, and the marks that uprobes leave on it.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use memtrace_common::arch::Registers;

use crate::settings::setting;

/// The trampoline of return probes is one `brk`, at the start of a page.
pub(crate) const TRAMPOLINE_BYTES: u64 = 4;
/// The trampoline pushes nothing.
pub(crate) const TRAMPOLINE_STACK_BYTES: u64 = 0;

/// The start of the kernel's structure. aya declares only the part that userspace sees, which lacks the
/// last two fields.
#[repr(C)]
pub(crate) struct pt_regs {
    x: [u64; 29],
    fp: u64,
    lr: u64,
    sp: u64,
    pc: u64,
    pstate: u64,
    orig_x0: u64,
    syscallno: u32,
}

#[inline(always)]
pub(crate) fn pc(registers: &pt_regs) -> u64 {
    registers.pc
}

#[inline(always)]
pub(crate) fn first_argument(registers: &pt_regs) -> u64 {
    registers.x[0]
}

#[inline(always)]
pub(crate) fn result(registers: &pt_regs) -> u64 {
    registers.x[0]
}

/// What tells a call from the others, at the function's entry or at its `ret`. A call pushes nothing, so
/// that is the stack pointer itself.
#[inline(always)]
pub(crate) fn return_slot(registers: &pt_regs) -> u64 {
    registers.sp
}

/// The same, just after the function has returned.
#[inline(always)]
pub(crate) fn last_return_slot(registers: &pt_regs) -> u64 {
    registers.sp
}

/// Takes off the signature that pointer authentication puts above the address.
#[inline(always)]
fn unsigned(pointer: u64) -> u64 {
    pointer & !(u64::MAX << (setting!(address_bits) & 63))
}

/// The return address of the innermost call, which has called nothing yet or is about to return. A return
/// probe may have replaced it.
#[inline(always)]
pub(crate) fn return_address(registers: &pt_regs, _slot: u64) -> Option<u64> {
    Some(unsigned(registers.lr))
}

/// Whether the outer call with this `slot` has saved this return address in its frame, which lies below the slot.
/// Only the top of that is searched, since the frame is an allocator's and is small.
#[inline(always)]
pub(crate) fn has_saved(registers: &pt_regs, slot: u64, return_address: u64) -> bool {
    const WORDS: u64 = 32;
    let start = registers.sp.max(slot.wrapping_sub(8 * WORDS));
    // The verifier would follow each branch in this loop through the rest of the program, so it has none.
    let found = (0..WORDS).fold(0, |found, index| {
        let (address, mut word) = (start.wrapping_add(8 * index), 0_u64);
        // SAFETY: `word` has that size. The helper checks the address, and leaves 0 if that is bad.
        unsafe { bpf_probe_read_user((&raw mut word).cast(), 8, address as _) };
        let difference = core::hint::black_box(unsigned(word) ^ return_address);
        // Both are addresses, so the highest bit says that the one is 0 and the other below the slot.
        found | difference.wrapping_sub(1) & address.wrapping_sub(slot)
    });
    found >> 63 == 1
}

/// A thread that has hit a `brk` still stands on it, so there is never one to go back to.
#[inline(always)]
pub(crate) fn breakpoint_before(_pc: u64) -> Option<u64> {
    None
}

/// The start of a walk at `pc`, in the frame that `registers` belong to.
#[inline(always)]
pub(crate) fn frame_at(registers: &pt_regs, pc: u64) -> Registers {
    Registers::new(pc, registers.sp, registers.fp, registers.lr, setting!(address_bits))
}

/// The start of a walk in the caller of a function that has saved no register yet, or has restored
/// them all.
#[inline(always)]
pub(crate) fn caller_frame(registers: &pt_regs, slot: u64, return_address: u64) -> Registers {
    Registers::new(return_address.wrapping_sub(1), slot, registers.fp, 0, setting!(address_bits))
}

#[inline(always)]
pub(crate) fn syscall_number(registers: &pt_regs) -> u64 {
    registers.syscallno.into()
}

/// Whether a system call has yet to return, and so to overwrite its first argument.
///
/// A call that has returned that very argument passes too. But `do_signal` forgets the call's number
/// before it writes a signal frame, and such a call only repeats what it has reported.
#[inline(always)]
pub(crate) fn is_syscall_under_way(registers: &pt_regs) -> bool {
    registers.x[0] == registers.orig_x0
}

/// A system call's arguments. The kernel keeps a copy of the first, whose register takes the result.
#[inline(always)]
pub(crate) fn syscall_arguments(registers: &pt_regs) -> [u64; 6] {
    let x = &registers.x;
    [registers.orig_x0, x[1], x[2], x[3], x[4], x[5]]
}

/// What the gate has left in the registers for [`Role::GATE_SAMPLE`](memtrace_common::probe::Role).
/// It spares `x0` and `x1`, which hold the function's result.
#[inline(always)]
pub(crate) fn gate_report(registers: &pt_regs) -> [u64; 5] {
    let x = &registers.x;
    [x[2], x[3], x[4], x[5], x[6]]
}

/// The role that the gate has left for [`Role::GATE_HEAP`](memtrace_common::probe::Role).
#[inline(always)]
pub(crate) fn gate_role(registers: &pt_regs) -> u8 {
    registers.x[9] as u8
}
