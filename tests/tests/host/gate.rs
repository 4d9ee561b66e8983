//! The gate's estimates, what it refuses, and what it leaves.

use std::fs;

use memtrace_tests::{
    Daemon, Recording, Running, Scratch, Source, assert_fails, memtrace, program, stdout_of,
    wait_until,
};
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::daemon::leaking;

fn gated(pid: &str) -> Daemon {
    let daemon = Daemon::start(pid, &["--gate", "--max-overhead", "none"]);
    assert!(daemon.status().contains("through the gate"), "{}", daemon.status());
    daemon
}

/// With about 6,000 samples for the smallest size, 7% is more than five standard deviations.
#[test]
fn over_many_seeds_estimates_are_unbiased_and_the_stated_error_holds() {
    const SEEDS: u64 = 200;
    let words = [&program("volume-glibc"), "seeds", "2097152", &SEEDS.to_string()];
    let recording = Recording::with(&["--sample", "64KiB", "--cpu-hz", "0"], &words, |_| {});
    let all = recording.report(&[]);
    all.assert_near(&recording.truth, 0.07);
    let each: u64 = recording.truth.0.values().sum::<u64>() / SEEDS;
    let reports = all.traces[1..]
        .iter()
        .map(|trace| recording.report(&["--trace", &trace["id"].to_string()]));
    let held =
        reports.filter(|report| report.total.abs_diff(each) <= report.margin.unwrap()).count();
    let ratios: Vec<_> = recording
        .truth
        .0
        .iter()
        .map(|(site, &bytes)| (site, all.under(site) as f64 / bytes as f64))
        .collect();
    eprintln!("the margin held {held} times in {SEEDS}; estimate over truth: {ratios:.3?}");
    assert!(held >= 176, "{held} of {SEEDS}");
}

#[test]
fn nested_calls_are_sampled_once_on_every_allocator() {
    for allocator in ["glibc-static", "musl", "jemalloc", "tcmalloc", "mimalloc"] {
        let words = [&program(&format!("volume-{allocator}")), "sizes", "20000000"];
        let recording = Recording::with(&["--sample", "8KiB"], &words, |_| {});
        recording.report(&[]).assert_near(&recording.truth, 0.12);
    }
}

#[test]
fn the_gates_own_memory_is_not_the_programs() {
    let recording = Recording::with(&[], &[&program("mappings-jemalloc")], |_| {});
    let report = recording.report(&["--metric", "mapped_space"]);
    report.assert_exact(&recording.truth);
}

#[test]
fn detaching_restores_every_byte_and_interrupts_no_system_call() {
    let mut target = Running::target(&[&program("storm-glibc")]);
    let before = target.code();
    let mut daemon = gated(&target.pid());
    assert!(target.code() != before);
    daemon.process.signal(Signal::SIGTERM);
    daemon.process.finish();
    assert!(target.code() == before);
    assert_eq!(target.step().0["interruptions"], 0);
}

#[test]
fn what_a_killed_daemon_left_is_taken_over_or_removed() {
    let mut target = leaking();
    let before = target.code();
    drop(gated(&target.pid()));
    let second = gated(&target.pid());
    let truth = target.step();
    second.report(&[]).assert_exact(&truth);
    assert_eq!(
        fs::read_to_string(format!("/proc/{}/maps", target.pid()))
            .unwrap()
            .matches("memtrace-gate")
            .count(),
        1
    );

    assert_fails(&mut memtrace(&["detach", "--pid", &target.pid()]), 1, &["another memtrace"]);
    let scratch = Scratch::default();
    assert_fails(
        &mut memtrace(&["record", "--pid", &target.pid(), "-o", &scratch.path("out")]),
        1,
        &["another memtrace"],
    );
    drop(second);
    assert!(target.code() != before);
    stdout_of(&mut memtrace(&["detach", "--pid", &target.pid()]));
    assert!(target.code() == before);
}

#[test]
fn forked_children_are_traced_through_their_parents_gate_and_cleaned() {
    let mut target = Running::target(&[&program("life-glibc"), "prefork"]);
    let mut daemon = gated(&target.pid());
    target.step();
    wait_until("all workers are traced", || {
        daemon.status().matches("through the gate").count() == 5
    });
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
    daemon.process.signal(Signal::SIGTERM);
    daemon.process.finish();
    assert_fails(&mut memtrace(&["detach", "--pid", &target.pid()]), 0, &["nothing to remove"]);
}

#[test]
fn a_grandchild_that_is_not_to_be_traced_is_cleaned_though_its_parent_is_gone() {
    let mut target = Running::target(&[&program("life-glibc"), "daemonize"]);
    let mut daemon = Daemon::start(&target.pid(), &["--gate", "--no-children"]);
    assert!(daemon.status().contains("through the gate"));
    daemon.process.stopped_during(|| target.step());
    assert!(daemon.process.finish().success());
    let orphan = target.lines.iter().find_map(|line| line.strip_prefix("orphan ")).unwrap();
    assert_fails(&mut memtrace(&["detach", "--pid", orphan]), 0, &["nothing to remove"]);
}

#[test]
fn a_launched_command_is_cleaned_and_let_go_when_tracing_ends() {
    let scratch = Scratch::default();
    let words = ["record", "-o", &scratch.path("out"), "--duration", "2s", &program("heap-glibc")];
    let mut record = Running::start(memtrace(&words));
    record.read_until("wrote");
    let pid = scratch.path("out").report(&["--metric", "cpu"]).traces[0]["pid"].to_string();
    assert_fails(&mut memtrace(&["detach", "--pid", &pid]), 0, &["nothing to remove"]);
    assert!(fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("TracerPid:\t0"));
    assert!(record.finish().success());
}

#[test]
fn a_process_that_is_debugged_or_probed_gets_no_gate() {
    let assert_refused = |target: &Running, reason: &str| {
        let status = Daemon::start(&target.pid(), &["--gate"]).status();
        assert!(status.contains(reason), "{status}");
        assert!(
            !fs::read_to_string(format!("/proc/{}/maps", target.pid()))
                .unwrap()
                .contains("memtrace-gate")
        );
    };
    let debugged = leaking();
    ptrace::seize(Pid::from_raw(debugged.pid().parse().unwrap()), ptrace::Options::empty())
        .unwrap();
    assert_refused(&debugged, "being debugged");
    let probed = leaking();
    let _first = Daemon::exact(&probed.pid());
    assert_refused(&probed, "another tool or another memtrace");
}
