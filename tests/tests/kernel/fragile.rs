//! Programs that tracing could kill, or that leave a gate little room.

use std::fs;

use memtrace_tests::{Cgroup, Daemon, Recording, Running, Source, program, status_bytes};

fn fragile(mode: &str) -> Running {
    Running::target(&[&program("fragile-glibc"), mode])
}

#[test]
fn a_gate_fits_beside_64_gib_on_a_full_stack_and_in_locked_memory() {
    for mode in ["crowded", "full-stack", "locked"] {
        let mut target = fragile(mode);
        let (before, locked) = (target.code(), status_bytes(&target.pid(), "VmLck"));
        let mut daemon = Daemon::start(&target.pid(), &["--gate"]);
        assert!(before.has_new_jump(&target.code()), "{mode}: {}", daemon.status());
        let truth = target.step();
        daemon.report(&[]).assert_exact(&truth);
        daemon.stop();
        assert!(before.live_changes(&target.code()).is_empty(), "{mode}");
        assert_eq!(status_bytes(&target.pid(), "VmLck"), locked, "{mode}");
        assert!(target.finish().success(), "{mode}");
    }
}

#[test]
fn a_process_that_has_no_room_for_a_gate_or_forbids_its_calls_gets_none() {
    let cgroup = Cgroup::with_limit("nearly-full", 3 << 20);
    for (mode, reason) in [
        ("plain", "cgroup's memory limit"),
        ("address-limit", "RLIMIT_AS"),
        ("mapping-limit", "vm.max_map_count"),
        ("seccomp", "forbids mremap"),
    ] {
        let mut target = fragile(mode);
        if mode == "plain" {
            cgroup.add(&target.pid());
        }
        let daemon = Daemon::start(&target.pid(), &["--gate"]);
        let status = daemon.status();
        assert!(status.contains("no gate for") && status.contains(reason), "{status}");
        let maps = fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap();
        assert!(!maps.contains("memtrace-gate"), "{mode}");
        let truth = target.step();
        daemon.report(&[]).assert_exact(&truth);
        assert!(target.finish().success(), "{mode}");
    }
}

#[test]
fn a_program_that_moves_its_code_lives_and_its_trace_says_what_is_missed() {
    let words = |mode| [program("fragile-jemalloc-static"), String::from(mode)];
    for [path, mode] in ["moved-text", "refilled-text"].map(words) {
        let mut target = Running::target(&[&path, &mode]);
        let daemon = Daemon::exact(&target.pid());
        target.step();
        let attached = daemon.report(&[]);
        assert!(target.finish().success(), "{mode}");
        for report in [attached, Recording::of(&[&path, &mode]).report(&[])] {
            let says_so = report.notices.iter().any(|notice| notice.contains("has moved the code"));
            assert!(says_so && report.lost("process_events") > 0, "{mode}: {:?}", report.notices);
        }
    }
}

#[test]
fn a_program_that_moves_its_code_keeps_its_names() {
    let mut target = fragile("moved-early");
    let daemon = Daemon::exact(&target.pid());
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
    for mode in ["moved-text", "refilled-text"] {
        let launched = Recording::of(&[&program("fragile-glibc"), mode]);
        launched.report(&["--focus", "keep_blocks"]).assert_exact(&launched.truth);
    }
}

#[test]
fn a_program_that_moves_its_code_gets_the_gate_for_its_allocator_unless_that_is_forbidden() {
    let start = |mode| Running::target(&[&program("fragile-jemalloc-static"), mode]);
    let mut target = start("moved-early");
    let mut daemon = Daemon::start(&target.pid(), &[]);
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
    assert!(daemon.stop().contains("The trace uses the gate"));

    let daemon = Daemon::start(&target.pid(), &["--no-gate"]);
    assert!(!daemon.report(&[]).complete && daemon.status().contains("that heap is not seen"));
    assert!(target.finish().success());

    let mut target = start("moved-late");
    let mut daemon = Daemon::start(&target.pid(), &[]);
    target.step();
    daemon.process.read_until("The trace uses the gate");
    let (truth, report) = (target.step(), daemon.report(&[]));
    assert_eq!(report.figures(&truth), truth.0, "{:?}", report.notices);
    // The main function's frame is too large for a snapshot, so only the kernel can walk past it.
    assert!(report.samples.iter().all(|it| it.truncated.is_none()), "{:?}", report.notices);
    assert_eq!(report.traces[0]["blind"], false, "{:?}", report.notices);
    assert!(target.finish().success());
}

#[test]
fn a_handler_on_a_signal_stack_may_allocate() {
    let mut target = fragile("signal-stack");
    let daemon = Daemon::exact(&target.pid());
    let truth = target.step();
    assert_eq!(daemon.report(&[]).figures(&truth), truth.0);
    assert!(target.finish().success());

    let launched = Recording::of(&[&program("fragile-glibc"), "signal-stack"]);
    assert_eq!(launched.report(&[]).figures(&launched.truth), launched.truth.0);
}

#[test]
fn calls_that_are_under_way_when_return_probes_come_off_are_seen() {
    let mut target = fragile("late-signal-stacks");
    let daemon = Daemon::exact(&target.pid());
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);

    let launched = Recording::of(&[&program("fragile-glibc"), "late-signal-stacks"]);
    launched.report(&["--focus", "keep_"]).assert_exact(&launched.truth);
}
