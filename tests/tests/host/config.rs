//! The config file, and the unit that runs it.

use std::fs;

use memtrace_tests::{Daemon, Sandbox, Scratch, Source, assert_fails, binary, command, stdout_of};

use crate::daemon::leaking;

pub(crate) fn deployed(name: &str) -> String {
    format!("{}/../deploy/{name}", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_file_mirrors_the_options_and_the_command_line_wins() {
    let (mut target, scratch) = (leaking(), Scratch::default());
    let file = scratch.path("memtraced.toml");
    fs::write(
        &file,
        format!(
            "\u{feff}pid = [{}]\r\ngate = true\r\nsample = '1MiB'\r\nmax_overhead = 50\r\n",
            target.pid()
        ),
    )
    .unwrap();
    let mut daemon = Daemon::launch(
        command(&[&binary("memtraced"), "--config", &file, "--sample", "auto"]),
        |_| {},
    );
    daemon.process.read_until("tracing pid");
    let truth = target.step();
    daemon.report(&[]).assert_exact(&truth);
    assert_eq!(daemon.traces()[0]["probes"], "the gate");
}

#[test]
fn a_bad_file_is_refused_by_its_key() {
    let scratch = Scratch::default();
    let file = scratch.path("memtraced.toml");
    for (text, phrase) in [
        ("max-dsik = '1GiB'", "unknown key `max-dsik`. Did you mean `max-disk`?"),
        ("[tracing]\ngate = true", "unknown key `tracing`"),
        ("gate = 'yes'", "`gate` takes true or false"),
        ("retain = 24", "`retain`: invalid value '24'"),
        ("retain = 24h", "line 1"),
        ("", "say what to trace"),
    ] {
        fs::write(&file, text).unwrap();
        assert_fails(&mut command(&[&binary("memtraced"), "--config", &file]), 2, &[phrase]);
    }
}

#[test]
fn the_example_runs_and_systemd_accepts_the_unit() {
    let sandbox = Sandbox::default();
    assert!(
        Daemon::selecting(&sandbox, &["--config", &deployed("memtraced.toml")]).traces().is_empty()
    );
    let scratch = Scratch::default();
    let unit = fs::read_to_string(deployed("memtraced.service")).unwrap();
    fs::write(
        scratch.path("memtraced.service"),
        unit.replace(
            "/usr/bin/memtraced",
            &format!("\"{}\"", binary("memtraced").replace('%', "%%")),
        ),
    )
    .unwrap();
    let script = "systemd-analyze verify --man=no \"$0\" 2>&1 | grep memtraced; true";
    assert_eq!(
        stdout_of(&mut command(&["sh", "-c", script, &scratch.path("memtraced.service")])),
        ""
    );
}
