//! The daemon's own misfortunes: being killed, a bad disk, a bad store and a bad clock.

use std::fs;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::Duration;

use memtrace_tests::{
    Daemon, Running, Scratch, Source, assert_fails, binary, command, preloading, program,
    wait_until,
};
use nix::sys::signal::Signal;

use crate::daemon::leaking;

/// On a data directory that outlives it.
fn daemon_on(scratch: &Scratch, pid: &str) -> std::process::Command {
    let listen = format!("unix:{}", scratch.path("socket"));
    command(&[
        &binary("memtraced"),
        "--pid",
        pid,
        "--data-dir",
        &scratch.path("data"),
        "--listen",
        &listen,
    ])
}

#[test]
fn a_kill_at_any_moment_loses_at_most_a_tick_and_the_next_daemon_goes_on() {
    let (target, scratch) =
        (Running::target(&[&program("grow-glibc"), "10", "600"]), Scratch::default());
    let data = scratch.path("data");
    for round in 0..8 {
        // While it starts, and then all through a tick.
        let early = Running::start(daemon_on(&scratch, &target.pid()));
        sleep(Duration::from_millis(round * 60));
        drop(early);
        let mut daemon = Running::start(daemon_on(&scratch, &target.pid()));
        daemon.read_until("tracing pid");
        let source = ["--server".to_owned(), format!("unix:{}", scratch.path("socket"))];
        wait_until("it has seen the leak", || source.report(&[]).under("leak_quietly") > 0);
        let seen = source.report(&[]);
        sleep(Duration::from_millis(round * 130));
        drop(daemon);
        let stored = data.report(&["--trace", &seen.traces[0]["id"].to_string()]);
        assert!(stored.total >= seen.total && stored.traces[0]["end"]["reason"] == "lost");
    }
    assert!(
        data.traces().len() >= 8
            && fs::read_dir(&data)
                .unwrap()
                .flatten()
                .all(|file| !file.file_name().to_string_lossy().contains("damaged"))
    );
}

#[test]
fn a_full_disk_is_waited_out_and_loses_nothing() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let (disk, listen) = (scratch.path("disk"), format!("unix:{}", scratch.path("socket")));
    let script = r#"mkdir "$0" && mount -t tmpfs -o size=2m none "$0" && exec "$@""#;
    let mut daemon = command(&[
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        &disk,
        &binary("memtraced"),
        "--pid",
        &target.pid(),
    ]);
    daemon.args(["--data-dir", &disk, "--listen", &listen]);
    let mut daemon = Running::start(daemon);
    daemon.read_until("tracing pid");
    target.step();
    let ballast = format!("/proc/{}/root{disk}/ballast", daemon.pid());
    assert!(fs::write(&ballast, vec![0; 2 << 20]).is_err());
    daemon.read_until("disk is full");
    let truth = target.step();
    fs::remove_file(ballast).unwrap();
    daemon.read_until("has caught up");
    ["--server".to_owned(), listen].report(&[]).assert_exact(&truth);
}

#[test]
fn a_damaged_store_is_set_aside_and_a_newer_or_read_only_one_is_refused() {
    let (target, scratch) = (leaking(), Scratch::default());
    let (data, store) = (scratch.path("data"), scratch.path("data/history.memtrace"));
    let briefly = || {
        let mut daemon = daemon_on(&scratch, &target.pid());
        daemon.args(["--duration", "1s"]);
        daemon
    };
    let overwrite = |offset, bytes: &[u8]| {
        fs::File::options().write(true).open(&store).unwrap().write_all_at(bytes, offset).unwrap()
    };
    assert_fails(&mut briefly(), 0, &["the history is stored"]);
    for offset in [0, 8192] {
        overwrite(offset, &[0x55; 8192]);
        let damaged = fs::read(&store).unwrap();
        assert_fails(&mut data.ask(&["status"]), 1, &["memtrace: "]);
        assert_fails(&mut briefly(), 0, &["the store is damaged", "It is kept as"]);
        assert!(
            fs::read_dir(&data)
                .unwrap()
                .flatten()
                .any(|file| fs::read(file.path()).unwrap() == damaged)
        );
        assert_eq!(data.traces().len(), 1);
    }

    let script = r#"mount --bind -o ro "$0" "$0" && exec "$@""#;
    let mut read_only = command(&["unshare", "--mount", "sh", "-c", script, &data]);
    assert_fails(
        read_only.arg(briefly().get_program()).args(briefly().get_args()),
        1,
        &["Read-only", "--data-dir"],
    );
    // SQLite's `user_version`.
    overwrite(60, &[0, 0, 0, 99]);
    let newer = fs::read(&store).unwrap();
    assert_fails(&mut briefly(), 1, &["format version 99", "newer memtrace"]);
    assert!(fs::read(&store).unwrap() == newer);
}

#[test]
fn when_the_clock_steps_a_new_trace_goes_on() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let mut daemon = Daemon::with(&target.pid(), |daemon| {
        daemon.envs(preloading("clock.so")).env("CLOCK_OFFSET", scratch.path("offset"));
    });
    for (offset, phrase) in [("-3600", "set back by 1h"), ("7200", "set forward by 3h")] {
        target.step();
        fs::write(scratch.path("next"), offset)
            .and_then(|()| fs::rename(scratch.path("next"), scratch.path("offset")))
            .unwrap();
        daemon.process.read_until(phrase);
        daemon.process.read_until("tracing pid");
    }
    target.step();
    assert_eq!(daemon.report(&["--since", "10m"]).total, 1000);
    for trace in ["1", "2"] {
        assert_eq!(daemon.report(&["--trace", trace]).total, 1000);
    }
    daemon.process.signal(Signal::SIGTERM);
    assert!(daemon.process.finish().success());
}
