//! The state machine over all followed processes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use memtrace_profile::trace::{EndReason, TraceId};

use super::member::{Member, Plan, Role};
use super::protocol::{Action, Answer, Event, RequestId};
use super::requests::{Awaited, Requests};
use crate::model::{
    AttachError, AttachFailure, GateUse, KernelMember, Pid, Policy, ReleaseScope, Start,
};

/// Most forks are followed at once by an exec, and most execs by the loading of libraries. So an
/// attach waits this long after either.
pub(super) const SETTLE: Duration = Duration::from_millis(20);
/// After this long a stray has exited, called exec or been selected, if it was going to.
pub(super) const STRAY: Duration = Duration::from_millis(1200);
/// No more attaches than this are under way at once. In a storm of forks the other children wait,
/// and most of them are gone before their turn.
pub(super) const MAX_ATTACHING: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Rules {
    pub(crate) follows_children: bool,
    pub(crate) allows_gate: bool,
}

/// Where the traced processes come from.
#[derive(Debug)]
enum Origin {
    /// They were running already, and are attached to while they run.
    Running,
    /// They descend from a launched command, which has this policy, and are attached to while held.
    Launched(Policy),
}

#[derive(Debug)]
pub(crate) struct Family {
    rules: Rules,
    origin: Origin,
    members: BTreeMap<Pid, Member>,
    /// The process of each trace, from its `Attach` until it is unlinked or has failed.
    owners: BTreeMap<TraceId, Pid>,
    /// The attaches that are under way. One may outlast its process.
    attaching: BTreeMap<TraceId, (Pid, Start)>,
    requests: Requests,
    next_trace: TraceId,
    is_stopping: bool,
}

impl Family {
    pub(crate) fn new(rules: Rules) -> Self {
        Self {
            rules,
            origin: Origin::Running,
            members: BTreeMap::new(),
            owners: BTreeMap::new(),
            attaching: BTreeMap::new(),
            requests: Requests::default(),
            next_trace: TraceId::FIRST,
            is_stopping: false,
        }
    }

    pub(crate) fn number_traces_from(&mut self, first: TraceId) {
        self.next_trace = first;
    }

    pub(crate) fn expect_launch(&mut self, policy: Policy) {
        self.origin = Origin::Launched(self.permitted(policy));
    }

    pub(crate) fn pids(&self) -> impl Iterator<Item = Pid> {
        self.members.keys().copied()
    }

    pub(crate) fn contains(&self, pid: Pid) -> bool {
        self.members.contains_key(&pid)
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    pub(crate) fn trace_of(&self, pid: Pid) -> Option<TraceId> {
        self.members.get(&pid)?.trace()
    }

    /// Whether something waits for an ended trace's last turn: the next trace of its process, or the stop.
    pub(crate) fn awaits_end_of(&self, trace: TraceId) -> bool {
        let owner = self.owners.get(&trace).and_then(|pid| self.members.get(pid));
        self.is_stopping || owner.is_some_and(|member| member.is_unlinking(trace))
    }

    /// Whether the fork or the exec that leads to such a hold has been reported.
    pub(crate) fn expects_hold(&self, pid: Pid, start: Start) -> bool {
        self.members.get(&pid).is_some_and(|member| {
            start == Start::HeldAtFork || !member.is_traced() && member.plan() != Plan::AwaitExec
        })
    }

    /// Whether a held process must stay so, because an `Attach` for it is still to come.
    pub(crate) fn needs_hold(&self, pid: Pid) -> bool {
        let plan = self.members.get(&pid).filter(|_| !self.is_stopping).map(Member::plan);
        matches!(plan, Some(Plan::Attach { start, .. }) if start.is_held())
    }

    /// When the family next wants an [`Event::Alarm`]. Plans are carried out only at alarms.
    pub(crate) fn next_alarm(&self, now: Instant) -> Option<Instant> {
        self.members.values().filter_map(|member| self.due(member, now)).min()
    }

    fn due(&self, member: &Member, now: Instant) -> Option<Instant> {
        let has_room = self.attaching.len() < MAX_ATTACHING;
        match member.ready_plan() {
            _ if self.is_stopping => None,
            Plan::Attach { due, start } => (has_room || start.is_held()).then_some(due),
            // Which breakpoints a child has inherited is known only once its parent's attach is over.
            Plan::Clean { .. }
                if member.inherited().is_some_and(|trace| self.attaching.contains_key(&trace)) =>
            {
                None
            }
            Plan::Clean { due } => Some(due),
            Plan::Forget => Some(now),
            Plan::Nothing | Plan::AwaitExec => None,
        }
    }

    pub(crate) fn on(&mut self, event: Event, now: Instant) -> Vec<Action> {
        let mut out = Vec::new();
        match event {
            Event::Asked { request, pid, policy } => {
                self.on_asked(request, pid, policy, now, &mut out)
            }
            Event::Released { request, pid, scope } => {
                self.on_released(request, pid, scope, now, &mut out)
            }
            Event::Held { pid, start } => self.on_held(pid, start, now, &mut out),
            Event::Forked { pid, parent, shares_memory } => {
                self.on_fork(pid, parent, shares_memory, now)
            }
            Event::Ended { pid, reason: EndReason::Exec } => self.on_exec(pid, now, &mut out),
            Event::Ended { pid, reason } => self.remove(pid, reason, &mut out),
            Event::Vanished(pid) => self.forget(pid, &mut out),
            Event::Recounted(followed) => self.on_recount(&followed, now, &mut out),
            Event::Listed { request, descendants } => {
                self.on_listed(request, &descendants, now, &mut out)
            }
            Event::Attached(trace) => {
                self.attaching.remove(&trace);
                self.with_owner(trace, |member| member.on_attached(trace));
            }
            Event::AttachFailed(trace, failure) => {
                self.on_attach_failed(trace, failure, now, &mut out)
            }
            Event::LetGo(trace) => self.with_owner(trace, |member| member.on_let_go(trace)),
            Event::Unlinked(trace) => {
                self.with_owner(trace, |member| member.on_unlinked(trace));
                self.owners.remove(&trace);
            }
            Event::Cleaned { pid, is_clean } => {
                self.members.entry(pid).and_modify(|member| member.on_cleaned(is_clean, now));
            }
            Event::ClockStepped => {
                self.members.values_mut().for_each(|member| member.restart(now, &mut out));
            }
            Event::Alarm => self.on_alarm(now, &mut out),
            Event::Stop => self.on_stop(&mut out),
        }
        self.advance_requests(now, &mut out);
        out
    }

    fn with_owner(&mut self, trace: TraceId, change: impl FnOnce(&mut Member)) {
        if let Some(member) = self.owners.get(&trace).and_then(|pid| self.members.get_mut(pid)) {
            change(member);
        }
    }

    fn permitted(&self, policy: Policy) -> Policy {
        if self.rules.allows_gate { policy } else { Policy { gate: GateUse::Never, ..policy } }
    }

    fn on_asked(
        &mut self,
        id: RequestId,
        pid: Pid,
        policy: Policy,
        now: Instant,
        out: &mut Vec<Action>,
    ) {
        if self.is_stopping {
            let error = AttachError::new(pid, AttachFailure::Stopping);
            return out.push(Action::Answer(id, Answer::Traced(Err(error))));
        }
        let policy = self.permitted(policy);
        self.want(pid, &policy, Start::Running, now, out);
        let with_children = self.rules.follows_children && !policy.is_selected;
        self.requests.add_trace(id, pid, policy, with_children);
    }

    /// Has a process traced, or brings its policy up to date if it is traced already.
    fn want(
        &mut self,
        pid: Pid,
        policy: &Policy,
        start: Start,
        now: Instant,
        out: &mut Vec<Action>,
    ) {
        let member = self.members.entry(pid).or_insert_with(|| {
            out.push(Action::Register(pid));
            Member::new(Role::Stray, Plan::Nothing)
        });
        if member.is_traced() {
            member.adopt(policy, now, out);
        } else {
            member.want(policy.clone(), start, now);
        }
    }

    fn on_listed(
        &mut self,
        id: RequestId,
        found: &[(Pid, Pid)],
        now: Instant,
        out: &mut Vec<Action>,
    ) {
        let pids = found.iter().map(|&(pid, _)| pid).collect();
        let Some((root, policy)) = self.requests.on_listed(id, pids) else { return };
        // A root that has been released meanwhile has no claim to its descendants any more.
        if self.is_stopping || self.members.get(&root).and_then(Member::policy).is_none() {
            return;
        }
        for &(pid, parent) in found {
            if self.members.get(&pid).is_none_or(|member| member.plan() != Plan::AwaitExec) {
                self.want(pid, &policy, Start::Running, now, out);
                let parent = if self.contains(parent) { parent } else { root };
                self.members.entry(pid).and_modify(|member| member.set_parent(Some(parent)));
            }
        }
    }

    /// Releases a process, and with it the descendants that nobody selected on their own account.
    fn on_released(
        &mut self,
        id: RequestId,
        pid: Pid,
        scope: ReleaseScope,
        now: Instant,
        out: &mut Vec<Action>,
    ) {
        let mut pids = match self.members.get(&pid).and_then(Member::policy) {
            Some(policy) if policy.is_selected => Vec::new(),
            Some(_) if scope == ReleaseScope::Any => self.descendants(pid),
            _ => return out.push(Action::Answer(id, Answer::Released { was_traced: false })),
        };
        pids.retain(|heir| self.members[heir].heritable_policy().is_some());
        pids.push(pid);
        for &pid in &pids {
            self.members.entry(pid).and_modify(|member| member.release(now, out));
        }
        self.requests.add_release(id, pids);
    }

    fn descendants(&self, root: Pid) -> Vec<Pid> {
        let parent = |pid: &Pid| self.members.get(pid)?.parent();
        // The walk is bounded, because a listing that raced with the reuse of an ID could make a circle.
        let ancestors = |pid| std::iter::successors(parent(&pid), parent).take(self.members.len());
        self.pids()
            .filter(|&pid| pid != root && ancestors(pid).any(|above| above == root))
            .collect()
    }

    fn on_held(&mut self, pid: Pid, start: Start, now: Instant, out: &mut Vec<Action>) {
        let policy = match (self.members.get(&pid), &self.origin) {
            (Some(member), _) if member.is_traced() || member.plan() == Plan::AwaitExec => None,
            (Some(member), _) => member.policy().cloned(),
            // This is the command itself, of which nobody has heard yet.
            (None, Origin::Launched(policy)) if start == Start::HeldAtExec => Some(policy.clone()),
            (None, Origin::Launched(_) | Origin::Running) => None,
        };
        policy.into_iter().for_each(|policy| self.want(pid, &policy, start, now, out));
    }

    /// The plan for a wanted process that has just been born of a fork or an exec.
    fn plan_for_newborn(&self, now: Instant) -> Plan {
        match self.origin {
            Origin::Running => Plan::Attach { due: now + SETTLE, start: Start::Late { born: now } },
            Origin::Launched(_) => Plan::Nothing,
        }
    }

    fn on_fork(&mut self, pid: Pid, parent_pid: Pid, shares_memory: bool, now: Instant) {
        let (parent, follows_children) =
            (self.members.get(&parent_pid), self.rules.follows_children);
        let (role, plan) = match parent.and_then(Member::heritable_policy) {
            _ if !follows_children => (Role::Stray, Plan::Clean { due: now }),
            Some(policy) => (Role::Wanted(policy.clone()), self.plan_for_newborn(now)),
            None => (Role::Stray, Plan::Clean { due: now + STRAY }),
        };
        let plan = if shares_memory { Plan::AwaitExec } else { plan };
        let child = match parent {
            Some(parent) => parent.child(parent_pid, role, plan),
            None => Member::new(role, plan),
        };
        // A listing or a recount may have found the child first.
        self.members.entry(pid).or_insert(child);
    }

    fn on_exec(&mut self, pid: Pid, now: Instant, out: &mut Vec<Action>) {
        let if_wanted = self.plan_for_newborn(now);
        if let Some(member) = self.members.get_mut(&pid) {
            let next = match member.heritable_policy() {
                Some(_) => if_wanted,
                // An attach that is under way may be putting its gate into the new program.
                None if member.is_attaching() => Plan::Clean { due: now },
                // The new program has none of the old one's patches, so there is nothing to clean.
                None => Plan::Forget,
            };
            member.end(EndReason::Exec, next, out);
        }
    }

    /// Makes up for the forks that were never reported, and for the execs that ended a `vfork`.
    fn on_recount(&mut self, followed: &[KernelMember], now: Instant, out: &mut Vec<Action>) {
        for &KernelMember { pid, ancestor, shares_memory } in followed {
            match self.members.get(&pid).map(Member::plan) {
                None => self.on_fork(pid, ancestor, shares_memory, now),
                Some(Plan::AwaitExec) if !shares_memory => self.on_exec(pid, now, out),
                Some(_) => {}
            }
        }
    }

    /// Drops a member whose exit the kernel will not report.
    fn forget(&mut self, pid: Pid, out: &mut Vec<Action>) {
        out.extend(self.contains(pid).then_some(Action::Unregister(pid)));
        self.remove(pid, EndReason::Lost, out);
    }

    fn remove(&mut self, pid: Pid, reason: EndReason, out: &mut Vec<Action>) {
        let Some(mut member) = self.members.remove(&pid) else { return };
        if member.awaits_attach() {
            self.requests.fail(pid, &AttachError::new(pid, AttachFailure::Gone), out);
        }
        member.end(reason, Plan::Nothing, out);
        // What the process forked still descends from its own ancestors.
        let orphans = self.members.values_mut().filter(|child| child.parent() == Some(pid));
        orphans.for_each(|child| child.set_parent(member.parent()));
    }

    fn on_attach_failed(
        &mut self,
        trace: TraceId,
        failure: AttachFailure,
        now: Instant,
        out: &mut Vec<Action>,
    ) {
        let Some((pid, start)) = self.attaching.remove(&trace) else { return };
        self.members.entry(pid).and_modify(|member| member.on_attach_failed(trace, start, now));
        self.owners.remove(&trace);
        let error = AttachError::new(pid, failure);
        if !self.requests.fail(pid, &error, out) && !error.is_gone() {
            out.push(Action::Warn(error));
        }
    }

    fn on_alarm(&mut self, now: Instant, out: &mut Vec<Action>) {
        let timed =
            self.members.iter().filter_map(|(&pid, member)| Some((self.due(member, now)?, pid)));
        let mut due: Vec<_> = timed.filter(|&(due, _)| due <= now).collect();
        due.sort_unstable();
        for (_, pid) in due {
            // The attaches that have just begun may have taken the last of the room.
            let has_turn = self.due(&self.members[&pid], now).is_some();
            let Some(member) = self.members.get_mut(&pid).filter(|_| has_turn) else { continue };
            match (member.plan(), member.policy().cloned()) {
                (Plan::Attach { start, .. }, Some(policy)) => {
                    let trace = self.next_trace;
                    self.next_trace = trace.next();
                    member.begin_attach(trace);
                    self.owners.insert(trace, pid);
                    self.attaching.insert(trace, (pid, start));
                    out.push(Action::Attach { trace, pid, policy, start });
                }
                (Plan::Clean { .. }, _) => out.push(member.begin_cleaning(pid)),
                (Plan::Forget, _) => self.forget(pid, out),
                (Plan::Attach { .. }, None) | (Plan::Nothing | Plan::AwaitExec, _) => {}
            }
        }
    }

    /// Ends every trace. The members stay, so that the engine can clean them all together.
    fn on_stop(&mut self, out: &mut Vec<Action>) {
        self.is_stopping = true;
        for (&pid, member) in &mut self.members {
            if member.awaits_attach() {
                self.requests.fail(pid, &AttachError::new(pid, AttachFailure::Stopping), out);
            }
            member.end(EndReason::Detached, Plan::Nothing, out);
        }
    }

    fn advance_requests(&mut self, now: Instant, out: &mut Vec<Action>) {
        let is_pending = |pid, awaited| {
            let member = self.members.get(&pid).filter(|_| !self.is_stopping);
            match awaited {
                Awaited::Attach => {
                    self.attaching.values().any(|&(attaching, _)| attaching == pid)
                        || member.is_some_and(Member::awaits_attach)
                }
                Awaited::Cleaning => member.is_some_and(|member| member.awaits_cleaning(now)),
            }
        };
        self.requests.advance(is_pending, out);
    }
}
