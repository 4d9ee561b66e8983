//! CPU time goes to the function that spent it.

use memtrace_tests::{Daemon, Running, Source, program, with_stolen_time};

#[test]
fn three_seconds_of_spinning_are_three_seconds_on_any_thread() {
    let mut target = Running::target(&[&program("spin-glibc"), "3"]);
    let daemon = Daemon::exact(&target.pid());
    let (truth, stolen) = with_stolen_time(&target.pid(), || target.step());
    let report = daemon.report(&["--metric", "cpu"]);
    report.assert_near_or_above(&truth, 0.1, stolen);
    let mut in_kernel = report.samples.iter().filter(|sample| sample.has("in_kernel"));
    assert!(in_kernel.any(|sample| sample.passes_through(&["main", "in_kernel", "vfs_read"])));
}
