//! Watches for the signal stacks that make return probes fatal.
//!
//! Before it adds a return probe, the kernel's `cleanup_return_instances` drops those that lie lower
//! on the stack, taking them for calls that `longjmp` has left. But a handler on a signal stack may
//! lie above the call that it has interrupted. That call then returns to nowhere, and gets SIGILL.

use aya_ebpf::helpers::generated::bpf_task_pt_regs;

use crate::arch::pt_regs;
use crate::task::{Task, field};
use crate::trace::Trace;
use crate::visit::ThreadVisit;
use crate::{arch, code};

/// The start and the size of a thread's signal stack, which are 0 if it has none.
#[inline(always)]
fn signal_stack(task: Task) -> (u64, u64) {
    (field!(task.0, task_signal_stack), field!(task.0, task_signal_stack_size))
}

/// Whether the current thread is running on its signal stack.
#[inline(always)]
pub(crate) fn holds(address: u64) -> bool {
    let (start, size) = signal_stack(Task::current());
    address.wrapping_sub(start) < size
}

#[inline(always)]
fn lies_above(task: Task, registers: &pt_regs) -> bool {
    let (start, size) = signal_stack(task);
    start.wrapping_add(size) > arch::return_slot(registers)
}

/// Tells userspace if the current thread's signal stack lies above its own. Returns `Some` if the thread
/// will be held here until the return probes are off.
#[inline(always)]
pub(crate) fn check(trace: Trace, registers: &pt_regs) -> Option<()> {
    let task = Task::current().0;
    // This runs at every allocation, and few threads have a signal stack.
    let size: u64 = field!(task, task_signal_stack_size);
    let start: u64 = (size != 0).then(|| field!(task, task_signal_stack))?;
    (start > arch::return_slot(registers)).then(|| trace.state.has_new_signal_stack.set(1))?;
    (trace.state.held.get() != 0 && code::hold(trace)).then_some(())
}

/// Writes a byte if the visited thread's signal stack lies above its own.
#[inline(always)]
pub(crate) fn visit(visit: &ThreadVisit) -> Option<()> {
    let task = visit.task()?;
    // SAFETY: every task has its user registers at the top of its kernel stack.
    let registers = unsafe { &*(bpf_task_pt_regs(task.0 as _) as *const pt_regs) };
    lies_above(task, registers).then(|| visit.write(&core::hint::black_box([1])))
}
