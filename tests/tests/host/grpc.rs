//! The gRPC service, as another project's client sees it.

use memtrace_tests::{Daemon, Running, Scratch, Source, command, program, stdout_of};
use nix::sys::signal::Signal;

use crate::daemon::leaking;

fn grpcurl(daemon: &Daemon, request: &str, method: &str) -> std::process::Command {
    let mut grpcurl = command(&[&program("grpcurl/bin/grpcurl"), "-plaintext"]);
    if !request.is_empty() {
        grpcurl.args(["-d", request]);
    }
    grpcurl.args([&format!("unix://{}", daemon.socket), method]);
    grpcurl
}

#[test]
fn grpcurl_finds_the_services_and_gets_answers() {
    let mut target = leaking();
    let daemon = Daemon::exact(&target.pid());
    target.step();
    for (request, method, expected) in [
        ("", "list", "memtrace.v1.Memtrace"),
        ("", "grpc.health.v1.Health/Check", "SERVING"),
        ("", "memtrace.v1.Memtrace/GetStatus", r#""heapBytes": "1000""#),
        (
            r#"{"since": {"ago_ms": 600000}}"#,
            "memtrace.v1.Memtrace/GetProfile",
            r#""function": "many_blocks""#,
        ),
        ("", "memtrace.v1.Memtrace/GetTimeline", r#""allocatedBytes": "1000""#),
    ] {
        let answer = stdout_of(&mut grpcurl(&daemon, request, method)).replace(":  ", ": ");
        assert!(answer.contains(expected), "{method}: {answer}");
    }
}

#[test]
fn grpcurl_gets_a_recording_of_format_1_as_a_released_client_does_unless_it_asks_for_surveys() {
    let (target, scratch) = (leaking(), Scratch::default());
    let daemon = Daemon::exact(&target.pid());
    for (request, version) in [("{}", "1\n"), (r#"{"with_surveys": true}"#, "2\n")] {
        let piece = stdout_of(&mut grpcurl(&daemon, request, "memtrace.v1.Memtrace/GetRecording"));
        let piece: serde_json::Value = serde_json::from_str(&piece).unwrap();
        let [encoded, file] = ["encoded", "file"].map(|name| scratch.path(name));
        std::fs::write(&encoded, piece["bytes"].as_str().unwrap()).unwrap();
        let script = r#"base64 -d "$0" > "$1" && sqlite3 "$1" 'PRAGMA user_version'"#;
        assert_eq!(stdout_of(&mut command(&["sh", "-c", script, &encoded, &file])), version);
        assert_eq!(file.traces().len(), 1);
    }
}

#[test]
fn grpcurl_watches_changes_and_holds_nothing_up_when_it_stalls() {
    let mut target = Running::target(&[&program("volume-glibc"), "stacks", "40000"]);
    let daemon = Daemon::exact(&target.pid());
    let [mut lively, mut stalled] =
        [(); 2].map(|()| Running::start(grpcurl(&daemon, "", "memtrace.v1.Memtrace/Watch")));
    lively.read_until("volume-glibc");
    stalled.read_until("volume-glibc");
    stalled.signal(Signal::SIGSTOP);
    target.resume();
    lively.read_until("many_stacks");
    drop(lively);
    target.read_until("done");

    // At 120 frames each, these stacks pass the 4 MiB that one message may hold.
    let folded = stdout_of(&mut daemon.ask(&["export"]));
    assert_eq!(
        folded
            .lines()
            .filter(|line| line.contains(";many_stacks;") && line.ends_with(" 10"))
            .count(),
        40_000
    );
}
