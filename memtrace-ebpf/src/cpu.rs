//! Counts a CPU sample against the interrupted thread's kernel and user frames.

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::{bpf_get_current_task_btf, bpf_get_stack, bpf_task_pt_regs};
use memtrace_common::ledger::ChangeKey;
use memtrace_common::sampling::Weight;
use memtrace_common::unwind::{Arrival, CodeRange, MAX_KERNEL_FRAMES, Outcome, Registers};

use crate::maps::{CPU_WALK, Thread, Trace, clock, setting};
use crate::stack::{Walk, code_range};
use crate::task::{Task, field, now_ns, read_user, work_since};
use crate::{changes, context_pointer};

const INT3: u8 = 0xcc;
/// The trampoline of return probes lies at the start of a page.
const TRAMPOLINE_BYTES: u64 = 32;

#[inline(always)]
pub(crate) fn sample(context: &pt_regs) -> Option<()> {
    let trace = Trace::of_current_process()?;
    let started = now_ns();
    // SAFETY: the value is this CPU's, and one sample's program never interrupts another's.
    let walk = unsafe { &mut *CPU_WALK.get_ptr_mut(0)? };
    let (frames, size) = (walk.frames.as_mut_ptr().cast(), MAX_KERNEL_FRAMES as u32 * 8);
    // SAFETY: `frames` has room for `size` bytes.
    let written = unsafe { bpf_get_stack(context_pointer(context), frames, size, 0) };
    let kernel_frames = written.max(0) as u64 / 8;
    if kernel_frames != 0 && setting!(reads_in_interrupts) == 0 {
        walk.give_up(kernel_frames);
    } else {
        walk_user_frames(trace, walk, kernel_frames);
    }
    let stack = walk.identify(trace);
    trace.state.other_ns.add(work_since(started));
    if !changes::note(trace, clock()?, (stack, ChangeKey::CPU), &Weight::exact(0, 1), false) {
        trace.state.losses.cpu_samples.add(1);
    }
    Some(())
}

/// Our own probes can leave a thread at an address that its program never would.
#[inline(always)]
fn walk_user_frames(trace: Trace, walk: &mut Walk, kernel_frames: u64) {
    // SAFETY: every task has its user registers at the top of its kernel stack.
    let user = unsafe { &*(bpf_task_pt_regs(bpf_get_current_task_btf()) as *const pt_regs) };
    walk.start = Registers::new(user.rip, user.rsp, user.rbp, user.rbx);
    walk.start.arrival = Arrival::INTERRUPTED;
    walk.stack.find_return_probes();
    let utask: u64 = field!(Task::current().0, task_utask);
    let stepping: u64 = field!(utask, utask_active);
    let may_be_returning = walk.start.pc % 4096 < TRAMPOLINE_BYTES
        && code_range(trace.state.code_ranges.get(), walk.start.pc) == CodeRange::NONE;
    let [innermost, ..] = &mut walk.stack.return_probes;
    // The kernel lists a return probe only after it has bent the return address, and strikes it off
    // before the thread has left the trampoline.
    if innermost.slot == 0
        && let Some(Thread { calls, .. }) = Thread::current()
    {
        let (last, is_under_way) = calls.last_return();
        let is_leaving = may_be_returning && last.slot.wrapping_sub(walk.start.sp) <= 16;
        if is_leaving || is_under_way && last.slot == user.rsp {
            *innermost = last;
        }
    }
    if stepping != 0 {
        walk.start.pc = field!(utask, utask_address);
    } else if innermost.slot != 0 && may_be_returning {
        walk.start.pc = innermost.original.wrapping_sub(1);
        walk.start.sp = innermost.slot.wrapping_add(8);
        walk.start.arrival = Arrival::CALLING;
    }
    // Just past a breakpoint, the instruction under it may or may not have been carried out yet.
    if walk.run(trace, kernel_frames) != Outcome::Complete
        && read_user(walk.start.pc.wrapping_sub(1)).is_some_and(|code| code as u8 == INT3)
    {
        walk.start.pc -= 1;
        walk.run(trace, kernel_frames);
    }
}
