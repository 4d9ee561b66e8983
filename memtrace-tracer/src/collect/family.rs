//! Which processes are traced: those that were named, and their descendants through fork and exec.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memtrace_common::trace::Slot;
use memtrace_profile::trace::{EndReason, TraceId};

use super::live::{LiveTrace, Start};
use super::{Hold, Tools, Tracer};
use crate::kernel::LifeEvent;
use crate::process::{Pid, Process, family_tree};

/// Most forks are followed at once by an exec, and most execs by the loading of libraries.
const SETTLE: Duration = Duration::from_millis(20);

/// A process whose forks, execs and exit the kernel reports.
pub(super) struct Followed {
    pub(super) process: Process,
    trace: Option<TraceId>,
    /// It was made by `vfork`, and has no heap of its own until it calls exec.
    shares_memory: bool,
    /// When to attach to its new image.
    pub(super) due: Option<Instant>,
}

impl Tracer {
    /// Starts tracing a process and, unless the options say otherwise, its descendants.
    pub fn follow(&mut self, process: Process) -> Result<()> {
        let pid = process.pid();
        if self.followed.contains_key(&pid) {
            return Ok(());
        }
        self.register(process)?;
        if let Err(error) = self.attach(pid, Start::Running) {
            self.tools.kernel.processes.remove(&pid.0);
            self.followed.remove(&pid);
            return Err(error.context(format!("cannot trace pid {pid}")));
        }
        if self.tools.options.no_children {
            return Ok(());
        }
        // The kernel reports the children of whatever is registered, so a second pass finds any that
        // were born between the first and their parent's registration.
        for _ in 0..2 {
            let tree = family_tree()?;
            let mut parents = vec![pid];
            while let Some(parent) = parents.pop() {
                for &child in
                    tree.get(&parent).into_iter().flatten().filter(|&&child| child != Pid::own())
                {
                    parents.push(child);
                    if !self.followed.contains_key(&child)
                        && Process::open(child).is_ok_and(|process| self.register(process).is_ok())
                    {
                        self.attach_or_warn(child, Start::Running);
                    }
                }
            }
            self.handle_events();
        }
        Ok(())
    }

    fn register(&mut self, process: Process) -> Result<()> {
        self.tools
            .kernel
            .processes
            .set(&process.pid().0, &Slot::NONE)
            .context("too many processes")?;
        self.followed.insert(
            process.pid(),
            Followed { process, trace: None, shares_memory: false, due: None },
        );
        Ok(())
    }

    fn attach(&mut self, pid: Pid, start: Start) -> Result<()> {
        let Some(followed @ Followed { trace: None, .. }) = self.followed.get_mut(&pid) else {
            return Ok(());
        };
        followed.due = None;
        let trace = LiveTrace::attach(self.next_id, Process::open(pid)?, start, &mut self.tools)?;
        followed.trace = Some(self.next_id);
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
        if let Some((pid, due)) =
            due.min_by_key(|&(_, due)| due).filter(|&(_, due)| due <= Instant::now())
        {
            self.attach_or_warn(pid, Start::Late { born: due - SETTLE });
        }
    }

    pub(super) fn on_life_event(&mut self, pid: Pid, event: LifeEvent) {
        // A launched process is attached to while it is held.
        let due = self.supervisor.is_none().then(|| Instant::now() + SETTLE);
        match event {
            LifeEvent::Forked { parent, shares_memory } if self.tools.options.no_children => {
                if let Some(parent) = self.traces.get(&parent).filter(|_| !shares_memory) {
                    parent.release_child(pid, &mut self.tools);
                }
            }
            LifeEvent::Forked { shares_memory, .. } => {
                if let Ok(process) = Process::open(pid) {
                    let due = due.filter(|_| !shares_memory);
                    self.followed.entry(pid).or_insert(Followed {
                        process,
                        trace: None,
                        shares_memory,
                        due,
                    });
                }
            }
            LifeEvent::Executed => {
                self.end_trace(pid, EndReason::Exec);
                if let Some(followed) = self.followed.get_mut(&pid) {
                    followed.due = due;
                }
            }
            LifeEvent::Exited(reason) => {
                self.end_trace(pid, reason);
                self.followed.remove(&pid);
            }
            LifeEvent::AnchorExited => self.move_anchor(pid, None),
        }
    }

    /// Returns whether the stop was our doing.
    pub(super) fn on_hold(&mut self, pid: Pid, reason: Hold) -> bool {
        match reason {
            Hold::Executed => {
                if !self.followed.contains_key(&pid)
                    && let Err(error) = Process::open(pid)
                        .map_err(Into::into)
                        .and_then(|process| self.register(process))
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

    fn end_trace(&mut self, pid: Pid, reason: EndReason) {
        let id = self.followed.get_mut(&pid).and_then(|followed| followed.trace.take());
        if let Some(trace) = id.and_then(|id| self.traces.get_mut(&id)) {
            trace.end(reason);
            // Its slot will be another's. After an exit, there is no entry left to change.
            if reason == EndReason::Exec {
                let _ = self.tools.kernel.processes.replace(&pid.0, &Slot::NONE);
            }
        }
    }

    /// Forgets the processes whose exit went unreported, before their IDs are given to strangers.
    pub(super) fn forget_the_dead(&mut self) {
        let dead = self.followed.iter().filter(|(_, followed)| followed.process.has_exited());
        let dead: Vec<Pid> = dead.map(|(&pid, _)| pid).collect();
        if !dead.is_empty() {
            self.handle_events();
        }
        for pid in dead {
            if self.followed.get(&pid).is_some_and(|followed| followed.process.has_exited()) {
                self.tools.kernel.processes.remove(&pid.0);
                self.on_life_event(pid, LifeEvent::Exited(EndReason::Lost));
            }
        }
    }
}
