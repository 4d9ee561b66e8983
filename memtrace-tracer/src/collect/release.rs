//! Ends the traces of processes that live on: to leave them as they were found, or to begin again.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use memtrace_profile::time::{self, start_of};
use memtrace_profile::trace::{EndReason, TraceId};
use memtrace_profile::units::duration;

use super::family::Followed;
use super::probes::Target;
use super::{RawUpdate, Tracer};
use crate::gate;
use crate::options::GateUse;
use crate::process::{Pid, Process, descendants};

impl Tracer {
    /// Returns whether the process was being traced. Children that came with it go with it.
    pub(super) fn release(&mut self, pid: Pid, only_if_selected: bool) -> bool {
        self.handle_events();
        let is_selected =
            |tracer: &Self, pid| Some(tracer.followed.get(&pid)?.policy.as_ref()?.is_selected);
        let children = match is_selected(self, pid) {
            Some(true) => Vec::new(),
            Some(false) if !only_if_selected => descendants(pid).unwrap_or_default(),
            _ => return false,
        };
        let came_with_it =
            children.into_iter().filter(|&child| is_selected(self, child) == Some(false));
        for pid in std::iter::once(pid).chain(came_with_it).collect::<Vec<_>>() {
            self.end_trace(pid, EndReason::Detached);
            self.clean(pid, None);
            // Until it is clean, its new children need cleaning too.
            self.handle_events();
            self.unfollow(pid);
        }
        true
    }

    /// Takes the gate's patches out of a process that is not traced, and the breakpoints of a trace that
    /// it was forked from.
    pub(super) fn clean(&mut self, pid: Pid, inherited: Option<TraceId>) {
        let mut clean = || -> Result<()> {
            let process = &Process::open(pid)?;
            if self.tools.has_used_gates {
                gate::remove_abandoned(process, &(0..u64::MAX))?;
            }
            let Some(parent) = inherited.and_then(|id| self.traces.get(&id)) else { return Ok(()) };
            let kernel = &mut self.tools.kernel;
            parent.probes.clear_from(&mut Target { process, lease: &kernel.slots.lease()?, kernel })
        };
        if let Err(error) = clean()
            && Process::open(pid).is_ok()
        {
            tracing::warn!(
                "pid {pid} keeps probes or a gate: {error:#}. Try `memtrace detach --pid {pid}` later"
            );
        }
    }

    /// A gate would not see the frees of the blocks recorded so far, so the trace ends and another begins.
    pub(super) fn move_to_gate(&mut self, pid: Pid) {
        if let Some(Followed { policy: Some(policy), .. }) = self.followed.get_mut(&pid) {
            policy.gate = GateUse::Always;
            self.restart(pid);
        }
    }

    /// A trace's history cannot go back, and must not hold hours that never were. So after the clock has
    /// stepped, every trace ends by the old time and another begins by the new. Returns their last tick.
    pub(super) fn begin_anew(&mut self, step_ms: i64) -> Result<Vec<RawUpdate>> {
        let way = if step_ms < 0 { "back" } else { "forward" };
        let notice = format!(
            "the clock was set {way} by {}, and a new trace goes on from there",
            duration(step_ms.unsigned_abs())
        );
        let live = self.traces.values_mut().filter(|live| live.trace.is_live());
        let pids: Vec<Pid> = live
            .map(|live| {
                live.warn(notice.clone());
                live.process.pid()
            })
            .collect();
        pids.into_iter().for_each(|pid| self.restart(pid));
        let latest = start_of(self.tools.kernel.tick() + 1);
        for end in self.traces.values_mut().filter_map(|live| live.trace.end.as_mut()) {
            end.at_ms = end.at_ms.clamp(latest - 1000, latest);
        }
        let updates = self.gather()?;
        self.tools.kernel.turn_over(time::tick_of(time::now()), |_, _| {})?;
        Ok(updates)
    }

    fn restart(&mut self, pid: Pid) {
        let Some(followed) = self.followed.get_mut(&pid) else { return };
        let trace = followed.trace.and_then(|id| self.traces.get(&id));
        followed.old_lease = trace.map(|trace| Arc::downgrade(&trace.lease));
        followed.due = Some(Instant::now());
        self.end_trace(pid, EndReason::Detached);
    }
}
