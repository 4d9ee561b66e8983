//! Ends the traces of processes that live on: to leave them as they were found, or to begin again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use memtrace_common::ledger::TraceId;
use memtrace_profile::time::{self, start_of};
use memtrace_profile::trace::EndReason;
use memtrace_profile::units::duration;

use super::family::Followed;
use super::probes::Target;
use super::{RawUpdate, Tracer};
use crate::gate;
use crate::options::{GateUse, Policy};
use crate::process::{Claim, Pid, Process, descendants};

impl Tracer {
    /// Returns whether the process was being traced. Children that came with it go with it.
    pub(super) fn release(&mut self, pid: Pid, only_if_selected: bool) -> bool {
        self.handle_events();
        let is_selected =
            |tracer: &Self, pid| Some(tracer.followed.get(&pid)?.policy.as_ref()?.is_selected);
        // These may have lost the parents that led to it.
        let heirs = self
            .followed
            .iter()
            .filter(|(_, followed)| followed.came_with == Some(pid))
            .map(|(&heir, _)| heir);
        let children: BTreeSet<Pid> = match is_selected(self, pid) {
            Some(true) => BTreeSet::new(),
            Some(false) if !only_if_selected => {
                heirs.chain(descendants(pid).unwrap_or_default()).collect()
            }
            _ => return false,
        };
        let came_with_it =
            children.into_iter().filter(|&child| is_selected(self, child) == Some(false));
        let all: Vec<Pid> = std::iter::once(pid).chain(came_with_it).collect();
        // From here on, what any of them forks is a stray too.
        for &pid in &all {
            self.end_trace(pid, EndReason::Detached);
            self.followed
                .entry(pid)
                .and_modify(|followed| (followed.policy, followed.inherited) = (None, None));
        }
        all.into_iter().for_each(|pid| self.dismiss(pid));
        true
    }

    /// Cleans a process that is not traced, and forgets it. If that fails, it is tried again later.
    pub(super) fn dismiss(&mut self, pid: Pid) {
        const RETRY: Duration = Duration::from_secs(30);
        let is_clean =
            self.clean(pid, self.followed.get(&pid).and_then(|followed| followed.inherited));
        // Its last children were born with what it had.
        self.handle_events();
        match self.followed.get_mut(&pid) {
            Some(stray) if !is_clean => {
                (stray.policy, stray.due) = (None, Some(Instant::now() + RETRY))
            }
            _ => self.unfollow(pid),
        }
    }

    /// Brings the policy of a process that is being traced up to date.
    pub(super) fn adopt(&mut self, pid: Pid, new: &Policy) {
        let Some(Followed { policy: Some(policy), trace, .. }) = self.followed.get_mut(&pid) else {
            return;
        };
        let gate = match (policy.gate, new.gate) {
            // Only the rule that allowed the gate takes that back.
            (old, GateUse::Never) if !(policy.is_selected && new.is_selected) => old,
            (GateUse::Always, GateUse::WhenBusy) => GateUse::Always,
            (_, gate) => gate,
        };
        let must_restart = (gate == GateUse::Always) != (policy.gate == GateUse::Always)
            && self.tools.options.allows_gate();
        if !new.is_selected {
            (policy.is_selected, policy.budget) = (false, new.budget);
        }
        (policy.gate, policy.pod) = (gate, new.pod.clone().or(policy.pod.take()));
        if let Some(live) = trace.and_then(|id| self.traces.get_mut(&id)) {
            (live.policy, live.trace.pod) = (policy.clone(), policy.pod.clone());
            if must_restart {
                self.restart(pid);
            }
        }
    }

    /// Takes the gate's patches out of a process that is not traced, and the breakpoints of a trace that
    /// it was forked from. Returns whether nothing is left.
    pub(super) fn clean(&mut self, pid: Pid, inherited: Option<TraceId>) -> bool {
        let mut clean = || -> Result<()> {
            let process = &Process::open(pid)?;
            if self.tools.has_used_gates {
                // A gate that another memtrace attends is that one's to remove.
                if let Ok(_claim) = Claim::share(process) {
                    gate::remove_abandoned(process, &(0..u64::MAX))?;
                }
            }
            let Some(parent) = inherited.and_then(|id| self.traces.get(&id)) else { return Ok(()) };
            let kernel = &mut self.tools.kernel;
            parent.probes.clear_from(&mut Target { process, lease: &kernel.slots.lease()?, kernel })
        };
        let error = clean().err().filter(|_| Process::open(pid).is_ok());
        error
            .inspect(|error| {
                tracing::warn!("pid {pid} keeps its probes or its gate for now: {error:#}")
            })
            .is_none()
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
        let latest = start_of(time::Tick(self.tools.kernel.tick() + 1));
        for end in self.traces.values_mut().filter_map(|live| live.trace.end.as_mut()) {
            end.at_ms = end.at_ms.clamp(latest - 1000, latest);
        }
        let updates = self.gather()?;
        self.tools.kernel.turn_over(time::tick_of(time::now()).0, |_, _| {})?;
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
