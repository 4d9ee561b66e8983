//! Tests that change the machine for good, and so run only in a QEMU guest, after all others.
//!
//! Neither Yama nor lockdown can be lowered again, and under lockdown nothing can be traced. So these
//! run one at a time, in the order of their names.

use std::fs;
use std::process::Command;

use memtrace_tests::{
    Cgroup, Daemon, Running, Scratch, Source, Tree, assert_fails, assert_near, command, memtrace,
    program, status_bytes, stdout_of, text, wait_until,
};

use crate::selectors::assert_limit_is_seen_from_a_pod;

const YAMA: &str = "kernel.yama.ptrace_scope is 3";

fn assert_in_guest() {
    let is_guest = std::env::var_os("MEMTRACE_TEST_GUEST").is_some();
    assert!(
        is_guest,
        "this test changes the machine. Run it with `cargo xtask test --kernels 6.12 hardened::`"
    );
}

fn record(target: &Running, scratch: &Scratch) -> Command {
    memtrace(&["record", "--duration", "1s", "--pid", &target.pid(), "-o", &scratch.path("out")])
}

#[test]
#[ignore = "it makes /host"]
fn first_a_privileged_pods_limit_is_found_through_the_charts_mount() {
    assert_in_guest();
    // With /proc/1 hidden, only the chart's mount is left to find the host's cgroups by.
    assert_limit_is_seen_from_a_pod(
        "mkdir -p /host/sys/fs/cgroup && mount --bind /sys/fs/cgroup /host/sys/fs/cgroup && \
         mount -t tmpfs none /proc/1",
    );
}

#[test]
#[ignore = "it gives the machine swap"]
fn first_too_a_heap_in_swap_is_counted_and_left_there() {
    assert_in_guest();
    stdout_of(&mut command(&[
        "sh",
        "-c",
        "insmod /brd.ko rd_size=131072 && mkswap /dev/ram0 && swapon /dev/ram0",
    ]));
    let cgroup = Cgroup::with_limit("swap", 200 << 20);
    fs::write(cgroup.0.join("memory.swap.max"), "max").unwrap();
    let target =
        Running::target(&cgroup.joining(&[&program("census-glibc"), "full-of-pages", "32"]));
    fs::write(cgroup.0.join("memory.reclaim"), "16M").unwrap();
    let swapped = status_bytes(&target.pid(), "VmSwap");
    let (own, whole) = (Tree::of_pid(&target.pid()), cgroup.explain());
    let scan = stdout_of(&mut memtrace(&[
        "heap",
        "--holders",
        "--format",
        "json",
        "--pid",
        &target.pid(),
    ]));
    let scan: serde_json::Value = serde_json::from_str(&scan).unwrap();
    assert!(scan["has_verdict"] == false && scan["lost_bytes"] == 0, "{scan:#}");
    assert!(
        scan["notices"]
            .to_string()
            .contains("no verdict on what is lost, since some of the process is in swap")
    );
    assert!(swapped > 12 << 20 && status_bytes(&target.pid(), "VmSwap") == swapped);
    [&own, &whole, own.part("malloc")]
        .iter()
        .for_each(|part| assert_near(part.swapped_bytes, swapped, 0.05));
    assert!(
        own.notices.concat().contains("in swap")
            && whole.finding("swap")["bytes"] == whole.swapped_bytes,
        "{own:#?}"
    );
}

#[test]
#[ignore = "it forbids ptrace until the next boot"]
fn second_under_yama_direct_probes_work_and_the_rest_says_why_not() {
    assert_in_guest();
    let start = || Running::target(&[&program("volume-glibc"), "blocks", "10"]);
    let (mut once_gated, mut still_gated, scratch) = (start(), start(), Scratch::default());
    for (target, is_removed) in [(&once_gated, true), (&still_gated, false)] {
        let mut daemon = Daemon::start(&target.pid(), &["--gate"]);
        assert_eq!(daemon.traces()[0]["probes"], "the gate");
        if is_removed {
            daemon.stop();
        }
    }
    fs::write("/proc/sys/kernel/yama/ptrace_scope", "3").unwrap();

    let mut daemon = Daemon::start(&once_gated.pid(), &["--gate"]);
    let truth = once_gated.step();
    daemon.report(&[]).assert_exact(&truth);
    let log = daemon.stop();
    assert!(log.contains("no gate for libc") && log.contains(YAMA), "{log}");
    assert!(!log.contains("keeps its"), "{log}");

    assert!(Tree::of_pid(&once_gated.pid()).notices.concat().contains(YAMA));

    // A breakpoint on one of the gate's jumps would break that jump.
    assert_fails(&mut record(&still_gated, &scratch), 1, &["it has a gate", YAMA]);
    still_gated.step();
    assert!(still_gated.finish().success());

    let file = scratch.path("launched");
    let words = ["record", "--sample=exact", "-o", &file, &program("volume-glibc"), "blocks", "10"];
    let mut launched = Running::start(memtrace(&words));
    launched.read_until(YAMA);
    wait_until("the command's allocator is probed", || {
        text(&file.ask(&["status"]).output().unwrap().stdout).contains("glibc, through")
    });
    let truth = launched.step();
    assert!(launched.finish().success());
    file.report(&[]).assert_exact(&truth);
    assert_fails(&mut memtrace(&["record", "-o", &file, "/missing"]), 125, &["cannot run"]);
    assert!(stdout_of(&mut memtrace(&["doctor"])).contains(YAMA));
}

#[test]
#[ignore = "it locks the kernel down until the next boot"]
fn third_lockdown_is_named_where_it_is_the_cause() {
    assert_in_guest();
    let (target, scratch) =
        (Running::target(&[&program("volume-glibc"), "blocks", "10"]), Scratch::default());
    let security = "/sys/kernel/security";
    stdout_of(&mut command(&["mount", "-t", "securityfs", "none", security]));
    fs::write(format!("{security}/lockdown"), "integrity").unwrap();
    stdout_of(&mut record(&target, &scratch));

    fs::write(format!("{security}/lockdown"), "confidentiality").unwrap();
    let phrases = ["locked down in confidentiality mode", "lockdown=integrity"];
    assert_fails(&mut record(&target, &scratch), 1, &phrases);
    // A container cannot read the mode.
    stdout_of(&mut command(&["umount", security]));
    assert_fails(&mut record(&target, &scratch), 1, &phrases);
}
