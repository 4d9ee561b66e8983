//! Feeds the family its events, and carries out what it decides.

use std::cell::OnceCell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use memtrace_profile::time::{self, Tick, UnixMs};
use memtrace_profile::trace::TraceId;

use super::message::{Mailbox, Message};
use super::seats::Seats;
use super::workers::Workers;
use crate::family::{Action, Answer, Event, Family, RequestId, Rules};
use crate::kernel::Kernel;
use crate::model::{AttachFailure, GateUse, Pid, Policy, Sampling, Settings, Start};
use crate::modules::ModuleCache;
use crate::target::{Hold, HoldCause, PidFd, Process, descendants};
use crate::trace::{self, Assignment, Input, Trace};

/// What the loop lends the family's edge for one event.
pub(super) struct Loan<'a> {
    pub(super) seats: &'a mut Seats,
    pub(super) workers: &'a Workers,
    /// The tick that the kernel is filling.
    pub(super) tick: Tick,
    /// The time at which any trace that ends now is said to have ended.
    pub(super) end_ms: UnixMs,
}

impl<'a> Loan<'a> {
    pub(super) fn new(seats: &'a mut Seats, workers: &'a Workers, tick: Tick) -> Self {
        Self { seats, workers, tick, end_ms: time::now() }
    }
}

/// The family, with the handles that a pure state machine cannot hold.
pub(super) struct FamilyEdge {
    family: Family,
    /// A member has `None` here if it was gone before we heard of it.
    pidfds: HashMap<Pid, Option<PidFd>>,
    replies: HashMap<RequestId, Sender<Answer>>,
    last_request: RequestId,
    /// The launched process that stands still until its attach can begin.
    hold: Option<Hold>,
    /// The family's next alarm, once it has been asked for since the last event.
    alarm: OnceCell<Option<Instant>>,
    has_used_gates: bool,
    kernel: Arc<Kernel>,
    modules: Arc<ModuleCache>,
    settings: Arc<Settings>,
    mailbox: Mailbox,
}

impl FamilyEdge {
    pub(super) fn new(
        kernel: Arc<Kernel>,
        modules: Arc<ModuleCache>,
        settings: Settings,
        mailbox: Mailbox,
    ) -> Self {
        let rules =
            Rules { follows_children: settings.follows_children, allows_gate: settings.may_patch };
        Self {
            family: Family::new(rules),
            pidfds: HashMap::new(),
            replies: HashMap::new(),
            last_request: RequestId(0),
            hold: None,
            alarm: OnceCell::new(),
            has_used_gates: false,
            kernel,
            modules,
            settings: Arc::new(settings),
            mailbox,
        }
    }

    pub(super) fn family(&self) -> &Family {
        &self.family
    }

    pub(super) fn next_alarm(&self, now: Instant) -> Option<Instant> {
        *self.alarm.get_or_init(|| self.family.next_alarm(now))
    }

    pub(super) fn number_traces_from(&mut self, first: TraceId) {
        self.family.number_traces_from(first);
    }

    pub(super) fn expect_launch(&mut self, policy: Policy) {
        self.family.expect_launch(policy);
    }

    /// Has processes searched for gates when they are let go, though none was asked for.
    pub(super) fn expect_gates(&mut self) {
        self.has_used_gates = true;
    }

    /// Numbers a request, whose answer is to go to `reply`.
    pub(super) fn new_request(&mut self, reply: Sender<Answer>) -> RequestId {
        self.last_request.0 += 1;
        self.replies.insert(self.last_request, reply);
        self.last_request
    }

    /// Whether a hold has come before the kernel's report of its fork or exec.
    pub(super) fn is_early(&self, hold: &Hold) -> bool {
        start_of(hold).is_some_and(|start| !self.family.expects_hold(hold.pid(), start))
    }

    pub(super) fn on_hold(&mut self, hold: Hold, loan: Loan<'_>) {
        let pid = hold.pid();
        if let Some(start) = start_of(&hold) {
            self.hold = Some(hold);
            self.on(Event::Held { pid, start }, loan);
        } else if let Some(trace) = self.family.trace_of(pid) {
            loan.seats.post(trace, Input::Hold(hold));
        }
    }

    pub(super) fn on(&mut self, event: Event, mut loan: Loan<'_>) {
        match &event {
            Event::Forked { pid, .. } => self.watch_if_new(*pid),
            Event::Recounted(followed) => {
                followed.iter().for_each(|member| self.watch_if_new(member.pid))
            }
            _ => {}
        }
        let ended = if let Event::Ended { pid, .. } = event { Some(pid) } else { None };
        let mut events = VecDeque::from([event]);
        while let Some(event) = events.pop_front() {
            for action in self.family.on(event, Instant::now()) {
                events.extend(self.act(action, &mut loan));
            }
        }
        ended.filter(|&pid| !self.family.contains(pid)).map(|pid| self.pidfds.remove(&pid));
        self.alarm.take();
        self.hold.take_if(|hold| !self.family.needs_hold(hold.pid()));
    }

    fn watch_if_new(&mut self, pid: Pid) {
        self.pidfds.entry(pid).or_insert_with(|| PidFd::open(pid).ok());
    }

    /// Returns the event that ends the action, if that is known at once.
    fn act(&mut self, action: Action, loan: &mut Loan<'_>) -> Option<Event> {
        match action {
            Action::Register(pid) => {
                self.watch_if_new(pid);
                // If the map is full, the attach that follows fails and says so.
                let _ = self.kernel.follow(pid);
            }
            Action::Unregister(pid) => {
                self.kernel.unfollow(pid);
                self.pidfds.remove(&pid);
            }
            Action::ListDescendants { request, root } => loan.workers.submit(move || {
                let descendants = descendants(root).unwrap_or_else(|error| {
                    tracing::warn!("cannot list the children of pid {root}: {error}");
                    Vec::new()
                });
                Message::Family(Event::Listed { request, descendants })
            }),
            Action::Attach { trace, pid, policy, start } => {
                return self.attach(trace, pid, policy, start, loan);
            }
            Action::SetPolicy(trace, policy) => loan.seats.post(trace, Input::SetPolicy(policy)),
            Action::End(trace, reason) => loan.seats.end(trace, reason, loan.end_ms),
            Action::Clean { pid, inherited } => {
                let breakpoints =
                    inherited.map(|trace| loan.seats.breakpoints(trace)).unwrap_or_default();
                let (kernel, may_have_gate) = (Arc::clone(&self.kernel), self.has_used_gates);
                loan.workers.submit(move || {
                    let is_clean = trace::clean(pid, may_have_gate, &breakpoints, &kernel);
                    Message::Family(Event::Cleaned { pid, is_clean })
                });
            }
            // The asker may have stopped waiting.
            Action::Answer(request, answer) => _ = self.replies.remove(&request)?.send(answer),
            Action::Warn(error) => tracing::warn!("{error}"),
        }
        None
    }

    fn attach(
        &mut self,
        id: TraceId,
        pid: Pid,
        policy: Policy,
        start: Start,
        loan: &mut Loan<'_>,
    ) -> Option<Event> {
        let hold = self.hold.take_if(|hold| hold.pid() == pid);
        // The ID of a process that has exited may have gone to a stranger.
        if !self.is_alive(pid) {
            return Some(Event::AttachFailed(id, AttachFailure::Gone));
        }
        let mailbox = self.mailbox.clone();
        let on_release = move || mailbox.send(Message::Family(Event::Unlinked(id)));
        let Some(slot) = self.kernel.take_slot(id, on_release) else {
            return Some(Event::AttachFailed(id, AttachFailure::TooManyTraces));
        };
        self.has_used_gates |= policy.gate != GateUse::Never;
        let assignment =
            Assignment { pid, policy, start, slot: Arc::clone(&slot), hold, tick: loan.tick };
        let (kernel, modules) = (Arc::clone(&self.kernel), Arc::clone(&self.modules));
        let settings = Arc::clone(&self.settings);
        let needs_room = loan.seats.has_had_any() || settings.sampling != Sampling::Auto;
        loan.seats.add(pid, slot, loan.workers, move || {
            if needs_room {
                kernel.enlarge_maps();
            }
            Trace::attach(assignment, kernel, modules, &settings)
        });
        None
    }

    fn is_alive(&self, pid: Pid) -> bool {
        self.pidfds.get(&pid).and_then(Option::as_ref).is_some_and(|pidfd| !pidfd.has_exited())
    }

    pub(super) fn is_dead(&self, pid: Pid) -> bool {
        self.family.contains(pid) && !self.is_alive(pid)
    }

    /// The members that have exited, whether or not the kernel has reported that yet.
    pub(super) fn dead(&self) -> Vec<Pid> {
        self.family.pids().filter(|&pid| !self.is_alive(pid)).collect()
    }

    /// Gives up, and returns the processes that may still have a gate.
    pub(super) fn into_gated(self) -> Vec<Process> {
        let alive = self.family.pids().filter(|&pid| self.has_used_gates && self.is_alive(pid));
        alive.filter_map(|pid| Process::open(pid).ok()).collect()
    }
}

/// How a trace would start at this hold. The other holds are for a trace that has begun already.
fn start_of(hold: &Hold) -> Option<Start> {
    match hold.cause() {
        HoldCause::Forked => Some(Start::HeldAtFork),
        HoldCause::Executed => Some(Start::HeldAtExec),
        HoldCause::MappedCode | HoldCause::CopiedCode | HoldCause::ThreadExiting(_) => None,
    }
}
