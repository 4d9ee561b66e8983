//! Our Python frames, beside those that the interpreter tells of itself.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use memtrace_common::memory::Memory;
use memtrace_common::walk::pthread;
use memtrace_tests::{
    Daemon, Recording, Report, Running, Sample, Scratch, Source, arch, command, program, stdout_of,
    text,
};

use super::{DEBIAN, conda, run, script, with_wheels};

/// Each frame is a function, a file and a line, and the outermost comes first.
type Stack = Vec<(String, String, u64)>;

const EVAL_LOOP: &str = "_PyEval_EvalFrameDefault";

fn start(interpreter: &[&str]) -> Running {
    Running::target(&[interpreter, &[&script("frames.py"), &program("first-plugin.so")]].concat())
}

/// Takes the stacks that the script has told so far, each with the size of its block.
fn take_told(python: &mut Running) -> Vec<(u64, Stack)> {
    let lines = python.lines.drain(..);
    let told: Vec<_> = lines
        .filter_map(|line| Some(serde_json::from_str(line.strip_prefix("stack ")?).unwrap()))
        .collect();
    assert!(!told.is_empty());
    told
}

fn python_frames(sample: &Sample) -> Stack {
    let string = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let frames = sample.frames.iter().filter(|frame| frame["kind"] == "python");
    frames
        .map(|it| (string(&it["function"]), string(&it["file"]), it["line"].as_u64().unwrap_or(0)))
        .collect()
}

#[track_caller]
fn block(report: &Report, size: u64) -> &Sample {
    report
        .samples
        .iter()
        .find(|it| it.value == size)
        .unwrap_or_else(|| panic!("no block of {size}: {:?}", report.notices))
}

/// Blocks that have the same stack are one sample, so this compares each stack's sum.
#[track_caller]
fn assert_equal(report: &Report, told: &[(u64, Stack)]) {
    for (_, stack) in told {
        let expected: u64 =
            told.iter().filter(|(_, other)| other == stack).map(|(size, _)| size).sum();
        let large = || report.samples.iter().filter(|it| it.value >= 1 << 20);
        let own: Vec<&Sample> = large().filter(|it| python_frames(it) == *stack).collect();
        let found: u64 = own.iter().map(|it| it.value).sum();
        assert_eq!(
            found,
            expected,
            "{stack:?} among {:#?}",
            large().map(|it| it.stack.join(";")).collect::<Vec<_>>()
        );
        for Sample { frames, stack, truncated, .. } in own {
            assert_eq!(*truncated, None, "{stack:?}");
            // Python's frames lie just inside the eval loops that run them, and each loop runs some.
            for [outer, inner] in frames.array_windows() {
                let is_loop =
                    outer["function"].as_str().is_some_and(|name| name.starts_with(EVAL_LOOP));
                let is_first = inner["kind"] == "python" && outer["kind"] != "python";
                assert!(
                    !is_first || is_loop || outer["function"].is_null() || outer["inlined"] == true,
                    "{stack:?}"
                );
                assert!(!is_loop || is_first || inner["inlined"] == true, "{stack:?}");
            }
        }
    }
}

pub(super) fn assert_all_equal(interpreter: &[&str]) {
    let mut python = start(interpreter);
    let mut daemon = Daemon::start(
        &python.pid(),
        &["--sample", "exact", "--max-overhead", "none", "--cpu-hz", "199"],
    );
    run(&mut python, &["everything"]);
    assert_equal(&daemon.report(&[]), &take_told(&mut python));

    run(&mut python, &["mapping"]);
    assert_equal(&daemon.report(&["--metric", "mapped_space"]), &take_told(&mut python));

    run(&mut python, &["spin"]);
    let (callers, cpu) = (take_told(&mut python).remove(0).1, daemon.report(&["--metric", "cpu"]));
    let is_turning =
        |it: &&Sample| python_frames(it).last().is_some_and(|frame| frame.0.ends_with("turn"));
    let turning: Vec<&Sample> = cpu.samples.iter().filter(is_turning).collect();
    assert!(turning.iter().map(|it| it.value).sum::<u64>() > 150_000_000, "{:#?}", cpu.samples);
    turning
        .iter()
        .for_each(|sample| assert_eq!(python_frames(sample).split_last().unwrap().1, callers));

    run(&mut python, &["too_deep"]);
    let (size, whole) = take_told(&mut python).remove(0);
    let report = daemon.report(&[]);
    let (cut, inner) = (&block(&report, size).truncated, python_frames(block(&report, size)));
    assert!(
        cut.as_deref() == Some("too_deep") && inner.len() > 150 && whole.ends_with(&inner),
        "{inner:?}"
    );

    python.send("fork");
    let child = python.read_until("child").replace("child ", "");
    python.read_until("done");
    daemon.process.read_until(&format!("tracing pid {child}"));
    run(&mut python, &["keep"]);
    assert_equal(&daemon.report(&["--pid", &child]), &take_told(&mut python));
}

pub(super) fn assert_unknown(python: &str) {
    let code = "import os; kept = bytearray(4_999_999); os._exit(0)";
    let report = Recording::with(&[], &[python, "-c", code], |_| {}).report(&[]);
    assert!(report.samples[0].has(EVAL_LOOP) && report.samples[0].value >= 5_000_000);
    assert!(report.samples.iter().all(|sample| python_frames(sample).is_empty()));
    assert!(
        report.notices.iter().any(|it| it.contains("only native frames")),
        "{:?}",
        report.notices
    );
}

#[test]
fn a_release_from_the_future_gets_native_frames_and_a_notice() {
    let scratch = Scratch::default();
    let (python, mut bytes) = (scratch.path("python3"), fs::read(DEBIAN).unwrap());
    let symbols = stdout_of(&mut command(&["nm", "-D", DEBIAN]));
    let address = symbols.lines().find_map(|line| line.strip_suffix(" R Py_Version")).unwrap();
    // The file is loaded whole at 0x400000, and the third byte of this word is the minor version.
    bytes[usize::from_str_radix(address, 16).unwrap() - 0x40_0000 + 2] = 40;
    fs::write(scratch.path("edited"), bytes).unwrap();
    stdout_of(&mut command(&["install", &scratch.path("edited"), &python]));
    assert_unknown(&python);
}

#[test]
fn a_shared_libpython_has_the_same_frames() {
    assert_all_equal(&[&program("python-shared")]);
}

#[test]
fn python_3_13_has_the_same_frames_on_glibc_2_28_and_on_debian_14s() {
    for libraries in [arch::conda_glibc("2.28"), arch::debian_glibc("forky")] {
        let python = conda("3.13");
        let mut python = start(&[
            &format!("{libraries}/{}", arch::LOADER),
            "--library-path",
            &libraries,
            &python,
        ]);
        let daemon = Daemon::exact(&python.pid());
        run(&mut python, &["everything"]);
        assert_equal(&daemon.report(&[]), &take_told(&mut python));
    }
}

#[test]
fn a_thread_state_is_found_under_any_key_of_glibc_and_of_musl() {
    struct Target(File);
    impl Memory for Target {
        fn read(&self, address: u64) -> Option<u64> {
            let mut word = [0; 8];
            self.0.read_exact_at(&mut word, address).ok().map(|()| u64::from_le_bytes(word))
        }
    }
    for libc in ["keys-glibc", "keys-musl"] {
        let target = Running::target(&[&program(libc)]);
        let memory = Target(File::open(format!("/proc/{}/mem", target.pid())).unwrap());
        let values: Vec<&str> =
            target.lines.iter().filter_map(|line| line.strip_prefix("value ")).collect();
        assert_eq!(values.len(), 80);
        for line in values {
            let numbers: Vec<u64> = line.split(' ').map(|it| it.parse().unwrap()).collect();
            assert_eq!(pthread::descriptor(numbers[3], &memory), Some(numbers[0]), "{libc}");
            assert_eq!(
                pthread::specific(numbers[0], numbers[1], &memory),
                Some(numbers[2]),
                "{libc}"
            );
        }
    }
}

#[test]
fn an_interpreter_in_namespaces_of_its_own_has_the_same_frames() {
    let mut python = start(&["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", DEBIAN]);
    let daemon = Daemon::exact(&python.child_pid());
    run(&mut python, &["everything"]);
    assert_equal(&daemon.report(&[]), &take_told(&mut python));
}

#[test]
fn a_stack_through_a_library_that_is_not_known_yet_keeps_its_python_frames() {
    let mut python = start(&[DEBIAN]);
    let daemon = Daemon::exact(&python.pid());
    daemon.process.stopped_during(|| run(&mut python, &["new_library"]));
    let (report, told) = (daemon.report(&[]), take_told(&mut python));
    assert_equal(&report, &told);
    assert!(block(&report, told[0].0).passes_through(&["new_library", "in_first"]));
}

#[test]
fn code_that_is_gone_never_gets_the_name_of_what_has_taken_its_place() {
    let mut python = start(&[DEBIAN]);
    let daemon = Daemon::exact(&python.pid());
    daemon.process.stopped_during(|| run(&mut python, &["passing_code"]));
    let (report, told) = (daemon.report(&[]), take_told(&mut python));
    let (mut gone, mut named) = (0, 0);
    for sample in report.samples.iter().filter(|it| it.value >= 1 << 20) {
        if sample.has("[Python code that is gone]") {
            gone += sample.value;
        } else {
            assert!(told.contains(&(sample.value, python_frames(sample))), "{sample:?}");
            named += sample.value;
        }
    }
    assert!(gone > 0 && gone + named == told.iter().map(|(size, _)| size).sum::<u64>());
}

#[test]
fn a_greenlets_stack_ends_at_its_entry_under_python_3_13() {
    let mut python = Running::start(with_wheels(&[&script("frames.py")]));
    python.read_until("ready");
    let daemon = Daemon::exact(&python.pid());
    run(&mut python, &["greenlets"]);
    let report = daemon.report(&[]);
    assert_equal(&report, &take_told(&mut python));
    for sample in report.samples.iter().filter(|it| it.has("keep")) {
        assert!(
            sample.frames[0]["library"].as_str().unwrap().starts_with("_greenlet."),
            "{:?}",
            sample.stack
        );
    }
}

#[test]
fn pictures_and_tables_fold_the_interpreter_away_and_exports_do_not() {
    let code = "import os\ndef keep(): return bytearray(5_000_000)\nkept = keep(); os._exit(0)";
    let recording = Recording::with(&[], &[DEBIAN, "-c", code], |_| {});
    let shows_loop = |words: &[&str]| {
        let output = stdout_of(recording.ask(words).args(["--focus", "^keep$"]));
        assert!(output.contains("keep"), "{words:?}: {output}");
        output.contains(EVAL_LOOP)
    };
    for words in [
        &["flame"][..],
        &["graph"],
        &["top", "--cum", "-n", "0"],
        &["diff", "--cum", "-n", "0", "--since", "1h"],
    ] {
        assert!(
            !shows_loop(words) && shows_loop(&[words, &["--interpreter-frames"]].concat()),
            "{words:?}"
        );
    }
    assert!(text(&recording.output.stderr).contains("MiB  keep"));
    assert!(shows_loop(&["export"]) && shows_loop(&["export", "--format", "json"]));
    assert_eq!(recording.json(&["top", "--by", "line"])["rows"][0]["name"], "keep <string>:2");
}
