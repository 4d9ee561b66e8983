//! Hands a stack to userspace when it runs through code that was mapped a moment ago.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use memtrace_common::arch::Registers;
use memtrace_common::event::{Kind, Snapshot};
use memtrace_common::ledger::StackHash;
use memtrace_common::memory::Outcome;

use super::walker::StackWalker;
use crate::maps::EVENTS;
use crate::ring::{self, Share};
use crate::task::{Task, field, random};
use crate::trace::Trace;

const MAX_BYTES: u64 = 64 << 10;

/// Walks from `start`, and returns a hash by which userspace will know the stack.
#[inline(always)]
pub(crate) fn identify_or_hand_over(
    trace: Trace,
    walker: &mut StackWalker,
    start: Registers,
) -> StackHash {
    *walker.start() = start;
    if walker.run(trace, 0) == Outcome::NewCode && ring::admits(trace, Share::Snapshot) {
        return hand_over(trace, walker).unwrap_or_else(|| {
            trace.state.losses.stacks.add(1);
            StackHash::LOST
        });
    }
    walker.identify(trace)
}

#[inline(always)]
fn hand_over(trace: Trace, walker: &mut StackWalker) -> Option<StackHash> {
    let hash = StackHash(u64::from(random()) << 32 | u64::from(random()));
    walker.begin_snapshot(trace, hash)?;
    // The main thread's stack ends where the kernel put its arguments, and any other thread's at
    // its thread pointer.
    let task = Task::current().0;
    let main_top: u64 = field!(task, task_mm, mm_stack_start);
    let thread_top: u64 = field!(task, task_thread_pointer);
    let sp = walker.start().sp;
    let used = main_top.wrapping_sub(sp).min(thread_top.wrapping_sub(sp));
    // The verifier wants a reservation of constant size.
    match used {
        ..1024 => send::<1024>(trace, walker, used),
        1024..4096 => send::<4096>(trace, walker, used),
        4096..16384 => send::<16384>(trace, walker, used),
        _ => send::<{ MAX_BYTES as usize }>(trace, walker, used),
    }
}

#[repr(C)]
struct Record<const N: usize> {
    snapshot: Snapshot,
    bytes: [u8; N],
}

#[inline(always)]
fn send<const N: usize>(trace: Trace, walker: &mut StackWalker, used: u64) -> Option<StackHash> {
    let mut entry = EVENTS.reserve::<Record<N>>(0)?;
    // SAFETY: the record is plain integers, in memory that the kernel has initialized.
    let Record { snapshot, bytes } = unsafe { entry.assume_init_mut() };
    // The verifier of Linux 6.1 follows a mask into every copy of a register, and a comparison not. The
    // black box keeps the compiler from dropping the mask.
    let mut length = core::hint::black_box(used.min(N as u64 - 8)) & (N as u64 - 1);
    let sp = walker.start().sp;
    // On a coroutine's stack the top is unknown, and a read that passes it fails whole.
    for _ in 0..8 {
        let (to, from) = (bytes.as_mut_ptr().cast(), sp as *const _);
        // SAFETY: `length` is less than `N`, and the helper checks the source.
        if unsafe { bpf_probe_read_user(to, length as u32, from) } == 0 {
            snapshot.length = length;
            break;
        }
        snapshot.length = 0;
        length /= 2;
    }
    let hash = walker.hash();
    snapshot.header = trace.header(Kind::SNAPSHOT);
    snapshot.hash = hash;
    snapshot.registers = *walker.start();
    snapshot.return_probes = *walker.stack().return_probes();
    entry.submit(ring::WAKE_NOW);
    Some(hash)
}
