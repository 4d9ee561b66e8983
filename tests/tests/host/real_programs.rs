//! Programs as Debian and conda-forge ship them: mostly stripped, and built without frame pointers.

use memtrace_tests::{
    Daemon, Recording, Report, Running, Scratch, Source, command, program, stdout_of,
};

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

/// Asserts that the heap has grown by what the program says, through the probes that `option` asks for.
#[track_caller]
fn assert_agrees(daemon: &Daemon, option: &str, allocator: &str, growth: f64) -> Report {
    let (report, trace) = (daemon.report(&[]), &daemon.traces()[0]);
    eprintln!("{} {option}: {} of {growth}", trace["name"], report.total);
    assert!(trace["allocators"].as_array().unwrap().contains(&allocator.into()), "{trace}");
    assert!(report.complete && (trace["probes"] == "the gate") == (option == "--gate"), "{trace}");
    let error = report.total as f64 / growth - 1.0;
    assert!(growth > 100e6 && error.abs() < 0.15, "{} of {growth}", report.total);
    report
}

/// The interval is fixed, so that each estimate rests on thousands of samples.
fn trace(process: &Running, option: &str) -> Daemon {
    Daemon::start(&process.pid(), &[option, "--sample=16KiB", "--max-overhead=none"])
}

fn assert_redis_agrees(server: &str) {
    for option in ["--no-gate", "--gate"] {
        let scratch = Scratch::default();
        let socket = scratch.path("socket");
        let options =
            ["--port", "0", "--unixsocket", &socket, "--save", "", "--enable-debug-command", "yes"];
        let mut redis = Running::start(command(&[&[server], &options[..]].concat()));
        redis.read_until("eady to accept connections");
        let ask = |words: &[&str]| stdout_of(command(&["redis-cli", "-s", &socket]).args(words));
        let used = || {
            let info = ask(&["info", "memory"]);
            info.lines()
                .find_map(|line| line.strip_prefix("used_memory:")?.parse::<f64>().ok())
                .unwrap()
        };
        let (before, daemon) = (used(), trace(&redis, option));
        ask(&["debug", "populate", "100000", "key", "990"]);
        let report = assert_agrees(&daemon, option, "jemalloc", used() - before);
        assert!(
            report.whole_share() > 0.999 && report.under("debugCommand") > report.total / 10 * 9
        );
    }
}

#[test]
fn redis_grows_as_much_as_it_says_it_does() {
    assert_redis_agrees("redis-server");
}

#[test]
fn redis_8_grows_as_much_as_it_says_it_does() {
    assert_redis_agrees(&program("redis-server-8/bin/redis-server"));
}

#[test]
fn duckdb_grows_as_much_as_it_says_it_does() {
    for option in ["--no-gate", "--gate"] {
        let mut duckdb =
            Running::start(command(&[&program("duckdb-cli/bin/duckdb"), "-list", "-noheader"]));
        let used_after = |duckdb: &mut Running, statement: &str| {
            duckdb.send(&format!(
                "{statement}; select 'used ' || sum(memory_usage_bytes) from duckdb_memory();"
            ));
            duckdb.read_until("used ")["used ".len()..].parse::<f64>().unwrap()
        };
        let before =
            used_after(&mut duckdb, "set threads = 1; create table t(a bigint, b varchar)");
        let daemon = trace(&duckdb, option);
        let fill = "insert into t select range, repeat('x', 100) || range from range(1000000)";
        assert_agrees(&daemon, option, "jemalloc", used_after(&mut duckdb, fill) - before);
    }
}

mod slow {
    use super::*;

    #[test]
    fn mongodb_8_grows_as_much_as_it_says_it_does() {
        for option in ["--no-gate", "--gate"] {
            let scratch = Scratch::default();
            let (socket, data) = (scratch.path("mongodb.sock"), scratch.path("data"));
            std::fs::create_dir(&data).unwrap();
            let server = program("mongodb-8/bin/mongod");
            let mut mongod = Running::start(command(&[
                &server,
                "--dbpath",
                &data,
                "--bind_ip",
                &socket,
                "--nounixsocket",
            ]));
            mongod.read_until("Waiting for connections");
            let used_after = |documents: &str| {
                let script = "import sys, pymongo, urllib.parse\n\
                    db = pymongo.MongoClient('mongodb://' + urllib.parse.quote_plus(sys.argv[1])).test\n\
                    for _ in range(int(sys.argv[2]) // 100): db.t.insert_many([{'x': 'y' * 8000} for _ in range(100)])\n\
                    print(db.command('serverStatus')['tcmalloc']['generic']['current_allocated_bytes'])";
                let python = program("pymongo/bin/python3");
                stdout_of(&mut command(&[&python, "-c", script, &socket, documents]))
                    .trim()
                    .parse::<f64>()
                    .unwrap()
            };
            let (before, daemon) = (used_after("100"), trace(&mongod, option));
            assert_agrees(&daemon, option, "Google's tcmalloc", used_after("20000") - before);
        }
    }
}
