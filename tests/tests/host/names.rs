//! Names are found wherever they are kept, and never guessed.

use std::fs;

use memtrace_tests::{
    Daemon, Recording, Report, Running, Scratch, Source, Truth, command, program, quoted, stdout_of,
};

use crate::debuginfod::serve;

pub(crate) fn build_id(file: &str) -> String {
    let notes = stdout_of(&mut command(&["readelf", "-n", file]));
    notes.split_once("Build ID: ").unwrap().1.lines().next().unwrap().to_owned()
}

pub(crate) fn build_id_path(file: &str) -> String {
    let id = build_id(file);
    format!(".build-id/{}/{}.debug", &id[..2], &id[2..])
}

/// The one allocation that the program makes after it is ready.
fn stack(report: &Report) -> &memtrace_tests::Sample {
    report.samples.iter().find(|sample| sample.value == 1000).unwrap()
}

pub(crate) fn assert_fully_named(report: &Report, truth: &Truth) {
    let sample = stack(report);
    assert!(
        sample.stack.ends_with(&["main", "restock", "shop::Shelf<int>::stock"].map(String::from)),
        "{:?}",
        sample.stack
    );
    let innermost = sample.frames.last().unwrap();
    assert!(
        innermost["inlined"] == true && innermost["file"].as_str().unwrap().ends_with("names.cpp")
    );
    assert_eq!(innermost["line"], truth.0["line"]);
}

#[test]
fn from_dwarf_in_a_program_that_has_been_deleted_and_replaced() {
    let scratch = Scratch::default();
    let copy = scratch.copy(program("names"), "service");
    let mut target = Running::target(&[&copy]);
    fs::remove_file(&copy).unwrap();
    scratch.copy(program("leaky"), "service");
    let mut daemon = Daemon::exact(&target.pid());
    let truth = target.step();
    target.finish();
    daemon.process.finish();
    assert_fully_named(&daemon.data_dir.report(&[]), &truth);
}

#[test]
fn from_a_debug_link_whose_checksum_matches() {
    let scratch = Scratch::default();
    let linked = scratch.copy(program("names-debuglink"), "service");
    scratch.copy(program("leaky"), "names.debug");
    assert!(!stack(&Recording::of(&[&linked]).report(&[])).has("main"));
    scratch.copy(program("names.debug"), ".debug/names.debug");
    let recording = Recording::of(&[&linked]);
    assert_fully_named(&recording.report(&[]), &recording.truth);
}

#[test]
fn from_a_debug_directory_by_build_id_and_otherwise_not_at_all() {
    let scratch = Scratch::default();
    let bare = scratch.copy(program("names-bare"), "bin/service");
    let report = Recording::of(&[&bare]).report(&[]);
    assert!(stack(&report).stack.last().unwrap().starts_with("service+0x"));
    scratch.copy(program("names.debug"), &format!("debug/{}", build_id_path(&bare)));
    let recording = Recording::with(&["--debug-dir", &scratch.path("debug")], &[&bare], |_| {});
    assert_fully_named(&recording.report(&[]), &recording.truth);
}

#[test]
fn from_mini_debug_info() {
    let report = Recording::of(&[&program("names-minidebug")]).report(&[]);
    assert!(
        stack(&report).passes_through(&["main", "shop::restock"]),
        "{:?}",
        stack(&report).stack
    );
}

#[test]
fn from_debuginfod_even_for_a_command_that_has_ended() {
    let scratch = Scratch::default();
    let bare = scratch.copy(program("names-bare"), "bin/service");
    scratch.copy(program("names.debug"), "served/names.debug");
    let (_server, url) = serve(&scratch, &[&build_id(&bare)]);
    let recording =
        Recording::with(&["--debug-cache", &scratch.path("cache")], &[&bare], |record| {
            record.env("DEBUGINFOD_URLS", &url);
        });
    assert_fully_named(&recording.report(&[]), &recording.truth);
}

#[test]
fn a_program_that_is_overwritten_in_place_is_inspected_afresh() {
    let scratch = Scratch::default();
    let script = format!(
        r#"for p in {} {}; do cp "$p" "$0"; "$0"; done"#,
        quoted(&program("heap-glibc-static")),
        quoted(&program("heap-musl-static"))
    );
    let recording = Recording::of(&["sh", "-c", &script, &scratch.path("service")]);
    let report = recording.report(&["--name", "service"]);
    let totals: Vec<u64> = report
        .traces
        .iter()
        .map(|trace| {
            let largest = report
                .samples
                .iter()
                .filter(|sample| trace["pid"] == sample.pid)
                .map(|sample| sample.value);
            largest.max().unwrap()
        })
        .collect();
    assert_eq!(totals, [3 << 20; 2]);
    // The first may have lost its file before its names were read. It must not get the second's.
    let large = report.samples.iter().filter(|sample| sample.value == 3 << 20);
    assert!(
        large
            .map(|sample| sample.stack.last().unwrap())
            .all(|name| name == "by_malloc" || name.starts_with("service+0x"))
    );
}
