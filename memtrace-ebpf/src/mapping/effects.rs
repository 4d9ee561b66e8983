//! Sees mapping calls by what they do to the address space, so that other system calls pay nothing.
//!
//! The kernel keeps a process's mappings in a maple tree. Its tracepoints tell when free addresses have
//! been found, when the tree is written, and when its lock is let go. At each of these the call's
//! arguments are in the thread's saved registers, and together they give the result that it will return.
//!
//! The first two do no harm if they run twice for one event, and so are their own [spares](crate::spare).

use aya_ebpf::helpers::generated::{bpf_get_current_task_btf, bpf_task_pt_regs};
use memtrace_common::arch::syscall::{BRK, MMAP, MREMAP, MUNMAP};
use memtrace_common::event::{Kind, Mapping};
use memtrace_common::trace::Placement;

use super::{MAP_FIXED, MAX_ERRNO, MREMAP_FIXED, choose, is_mapping_call, report};
use crate::arch;
use crate::arch::pt_regs;
use crate::settings::setting;
use crate::spare::Runner;
use crate::task::{Task, field, read_kernel};
use crate::thread::Thread;
use crate::trace::Trace;

const PROT_WRITE: u64 = 2;
const MREMAP_DONTUNMAP: u64 = 4;

/// The trace and the registers of the current thread, if that is in a mapping call.
#[inline(always)]
fn current_call() -> Option<(Trace, &'static pt_regs)> {
    // SAFETY: every task has its user registers at the top of its kernel stack.
    let registers = unsafe { &*(bpf_task_pt_regs(bpf_get_current_task_btf()) as *const pt_regs) };
    // A call's number stays on the way back to userspace, where writing a signal frame can take the lock.
    let is_under_way = is_mapping_call(registers) && arch::is_syscall_under_way(registers);
    Some((is_under_way.then(Trace::of_current_process)??, registers))
}

/// Tells the current call from one whose end went unseen. It is never 0.
#[inline(always)]
fn fingerprint(registers: &pt_regs) -> u64 {
    let [address, length, ..] = arch::syscall_arguments(registers);
    (u64::from(Thread::id()) << 42 ^ arch::syscall_number(registers) << 1 ^ address ^ length) | 1
}

/// What the current call has done so far.
#[inline(always)]
fn placement(trace: Trace, registers: &pt_regs) -> &'static Placement {
    let (placement, call) = (&trace.state.placement, fingerprint(registers));
    if placement.call.get() != call {
        placement.call.set(call);
        placement.found.set(0);
        placement.end.set(0);
    }
    placement
}

/// The kernel has looked for free addresses, and found some from `start` on.
#[inline(always)]
pub(crate) fn searched(start: u64) -> Option<()> {
    let (trace, registers) = current_call().filter(|_| start < MAX_ERRNO.wrapping_neg())?;
    placement(trace, registers).found.set(start);
    Some(())
}

/// The kernel is writing `entry`, a mapping or 0, to the range of some maple tree that `cursor` is at.
/// `mas_store_prealloc` reports every new mapping. Not every removal is reported, so none is relied on.
#[inline(always)]
pub(crate) fn storing(cursor: u64, entry: u64) -> Option<()> {
    let (trace, registers) = (entry != 0).then(current_call)??;
    let (space, read): (u64, _) =
        (field!(Task::current().0, task_mm), |at| read_kernel::<u64>(cursor, at));
    if read(setting!(space.cursor_tree)) != space.wrapping_add(setting!(space.mm_tree).into()) {
        return None;
    }
    let range =
        read(setting!(space.cursor_first))..read(setting!(space.cursor_last)).wrapping_add(1);
    // A fixed mapping first splits off the ends of what it replaces, and may still fail after that.
    let [address, _, _, flags, ..] = arch::syscall_arguments(registers);
    let is_fixed = arch::syscall_number(registers) == MMAP && flags & MAP_FIXED != 0;
    let placement = placement(trace, registers);
    if placement.end.get() == 0 && (!is_fixed || range.contains(&address)) {
        placement.start.set(range.start);
        placement.end.set(range.end);
    }
    Some(())
}

/// The current thread is about to let go of an address space's lock. Once a call has unmapped
/// anything, it holds that only for reading, which still keeps every other call out.
#[inline(always)]
pub(crate) fn unlocking(runner: Runner, space: u64, is_writer: bool) -> Option<()> {
    let (trace, registers) = current_call()?;
    // To reclaim memory for a call, the kernel locks the address spaces of other processes too.
    let own_space: u64 = field!(Task::current().0, task_mm);
    if space != own_space || !runner.claims(Kind::MAPPING) {
        return None;
    }
    let placement = &trace.state.placement;
    // A call that goes on to fill its pages takes the lock again, and finds nothing here then.
    let has_stored =
        placement.call.replace_if(fingerprint(registers), 0) && placement.end.get() != 0;
    let data_pages: u64 = read_kernel(space, setting!(space.mm_data_pages));
    let has_more_data = (1..data_pages).contains(&placement.data_pages.get());
    placement.data_pages.set(data_pages);
    let [address, length, ..] = arch::syscall_arguments(registers);
    let result = match arch::syscall_number(registers) {
        MMAP => has_stored.then(|| new_start(trace, address, length))??,
        MREMAP => remapped_start(trace, registers, has_stored, is_writer)?,
        MUNMAP => (!is_writer).then_some(0)?,
        BRK => read_kernel(space, setting!(space.mm_break)),
        _ => protection_result(registers, has_more_data),
    };
    report(trace, registers, &result, choose(trace, registers)?)
}

/// What mostly makes `mprotect` fail is that the kernel will not commit more private memory. When it has
/// committed none, the call has failed, or the memory is shared or was writable already.
#[inline(always)]
fn protection_result(registers: &pt_regs, has_more_data: bool) -> u64 {
    let [_, _, protection, ..] = arch::syscall_arguments(registers);
    if protection & PROT_WRITE == 0 || has_more_data { 0 } else { Mapping::UNCONFIRMED }
}

/// What `mremap` will return, or `None` if it has changed nothing.
#[inline(always)]
fn remapped_start(
    trace: Trace,
    registers: &pt_regs,
    has_stored: bool,
    is_writer: bool,
) -> Option<u64> {
    let [address, length, new_length, flags, new_address, _] = arch::syscall_arguments(registers);
    let may_stay = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) == 0;
    if may_stay && new_length < length {
        (!is_writer).then_some(address)
    } else if !has_stored {
        None
    } else if flags & MREMAP_FIXED != 0 {
        Some(new_address)
    } else if may_stay && trace.state.placement.found.get() == 0 {
        Some(address)
    } else {
        new_start(trace, new_address, new_length)
    }
}

/// Where the new part of the stored mapping begins. If the kernel has not looked for free addresses, it
/// has taken those that were `asked` for. Either way, whatever lies below them is an older neighbour.
#[inline(always)]
fn new_start(trace: Trace, asked: u64, length: u64) -> Option<u64> {
    let Placement { found, start, end, .. } = &trace.state.placement;
    let (start, end, page) = (start.get(), end.get(), u64::from(setting!(page_bytes)));
    let free = if found.get() != 0 { found.get() } else { asked & page.wrapping_neg() };
    if end.wrapping_sub(start).wrapping_sub(length) < page {
        return Some(start);
    }
    // The search can have been missed only if the trace began in the midst of the call.
    if found.get() == 0 && !(start..end).contains(&free) {
        trace.state.losses.mappings.add(1);
        return None;
    }
    Some(start.max(free))
}
