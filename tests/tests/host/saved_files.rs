//! Stores, tokens and times, as people copy, save and type them.

use std::fs;
use std::process::Command;

use memtrace_tests::{
    Daemon, Recording, Scratch, Source, assert_fails, binary, command, http, memtrace, program,
    stdout_of, text,
};
use serde_json::Value;

use crate::daemon::leaking;
use crate::reports::moment_between;
use crate::tcp::certificate;

#[test]
fn a_recording_that_lacks_any_of_its_end_is_refused() {
    let recording = Recording::of(&[&program("volume-glibc"), "stacks", "300"]);
    let (whole, scratch) = (fs::read(&recording.file).unwrap(), Scratch::default());
    let copy = scratch.path("copy");
    let all = whole.len();
    for length in [1, 50, 100, 4096, 5000, all - 4096, all - 3000, all - 128, all - 1] {
        fs::write(&copy, &whole[..length]).unwrap();
        let cause = format!("is cut short, after {length} ");
        assert_fails(&mut copy.ask(&["top"]), 1, &[&cause, "Copy it again"]);
    }
}

#[test]
fn a_recording_may_have_a_name_that_sqlite_would_take_for_a_uri() {
    let (scratch, name) = (Scratch::default(), "file:a?mode=memory");
    let run = |words: &[&str]| stdout_of(memtrace(words).current_dir(scratch.path(".")));
    run(&["record", "-o", name, &program("volume-glibc"), "blocks", "10"]);
    assert_eq!(scratch.path(name).report(&[]).under("many_blocks"), 1000);
    assert!(run(&["top", "-i", name]).contains("many_blocks"));
}

/// Exports a store as JSON, with its directory mounted read-only.
fn export_from_read_only(directory: &str) -> Command {
    let script = r#"mount --bind -o ro "$0" "$0" && exec "$1" export --format json -i "$0""#;
    command(&["unshare", "--mount", "sh", "-c", script, directory, &binary("memtrace")])
}

#[test]
fn a_store_that_was_never_closed_opens_anywhere_or_says_that_its_log_is_missing() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let (data, listen) =
        (scratch.path("data"), format!("--listen=unix:{}", scratch.path("socket")));
    let source = ["--server".to_owned(), format!("unix:{}", scratch.path("socket"))];
    let pid = target.pid();
    let start = || {
        let words = [&binary("memtraced"), "--pid", &pid, "--data-dir", &data, &listen];
        let mut daemon = memtrace_tests::Running::start(command(&words));
        daemon.read_until("tracing pid");
        daemon
    };
    let copy = |directory: &str, suffixes: &[&str]| {
        for name in suffixes.iter().map(|suffix| format!("history.memtrace{suffix}")) {
            scratch.copy(format!("{data}/{name}"), &format!("{directory}/{name}"));
        }
        scratch.path(directory)
    };
    let on_read_only = |directory: &str| -> Value {
        serde_json::from_str(&stdout_of(&mut export_from_read_only(directory))).unwrap()
    };
    let missing = "history.memtrace-wal is missing";

    let mut daemon = start();
    target.step();
    assert_eq!(source.report(&[]).total, 1000);
    let early = copy("early", &[""]);
    assert_fails(&mut early.ask(&["top"]), 1, &[missing, "it holds no trace"]);
    assert_fails(&mut export_from_read_only(&early), 1, &[missing]);
    daemon.signal(nix::sys::signal::Signal::SIGTERM);
    assert!(daemon.finish().success());
    assert_eq!(on_read_only(&data)["total"], 1000);

    // The second trace is only in the log, when its daemon is killed.
    let daemon = start();
    target.step();
    target.step();
    assert_eq!(source.report(&[]).total, 2000);
    drop(daemon);
    for (directory, suffixes) in [("all", &["", "-wal", "-shm"][..]), ("no index", &["", "-wal"])] {
        let report = on_read_only(&copy(directory, suffixes));
        assert!(report["total"] == 2000 && !report["notices"].to_string().contains(missing));
    }
    let alone = copy("alone?#%41", &[""]);
    for report in [on_read_only(&alone), alone.json(&["export"])] {
        assert!(report["total"] == 1000 && report["notices"].to_string().contains(missing));
    }
    assert_eq!(fs::read_dir(alone).unwrap().count(), 1);
}

/// Saves text as Notepad's "UTF-8 with BOM" does, or as Windows PowerShell's `>`.
fn as_windows_saves(text: &str) -> [Vec<u8>; 2] {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
}

#[test]
fn tokens_certificates_and_the_config_file_work_as_windows_saves_them() {
    let (target, scratch) = (leaking(), Scratch::default());
    let [public, key] = certificate(&scratch, "IP:127.0.0.1").map(fs::read_to_string);
    let (public, key) = (public.unwrap(), key.unwrap());
    for form in 0..2 {
        let save = |name: &str, text: &str| {
            fs::write(scratch.path(name), &as_windows_saves(text)[form]).unwrap();
            scratch.path(name)
        };
        let (token, public) = (save("token", "secret\n"), save("public", &public));
        let address = format!("127.0.0.1:{}", http::free_port());
        let config = save("config", &format!("tls-key = '{}'\n", save("key", &key)));
        let files = ["--config", &config, "--tls-cert", &public, "--token-file", &token];
        let _daemon = Daemon::start(&target.pid(), &[&files[..], &["--listen", &address]].concat());
        let status = || memtrace(&["status", "--server", &address, "--tls-ca", &public]);
        for typed in ["secret", "\u{feff}secret\r"] {
            assert!(stdout_of(status().env("MEMTRACE_TOKEN", typed)).contains("volume-glibc"));
        }
        assert!(stdout_of(status().args(["--token-file", &token])).contains("volume-glibc"));
        assert_fails(status().env("MEMTRACE_TOKEN", "secre"), 1, &["wants its token"]);
        assert_fails(status().env("MEMTRACE_TOKEN", "sécret"), 1, &["not ASCII", "--token-file"]);
    }
}

#[test]
fn a_token_that_no_client_could_send_is_refused_at_the_start() {
    let (target, scratch) = (leaking(), Scratch::default());
    let token = scratch.path("token");
    for (contents, cause) in
        [("\u{feff}\r\n", "it is empty"), ("wrapped\nbase64\n", "more than one line")]
    {
        fs::write(&token, contents).unwrap();
        let mut daemon = Daemon::spawn(&target.pid(), |it| _ = it.args(["--token-file", &token]));
        assert!(daemon.process.read_until(cause).contains(&token));
        assert_eq!(daemon.process.finish().code(), Some(1));
    }
}

#[test]
fn a_time_that_a_report_prints_selects_the_same_window_in_any_zone() {
    let mut target = leaking();
    let mut daemon = Daemon::exact(&target.pid());
    let moment = moment_between(&mut target);
    daemon.stop();
    let (data, expected) =
        (&daemon.data_dir, daemon.data_dir.json(&["export", "--since", &moment]));
    assert_eq!(expected["total"], 1000);
    for zone in ["UTC", "Europe/Berlin", "Asia/Kathmandu", "America/Sao_Paulo"] {
        let output = data.ask(&["top", "--since", &moment]).env("TZ", zone).output().unwrap();
        let headline = text(&output.stderr);
        let (since, until) = headline.split(" · ").nth(1).unwrap().split_once(" to ").unwrap();
        for reader_zone in [zone, "Asia/Tokyo"] {
            let mut export = data.ask(&["export", "--format=json", "--since", since]);
            let json = stdout_of(export.args(["--until", until]).env("TZ", reader_zone));
            let found: Value = serde_json::from_str(&json).unwrap();
            assert!(["since", "until", "total"].iter().all(|key| found[key] == expected[key]));
        }
    }
    let started = expected["traces"][0]["started_ms"].to_string();
    assert_eq!(data.report(&["--since", &started]).total, 2000);
}
