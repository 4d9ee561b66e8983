//! The daemon's last moments, while its disk hangs. See `programs/stall.c`.

use std::fs;
use std::process::Stdio;

use memtrace_tests::{Daemon, Report, Running, Scratch, Source, preloading, text, wait_until};
use nix::sys::signal::Signal;

use crate::daemon::leaking;

/// A daemon that is stuck in a write to its store, for as long as the file `stall` exists.
fn stalled_daemon(target: &Running, stall: &str) -> Daemon {
    let mut daemon = Daemon::with(&target.pid(), |daemon| {
        daemon.envs(preloading("stall.so")).env("STALL_WHILE", stall);
    });
    // A query makes sure that the trace is in the store.
    assert_eq!(daemon.report(&[]).total, 0);
    fs::write(stall, "").unwrap();
    daemon.process.read_until("stalled");
    daemon
}

#[test]
fn a_query_just_after_the_last_exit_never_gets_a_stale_figure() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let stall = scratch.path("stall");
    let mut daemon = stalled_daemon(&target, &stall);
    let truth = target.step();
    target.finish();
    daemon.process.read_until("exited with status 0");

    let mut export = daemon.ask(&["export", "--format", "json"]);
    let query = export.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    fs::remove_file(stall).unwrap();
    let answer = query.wait_with_output().unwrap();
    if answer.status.success() {
        serde_json::from_slice::<Report>(&answer.stdout).unwrap().assert_exact(&truth);
    } else {
        assert!(!fs::exists(&daemon.socket).unwrap(), "{}", text(&answer.stderr));
    }
    assert!(daemon.process.finish().success());
    daemon.data_dir.report(&[]).assert_exact(&truth);
}

#[test]
fn a_second_sigterm_ends_a_daemon_whose_shutdown_is_stuck() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let mut daemon = stalled_daemon(&target, &scratch.path("stall"));
    daemon.process.signal(Signal::SIGTERM);
    daemon.process.read_until("was detached");
    // A signal that comes just after the first is taken for the same request.
    wait_until("a later signal ends the daemon", || {
        daemon.process.signal(Signal::SIGTERM);
        daemon.process.has_exited()
    });
    assert_eq!(daemon.process.finish().code(), Some(143));
    assert_eq!(daemon.data_dir.traces().len(), 1);
    target.step();
    assert!(target.finish().success());
}
