//! `--push`, against a receiver with Pyroscope's limits.

use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;

use memtrace_tests::{
    Daemon, PrivateTls, Push, Pyroscope, Running, binary, command, program, wait_until,
};

use crate::daemon::leaking;

const ALLOCATED: &str = "memory:alloc_space:bytes:space:bytes";
const IN_USE: &str = "memory:inuse_space:bytes:space:bytes";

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
        pushes()
            .iter()
            .any(|push| push.totals.get(ALLOCATED) == Some(&0) && push.totals[IN_USE] == bytes)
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

fn pushing(pids: &str, url: &str, adjust: impl FnOnce(&mut Command)) -> Daemon {
    let mut daemon = Daemon::spawn(pids, |daemon| {
        daemon.args(["--sample", "exact", "--max-overhead", "none"]);
        adjust(daemon.args(["--push", url, "--push-interval", "1s"]));
    });
    pids.split(',').for_each(|_| _ = daemon.process.read_until("tracing pid"));
    daemon
}

/// The heap profiles of one process that the server has taken, in the order of their coming.
fn heaps(server: &Pyroscope, target: &Running) -> Vec<Push> {
    let pushes = server.pushes.lock().unwrap().clone().into_iter().map(Result::unwrap);
    pushes.filter(|it| it.labels["pid"] == target.pid() && it.totals.contains_key(IN_USE)).collect()
}

fn wait_for_heap(server: &Pyroscope, target: &Running, bytes: u64) {
    let has_come = || heaps(server, target).iter().any(|push| push.totals[IN_USE] == bytes);
    wait_until("the heap has been pushed", has_come);
}

#[test]
fn profiles_larger_than_the_burst_limit_are_folded_to_a_little_under_it() {
    let server = Pyroscope::start();
    let mut targets = [(); 2].map(|()| Running::target(&[&program("wordy")]));
    let _daemon = pushing(&targets.each_ref().map(Running::pid).join(","), &server.url, |_| {});
    let bytes = targets.each_mut().map(|target| target.step().0["main"]);
    for (target, bytes) in targets.iter().zip(bytes) {
        wait_for_heap(&server, target, bytes);
        let size = heaps(&server, target).last().unwrap().size;
        assert!((1700 << 10..2 << 20).contains(&size), "{size}");
    }
}

#[test]
fn a_429_holds_back_only_its_own_profiles_which_then_come_in_order() {
    let (server, mut refused, mut other) = (Pyroscope::start(), leaking(), leaking());
    *server.refused_pid.lock().unwrap() = Some(refused.pid());
    let mut daemon = pushing(&format!("{},{}", refused.pid(), other.pid()), &server.url, |_| {});
    refused.step();
    let warning = daemon.process.read_until("are held back");
    assert!(warning.contains("429") && warning.contains(&refused.pid()), "{warning}");
    for _ in 0..2 {
        let bytes = other.step().0["many_blocks"];
        wait_for_heap(&server, &other, bytes);
    }
    assert!(heaps(&server, &refused).is_empty());

    let bytes = refused.step().0["many_blocks"];
    *server.refused_pid.lock().unwrap() = None;
    wait_for_heap(&server, &refused, bytes);
    let pushes = heaps(&server, &refused);
    assert_eq!(pushes.iter().map(|push| push.totals[ALLOCATED]).sum::<u64>(), bytes);
    assert!(pushes.is_sorted_by(|earlier, later| earlier.time < later.time));
}

#[test]
fn a_server_with_a_private_authority_is_trusted_once_that_is_named_or_the_systems() {
    let server = Pyroscope::start();
    let tls = PrivateTls::before(&server.url);
    let mut target = leaking();
    let mut daemon = pushing(&target.pid(), &tls.url, |_| {});
    target.step();
    assert!(daemon.process.read_until("cannot push").contains("set SSL_CERT_FILE"));
    assert!(heaps(&server, &target).is_empty());

    let directory = tls.authority.strip_suffix("/ca.crt").unwrap();
    for variable in [("SSL_CERT_FILE", &*tls.authority), ("SSL_CERT_DIR", directory)] {
        let mut target = leaking();
        let _daemon = pushing(&target.pid(), &tls.url, |daemon| _ = daemon.envs([variable]));
        let bytes = target.step().0["many_blocks"];
        wait_for_heap(&server, &target, bytes);
    }

    let mut target = leaking();
    let script = r#"mount --bind "$0" /etc/ssl/certs && exec "$@""#;
    let mut daemon = command(&["unshare", "--mount", "sh", "-c", script, directory]);
    daemon.args([&binary("memtraced"), "--pid", &target.pid(), "--push", &tls.url]);
    daemon.env_remove("SSL_CERT_FILE").env_remove("SSL_CERT_DIR");
    let mut daemon = Daemon::launch(daemon, |daemon| _ = daemon.args(["--push-interval", "1s"]));
    daemon.process.read_until("tracing pid");
    let bytes = target.step().0["many_blocks"];
    wait_for_heap(&server, &target, bytes);
}
