//! The gate goes in and comes out, and no call that a thread waits in returns for that.

use memtrace_tests::{Code, Daemon, Running, Source, assert_fails, memtrace, program, wait_until};

const GATE: [&str; 5] = ["--gate", "--sample", "1MiB", "--max-overhead", "none"];

/// Has a gate put into every process of `blocked`, and taken out. Returns how many processes took one.
fn gates_in_and_out(mode: &str) -> usize {
    let mut target = Running::target(&[&program("blocked-glibc"), mode]);
    let pids = format!("{} {}", target.pid(), target.child_pid());
    let pids: Vec<&str> = pids.split_whitespace().collect();
    let before: Vec<Code> = pids.iter().map(|pid| Code::of(pid)).collect();
    let mut daemon = Daemon::start(&target.pid(), &GATE);
    wait_until("all are traced", || daemon.traces().len() == pids.len());
    let processes = || pids.iter().zip(&before);
    let gated = processes().filter(|(pid, code)| code.has_new_jump(&Code::of(pid))).count();
    let log = daemon.stop();
    assert_eq!(
        log.matches("none of its threads can be borrowed").count(),
        pids.len() - gated,
        "{log}"
    );
    assert!(processes().all(|(pid, code)| code.live_changes(&Code::of(pid)).is_empty()), "{log}");
    assert_eq!(target.step().0["returns"], 0, "{:?}", target.lines);
    gated
}

#[test]
fn no_call_returns_in_an_idle_process() {
    assert_eq!(gates_in_and_out("idle"), 1);
}

#[test]
fn no_call_returns_while_another_thread_allocates() {
    assert_eq!(gates_in_and_out("allocating"), 1);
}

#[test]
fn a_thread_is_borrowed_from_each_call_that_the_kernel_resumes() {
    assert_eq!(gates_in_and_out("resumable"), 1 + 15);
}

#[test]
fn no_thread_is_borrowed_from_any_other_call() {
    assert_eq!(gates_in_and_out("all"), 1 + 15);
}

#[test]
fn with_no_thread_to_borrow_the_gate_waits_and_at_the_end_is_left_turned_off() {
    let mut target = Running::target(&[&program("fragile-glibc"), "timed-wait"]);
    let before = target.code();
    let mut daemon = Daemon::start(&target.pid(), &["--gate"]);
    assert!(daemon.status().contains("none of its threads can be borrowed"));
    let truth = target.step();
    wait_until("the gate has gone in", || daemon.status().contains("through the gate"));
    daemon.report(&[]).assert_exact(&truth);

    target.step();
    let log = daemon.stop();
    assert!(log.contains("keeps its gate") && log.contains("sampling turned off"), "{log}");
    assert!(before.has_new_jump(&target.code()));
    target.step();
    assert_fails(&mut memtrace(&["detach", "--pid", &target.pid()]), 0, &["its code is restored"]);
    assert!(before.live_changes(&target.code()).is_empty() && target.finish().success());
}
