//! Counts a CPU sample against the interrupted thread's kernel and user frames.

use aya_ebpf::helpers::generated::{bpf_get_current_task_btf, bpf_task_pt_regs};
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use memtrace_common::arch::FrameEntry;
use memtrace_common::frame::CodeRange;
use memtrace_common::ledger::ChangeKey;
use memtrace_common::memory::Outcome;
use memtrace_common::sampling::RawWeight;

use crate::arch::pt_regs;
use crate::maps::clock;
use crate::settings::setting;
use crate::stack::{StackWalker, code_range};
use crate::task::{Task, context_pointer, count_work, field, now_ns};
use crate::thread::Thread;
use crate::trace::Trace;
use crate::{arch, changes};

const MAX_INSTRUCTION_BYTES: u64 = 15;

/// A CPU sample may interrupt a probe on the same thread, so it has scratch space of its own.
#[map]
static CPU_WALKER: PerCpuArray<StackWalker> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub(crate) fn sample(context: &pt_regs) -> Option<()> {
    let trace = Trace::of_current_process()?;
    let started = now_ns();
    // SAFETY: the value is this CPU's, and one sample's program never interrupts another's.
    let walker = unsafe { &mut *CPU_WALKER.get_ptr_mut(0)? };
    let kernel_frames = walker.take_kernel_frames(context_pointer(context));
    if kernel_frames != 0 && setting!(reads_in_interrupts) == 0 {
        walker.give_up(kernel_frames);
    } else {
        walk_user_frames(trace, walker, kernel_frames);
    }
    let stack = walker.identify(trace);
    count_work(&trace.state.cpu_samples, started);
    let weight = RawWeight::exact(0, trace.state.cpu_stride.get().max(1));
    if !changes::note(trace, clock()?, (stack, ChangeKey::CPU), &weight, false) {
        trace.state.losses.cpu_samples.add(1);
    }
    Some(())
}

/// Our own probes can leave a thread at an address that its program never would.
#[inline(always)]
fn walk_user_frames(trace: Trace, walker: &mut StackWalker, kernel_frames: u64) {
    // SAFETY: every task has its user registers at the top of its kernel stack.
    let user = unsafe { &*(bpf_task_pt_regs(bpf_get_current_task_btf()) as *const pt_regs) };
    let (pc, sp) = (arch::pc(user), arch::return_slot(user));
    walker.stack().find_return_probes();
    let may_be_returning = pc & u64::from(setting!(page_bytes) - 1) < arch::TRAMPOLINE_BYTES
        && code_range(trace.state.code_ranges.get(), pc) == CodeRange::NONE;
    let innermost = walker.stack().innermost_return_probe();
    // The kernel's `prepare_uretprobe` lists a return probe only after it has bent the return
    // address, and the probe is struck off before the thread has left the trampoline.
    if innermost.slot == 0
        && let Some((last, is_under_way)) = Thread::last_return()
    {
        let is_leaving = may_be_returning
            && (0..=arch::TRAMPOLINE_STACK_BYTES).contains(&last.slot.wrapping_sub(sp));
        if is_leaving || is_under_way && last.slot == sp {
            *innermost = last;
        }
    }
    let (slot, return_address) = (innermost.slot, innermost.original);
    let utask: u64 = field!(Task::current().0, task_utask);
    let stepping: u64 = field!(utask, utask_active);
    let start = walker.start();
    *start = arch::frame_at(user, pc);
    start.entry = FrameEntry::INTERRUPTED;
    if stepping != 0 {
        // The kernel steps through a copy of the probed instruction, which may have been carried out already.
        let (address, copy): (u64, u64) = (field!(utask, utask_address), field!(utask, utask_copy));
        if let progress @ ..=MAX_INSTRUCTION_BYTES = pc.wrapping_sub(copy) {
            start.pc = address.wrapping_add(progress);
        }
    } else if slot != 0 && may_be_returning {
        *start = arch::caller_frame(user, slot, return_address);
    }
    // Just past a breakpoint, the instruction under it may or may not have been carried out yet.
    if walker.run(trace, kernel_frames) != Outcome::Complete
        && let Some(breakpoint) = arch::breakpoint_before(walker.start().pc)
    {
        walker.start().pc = breakpoint;
        walker.run(trace, kernel_frames);
    }
}
