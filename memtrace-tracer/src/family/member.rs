//! One process that the kernel reports on: what is being done to it, and what is to come next.

use std::time::{Duration, Instant};

use memtrace_profile::trace::{EndReason, TraceId};

use super::protocol::Action;
use crate::model::{GateUse, Pid, Policy, Start};

/// A process that could not be cleaned is tried again after this long.
const RETRY: Duration = Duration::from_secs(30);

/// What is being done to a process. Only one thing is done to it at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Idle,
    Attaching(TraceId),
    Traced(TraceId),
    /// The trace has been told to end, and has not let go yet.
    Ending(TraceId),
    /// The trace has been told to end, and the next one needs its breakpoints gone too.
    Unlinking(TraceId),
    Cleaning,
}

/// What is to be done to a process once it is idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Nothing,
    /// The process was made by `vfork`, and has no memory of its own until it calls exec.
    AwaitExec,
    Attach {
        due: Instant,
        start: Start,
    },
    Clean {
        due: Instant,
    },
    Forget,
}

#[derive(Clone, Debug)]
pub(super) enum Role {
    Wanted(Policy),
    /// The process is not to be traced, and is followed only until it is rid of what it inherited.
    Stray,
}

#[derive(Debug)]
pub(super) struct Member {
    role: Role,
    stage: Stage,
    plan: Plan,
    /// The nearest ancestor that is a member too.
    parent: Option<Pid>,
    /// The trace whose probes the process was born with.
    inherited: Option<TraceId>,
}

impl Member {
    pub(super) fn new(role: Role, plan: Plan) -> Self {
        Self { role, stage: Stage::Idle, plan, parent: None, inherited: None }
    }

    /// Makes a new child of this member. `own_pid` is this member's ID.
    pub(super) fn child(&self, own_pid: Pid, role: Role, plan: Plan) -> Self {
        Self {
            parent: Some(own_pid),
            inherited: self.trace().or(self.inherited),
            ..Self::new(role, plan)
        }
    }

    pub(super) fn policy(&self) -> Option<&Policy> {
        match &self.role {
            Role::Wanted(policy) => Some(policy),
            Role::Stray => None,
        }
    }

    /// The policy that passes to the process's children and to its next program. A rule's does not,
    /// since the rule judges those itself.
    pub(super) fn heritable_policy(&self) -> Option<&Policy> {
        self.policy().filter(|policy| !policy.is_selected)
    }

    /// The trace that has begun or is beginning, and has not been told to end.
    pub(super) fn trace(&self) -> Option<TraceId> {
        match self.stage {
            Stage::Attaching(trace) | Stage::Traced(trace) => Some(trace),
            Stage::Idle | Stage::Ending(_) | Stage::Unlinking(_) | Stage::Cleaning => None,
        }
    }

    pub(super) fn parent(&self) -> Option<Pid> {
        self.parent
    }

    pub(super) fn set_parent(&mut self, parent: Option<Pid>) {
        self.parent = parent;
    }

    pub(super) fn plan(&self) -> Plan {
        self.plan
    }

    /// The plan, unless something else is still being done to the process.
    pub(super) fn ready_plan(&self) -> Plan {
        if self.stage == Stage::Idle { self.plan } else { Plan::Nothing }
    }

    /// Whether the process is being traced, or is about to be.
    pub(super) fn is_traced(&self) -> bool {
        self.trace().is_some() || matches!(self.plan, Plan::Attach { .. })
    }

    /// Whether an attach that someone asked for is yet to begin. A restart does not count. It must wait
    /// for the old trace's last turn, and a request may come before the tracer makes any turns.
    pub(super) fn awaits_attach(&self) -> bool {
        matches!(self.plan, Plan::Attach { start: Start::Running, .. })
            && !matches!(self.stage, Stage::Unlinking(_))
    }

    pub(super) fn inherited(&self) -> Option<TraceId> {
        self.inherited
    }

    pub(super) fn is_attaching(&self) -> bool {
        matches!(self.stage, Stage::Attaching(_))
    }

    pub(super) fn is_unlinking(&self, trace: TraceId) -> bool {
        self.stage == Stage::Unlinking(trace)
    }

    pub(super) fn awaits_cleaning(&self, now: Instant) -> bool {
        self.stage == Stage::Cleaning || matches!(self.plan, Plan::Clean { due } if due <= now)
    }

    /// Has a process that is not traced attached to as soon as it is idle.
    pub(super) fn want(&mut self, policy: Policy, start: Start, now: Instant) {
        (self.role, self.plan) = (Role::Wanted(policy), Plan::Attach { due: now, start });
    }

    /// Brings the policy of a traced process up to date.
    pub(super) fn adopt(&mut self, new: &Policy, now: Instant, actions: &mut Vec<Action>) {
        let Role::Wanted(old) = &self.role else { return };
        let policy = old.merged(new);
        // Only leave to move to the gate changes nothing at once.
        let changes_probes = policy.gate != old.gate && policy.gate != GateUse::WhenBusy;
        actions.extend(self.trace().map(|trace| Action::SetPolicy(trace, policy.clone())));
        self.role = Role::Wanted(policy);
        if changes_probes {
            self.restart(now, actions);
        }
    }

    pub(super) fn restart(&mut self, now: Instant, actions: &mut Vec<Action>) {
        if let Some(trace) = self.trace() {
            actions.push(Action::End(trace, EndReason::Detached));
            self.stage = Stage::Unlinking(trace);
            self.plan = Plan::Attach { due: now, start: Start::Running };
        }
    }

    /// Ends the trace, if there is one, and replaces the plan.
    pub(super) fn end(&mut self, reason: EndReason, next: Plan, actions: &mut Vec<Action>) {
        if let Some(trace) = self.trace() {
            actions.push(Action::End(trace, reason));
            self.stage = Stage::Ending(trace);
        }
        (self.plan, self.inherited) = (next, None);
    }

    /// Stops tracing the process, and has it cleaned. From here on, what it forks is a stray too.
    pub(super) fn release(&mut self, now: Instant, actions: &mut Vec<Action>) {
        self.role = Role::Stray;
        self.end(EndReason::Detached, Plan::Clean { due: now }, actions);
    }

    pub(super) fn begin_attach(&mut self, trace: TraceId) {
        (self.stage, self.plan) = (Stage::Attaching(trace), Plan::Nothing);
    }

    pub(super) fn on_attached(&mut self, trace: TraceId) {
        if self.stage == Stage::Attaching(trace) {
            self.stage = Stage::Traced(trace);
        }
    }

    pub(super) fn on_attach_failed(&mut self, trace: TraceId, start: Start, now: Instant) {
        if self.stage == Stage::Attaching(trace) {
            self.stage = Stage::Idle;
            // A process that came with its parent stays wanted, since it may yet exec or fork. Any
            // other is given up, and may have been given a gate already.
            if start == Start::Running || self.heritable_policy().is_none() {
                (self.role, self.plan) = (Role::Stray, Plan::Clean { due: now });
            }
        }
        self.on_unlinked(trace);
    }

    pub(super) fn on_let_go(&mut self, trace: TraceId) {
        if self.stage == Stage::Ending(trace) {
            self.stage = Stage::Idle;
        }
    }

    pub(super) fn on_unlinked(&mut self, trace: TraceId) {
        if [Stage::Ending(trace), Stage::Unlinking(trace)].contains(&self.stage) {
            self.stage = Stage::Idle;
        }
    }

    pub(super) fn begin_cleaning(&mut self, pid: Pid) -> Action {
        (self.stage, self.plan) = (Stage::Cleaning, Plan::Nothing);
        Action::Clean { pid, inherited: self.inherited }
    }

    pub(super) fn on_cleaned(&mut self, is_clean: bool, now: Instant) {
        if self.stage == Stage::Cleaning {
            self.stage = Stage::Idle;
            // The process may have been asked for again meanwhile, or have called exec.
            if self.plan == Plan::Nothing {
                self.plan = if is_clean { Plan::Forget } else { Plan::Clean { due: now + RETRY } };
            }
        }
    }
}
