//! What a user gets who names a busy process, and gives no option.

use std::fs;

use memtrace_tests::{
    Cgroup, Daemon, Running, Scratch, Source, assert_fails, command, memtrace, program, stdout_of,
    wait_until, with_stolen_time,
};

use crate::daemon::leaking;

const ALLOCATED: [&str; 2] = ["--metric", "alloc_space"];

fn busy() -> Running {
    let mut target = Running::target(&[&program("volume-glibc"), "busy", "1"]);
    target.resume();
    target
}

fn moved(target: &Running) -> Daemon {
    let mut daemon = Daemon::start(&target.pid(), &[]);
    daemon.process.read_until("too busy for direct probes");
    daemon
}

fn has_gate_mapped(target: &Running) -> bool {
    fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap().contains("memtrace-gate")
}

fn doctor(pid: &str) -> String {
    stdout_of(&mut memtrace(&["doctor", "--pid", pid]))
}

#[test]
fn only_a_process_named_with_pid_is_patched_unasked() {
    let quiet = leaking();
    let mut daemon = Daemon::start(&quiet.pid(), &[]);
    let (started, forbidden) = (busy(), busy());
    stdout_of(&mut daemon.ask(&["start", "--pid", &started.pid()]));
    daemon.process.read_until("watched in bursts");
    Daemon::start(&forbidden.pid(), &["--no-gate"]).process.read_until("watched in bursts");
    assert!(![quiet, started, forbidden].iter().any(has_gate_mapped));
}

#[test]
fn a_second_memtrace_shares_the_gate_and_the_last_one_takes_it_out() {
    let (target, scratch) = (busy(), Scratch::default());
    let (before, mut first) = (target.code(), moved(&target));
    let file = scratch.path("second");
    stdout_of(&mut memtrace(&["record", "--pid", &target.pid(), "--duration", "3s", "-o", &file]));
    let report = file.report(&ALLOCATED);
    assert!(
        report.under("short_lived") > 0
            && report.notices.iter().any(|it| it.contains("another memtrace"))
    );

    let mut last = Daemon::start(&target.pid(), &["--no-gate"]);
    assert!(!first.stop().contains("keeps its gate") && before.has_new_jump(&target.code()));
    let so_far = last.report(&ALLOCATED).total;
    wait_until("the last one sees more", || last.report(&ALLOCATED).total > so_far);
    last.stop();
    assert!(before.live_changes(&target.code()).is_empty());
}

#[test]
fn a_gate_that_was_left_behind_is_reported_and_taken_over() {
    let target = busy();
    let before = target.code();
    drop(moved(&target));
    let mut second = Daemon::start(&target.pid(), &[]);
    assert!(second.status().contains("through the gate"));
    wait_until("allocations are seen", || second.report(&ALLOCATED).under("short_lived") > 0);
    assert!(!doctor(&target.pid()).contains("left behind"));
    second.stop();
    assert!(before.live_changes(&target.code()).is_empty());

    drop(moved(&target));
    assert!(doctor(&target.pid()).contains("left behind") && before.has_new_jump(&target.code()));
    assert_fails(&mut memtrace(&["detach", "--pid", &target.pid()]), 0, &["its code is restored"]);
}

#[test]
fn doctor_looks_at_the_workers_and_foresees_a_refusal() {
    let script = r#""$0" busy 1 </dev/null & "$1" address-limit; kill $!"#;
    let mut server = Running::start(command(&[
        "sh",
        "-c",
        script,
        &program("volume-glibc"),
        &program("fragile-glibc"),
    ]));
    server.read_until("ready");
    server.read_until("ready");
    let report = doctor(&server.pid());
    server.finish();
    let has =
        |phrases: &[&str]| report.lines().any(|line| phrases.iter().all(|it| line.contains(it)));
    assert!(has(&["allocations", "volume-glibc", "a second untraced"]), "{report}");
    assert!(has(&["overhead", "volume-glibc", "moves it to the gate"]), "{report}");
    assert!(has(&["gate", "would go into volume-glibc"]), "{report}");
    assert!(has(&["gate", "fragile-glibc", "RLIMIT_AS"]), "{report}");
}

/// No process can lose a quarter of a whole core out of a twentieth of one.
#[test]
fn the_budget_is_a_share_of_the_quota_of_a_cgroup_above() {
    let parent = Cgroup::with_quota("quota", 0.05);
    let (own, target) = (parent.child(), busy());
    own.add(&target.pid());
    assert!(moved(&target).status().contains("through the gate"));
}

#[test]
fn cpu_samples_that_cost_too_much_get_fewer_and_still_add_up() {
    // If other tests preempted it all the time, its timers would cost so much that sampling would pause.
    let mut target = Running::target(&["nice", "-n", "-20", &program("spin-glibc"), "2"]);
    let options = ["--gate", "--cpu-hz", "10000", "--max-overhead", "1"];
    let mut daemon = Daemon::start(&target.pid(), &options);
    let (truth, stolen) = with_stolen_time(&target.pid(), || target.step());
    daemon.process.read_until("fewer CPU samples");
    daemon.report(&["--metric", "cpu"]).assert_near_or_above(&truth, 0.2, stolen);
}

#[test]
fn time_in_the_gate_goes_to_the_code_that_allocates() {
    let mut target = Running::target(&[&program("spin-glibc"), "2"]);
    let options = ["--gate", "--sample", "1MiB", "--cpu-hz", "2000", "--max-overhead", "none"];
    let daemon = Daemon::start(&target.pid(), &options);
    target.step();
    let report = daemon.report(&["--metric", "cpu", "--focus", "memtrace gate"]);
    assert!(report.under("on_new_thread") > report.total / 100 * 98, "{:#?}", report.samples);
}

#[test]
fn cpu_samples_stop_while_their_timers_cost_too_much_and_then_come_back() {
    let mut target = Running::target(&[&program("spin-glibc"), "restless", "1000"]);
    let mut daemon = Daemon::start(&target.pid(), &["--max-overhead", "5"]);
    daemon.process.read_until("Its CPU time is not sampled");
    target.resume();
    let cpu = || daemon.report(&["--metric", "cpu"]);
    wait_until("CPU time is sampled again", || cpu().under("on_old_thread") > 0);
}
