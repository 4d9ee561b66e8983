//! Real services under load get a leak verdict from `memtraced --pid`, with no option.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::thread;

use memtrace_tests::{Daemon, Running, Scratch, Source, command, program, wait_until};

use crate::java;

fn await_suspect(daemon: &Daemon, function: &str) {
    wait_until(&format!("{function} is the first suspect"), || {
        let output = daemon.ask(&["leaks", "--format", "json"]).output().unwrap();
        let verdict: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        verdict["suspects"][0]["stack"].to_string().contains(function)
    });
    assert!(daemon.traces().len() == 1 && !daemon.report(&[]).in_bursts);
}

#[test]
fn a_busy_redis() {
    let scratch = Scratch::default();
    let socket = scratch.path("socket");
    let start = |words: &[&str]| Running::start(command(words));
    let mut redis = start(&["redis-server", "--port", "0", "--unixsocket", &socket, "--save", ""]);
    redis.read_until("eady to accept connections");
    let _load = start(&[
        "redis-benchmark",
        "-s",
        &socket,
        "-q",
        "-l",
        "-P",
        "16",
        "-c",
        "2",
        "-t",
        "set,get",
    ]);
    let value = "x".repeat(40_000);
    let _leak =
        start(&["redis-cli", "-s", &socket, "-r", "-1", "-i", "0.02", "rpush", "log", &value]);
    let daemon = Daemon::start(&redis.pid(), &[]);
    await_suspect(&daemon, "pushGenericCommand");
    assert!(daemon.status().contains("through the gate"));
}

#[test]
fn a_jvm_with_200_threads() {
    let mut jvm = Running::start(command(&[
        &java::tool(17, "java"),
        "-cp",
        &program("java"),
        "app.Service",
        "4096",
    ]));
    let port: u16 = jvm.read_until("ready").rsplit(' ').next().unwrap().parse().unwrap();
    let mut connection = BufReader::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
    // The load ends with the JVM.
    thread::spawn(move || {
        while connection.get_mut().write_all(b"\n").is_ok()
            && connection.skip_until(b'\n').is_ok_and(|length| length > 0)
        {}
    });
    await_suspect(&Daemon::start(&jvm.pid(), &[]), "app.Service.leak");
    assert!(Daemon::start(&jvm.pid(), &["--gate"]).status().contains("through the gate"));
}
