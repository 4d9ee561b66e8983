//! The figures are exact to the byte, on every allocator and through every kind of probe.

use memtrace_tests::{Daemon, Recording, Running, Source, program};

/// With direct probes, and then through the gate, where so short a program is traced exactly too.
fn assert_exact(name: &str, allocator: &str) {
    for (options, probes) in [("--sample=exact", "uprobe"), ("--gate", "the gate")] {
        let mut target = Running::target(&[&program(name)]);
        let daemon = Daemon::start(&target.pid(), &[options, "--max-overhead", "none"]);
        let truth = target.step();
        let report = daemon.report(&[]);
        let trace = &report.traces[0];
        assert!(
            trace["probes"].as_str().unwrap().contains(probes) && trace["notices"][0].is_null(),
            "{trace}"
        );
        assert!(trace["allocators"].as_array().unwrap().contains(&allocator.into()));
        report.assert_exact(&truth);
        assert!(target.finish().success());
    }
}

macro_rules! exact_on {
    ($($test:ident: $allocator:literal,)*) => {$(
        #[test]
        fn $test() {
            assert_exact(&stringify!($test).replace('_', "-"), $allocator);
        }
    )*};
}

exact_on! {
    heap_glibc: "glibc",
    heap_glibc_static: "glibc",
    heap_musl: "musl",
    heap_musl_static: "musl",
    heap_jemalloc: "jemalloc",
    heap_jemalloc_static: "jemalloc",
    heap_jemalloc_prefixed: "jemalloc",
    heap_tcmalloc: "tcmalloc",
    heap_tcmalloc_static: "tcmalloc",
    heap_tcmalloc_prefixed: "tcmalloc",
    heap_mimalloc: "mimalloc",
    heap_mimalloc_static: "mimalloc",
    operators_glibc: "glibc",
    operators_glibc_static: "glibc",
    operators_jemalloc: "jemalloc",
    operators_jemalloc_static: "jemalloc",
    operators_tcmalloc: "tcmalloc",
    operators_tcmalloc_static: "tcmalloc",
    operators_mimalloc: "mimalloc",
    rust_system: "glibc",
    rust_jemalloc: "jemalloc",
    rust_mimalloc: "mimalloc",
}

#[test]
fn a_preloaded_allocator_is_found() {
    let recording =
        Recording::of(&["env", "LD_PRELOAD=libjemalloc.so.2", &program("operators-glibc")]);
    recording.report(&["--name", "operators-glibc"]).assert_exact(&recording.truth);
    assert!(recording.status().contains("jemalloc"));
}

#[test]
fn an_allocator_that_is_loaded_later_is_probed_before_its_first_call() {
    for options in ["--sample=exact", "--gate"] {
        let recording =
            Recording::with(&[options], &[&program("life-glibc"), "late-allocator"], |_| {});
        recording.report(&[]).assert_exact(&recording.truth);
    }
}

#[test]
fn rets_serve_where_return_probes_are_unsafe() {
    let recording = Recording::with(&["--sample", "exact"], &[&program("heap-glibc")], |record| {
        record.env("MEMTRACE_DEBUG", "no-return-probes");
    });
    recording.report(&[]).assert_exact(&recording.truth);
}

/// Without session links, a return probe in any process that shares the library has the same effect.
#[test]
fn rets_serve_beside_the_return_probes_of_another_tracer() {
    let mut target = Running::target(&[&program("heap-glibc")]);
    let other = Daemon::exact(&target.pid());
    let daemon = Daemon::with(&target.pid(), |daemon| {
        daemon.args(["--sample=exact", "--max-overhead=none"]);
        daemon.env("MEMTRACE_DEBUG", "no-return-probes");
    });
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
    other.report(&[]).assert_exact(&truth);
}

#[test]
fn a_program_under_a_killing_seccomp_filter_survives() {
    let mut target = Running::target(&[&program("life-glibc"), "sandboxed"]);
    let daemon = Daemon::start(&target.pid(), &["--gate"]);
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
    assert!(
        daemon.status().contains("its seccomp filter forbids memfd_create. Using direct probes")
    );
    assert!(target.finish().success());
}

#[test]
fn a_nested_call_is_allocated_once() {
    let recording = Recording::of(&[&program("volume-glibc"), "sizes", "300000"]);
    let report = recording.report(&["--metric", "alloc_space"]);
    assert_eq!(report.under("nested_calls"), 2 * recording.truth.0["nested_calls"]);
    assert_eq!(recording.report(&["--metric", "inuse_objects"]).under("nested_calls"), 100);
}

#[test]
fn a_private_heap_takes_its_blocks_with_it() {
    assert_exact("mimalloc-api-static", "mimalloc");
}
