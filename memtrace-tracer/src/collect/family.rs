//! Which processes are traced: those that were named, and their descendants through fork and exec.

use std::sync::Weak;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memtrace_common::ledger::TraceId;
use memtrace_common::trace::Slot;
use memtrace_profile::trace::EndReason;

use super::live::{LiveTrace, Start};
use super::{Hold, Tools, Tracer};
use crate::kernel::{Lease, LifeEvent};
use crate::options::{Budget, GateUse, Policy};
use crate::process::{Pid, Process, descendants};

/// Most forks are followed at once by an exec, and most execs by the loading of libraries.
const SETTLE: Duration = Duration::from_millis(20);
/// By now a stray has exited, called exec or been selected, if it was going to.
const STRAY: Duration = Duration::from_millis(1200);

/// A process whose forks, execs and exit the kernel reports.
#[derive(Default)]
pub(super) struct Followed {
    /// `None` if it was gone before we heard of it. What it forked still descends through it.
    pub(super) process: Option<Process>,
    /// `None` for a stray: a child that is not to be traced, and is to be rid of what it has inherited.
    pub(super) policy: Option<Policy>,
    pub(super) trace: Option<TraceId>,
    /// The process that was asked for, if this one is followed as its descendant.
    pub(super) came_with: Option<Pid>,
    /// The trace whose probes it was born with.
    pub(super) inherited: Option<TraceId>,
    /// While its trace is begun again: alive until the old probes are all off.
    pub(super) old_lease: Option<Weak<Lease>>,
    /// It was made by `vfork`, and has no heap of its own until it calls exec.
    shares_memory: bool,
    /// When to attach to its new image, or to clean it.
    pub(super) due: Option<Instant>,
}

impl Followed {
    fn has_exited(&self) -> bool {
        self.process.as_ref().is_none_or(Process::has_exited)
    }
}

impl Tracer {
    /// Starts tracing a process and, unless the options or the policy say otherwise, its descendants.
    pub fn follow(&mut self, process: Process, policy: Policy) -> Result<()> {
        let pid = process.pid();
        // Its last exec, or the exit of an earlier owner of its ID, must be known first.
        self.handle_events();
        if self.is_traced(pid) {
            self.adopt(pid, &policy);
        } else {
            self.register(process, &policy)?;
            self.attach(pid, Start::Running).with_context(|| format!("cannot trace pid {pid}"))?;
        }
        if self.tools.options.no_children || policy.is_selected {
            return Ok(());
        }
        // The kernel reports the children of whatever is registered, so a second pass finds any that
        // were born between the first and their parent's registration.
        for _ in 0..2 {
            for child in descendants(pid)? {
                if self.is_traced(child) {
                    self.adopt(child, &policy);
                } else if self.followed.get(&child).is_none_or(|followed| !followed.shares_memory)
                    && Process::open(child)
                        .is_ok_and(|process| self.register(process, &policy).is_ok())
                {
                    self.followed
                        .entry(child)
                        .and_modify(|followed| followed.came_with = Some(pid));
                    self.attach_or_warn(child, Start::Running);
                }
            }
            self.handle_events();
        }
        Ok(())
    }

    /// Or is about to be.
    fn is_traced(&self, pid: Pid) -> bool {
        self.followed.get(&pid).is_some_and(|followed| {
            followed.policy.is_some() && (followed.trace.is_some() || followed.due.is_some())
        })
    }

    fn register(&mut self, process: Process, policy: &Policy) -> Result<()> {
        self.tools
            .kernel
            .processes
            .set(&process.pid().0, &Slot::NONE)
            .context("too many processes")?;
        let followed = self.followed.entry(process.pid()).or_default();
        (followed.process, followed.policy) = (Some(process), Some(policy.clone()));
        Ok(())
    }

    pub(super) fn unfollow(&mut self, pid: Pid) {
        self.tools.kernel.processes.remove(&pid.0);
        self.followed.remove(&pid);
    }

    fn attach(&mut self, pid: Pid, start: Start) -> Result<()> {
        let Some(Followed { trace: id @ None, policy: Some(policy), due, .. }) =
            self.followed.get_mut(&pid)
        else {
            return Ok(());
        };
        *due = None;
        let attached = Process::open(pid).map_err(Into::into).and_then(|process| {
            LiveTrace::attach(self.next_id, process, policy.clone(), start, &mut self.tools)
        });
        let trace = match attached {
            Ok(trace) => trace,
            // It may have been given a gate already. One that came with its parent may yet exec, or fork.
            Err(error) if policy.is_selected || start == Start::Running => {
                self.clean(pid, self.followed.get(&pid).and_then(|followed| followed.inherited));
                self.unfollow(pid);
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        *id = Some(self.next_id);
        self.traces.insert(self.next_id, trace);
        self.next_id += 1;
        Ok(())
    }

    /// A failure on one process never stops the others.
    fn attach_or_warn(&mut self, pid: Pid, start: Start) {
        if let Err(error) = self.attach(pid, start)
            && Process::open(pid).is_ok()
        {
            tracing::warn!("cannot trace pid {pid}: {error:#}");
        }
    }

    pub(super) fn attach_those_due(&mut self) {
        let due = self.followed.iter().filter_map(|(&pid, followed)| Some((pid, followed.due?)));
        // One at a time, so that a storm of forks cannot keep the loop from its other work.
        let first = due.min_by_key(|&(_, due)| due).filter(|&(_, due)| due <= Instant::now());
        let Some((pid, due)) = first else { return };
        match self.followed.get_mut(&pid) {
            Some(Followed { policy: None, .. }) => self.dismiss(pid),
            Some(followed)
                if followed.old_lease.as_ref().is_some_and(|lease| lease.strong_count() > 0) =>
            {
                followed.due = Some(due + SETTLE)
            }
            Some(followed @ Followed { old_lease: Some(_), .. }) => {
                followed.old_lease = None;
                self.attach_or_warn(pid, Start::Running);
            }
            _ => self.attach_or_warn(pid, Start::Late { born: due - SETTLE }),
        }
    }

    pub(super) fn on_life_event(&mut self, pid: Pid, event: LifeEvent) {
        match event {
            LifeEvent::Forked { parent, shares_memory } => self.on_fork(pid, parent, shares_memory),
            LifeEvent::Executed => {
                self.end_trace(pid, EndReason::Exec);
                let due = self.once_settled();
                match self.followed.get_mut(&pid) {
                    Some(
                        followed @ Followed {
                            policy: Some(Policy { is_selected: false, .. }), ..
                        },
                    ) => followed.due = due,
                    _ => self.unfollow(pid),
                }
            }
            LifeEvent::Exited(reason) => {
                self.end_trace(pid, reason);
                self.followed.remove(&pid);
            }
            LifeEvent::AnchorExited => self.move_anchor(pid, None),
        }
    }

    fn on_fork(&mut self, pid: Pid, parent_pid: Pid, shares_memory: bool) {
        let no_children = self.tools.options.no_children;
        let parent = self.followed.get(&parent_pid);
        let policy = parent
            .and_then(|parent| parent.policy.clone())
            .filter(|policy| !policy.is_selected && !no_children);
        let due = match policy {
            _ if shares_memory => None,
            Some(_) => self.once_settled(),
            None if no_children => Some(Instant::now()),
            None => Some(Instant::now() + STRAY),
        };
        let child = Followed {
            process: Process::open(pid).ok(),
            policy,
            came_with: parent.map(|parent| parent.came_with.unwrap_or(parent_pid)),
            inherited: parent.and_then(|parent| parent.trace.or(parent.inherited)),
            shares_memory,
            due,
            ..Followed::default()
        };
        self.followed.entry(pid).or_insert(child);
    }

    /// When to attach after a fork or an exec. A launched process is attached to while it is held.
    fn once_settled(&self) -> Option<Instant> {
        self.supervisor.is_none().then(|| Instant::now() + SETTLE)
    }

    /// Returns whether the stop was our doing.
    pub(super) fn on_hold(&mut self, pid: Pid, reason: Hold) -> bool {
        match reason {
            Hold::Executed => {
                let policy =
                    Policy { gate: GateUse::Always, ..self.tools.options.policy(Budget::NONE) };
                if !self.followed.contains_key(&pid)
                    && let Err(error) = Process::open(pid)
                        .map_err(Into::into)
                        .and_then(|process| self.register(process, &policy))
                {
                    tracing::warn!("cannot trace pid {pid}: {error:#}");
                }
                self.attach_or_warn(pid, Start::Held { is_fork: false });
            }
            Hold::Forked
                if self.followed.get(&pid).is_some_and(|followed| followed.shares_memory) => {}
            Hold::Forked => self.attach_or_warn(pid, Start::Held { is_fork: true }),
            Hold::Exiting(thread) => self.move_anchor(pid, Some(thread)),
            Hold::MappedCode => {
                return self.traced(pid).is_some_and(|(trace, tools)| trace.on_code_hold(tools));
            }
        }
        true
    }

    fn traced(&mut self, pid: Pid) -> Option<(&mut LiveTrace, &mut Tools)> {
        Some((self.traces.get_mut(&self.followed.get(&pid)?.trace?)?, &mut self.tools))
    }

    fn move_anchor(&mut self, pid: Pid, leaving: Option<Pid>) {
        if let Some((trace, tools)) = self.traced(pid) {
            trace.move_anchor(leaving, tools);
        }
    }

    pub(super) fn end_trace(&mut self, pid: Pid, reason: EndReason) {
        let id = self.followed.get_mut(&pid).and_then(|followed| followed.trace.take());
        if let Some(trace) = id.and_then(|id| self.traces.get_mut(&id)) {
            trace.end(reason);
            // Its slot will be another's. After an exit, there is no entry left to change.
            if matches!(reason, EndReason::Exec | EndReason::Detached) {
                let _ = self.tools.kernel.processes.replace(&pid.0, &Slot::NONE);
            }
        }
    }

    /// Forgets the processes whose exit went unreported, before their IDs are given to strangers.
    pub(super) fn forget_the_dead(&mut self) {
        let dead = self.followed.iter().filter(|(_, followed)| followed.has_exited());
        let dead: Vec<Pid> = dead.map(|(&pid, _)| pid).collect();
        if !dead.is_empty() {
            self.handle_events();
        }
        for pid in dead {
            if self.followed.get(&pid).is_some_and(Followed::has_exited) {
                self.tools.kernel.processes.remove(&pid.0);
                self.on_life_event(pid, LifeEvent::Exited(EndReason::Lost));
            }
        }
    }
}
