//! Real programs that were never traced: next to nothing of them is unexplained.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use memtrace_tests::{
    Daemon, Running, Sandbox, Scratch, Source, Tree, assert_near, binary, command, program,
    status_bytes, stdout_of, wait_until,
};

use crate::{java, postgresql};

const MIB: u64 = 1 << 20;

fn assert_redis(server: &str) {
    let scratch = Scratch::default();
    let socket = scratch.path("socket");
    let mut redis = Running::start(command(&[
        server,
        "--port",
        "0",
        "--unixsocket",
        &socket,
        "--save",
        "",
        "--enable-debug-command",
        "yes",
    ]));
    redis.read_until("eady to accept connections");
    let mut client = BufReader::new(UnixStream::connect(&socket).unwrap());
    let mut ask = |request: &str| {
        write!(client.get_mut(), "{request}\r\nECHO end\r\n").unwrap();
        (&mut client)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| line != "end")
            .collect::<Vec<_>>()
    };
    ask("DEBUG POPULATE 200000 key 200");
    ask(
        r#"EVAL "for i = 0, 199999 do if i % 4 > 0 then redis.call('del', 'key:' .. i) end end" 0"#,
    );
    // It refreshes these figures ten times a second, and lets go of its old table meanwhile.
    wait_until("the census agrees with redis", || {
        let info = ask("INFO memory");
        let allocated: u64 = info
            .iter()
            .find_map(|line| line.strip_prefix("allocator_allocated:"))
            .unwrap()
            .parse()
            .unwrap();
        let tree = Tree::of_pid(&redis.pid());
        tree.part("malloc_in_use").size_bytes.abs_diff(allocated) < allocated * 3 / 100
    });
    let tree = Tree::of_pid(&redis.pid());
    tree.assert_explained();
    assert!(tree.finding("holes")["remedy"].to_string().contains("activedefrag"));
}

#[test]
fn redis_is_explained() {
    assert_redis("redis-server");
}

#[test]
fn redis_8_is_explained() {
    assert_redis(&program("redis-server-8/bin/redis-server"));
}

fn assert_python(python: &str) {
    let script = "
import sys, threading, time
kept = {index: str(index) * 3 for index in range(300000)}
for _ in range(5): threading.Thread(target=time.sleep, args=[600], daemon=True).start()
sys._debugmallocstats()
print('ready', flush=True); input()";
    let target = Running::target(&[python, "-c", script]);
    let line = target.lines.iter().find(|line| line.contains("bytes/arena")).unwrap();
    let arenas: u64 = line.rsplit(' ').next().unwrap().replace(',', "").parse().unwrap();
    let tree = Tree::of_pid(&target.pid());
    tree.assert_explained();
    assert_near(tree.total("python_arenas"), arenas, 0.05);
    assert_eq!(tree.part("thread_stacks").count, 6);
}

#[test]
fn python_is_explained() {
    assert_python("/usr/bin/python3");
}

#[test]
fn python_3_13_is_explained() {
    assert_python(&program("python-3.13/bin/python3.13"));
}

/// The JVM touches all of its heap at the start, so that is known to be resident.
fn assert_jvm(release: u32, collectors: &[&str]) {
    for collector in collectors {
        let (java, classes, collector) =
            (java::tool(release, "java"), program("java"), format!("-XX:+Use{collector}GC"));
        let jvm = Running::target(&[
            &java,
            &collector,
            "-Xms128m",
            "-Xmx128m",
            "-XX:+AlwaysPreTouch",
            "-cp",
            &classes,
            "app.Steps",
        ]);
        let tree = Tree::of_pid(&jvm.pid());
        tree.assert_explained();
        assert_near(tree.total("java_heap"), 128 * MIB, 0.02);
        let threads: u64 =
            fs::read_dir(format!("/proc/{}/task", jvm.pid())).unwrap().count() as u64;
        assert_near(tree.part("thread_stacks").count, threads, 0.25);
        assert!(tree.named("code cache").bytes > MIB / 4 && tree.total("malloc_in_use") > MIB / 4);
    }
}

#[test]
fn jdk_17_is_explained_under_each_collector() {
    assert_jvm(17, &["G1", "Serial", "Parallel", "Z", "Shenandoah"]);
}

#[test]
fn jdk_8_is_explained() {
    assert_jvm(8, &["Parallel", "G1"]);
}

#[test]
fn jdk_25_is_explained() {
    assert_jvm(25, &["G1", "Z"]);
}

#[test]
fn jcmd_gives_back_what_was_predicted() {
    let mut jvm = command(&[&java::tool(17, "java"), "-cp", &program("java"), "app.Bursts"]);
    jvm.env("MALLOC_ARENA_MAX", "64");
    let mut jvm = Running::start(jvm);
    jvm.read_until("ready");
    let (tree, before) = (Tree::of_pid(&jvm.pid()), status_bytes(&jvm.pid(), "RssAnon"));
    let finding = tree.finding("arenas");
    let remedy: Vec<&str> =
        finding["remedy"].as_str().unwrap().split('`').nth(1).unwrap().split(' ').collect();
    stdout_of(command(&[&java::tool(17, remedy[0])]).args(&remedy[1..]));
    assert_near(
        before - status_bytes(&jvm.pid(), "RssAnon"),
        finding["returnable_bytes"].as_u64().unwrap(),
        0.05,
    );
}

/// Surveys every process of this name in the sandbox.
fn assert_all_explained(sandbox: &Sandbox, name: &str, at_least: usize) -> Tree {
    let tree = Tree::from(&mut sandbox.command(&[&binary("memtrace"), "explain", "--name", name]));
    assert!(tree.parts.len() >= at_least, "{tree:#?}");
    tree.parts.iter().for_each(Tree::assert_explained);
    tree
}

#[test]
fn nginx_is_explained() {
    let (sandbox, scratch) = (Sandbox::default(), Scratch::default());
    let (socket, prefix) = (scratch.path("socket"), scratch.path("logs/.."));
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path .;"))
        .concat();
    let config = format!(
        "daemon off; user root; worker_processes 2; pid pid; events {{}} http {{ access_log off; {paths} \
         limit_req_zone $uri zone=one:4m rate=99999r/s; server {{ listen \"unix:{socket}\"; return 200 ok; }} }}"
    );
    fs::write(scratch.path("nginx.conf"), config).unwrap();
    let _nginx = Running::start(sandbox.command(&[
        &program("nginx/usr/sbin/nginx"),
        "-p",
        &prefix,
        "-e",
        "stderr",
        "-c",
        "nginx.conf",
    ]));
    wait_until("nginx answers", || {
        let (Ok(mut client), mut answer) = (UnixStream::connect(&socket), String::new()) else {
            return false;
        };
        client.write_all(b"GET / HTTP/1.0\r\n\r\n").is_ok()
            && client.read_to_string(&mut answer).is_ok()
            && answer.ends_with("ok")
    });
    assert_all_explained(&sandbox, "nginx", 2);
}

#[test]
fn postgresql_is_explained_and_its_growing_context_is_named() {
    let (sandbox, scratch) = (Sandbox::default(), Scratch::default());
    let (_server, mut client) = postgresql::start(&sandbox, &scratch);
    client.send(
        "create table t as select generate_series(1, 200000) i; select 'pid ' || pg_backend_pid();",
    );
    let backend = client.read_until("pid ")[4..].to_owned();
    let tree = assert_all_explained(&sandbox, "postgres", 5);
    let own = tree.parts.iter().find(|process| process.pid == backend.parse().ok()).unwrap();
    assert!(
        own.total("shared_memory") > 4 * MIB
            && format!("{:?}", own.part("malloc").pools).contains("CacheMemoryContext")
    );

    let mut daemon =
        Daemon::launch(sandbox.command(&[&binary("memtraced"), "--pid", &backend]), |_| {});
    daemon.process.read_until("tracing pid");
    client.send(
        "do $$ begin for i in 1..6000 loop execute format('prepare p%s as select %L', i, repeat('x', 20000)); \
         perform pg_sleep(0.05); end loop; end $$;",
    );
    wait_until("the pool is named", || {
        let suspects = &daemon.json(&["leaks"])["suspects"];
        suspects.as_array().unwrap().len() == 1
            && suspects[0]["kind"] == "pool"
            && suspects[0]["pool"]["name"] == "CachedPlanSource"
    });
}
