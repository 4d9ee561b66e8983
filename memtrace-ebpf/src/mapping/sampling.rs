//! Draws the mapping calls to report, in a process that makes too many to report them all.
//!
//! A call is drawn with a chance that grows with its length. The address of what it maps is then
//! marked, so that the call which unmaps that address is reported too.

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use memtrace_common::arch::syscall::{BRK, MMAP, MREMAP, MUNMAP};
use memtrace_common::shared::Shared;

use super::{maps_code, may_add_memory};
use crate::arch;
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

/// Returns the [stride](memtrace_common::event::Mapping::stride) of a call that is to be reported.
#[inline(always)]
pub(super) fn draw(trace: Trace, registers: &pt_regs, result: u64) -> Option<u64> {
    let [address, length, new_length, ..] = arch::syscall_arguments(registers);
    let (number, interval) = (arch::syscall_number(registers), trace.state.mapping_interval.get());
    let size = match number {
        BRK => BREAK_BYTES,
        MREMAP => new_length,
        _ => length,
    };
    let stride = interval.checked_div(size).unwrap_or(0).clamp(1, 1 << 24);
    let is_drawn = stride == 1 || u64::from(random()).wrapping_mul(stride) >> 32 == 0;

    let (cell, mark) = mark_of(trace, if number == MMAP { result } else { address })?;
    let was_marked = cell.get() == mark;
    if was_marked && matches!(number, MMAP | MUNMAP | MREMAP) {
        cell.set(0);
    }
    if !is_drawn && !was_marked && !maps_code(registers) {
        return None;
    }
    // Marks are set even while every call is reported, since sampling may begin at any moment.
    if is_drawn && number != BRK && may_add_memory(registers) {
        let (cell, mark) = if number == MREMAP { mark_of(trace, result)? } else { (cell, mark) };
        cell.set(mark);
    }
    trace.state.mapping_bytes.add(size.max(interval));
    Some(if is_drawn { stride } else { 0 })
}
