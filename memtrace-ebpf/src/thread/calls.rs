//! The calls of an allocator that a thread is inside.

use memtrace_common::ledger::Block;
use memtrace_common::memory::ReturnProbe;
use memtrace_common::probe::Probe;

use crate::arch::{self, pt_regs};
use crate::stack::UserStack;
use crate::trace::Trace;

/// A call further down the stack than this is not taken to be nested in another.
const MAX_NESTING_BYTES: u64 = 64 << 10;

/// A call that ends at `ret` may throw instead and never end, so it has a place of its own, where it
/// is in nobody's way.
#[repr(C)]
pub(crate) struct Calls {
    pub(crate) returning: Call,
    pub(crate) throwing: Call,
}

#[repr(C)]
pub(crate) struct Call {
    /// The number of the trace, or 0 if there is no call.
    pub(crate) trace: u64,
    /// Between bursts, probes come off under calls, whose ends are then never seen.
    pub(crate) epoch: u64,
    /// The stack pointer as the call began, which pairs the call with its return.
    pub(crate) slot: u64,
    pub(crate) return_address: u64,
    pub(crate) probe: Probe,
    pub(crate) pointer: u64,
    pub(crate) size: u64,
    pub(crate) count: u64,
    /// The address of the private heap that the call names, or 0.
    pub(crate) heap: u64,
    /// For a leaf, this is the interval at which it was drawn on entry.
    pub(crate) interval: u64,
    /// The block being resized, if `born` is not 0. It leaves the table before the call, since
    /// another thread may be given its address before the call returns.
    pub(crate) old: Block,
}

/// A block that has left the table while a gate has the allocator resize it.
#[repr(C)]
pub(crate) struct Resizing {
    /// The number of the trace, or 0 if there is no such block.
    pub(crate) trace: u64,
    pub(crate) address: u64,
    pub(crate) block: Block,
}

impl Call {
    #[inline(always)]
    pub(crate) fn is_of(&self, trace: Trace) -> bool {
        self.trace == trace.id && self.epoch == trace.state.epoch.get()
    }
}

impl Calls {
    /// The last call that was given a return probe, and whether it is still under way.
    ///
    /// # Safety
    ///
    /// `calls` must point into a live map value.
    #[inline(always)]
    pub(super) unsafe fn last_return(calls: *const Self) -> (ReturnProbe, bool) {
        // SAFETY: the caller promises a live value. No reference to it is made, because a program
        // that this one has interrupted may hold a mutable one.
        unsafe {
            let call = &raw const (*calls).returning;
            let (slot, original) = ((*call).slot, (*call).return_address);
            (ReturnProbe { slot, original }, (*call).trace != 0)
        }
    }

    /// Whether a call has begun elsewhere than at `slot`, and has not been seen to end.
    #[inline(always)]
    pub(crate) fn is_under_way_beside(&self, slot: u64) -> bool {
        let is_other = |call: &Call| call.trace != 0 && call.slot != slot;
        is_other(&self.returning) || is_other(&self.throwing)
    }

    /// Whether a call entered at `slot` is the work of one that is under way, and so not to count.
    #[inline(always)]
    pub(crate) fn encloses(
        &self,
        trace: Trace,
        probe: Probe,
        slot: u64,
        size: u64,
        (stack, registers): (&mut UserStack, &pt_regs),
    ) -> bool {
        // At the same slot, another function is a tail call; the same function is a fresh start.
        let lies_above = |call: &Call| {
            call.is_of(trace)
                && call.slot.wrapping_sub(slot) < MAX_NESTING_BYTES
                && (call.slot != slot || call.probe != probe)
        };
        let Self { returning, throwing } = self;
        // A call that may throw can have done so long ago, so it takes more evidence.
        lies_above(returning)
            || lies_above(throwing)
                && size >= throwing.size
                && (stack.caller_at(registers, throwing.slot) == Some(throwing.return_address)
                    || arch::has_saved(registers, throwing.slot, throwing.return_address))
    }
}
