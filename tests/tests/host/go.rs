//! Go's heap and Go's stacks, on stripped programs from real releases.

use std::collections::BTreeMap;
use std::fs;

use memtrace_tests::{
    Daemon, Running, Scratch, Source, Tree, assert_near, go, go_pprof, http, memtrace, program,
    stdout_of, wait_until,
};
use nix::sys::signal::Signal;

/// The newest release that conda-forge serves.
const NEWEST: &str = "go-nocgo";

struct Program {
    process: Running,
    _scratch: Scratch,
}

impl Program {
    /// Builds one of `programs/go` with these flags, and starts it.
    fn start(release: &str, name: &str, flags: &[&str]) -> Self {
        let scratch = Scratch::default();
        // An emulated guest would take minutes to compile Go, and so brings the program with it.
        if std::env::var_os("MEMTRACE_TEST_PREBUILT").is_some() {
            let process = Running::target(&[&program(&format!("go-{name}"))]);
            return Self { process, _scratch: scratch };
        }
        let (file, source) = (scratch.path(name), program(&format!("source/go/{name}.go")));
        let mut build = go(release, &[&["build", "-o", &file], flags, &[&source]].concat());
        stdout_of(
            build.env("CGO_ENABLED", if name == "plain" { "1" } else { "0" }).env("CC", "gcc"),
        );
        Self { process: Running::target(&[&file]), _scratch: scratch }
    }

    fn stripped(release: &str, name: &str) -> Self {
        Self::start(release, name, &["-ldflags=-s -w"])
    }

    fn ask(&mut self, line: &str) {
        self.process.send(line);
        self.process.read_until("done");
    }

    fn rate(&mut self) -> u64 {
        self.ask("rate");
        self.process
            .lines
            .iter()
            .rev()
            .find_map(|line| line.strip_prefix("rate "))
            .unwrap()
            .parse()
            .unwrap()
    }
}

/// Each stack of a profile with its value, as Go's pprof prints them: with files, lines and inlining.
fn stacks(profile: &str, metric: &str) -> BTreeMap<Vec<String>, u64> {
    let unit = if metric.ends_with("space") { "-unit=byte" } else { "-unit=count" };
    let text =
        go_pprof(&["-traces", "-lines", "-symbolize=none", unit, "-sample_index", metric, profile]);
    let mut stacks = BTreeMap::new();
    for trace in
        text.split("-----------+-------------------------------------------------------\n").skip(1)
    {
        // A label's name ends in a colon.
        let mut lines = trace
            .lines()
            .map(str::trim)
            .filter(|line| !line.split(' ').next().unwrap().ends_with(':'));
        let Some((value, first)) = lines.next().and_then(|line| line.split_once(' ')) else {
            continue;
        };
        let frames = [first.trim()]
            .into_iter()
            .chain(lines)
            .filter(|frame| !frame.starts_with("[truncated]"));
        *stacks.entry(frames.map(str::to_owned).collect()).or_default() +=
            value.trim_end_matches('B').parse::<u64>().unwrap();
    }
    stacks.retain(|_, value| *value > 0);
    stacks
}

fn heap_equals_the_programs_own(release: &str) {
    let (mut served, scratch) = (Program::stripped(release, "served"), Scratch::default());
    let (pid, address) = (served.process.pid(), served.process.lines[0].replace("ready at ", ""));
    let daemon = Daemon::start(&pid, &[]);
    served.ask("");
    let truth = served.process.truth();
    let tree = Tree::of_pid(&pid);
    assert_near(tree.part("go_heap").named("in use").bytes, truth.0["in_use"], 0.05);
    let idle =
        tree.part("go_heap").parts.iter().find(|it| it.name == "idle").map_or(0, |it| it.bytes);
    // The runtime goes on giving idle memory back, and has never touched some of it.
    assert!(idle <= truth.0["idle"] + (4 << 20), "{tree:#?}");
    tree.assert_explained();

    // The second round frees half of what was there, from before the trace too.
    served.ask("");
    let [theirs, ours] = ["theirs.pb.gz", "ours.pb.gz"].map(|name| scratch.path(name));
    let mut answer =
        http::agent().get(format!("http://{address}/debug/pprof/heap")).call().unwrap();
    fs::write(&theirs, answer.body_mut().read_to_vec().unwrap()).unwrap();
    let allocated: u64 = stacks(&theirs, "alloc_space").values().sum();
    wait_until("the profile has been read", || {
        daemon.report(&["--metric", "alloc_space"]).total >= allocated
    });
    stdout_of(&mut daemon.ask(&["export", "--format", "pprof", "-o", &ours]));
    for metric in ["inuse_space", "inuse_objects", "alloc_space", "alloc_objects"] {
        let [ours, theirs] = [&ours, &theirs].map(|profile| stacks(profile, metric));
        assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()), "{metric}");
        // Each size is rounded apart, and the ledger cannot hold more than it has seen allocated.
        let rounding = if metric.starts_with("alloc") { 16 } else { 0 };
        for (stack, value) in theirs {
            assert!(
                (value..=value + rounding).contains(&ours[&stack]),
                "{metric}: {value} in {stack:?}"
            );
        }
    }
    assert!(daemon.status().contains("allocator  Go, from its own profile"));
    let report = daemon.report(&[]);
    assert!(
        report.complete
            && !report.exact
            && report.notices.iter().any(|it| it.contains("keeps no ages"))
    );
    let inlined = |it: &&serde_json::Value| it["function"] == "main.inner" && it["inlined"] == true;
    assert!(report.samples.iter().any(|sample| sample.frames.iter().any(|it| inlined(&it))));
    assert_eq!(daemon.report(&["--metric", "mapped_space"]).total, 0);
}

fn stacks_are_whole(release: &str, flags: &[&str]) {
    let mut plain = Program::start(release, "plain", flags);
    let daemon = Daemon::start(&plain.process.pid(), &["--sample", "exact", "--cpu-hz", "499"]);
    plain.ask("c");
    let (truth, report) = (plain.process.truth(), daemon.report(&[]));
    assert_eq!(report.figures(&truth), truth.0, "{:#?}", report.samples);
    for sample in report.samples.iter().filter(|it| it.value >= 50_000) {
        assert!(
            sample.passes_through(&["runtime.main", "main.main", "main.callC", "runtime.cgocall"]),
            "{sample:?}"
        );
    }

    plain.ask("spin");
    let cpu = daemon.report(&["--metric", "cpu"]);
    assert!(
        cpu.whole_share() > 0.99 && cpu.under("main.mix") > cpu.total / 4,
        "{:#?}",
        cpu.samples
    );
    for sample in cpu.samples.iter().filter(|it| it.has("main.mix") || it.has("runtime.makeslice"))
    {
        assert!(
            sample.passes_through(&["runtime.goexit", "main.main", "main.spin"]),
            "{:?}",
            sample.stack
        );
    }
}

macro_rules! on {
    ($($name:ident: $release:expr),*) => {$(
        mod $name {
            #[test]
            fn the_heap_equals_go_pprofs_stack_by_stack() {
                crate::go::heap_equals_the_programs_own($release);
            }

            #[test]
            fn malloc_and_cpu_samples_have_whole_stacks() {
                crate::go::stacks_are_whole($release, &["-ldflags=-s -w"]);
            }
        }
    )*};
}

on!(newest: crate::go::NEWEST);

mod slow {
    on!(
        go_1_21: "go-nocgo-1.21",
        go_1_22: "go-nocgo-1.22",
        go_1_23: "go-nocgo-1.23",
        go_1_24: "go-nocgo-1.24",
        go_1_25: "go-nocgo-1.25"
    );

    #[test]
    fn position_independent_programs_are_read_too() {
        for release in ["go-nocgo-1.21", super::NEWEST] {
            super::stacks_are_whole(release, &["-buildmode=pie", "-ldflags=-s -w"]);
        }
    }
}

#[test]
fn a_profile_that_is_off_is_turned_on_only_when_asked_and_always_off_again() {
    let mut plain = Program::stripped(NEWEST, "plain");
    let pid = plain.process.pid();
    let mut daemon = Daemon::start(&pid, &[]);
    let report = daemon.report(&[]);
    assert!(
        !report.complete && report.notices.iter().any(|it| it.contains("--go-heap-profile")),
        "{:?}",
        report.notices
    );
    assert_eq!(plain.rate(), 0);
    daemon.stop();

    let mut daemon = Daemon::start(&pid, &["--go-heap-profile"]);
    assert!(plain.rate() > 0 && daemon.report(&[]).complete);
    daemon.stop();
    assert_eq!(plain.rate(), 0);

    let mut daemon = Daemon::start(&pid, &["--go-heap-profile"]);
    daemon.process.signal(Signal::SIGKILL);
    daemon.process.finish();
    assert!(plain.rate() > 0);
    stdout_of(&mut memtrace(&["detach", "--pid", &pid]));
    assert_eq!(plain.rate(), 0);
}

#[test]
fn a_leak_in_gos_heap_is_one_suspect_and_a_full_cache_is_none() {
    let mut programs = ["leak", "cache"].map(|_| Program::stripped(NEWEST, "plain"));
    let [leak, cache] = programs.each_ref().map(|it| it.process.pid());
    let daemons = [&leak, &cache].map(|pid| Daemon::start(pid, &["--go-heap-profile"]));
    programs.iter_mut().zip(["leak", "cache"]).for_each(|(program, line)| program.ask(line));
    let mut verdict = serde_json::Value::Null;
    wait_until("the leak is named", || {
        verdict = daemons[0].json(&["leaks"]);
        verdict["suspects"] != serde_json::json!([])
    });
    let (suspects, findings) =
        (verdict["suspects"].as_array().unwrap(), verdict["findings"].as_array().unwrap());
    assert!(
        suspects.len() == 1
            && suspects[0]["origin"]["function"] == "main.remember"
            && findings.is_empty(),
        "{verdict:#}"
    );
    assert_eq!(
        daemons[0].json(&["diff", "--since", "15s", "--cum", "--focus", "remember"])["change"]
            .as_i64()
            .map(i64::signum),
        Some(1)
    );

    wait_until("the cache has a verdict", || {
        verdict = daemons[1].json(&["leaks"]);
        verdict["has_verdict"] == true
    });
    assert_eq!(verdict["suspects"], serde_json::json!([]), "{verdict:#}");
}

#[test]
fn no_go_function_is_probed_even_if_it_is_declared_an_allocator() {
    let mut plain = Program::start(NEWEST, "plain", &[]);
    let before = plain.process.code();
    let daemon = Daemon::start(
        &plain.process.pid(),
        &["--allocator", "main.deepen(size) main.mix(pointer)"],
    );
    plain.ask("c");
    assert!(before.live_changes(&plain.process.code()).iter().all(|it| it.path.contains("libc")));
    assert!(
        daemon
            .report(&[])
            .notices
            .iter()
            .any(|it| it.contains("no function that --allocator names"))
    );
}
