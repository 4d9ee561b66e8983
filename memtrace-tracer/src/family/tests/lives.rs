//! Each test tells a process's life as events, and gives the actions that each must bring.

use std::time::{Duration, Instant};

use memtrace_profile::trace::{EndReason, TraceId};

use crate::family::machine::{MAX_ATTACHING, SETTLE, STRAY};
use crate::family::{Action, Answer, Event, Family, RequestId, Rules};
use crate::model::{
    AttachError, AttachFailure, Budget, GateUse, KernelMember, Pid, Policy, ReleaseScope, Start,
};

const ROOT: Pid = Pid(10);
const CHILD: Pid = Pid(11);
const GRANDCHILD: Pid = Pid(12);
const FIRST: TraceId = TraceId(1);
const SECOND: TraceId = TraceId(2);
const REQUEST: RequestId = RequestId(7);
const EXITED: EndReason = EndReason::Exited { status: 0 };
const TRACED: Action = Action::Answer(REQUEST, Answer::Traced(Ok(())));
const LIST: Action = Action::ListDescendants { request: REQUEST, root: ROOT };

fn named() -> Policy {
    Policy { budget: Budget::FOR_PID, gate: GateUse::Never, is_selected: false, pod: None }
}

fn selected() -> Policy {
    Policy { budget: Budget::FOR_SELECTORS, gate: GateUse::WhenBusy, is_selected: true, pod: None }
}

fn ask(pid: Pid, policy: Policy) -> Event {
    Event::Asked { request: REQUEST, pid, policy }
}

fn fork(parent: Pid, pid: Pid) -> Event {
    Event::Forked { pid, parent, shares_memory: false }
}

fn exec(pid: Pid) -> Event {
    Event::Ended { pid, reason: EndReason::Exec }
}

fn exit(pid: Pid) -> Event {
    Event::Ended { pid, reason: EXITED }
}

fn listed(descendants: &[(Pid, Pid)]) -> Event {
    Event::Listed { request: REQUEST, descendants: descendants.into() }
}

fn attach(trace: TraceId, pid: Pid, policy: Policy, start: Start) -> Action {
    Action::Attach { trace, pid, policy, start }
}

struct Life {
    family: Family,
    now: Instant,
}

impl Life {
    fn new(follows_children: bool) -> Self {
        Self {
            family: Family::new(Rules { follows_children, allows_gate: true }),
            now: Instant::now(),
        }
    }

    /// Begins with `ROOT` traced as `FIRST`, and its request answered.
    fn traced(policy: Policy, follows_children: bool) -> Self {
        let mut life = Self::new(follows_children);
        let events = [ask(ROOT, policy), Event::Attached(FIRST), listed(&[]), listed(&[])];
        assert!(
            events.into_iter().flat_map(|event| life.tell(event)).any(|action| action == TRACED)
        );
        life
    }

    /// Passes on an event, and then any alarm that is due, as the engine does.
    fn tell(&mut self, event: Event) -> Vec<Action> {
        let mut actions = self.family.on(event, self.now);
        if self.family.next_alarm(self.now).is_some_and(|alarm| alarm <= self.now) {
            actions.extend(self.family.on(Event::Alarm, self.now));
        }
        actions
    }

    #[track_caller]
    fn on<const N: usize>(&mut self, event: Event, expected: [Action; N]) {
        assert_eq!(self.tell(event), expected);
    }

    #[track_caller]
    fn after<const N: usize>(&mut self, wait: Duration, expected: [Action; N]) {
        self.now += wait;
        self.on(Event::Alarm, expected);
    }

    fn late(&self) -> Start {
        Start::Late { born: self.now }
    }
}

#[test]
fn a_request_is_answered_once_the_process_and_its_descendants_are_traced() {
    let mut life = Life::new(true);
    life.on(
        ask(ROOT, named()),
        [Action::Register(ROOT), attach(FIRST, ROOT, named(), Start::Running)],
    );
    life.on(Event::Attached(FIRST), [LIST]);
    let found = [(CHILD, ROOT)];
    life.on(
        listed(&found),
        [Action::Register(CHILD), attach(SECOND, CHILD, named(), Start::Running)],
    );
    life.on(Event::Attached(SECOND), [LIST]);
    life.on(listed(&found), [Action::SetPolicy(SECOND, named()), TRACED]);
}

#[test]
fn a_failure_goes_to_the_request_and_the_process_is_cleaned_and_forgotten() {
    let mut life = Life::new(true);
    life.tell(ask(ROOT, named()));
    let refusal = Answer::Traced(Err(AttachError::new(ROOT, AttachFailure::ForeignProgram)));
    life.on(
        Event::AttachFailed(FIRST, AttachFailure::ForeignProgram),
        [Action::Answer(REQUEST, refusal), Action::Clean { pid: ROOT, inherited: None }],
    );
    life.on(Event::Cleaned { pid: ROOT, is_clean: true }, [Action::Unregister(ROOT)]);
}

#[test]
fn a_child_that_cannot_be_traced_is_warned_of_and_tried_again_after_its_exec() {
    let mut life = Life::traced(named(), true);
    life.tell(fork(ROOT, CHILD));
    life.after(SETTLE, [attach(SECOND, CHILD, named(), life.late())]);
    let warning = Action::Warn(AttachError::new(CHILD, AttachFailure::ForeignProgram));
    life.on(Event::AttachFailed(SECOND, AttachFailure::ForeignProgram), [warning]);
    life.on(exec(CHILD), []);
    life.after(SETTLE, [attach(TraceId(3), CHILD, named(), life.late())]);
    life.on(Event::AttachFailed(TraceId(3), AttachFailure::Gone), []);
}

#[test]
fn after_an_exec_the_next_trace_waits_until_the_last_has_let_go() {
    let mut life = Life::traced(named(), true);
    let start = life.late();
    life.on(exec(ROOT), [Action::End(FIRST, EndReason::Exec)]);
    life.after(SETTLE, []);
    life.on(Event::LetGo(FIRST), [attach(SECOND, ROOT, named(), start)]);
}

#[test]
fn a_selected_process_is_left_to_its_rule_after_an_exec_and_so_are_its_children() {
    let mut life = Life::traced(selected(), true);
    life.on(fork(ROOT, CHILD), []);
    life.after(STRAY, [Action::Clean { pid: CHILD, inherited: Some(FIRST) }]);
    life.on(exec(ROOT), [Action::End(FIRST, EndReason::Exec)]);
    life.on(Event::LetGo(FIRST), [Action::Unregister(ROOT)]);
}

#[test]
fn a_selected_process_that_calls_exec_during_its_attach_is_cleaned() {
    let mut life = Life::new(true);
    life.tell(ask(ROOT, selected()));
    life.on(exec(ROOT), [Action::End(FIRST, EndReason::Exec)]);
    life.on(Event::Attached(FIRST), [TRACED]);
    life.on(Event::LetGo(FIRST), [Action::Clean { pid: ROOT, inherited: None }]);
}

#[test]
fn a_stray_born_during_its_parents_attach_is_cleaned_after_that() {
    let mut life = Life::new(false);
    life.tell(ask(ROOT, named()));
    life.on(fork(ROOT, CHILD), []);
    life.on(Event::Attached(FIRST), [TRACED, Action::Clean { pid: CHILD, inherited: Some(FIRST) }]);
}

#[test]
fn a_double_fork_is_followed_and_released_though_its_middle_is_gone() {
    let mut life = Life::traced(named(), true);
    [fork(ROOT, CHILD), fork(CHILD, GRANDCHILD), exit(CHILD)]
        .into_iter()
        .for_each(|event| life.on(event, []));
    life.after(SETTLE, [attach(SECOND, GRANDCHILD, named(), life.late())]);
    let release = |scope| Event::Released { request: REQUEST, pid: ROOT, scope };
    let answer = |was_traced| Action::Answer(REQUEST, Answer::Released { was_traced });
    life.on(release(ReleaseScope::OnlySelected), [answer(false)]);
    life.on(
        release(ReleaseScope::Any),
        [SECOND, FIRST].map(|trace| Action::End(trace, EndReason::Detached)),
    );
    life.on(Event::LetGo(FIRST), [Action::Clean { pid: ROOT, inherited: None }]);
    life.on(Event::Cleaned { pid: ROOT, is_clean: true }, [Action::Unregister(ROOT)]);
    life.on(exit(GRANDCHILD), [answer(true)]);
}

#[test]
fn a_child_that_is_not_to_be_traced_is_cleaned_until_that_succeeds() {
    let mut life = Life::traced(named(), false);
    let clean = Action::Clean { pid: CHILD, inherited: Some(FIRST) };
    life.on(fork(ROOT, CHILD), [clean.clone()]);
    life.on(Event::Cleaned { pid: CHILD, is_clean: false }, []);
    life.after(Duration::from_secs(30), [clean]);
    life.on(Event::Cleaned { pid: CHILD, is_clean: true }, [Action::Unregister(CHILD)]);
}

#[test]
fn a_gate_that_is_asked_for_later_waits_until_the_old_breakpoints_are_out() {
    let mut life = Life::traced(selected(), true);
    let gated = Policy { gate: GateUse::Always, ..selected() };
    assert!(life.tell(ask(ROOT, gated.clone())).contains(&Action::End(FIRST, EndReason::Detached)));
    life.on(Event::LetGo(FIRST), []);
    life.on(Event::Unlinked(FIRST), [attach(SECOND, ROOT, gated, Start::Running)]);
}

#[test]
fn asking_again_changes_the_probes_only_as_the_asker_may() {
    use GateUse::{Always, Never, WhenBusy};
    // Each row has the old policy, the new one, and the gate that holds after. `true` is a rule's.
    for (old, new, gate) in [
        ((Never, false), (Always, false), Always),
        ((Always, false), (Never, false), Always),
        ((Always, false), (Never, true), Always),
        ((Always, true), (Never, true), Never),
        ((Always, true), (WhenBusy, true), Always),
        ((Never, true), (WhenBusy, true), WhenBusy),
    ] {
        let policy = |(gate, is_selected)| Policy { gate, is_selected, ..named() };
        let actions = Life::traced(policy(old), false).tell(ask(ROOT, policy(new)));
        assert_eq!(actions[0], Action::SetPolicy(FIRST, policy((gate, old.1 && new.1))));
        let restarts = actions.contains(&Action::End(FIRST, EndReason::Detached));
        assert_eq!(restarts, (gate == Always) != (old.0 == Always), "{old:?} then {new:?}");
    }
}

#[test]
fn a_launched_process_is_attached_to_only_while_it_is_held() {
    let (mut life, held) = (Life::new(true), |pid, start| Event::Held { pid, start });
    life.family.expect_launch(named());
    let at_exec = |trace, pid| attach(trace, pid, named(), Start::HeldAtExec);
    life.on(held(ROOT, Start::HeldAtExec), [Action::Register(ROOT), at_exec(FIRST, ROOT)]);
    life.on(Event::Forked { pid: CHILD, parent: ROOT, shares_memory: true }, []);
    life.on(held(CHILD, Start::HeldAtFork), []);
    assert!(!life.family.needs_hold(CHILD));
    assert!(!life.family.expects_hold(CHILD, Start::HeldAtExec));
    life.on(exec(CHILD), []);
    assert!(life.family.expects_hold(CHILD, Start::HeldAtExec));
    life.after(STRAY, []);
    life.on(held(CHILD, Start::HeldAtExec), [at_exec(SECOND, CHILD)]);
    life.on(exec(ROOT), [Action::End(FIRST, EndReason::Exec)]);
    life.on(held(ROOT, Start::HeldAtExec), []);
    assert!(life.family.needs_hold(ROOT));
    life.on(Event::Attached(FIRST), []);
    life.on(Event::LetGo(FIRST), [at_exec(TraceId(3), ROOT)]);
}

#[test]
fn lost_forks_and_execs_are_made_up_for_by_a_recount() {
    let mut life = Life::traced(named(), true);
    life.on(Event::Forked { pid: CHILD, parent: ROOT, shares_memory: true }, []);
    let followed = [ROOT, CHILD, GRANDCHILD].map(|pid| KernelMember {
        pid,
        ancestor: ROOT,
        shares_memory: false,
    });
    life.on(Event::Recounted(followed.into()), []);
    // The engine finds the root's own exec in its trace's slot.
    life.on(exec(ROOT), [Action::End(FIRST, EndReason::Exec)]);
    life.on(Event::LetGo(FIRST), []);
    let traces = [(2, ROOT), (3, CHILD), (4, GRANDCHILD)];
    life.after(SETTLE, traces.map(|(id, pid)| attach(TraceId(id), pid, named(), life.late())));
}

#[test]
fn a_process_whose_exit_was_never_reported_is_lost() {
    let mut life = Life::traced(named(), true);
    life.on(Event::Vanished(ROOT), [Action::Unregister(ROOT), Action::End(FIRST, EndReason::Lost)]);
    assert!(!life.family.contains(ROOT));
}

#[test]
fn a_process_that_will_not_stop_holds_up_no_other() {
    let mut life = Life::new(false);
    life.tell(Event::Asked { request: RequestId(1), pid: ROOT, policy: named() });
    life.on(
        ask(CHILD, named()),
        [Action::Register(CHILD), attach(SECOND, CHILD, named(), Start::Running)],
    );
    life.on(Event::Attached(SECOND), [TRACED]);
    life.on(exit(CHILD), [Action::End(SECOND, EXITED)]);
}

#[test]
fn in_a_storm_of_forks_only_a_few_attaches_are_under_way_and_the_oldest_child_is_next() {
    let mut life = Life::traced(named(), true);
    for pid in (100..200).rev() {
        life.now += Duration::from_micros(1);
        life.tell(fork(ROOT, Pid(pid)));
    }
    life.now += SETTLE;
    assert_eq!(life.tell(Event::Alarm).len(), MAX_ATTACHING);
    assert_eq!(life.family.next_alarm(life.now), None);
    let next = Pid(199 - MAX_ATTACHING as u32);
    assert!(
        matches!(life.tell(Event::Attached(SECOND))[..], [Action::Attach { pid, .. }] if pid == next)
    );
}

#[test]
fn a_stop_ends_every_trace_and_still_notes_the_children_that_need_cleaning() {
    let mut life = Life::traced(named(), true);
    life.on(Event::Stop, [Action::End(FIRST, EndReason::Detached)]);
    life.on(fork(ROOT, CHILD), []);
    life.after(STRAY, []);
    assert_eq!(Vec::from_iter(life.family.pids()), [ROOT, CHILD]);
}
