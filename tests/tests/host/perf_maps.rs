//! Names for JIT code from the maps that real runtimes write, inside their own `/tmp` and PID namespace.

use std::process::Command;

use memtrace_tests::{Daemon, Running, Source, command, program, stdout_of, wait_until};

use crate::java;

/// Starts a command with an empty `/tmp`, and returns it with its pid on the host.
///
/// The directory `needed` stays visible even if it lies under `/tmp`: the shell enters it before it is
/// covered, and then mounts it in its old place.
fn contained(inner: &Command, needed: &str) -> (Running, String) {
    let script = r#"cd "$0" && mount -t tmpfs none /tmp && mkdir -p "$0" &&
        mount --no-canonicalize --bind . "$0" && cd /tmp && exec "$@""#;
    let mut unshare = command(&["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    unshare.args(["sh", "-c", script, needed]).arg(inner.get_program()).args(inner.get_args());
    let target = java::start(unshare);
    let pid = target.child_pid();
    (target, pid)
}

fn node() -> (Running, String) {
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");
    let script = format!("{sources}/buffers.js");
    let node =
        command(&["node", "--perf-basic-prof", "--interpreted-frames-native-stack", &script]);
    contained(&node, sources)
}

#[test]
fn nodes_map_names_the_function_that_keeps_buffers() {
    let (mut node, pid) = node();
    let daemon = Daemon::exact(&pid);
    let truth = node.step();
    wait_until("the function is named", || {
        let report = daemon.report(&["--focus", "keepBuffers"]);
        (truth.0["keepBuffers"]..truth.0["keepBuffers"] + (1 << 20)).contains(&report.total)
    });
    assert!(daemon.status().contains("named from /tmp/perf-1.map"), "{}", daemon.status());
}

#[test]
fn node_without_a_map_is_told_how_to_write_one_and_then_has_one_suspect_for_one_leak() {
    let script = program("source/buffers.js");
    let mut bare = Running::target(&["node", &script]);
    let daemon = Daemon::exact(&bare.pid());
    bare.step();
    let notices = daemon.report(&[]).notices;
    let options = notices
        .iter()
        .find_map(|it| it.split_once("NODE_OPTIONS="))
        .expect("a hint")
        .1
        .replace('\'', "");

    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");
    let advised = command(&[
        "env",
        &format!("NODE_OPTIONS={options}"),
        "node",
        &format!("{sources}/buffers.js"),
    ]);
    let (mut node, pid) = contained(&advised, sources);
    let daemon = Daemon::start(&pid, &[]);
    node.send("leak");
    let mut suspects = Vec::new();
    wait_until("the leak is named", || {
        suspects = daemon.json(&["leaks"])["suspects"].as_array().unwrap().clone();
        !suspects.is_empty()
    });
    let map = std::fs::read_to_string(format!("/proc/{pid}/root/tmp/perf-1.map")).unwrap();
    let has_tier = |tier| map.contains(&format!("JS:{tier}leakSlowly"));
    assert!(has_tier("~") && (has_tier("*") || has_tier("*'")), "{map}");
    assert!(suspects.len() == 1 && suspects[0]["function"] == "leakSlowly", "{suspects:#?}");
    let report = daemon.report(&[]);
    assert!(report.under("leakSlowly") > report.total / 10 * 9, "{:#?}", report.samples);
    assert!(!report.notices.iter().any(|it| it.contains("NODE_OPTIONS")));
}

#[test]
fn an_unknown_jvm_gets_advice_and_then_names_from_jcmds_map() {
    let flags = ["-Xbatch", "-XX:+PreserveFramePointer", "-XX:-Inline"];
    let (mut jvm, pid) = contained(&java::leaks(17, &flags, &["hot"]), &program("java"));
    let daemon = Daemon::with(&pid, |daemon| {
        daemon
            .args(["--sample", "exact", "--max-overhead", "none"])
            .env("MEMTRACE_DEBUG", "no-vmstructs");
    });
    let truth = jvm.step();
    assert!(daemon.status().contains("-XX:+PreserveFramePointer"), "{}", daemon.status());
    assert_eq!(daemon.report(&[]).under("app.Leaks.jni"), 0);

    stdout_of(&mut command(&[&java::tool(17, "jcmd"), &pid, "Compiler.perfmap"]));
    assert_eq!(daemon.report(&[]).under("app.Leaks.jni"), truth.0["app.Leaks.jni"]);
}

#[test]
fn a_map_that_is_a_fifo_a_link_or_enormous_gets_a_reason() {
    let not_regular = "/tmp/perf-1.map is not used: not a regular file";
    let traps = [
        ("mkfifo perf-1.map", not_regular),
        ("ln -s /etc/passwd perf-1.map", not_regular),
        ("truncate -s 10G perf-1.map", "only its last 64.0 MiB"),
    ];
    for (trap, reason) in traps {
        let (mut node, pid) = node();
        let script = format!("cd /proc/{pid}/root/tmp && rm perf-1.map && {trap}");
        stdout_of(&mut command(&["sh", "-c", &script]));
        let daemon = Daemon::exact(&pid);
        let truth = node.step();
        let report = daemon.report(&[]);
        assert!(report.total >= truth.0["keepBuffers"]);

        assert!(
            report.notices.iter().any(|notice| notice.contains(reason)),
            "{:?}",
            report.notices
        );
    }
}
