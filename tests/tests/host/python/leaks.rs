//! Leak verdicts on Python services, with no option.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use memtrace_tests::{Daemon, Running, Source, http, stdout_of, wait_until};
use serde_json::Value;

use super::{DEBIAN, script, with_wheels};

/// Waits for a verdict with at least so many entries, and returns its suspects and its findings.
fn entries(daemon: &Daemon, count: usize) -> [Vec<Value>; 2] {
    let mut lists = [Vec::new(), Vec::new()];
    wait_until("there is a verdict", || {
        let verdict = daemon.json(&["leaks"]);
        lists = ["suspects", "findings"].map(|list| verdict[list].as_array().unwrap().clone());
        verdict["growth"]["seconds"].as_u64() >= Some(20)
            && lists.iter().map(Vec::len).sum::<usize>() >= count
    });
    lists
}

fn origins(suspects: &[Value], key: &str) -> Vec<String> {
    let mut origins: Vec<String> =
        suspects.iter().map(|it| it["origin"][key].to_string()).collect();
    origins.sort_unstable();
    origins
}

#[test]
fn a_gunicorn_worker_has_a_suspect_for_each_line_that_leaks_under_python_3_13() {
    let (address, directory) = (format!("127.0.0.1:{}", http::free_port()), script(""));
    let mut gunicorn = Running::start(with_wheels(&[
        "-m",
        "gunicorn",
        "--no-control-socket",
        "--chdir",
        &directory,
        "-b",
        &address,
        "service:app",
    ]));
    let get = |route: &str| http::get(&format!("http://{address}/{route}"), None).0;
    wait_until("it serves", || get("health") == 200);
    let daemon = Daemon::start(&gunicorn.pid(), &[]);
    let is_over = AtomicBool::new(false);
    let [suspects, findings] = thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..30_000).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                assert_eq!(["login", "parse", "health"].map(get), [200; 3]);
                thread::sleep(Duration::from_millis(10));
            }
        });
        let found = entries(&daemon, 3);
        is_over.store(true, Ordering::Relaxed);
        found
    });
    let source = fs::read_to_string(script("service.py")).unwrap();
    let marked = source.lines().zip(1..).filter(|(text, _)| text.ends_with("# leaks"));
    assert_eq!(
        origins(&suspects, "line"),
        marked.map(|(_, line): (_, u32)| line.to_string()).collect::<Vec<_>>(),
        "{suspects:#?}"
    );
    assert!(
        suspects.iter().all(|it| it["origin"]["file"].as_str().unwrap().ends_with("/service.py"))
    );
    assert!(findings.is_empty(), "{findings:#?}");
    let text = stdout_of(&mut daemon.ask(&["leaks"]));
    assert!(text.contains("xmlParse") && !text.contains("_PyEval_"), "{text}");
    gunicorn.signal(nix::sys::signal::Signal::SIGTERM);
    assert!(gunicorn.finish().success());
}

#[test]
fn the_leaks_of_a_published_wheel_have_python_and_c_frames_under_python_3_13() {
    let mut python = Running::start(with_wheels(&[&script("wheels.py")]));
    python.read_until("ready");
    let [suspects, _] = entries(&Daemon::start(&python.pid(), &["--gate"]), 2);
    assert_eq!(origins(&suspects, "function"), [r#""parse""#, r#""save""#], "{suspects:#?}");
    for suspect in suspects {
        let frames = suspect["frames"].as_array().unwrap();
        let called = frames.rsplit(|frame| frame["kind"] == "python").next().unwrap();
        assert!(
            called.iter().any(|frame| frame["library"].as_str().unwrap().starts_with("ujson.")),
            "{frames:#?}"
        );
    }
}

fn leaking(function: &str, options: &[&str]) -> (Running, Daemon) {
    let mut python = Running::target(&[DEBIAN, &script("lines.py")]);
    let daemon = Daemon::start(&python.pid(), options);
    python.send(function);
    (python, daemon)
}

#[test]
fn growing_arenas_bring_the_gate_and_the_gate_names_the_line() {
    let (_python, mut daemon) = leaking("leak", &[]);
    daemon.process.read_until("From then on those objects are seen through the gate");
    wait_until("the line is the one entry", || {
        let [suspects, findings] = entries(&daemon, 1);
        assert!(
            suspects
                .iter()
                .all(|it| it["origin"]["function"].as_str().unwrap().starts_with("strings")),
            "{suspects:#?}"
        );
        suspects.len() == 1 && findings.is_empty()
    });
}

#[test]
fn where_the_gate_is_forbidden_the_arenas_are_a_finding_that_names_it() {
    let (_python, daemon) = leaking("leak_large_too", &["--no-gate"]);
    let [suspects, findings] = entries(&daemon, 2);
    assert_eq!(origins(&suspects, "function"), [r#""leak_large_too""#], "{suspects:#?}");
    assert_eq!(findings.len(), 1, "{findings:#?}");
    assert!(
        findings[0]["kind"] == "python_arenas"
            && findings[0]["remedy"].as_str().unwrap().contains("--gate")
    );
}
