//! Surveys through a daemon: stored, fresh, after a kill, and in a store of the first format.

use std::fs;

use memtrace_tests::{
    Cgroup, Daemon, Running, Sandbox, Scratch, Source, Tree, assert_fails, assert_near, command,
    http, memtrace, program, stdout_of, wait_until,
};
use nix::sys::signal::Signal;

const MIB: u64 = 1 << 20;

fn has_survey(source: &impl Source, selection: &[&str]) -> Option<Tree> {
    let output = source.ask(&["explain", "--format", "json"]).args(selection).output().unwrap();
    let tree =
        output.status.success().then(|| Tree::parse(&memtrace_tests::text(&output.stdout)))?;
    (!tree.notices.concat().contains("there is no survey")).then_some(tree)
}

#[test]
fn a_reader_gets_stored_surveys_and_fresh_ones_are_limited() {
    let (scratch, target) =
        (Scratch::default(), Running::target(&[&program("census-glibc"), "peak", "32"]));
    let ([port, http_port], token) = ([(); 2].map(|()| http::free_port()), scratch.path("token"));
    fs::write(&token, "a-token-for-reading-only").unwrap();
    let (address, http_address) = (format!("127.0.0.1:{port}"), format!("127.0.0.1:{http_port}"));
    let daemon = Daemon::start(
        &target.pid(),
        &["--listen", &address, "--token-file", &token, "--http", &http_address],
    );
    let selection = ["--pid", &*target.pid()].map(str::to_owned);
    let reader = ["--server".to_owned(), address];
    let mut stored = None;
    wait_until("there is a census", || {
        stored = has_survey(&reader, &["--token-file", &token, &selection[0], &selection[1]]);
        stored.as_ref().is_some_and(|tree| tree.total("malloc_free") > 0)
    });
    let (stored, own) = (stored.unwrap(), Tree::of_pid(&target.pid()));
    assert!(stored.notices[0].contains("takes root on the Unix socket, or the control token"));
    assert_eq!(stored.part("malloc_free").size_bytes, own.part("malloc_free").size_bytes);

    let fresh = || Tree::from(daemon.ask(&["explain"]).args(&selection));
    assert!(fresh().notices.is_empty() && fresh().part("malloc").traced_bytes.is_some());
    wait_until("the limit is reached", || fresh().notices.concat().contains("limited in rate"));

    let (_, metrics) =
        http::get(&format!("http://{http_address}/metrics"), Some("a-token-for-reading-only"));
    let free = metrics.lines().find(|line| {
        line.starts_with("memtrace_part_bytes{") && line.contains(r#"part="malloc_free""#)
    });
    assert_eq!(free.unwrap().rsplit(' ').next().unwrap().parse(), Ok(own.total("malloc_free")));

    let copy = scratch.path("copy.memtrace");
    stdout_of(&mut daemon.ask(&["export", "--format", "recording", "-o", &copy]));
    assert_eq!(
        Tree::from(&mut copy.ask(&["explain"])).total("malloc_free"),
        own.total("malloc_free")
    );
}

/// Fills a cgroup of this size with `growing.cpp`'s `kind`, under a daemon with these options.
fn fill(kind: &str, limit: u64, options: &[&str], check: impl FnOnce(&mut Daemon, &str)) {
    let (cgroup, directory) =
        (Cgroup::with_limit(kind, limit), tempfile::tempdir_in("/dev/shm").unwrap());
    let (sandbox, path) = (Sandbox::default(), cgroup.0.to_str().unwrap());
    let mut daemon = Daemon::selecting(&sandbox, &[&["--cgroup", path], options].concat());
    let growing = program("growing");
    let mut target = sandbox.target(&cgroup.joining(&[
        &growing,
        "leaking",
        "600",
        directory.path().to_str().unwrap(),
        kind,
    ]));
    target.resume();
    check(&mut daemon, path);
}

#[test]
fn files_that_nobody_holds_open_wake_a_trace_are_judged_and_are_in_the_post_mortem() {
    fill("closed_files", 32 * MIB, &["--when-growing"], |daemon, path| {
        daemon.process.read_until("(closed_files)");
        // Nearness to the limit would have it traced too, but only from 26 MiB on.
        assert!(Tree::from(&mut daemon.ask(&["explain", "--cgroup", path])).bytes < 24 * MIB);
        daemon.process.read_until("was OOM-killed");
        wait_until("the cgroup has ended", || {
            has_survey(daemon, &["--previous"]).is_some_and(|it| it.kind == "cgroup")
        });
        let tree = has_survey(daemon, &["--previous"]).unwrap();
        assert_near(tree.total("shared_memory"), 30 * MIB, 0.1);
        assert!(
            tree.subject["end"]["reason"] == "oom_killed"
                && tree.finding("shared_file")["name"].to_string().contains("/dev/shm/")
        );
        let change = has_survey(daemon, &["--previous", "--since", "20s"])
            .unwrap()
            .part("shared_memory")
            .change_bytes;
        assert_near(change.unwrap() as u64, 20 * 640 * 1024, 0.3);
        let verdict = daemon.json(&["leaks", "--previous"]);
        assert!(
            verdict["findings"].as_array().unwrap().len() == 1
                && verdict["findings"][0]["kind"] == "shared_memory",
            "{verdict:#}"
        );
        assert!(!daemon.status().contains("holding 0 B"), "{}", daemon.status());
    });
}

#[test]
fn a_cgroup_that_was_only_watched_has_its_parts_after_a_kill() {
    let (cgroup, sandbox) = (Cgroup::with_limit("watched", 64 * MIB), Sandbox::default());
    let daemon =
        Daemon::selecting(&sandbox, &["--cgroup", cgroup.0.to_str().unwrap(), "--when-growing"]);
    let script = "
import os
os.write(os.memfd_create('cache'), bytes(20 << 20)); print('ready', flush=True); input(); b'x' * (1 << 30)";
    let mut target = sandbox.target(&cgroup.joining(&["/usr/bin/python3", "-c", script]));
    wait_until("it has been surveyed", || {
        has_survey(&daemon, &["--at", "0s"]).is_some_and(|it| it.total("shared_memory") > 19 * MIB)
    });
    target.resume();
    wait_until("the kill is noticed", || has_survey(&daemon, &["--previous"]).is_some());
    let tree = has_survey(&daemon, &["--previous"]).unwrap();
    assert!(tree.subject["end"]["reason"] == "oom_killed" && daemon.traces().is_empty());
    assert_near(tree.named("memfd:cache").bytes, 20 * MIB, 0.05);
}

#[test]
fn the_kernels_memory_is_judged() {
    fill("pipes", 256 * MIB, &[], |daemon, _| {
        daemon.process.read_until("(pipes)");
        wait_until("it is a finding", || {
            daemon.json(&["leaks"])["findings"][0]["kind"] == "kernel"
        });
    });
}

#[test]
fn page_cache_is_no_leak_and_goes_when_it_is_dropped() {
    let (cgroup, directory) =
        (Cgroup::with_limit("cache", 512 * MIB), tempfile::tempdir_in(program(".")).unwrap());
    let mut target = Running::target(&cgroup.joining(&[
        &program("growing"),
        "leaking",
        "600",
        directory.path().to_str().unwrap(),
        "file",
    ]));
    let daemon = Daemon::start(&target.pid(), &[]);
    target.resume();
    wait_until("there is a verdict", || {
        let verdict = daemon.json(&["leaks"]);
        verdict["has_verdict"] == true && verdict["growth"]["cache_bytes"].as_u64() > Some(12 * MIB)
    });
    assert!(
        stdout_of(&mut daemon.ask(&["leaks", "--fail-above", "1B/s"]))
            .contains("page cache, which the kernel can reclaim")
    );
    target.stopped_during(|| {
        fs::File::open(directory.path().join("spill")).unwrap().sync_all().unwrap();
        let tree = cgroup.explain();
        let promised = tree.finding("cache")["returnable_bytes"].as_u64().unwrap();
        // Version 2 fails the write if it finds a little less than it was asked for.
        let _ = fs::write(cgroup.0.join("memory.force_empty"), "0")
            .or_else(|_| fs::write(cgroup.0.join("memory.reclaim"), promised.to_string()));
        assert_near(tree.bytes - cgroup.charge(), promised, 0.1);
    });
}

#[test]
fn a_store_of_format_1_is_migrated_by_a_daemon_and_never_by_a_reader() {
    let scratch = Scratch::default();
    let released = concat!(env!("CARGO_MANIFEST_DIR"), "/released/format-1.memtrace");
    let (store, data_dir) = (scratch.copy(released, "data/history.memtrace"), scratch.path("data"));
    let version = || stdout_of(&mut command(&["sqlite3", &store, "PRAGMA user_version"]));
    let tree = Tree::from(&mut store.ask(&["explain"]));
    assert!(tree.notices.concat().contains("older memtrace") && tree.bytes > 18 * MIB);
    assert_eq!(fs::read(&store).unwrap(), fs::read(released).unwrap());
    assert_fails(&mut store.ask(&["explain", "--cgroup", "/a"]), 1, &["no stored survey"]);

    let (old, target) =
        (store.report(&[]).total, Running::target(&[&program("census-glibc"), "peak", "8"]));
    let socket = format!("unix:{}", scratch.path("socket"));
    let options = [
        "--pid",
        &*target.pid(),
        "--data-dir",
        &data_dir,
        "--listen",
        &socket,
        "--retain",
        "36500d",
    ]
    .map(str::to_owned);
    let mut daemon = command(&[&memtrace_tests::binary("memtraced")]);
    daemon.args(options);
    let mut daemon = Running::start(daemon);
    daemon.read_until("tracing pid");
    wait_until("there is a survey", || has_survey(&data_dir, &["--pid", &target.pid()]).is_some());
    daemon.signal(Signal::SIGKILL);
    daemon.finish();
    // The migration is at the start of the log. A kill at any moment leaves some first part of that.
    let log = fs::read(format!("{store}-wal")).unwrap();
    for length in (1..log.len().min(64 << 10)).step_by(3000) {
        let copy = scratch.copy(&store, &format!("{length}/history.memtrace"));
        fs::write(format!("{copy}-wal"), &log[..length]).unwrap();
        assert_eq!(copy.report(&["--trace", "1"]).total, old);
    }
    assert_eq!(data_dir.report(&["--trace", "1"]).total, old);
    stdout_of(&mut memtrace(&["explain", "-i", &data_dir, "--pid", &target.pid()]));
    assert_eq!(version(), "2\n");
}

#[test]
fn a_daemon_that_exits_with_its_killed_process_leaves_the_post_mortem() {
    let cgroup = Cgroup::with_limit("sudden", 64 * MIB);
    let script = "kept = b'x' * (30 << 20); print('ready', flush=True); input(); b'x' * (1 << 30)";
    let mut target = Running::target(&cgroup.joining(&["/usr/bin/python3", "-c", script]));
    let mut daemon = Daemon::start(&target.pid(), &[]);
    wait_until("the heap is in the cgroup's survey", || {
        has_survey(&daemon, &["--at", "0s"])
            .is_some_and(|it| it.kind == "cgroup" && it.total("malloc_in_use") > 30 * MIB)
    });
    target.resume();
    daemon.process.read_to_end();
    let text = stdout_of(&mut daemon.data_dir.ask(&["explain", "--previous"]));
    assert!(
        text.contains("The OOM killer struck")
            && text.contains("of a 64.0 MiB limit")
            && text.contains("in use"),
        "{text}"
    );
}
