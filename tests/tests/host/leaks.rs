//! Leak verdicts on programs that know whether they leak.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use memtrace_tests::{
    Daemon, Recording, Running, Scratch, Source, assert_fails, command, program, stdout_of, text,
    wait_until,
};
use serde_json::Value;

fn suspects(source: &impl Source) -> Vec<Value> {
    let verdict = source.json(&["leaks"]);
    assert_eq!(verdict["has_verdict"], true, "{verdict}");
    verdict["suspects"].as_array().unwrap().clone()
}

/// Returns the true findings, the false ones, and the leaks that were missed.
fn score(sample: &str, seed: u32) -> [u32; 3] {
    let words = [&*program("workloads"), &seed.to_string(), "48", "25"];
    let recording =
        Recording::with(&["--sample", sample, "--no-gate", "--cpu-hz", "0"], &words, |_| {});
    let (verdict, mut score) = (recording.json(&["leaks"]), [0; 3]);
    assert_eq!(verdict["has_verdict"], true, "{verdict}");
    // Each leak here has a stack, so any finding would be false.
    assert_eq!(verdict["findings"], serde_json::json!([]), "--sample {sample}, seed {seed}");
    let suspects = verdict["suspects"].as_array().unwrap();
    for line in text(&recording.output.stdout).lines() {
        let [_, pid, kind, leaked] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let own: Vec<_> = suspects
            .iter()
            .filter(|suspect| suspect["pid"] == pid.parse::<u64>().unwrap())
            .collect();
        let is_found = leaked != "0" && own.iter().any(|suspect| suspect["function"] == "subject");
        let marks = [
            is_found.into(),
            own.len() as u32 - u32::from(is_found),
            (leaked != "0" && !is_found).into(),
        ];
        if marks[1..] != [0, 0] {
            eprintln!("--sample {sample}, seed {seed}: wrong on {kind}: {own:?}");
        }
        score = [0, 1, 2].map(|index| score[index] + marks[index]);
    }
    score
}

fn assert_precision_and_recall(seeds: std::ops::Range<u32>) {
    let mut sums = [0.0; 3];
    for seed in seeds {
        let runs = ["exact", "16KiB"].map(|sample| thread::spawn(move || score(sample, seed)));
        for score in runs.map(|run| run.join().unwrap()) {
            sums = [0, 1, 2].map(|index| sums[index] + f64::from(score[index]));
        }
    }
    let [found, wrong, missed] = sums;
    eprintln!("{found} leaks found, {missed} missed, and {wrong} false findings");
    assert!(found / (found + wrong) >= 0.95 && found / (found + missed) >= 0.95);
}

#[test]
fn generated_workloads_are_judged_with_95_percent_precision_and_recall() {
    assert_precision_and_recall(1..2);
}

mod slow {
    #[test]
    fn and_so_are_those_of_other_seeds() {
        super::assert_precision_and_recall(100..106);
    }
}

#[test]
fn free_memory_that_keeps_growing_is_a_finding_and_no_suspect() {
    // The two options keep glibc from giving back a peak, which rises by 200 kB/s.
    let script = "
import ctypes, time
libc = ctypes.CDLL(None)
libc.mallopt(-1, 1 << 30), libc.mallopt(-3, 1 << 24)
begun = time.monotonic()
for step in range(230):
    b'x' * (1_000_000 + 20_000 * step)
    time.sleep(max(0, begun + (step + 1) / 10 - time.monotonic()))";
    let recording = Recording::of(&["/usr/bin/python3", "-c", script]);
    let verdict = recording.json(&["leaks"]);
    assert_eq!(verdict["suspects"], serde_json::json!([]));
    let [finding] = &verdict["findings"].as_array().unwrap()[..] else { panic!("{verdict}") };
    assert_eq!(finding["kind"], "malloc_free", "{finding}");
    let speed = finding["bytes_per_second"].as_f64().unwrap();
    assert!((170_000.0..230_000.0).contains(&speed), "{finding}");
}

#[test]
fn a_reference_leak_in_python_is_one_finding_and_fails_a_check() {
    let script = "
import ctypes, json, time
begun = time.monotonic()
for step in range(230):
    json.loads(json.dumps([str(i) * 300 for i in range(30)]))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(bytearray(10000)))
    time.sleep(max(0, begun + (step + 1) / 10 - time.monotonic()))";
    let recording = Recording::of(&["/usr/bin/python3", "-c", script]);
    let suspects = suspects(&recording);
    assert_eq!(suspects.len(), 1, "{suspects:?}");
    assert!(suspects[0]["stack"].to_string().contains("PyByteArray_Resize"), "{suspects:?}");
    assert!((85_000.0..115_000.0).contains(&suspects[0]["bytes_per_second"].as_f64().unwrap()));

    assert!(
        stdout_of(&mut recording.ask(&["leaks", "--fail-above", "1MiB/s"])).contains(['▁', '█'])
    );
    assert_fails(
        &mut recording.ask(&["leaks", "--fail-above", "1MB/min"]),
        1,
        &["--fail-above is"],
    );
    assert_fails(&mut recording.ask(&["leaks", "--since", "5s"]), 0, &["a verdict takes 20s"]);
    assert_fails(
        &mut recording.ask(&["leaks", "--since", "5s", "--fail-above", "1"]),
        1,
        &["no verdict"],
    );
}

#[test]
fn a_buffer_that_realloc_keeps_extending_is_a_leak() {
    let script = "
import os, time
begun = time.monotonic()
def extend(log):
    for step in range(230):
        log += 'x' * 10000
        time.sleep(max(0, begun + (step + 1) / 10 - time.monotonic()))
    os._exit(0)
extend('')";
    let suspects = suspects(&Recording::of(&["/usr/bin/python3", "-c", script]));
    assert!(
        suspects.len() == 1 && suspects[0]["evidence"].to_string().contains("one buffer"),
        "{suspects:?}"
    );
    assert!((85_000.0..115_000.0).contains(&suspects[0]["bytes_per_second"].as_f64().unwrap()));
}

#[test]
fn redis_evicting_at_its_limit_is_cleared() {
    let scratch = Scratch::default();
    let socket = scratch.path("socket");
    let mut server =
        command(&["redis-server", "--port", "0", "--unixsocket", &socket, "--save", ""]);
    server.args(["--maxmemory", "20mb", "--maxmemory-policy", "allkeys-lru"]);
    let mut redis = Running::start(server);
    redis.read_until("eady to accept connections");
    let mut client = BufReader::new(UnixStream::connect(&socket).unwrap());
    let mut set = |keys: std::ops::Range<u32>| {
        for key in keys {
            write!(client.get_mut(), "SET {key} {}\r\n", "x".repeat(10_000)).unwrap();
            client.read_line(&mut String::new()).unwrap();
        }
    };
    // It is full before tracing begins, so for the first seconds every traced block is kept.
    set(0..3000);
    let daemon = Daemon::start(&redis.pid(), &["--gate"]);
    for step in 0..240 {
        set(3000 + step * 20..3020 + step * 20);
        thread::sleep(Duration::from_millis(100));
    }
    assert!(daemon.report(&[]).total > 10 << 20);
    assert_eq!(suspects(&daemon), [] as [Value; 0]);
}

fn functions(verdict: &Value) -> Vec<&str> {
    let suspects = verdict["suspects"].as_array().unwrap().iter();
    suspects.map(|suspect| suspect["function"].as_str().unwrap()).collect()
}

#[test]
fn folded_history_gives_a_verdict_only_if_enough_is_left() {
    let target = Running::target(&[&program("grow-glibc"), "100", "600"]);
    let [scant, enough] =
        ["5s", "22s"].map(|time| Daemon::start(&target.pid(), &["--retain", time]));
    wait_until("the leak is found in what has not been folded", || {
        let verdict = enough.json(&["leaks"]);
        verdict["notices"].to_string().contains("older history has been folded")
            && functions(&verdict) == ["leak_quietly"]
    });
    assert_eq!(stdout_of(&mut scant.ask(&["leaks"])), "No verdict.\n");
    let check = ["leaks", "--fail-above", "1GiB/s"];
    assert_fails(&mut scant.ask(&check), 1, &["has been folded away", "--retain"]);
}

#[test]
fn lost_frees_and_unmaps_make_no_suspect_and_hide_no_leak_that_they_cannot_explain() {
    let mut target = Running::target(&[&program("batches")]);
    let daemon = Daemon::exact(&target.pid());
    target.step();
    daemon.status();
    daemon.process.stopped_during(|| target.step());
    assert!((1..=260).contains(&daemon.report(&[]).lost("frees")));
    target.resume();

    wait_until("only the real leak is named", || {
        let verdict = daemon.json(&["leaks"]);
        let doubt = "frees that were lost could account for the growth under add_to_batch.";
        verdict["notices"].to_string().contains(doubt) && functions(&verdict) == ["leak_blocks"]
    });
    let check = ["leaks", "--focus", "add_to_batch", "--fail-above", "1GiB/s"];
    // So soon after its pause, the batch does not look like a leak at every moment. When it does, it gets no verdict.
    wait_until("the batch alone gets no verdict", || {
        let output = daemon.ask(&check).output().unwrap();
        assert!(!text(&output.stdout).contains("growing by"));
        output.status.code() == Some(1) && text(&output.stderr).contains("no verdict on batches")
    });

    let mapped = ["leaks", "--metric", "mapped_space"];
    let mut notice = String::new();
    wait_until("the mappings get no verdict", || {
        let verdict = daemon.json(&mapped);
        assert_eq!(functions(&verdict), [] as [&str; 0]);
        notice = verdict["notices"][0].as_str().unwrap().to_owned();
        notice.contains("unmaps that were lost") && verdict["has_verdict"] == false
    });
    let advised = [&mapped[..], &["--since", notice.split('\'').nth(1).unwrap()]].concat();
    wait_until("the advice gives a verdict", || functions(&daemon.json(&advised)).len() == 1);
}
