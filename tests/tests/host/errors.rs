//! Each error names its cause and a remedy.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use memtrace_tests::{
    Daemon, Recording, Running, Scratch, Source, assert_fails, binary, command, memtrace, program,
    text,
};

use crate::daemon::leaking;

pub(crate) fn memtraced(pid: &str, data_dir: &str, socket: &str) -> std::process::Command {
    command(&[
        &binary("memtraced"),
        "--pid",
        pid,
        "--data-dir",
        data_dir,
        "--listen",
        &format!("unix:{socket}"),
    ])
}

#[test]
fn a_pid_that_is_no_process() {
    let scratch = Scratch::default();
    let (data_dir, socket) = (scratch.path("data"), scratch.path("socket"));
    assert_fails(
        &mut memtraced("99999999", &data_dir, &socket),
        1,
        &["no process with pid 99999999", "pgrep"],
    );
    assert_fails(&mut memtraced("nginx", &data_dir, &socket), 2, &["not a process ID"]);

    let target = Running::target(&[&program("spin-glibc"), "1"]);
    let threads = fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap();
    let thread = threads
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .find(|id| *id != target.pid());
    let remedy = format!("Use --pid {}", target.pid());
    assert_fails(
        &mut memtraced(&thread.unwrap(), &data_dir, &socket),
        1,
        &["is a thread", &remedy],
    );
}

#[test]
fn no_privileges() {
    let (target, scratch) = (leaking(), Scratch::default());
    let daemon = scratch.copy(binary("memtraced"), "memtraced");
    fs::set_permissions(scratch.path("."), Permissions::from_mode(0o755)).unwrap();
    assert_fails(
        command(&[&daemon, "--pid", &target.pid()]).uid(60001).gid(60001),
        1,
        &["privileges", "sudo"],
    );
}

#[test]
fn a_kernel_without_btf() {
    let (target, scratch) = (leaking(), Scratch::default());
    let hide = "mount -t tmpfs none /sys/kernel/btf && exec \"$@\"";
    let record =
        [&binary("memtrace"), "record", "--pid", &target.pid(), "-o", &scratch.path("out")];
    assert_fails(
        command(&["unshare", "--mount", "sh", "-c", hide, "sh"]).args(record),
        1,
        &["Linux 6.1", "BTF"],
    );
}

#[test]
fn a_second_daemon_on_one_data_directory_or_socket() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let first = Daemon::exact(&target.pid());
    assert_fails(
        &mut memtraced(&target.pid(), &first.data_dir, &scratch.path("socket")),
        1,
        &["another memtraced", "--data-dir"],
    );
    assert_fails(
        &mut memtraced(&target.pid(), &scratch.path("data"), &first.socket),
        1,
        &["another memtraced", "--listen"],
    );
    let truth = target.step();
    first.report(&[]).assert_exact(&truth);
}

#[test]
fn no_daemon_no_recording_and_bad_usage() {
    let scratch = Scratch::default();
    let missing = scratch.path("missing");
    assert_fails(
        &mut memtrace(&["status", "--server", &format!("unix:{missing}")]),
        1,
        &["no daemon", "memtraced --pid"],
    );
    assert_fails(
        &mut memtrace(&["status", "-i", &missing]),
        1,
        &["cannot read", "Name a recording"],
    );
    assert_fails(
        &mut memtrace(&["status", "-i", &program("names")]),
        1,
        &["not a memtrace recording"],
    );
    assert_fails(&mut memtrace(&["flame", "--since", "10"]), 2, &["ambiguous", "10m"]);
    assert_fails(&mut memtrace(&["record", "--sample", "0", "true"]), 2, &["512KiB"]);
}

#[test]
fn a_process_with_no_visible_allocator_says_so_until_its_debug_file_is_given() {
    let scratch = Scratch::default();
    let stripped = scratch.copy(program("heap-stripped"), "bin/heap-stripped");
    let blind = Recording::of(&[&stripped]);
    assert!(text(&blind.output.stderr).contains("no allocator"));
    assert_fails(&mut blind.ask(&["flame"]), 1, &["no allocator", "--debug-dir", "mapped_space"]);
    assert!(blind.report(&["--metric", "mapped_space"]).total > 0);

    scratch.copy(program("heap-stripped.debug"), "debug/heap-stripped.debug");
    let seeing = Recording::with(
        &["--sample", "exact", "--debug-dir", &scratch.path("debug")],
        &[&stripped],
        |_| {},
    );
    seeing.report(&[]).assert_exact(&seeing.truth);
}

#[test]
fn a_go_program_and_a_stripped_jemalloc_say_what_is_unseen() {
    assert!(Recording::of(&["runc", "--version"]).status().contains("written in Go"));
    let scratch = Scratch::default();
    let stripped = scratch.path("service");
    memtrace_tests::stdout_of(&mut command(&["strip", "-o", &stripped, &program("rust-jemalloc")]));
    let notices = Recording::of(&[&stripped]).report(&[]).notices;
    assert!(notices.iter().any(|notice| notice.contains("jemalloc linked in")), "{notices:?}");
}
