//! Follows processes through fork, exec and exit.

use aya_ebpf::bindings::{BPF_ANY, BPF_EXIST, BPF_RB_NO_WAKEUP};
use aya_log_ebpf::warn;
use memtrace_common::event::{Ending, Header, Kind, Life, OOM_KILLED};
use memtrace_common::trace::{Followed, Slot};

use crate::maps::{EVENTS, LOST_LIFE_EVENTS, PROCESS_EVENTS, PROCESSES, TRACES, find};
use crate::ring::WAKE_NOW;
use crate::spare::{self, Runner};
use crate::task::{Task, field};
use crate::thread::Thread;
use crate::trace::Trace;

const SIGNAL_GROUP_EXIT: u32 = 4;
const SIGKILL: u32 = 9;

/// The current process and its entry, if it is being followed.
#[inline(always)]
fn followed() -> Option<(u32, Followed)> {
    let pid = Task::current_pid()?;
    Some((pid, *find(&PROCESSES, &pid)?))
}

/// Sends an event of the process in `slot`. If the ring has no room, this leaves userspace what it
/// needs to catch up: a count that makes it look, and how the trace ended.
#[inline(always)]
fn report(kind: Kind, slot: Slot, pid: u32, detail: u32) -> Option<()> {
    let (source, trace) = (Task::current_pid().unwrap_or(0), Trace::in_slot(slot));
    let header = Header { kind, trace: trace.map_or(0, |trace| trace.id as u32) };
    EVENTS.output(&Life { header, pid, source, detail, _padding: 0 }, WAKE_NOW).err()?;
    count_loss(slot);
    if let Some(trace) = trace
        && matches!(kind, Kind::EXEC | Kind::EXIT)
    {
        trace.state.unreported_end.set(Ending { kind, detail }.to_bits());
    }
    LOST_LIFE_EVENTS.get(0)?.add(1);
    Some(())
}

#[inline(always)]
fn count_loss(slot: Slot) {
    if let Some(state) = TRACES.get(slot.0.into()) {
        state.losses.life_events.add(1);
    }
}

#[inline(always)]
pub(crate) fn forked(runner: Runner, child: Task) -> Option<()> {
    let (_, Followed { ancestor, slot, .. }) = followed()?;
    if child.leader().0 != child.0 || !runner.claims(Kind::FORK) {
        return None;
    }
    let pid = child.id()?;
    let memories: [u64; 2] = [field!(child.0, task_mm), field!(Task::current().0, task_mm)];
    let shares_memory = (memories[0] == memories[1]).into();
    // From here the child's own children are followed too, even if it is never traced itself.
    let entry = Followed { ancestor, slot: Slot::NONE, shares_memory };
    if PROCESSES.insert(&pid, &entry, BPF_ANY.into()).is_err() {
        count_loss(slot);
        warn!(&(), "cannot follow pid {}: too many processes are being followed", pid);
        return None;
    }
    report(Kind::FORK, slot, pid, shares_memory.into())
}

#[inline(always)]
pub(crate) fn executed(runner: Runner) -> Option<()> {
    let (pid, entry) = followed().filter(|_| runner.claims(Kind::EXEC))?;
    if entry.shares_memory != 0 {
        let _ = PROCESSES.insert(&pid, &Followed { shares_memory: 0, ..entry }, BPF_EXIST.into());
    }
    report(Kind::EXEC, entry.slot, pid, 0);
    // The probes survive exec, and would go on counting for an image that is gone.
    Trace::in_slot(entry.slot)?.state.id.set(0);
    Some(())
}

/// A second run for the same thread does no harm, so the program is its own spare.
#[inline(always)]
pub(crate) fn thread_exited() -> Option<()> {
    Thread::forget();
    spare::forget_thread();
    let (pid, Followed { slot, .. }) = followed()?;
    let task = Task::current();
    let signal: u64 = field!(task.0, task_signal);
    let flags: u32 = field!(signal, signal_flags);
    let is_group_exit = flags & SIGNAL_GROUP_EXIT != 0;
    let live_threads: u32 = field!(signal, signal_live);
    if live_threads != 0 {
        if !is_group_exit && Trace::in_slot(slot)?.state.link_tid.get() == u64::from(task.id()?) {
            report(Kind::LINK_THREAD_EXIT, slot, pid, 0);
        }
        return None;
    }
    // Two threads may both see that none is left. The one that removes the entry reports.
    PROCESSES.remove(&pid).ok()?;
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
    PROCESS_EVENTS.output(&pid, BPF_RB_NO_WAKEUP.into()).ok()
}
