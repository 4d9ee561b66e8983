//! A daemon that looks after a whole host: by name, by growth, on request, and beside `record`.

use std::fs;

use memtrace_tests::{
    Cgroup, Daemon, Running, Sandbox, Scratch, Source, assert_fails, binary, command, memtrace,
    program, quoted, stdout_of, wait_until,
};
use nix::sys::signal::Signal;

use crate::daemon::leaking;
use crate::java;

#[test]
fn a_name_matches_after_an_exec_and_a_process_is_let_go_when_it_no_longer_does() {
    let sandbox = Sandbox::default();
    let mut daemon =
        Daemon::selecting(&sandbox, &["--name", "vol*", "--name", "renamed", "--gate"]);
    let script =
        format!("echo ready; read line; exec {} blocks 10", quoted(&program("volume-glibc")));
    let mut target = sandbox.target(&["sh", "-c", &script]);
    target.resume();
    daemon.process.read_until("(volume-glibc)");
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);

    let script =
        "echo ready; for name in renamed other; do printf $name > /proc/$$/comm; read line; done";
    let mut shell = sandbox.target(&["sh", "-c", script]);
    daemon.process.read_until("(renamed)");
    shell.resume();
    wait_until("it is let go", || daemon.traces()[1]["end"]["reason"] == "detached");
    assert_fails(
        &mut memtrace(&["detach", "--pid", &shell.child_pid()]),
        0,
        &["nothing to remove"],
    );
}

#[test]
fn only_what_grows_is_traced_and_only_until_it_settles() {
    let cgroup = Cgroup::with_limit("near", 24 << 20);
    let (sandbox, scratch) = (Sandbox::default(), Scratch::default());
    let grow = |name, arguments: &[&str]| {
        sandbox.target(&[&[&*scratch.copy(program("grow-glibc"), name)], arguments].concat())
    };
    let _idle = grow("idle", &["0", "0"]);
    let script = format!(
        "echo $$ > {}/cgroup.procs; exec {} 100000 0.2",
        cgroup.0.display(),
        quoted(&program("grow-glibc"))
    );
    let mut full = sandbox.target(&["sh", "-c", &script]);
    full.read_until("done");
    let mut daemon = Daemon::selecting(&sandbox, &["--all", "--when-growing", "--gate"]);
    let (_quiet, _busy) = (grow("quiet", &["1000", "20"]), grow("busy", &["1000", "25", "busy"]));
    daemon.process.read_until("goes on through the gate");
    wait_until("both have settled", || {
        daemon.traces().iter().filter(|trace| trace["end"]["reason"] == "detached").count() == 2
    });

    let traces = daemon.traces();
    let of = |name: &str| traces.iter().rfind(|trace| trace["name"] == name);
    assert!(of("idle").is_none() && of("grow-glibc").unwrap()["end"].is_null());
    assert!(
        of("busy").unwrap()["probes"] == "the gate" && of("quiet").unwrap()["probes"] != "the gate"
    );
    for (name, function) in [("quiet", "leak_quietly"), ("busy", "leak_busily")] {
        let report = daemon.report(&["--name", name]);
        assert!(report.under(function) > 2 << 20 && !report.in_bursts, "{report:?}");
    }
}

#[test]
fn jdk_25s_zgc_heap_counts_as_growth_and_toward_the_limit() {
    let cgroup = Cgroup::with_limit("zgc", 512 << 20);
    let (sandbox, java, classes) = (Sandbox::default(), java::tool(25, "java"), program("java"));
    let jvm = |flags: &[&'static str], rate| {
        [&[&*java, "-XX:+UseZGC", "-Xint"], flags, &["-cp", &classes, "app.Hoard", rate]].concat()
    };
    let join =
        ["sh", "-c", r#"echo $$ > "$0/cgroup.procs" && exec "$@""#, cgroup.0.to_str().unwrap()];
    let whole_heap = ["-Xms420m", "-Xmx420m", "-XX:+AlwaysPreTouch"];
    let _full = sandbox.target(&[&join[..], &jvm(&whole_heap, "0")].concat());
    let daemon = Daemon::selecting(&sandbox, &["--name", "java", "--when-growing"]);
    wait_until("the full one is traced", || daemon.status().contains("limit 512.0 MiB"));
    assert!(daemon.status().contains(" 420.0 MiB shared"), "{}", daemon.status());

    let _growing = sandbox.target(&jvm(&["-Xms8m", "-Xmx512m"], "3000"));
    wait_until("the growing one is traced, and status says what grows", || {
        daemon.traces().len() == 2 && daemon.status().contains("which is shared memory under ZGC")
    });
}

#[test]
fn root_starts_and_stops_traces_on_a_running_daemon() {
    let (first, mut second) = (leaking(), leaking());
    let daemon = Daemon::start(&first.pid(), &[]);
    let before = second.code();
    stdout_of(&mut daemon.ask(&["start", "--gate", "--pid", &second.pid()]));
    let truth = second.step();
    stdout_of(&mut daemon.ask(&["stop", "--pid", &second.pid()]));
    second.step();
    daemon.report(&["--pid", &second.pid()]).assert_exact(&truth);
    assert!(second.code() == before);
    assert_fails(&mut daemon.ask(&["stop", "--pid", &second.pid()]), 1, &["is not being traced"]);
    assert_fails(&mut daemon.ask(&["start", "--pid", "4194999"]), 1, &["no process with pid"]);
}

#[test]
fn record_shares_a_process_with_the_daemon_and_puts_no_gate_in() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let daemon = Daemon::exact(&target.pid());
    let file = scratch.path("out");
    let mut record =
        Running::start(memtrace(&["record", "--gate", "-o", &file, "--pid", &target.pid()]));
    record.read_until("another memtrace. Using direct probes");
    record.read_until("tracing pid");
    let truth = target.step();
    record.signal(Signal::SIGINT);
    assert!(record.finish().success());
    file.report(&[]).assert_exact(&truth);
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
}

#[test]
fn one_greedy_process_leaves_room_for_the_others() {
    let mut greedy = Running::target(&[&program("volume-glibc"), "blocks", "1100000"]);
    let mut modest = Running::target(&[&program("volume-glibc"), "blocks", "100000"]);
    let daemon = Daemon::start(
        &greedy.pid(),
        &["--sample", "exact", "--max-overhead", "none", "--max-blocks", "1048576"],
    );
    stdout_of(&mut daemon.ask(&["start", "--pid", &modest.pid()]));
    greedy.step();
    assert!(daemon.report(&["--pid", &greedy.pid()]).losses["allocations"] > 0);
    let truth = modest.step();
    daemon.report(&["--pid", &modest.pid()]).assert_exact(&truth);
}

#[test]
fn the_doctor_says_what_is_wrong_and_how_to_mend_it() {
    let mut busy = Running::target(&[&program("volume-glibc"), "busy", "0"]);
    busy.resume();
    let report =
        stdout_of(&mut memtrace(&["doctor", "--max-overhead", "1%", "--pid", &busy.pid()]));
    for phrase in ["kernel      Linux", "ok    allocator   glibc", "warn  overhead", "Use --gate"] {
        assert!(report.contains(phrase), "{report}");
    }
    drop(busy);
    let stripped =
        Running::target(&[&Scratch::default().copy(program("heap-stripped"), "stripped")]);
    let powerless =
        ["setpriv", "--bounding-set=-all", "--inh-caps=-all", &binary("memtrace"), "doctor"];
    for (mut doctor, phrases) in [
        (memtrace(&["doctor", "--pid", &stripped.pid()]), ["FAIL  allocator", "--debug-dir"]),
        (command(&powerless), ["lacks BPF", "FAIL  kernel"]),
    ] {
        let output = doctor.output().unwrap();
        let report = memtrace_tests::text(&output.stdout);
        assert!(
            output.status.code() == Some(1) && phrases.iter().all(|phrase| report.contains(phrase)),
            "{report}"
        );
    }
}

#[test]
fn when_growing_watches_the_children_of_a_pid() {
    let grow = program("grow-glibc");
    let parent =
        Running::target(&["unshare", "--pid", "--fork", "--kill-child", &grow, "1000", "600"]);
    let mut daemon = Daemon::spawn(&parent.pid(), |daemon| _ = daemon.arg("--when-growing"));
    daemon.process.read_until(&format!("tracing pid {} ", parent.child_pid()));
    assert_eq!(daemon.traces().len(), 1);
    drop(parent);
    assert!(daemon.process.finish().success());
}

#[test]
fn system_calls_are_watched_only_while_something_is_traced() {
    let sandbox = Sandbox::default();
    let mut daemon = Daemon::selecting(&sandbox, &["--name", "grow-glibc"]);
    let descriptors = format!("/proc/{}/fdinfo", daemon.process.child_pid());
    let is_watching = || {
        let mut infos = fs::read_dir(&descriptors)
            .unwrap()
            .flatten()
            .flat_map(|file| fs::read_to_string(file.path()));
        infos.any(|info| info.contains("sys_exit") || info.contains("mmap_lock_released"))
    };
    wait_until("the trial of the hooks is over", || !is_watching());
    let mut target = sandbox.target(&[
        "sh",
        "-c",
        &format!("{} 0 0 & read line; kill $!", quoted(&program("grow-glibc"))),
    ]);
    daemon.process.read_until("tracing pid");
    assert!(is_watching());
    target.finish();
    wait_until("the tracepoint is off", || !is_watching());
}

#[test]
fn stopping_a_trace_lets_go_of_descendants_that_have_lost_their_parent() {
    let (sandbox, script) =
        (Sandbox::default(), "echo ready $$; read line; (sleep 1000 &); read line");
    let daemon = Daemon::selecting(&sandbox, &["--name", "nothing"]);
    let mut shell = sandbox.target(&["sh", "-c", script]);
    let pid = shell.lines[0].replace("ready ", "");
    stdout_of(&mut daemon.ask(&["start", "--pid", &pid]));
    shell.resume();
    wait_until("the orphan is traced", || {
        daemon.traces().iter().any(|trace| trace["name"] == "sleep")
    });
    stdout_of(&mut daemon.ask(&["stop", "--pid", &pid]));
    assert!(daemon.traces().iter().all(|trace| !trace["end"].is_null()), "{}", daemon.status());
}
