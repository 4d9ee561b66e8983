//! Pairs each call of a directly probed allocator with its result.

use memtrace_common::arch::Registers;
use memtrace_common::probe::{Argument, Flags, Probe, Role};
use memtrace_common::sampling::{is_certain, is_drawn, weigh};
use memtrace_common::trace::{Hits, returns};

use super::{account, private, table};
use crate::arch::pt_regs;
use crate::stack::{StackWalker, identify_or_hand_over};
use crate::task::{
    context_pointer, now_ns, random, read_kernel, read_user, string_bytes, work_since,
};
use crate::thread::{Call, Thread};
use crate::trace::Trace;
use crate::{arch, signal_stack};

#[inline(always)]
pub(super) fn argument(registers: &pt_regs, argument: Argument) -> u64 {
    match argument {
        Argument::FIRST => arch::first_argument(registers),
        Argument::ABSENT => 0,
        // The verifier allows only constant offsets into the context, so this takes a helper.
        Argument(offset) => read_kernel(context_pointer(registers) as u64, offset.into()),
    }
}

/// The interval at which an allocation was drawn, if it was.
#[inline(always)]
fn draw(trace: Trace, size: u64, hits: &mut Hits) -> Option<u64> {
    if trace.state.epoch.get() % 2 == 1 {
        return None;
    }
    let interval = trace.state.interval.get().max(trace.state.floor.get());
    if is_certain(size, interval) {
        return Some(interval);
    }
    hits.thinned += 1;
    is_drawn(size, interval, random()).then_some(interval)
}

#[inline(always)]
pub(super) fn enter(
    trace: Trace,
    mut probe: Probe,
    registers: &pt_regs,
    hits: &mut Hits,
) -> Option<()> {
    if !probe.flags.contains(Flags::ENDS_AT_RET) {
        if trace.state.returns.get() != returns::ON {
            return None;
        }
        // A thread that is held here goes on only when the `ret` instructions have probes.
        probe.flags.set(Flags::ENDS_AT_RET, signal_stack::check(trace, registers).is_some());
    }
    let ends_at_ret = probe.flags.contains(Flags::ENDS_AT_RET);
    let unit = if probe.flags.contains(Flags::IN_WORDS) { 8 } else { 1 };
    let mut size = argument(registers, probe.size).wrapping_mul(unit);
    // The hot path ends here: an unsampled call of a leaf touches no hash map.
    let interval = if probe.flags.contains(Flags::LEAF) { draw(trace, size, hits)? } else { 0 };

    let count = argument(registers, probe.count);
    if probe.count != Argument::ABSENT && probe.role != Role::RESIZE_IN_PLACE && size != 0 {
        // A product that overflows makes the call fail, and must not look like a size of zero.
        size = size.wrapping_mul(count).max(count.min(1));
    }
    // SAFETY: this is the one use of the thread's state in this run of the program.
    let Some(Thread { calls, walker, .. }) = (unsafe { Thread::current_or_new() }) else {
        trace.state.losses.allocations.add(1);
        return None;
    };
    if trace.state.returns.get() == returns::OFF && calls.returning.is_of(trace) {
        // Left as it is, that call would seem to enclose all later ones.
        calls.returning.trace = 0;
        trace.state.losses.allocations.add(1);
    }
    let slot = arch::return_slot(registers).wrapping_add(probe.pushed.into());
    if calls.encloses(trace, probe, slot, size, (walker.stack(), registers)) {
        return None;
    }
    if calls.is_under_way_beside(slot) && signal_stack::holds(slot) {
        // A signal handler has interrupted a call, and a thread has room for the state of only one.
        if probe.role != Role::ALLOCATE_INTO {
            account::free(trace, argument(registers, probe.pointer));
        }
        trace.state.losses.allocations.add(1);
        return None;
    }
    let call = if ends_at_ret { &mut calls.throwing } else { &mut calls.returning };
    if call.is_of(trace) && call.slot == slot && call.probe == probe && call.old.born != 0 {
        // This is the same hit again, through a second link while the probes move between threads.
        return Some(());
    }
    call.trace = trace.id;
    call.epoch = trace.state.epoch.get();
    call.slot = slot;
    call.return_address = match ends_at_ret {
        true => walker.stack().caller_at(registers, slot),
        false => arch::return_address(registers, slot),
    }
    .unwrap_or(0);
    call.probe = probe;
    call.pointer = argument(registers, probe.pointer);
    call.size = size;
    call.count = count;
    call.heap =
        if probe.flags.contains(Flags::IN_HEAP) { arch::first_argument(registers) } else { 0 };
    call.interval = interval;
    call.old.born = 0;
    if probe.role != Role::ALLOCATE_INTO
        && let Some(old) = table::take(trace, call.pointer)
    {
        call.old = old;
    }
    Some(())
}

#[inline(always)]
pub(super) fn leave(
    trace: Trace,
    probe: Probe,
    registers: &pt_regs,
    hits: &mut Hits,
) -> Option<()> {
    // SAFETY: this is the one use of the thread's state in this run of the program.
    let Thread { calls, walker, .. } = unsafe { Thread::current()? };
    let (call, slot) = match probe.role {
        Role::RET => (&mut calls.throwing, arch::return_slot(registers)),
        _ => (&mut calls.returning, arch::last_return_slot(registers)),
    };
    if call.trace != trace.id || call.slot != slot {
        return None;
    }
    call.trace = 0;
    let started = now_ns();
    let (mut result, mut return_address) = (arch::result(registers), arch::pc(registers));
    walker.stack().assume_intact();
    if probe.role == Role::RET {
        result = argument(registers, probe.pointer);
        return_address = walker.stack().caller_at(registers, slot)?;
        if return_address != call.return_address {
            return None;
        }
    }
    let caller = arch::caller_frame(registers, slot, return_address);
    finish(trace, call, result, caller, walker, hits);
    trace.state.busy_ns.add(work_since(started));
    Some(())
}

#[inline(always)]
fn finish(
    trace: Trace,
    call: &mut Call,
    result: u64,
    caller: Registers,
    walker: &mut StackWalker,
    hits: &mut Hits,
) -> Option<()> {
    let (address, size) = match call.probe.role {
        Role::ALLOCATE_INTO if result as u32 == 0 => (read_user(call.pointer)?, call.size),
        Role::RESIZE_IN_PLACE if result >= call.size => {
            (call.pointer, result.min(call.size.wrapping_add(call.count).max(call.size)))
        }
        Role::ALLOCATE => (result, call.size),
        Role::RESOLVE if call.count != 0 => (0, 0),
        Role::DUPLICATE | Role::RESOLVE if result != 0 => {
            (result, string_bytes(result, &mut call.size))
        }
        _ => (0, call.size),
    };
    if call.old.born != 0 {
        // Resizing to nothing frees the block, and may return null without having failed.
        if address != 0 || size == 0 {
            account::release(trace, &call.old);
        } else {
            account::put_back(trace, call.pointer, &call.old);
        }
    }
    // The probes that would see this block's free may have come off since the call began.
    if address == 0 || call.epoch != trace.state.epoch.get() {
        return None;
    }
    let is_drawn = call.probe.flags.contains(Flags::LEAF);
    let interval = if is_drawn { call.interval } else { draw(trace, size, hits)? };
    if !is_certain(size, interval) {
        account::note_interval(trace, interval);
    }
    let stack = identify_or_hand_over(trace, walker, caller);
    let is_in_place = call.old.born != 0 && address == call.pointer;
    let heap = if is_in_place { call.old.heap } else { private::mark(trace, call.heap) };
    account::allocate(trace, address, heap, stack, weigh(size, interval, random()));
    Some(())
}
