//! A report that cannot see all of a heap says so, and one that can does not.

use memtrace_tests::{Daemon, Recording, Running, Source, program, stdout_of, text, wait_until};

use crate::java;

#[track_caller]
fn assert_admits(source: &impl Source, phrase: &str) {
    let report = source.report(&[]);
    assert!(report.exact && !report.complete, "{:?}", report.notices);
    assert!(report.notices.iter().any(|notice| notice.contains(phrase)), "{:?}", report.notices);
    for words in [&["status"][..], &["top"], &["flame"], &["leaks"]] {
        let output = source.ask(words).output().unwrap();
        let said = text(&[output.stdout, output.stderr].concat());
        assert!(said.contains("incomplete") && !said.contains(", exact"), "{words:?}: {said}");
    }
}

#[test]
fn a_hidden_allocator_shows_as_growth_that_nothing_explains() {
    let mut target = Running::target(&[&program("hidden"), "1300"]);
    let daemon = Daemon::exact(&target.pid());
    assert!(daemon.report(&[]).complete);
    target.step();
    assert_admits(&daemon, "its anonymous memory had grown by 2");
}

#[test]
fn an_exported_function_that_is_not_in_the_catalog_is_named_and_can_be_declared() {
    let words = [&*program("hidden-exported"), "10"];
    assert_admits(&Recording::of(&words), "go through them: je_malloc_with_flags");

    let declaration = "je_malloc_with_flags(size) je_dallocx(pointer)";
    let declared = Recording::with(&["--sample=exact", "--allocator", declaration], &words, |_| {});
    declared.report(&[]).assert_exact(&declared.truth);
}

#[test]
fn a_java_heap_that_grows_is_no_gap_in_jdk_25_or_17() {
    for (release, flags) in [
        (17, ["-XX:+UseG1GC", "-Xms600m"]),
        (17, ["-XX:+UseSerialGC", "-Xms8m"]),
        (25, ["-XX:+UseParallelGC", "-Xms600m"]),
        (25, ["-XX:+UseZGC", "-Xms8m"]),
    ] {
        let words = [
            &*java::tool(release, "java"),
            flags[0],
            flags[1],
            "-cp",
            &program("java"),
            "app.Steps",
        ];
        let mut jvm = Running::target(&words);
        let daemon = Daemon::exact(&jvm.pid());
        for _ in 0..3 {
            jvm.step();
            let report = daemon.report(&[]);
            assert!(report.complete, "{flags:?}: {:?}", report.notices);
        }
        let status = daemon.json(&["status"]);
        let resident = status["traces"][0]["totals"]["levels"]["resident_bytes"].as_u64().unwrap();
        assert!(resident > 240_000_000, "{flags:?}: {status}");
    }
}

#[test]
fn memory_whose_unmapping_no_hook_saw_is_dropped_and_counted() {
    let mut target = Running::target(&[&program("preempted"), "unhooked"]);
    let (daemon, truth) = (Daemon::exact(&target.pid()), target.step());
    let report = || daemon.report(&["--metric", "mapped_space"]);
    wait_until("the audit has found it", || report().lost("mapping_calls") == 1);
    assert_eq!(report().figures(&truth), truth.0);
}

#[test]
fn a_peak_that_lasts_an_instant_has_its_size() {
    let mut target = Running::target(&[&program("spike")]);
    let daemon = Daemon::exact(&target.pid());
    for (metric, &peak) in &target.step().0 {
        let report = daemon.report(&["--at", "peak", "--metric", metric]);
        assert_eq!(report.total, peak, "{metric}");
        // A second may end in the midst of the spike, and then the stacks are the peak's own.
        let says_so = report.notices.iter().any(|notice| notice.contains("from a nearby moment"));
        assert_eq!(says_so, report.under("[held only at the peak]") > 0, "{metric}");
        assert!(report.under("base") > 0, "{metric}");
    }
    assert!(stdout_of(&mut daemon.ask(&["flame", "--at", "peak"])).contains("201.0 MiB"));
}

#[test]
fn a_heap_that_is_destroyed_at_once_has_had_its_peak() {
    let recording = Recording::of(&[&program("mimalloc-api-static"), "request"]);
    assert_eq!(recording.report(&[]).under("in_one_request") >> 20, 0);
    assert_eq!(recording.report(&["--at", "peak"]).total >> 20, 100);
}
