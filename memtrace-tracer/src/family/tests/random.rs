//! Random lives of a few processes, whose jobs finish in any order.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use memtrace_profile::trace::{EndReason, TraceId};
use proptest::prelude::*;

use crate::family::{Action, Event, Family, RequestId, Rules};
use crate::model::{AttachFailure, Budget, GateUse, Pid, Policy, ReleaseScope};

#[derive(Clone, Debug)]
enum Step {
    Ask(Pid, GateUse, bool),
    Release(Pid),
    Fork(Pid, bool),
    Exec(Pid),
    Exit(Pid),
    SetClock,
    /// The job with this index finishes, and succeeds if it can and the flag is set.
    Finish(usize, bool),
    Wait(u64),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let pid = || (0..6_u32).prop_map(Pid);
    let gate = prop_oneof![Just(GateUse::Never), Just(GateUse::WhenBusy), Just(GateUse::Always)];
    let step = prop_oneof![
        3 => (pid(), gate, any::<bool>()).prop_map(|(pid, gate, is_rule)| Step::Ask(pid, gate, is_rule)),
        1 => pid().prop_map(Step::Release),
        2 => (pid(), any::<bool>()).prop_map(|(parent, is_vfork)| Step::Fork(parent, is_vfork)),
        2 => pid().prop_map(Step::Exec),
        1 => pid().prop_map(Step::Exit),
        1 => Just(Step::SetClock),
        8 => (0..8_usize, prop::bool::weighted(0.8)).prop_map(|(job, is_ok)| Step::Finish(job, is_ok)),
        2 => (0..2000_u64).prop_map(Step::Wait),
    ];
    prop::collection::vec(step, 0..120)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Job {
    Attach(TraceId),
    LetGo(TraceId),
    Unlink(TraceId),
    Clean(Pid),
    List(RequestId, Pid),
}

/// Plays the kernel and the workers, and checks each action as it comes.
struct World {
    family: Family,
    now: Instant,
    /// The parent of each live process. No ID is used twice.
    parents: BTreeMap<Pid, Option<Pid>>,
    next_pid: u32,
    registered: BTreeSet<Pid>,
    jobs: Vec<Job>,
    /// The process that each trace acts on, from its attach until it has let go or failed.
    acting: BTreeMap<TraceId, Pid>,
    told_to_end: BTreeSet<TraceId>,
    unanswered: BTreeSet<RequestId>,
    last_request: u64,
}

impl World {
    fn tell(&mut self, event: Event) {
        self.family.on(event, self.now).into_iter().for_each(|action| self.act(action));
        if self.family.next_alarm(self.now).is_some_and(|alarm| alarm <= self.now) {
            self.tell(Event::Alarm);
        }
    }

    fn assert_nothing_acts_on(&self, pid: Pid) {
        assert!(!self.acting.values().any(|&other| other == pid), "a trace still has {pid}");
        assert!(!self.jobs.contains(&Job::Clean(pid)), "{pid} is being cleaned");
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Register(pid) => assert!(self.registered.insert(pid)),
            Action::Unregister(pid) => assert!(self.registered.remove(&pid)),
            Action::ListDescendants { request, root } => self.jobs.push(Job::List(request, root)),
            Action::Attach { trace, pid, .. } => {
                self.assert_nothing_acts_on(pid);
                assert!(self.registered.contains(&pid) && self.acting.insert(trace, pid).is_none());
                self.jobs.push(Job::Attach(trace));
            }
            Action::End(trace, _) => {
                assert!(self.acting.contains_key(&trace) && self.told_to_end.insert(trace));
                if !self.jobs.contains(&Job::Attach(trace)) {
                    self.jobs.push(Job::LetGo(trace));
                }
            }
            Action::Clean { pid, .. } => {
                self.assert_nothing_acts_on(pid);
                self.jobs.push(Job::Clean(pid));
            }
            Action::SetPolicy(trace, _) => assert!(!self.told_to_end.contains(&trace)),
            Action::Answer(request, _) => assert!(self.unanswered.remove(&request)),
            Action::Warn(error) => assert!(!error.is_gone()),
        }
    }

    fn request(&mut self) -> RequestId {
        self.last_request += 1;
        self.unanswered.insert(RequestId(self.last_request));
        RequestId(self.last_request)
    }

    fn finish(&mut self, index: usize, is_ok: bool) {
        let event = match self.jobs.remove(index) {
            Job::Attach(trace) if is_ok => {
                self.jobs.extend(self.told_to_end.contains(&trace).then_some(Job::LetGo(trace)));
                Event::Attached(trace)
            }
            Job::Attach(trace) => {
                self.acting.remove(&trace);
                self.jobs.push(Job::Unlink(trace));
                Event::AttachFailed(trace, AttachFailure::ForeignProgram)
            }
            Job::LetGo(trace) => {
                self.acting.remove(&trace);
                self.jobs.push(Job::Unlink(trace));
                Event::LetGo(trace)
            }
            Job::Unlink(trace) => Event::Unlinked(trace),
            Job::Clean(pid) => Event::Cleaned { pid, is_clean: is_ok },
            Job::List(request, root) => {
                let children = self.parents.iter().filter(|&(_, &parent)| parent == Some(root));
                Event::Listed {
                    request,
                    descendants: children.map(|(&pid, _)| (pid, root)).collect(),
                }
            }
        };
        self.tell(event);
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Ask(pid, gate, is_selected) if self.parents.contains_key(&pid) => {
                let policy = Policy { budget: Budget::NONE, gate, is_selected, pod: None };
                let request = self.request();
                self.tell(Event::Asked { request, pid, policy });
            }
            Step::Release(pid) => {
                let request = self.request();
                self.tell(Event::Released { request, pid, scope: ReleaseScope::Any });
            }
            Step::Fork(parent, shares_memory) if self.parents.contains_key(&parent) => {
                let pid = Pid(self.next_pid);
                self.next_pid += 1;
                self.parents.insert(pid, Some(parent));
                if self.registered.contains(&parent) {
                    self.registered.insert(pid);
                    self.tell(Event::Forked { pid, parent, shares_memory });
                }
            }
            Step::Exec(pid) if self.registered.contains(&pid) => {
                self.tell(Event::Ended { pid, reason: EndReason::Exec })
            }
            Step::Exit(pid) => {
                self.parents.remove(&pid);
                if self.registered.remove(&pid) {
                    self.tell(Event::Ended { pid, reason: EndReason::OomKilled });
                }
            }
            Step::SetClock => self.tell(Event::ClockStepped),
            Step::Finish(job, is_ok) if !self.jobs.is_empty() => {
                self.finish(job % self.jobs.len(), is_ok)
            }
            Step::Wait(milliseconds) => {
                self.now += Duration::from_millis(milliseconds);
                self.tell(Event::Alarm);
            }
            Step::Ask(..) | Step::Fork(..) | Step::Exec(_) | Step::Finish(..) => {}
        }
        assert!(self.family.pids().eq(self.registered.iter().copied()));
    }

    fn finish_all_jobs(&mut self) {
        while !self.jobs.is_empty() {
            self.finish(0, true);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn one_thing_is_done_to_a_process_at_a_time_and_every_request_and_trace_ends(
        steps in steps(),
        follows_children in any::<bool>(),
        ends_by_stop in any::<bool>(),
    ) {
        let mut world = World {
            family: Family::new(Rules { follows_children, allows_gate: true }),
            now: Instant::now(),
            parents: [(Pid(0), None), (Pid(1), None), (Pid(2), Some(Pid(0)))].into(),
            next_pid: 3,
            registered: BTreeSet::new(),
            jobs: Vec::new(),
            acting: BTreeMap::new(),
            told_to_end: BTreeSet::new(),
            unanswered: BTreeSet::new(),
            last_request: 0,
        };
        steps.into_iter().for_each(|step| world.take(step));
        if ends_by_stop {
            world.tell(Event::Stop);
        } else {
            world.finish_all_jobs();
            prop_assert!(world.unanswered.is_empty());
            (0..world.next_pid).for_each(|pid| world.take(Step::Exit(Pid(pid))));
            prop_assert_eq!(world.family.pids().count(), 0);
        }
        world.finish_all_jobs();
        prop_assert!(world.unanswered.is_empty() && world.acting.is_empty());
        prop_assert_eq!(world.family.next_alarm(world.now), None);
    }
}
