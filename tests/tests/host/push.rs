//! `--push`, against a receiver with Pyroscope's limits.

use std::sync::atomic::Ordering::SeqCst;

use memtrace_tests::{Daemon, Pyroscope, Running, program, wait_until};

const ALLOCATED: &str = "memory:alloc_space:bytes:space:bytes";

#[test]
fn an_outage_loses_nothing_and_a_large_profile_is_folded_to_fit() {
    let server = Pyroscope::start();
    server.is_down.store(true, SeqCst);
    let mut target = Running::target(&[&program("volume-glibc"), "stacks", "20000"]);
    let _daemon = Daemon::with(&target.pid(), |daemon| {
        daemon.args([
            "--sample",
            "exact",
            "--max-overhead",
            "none",
            "--cpu-hz",
            "199",
            "--push",
            &server.url,
            "--push-interval",
            "2s",
        ]);
        daemon.args(["--push-tenant", "shop", "--push-header", "Authorization: Bearer secret"]);
    });
    let bytes = target.step().0["many_stacks"];
    wait_until("a push has failed", || server.turned_away.load(SeqCst));
    server.is_down.store(false, SeqCst);

    let pushes =
        || server.pushes.lock().unwrap().iter().cloned().map(Result::unwrap).collect::<Vec<_>>();
    wait_until("it has caught up", || {
        pushes().iter().any(|push| {
            push.totals.get(ALLOCATED) == Some(&0)
                && push.totals["memory:inuse_space:bytes:space:bytes"] == bytes
        })
    });
    let pushes = pushes();
    assert_eq!(pushes.iter().filter_map(|push| push.totals.get(ALLOCATED)).sum::<u64>(), bytes);
    assert!(
        pushes
            .iter()
            .any(|push| push.totals.contains_key("process_cpu:cpu:nanoseconds:cpu:nanoseconds"))
    );
    for push in pushes {
        assert_eq!(
            [&push.headers["x-scope-orgid"], &push.headers["authorization"]],
            ["shop", "Bearer secret"]
        );
        assert_eq!(
            [&push.labels["service_name"], &push.labels["__delta__"]],
            ["volume-glibc", "false"]
        );
    }
}
