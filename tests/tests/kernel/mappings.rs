//! `mapped_space` counts the program's own mappings, and not its allocator's.

use memtrace_tests::{Daemon, Running, Source, program};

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
