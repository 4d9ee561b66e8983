//! Takes in what a gate reports. It has drawn the samples and paired calls with results already.

use aya_ebpf::bindings::pt_regs;
use memtrace_common::ledger::Block;
use memtrace_common::probe::OldBlock;
use memtrace_common::sampling::weigh_countdown;
use memtrace_common::unwind::{Memory, Registers};

use crate::maps::{Thread, Trace};
use crate::task::{now_ns, random, work_since};
use crate::{account, snapshot};

/// A block that has left the table while the allocator resizes it.
#[repr(C)]
pub(crate) struct Resizing {
    /// 0 if there is none.
    trace: u64,
    address: u64,
    block: Block,
}

#[inline(always)]
pub(crate) fn take(trace: Trace, registers: &pt_regs) -> Option<()> {
    let Thread { resizing, .. } = Thread::current_or_new()?;
    let address = registers.rdi;
    *resizing = Resizing { trace: trace.id, address, block: account::take(trace, address)? };
    Some(())
}

#[inline(always)]
pub(crate) fn sample(trace: Trace, registers: &pt_regs) -> Option<()> {
    let (address, size, interval) = (registers.rdi, registers.rsi, registers.rdx);
    let Some(Thread { resizing, walk, .. }) = Thread::current_or_new() else {
        trace.state.losses.allocations.add(1);
        return None;
    };
    if registers.rcx != 0 && resizing.trace == trace.id {
        resizing.trace = 0;
        match OldBlock(registers.rcx) {
            OldBlock::KEPT => account::put_back(trace, resizing.address, &resizing.block),
            _ => account::release(trace, &resizing.block),
        }
    }
    if address == 0 {
        return None;
    }
    let started = now_ns();
    // Another tool may have a return probe on the function.
    walk.stack.find_return_probes();
    let pc = walk.stack.read_return_address(registers.rsp).unwrap_or(0).wrapping_sub(1);
    let caller = Registers::new(pc, registers.rsp + 8, registers.rbp, registers.rbx);
    let stack = snapshot::identify_or_hand_over(trace, walk, caller);
    account::note_interval(trace, interval);
    account::allocate(trace, address, stack, weigh_countdown(size, interval, random()));
    trace.state.busy_ns.add(work_since(started));
    Some(())
}
