//! memtrace with no more than the Helm chart gives it, and under a container runtime's seccomp filter.

use std::os::unix::net::UnixListener;
use std::process::Command;

use memtrace_tests::{Daemon, Running, Scratch, Source, assert_fails, binary, command, program};
use nix::libc::{ENOSYS, EPERM, SYS_bpf, SYS_perf_event_open, c_long};

use crate::daemon::leaking;
use crate::java;

const CHARTS_CAPABILITIES: &str =
    "--bounding-set=-all,+bpf,+perfmon,+sys_ptrace,+checkpoint_restore,+dac_override";

/// A daemon for `pid` that runs under `wrapper`, with the chart's capabilities.
fn confined(wrapper: &[&str], pid: &str) -> Command {
    let daemon = ["setpriv", CHARTS_CAPABILITIES, &binary("memtraced"), "--pid", pid];
    command(&[wrapper, &daemon].concat())
}

fn denied(call: c_long, error: i32, pid: &str) -> Command {
    confined(&[&program("denying"), &call.to_string(), &error.to_string()], pid)
}

fn assert_refuses(mut daemon: Command, phrases: &[&str]) {
    let scratch = Scratch::default();
    daemon.args(["--data-dir", &scratch.path("data")]);
    assert_fails(daemon.arg(format!("--listen=unix:{}", scratch.path("socket"))), 1, phrases);
}

#[test]
fn a_seccomp_filter_that_denies_bpf_is_named() {
    let target = leaking();
    for error in [EPERM, ENOSYS] {
        let phrases = ["seccomp filter denies the system call `bpf`", "sysAdmin: true"];
        assert_refuses(denied(SYS_bpf, error, &target.pid()), &phrases);
    }
}

#[test]
fn a_seccomp_filter_that_denies_perf_events_costs_only_the_cpu_samples() {
    let mut target = leaking();
    let mut daemon = Daemon::launch(denied(SYS_perf_event_open, EPERM, &target.pid()), |_| {});
    let warning = daemon.process.read_until("its CPU time is not sampled");
    assert!(warning.contains("seccomp filter denies the system call `perf_event_open`"));
    assert!(!warning.contains("paranoid"), "{warning}");
    daemon.process.read_until("tracing pid");
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
}

#[test]
fn a_process_without_its_first_thread_says_which_capability_it_takes() {
    let mut target = Running::target(&[&program("life-glibc"), "main-thread-leaves"]);
    let phrases = ["its first thread has exited", "CAP_SYS_ADMIN", "sysAdmin: true"];
    let mut daemon = Daemon::launch(confined(&[], &target.pid()), |_| {});
    daemon.process.read_until("tracing pid");
    target.step();
    let warning = daemon.process.read_until(phrases[0]);
    assert!(phrases.iter().all(|phrase| warning.contains(phrase)), "{warning}");
    daemon.stop();
    assert_refuses(confined(&[], &target.pid()), &phrases);
}

/// Yama refuses that file too. A socket stands in its place here, since nobody can open one.
#[test]
fn a_jvm_whose_memory_cannot_be_opened_keeps_its_native_frames() {
    let (mut jvm, scratch) = (java::start(java::leaks(17, &[], &["cold"])), Scratch::default());
    let (socket, pid) = (scratch.path("socket"), jvm.pid());
    let _listener = UnixListener::bind(&socket).unwrap();
    let script = r#"mount --bind "$0" "/proc/$3/mem" && exec "$@" --sample=exact --no-gate"#;
    let words = ["unshare", "--mount", "sh", "-c", script, &socket, &binary("memtraced")];
    let mut daemon = Daemon::launch(command(&[&words[..], &["--pid", &pid]].concat()), |_| {});
    daemon.process.read_until("it gets no Java frames");
    let truth = jvm.step();
    let report = daemon.report(&[]);
    let in_libjvm = report.samples.iter().filter(|sample| sample.has("Unsafe_AllocateMemory0"));
    assert!(in_libjvm.map(|sample| sample.value).sum::<u64>() >= truth.0["app.Leaks.unsafeMemory"]);
}
