//! Debian's own programs: stripped, and built without frame pointers.

use memtrace_tests::{Daemon, Recording, Running, Scratch, Source, command, stdout_of};

fn assert_stacks_reach_the_entry(words: &[&str]) {
    let report = Recording::of(words).report(&["--metric", "alloc_space"]);
    let from_main = report.samples.iter().filter(|sample| {
        sample.stack.get(1).is_some_and(|name| name.starts_with("__libc_start_main"))
    });
    let share = from_main.map(|sample| sample.value).sum::<u64>() as f64 / report.total as f64;
    eprintln!("{}: {share} of {} bytes", words[0], report.total);
    assert!(
        report.total > 5_000_000 && share >= 0.99 && report.whole_share() >= 0.999,
        "{share}: {:?}",
        report.notices
    );
}

#[test]
fn sqlite3() {
    let script = "create table t as with recursive n(i) as (select 1 union all select i + 1 from n where i < 50000)
        select i, hex(randomblob(30)) as s from n; create index x on t(s); select count(*) from t";
    assert_stacks_reach_the_entry(&["sqlite3", ":memory:", script]);
}

#[test]
fn python3() {
    let script = "import json, decimal\nfor i in range(50): json.loads(json.dumps([{'k': str(j) * 200} for j in range(300)]))";
    assert_stacks_reach_the_entry(&["/usr/bin/python3", "-c", script]);
}

#[test]
fn perl() {
    assert_stacks_reach_the_entry(&[
        "/usr/bin/perl",
        "-MPOSIX",
        "-e",
        "$h{$_} = [($_) x 5] for 1..30000; @k = sort keys %h",
    ]);
}

#[test]
fn redis_grows_as_much_as_it_says_it_does() {
    let scratch = Scratch::default();
    let socket = scratch.path("socket");
    let options =
        ["--port", "0", "--unixsocket", &socket, "--save", "", "--enable-debug-command", "yes"];
    let mut redis = Running::start(command(&[&["redis-server"], &options[..]].concat()));
    redis.read_until("eady to accept connections");
    let ask = |words: &[&str]| stdout_of(command(&["redis-cli", "-s", &socket]).args(words));
    let used = || {
        ask(&["info", "memory"])
            .lines()
            .find_map(|line| line.strip_prefix("used_memory:")?.parse::<f64>().ok())
            .unwrap()
    };

    let (before, daemon) = (used(), Daemon::start(&redis.pid(), &["--max-overhead", "none"]));
    ask(&["debug", "populate", "100000", "key", "1000"]);
    let (growth, report) = (used() - before, daemon.report(&[]));
    eprintln!("redis: {} of {growth}", report.total);
    assert!(
        growth > 100e6 && (report.total as f64 / growth - 1.0).abs() < 0.15,
        "{} of {growth}",
        report.total
    );
    assert!(report.whole_share() > 0.999 && report.under("debugCommand") > report.total / 10 * 9);
}
