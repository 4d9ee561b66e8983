//! Dumps that the real jemalloc, gperftools and Go write, compared with their own tools' figures.

use std::fs;

use memtrace_tests::{
    Browser, Engine, Recording, Running, Scratch, Source, assert_fails, command, go, go_pprof,
    http, memtrace, program, stdout_of, text,
};
use serde_json::Value;

/// What `spikes` in dumping.cpp holds in the second of its three dumps.
const SPIKE_BYTES: u64 = 6000 * 4096;
const EVERY_BLOCK: &str = "lg_prof_sample:0";

/// A finished run of dumping.cpp.
struct Run {
    binary: String,
    directory: String,
    /// The three dumps, in order.
    files: Vec<String>,
    output: String,
    scratch: Scratch,
}

impl Run {
    /// Runs a copy of the program. `option` is for jemalloc's MALLOC_CONF, or is tcmalloc's kind of dump.
    fn of(name: &str, option: &str) -> Self {
        let scratch = Scratch::default();
        let (binary, directory) =
            (scratch.copy(program(name), "bin/server"), scratch.path("dumps/"));
        fs::create_dir_all(&directory).unwrap();
        let mut run = command(&[&binary, ".", option]);
        run.current_dir(&directory).env("MALLOC_CONF", format!("prof:true,{option}"));
        let output = stdout_of(run.env("TCMALLOC_SAMPLE_PARAMETER", "65536"));
        let paths = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> = paths.map(|path| path.to_str().unwrap().to_owned()).collect();
        files.sort();
        assert_eq!(files.len(), 3);
        Self { binary, directory, files, output, scratch }
    }

    /// What the program says that a function holds at its end.
    fn truth(&self, function: &str) -> u64 {
        let prefix = format!("truth {function} ");
        self.output.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
    }

    /// Compares each of `metrics` in the second dump with what jeprof or gperftools' pprof says.
    fn assert_agrees_with(&self, tool: &str, metrics: &[&str]) {
        for metric in metrics {
            let options = [tool, "--text", "--show_bytes", &format!("--{metric}")];
            let table = stdout_of(command(&options).args([&self.binary, &self.files[1]]));
            let theirs = table.lines().find_map(|line| line.strip_prefix("Total: ")).unwrap();
            let theirs: f64 = theirs.split(' ').next().unwrap().parse().unwrap();
            let ours = self.files[1].json(&["export", "--metric", metric]);
            let stacks = ours["samples"].as_array().unwrap().len() as f64;
            println!("{metric}: {} here, and {theirs} by {tool}", ours["total"]);
            // memtrace rounds each stack's figure, and those tools only the total.
            assert!(theirs > 0.0 && (ours["total"].as_f64().unwrap() - theirs).abs() <= stacks);
        }
    }
}

const HEAP: [&str; 4] = ["inuse_space", "inuse_objects", "alloc_space", "alloc_objects"];

/// The bytes that `top` gives to the function itself.
fn flat(source: &impl Source, options: &[&str], function: &str) -> u64 {
    let top = source.json(&[&["top"], options].concat());
    let row = top["rows"].as_array().unwrap().iter().find(|row| row["name"] == function);
    row.map_or(0, |row| row["flat"].as_u64().unwrap())
}

/// The caption and the notes of `top`.
fn caption(source: &impl Source, options: &[&str]) -> String {
    let output = source.ask(&["top"]).args(options).output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    text(&output.stderr)
}

fn go_pprof_total(file: &str, options: &[&str]) -> u64 {
    let top = go_pprof(&[&["-top", "-symbolize=none"], options, &[file]].concat());
    let total = top.split_once("% of ").unwrap().1;
    total.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[test]
fn jemallocs_samples_are_scaled_as_jeprof_scales_them() {
    let run = Run::of("dumping-jemalloc", "lg_prof_sample:13,prof_accum:true");
    run.assert_agrees_with("jeprof", &HEAP);
    let grown = run.directory.report(&[]).under("grows");
    assert!(grown.abs_diff(run.truth("grows")) < grown / 8, "{grown}");
    let caption = caption(&run.directory, &[]);
    assert!(caption.contains("estimated") && !caption.contains("exact"), "{caption}");
}

#[test]
fn gperftools_dumps_agree_with_its_pprof() {
    Run::of("dumping-tcmalloc", "profile").assert_agrees_with("google-pprof", &HEAP);
    let sampled = Run::of("dumping-tcmalloc", "sample");
    sampled.assert_agrees_with("google-pprof", &HEAP[..2]);
    assert!(flat(&sampled.files[1], &[], "spikes") > SPIKE_BYTES / 2);
    let growth = Run::of("dumping-tcmalloc", "growth");
    assert!(flat(&growth.directory, &["--metric=mapped_space"], "spikes") > SPIKE_BYTES / 2);
    assert_fails(&mut growth.directory.ask(&["top"]), 1, &["--metric from mapped_space"]);
}

#[test]
fn the_allocators_caller_gets_the_bytes_with_its_line_and_its_inlined_frames() {
    let source = include_str!("../../programs/dumping.cpp");
    let line = source.lines().position(|line| line.contains("i++) inlined_step()")).unwrap() + 1;
    for (name, option) in [
        ("dumping-jemalloc", EVERY_BLOCK),
        ("dumping-jemalloc-static", EVERY_BLOCK),
        ("dumping-tcmalloc", "profile"),
    ] {
        let run = Run::of(name, option);
        assert_eq!(flat(&run.directory, &[], "stays"), run.truth("stays"), "{name}");
        assert_eq!(flat(&run.directory, &[], "inlined_step"), run.truth("grows"), "{name}");
        let lines = stdout_of(&mut run.directory.ask(&["top", "--by=line", "--cum", "-n0"]));
        assert!(lines.contains(&format!("dumping.cpp:{line}")), "{name}: {lines}");
        assert!(!caption(&run.directory, &[]).contains("binary"));
    }
}

#[test]
fn a_series_gives_a_history_to_every_report() {
    let run = Run::of("dumping-tcmalloc", "profile");
    let (series, round) = (&run.directory, run.truth("grows") / 3);
    assert_eq!(flat(series, &[], "spikes"), 0);
    assert_eq!(flat(series, &["--at=peak"], "spikes"), SPIKE_BYTES);
    let first = format!("@{}", series.traces()[0]["started_ms"]);
    assert_eq!(series.report(&["--at", &first]).under("grows"), round);
    assert_eq!(series.json(&["diff", "--since", &first])["change"], 2 * round);
    assert_eq!(series.json(&["diff"])["change"], 2 * round);
    assert!(series.status().contains("the latest dumps hold"));
    let advice = memtrace_tests::text(&series.ask(&["diff"]).output().unwrap().stderr);
    let (_, middle) = advice.split_once("add --since ").unwrap();
    assert!(series.json(&["diff", "--since", middle.lines().next().unwrap()])["change"] != 0);
    assert!(!series.status().contains("overhead"), "{}", series.status());
    assert_eq!(
        run.files[1].json(&["diff", "--base", &run.files[0]])["change"],
        round + SPIKE_BYTES
    );

    let named = |words: &[&str]| stdout_of(memtrace(words).arg("-i").args(run.files.iter().rev()));
    assert!(named(&["flame", "--at=peak"]).contains("spikes"));
    assert!(named(&["graph"]).contains("grows"));

    let mut server = Running::start(series.ask(&["ui"]));
    let line = server.read_until("http://127.0.0.1:");
    let page = line[line.find("http://").unwrap()..].trim();
    // The dumps were read at the start, and are not needed again.
    fs::remove_dir_all(series).unwrap();
    let timelines: Value =
        serde_json::from_str(&http::get(&format!("{page}timelines"), None).1).unwrap();
    let points = timelines[0]["points"].as_array().unwrap().iter();
    let levels = points.map(|it| it["levels"]["heap_bytes"].as_u64().unwrap() - run.truth("stays"));
    assert_eq!(Vec::from_iter(levels), [round, 2 * round + SPIKE_BYTES, 3 * round]);
    let browser = Browser::open(Engine::Chromium, page);
    browser.wait_for("#top", "inlined_step");
    browser.click("#show-overview");
    browser.wait_for("#verdict", "how old its blocks are");
}

#[test]
fn a_report_that_needs_what_a_dump_lacks_says_so() {
    let run = Run::of("dumping-jemalloc", "lg_prof_sample:16");
    let (dump, out) = (&run.files[2], run.scratch.path("out"));
    for (words, phrases) in [
        (&["leaks"][..], &["how old its blocks are", "memtrace diff"][..]),
        (&["explain"], &["only the blocks of the heap"]),
        (&["top", "--metric=alloc_space"], &["prof_accum:true"]),
        (&["top", "--metric=cpu"], &["no figures for cpu", "memtrace record"]),
        (&["top", "--since=10m"], &["--since takes two dumps"]),
        (&["top", "--at=10m"], &["there is no dump from"]),
        (&["export", "--format=recording", "-o", &out], &["--format pprof"]),
        (&["top", "-o", dump], &["would be lost"]),
    ] {
        assert_fails(&mut dump.ask(words), 1, phrases);
    }
    assert_fails(&mut run.directory.ask(&["top", "-o", dump]), 1, &["would be lost"]);

    let whole = fs::read_to_string(dump).unwrap();
    fs::write(dump, &whole[..whole.find("\n@").unwrap() + 1]).unwrap();
    assert_fails(&mut dump.ask(&["top"]), 1, &["is cut short", "MAPPED_LIBRARIES"]);
    assert!(caption(&run.directory, &[]).contains("m2.heap is cut short"));
}

#[test]
fn only_the_binary_that_ran_gives_names() {
    let run = Run::of("dumping-tcmalloc", "profile");
    let (dumps, stays) = (&run.directory, run.truth("stays"));
    let original = fs::read(&run.binary).unwrap();
    let assert_unnamed = |causes: &[&str]| {
        let caption = caption(dumps, &[]);
        assert!(causes.iter().all(|cause| caption.contains(cause)), "{caption}");
        assert!(caption.contains("--debug-dir") && caption.contains(&run.binary), "{caption}");
        assert_eq!(dumps.report(&[]).under("stays"), 0);
    };

    fs::remove_file(&run.binary).unwrap();
    assert_unnamed(&["is not on this machine"]);
    stdout_of(&mut command(&["mkfifo", &run.binary]));
    assert_unnamed(&["not a regular file"]);
    fs::remove_file(&run.binary).unwrap();
    // This build has the same source and the same pages, and its code lies at other offsets in them.
    run.scratch.copy(program("dumping-jemalloc"), "bin/server");
    assert_unnamed(&["has changed", "follow no call"]);
    run.scratch.copy(program("dumping-jemalloc-static"), "bin/server");
    assert_unnamed(&["has changed", "another size"]);
    let compared = run.files[1].ask(&["diff", "--base", &run.files[0]]).output().unwrap();
    assert!(
        memtrace_tests::text(&compared.stderr)
            .lines()
            .any(|it| it.contains("in --base") && it.contains("has changed"))
    );

    let stripped = run.scratch.path("debug/server");
    for (option, file) in
        [("--strip-all", &stripped), ("--only-keep-debug", &format!("{stripped}.debug"))]
    {
        stdout_of(&mut command(&["objcopy", option, &program("dumping-tcmalloc"), file]));
    }
    assert_eq!(flat(dumps, &["--debug-dir", &run.scratch.path("debug")], "stays"), stays);
    // A copy from another machine has another inode, and is newer than the dumps.
    fs::write(format!("{dumps}/server"), original).unwrap();
    assert_eq!(flat(dumps, &[], "stays"), stays);
}

#[test]
fn an_export_reads_back_with_the_same_stacks() {
    let recording = Recording::of(&[&program("names")]);
    let run = Run::of("dumping-jemalloc", "lg_prof_sample:16");
    let file = run.scratch.path("heap.pb.gz");
    for (source, metric, accuracy) in
        [(&recording.file, "alloc_space", "exact"), (&run.directory, "inuse_space", "estimated")]
    {
        stdout_of(&mut source.ask(&["export", "--format=pprof", "-o", &file]));
        let folded = |source: &String| stdout_of(&mut source.ask(&["export", "--metric", metric]));
        assert!(folded(source).contains(";main;"));
        assert_eq!(folded(&file), folded(source));
        assert!(caption(&file, &[]).lines().next().unwrap().ends_with(accuracy));
    }
    assert_fails(&mut file.ask(&["top", "--metric=alloc_space"]), 1, &["no figures"]);
}

#[test]
fn gos_profiles_agree_with_go_pprof() {
    let scratch = Scratch::default();
    let source = format!("{}/programs/go/profiles.go", env!("CARGO_MANIFEST_DIR"));
    stdout_of(&mut go("go-nocgo", &["run", &source, &scratch.path(".")]));
    let [heap, as_text, cpu] = ["heap.pb.gz", "heap.txt", "cpu.pb.gz"].map(|it| scratch.path(it));
    for metric in ["inuse_space", "alloc_space"] {
        let theirs = go_pprof_total(&heap, &["-unit=byte", &format!("-sample_index={metric}")]);
        assert_eq!(heap.report(&["--metric", metric]).total, theirs);
    }
    let hoarded = flat(&heap, &[], "main.hoards");
    assert!(hoarded > 16 << 20 && hoarded.abs_diff(flat(&as_text, &[], "main.hoards")) < 16);
    assert_eq!(cpu.report(&["--metric=cpu"]).total, go_pprof_total(&cpu, &["-unit=ns"]));
    assert!(flat(&cpu, &["--metric=cpu"], "main.spins") > 0);
}

#[test]
fn a_profile_that_go_pprof_left_without_names_is_named_unless_its_build_id_differs() {
    let run = Run::of("dumping-tcmalloc", "profile");
    let file = run.scratch.path("bare.pb.gz");
    let notes = stdout_of(&mut command(&["readelf", "--notes", &run.binary]));
    let build_id = notes.split_once("Build ID: ").unwrap().1.lines().next().unwrap();
    for build_id in ["", build_id] {
        let options = ["-proto", "-symbolize=none", "-buildid", build_id, "-output", &file];
        go_pprof(&[&options[..], &[&run.binary, &run.files[2]]].concat());
        assert_eq!(flat(&file, &[], "stays"), run.truth("stays"));
    }
    assert_eq!(run.files[2].report(&[]).total, go_pprof_total(&run.files[2], &["-unit=byte"]));
    run.scratch.copy(program("dumping-jemalloc"), "bin/server");
    assert!(caption(&file, &[]).contains("its build ID is"), "{}", caption(&file, &[]));
    assert_eq!(flat(&file, &[], "stays"), 0);
}
