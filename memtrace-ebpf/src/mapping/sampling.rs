//! Draws the mapping calls to report, in a process that makes too many to report them all.
//!
//! A call is drawn with a chance that grows with its length. The address of what it maps is then
//! marked, so that the call which unmaps that address is reported too.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use memtrace_common::arch::syscall::{BRK, MMAP, MREMAP, MUNMAP};
use memtrace_common::shared::Shared;

use super::may_add_memory;
use crate::arch;
use crate::arch::pt_regs;
use crate::task::random;
use crate::trace::Trace;

const MARK_BITS: u32 = 16;
/// The arguments of `brk` do not tell how far it moves. This is glibc's usual step.
const BREAK_BYTES: u64 = 128 << 10;

/// A mark may push out another. The unmap that is missed then is made up for from `/proc`.
#[map]
static MARKS: Array<Shared> = Array::with_max_entries(1 << MARK_BITS, 0);

/// The cell of an address, and the value that marks the address there.
#[inline(always)]
fn mark_of(trace: Trace, address: u64) -> Option<(&'static Shared, u64)> {
    let value = (address ^ trace.id << 48).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Some((MARKS.get((value >> (64 - MARK_BITS)) as u32)?, value))
}

/// The length by which a call is drawn.
#[inline(always)]
fn size(registers: &pt_regs) -> u64 {
    let [_, length, new_length, ..] = arch::syscall_arguments(registers);
    match arch::syscall_number(registers) {
        BRK => BREAK_BYTES,
        MREMAP => new_length,
        _ => length,
    }
}

/// If the call is drawn, this returns one in how many such calls are.
#[inline(always)]
pub(super) fn draw(trace: Trace, registers: &pt_regs) -> Option<u64> {
    let interval = trace.state.mapping_interval.get();
    let stride = interval.checked_div(size(registers)).unwrap_or(0).clamp(1, 1 << 24);
    (stride == 1 || u64::from(random()).wrapping_mul(stride) >> 32 == 0).then_some(stride)
}

/// Whether the call is about memory that a drawn call has mapped.
#[inline(always)]
pub(super) fn is_marked(trace: Trace, registers: &pt_regs) -> bool {
    let [address, ..] = arch::syscall_arguments(registers);
    mark_of(trace, address).is_some_and(|(cell, mark)| cell.get() == mark)
}

/// Keeps the marks in step with a call that has succeeded, and is being reported.
#[inline(always)]
pub(super) fn mark(trace: Trace, registers: &pt_regs, result: u64, stride: u64) -> Option<()> {
    let ([address, ..], number) =
        (arch::syscall_arguments(registers), arch::syscall_number(registers));
    trace.state.mapping_bytes.add(size(registers).max(trace.state.mapping_interval.get()));
    let (cell, mark) = mark_of(trace, if number == MMAP { result } else { address })?;
    if matches!(number, MMAP | MUNMAP | MREMAP) && cell.get() == mark {
        cell.set(0);
    }
    // Marks are set even while every call is reported, since sampling may begin at any moment.
    if stride != 0 && number != BRK && may_add_memory(registers) {
        let (cell, mark) = if number == MREMAP { mark_of(trace, result)? } else { (cell, mark) };
        cell.set(mark);
    }
    Some(())
}
