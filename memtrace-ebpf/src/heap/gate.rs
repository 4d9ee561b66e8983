//! Takes in what a gate reports. It has drawn the samples and paired calls with results already.

use memtrace_common::probe::{Flags, OldBlock, Probe};
use memtrace_common::sampling::weigh_countdown;

use super::{account, private, table};
use crate::arch;
use crate::arch::pt_regs;
use crate::maps::{PYTHON_WALKERS, find};
use crate::stack::identify_or_hand_over;
use crate::task::{now_ns, random, work_since};
use crate::thread::{Resizing, Thread};
use crate::trace::Trace;

#[inline(always)]
pub(super) fn take(trace: Trace, registers: &pt_regs) -> Option<()> {
    // SAFETY: this is the one use of the thread's state in this run of the program.
    let Thread { resizing, .. } = unsafe { Thread::current_or_new()? };
    let address = arch::first_argument(registers);
    *resizing = Resizing { trace: trace.id, address, block: table::take(trace, address)? };
    Some(())
}

#[inline(always)]
pub(super) fn sample(trace: Trace, probe: Probe, registers: &pt_regs) -> Option<()> {
    let [address, size, old_block, heap, interval] = arch::gate_report(registers);
    // SAFETY: this is the one use of the thread's state in this run of the program.
    let Some(Thread { resizing, walker, .. }) = (unsafe { Thread::current_or_new() }) else {
        trace.state.losses.allocations.add(1);
        return None;
    };
    let is_resized = old_block != 0 && resizing.trace == trace.id;
    if is_resized {
        resizing.trace = 0;
        match OldBlock(old_block) {
            OldBlock::KEPT => account::put_back(trace, resizing.address, &resizing.block),
            _ => account::release(trace, &resizing.block),
        }
    }
    if address == 0 {
        return None;
    }
    if probe.flags.contains(Flags::PYTHON_OBJECTS) {
        find(&PYTHON_WALKERS, &trace.id).filter(|it| it.has_served(address, walker.stack()))?;
    }
    let started = now_ns();
    let is_in_place = is_resized && resizing.address == address;
    let heap = if is_in_place { resizing.block.heap } else { private::mark(trace, heap) };
    // Another tool may have a return probe on the function.
    let slot = arch::return_slot(registers);
    let return_address = walker.stack().caller_at(registers, slot).unwrap_or(0);
    let caller = arch::caller_frame(registers, slot, return_address);
    let stack = identify_or_hand_over(trace, walker, caller);
    account::note_interval(trace, interval);
    account::allocate(trace, address, heap, stack, weigh_countdown(size, interval, random()));
    trace.state.busy_ns.add(work_since(started));
    Some(())
}
