//! Lets go of processes that live on, and leaves them as they were found.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use memtrace_profile::trace::{EndReason, TraceId};

use super::Tracer;
use super::probes::Target;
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
        let Some(followed) = self.followed.get_mut(&pid) else { return };
        let trace = followed.trace.and_then(|id| self.traces.get(&id));
        followed.old_lease = trace.map(|trace| Arc::downgrade(&trace.lease));
        followed.due = Some(Instant::now());
        followed.policy.iter_mut().for_each(|policy| policy.gate = GateUse::Always);
        self.end_trace(pid, EndReason::Detached);
    }
}
