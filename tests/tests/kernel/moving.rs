//! With no option, a busy process moves to the gate by itself, and its history goes on.

use memtrace_tests::{Daemon, Running, Source, Truth, arch, page_bytes, program, wait_until};

/// Takes a process through a quiet start with this many blocks in each of two tables, and through a load.
fn surge(name: &str, blocks: u64) -> (Running, Daemon, Truth) {
    let mut target = Running::target(&[&program(name), "heap", &blocks.to_string()]);
    let (before, mut daemon) = (target.code(), Daemon::start(&target.pid(), &[]));
    target.step();
    target.step();
    let message = daemon.process.read_until("too busy for direct probes");
    assert!(message.contains("patched") && message.contains("--no-gate"), "{message}");
    assert!(before.has_new_jump(&target.code()));
    let truth = target.step();
    (target, daemon, truth)
}

#[test]
fn blocks_from_before_the_move_are_freed_after_it_and_leave_no_false_leak() {
    let (target, mut daemon, truth) = surge("surge-glibc", 500);
    let report = daemon.report(&[]);
    assert_eq!((report.under("cached"), report.under("scratch")), (0, 0));
    assert_eq!(report.under("in_table"), truth.0["in_table"]);
    assert!(report.traces.len() == 1 && !report.in_bursts && report.losses.is_empty());
    let gated = target.code();
    daemon.stop();
    assert!(target.code() != gated);
}

#[test]
fn a_busy_process_is_patched_unasked_only_on_x86_64() {
    let mut target = Running::target(&[&program("surge-glibc"), "heap", "10"]);
    let (before, daemon) =
        (target.code(), Daemon::with(&target.pid(), |it| _ = it.env_remove("MEMTRACE_DEBUG")));
    target.step();
    target.step();
    wait_until("direct probes have been given up", || {
        daemon.report(&[]).in_bursts || daemon.status().contains("through the gate")
    });
    assert_eq!(before.has_new_jump(&target.code()), arch::PATCHES_UNASKED, "{}", daemon.status());
}

#[test]
fn more_blocks_than_a_gate_can_adopt_are_sampled_again() {
    let (_target, mut daemon, truth) = surge("surge-jemalloc", 9000);
    let report = daemon.report(&[]);
    assert!(
        report.notices.iter().any(|it| it.contains("blocks from before the gate")),
        "{}{}",
        daemon.status(),
        daemon.stop()
    );
    assert_eq!((report.under("cached"), report.under("in_table")), (0, truth.0["in_table"]));
    assert!(!report.exact && report.losses.is_empty());
}

#[test]
fn a_storm_of_mappings_is_sampled_and_leaves_the_heap_and_later_mappings_in_sight() {
    let mut target = Running::target(&[&program("surge-glibc"), "mappings", "0"]);
    let mut daemon = Daemon::start(&target.pid(), &["--gate", "--max-overhead", "2"]);
    target.step();
    target.step();
    daemon.process.read_until("mapping calls are sampled");
    let mapped = || daemon.report(&["--metric", "mapped_space"]);
    wait_until("sampled mappings are reported", || !mapped().exact);
    let truth = target.step();
    let report = mapped();
    let (found, margin) = (report.under("mapped_for_good"), report.margin.unwrap());
    assert!(
        found.abs_diff(truth.0["mapped_for_good"]) < 3 * margin,
        "{found} ± {margin} for {truth:?}"
    );
    assert_eq!(report.under("mapped_briefly"), 0);

    wait_until("a small mapping counts as itself again", || {
        let before = mapped().under("mapped_later");
        target.step();
        mapped().under("mapped_later") - before == page_bytes()
    });
    assert_eq!(daemon.report(&[]).under("leaked"), target.truth().0["leaked"]);
}
