//! `record` leaves a command as it would be without it.

use std::fs;

use memtrace_tests::{Recording, Running, Scratch, Source, assert_fails, memtrace, program, text};
use nix::sys::signal::Signal;

use crate::daemon::leaking;

#[test]
fn the_commands_status_is_passed_on_and_our_own_failure_is_125() {
    let scratch = Scratch::default();
    let file = scratch.path("out");
    let record = |words: &[&str]| memtrace(&[&["record", "-o", &file, "--"], words].concat());
    assert_fails(&mut record(&["sh", "-c", "exit 7"]), 7, &["memtrace flame -i"]);
    assert_fails(&mut record(&["sh", "-c", "kill -40 $$"]), 128 + 40, &[]);
    assert_fails(&mut record(&["/no/such/program"]), 125, &["cannot run `/no/such/program`"]);
    assert!(file.status().contains("killed by signal 40"), "the last recording is kept");
    assert_fails(
        &mut memtrace(&["record", "-o", "/no/such/directory", "true"]),
        125,
        &["cannot write"],
    );
    assert_fails(&mut file.ask(&["flame", "-o", &file]), 1, &["is a recording"]);
}

#[test]
fn the_command_runs_as_whoever_ran_sudo_with_its_own_streams_and_signals() {
    let script = "id -u; cat; grep -E 'SigBlk|SigIgn' /proc/self/status";
    let scratch = Scratch::default();
    fs::write(scratch.path("input"), "typed\n").unwrap();
    let recording = Recording::with(&[], &["sh", "-c", script], |record| {
        record
            .env("SUDO_UID", "60001")
            .env("SUDO_GID", "60001")
            .stdin(fs::File::open(scratch.path("input")).unwrap());
    });
    let untraced = memtrace_tests::stdout_of(&mut memtrace_tests::command(&["sh", "-c", script]));
    assert_eq!(text(&recording.output.stdout), untraced.replacen("0\n", "60001\ntyped\n", 1));
    assert_eq!(
        text(&Recording::with(&["--user", "nobody"], &["id", "-un"], |_| {}).output.stdout),
        "nobody\n"
    );
}

#[test]
fn the_command_runs_on_if_memtrace_is_killed() {
    let scratch = Scratch::default();
    let mut record =
        Running::start(memtrace(&["record", "-o", &scratch.path("out"), &program("heap-glibc")]));
    record.read_until("ready");
    record.signal(Signal::SIGKILL);
    assert_eq!(record.step().0["by_calloc"], 231);
}

#[test]
fn a_running_process_is_recorded_until_ctrl_c_into_a_file_named_for_it() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let mut record = memtrace(&["record", "--pid", &target.pid()]);
    record.current_dir(scratch.path("."));
    let mut record = Running::start(record);
    record.read_until("tracing pid");
    let truth = target.step();
    record.signal(Signal::SIGINT);
    assert!(record.finish().success());
    scratch
        .path(&format!("volume-glibc-{}.memtrace", target.pid()))
        .report(&[])
        .assert_exact(&truth);
    assert_eq!(fs::read_dir(scratch.path(".")).unwrap().count(), 1);
}
