//! Processes chosen by rules, inside a PID namespace, and their OOM kills.

use memtrace_tests::{
    Cgroup, Daemon, Sandbox, Scratch, Source, binary, program, quoted, stdout_of, wait_until,
};

#[test]
fn all_takes_present_and_future_processes_but_no_excluded_or_brief_one() {
    let (sandbox, scratch) = (Sandbox::default(), Scratch::default());
    let start =
        |name| sandbox.target(&[&scratch.copy(program("volume-glibc"), name), "blocks", "10"]);
    let (mut present, _excluded) = (start("present"), start("excluded"));
    let mut daemon = Daemon::selecting(&sandbox, &["--all", "--exclude-name", "{exclu*,sh,sleep}"]);
    stdout_of(&mut sandbox.command(&["sh", "-c", "for i in 1 2 3 4 5; do /bin/true; done"]));
    let mut future = start("future");
    daemon.process.read_until("(future)");
    for (target, name) in [(&mut present, "present"), (&mut future, "future")] {
        let truth = target.step();
        daemon.report(&["--name", name]).assert_exact(&truth);
    }
    let names: Vec<_> = daemon.traces().iter().map(|trace| trace["name"].clone()).collect();
    // Under emulation, one of the five may not be brief.
    assert!(
        !names.contains(&"excluded".into())
            && names.iter().filter(|&name| name == "true").count() < 2,
        "{names:?}"
    );
}

#[test]
fn a_process_moved_into_a_cgroup_is_traced_up_to_its_oom_kill() {
    let cgroup = Cgroup::with_limit("oom", 40 << 20);
    let sandbox = Sandbox::default();
    let mut target = sandbox.target(&[&program("volume-glibc"), "blocks", "10"]);
    let mut daemon = Daemon::selecting(
        &sandbox,
        &["--cgroup", cgroup.0.to_str().unwrap(), "--max-overhead", "none"],
    );
    assert!(daemon.traces().is_empty());
    cgroup.add(&target.child_pid());
    daemon.process.read_until("(volume-glibc)");
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
    target.finish();

    // It joins before it grows, by exec.
    let script = format!(
        "echo $$ > {}/cgroup.procs; exec {} 2000 600",
        cgroup.0.display(),
        quoted(&program("grow-glibc"))
    );
    let _doomed = sandbox.target(&["sh", "-c", &script]);
    daemon.process.read_until("was OOM-killed");
    let report = daemon.report(&["--name", "grow-glibc"]);
    assert!(
        report.under("leak_quietly") > 4 << 20 && report.traces[0]["end"]["reason"] == "oom_killed"
    );
    wait_until("status lists the death", || {
        daemon
            .status()
            .split_once("Recent deaths:")
            .is_some_and(|(_, deaths)| deaths.contains("was OOM-killed, holding"))
    });
}

/// The daemon has a cgroup namespace of its own, and runs `mounts` before the host's cgroups are hidden
/// from it. The target has the host's cgroups in its root, as a privileged pod does.
pub(crate) fn assert_limit_is_seen_from_a_pod(mounts: &str) {
    let (daemons, targets) =
        (Cgroup::with_limit("daemon-pod", 1 << 30), Cgroup::with_limit("privileged", 24 << 20));
    let sandbox = Sandbox::default();
    let join = r#"echo $$ > "$0/cgroup.procs" && exec "$@""#;
    let [daemons_path, targets_path] = [&daemons, &targets].map(|it| it.0.to_str().unwrap());
    let grow = program("grow-glibc");
    let mut target = sandbox.target(&["sh", "-c", join, targets_path, &grow, "100000", "0.2"]);
    target.read_until("done");

    let hide = format!(r#"{mounts} && mount -t tmpfs none /sys/fs/cgroup && exec "$0" "$@""#);
    let mut pod = sandbox.command(&["sh", "-c", join, daemons_path, "/usr/bin/unshare"]);
    pod.args(["--cgroup", "--mount", "sh", "-c", &hide, &binary("memtraced")]);
    let mut daemon = Daemon::launch(pod, |it| _ = it.args(["--name=grow-glibc", "--when-growing"]));
    // It no longer grows, so only its nearness to the limit can have it traced.
    daemon.process.read_until("(grow-glibc)");
    wait_until("status shows the limit", || daemon.status().contains("limit 24.0 MiB"));
}

#[test]
fn a_privileged_pods_limit_is_found_from_another_pod() {
    assert_limit_is_seen_from_a_pod("true");
}
