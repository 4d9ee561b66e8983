//! memtrace saves work and memory where it can, and loses nothing by that.

use std::fs;

use memtrace_tests::{Daemon, Running, Source, program, stdout_of, wait_until};
use serde_json::Value;

fn has_large_table(daemon: &Daemon) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", daemon.process.pid())).unwrap();
    let mut infos = descriptors.flat_map(|entry| fs::read_to_string(entry.unwrap().path()));
    infos.any(|info| info.contains("max_entries:\t1048576"))
}

#[test]
fn the_table_of_blocks_is_enlarged_before_a_lone_trace_fills_it() {
    let mut target = Running::target(&[&program("volume-glibc"), "blocks", "500"]);
    let daemon = Daemon::start(&target.pid(), &["--no-gate", "--max-overhead", "none"]);
    let mut held = target.step().0["many_blocks"];
    assert!(daemon.report(&[]).total == held && !has_large_table(&daemon));
    wait_until("the table has been enlarged", || {
        held = target.step().0["many_blocks"];
        has_large_table(&daemon)
    });
    let report = daemon.report(&[]);
    assert!(report.losses.is_empty(), "{:?}", report.notices);
    assert!(report.total.abs_diff(held) <= 3 * report.margin.unwrap_or(0), "{held}");
}

/// The end of the last tick of a process that is in the store. Reading the file wakes no trace.
fn stored_until(daemon: &Daemon, pid: &str) -> u64 {
    let status = stdout_of(&mut daemon.data_dir.ask(&["status", "--format", "json"]));
    let status: Value = serde_json::from_str(&status).unwrap();
    let mut traces = status["traces"].as_array().into_iter().flatten();
    let own = traces.find(|it| it["trace"]["pid"].as_u64() == pid.parse().ok());
    own.and_then(|it| it["totals"]["end"].as_u64()).unwrap_or(0)
}

#[test]
fn an_idle_process_in_a_crowd_is_stored_in_batches_and_a_query_still_sees_all_of_it() {
    let idle = || Running::target(&[&program("volume-glibc"), "blocks", "10"]);
    let mut crowd: Vec<Running> = (0..10).map(|_| idle()).collect();
    let mut busy = Running::target(&[&program("volume-glibc"), "system-calls", "100000000000"]);
    let pids: Vec<String> = crowd.iter().chain([&busy]).map(Running::pid).collect();
    let mut daemon = Daemon::spawn(&pids.join(","), |_| {});
    daemon.process.read_until(&format!("tracing pid {}", busy.pid()));
    busy.resume();
    wait_until("the idle process is behind the busy one", || {
        let busy_until = stored_until(&daemon, &busy.pid());
        (1..busy_until.saturating_sub(3)).contains(&stored_until(&daemon, &pids[0]))
    });

    let (busy_until, truth) = (stored_until(&daemon, &busy.pid()), crowd[0].step());
    daemon.report(&["--pid", &pids[0]]).assert_exact(&truth);
    assert!(stored_until(&daemon, &pids[0]) >= busy_until);

    let mut watch = Running::start(daemon.ask(&["watch", "--pid", &pids[0]]));
    watch.read_until(&pids[0]);
    let start = stored_until(&daemon, &busy.pid());
    let mut ends = std::collections::BTreeSet::new();
    wait_until("the watched process has been stored in three seconds out of eight", || {
        let end = stored_until(&daemon, &pids[0]);
        ends.extend((end > start).then_some(end % 8));
        ends.len() >= 3
    });
}

#[test]
fn a_gate_makes_system_calls_where_the_kernel_offers_that() {
    let has_trampoline = |pid: &str| {
        fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("[uprobes-trampoline]")
    };
    let mut target = Running::target(&[&program("volume-glibc"), "sizes", "100000"]);
    let daemon = Daemon::start(&target.pid(), &["--gate"]);
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
    assert_eq!(has_trampoline(&target.pid()), has_trampoline(&daemon.process.pid()));
}
