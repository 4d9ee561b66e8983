//! Estimates are near the truth, and the quota and the budget hold.

use memtrace_tests::{Daemon, Running, Source, program};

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
fn over_budget_the_probes_come_off_and_the_program_runs_on() {
    let mut target = Running::target(&[&program("volume-glibc"), "pairs", "1000000000000"]);
    let mut daemon = Daemon::start(&target.pid(), &["--max-overhead", "5%"]);
    target.resume();
    let message = daemon.process.read_until("budget");
    assert!(
        message.contains("probe hits a second") && message.contains("--max-overhead"),
        "{message}"
    );
    assert!(daemon.status().contains("budget"));
}
