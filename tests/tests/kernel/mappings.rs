//! `mapped_space` counts the program's own mappings, and not its allocator's.

use memtrace_tests::{Daemon, Running, Source, program, wait_until};

fn assert_exact(allocator: &str, sample: &str) {
    let mut target = Running::target(&[&program(&format!("mappings-{allocator}"))]);
    let daemon = Daemon::start(&target.pid(), &["--sample", sample, "--max-overhead", "none"]);
    let truth = target.step();
    daemon.report(&["--metric", "mapped_space"]).assert_exact(&truth);
}

#[test]
fn beside_an_exact_heap() {
    assert_exact("glibc", "exact");
}

#[test]
fn beside_a_sampled_heap_of_each_allocator() {
    for allocator in ["glibc", "musl", "jemalloc-static", "tcmalloc", "mimalloc"] {
        assert_exact(allocator, "1GiB");
    }
}

#[test]
fn no_call_is_lost_while_another_is_preempted_in_the_hook() {
    let mut target = Running::target(&[&program("preempted")]);
    let daemon = Daemon::exact(&target.pid());
    let truth = target.step();
    daemon.report(&["--metric", "mapped_space"]).assert_exact(&truth);
}

/// From Linux 7.2 on, that hook is skipped for many of this program's calls.
#[test]
fn calls_that_the_hook_on_sys_exit_misses_are_counted() {
    let mut target = Running::target(&[&program("preempted")]);
    let daemon = Daemon::with(&target.pid(), |daemon| {
        daemon
            .args(["--sample=exact", "--max-overhead=none"])
            .env("MEMTRACE_DEBUG", "sys-exit-hook");
    });
    let truth = target.step();
    wait_until("the figures are right, or the report says that they are not", || {
        let report = daemon.report(&["--metric", "mapped_space"]);
        report.figures(&truth) == truth.0 || report.lost("mapping_calls") > 0 && !report.complete
    });
}
