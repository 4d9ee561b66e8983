//! Python's small objects, through the gate.

use memtrace_tests::{Daemon, Recording, Running, Source, Truth, memtrace, stdout_of, wait_until};
use nix::sys::signal::Signal;

use super::{DEBIAN, run, script};

const GATED: [&str; 5] = ["--gate", "--sample", "4KiB", "--max-overhead", "none"];

/// In each of 1,500 rounds the list of the temporaries is handed out again, which only tracemalloc sees.
const REUSED_BYTES: u64 = 1500 * 72;

fn start(words: &[&str]) -> Running {
    Running::target(&[words, &[&script("lines.py")]].concat())
}

/// What tracemalloc gives each line, in a run of its own, since its tables come from `malloc` too.
fn truth(python: &str) -> Truth {
    let mut python = start(&[python]);
    run(&mut python, &["start", "work", "tell"]);
    python.truth()
}

/// A report's margin holds 95 times in 100. Two and a half times that fails once in a million.
#[track_caller]
fn assert_within_margin(source: &impl Source, truth: &Truth, functions: &[&str]) {
    for function in functions {
        let (place, &expected) =
            truth.0.iter().find(|(place, _)| place.starts_with(function)).unwrap();
        let report = source.report(&["--focus", &format!("^{function}$")]);
        let line: u64 = place.rsplit(':').next().unwrap().parse().unwrap();
        for sample in &report.samples {
            let innermost = sample.frames.iter().rfind(|frame| frame["kind"] == "python").unwrap();
            // The interpreter makes a function's first frame on the line of its `def`.
            assert!(innermost["line"] == line || sample.value < 20_000, "{sample:?}");
        }
        let (found, margin) = (report.total, report.margin.unwrap());
        assert!(
            found.abs_diff(expected) <= margin * 5 / 2 + REUSED_BYTES,
            "{place} has {found} ± {margin}, and not {expected}"
        );
        assert!(margin < expected / 10 + REUSED_BYTES, "{place} has a margin of {margin}");
    }
}

const LINES: [&str; 5] = ["temporaries", "strings", "large", "shrunk", "grown"];

fn pointers(python: &mut Running) -> String {
    python.send("pointers");
    let pointers = python.read_until("pointers");
    python.read_until("done");
    pointers
}

pub(super) fn assert_lines_equal(interpreter: &str) {
    let mut python = start(&[interpreter]);
    let before = pointers(&mut python);
    let mut daemon = Daemon::start(&python.pid(), &GATED);
    assert_ne!(pointers(&mut python), before);
    run(&mut python, &["work"]);
    assert_within_margin(&daemon, &truth(interpreter), &LINES);
    let mapped = daemon.report(&["--metric", "mapped_space"]);
    assert!(mapped.total < 1 << 20, "{:#?}", mapped.samples);

    run(&mut python, &["release"]);
    assert!(daemon.report(&[]).under("work") < 200_000);
    daemon.stop();
    assert_eq!(pointers(&mut python), before);
}

#[test]
fn a_launched_interpreter_has_the_gate_from_its_first_object_whatever_its_allocator() {
    let truth = truth(DEBIAN);
    for (python, allocator) in [
        (&*memtrace_tests::program("python-shared"), "default"),
        (DEBIAN, "pymalloc"),
        (DEBIAN, "malloc"),
    ] {
        let words = ["sh", "-c", r#"echo work | "$0" "$1""#, python, &script("lines.py")];
        let recording = Recording::with(&["--sample", "4KiB"], &words, |it| {
            _ = it.env("PYTHONMALLOC", allocator)
        });
        let report = recording.report(&[]);
        let pid = report.samples[0].pid.to_string();
        let file = memtrace_tests::Scratch::default();
        let own = file.path("own.memtrace");
        stdout_of(&mut recording.ask(&[
            "export",
            "--format",
            "recording",
            "--pid",
            &pid,
            "-o",
            &own,
        ]));
        assert_within_margin(&own, &truth, &LINES);
        assert!(report.losses.is_empty(), "{allocator}: {:?}", report.losses);
    }
}

#[test]
fn tracemalloc_may_come_and_go_around_the_gate() {
    let (truth, mut python) = (truth(DEBIAN), start(&[DEBIAN]));
    let before = pointers(&mut python);
    run(&mut python, &["start"]);
    let mut daemon = Daemon::start(&python.pid(), &GATED);
    run(&mut python, &["stop", "work"]);
    assert_within_margin(&daemon, &truth, &LINES);
    run(&mut python, &["start", "release"]);
    assert!(daemon.report(&[]).under("work") < 200_000);
    daemon.stop();
    run(&mut python, &["work", "stop"]);
    assert_eq!(pointers(&mut python), before);
}

#[test]
fn the_debug_hooks_find_nothing_wrong_behind_the_gate() {
    let mut python = start(&[DEBIAN, "-X", "dev"]);
    let mut daemon = Daemon::start(&python.pid(), &GATED);
    run(&mut python, &["work"]);
    // The hooks add 24 bytes to each of 75,000 strings.
    let expected =
        truth(DEBIAN).0.iter().find(|(place, _)| place.starts_with("strings")).unwrap().1
            + 24 * 75_000;
    memtrace_tests::assert_near(daemon.report(&[]).under("strings"), expected, 0.15);
    daemon.stop();
    run(&mut python, &["release", "work"]);
    assert!(python.finish().success());
}

#[test]
fn the_gate_of_a_killed_memtrace_is_taken_over_or_taken_out() {
    let (truth, mut python) = (truth(DEBIAN), start(&[DEBIAN]));
    let (pid, before) = (python.pid(), pointers(&mut python));
    let kill = |mut daemon: Daemon| {
        daemon.process.signal(Signal::SIGKILL);
        daemon.process.finish();
    };
    kill(Daemon::start(&pid, &["--gate"]));
    let gated = pointers(&mut python);
    let daemon = Daemon::start(&pid, &GATED[1..]);
    run(&mut python, &["work"]);
    assert_within_margin(&daemon, &truth, &["strings"]);
    kill(daemon);
    assert!(pointers(&mut python) == gated && gated != before);
    stdout_of(&mut memtrace(&["detach", "--pid", &pid]));
    assert_eq!(pointers(&mut python), before);

    kill(Daemon::start(&pid, &["--gate"]));
    let _forbidding = Daemon::start(&pid, &["--no-gate"]);
    assert_eq!(pointers(&mut python), before);
}

#[test]
fn without_the_gate_the_arenas_are_one_total_and_no_line_is_blamed() {
    let mut python = start(&[DEBIAN]);
    let before = pointers(&mut python);
    let daemon = Daemon::start(&python.pid(), &["--no-gate", "--max-overhead", "none"]);
    run(&mut python, &["work"]);
    let mapped = daemon.report(&["--metric", "mapped_space"]);
    assert!(
        mapped.total >= 7 << 20 && mapped.under("[Python's arenas]") == mapped.total,
        "{:#?}",
        mapped.samples
    );
    wait_until("the report names the gate", || {
        daemon.report(&[]).notices.iter().any(|it| it.contains("use --gate"))
    });
    assert_eq!(pointers(&mut python), before);
}

#[test]
fn python_3_13_with_mimalloc_is_left_alone_and_told_why() {
    let mut python = start(&["env", "PYTHONMALLOC=mimalloc", &super::conda("3.13")]);
    let before = pointers(&mut python);
    let notices = Daemon::start(&python.pid(), &GATED).report(&[]).notices;
    assert!(notices.iter().any(|it| it.contains("PYTHONMALLOC=mimalloc")), "{notices:?}");
    assert_eq!(pointers(&mut python), before);
}
