//! Follows processes through fork, exec and exit.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_log_ebpf::warn;
use memtrace_common::event::{Header, Kind, Life, OOM_KILLED};
use memtrace_common::trace::Slot;

use crate::maps::{EVENTS, NEWS, PROCESSES, Thread, Trace, find};
use crate::task::{Task, field};

const SIGNAL_GROUP_EXIT: u32 = 4;
const SIGKILL: u32 = 9;

/// The current process, if it is being followed, and its slot.
#[inline(always)]
fn followed() -> Option<(u32, Slot)> {
    let pid = Task::current_pid()?;
    Some((pid, *find(&PROCESSES, &pid)?))
}

#[inline(always)]
fn report(kind: Kind, slot: Slot, pid: u32, detail: u32) {
    let source = Task::current_pid().unwrap_or(0);
    let header = Header { kind, trace: Trace::in_slot(slot).map_or(0, |trace| trace.id as u32) };
    if EVENTS.output::<Life>(Life { header, pid, source, detail, _padding: 0 }, 0).is_err()
        && let Some(trace) = Trace::in_slot(slot)
    {
        trace.state.losses.life_events.add(1);
    }
}

#[inline(always)]
pub(crate) fn forked(child: Task) -> Option<()> {
    let (_, slot) = followed()?;
    if child.leader().0 != child.0 {
        return None;
    }
    let pid = child.id()?;
    // From here its own children are followed too, even if it is never traced itself.
    if PROCESSES.insert(pid, Slot::NONE, 0).is_err() {
        warn!(&(), "cannot follow pid {}: too many processes are being followed", pid);
        return None;
    }
    let memories: [u64; 2] = [field!(child.0, task_mm), field!(Task::current().0, task_mm)];
    report(Kind::FORK, slot, pid, (memories[0] == memories[1]).into());
    Some(())
}

#[inline(always)]
pub(crate) fn executed() -> Option<()> {
    let (pid, slot) = followed()?;
    report(Kind::EXEC, slot, pid, 0);
    // The probes survive exec, and would go on counting for an image that is gone.
    Trace::in_slot(slot)?.state.id.set(0);
    Some(())
}

#[inline(always)]
pub(crate) fn thread_exited() -> Option<()> {
    Thread::forget();
    let (pid, slot) = followed()?;
    let task = Task::current();
    let signal: u64 = field!(task.0, task_signal);
    let flags: u32 = field!(signal, signal_flags);
    let is_group_exit = flags & SIGNAL_GROUP_EXIT != 0;
    let live_threads: u32 = field!(signal, signal_live);
    if live_threads != 0 {
        if !is_group_exit && Trace::in_slot(slot)?.state.anchor.get() == u64::from(task.id()?) {
            report(Kind::ANCHOR_EXIT, slot, pid, 0);
        }
        return None;
    }
    // Two threads may both see that none is left. The one that removes the entry reports.
    PROCESSES.remove(pid).ok()?;
    let status: u32 = if is_group_exit {
        field!(signal, signal_exit_code)
    } else {
        field!(task.0, task_exit_code)
    };
    // The OOM killer's tracepoint changes its arguments between releases, and this mark does not.
    let victim: u64 = field!(signal, signal_oom_mm);
    report(
        Kind::EXIT,
        slot,
        pid,
        if victim != 0 && status == SIGKILL { OOM_KILLED } else { status },
    );
    Trace::in_slot(slot)?.state.id.set(0);
    Some(())
}

/// Tells whoever selects processes to look at this one. What finds no room is found by a later scan.
#[inline(always)]
pub(crate) fn announce(task: Task) -> Option<()> {
    let pid = task.id().filter(|_| task.leader().0 == task.0)?;
    NEWS.output::<u32>(pid, BPF_RB_NO_WAKEUP.into()).ok()
}
