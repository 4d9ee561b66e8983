//! Allocators as their makers ship them, and ones that the user declares.

use std::process::Command;

use memtrace_tests::{
    Daemon, Recording, Running, Scratch, Source, arch, assert_fails, binary, command, memtrace,
    program,
};

const POOL: &str = "pool_get(_, size) pool_array(_, _, _, _, count, size) pool_grow(size, _, pointer) \
                    pool_into(size, out) pool_put(_, pointer)";
const ARENA: &str = "Arena::take(_, size), Arena::give(_, pointer)";

fn start(command: Command) -> Running {
    let mut target = Running::start(command);
    target.read_until("ready");
    target
}

/// Every function is exact both ways, and is counted once when calls are sampled.
fn assert_whole_mimalloc(library: &str, directory: &str) {
    let start = |arguments: &[&str]| {
        let mut api = command(&[&program("mimalloc-api")]);
        api.args(arguments).env("LD_PRELOAD", library).env("LD_LIBRARY_PATH", directory);
        start(api)
    };
    for (option, probes) in [("--no-gate", "uprobe"), ("--gate", "the gate")] {
        let trace = |target: &Running, sample| {
            Daemon::start(&target.pid(), &[option, "--max-overhead=none", "--sample", sample])
        };
        let mut target = start(&[]);
        let (daemon, truth) = (trace(&target, "auto"), target.step());
        assert!(daemon.traces()[0]["probes"].as_str().unwrap().contains(probes));
        daemon.report(&[]).assert_exact(&truth);

        // With about 400 samples of each function, an error of 30% lies six deviations out.
        let mut target = start(&["1000"]);
        let (daemon, mut truth) = (trace(&target, "2000"), target.step());
        truth.0.retain(|name, _| !name.contains("realpath") && !name.contains("strndup"));
        daemon.report(&[]).assert_near(&truth, 0.3);

        let mut target = start(&["default-heap"]);
        let daemon = trace(&target, "auto");
        target.step();
        assert!(daemon.report(&[]).lost("frees") > 0, "{option}");
    }
}

#[test]
fn every_function_of_mimalloc_2() {
    assert_whole_mimalloc("libmimalloc.so.2", "/usr/lib");
}

#[test]
fn every_function_of_mimalloc_3() {
    assert_whole_mimalloc("libmimalloc.so.3", &program("mimalloc-3/lib"));
}

#[test]
fn the_operators_of_an_unknown_allocator_are_seen() {
    let mut operators = command(&[&program("operators-glibc")]);
    operators.env("LD_PRELOAD", "libtbbmalloc_proxy.so.2");
    let mut target = start(operators);
    let (daemon, truth) = (Daemon::exact(&target.pid()), target.step());
    daemon.report(&[]).assert_exact(&truth);
    assert!(daemon.status().contains("an unknown allocator"));
}

#[test]
fn the_loader_of_glibc_2_17_is_no_allocator() {
    let libraries = arch::conda_glibc("2.17");
    let loader = format!("{libraries}/ld-2.17.so");
    let mut target = Running::target(&[&loader, "--library-path", &libraries, &program("oldest")]);
    let (daemon, truth) = (Daemon::start(&target.pid(), &["--gate"]), target.step());
    let trace = &daemon.traces()[0];
    assert!(
        trace["allocators"] == serde_json::json!(["glibc"]) && trace["probes"] == "the gate",
        "{trace}"
    );
    daemon.report(&[]).assert_exact(&truth);
}

#[test]
fn python_3_13_needs_no_debug_file() {
    let (scratch, python) = (Scratch::default(), program("python-3.13/bin/python3.13"));
    let stripped = scratch.copy(&python, "python3.13");
    memtrace_tests::stdout_of(&mut command(&["strip", &stripped]));
    for python in [python, stripped] {
        let script = "import os; kept = bytes(5_000_000); os._exit(0)";
        let recording = Recording::with(&["--sample=exact"], &[&python, "-c", script], |record| {
            record.env("PYTHONHOME", program("python-3.13"));
        });
        let report = recording.report(&[]);
        assert!(report.complete && report.total > 5_000_000, "{:?}", report.notices);
    }
}

#[test]
fn a_declared_allocator_is_seen_beside_a_known_one() {
    let options = ["--sample=exact", "--allocator", POOL, "--allocator", ARENA];
    let recording = Recording::with(&options, &[&program("pool")], |_| {});
    recording.report(&[]).assert_exact(&recording.truth);

    let (scratch, mut target) = (Scratch::default(), Running::target(&[&program("pool")]));
    let file = scratch.path("memtraced.toml");
    std::fs::write(&file, format!("allocator = [{POOL:?}, {ARENA:?}]\r\ngate = true\r\n")).unwrap();
    let (daemon, truth) = (Daemon::start(&target.pid(), &["--config", &file]), target.step());
    daemon.report(&[]).assert_exact(&truth);
    assert!(daemon.status().contains("through the gate and"), "{}", daemon.status());
}

#[test]
fn a_mistake_in_a_declaration_is_named() {
    let misspelled = "pool_get(_, sise) pool_put(_, pointer)";
    let phrases = ["--allocator", "pool_get has an argument `sise`"];
    assert_fails(&mut memtrace(&["record", "--allocator", misspelled, "--", "true"]), 2, &phrases);
    let scratch = Scratch::default();
    let file = scratch.path("memtraced.toml");
    std::fs::write(&file, "allocator = 'pool_get(_, size)'").unwrap();
    let phrases = ["`allocator`", "none of its functions frees"];
    assert_fails(&mut command(&[&binary("memtraced"), "--config", &file]), 2, &phrases);

    // Without its frees, every block of the pool would pass for a leak.
    let options = ["--sample=exact", "--allocator", "pool_get(_, size) pool_putt(_, pointer)"];
    let report = Recording::with(&options, &[&program("pool")], |_| {}).report(&[]);
    let is_named = report.notices.iter().any(|notice| notice.contains("names as pool_putt."));
    assert!(is_named && !report.complete && report.under("from_c") == 0, "{:?}", report.notices);
}
