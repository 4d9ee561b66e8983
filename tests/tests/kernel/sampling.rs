//! Estimates are near the truth, and the quota and the budget hold.

use memtrace_tests::{Daemon, Report, Running, Source, program, wait_until};
use nix::sys::signal::Signal;

fn run(name: &str, work: [&str; 2], options: &[&str]) -> (memtrace_tests::Truth, Daemon, Running) {
    let mut target = Running::target(&[&program(name), work[0], work[1]]);
    let daemon = Daemon::start(&target.pid(), &[&["--max-overhead", "none"], options].concat());
    (target.step(), daemon, target)
}

/// Each site gives at least 1,200 samples, so 15% is more than five standard deviations.
#[test]
fn an_estimate_is_near_the_truth_for_every_size_and_for_nested_calls() {
    for name in ["volume-glibc", "volume-musl"] {
        let (truth, daemon, _target) = run(name, ["sizes", "5000000"], &["--sample", "4KiB"]);
        let report = daemon.report(&[]);
        report.assert_near(&truth, 0.15);
        assert_eq!(report.under("large_blocks"), truth.0["large_blocks"]);
        assert!(!report.exact && report.margin.is_some_and(|margin| margin < report.total / 20));
    }
}

#[test]
fn auto_is_exact_for_twenty_thousand_allocations() {
    let (truth, daemon, _target) = run("volume-glibc", ["blocks", "20000"], &[]);
    daemon.report(&[]).assert_exact(&truth);
}

#[test]
fn auto_stays_inside_a_small_quota_and_loses_nothing() {
    let (truth, daemon, _target) =
        run("volume-glibc", ["blocks", "30000"], &["--max-blocks", "20000"]);
    let report = daemon.report(&[]);
    report.assert_near(&truth, 0.15);
    assert!(!report.exact && report.losses.is_empty(), "{:?}", report.notices);
}

#[test]
fn exact_counts_what_passes_the_quota_as_lost() {
    let (_, daemon, _target) =
        run("volume-glibc", ["blocks", "1500"], &["--sample", "exact", "--max-blocks", "1000"]);
    let report = daemon.report(&[]);
    assert_eq!((report.total, report.losses["allocations"]), (100_000, 500));
    assert!(report.notices.iter().any(|notice| notice.contains("--max-blocks")));
}

#[test]
fn through_the_gate_auto_outgrows_the_set_and_loses_nothing() {
    let (truth, daemon, _target) = run("volume-glibc", ["blocks", "2000000"], &["--gate"]);
    let report = daemon.report(&[]);
    assert!(
        report.losses.is_empty()
            && report.total.abs_diff(truth.0["many_blocks"]) < 3 * report.margin.unwrap()
    );
}

/// The gate's set has room for 131,072 blocks, and so has the kernel's table until it is enlarged.
#[test]
fn the_gate_is_exact_when_asked_to_be_however_many_blocks_there_are() {
    let (truth, daemon, _target) =
        run("volume-glibc", ["sizes", "24000000"], &["--gate", "--sample", "exact"]);
    assert!(daemon.status().contains("through the gate"), "{}", daemon.status());
    daemon.report(&[]).assert_exact(&truth);
}

#[test]
fn a_busy_process_is_watched_in_bursts_that_keep_only_survivors() {
    let mut target = Running::target(&[&program("volume-glibc"), "busy", "1"]);
    let mut daemon = Daemon::start(&target.pid(), &["--sample", "exact"]);
    target.resume();
    let message = daemon.process.read_until("budget");
    assert!(
        ["probe hits a second", "bursts", "--gate"].iter().all(|phrase| message.contains(phrase)),
        "{message}"
    );
    let leaked =
        |report: &Report| if report.under("short_lived") == 0 { report.under("leaked") } else { 0 };
    let mut first = 0;
    wait_until("a burst is over", || {
        first = leaked(&daemon.report(&[]));
        first > 0
    });
    wait_until("another burst is over", || leaked(&daemon.report(&[])) > first);

    target.signal(Signal::SIGKILL);
    daemon.process.finish();
    let report = daemon.data_dir.report(&[]);
    assert!(
        report.in_bursts
            && !report.exact
            && report.notices.iter().any(|notice| notice.contains("survivors of bursts"))
    );
    assert!(report.traces.len() == 1 && report.traces[0]["end"]["reason"] == "killed");
}
