//! From probe hits to blocks: pairs each call of an allocator with its result.

use aya_ebpf::bindings::pt_regs;

use memtrace_common::ledger::Block;
use memtrace_common::probe::{Argument, Flags, Probe, Role};
use memtrace_common::sampling::{is_certain, is_drawn, weigh};
use memtrace_common::trace::Hits;
use memtrace_common::unwind::Registers;

use crate::maps::{HITS, Thread, Trace};
use crate::stack::{ReturnProbe, UserStack, Walk};
use crate::task::{now_ns, random, read_kernel, read_user, string_bytes, work_since};
use crate::{account, context_pointer, gate, snapshot};

/// A call further down the stack than this is not taken to be nested in another.
const MAX_NESTING_BYTES: u64 = 64 << 10;

/// The calls that a thread is inside. A call that ends at `ret` may throw instead and never end,
/// so it has a place of its own, where it is in nobody's way.
#[repr(C)]
pub(crate) struct Calls {
    returning: Call,
    throwing: Call,
}

#[repr(C)]
struct Call {
    /// 0 if there is no call.
    trace: u64,
    /// Between bursts, probes come off under calls, whose ends are then never seen.
    epoch: u64,
    /// The stack pointer at entry, which is where the return address lies.
    slot: u64,
    return_address: u64,
    probe: Probe,
    pointer: u64,
    size: u64,
    count: u64,
    /// For a leaf, the interval at which it was drawn on entry.
    interval: u64,
    /// The block being resized, if `born` is not 0. It leaves the table before the call, since
    /// another thread may be given its address before the call returns.
    old: Block,
}

/// Handles one hit. Returns `Some` if a call has begun whose return must be seen.
#[inline(always)]
pub(crate) fn hit(probe: Probe, registers: &pt_regs) -> Option<()> {
    let trace = Trace::in_slot(probe.slot)?;
    // SAFETY: the value is this CPU's. Preemption can at worst lose a count.
    let hits = unsafe { &mut *HITS.get_ptr_mut(probe.slot.0.into())? };
    if probe.role == Role::RETURNED {
        hits.returns += 1;
    } else if probe.flags.has(Flags::STEPPED) {
        hits.stepped += 1;
    } else {
        hits.emulated += 1;
    }
    match probe.role {
        Role::FREE => account::free(trace, argument(registers, probe.pointer)),
        Role::RETURNED | Role::RET => _ = leave(trace, probe, registers, hits),
        Role::GATE_TAKE => _ = gate::take(trace, registers),
        Role::GATE_SAMPLE => _ = gate::sample(trace, registers),
        _ => return enter(trace, probe, registers, hits),
    }
    None
}

#[inline(always)]
fn argument(registers: &pt_regs, argument: Argument) -> u64 {
    match argument {
        Argument::FIRST => registers.rdi,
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
fn enter(trace: Trace, probe: Probe, registers: &pt_regs, hits: &mut Hits) -> Option<()> {
    let mut size = argument(registers, probe.size);
    // The hot path ends here: an unsampled call of a leaf touches no hash map.
    let interval = if probe.flags.has(Flags::LEAF) { draw(trace, size, hits)? } else { 0 };

    let count = argument(registers, probe.count);
    if probe.count != Argument::ABSENT && probe.role != Role::RESIZE_IN_PLACE && size != 0 {
        // A product that overflows makes the call fail, and must not look like a size of zero.
        size = size.wrapping_mul(count).max(count.min(1));
    }
    let Some(Thread { calls, walk, .. }) = Thread::current_or_new() else {
        trace.state.losses.allocations.add(1);
        return None;
    };
    let slot = registers.rsp;
    if calls.encloses(trace, probe, slot, size, &mut walk.stack) {
        return None;
    }
    let ends_at_ret = probe.flags.has(Flags::ENDS_AT_RET);
    let call = if ends_at_ret { &mut calls.throwing } else { &mut calls.returning };
    if call.is_of(trace) && call.slot == slot && call.probe == probe && call.old.born != 0 {
        // The same hit again, through a second link while the probes move between threads.
        return Some(());
    }
    call.trace = trace.id;
    call.epoch = trace.state.epoch.get();
    call.slot = slot;
    call.return_address =
        if ends_at_ret { walk.stack.caller_at(slot) } else { read_user(slot) }.unwrap_or(0);
    call.probe = probe;
    call.pointer = argument(registers, probe.pointer);
    call.size = size;
    call.count = count;
    call.interval = interval;
    call.old.born = 0;
    if probe.role != Role::ALLOCATE_INTO
        && let Some(old) = account::take(trace, call.pointer)
    {
        call.old = old;
    }
    Some(())
}

impl Call {
    #[inline(always)]
    fn is_of(&self, trace: Trace) -> bool {
        self.trace == trace.id && self.epoch == trace.state.epoch.get()
    }
}

impl Calls {
    /// The last call that was given a return probe, and whether it is still under way.
    #[inline(always)]
    pub(crate) fn last_return(&self) -> (ReturnProbe, bool) {
        let Call { slot, return_address: original, trace, .. } = self.returning;
        (ReturnProbe { slot, original }, trace != 0)
    }

    /// Whether a call entered at `slot` is the work of one that is under way, and so not to count.
    #[inline(always)]
    fn encloses(
        &self,
        trace: Trace,
        probe: Probe,
        slot: u64,
        size: u64,
        stack: &mut UserStack,
    ) -> bool {
        // At the same slot, another function is a tail call; the same function is a fresh start.
        let lies_above = |call: &Call| {
            call.is_of(trace)
                && call.slot.wrapping_sub(slot) < MAX_NESTING_BYTES
                && (call.slot != slot || call.probe != probe)
        };
        let Self { returning, throwing } = self;
        lies_above(returning)
            // This one may have thrown long ago, so it takes more evidence.
            || lies_above(throwing)
                && size >= throwing.size
                && stack.caller_at(throwing.slot) == Some(throwing.return_address)
    }
}

#[inline(always)]
fn leave(trace: Trace, probe: Probe, registers: &pt_regs, hits: &mut Hits) -> Option<()> {
    let Thread { calls, walk, .. } = Thread::current()?;
    let (call, slot) = match probe.role {
        Role::RET => (&mut calls.throwing, registers.rsp),
        _ => (&mut calls.returning, registers.rsp.wrapping_sub(8)),
    };
    if call.trace != trace.id || call.slot != slot {
        return None;
    }
    call.trace = 0;
    let started = now_ns();
    let (mut result, mut return_address) = (registers.rax, registers.rip);
    walk.stack.assume_intact();
    if probe.role == Role::RET {
        result = argument(registers, probe.pointer);
        return_address = walk.stack.caller_at(slot)?;
        if return_address != call.return_address {
            return None;
        }
    }
    let caller =
        Registers::new(return_address.wrapping_sub(1), slot + 8, registers.rbp, registers.rbx);
    finish(trace, call, result, caller, walk, hits);
    trace.state.busy_ns.add(work_since(started));
    Some(())
}

#[inline(always)]
fn finish(
    trace: Trace,
    call: &mut Call,
    result: u64,
    caller: Registers,
    walk: &mut Walk,
    hits: &mut Hits,
) -> Option<()> {
    let (address, size) = match call.probe.role {
        Role::ALLOCATE_INTO if result as u32 == 0 => (read_user(call.pointer)?, call.size),
        Role::RESIZE_IN_PLACE if result >= call.size => {
            (call.pointer, result.min(call.size.wrapping_add(call.count).max(call.size)))
        }
        Role::ALLOCATE => (result, call.size),
        Role::DUPLICATE if result != 0 => (result, string_bytes(result, &mut call.size)),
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
    if address == 0 {
        return None;
    }
    let is_drawn = call.probe.flags.has(Flags::LEAF);
    let interval = if is_drawn { call.interval } else { draw(trace, size, hits)? };
    if !is_certain(size, interval) {
        account::note_interval(trace, interval);
    }
    let stack = snapshot::identify_or_hand_over(trace, walk, caller);
    account::allocate(trace, address, stack, weigh(size, interval, random()));
    Some(())
}
