//! Processes that map much code, or odd code, cost the daemon a bounded amount and harm no other trace.

use std::fs;

use memtrace_tests::{
    Daemon, Running, Scratch, Source, descriptor_count, program, stdout_of, wait_until,
};
use nix::sys::signal::Signal;

/// The daemon keeps up to 256 libraries that nothing maps any more, with two descriptors for each.
const DESCRIPTORS_OF_UNUSED_LIBRARIES: usize = 2 * 256;
/// Room for the daemon's other descriptors that come and go, such as those of queries.
const PASSING_DESCRIPTORS: usize = 50;

/// One process loads and unloads distinct copies of libraries, a batch of `(library, count)` at a time.
/// Another, with libraries that the daemon has not seen, is traced after it.
fn assert_churn_is_harmless(batches: &[(&str, &str)]) {
    let scratch = Scratch::default();
    let mut words = vec![program("libraries-glibc"), "churn".to_owned(), scratch.path(".")];
    words.extend(batches.iter().flat_map(|&(library, count)| [program(library), count.to_owned()]));
    let mut hog = Running::target(&words.iter().map(String::as_str).collect::<Vec<_>>());
    let daemon = Daemon::exact(&hog.pid());
    let descriptors = || descriptor_count(&daemon.process.pid());
    let limit = descriptors() + DESCRIPTORS_OF_UNUSED_LIBRARIES + PASSING_DESCRIPTORS;
    for _ in batches {
        hog.step();
        // A query waits until the daemon has read the batch, which the next step deletes.
        daemon.status();
    }

    let mut innocent = Running::target(&[&program("heap-jemalloc")]);
    stdout_of(&mut daemon.ask(&["start", "--pid", &innocent.pid()]));
    let truth = innocent.step();
    daemon.report(&["--pid", &innocent.pid()]).assert_exact(&truth);
    assert!(innocent.finish().success());

    daemon.report(&["--pid", &hog.pid(), "--focus", "^in_copy$"]).assert_exact(&hog.truth());
    wait_until("the daemon has closed the unloaded libraries", || descriptors() <= limit);
}

#[test]
fn unloaded_libraries_keep_their_names_but_not_their_descriptors() {
    assert_churn_is_harmless(&[("small-copy.so", "100"); 12]);
}

#[test]
fn threads_that_load_libraries_at_once_get_whole_stacks() {
    let scratch = Scratch::default();
    let mut words = vec![program("libraries-glibc"), "at-once".to_owned()];
    for (number, name) in ["first", "second"].into_iter().cycle().take(64).enumerate() {
        let library = program(&format!("{name}-plugin.so"));
        words.extend([scratch.copy(library, &format!("{number}.so")), format!("in_{name}")]);
    }
    let mut target = Running::target(&words.iter().map(String::as_str).collect::<Vec<_>>());
    let daemon = Daemon::exact(&target.pid());
    let truth = target.step();
    let report = daemon.report(&["--focus", "^in_"]);
    report.assert_exact(&truth);
    for sample in &report.samples {
        assert!(sample.passes_through(&["load_beside_others", "plugin_allocate"]), "{sample:?}");
    }
}

#[test]
fn stacks_through_a_jits_memfd_do_not_make_the_daemon_reopen_libraries() {
    let scratch = Scratch::default();
    let library = scratch.copy(program("first-plugin.so"), "private.so");
    let mut target = Running::target(&[&program("libraries-glibc"), "memfd", &library]);
    let daemon = Daemon::exact(&target.pid());
    wait_until("the first survey has read the library's headers", || {
        daemon.json(&["explain", "--trace", "1"])["notices"] == serde_json::json!([])
    });
    // Each step makes a new stack, and each query ends a tick.
    let mut opens_after = |steps: usize| {
        let mut opens = 0;
        for _ in 0..steps {
            let mut truth = target.step();
            opens = truth.take("opens");
            assert_eq!(daemon.report(&[]).figures(&truth), truth.0);
        }
        opens
    };
    // The daemon opens the library as it attaches, and may look again when it first meets the memfd.
    let at_first = opens_after(3);
    assert!(at_first > 0);
    assert_eq!(opens_after(10), at_first);
}

#[test]
fn many_unreadable_libraries_are_all_logged_and_hide_no_other_warning() {
    let scratch = Scratch::default();
    let cut_short = &fs::read(program("first-plugin.so")).unwrap()[..4096];
    let files: Vec<_> = (0..24).map(|number| scratch.path(&format!("cut-{number}.so"))).collect();
    files.iter().for_each(|file| fs::write(file, cut_short).unwrap());
    let libraries = program("libraries-glibc");
    let words = [&*libraries, "map"].into_iter().chain(files.iter().map(String::as_str));
    let mut target = Running::target(&words.collect::<Vec<_>>());
    let mut daemon = Daemon::start(&target.pid(), &["--max-overhead", "5", "--no-gate"]);
    wait_until("the files have been tried", || daemon.status().contains("cannot read"));

    target.resume();
    wait_until("the budget is exceeded", || daemon.report(&[]).in_bursts);
    let notices = daemon.traces()[0]["notices"].to_string();
    assert!(notices.contains("budget"), "{notices}");
    daemon.process.signal(Signal::SIGTERM);
    let log = daemon.process.read_to_end();
    assert!(log.contains("budget") && files.iter().all(|file| log.contains(file)), "{log}");
}

mod slow {
    /// The large libraries have more rows than the 65,536 pages of unwind tables hold. The small ones
    /// would take any pages that were left.
    #[test]
    fn one_process_cannot_use_up_the_unwind_tables() {
        let (large, small) = ([("large-copy.so", "5"); 17], [("small-copy.so", "100"); 12]);
        super::assert_churn_is_harmless(&[&large[..], &small].concat());
    }
}
