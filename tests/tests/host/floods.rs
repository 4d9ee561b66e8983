//! More than the maps and the ring can hold. Memory stays bounded, and a later leak is still found.

use memtrace_tests::{Daemon, Report, Running, Source, Truth, program, status_bytes};

/// Returns the report of the flood, and the program's own account of that.
fn flood(what: [&str; 2], options: &[&str], is_daemon_stopped: bool) -> (Report, Truth) {
    let mut target = Running::target(&[&program("flood-glibc"), what[0], what[1]]);
    let daemon = Daemon::start(&target.pid(), &[options, &["--max-overhead", "none"]].concat());
    let truth = if is_daemon_stopped {
        daemon.process.stopped_during(|| target.step())
    } else {
        target.step()
    };
    let own = ["--pid", &target.pid()];
    let report = daemon.report(&own);
    if report.exact && !truth.0.is_empty() && report.figures(&truth) != truth.0 {
        let is_admitted = report.notices.iter().any(|notice| notice.starts_with("lost: "));
        assert!(is_admitted, "{:?} is not {truth:?}", report.figures(&truth));
    }

    let leaked = target.step().0["late_leak"] as f64;
    let found = daemon.report(&[&own[..], &["--focus", "late_leak"]].concat()).total as f64;
    assert!((found / leaked - 1.0).abs() < 0.25, "{found} of {leaked}");
    assert!(status_bytes(&daemon.process.pid(), "VmRSS") < 600 << 20);
    (report, truth)
}

#[test]
fn ten_million_live_blocks() {
    let (report, truth) = flood(["blocks", "10000000"], &["--gate"], false);
    assert!(
        report.losses.is_empty()
            && report.under("flood").abs_diff(truth.0["flood"]) < 2 * report.margin.unwrap()
    );
}

#[test]
fn more_stacks_than_the_map_of_them_holds() {
    let (report, truth) = flood(["stacks", "140000"], &["--sample", "exact"], false);
    let (lost_blocks, lost_stacks) = (report.lost("allocations"), report.lost("stacks"));
    assert_eq!(report.total + 10 * lost_blocks, truth.0["flood"]);
    assert!(report.samples.len() as u64 + lost_stacks + lost_blocks >= 140_000);
}

#[test]
fn a_full_ring_buffer() {
    let (report, truth) = flood(["stacks", "60000"], &["--sample", "exact"], true);
    assert_eq!(report.total, truth.0["flood"]);
    // CPU samples and mappings lose their stacks too.
    assert!((1..=10 * report.losses["stacks"]).contains(&(report.total - report.under("flood"))));
}

#[test]
fn two_thousand_threads() {
    for options in [&["--sample", "exact"][..], &["--gate"]] {
        let (report, truth) = flood(["threads", "2000"], options, false);
        let (lost, held) = (report.lost("allocations"), truth.0["on_a_thread"]);
        assert!(lost < 100, "{:?}", report.notices);
        // The lost allocations may also be those of `pthread_create`.
        let found = report.under("on_a_thread");
        assert!((held - 100 * lost..=held).contains(&found), "{found}: {:?}", report.notices);
    }
}

#[test]
fn a_storm_of_forks() {
    for options in [&["--no-gate"], &["--gate"]] {
        assert!(flood(["forks", "3000"], options, false).0.losses.is_empty());
    }
}
