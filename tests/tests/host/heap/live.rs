//! No live block is called lost, however fast the process changes its heap.

use memtrace_tests::{Running, Sandbox, Scratch, binary, command, program, stdout_of};
use serde_json::Value;

use super::{group, holder, items, number, scan};
use crate::postgresql;

const SCANS: usize = 3;

#[test]
fn only_the_true_leak_is_lost_beside_a_structure_that_changes_flat_out() {
    for allocator in ["glibc", "jemalloc"] {
        for structure in ["queue", "lru", "replace", "permute", "stack", "copy", "grow", "scratch"]
        {
            let target = Running::target(&[&program(&format!("moving-{allocator}")), structure]);
            let scan = scan(&target.pid(), &["--holders"]);
            // Only the lost blocks have 200 bytes.
            let leaked =
                items(&scan["groups"]).filter(|it| (200..=224).contains(&number(&it["size"])));
            let leaked: u64 = leaked.map(|group| number(&group["lost_blocks"])).sum();
            assert_eq!(scan["lost_blocks"], leaked, "{structure} on {allocator}: {scan:#}");
            assert!((990..=1000).contains(&leaked), "{structure} on {allocator}: {scan:#}");
        }
    }
}

#[test]
fn a_list_that_grows_at_its_head_during_the_scan_has_its_holder() {
    let target = Running::target(&[&program("moving-glibc"), "grow"]);
    let scan = scan(&target.pid(), &["--holders"]);
    assert!(number(&holder(&scan, "owner")["blocks"]) > 300_000, "{scan:#}");
}

/// A real program may have lost a few blocks as it started. `at_rest` is a scan of it before its load began.
fn assert_no_more_is_lost(at_rest: &Value, scan: impl Fn() -> Value) -> Value {
    assert!(number(&at_rest["lost_bytes"]) < number(&at_rest["bytes"]) / 100, "{at_rest:#}");
    let scans: Vec<Value> = (0..SCANS).map(|_| scan()).collect();
    for scan in &scans {
        assert!(
            number(&scan["lost_blocks"]) <= number(&at_rest["lost_blocks"]),
            "{at_rest:#}\n{scan:#}"
        );
    }
    scans.into_iter().rfind(|scan| scan["has_verdict"] == true).expect("no scan has a verdict")
}

fn assert_redis(server: &str) {
    let (scratch, options) = (Scratch::default(), ["--port", "0", "--save", "", "--unixsocket"]);
    let socket = scratch.path("socket");
    let mut redis = Running::start(command(&[&[server], &options[..], &[&socket]].concat()));
    redis.read_until("eady to accept connections");
    let load = |options: &[&str]| {
        let kinds = "set,lpush,rpop,sadd,spop,hset,zadd,zpopmin";
        command(
            &[
                &["redis-benchmark", "-s", &socket, "-r", "50000", "-P", "16", "-q", "-t", kinds],
                options,
            ]
            .concat(),
        )
    };
    stdout_of(&mut load(&["-n", "100000"]));
    let at_rest = scan(&redis.pid(), &["--holders"]);
    let _load = Running::start(load(&["-n", "20000", "-l"]));
    let busy = assert_no_more_is_lost(&at_rest, || scan(&redis.pid(), &["--holders"]));
    assert!(
        number(&busy["lost_blocks"]) == 0 && number(&busy["holders"][0]["blocks"]) > 30_000,
        "{busy:#}"
    );
}

#[test]
fn nothing_is_lost_in_redis_under_load() {
    assert_redis("redis-server");
}

#[test]
fn nothing_is_lost_in_redis_8_under_load() {
    assert_redis(&program("redis-server-8/bin/redis-server"));
}

#[test]
fn nothing_is_lost_in_postgresql_under_load() {
    let (sandbox, scratch) = (Sandbox::default(), Scratch::default());
    let (_server, mut client) = postgresql::start(&sandbox, &scratch);
    let work = "perform count(distinct md5(i::text)) from t where i % 7 = 0; execute 'prepare p as select 1'; deallocate p;";
    client.send(&format!(
        "create table t as select generate_series(1, 50000) i; do $$ begin {work} end $$; select 'pid ' || pg_backend_pid();"
    ));
    let backend = client.read_until("pid ")[4..].to_owned();
    let scan = || {
        let heap = binary("memtrace");
        let mut heap =
            sandbox.command(&[&heap, "heap", "--holders", "--format", "json", "--pid", &backend]);
        serde_json::from_str::<Value>(&stdout_of(&mut heap)).unwrap()
    };
    let at_rest = scan();
    client.send(&format!(
        "do $$ begin raise notice 'busy'; for round in 1..100000 loop {work} end loop; end $$;"
    ));
    client.read_until("busy");
    let busy = assert_no_more_is_lost(&at_rest, scan);
    assert!(number(&busy["held_bytes"]) > 1 << 20, "{busy:#}");
}

const CHURN: &str = "
import collections, json, sys, threading
queue, table = collections.deque(), {}
def work(rounds):
    for number in range(rounds):
        queue.append([number, 'x' * (number % 900)])
        table[number % 40000] = json.loads(json.dumps({'id': number, 'tags': [str(number)] * 3}))
        if len(queue) > 30000: queue.popleft()
work(50000)
print('ready', flush=True)
sys.stdin.readline()
for _ in range(2): threading.Thread(target=work, args=(10**9,)).start()
print('done', flush=True)";

#[test]
fn nothing_is_lost_in_python_under_load() {
    let mut python = Running::target(&["/usr/bin/python3", "-c", CHURN]);
    let at_rest = super::scan_at_rest(&python);
    python.step();
    let busy = assert_no_more_is_lost(&at_rest, || scan(&python.pid(), &["--holders"]));
    assert_eq!(group(&busy, "type", "dict")["lost_blocks"], 0);
}
