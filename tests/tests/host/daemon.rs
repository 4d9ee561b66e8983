//! The daemon's life, and the reports made from it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use memtrace_tests::{
    Daemon, Running, Scratch, Source, assert_fails, binary, command, program, stdout_of, wait_until,
};
use nix::sys::signal::Signal;

pub(crate) fn leaking() -> Running {
    Running::target(&[&program("volume-glibc"), "blocks", "10"])
}

/// Waits until the next second has begun, and the daemon knows. Returns that second.
fn next_second(daemon: &Daemon) -> String {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let next = now() + 1;
    wait_until("the next second", || now() >= next);
    daemon.status();
    format!("@{next}")
}

#[test]
fn a_window_selects_by_when_memory_was_allocated() {
    let mut target = leaking();
    let daemon = Daemon::exact(&target.pid());
    target.step();
    let between = next_second(&daemon);
    target.step();
    target.step();
    let after = next_second(&daemon);
    let total = |selection: &[&str]| daemon.report(selection).total;
    assert_eq!(total(&["--since", "10m"]), 3000);
    assert_eq!(total(&["--since", &between]), 2000);
    assert_eq!([total(&["--until", &between]), total(&["--at", &between])], [1000, 1000]);
    assert_eq!([total(&["--at", "peak"]), total(&["--since", &after])], [3000, 0]);
    assert!(stdout_of(&mut daemon.ask(&["flame", "--since", &after])).contains("0 B, exact"));
    assert_fails(
        &mut daemon.ask(&["flame", "--until", "1h"]),
        1,
        &["no selected trace covers", "trace 1: volume-glibc"],
    );
}

#[test]
fn a_flamegraph_and_folded_stacks_name_the_leak() {
    let mut target = leaking();
    let daemon = Daemon::exact(&target.pid());
    target.step();
    let folded = stdout_of(&mut daemon.ask(&["export", "--format", "folded"]));
    assert!(
        folded.starts_with("volume-glibc;_start;") && folded.ends_with(";main;many_blocks 1000\n"),
        "{folded}"
    );
    let svg = stdout_of(&mut daemon.ask(&["flame", "--since", "10m"]));
    let subtitle = format!("volume-glibc (pid {})", target.pid());
    assert!(
        svg.contains("many_blocks (1,000 bytes")
            && svg.contains(&subtitle)
            && svg.contains("1000 B, exact")
    );
    assert_ne!(
        stdout_of(&mut daemon.ask(&["flame", "--reverse"])).find("many_blocks"),
        svg.find("many_blocks")
    );
    let status = daemon.status();
    assert!(
        status.contains("+1000 B in 10 blocks, exact") && status.contains("probe hits"),
        "{status}"
    );
}

#[test]
fn when_its_target_is_killed_the_daemon_stores_that_moment_and_exits() {
    let mut target = leaking();
    let mut daemon = Daemon::exact(&target.pid());
    let truth = target.step();
    target.signal(Signal::SIGKILL);
    daemon.process.read_until(&format!("memtrace flame -i {}", daemon.data_dir));
    assert!(daemon.process.finish().success() && !Path::new(&daemon.socket).exists());
    let report = daemon.data_dir.report(&["--since", "10m"]);
    report.assert_exact(&truth);
    assert!(report.notices.iter().any(|notice| notice.contains("killed by signal 9")));
}

#[test]
fn a_stopped_or_killed_daemon_leaves_the_target_running_and_the_history_readable() {
    for (signal, reason) in [(Signal::SIGTERM, "detached"), (Signal::SIGKILL, "lost")] {
        let mut target = leaking();
        let mut daemon = Daemon::exact(&target.pid());
        let truth = target.step();
        daemon.status();
        daemon.process.signal(signal);
        daemon.process.finish();
        target.step();
        let report = daemon.data_dir.report(&[]);
        report.assert_exact(&truth);
        assert_eq!(report.traces[0]["end"]["reason"], reason);
    }
}

#[test]
fn options_can_come_from_the_environment() {
    let target = leaking();
    let mut daemon = Daemon::with(&target.pid(), |daemon| {
        _ = daemon.env("MEMTRACED_DURATION", "1s").env("MEMTRACED_NO_CHILDREN", "1")
    });
    assert!(daemon.process.finish().success());
    assert!(daemon.data_dir.status().contains("was detached"));
}

#[test]
fn whoever_ran_sudo_can_read_and_nobody_else_can() {
    let mut target = leaking();
    let mut daemon = Daemon::with(&target.pid(), |daemon| {
        _ = daemon.env("SUDO_UID", "60001").env("SUDO_GID", "60001")
    });
    target.step();
    let scratch = Scratch::default();
    let client = scratch.copy(binary("memtrace"), "memtrace");
    for file in [&client, &daemon.socket] {
        fs::set_permissions(Path::new(file).parent().unwrap(), Permissions::from_mode(0o755))
            .unwrap();
    }
    let check = |source: [String; 2]| {
        let export = |user| {
            let mut export = command(&[&client, "export"]);
            export.args(&source).uid(user).gid(user);
            export
        };
        assert!(stdout_of(&mut export(60001)).contains("many_blocks 1000"));
        assert_fails(&mut export(60002), 1, &["Use sudo"]);
    };
    check(daemon.options());
    check(daemon.data_dir.options());
    target.finish();
    daemon.process.finish();
    check(daemon.data_dir.options());
}
