//! A process is followed through fork, exec and the exit of its threads.

use std::collections::BTreeSet;

use memtrace_tests::{
    Daemon, Recording, Running, Scratch, Source, Truth, binary, command, program, stdout_of, text,
    wait_until,
};
use nix::sys::signal::Signal;

#[test]
fn record_misses_nothing_in_any_descendant() {
    for options in ["--no-gate", "--sample=auto"] {
        let recording =
            Recording::with(&[options], &[&program("life-glibc"), "descendants"], |_| {});
        let report = recording.report(&[]);
        report.assert_exact(&recording.truth);
        assert!(
            report
                .traces
                .iter()
                .all(|trace| (trace["probes"] == "the gate") == (options != "--no-gate"))
        );
    }
}

#[test]
fn children_can_be_left_alone() {
    let options = ["--sample", "exact", "--no-children"];
    let report =
        Recording::with(&options, &[&program("life-glibc"), "descendants"], |_| {}).report(&[]);
    assert_eq!(
        (report.traces.len(), report.under("in_parent"), report.under("in_child")),
        (1, 100, 0)
    );
}

#[test]
fn a_reused_pid_gets_a_trace_of_its_own_inside_a_pid_namespace() {
    let scratch = Scratch::default();
    let file = scratch.path("test.memtrace");
    let record = [&binary("memtrace"), "record", "-o", &file, &program("life-glibc"), "reuse-pid"];
    stdout_of(command(&["unshare", "--pid", "--fork", "--mount-proc"]).args(record));
    let report = file.report(&["--pid", "1000"]);
    assert_eq!(
        (report.traces.len(), report.under("in_child"), report.under("in_worker")),
        (2, 50, 51)
    );
}

#[test]
fn a_preforking_server_shows_all_its_workers() {
    let mut target = Running::target(&[&program("life-glibc"), "prefork"]);
    let mut daemon = Daemon::exact(&target.pid());
    (0..2).for_each(|_| _ = daemon.process.read_until("tracing pid"));
    assert_eq!(daemon.report(&[]).traces.len(), 3);
    target.step();
    (0..2).for_each(|_| _ = daemon.process.read_until("tracing pid"));
    let truth = target.step();
    let report = daemon.report(&[]);
    report.assert_exact(&truth);
    assert_eq!(report.samples.iter().map(|sample| sample.pid).collect::<BTreeSet<_>>().len(), 4);
    assert!(report.notices.iter().any(|notice| notice.contains("were not traced")));
}

#[test]
fn a_double_fork_is_followed_though_the_tracer_hears_of_it_late() {
    let mut target = Running::target(&[&program("life-glibc"), "daemonize"]);
    let mut daemon = Daemon::exact(&target.pid());
    daemon.process.stopped_during(|| target.step());
    daemon.process.read_until("tracing pid");
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
}

#[test]
fn exec_ends_one_trace_and_begins_another() {
    let mut target = Running::target(&[&program("life-glibc"), "exec", &program("heap-glibc")]);
    let daemon = Daemon::exact(&target.pid());
    target.resume();
    target.read_until("ready");
    wait_until("the new image is probed", || {
        daemon.status().matches("glibc, through").count() == 2
    });
    let mut truth = target.step();
    let before = Truth(truth.0.remove_entry("in_parent").into_iter().collect());
    daemon.report(&[]).assert_exact(&truth);
    let previous = daemon.report(&["--previous"]);
    previous.assert_exact(&before);
    assert_eq!(previous.traces[0]["end"]["reason"], "exec");
}

#[test]
fn the_main_thread_may_leave_first() {
    let recording = Recording::of(&[&program("life-glibc"), "main-thread-leaves"]);
    recording.report(&[]).assert_exact(&recording.truth);

    let mut target = Running::target(&[&program("life-glibc"), "main-thread-leaves"]);
    let early = Daemon::exact(&target.pid());
    target.step();
    assert!(early.status().contains(", live"));
    let late = Daemon::exact(&target.pid());
    let truth = target.step();
    // The probes may be silent until they have been moved, and the report must admit that.
    let mut report = early.report(&[]);
    report.excuse("process_events", 1);
    report.assert_exact(&truth);
    assert_eq!(late.report(&[]).under("in_survivor"), truth.0["in_survivor"]);
}

/// Once the main thread has gone, the kernel takes the breakpoints out of its process as soon as anyone
/// else's probes come off the same file.
#[test]
fn calls_that_are_missed_because_another_tracer_left_are_a_loss() {
    let mut target = Running::target(&[&program("life-glibc"), "main-thread-leaves"]);
    let other = Running::target(&[&program("life-glibc"), "main-thread-leaves"]);
    let daemon = Daemon::exact(&target.pid());
    daemon.process.stopped_during(|| {
        target.step();
        let mut leaving = Daemon::exact(&other.pid());
        leaving.process.signal(Signal::SIGTERM);
        leaving.process.finish();
        target.step();
    });
    let report = daemon.report(&[]);
    assert_eq!(report.under("in_survivor"), 0);
    assert_eq!(report.losses.get("process_events"), Some(&1));
}

/// The values of `MEMTRACE_DEBUG` for the kernel's best kind of link, and for the oldest.
const LINK_KINDS: [&str; 2] = ["", "classic-links"];

#[test]
fn a_call_that_outlasts_the_main_thread_is_recorded() {
    for links in LINK_KINDS {
        let words = [&program("life-glibc"), "leaves-during-call"];
        let recording = Recording::with(&["--sample", "exact"], &words, |record| {
            record.env("MEMTRACE_DEBUG", links);
        });
        recording.report(&[]).assert_exact(&recording.truth);
    }
}

/// Asserts that every allocation of `life threads-leave` was seen, and every free.
fn assert_no_call_was_missed(source: &impl Source, mut truth: Truth) {
    let swaps = truth.take("swaps");
    let report = source.report(&[]);
    report.assert_exact(&truth);
    assert_eq!(source.report(&["--metric", "alloc_objects"]).under("swap_block"), swaps);
    assert!(!report.notices.iter().any(|notice| notice.contains("missed")), "{:?}", report.notices);
}

#[test]
fn record_misses_no_call_while_busy_threads_leave_one_by_one() {
    for links in LINK_KINDS {
        let words = [&program("life-glibc"), "threads-leave"];
        let recording = Recording::with(&["--sample", "exact"], &words, |record| {
            record.env("MEMTRACE_DEBUG", links);
        });
        assert_no_call_was_missed(&recording, recording.truth.clone());
    }
}

/// The daemon cannot hold a thread back as it exits, so here some calls may go unseen.
#[test]
fn the_daemon_is_exact_or_reports_a_loss_while_busy_threads_leave_one_by_one() {
    for links in LINK_KINDS {
        let mut target = Running::target(&[&program("life-glibc"), "threads-leave"]);
        let daemon = Daemon::with(&target.pid(), |daemon| {
            daemon.args(["--sample=exact", "--max-overhead=none"]).env("MEMTRACE_DEBUG", links);
        });
        let truth = target.step();
        if daemon.report(&[]).losses.is_empty() {
            assert_no_call_was_missed(&daemon, truth);
        } else {
            let caption = text(&daemon.ask(&["top"]).output().unwrap().stderr);
            let says_exact = caption.lines().any(|line| line.ends_with(", exact"));
            assert!(caption.contains("lost: ") && !says_exact, "{caption}");
        }
    }
}
