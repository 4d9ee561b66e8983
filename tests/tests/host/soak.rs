//! Half an hour of redis, a JVM, and processes and libraries that come and go, with a client that watches
//! all of it. `cargo xtask soak` runs this.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use memtrace_tests::{
    Daemon, Running, Sandbox, Scratch, Source, descriptor_count, program, quoted, status_bytes,
    stdout_of,
};

use crate::java;

const MINUTES: usize = 30;
/// The load fills this about halfway through.
const MAX_DISK: u64 = 8 << 20;
/// How much the daemon's memory may grow in the quarter of an hour between the two readings that are
/// compared.
const MAX_GROWTH: u64 = 2 << 20;

#[test]
fn memory_and_descriptors_stay_flat_and_the_store_inside_its_limit() {
    let (sandbox, scratch) = (Sandbox::default(), Scratch::default());
    let socket = quoted(&scratch.path("redis"));
    let mut daemon =
        Daemon::selecting(&sandbox, &["--all", "--gate", "--max-disk", &MAX_DISK.to_string()]);
    let jvm = java::leaks(17, &[], &["cold"]);
    let jvm: Vec<_> = std::iter::once(jvm.get_program())
        .chain(jvm.get_args())
        .map(|word| quoted(word.to_str().unwrap()))
        .collect();
    let churn = [
        program("libraries-glibc"),
        "churn".to_owned(),
        scratch.path("."),
        program("small-copy.so"),
    ];
    let _load = [
        format!("redis-server --port 0 --unixsocket {socket} --save '' --maxmemory 30mb --maxmemory-policy allkeys-lru"),
        format!("while sleep 2; do redis-benchmark -s {socket} -q -r 1000000 -d 500 -n 2000 -t set,get; done"),
        format!("while sleep 20; do echo; done | {}", jvm.join(" ")),
        format!("while :; do timeout 2 {} 100 60; for i in 1 2 3 4 5; do ls /; done; done", quoted(&program("grow-glibc"))),
        // At this rate the daemon's cache of unused libraries is full before the first reading that counts.
        format!("while sleep 1; do echo; done | {} 1", churn.map(|word| quoted(&word)).join(" ")),
    ]
    .map(|line| Running::start(sandbox.command(&["sh", "-c", &format!("exec >/dev/null; {line}")])));

    let mut watcher = Running::start(daemon.ask(&["watch"]));

    let pid = daemon.process.child_pid();
    let (mut readings, mut inspector) = (Vec::new(), None);
    for minute in 1..=MINUTES {
        let mut least = [u64::MAX; 2];
        for _ in 0..12 {
            sleep(Duration::from_secs(5));
            let descriptors = descriptor_count(&pid) as u64;
            least = [least[0].min(status_bytes(&pid, "RssAnon")), least[1].min(descriptors)];
        }
        stdout_of(&mut daemon.ask(&["flame", "--since", "10m"]));
        let disk: u64 = fs::read_dir(&daemon.data_dir)
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap().len())
            .sum();
        eprintln!(
            "minute {minute}: {} MB, {} descriptors, {} MB on disk",
            least[0] / 1_000_000,
            least[1],
            disk / 1_000_000
        );
        assert!(disk <= MAX_DISK);
        assert!(!watcher.has_exited(), "{}", watcher.read_to_end());
        readings.push(least);
        if minute == MINUTES / 6 {
            inspector = Some(Daemon::start(&pid, &["--gate", "--cpu-hz", "0"]));
        }
    }
    let leaks = inspector.unwrap();
    eprintln!("memtraced, traced by itself:\n{}", stdout_of(&mut leaks.ask(&["leaks"])));
    stdout_of(&mut leaks.ask(&["leaks", "--fail-above", "10MB/h"]));

    let [warm, last] = [&readings[MINUTES / 3..MINUTES / 2], &readings[MINUTES * 5 / 6..]];
    let figure = |readings: &[[u64; 2]], index: usize| {
        readings.iter().map(|reading| reading[index]).sum::<u64>() / readings.len() as u64
    };
    assert!(figure(last, 0) < figure(warm, 0) + MAX_GROWTH, "the memory grows");
    assert!(figure(last, 1) <= figure(warm, 1) + 10, "the descriptors grow");
    assert!(daemon.report(&["--name", "libraries-glibc"]).under("in_copy") > 0);
    assert!(daemon.report(&["--name", "java"]).under("app.Leaks.deflater") > 0);
    drop(sandbox);
    daemon.process.finish();
}
