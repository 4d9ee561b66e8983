//! `leaks` with no option, on one growing program of each kind, and on its steady twin.

use memtrace_tests::{
    Daemon, Recording, Running, Source, assert_fails, assert_near, program, stdout_of, wait_until,
};
use serde_json::Value;

use crate::java;

const SECONDS: u64 = 26;

/// Each kind of `growing.cpp`, with the kind of its one suspect or finding, and a phrase of what that says.
const KINDS: [(&str, &str, &str); 12] = [
    ("heap", "heap", "frees almost nothing"),
    ("vector", "heap", "replaced by a larger one"),
    ("table", "heap", "replaced by a larger one"),
    ("backlog", "malloc_in_use", "backlog holds the most"),
    ("mapping", "mapping", "never unmaps"),
    ("threads", "mapping", "never joined"),
    ("file", "shared_memory", "/spill"),
    ("memfd", "shared_memory", "memfd:spill"),
    ("arenas", "malloc_free", "MALLOC_ARENA_MAX"),
    ("workers", "process", "processes named workers"),
    ("apr", "pool", "APR's pools"),
    ("protobuf", "pool", "protobuf's arenas"),
];

fn record(mode: &str) -> Recording {
    let (directory, growing, seconds) =
        (tempfile::tempdir_in("/dev/shm").unwrap(), program("growing"), SECONDS.to_string());
    let words = [
        &[&*growing, mode, &seconds, directory.path().to_str().unwrap()][..],
        &KINDS.map(|kind| kind.0),
    ]
    .concat();
    Recording::with(&[], &words, |record| _ = record.env("MALLOC_ARENA_MAX", "64"))
}

fn entries(verdict: &Value) -> Vec<&Value> {
    ["suspects", "findings"].iter().flat_map(|list| verdict[list].as_array().unwrap()).collect()
}

#[test]
fn each_kind_of_growth_is_one_entry_with_its_rate() {
    let recording = record("leaking");
    let all = recording.json(&["leaks"]);
    assert_eq!(entries(&all).len(), KINDS.len(), "{all:#}");
    for (name, kind, phrase) in KINDS {
        let verdict = recording.json(&["leaks", "--name", name]);
        let [entry] = entries(&verdict)[..] else { panic!("{name}: {verdict:#}") };
        assert!(entry["kind"] == kind && entry.to_string().contains(phrase), "{name}: {entry:#}");
        let (grown, rate) = (recording.truth.0[name], entry["bytes_per_second"].as_f64().unwrap());
        match name {
            "threads" => assert_near(entry["threads"].as_u64().unwrap(), grown, 0.05),
            // These grow in steps, so the rate depends on where the trace ends.
            "vector" | "table" => assert_near(rate as u64 * SECONDS, grown, 0.5),
            _ => assert_near(rate as u64 * SECONDS, grown, 0.25),
        }
        let growth = &verdict["growth"];
        let explained =
            growth["explained_bytes"].as_u64().unwrap() + growth["found_bytes"].as_u64().unwrap();
        assert!(explained as f64 > 0.6 * growth["bytes"].as_f64().unwrap(), "{name}: {growth:#}");
        if entry["origin"].is_object() {
            assert!(
                entry["origin"]["function"] == name && entry["origin"]["line"].is_u64(),
                "{entry:#}"
            );
        }
    }
    assert!(stdout_of(&mut recording.ask(&["leaks"])).contains("the memory has grown by"));
    let check = |rate| recording.ask(&["leaks", "--name", "memfd", "--fail-above", rate]);
    assert_fails(&mut check("100KiB/s"), 1, &["suspects and findings grow by"]);
    stdout_of(&mut check("1MiB/s"));
}

#[test]
fn the_steady_twin_of_each_kind_passes() {
    let text = stdout_of(&mut record("steady").ask(&["leaks", "--fail-above", "1B/s"]));
    assert!(text.starts_with("No leak found: nothing keeps growing.\n"), "{text}");
}

/// Waits until the daemon gives one entry for the process, which has these phrases.
fn assert_one_entry(daemon: &Daemon, pid: &str, phrases: &[&str]) {
    wait_until(&format!("one entry has {phrases:?}"), || {
        let verdict = daemon.json(&["leaks", "--pid", pid]);
        matches!(entries(&verdict)[..], [entry] if phrases.iter().all(|it| entry.to_string().contains(it)))
    });
}

#[test]
fn one_bug_in_a_jvm_is_one_entry() {
    let classes = format!(
        "{}:/usr/share/java/netty-buffer.jar:/usr/share/java/netty-common.jar",
        program("java")
    );
    let jvm =
        |bug| Running::target(&[&java::tool(17, "java"), "-cp", &classes, "app.Growing", bug]);
    let cases: [(Running, &[&str]); 4] = [
        (jvm("gzip"), &[r#""kind":"heap""#, r#""origin":{"#, "Growing.forgetsToClose"]),
        (jvm("netty"), &[r#""kind":"pool""#, "may not be the one that holds the memory"]),
        (jvm("threads"), &["threads that still run", "Growing.forgetsToShutDown"]),
        (jvm("heap"), &[r#""kind":"java_heap""#]),
    ];
    let pids: Vec<String> = cases.iter().map(|(target, _)| target.pid()).collect();
    let mut daemon = Daemon::spawn(&pids.join(","), |_| {});
    daemon.process.read_until(&format!("tracing pid {}", pids[3]));
    cases.iter().for_each(|(target, phrases)| assert_one_entry(&daemon, &target.pid(), phrases));
}
