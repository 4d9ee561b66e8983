//! Large answers and large debug files, in a daemon whose cgroup has too little memory for all of them.

use std::fs::File;
use std::process::{Command, Stdio};

use memtrace_tests::{
    Cgroup, Daemon, Running, Scratch, Source, assert_fails, command, http, program, status_bytes,
    stdout_of, text, wait_until,
};

use crate::names::assert_fully_named;

/// A daemon that knows 40,000 stacks of 120 frames, and may take only so much more memory.
struct Crowded {
    daemon: Daemon,
    bytes: u64,
    pprof_url: String,
    _target: Running,
    _cgroup: Cgroup,
}

impl Crowded {
    fn with_limit(name: &str, limit: u64) -> Self {
        let cgroup = Cgroup::with_limit(name, limit);
        let mut target = Running::target(&[&program("volume-glibc"), "stacks", "40000"]);
        let address = format!("127.0.0.1:{}", http::free_port());
        let exact = ["--sample", "exact", "--max-overhead", "none"];
        let options = [&exact[..], &["--http", &address, "--no-auth"]].concat();
        let daemon = Daemon::start(&target.pid(), &options);
        let bytes = target.step().0["many_stacks"];
        // A query waits until all stacks are stored. Memory from before the move is not charged.
        daemon.status();
        cgroup.add(&daemon.process.pid());
        let pprof_url = format!("http://{address}/debug/pprof/heap");
        Self { daemon, bytes, pprof_url, _target: target, _cgroup: cgroup }
    }
}

/// The sum of all stacks in folded text.
fn total(folded: &str) -> u64 {
    folded.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum()
}

#[test]
fn large_queries_at_once_are_all_answered_and_one_past_the_limit_is_refused() {
    let Crowded { daemon, bytes, pprof_url, .. } = &Crowded::with_limit("queries", 64 << 20);
    let start =
        |mut query: Command| query.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let queries = [(); 4].map(|()| start(daemon.ask(&["top", "--format", "json"])));
    for query in queries {
        let output = query.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", text(&output.stderr));
        let top: serde_json::Value = serde_json::from_str(&text(&output.stdout)).unwrap();
        assert_eq!(top["total"], *bytes);
    }

    let scratch = Scratch::default();
    let (file, remedies) = (scratch.path("out"), ["24.0 MiB", "--since", "-i"]);
    for format in ["pprof", "recording"] {
        let export = ["export", "--format", format, "-o", &file];
        assert_fails(&mut daemon.ask(&export), 1, &remedies);
        stdout_of(&mut daemon.data_dir.ask(&export));
    }
    assert_eq!(total(&stdout_of(&mut file.ask(&["export"]))), *bytes);
    let (status, problem) = http::get(pprof_url, None);
    assert!(status == 400 && problem.contains(remedies[0]), "{status} {problem}");
}

/// A copy of the program `names` whose DWARF is this many MiB larger once it is inflated.
fn with_large_dwarf(scratch: &Scratch, name: &str, mib: u64) -> String {
    let (zeros, path) = (scratch.path("zeros"), scratch.path(name));
    File::create(&zeros).unwrap().set_len(mib << 20).unwrap();
    // DWARF 5 has no use for this section, but it is inflated all the same.
    let section = format!(".debug_ranges={zeros}");
    stdout_of(&mut command(&["objcopy", "--add-section", &section, &program("names"), &path]));
    stdout_of(&mut command(&["objcopy", "--compress-debug-sections", &path]));
    path
}

#[test]
fn debug_files_that_do_not_fit_together_take_turns_and_are_freed_with_their_processes() {
    let (scratch, cgroup) = (Scratch::default(), Cgroup::with_limit("debug-files", 128 << 20));
    let first = with_large_dwarf(&scratch, "service", 24);
    let copies = (0..8).map(|index| scratch.copy(&first, &format!("service-{index}")));
    let mut targets: Vec<_> = copies.map(|copy| Running::target(&[&copy])).collect();
    let bystander = Running::target(&[&program("names")]);
    let daemon = Daemon::exact(&bystander.pid());
    cgroup.add(&daemon.process.pid());
    for target in &targets {
        stdout_of(&mut daemon.ask(&["start", "--pid", &target.pid()]));
    }
    let anonymous = || status_bytes(&daemon.process.pid(), "RssAnon");
    let before = anonymous();

    let truths: Vec<_> = targets.iter_mut().map(Running::step).collect();
    for (target, truth) in targets.iter().zip(&truths) {
        assert_fully_named(&daemon.report(&["--pid", &target.pid()]), truth);
    }
    drop(targets);
    wait_until("the memory is given back", || anonymous() < before + (16 << 20));
}

#[test]
fn a_debug_file_past_the_allowance_gives_names_without_lines_and_the_trace_says_so() {
    let (scratch, cgroup) = (Scratch::default(), Cgroup::with_limit("debug-file", 128 << 20));
    let mut target = Running::target(&[&with_large_dwarf(&scratch, "service", 160)]);
    let daemon = Daemon::exact(&target.pid());
    cgroup.add(&daemon.process.pid());
    target.step();
    let report = daemon.report(&[]);
    let sample = report.samples.iter().find(|sample| sample.value == 1000).unwrap();
    assert!(sample.passes_through(&["main", "shop::restock"]), "{:?}", sample.stack);
    assert!(sample.frames.last().unwrap()["line"].is_null());
    let phrases = ["frames in service lack source lines", "32.0 MiB", "Raise that limit"];
    let tells = |notice: &String| phrases.iter().all(|phrase| notice.contains(phrase));
    assert!(report.notices.iter().any(tells), "{:?}", report.notices);
}

mod slow {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_stalled_client_loses_its_large_answer_to_the_next_query() {
        let Crowded { daemon, bytes, .. } = &mut Crowded::with_limit("stalled", 256 << 20);
        let (socket, method) =
            (format!("unix://{}", daemon.socket), "memtrace.v1.Memtrace/GetHeapProfiles");
        let mut grpcurl =
            command(&[&program("grpcurl/bin/grpcurl"), "-plaintext", &socket, method]);
        let mut stalled = grpcurl.stdout(Stdio::piped()).spawn().unwrap();
        // Its answer has begun, and nobody reads the rest of what it prints.
        stalled.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let top = daemon.ask(&["top", "--format", "json"]).output();
        stalled.kill().and_then(|()| stalled.wait()).unwrap();
        let top: serde_json::Value = serde_json::from_slice(&top.unwrap().stdout).unwrap();
        assert_eq!(top["total"], *bytes);
        daemon.process.read_until("a client is too slow");
    }
}
