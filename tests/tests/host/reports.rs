//! The other reports, on programs that know what they hold.

use std::fs;

use memtrace_tests::{
    Daemon, Recording, Running, Scratch, Source, assert_fails, binary, command, go_pprof, memtrace,
    program, quoted, stdout_of, wait_until,
};
use serde_json::Value;

use crate::daemon::leaking;

fn row<'a>(table: &'a Value, name: &str) -> &'a Value {
    let mut rows = table["rows"].as_array().unwrap().iter();
    rows.find(|row| row["name"].as_str().unwrap().starts_with(name))
        .unwrap_or_else(|| panic!("{name}: {table}"))
}

fn sizes(bytes: &str) -> Recording {
    Recording::of(&[&program("volume-glibc"), "sizes", bytes])
}

#[test]
fn top_gives_flat_bytes_to_the_allocators_caller() {
    let recording = sizes("300000");
    let total: u64 = recording.truth.0.values().sum();
    let table = recording.json(&["top"]);
    for (function, bytes) in &recording.truth.0 {
        assert_eq!(
            [&row(&table, function)["flat"], &row(&table, "main")["cumulative"]],
            [*bytes, total]
        );
    }
    for (by, name) in [("library", "volume-glibc"), ("process", "volume-glibc (pid")] {
        assert_eq!(row(&recording.json(&["top", "--by", by]), name)["flat"], total);
    }
    let text = stdout_of(&mut recording.ask(&["top", "--cum", "-n", "1"]));
    assert!(text.lines().count() == 2 && text.contains("1.1 MiB 100.0%"), "{text}");
}

#[test]
fn diff_matches_another_run_by_name() {
    let (base, later) = (sizes("300000"), sizes("900000"));
    let table = later.json(&["diff", "--base", &base.file]);
    for (function, bytes) in &later.truth.0 {
        assert_eq!(row(&table, function)["flat_change"], bytes - base.truth.0[function]);
    }
    let svg = stdout_of(&mut later.ask(&["diff", "--base", &base.file, "--format", "flame"]));
    for title in
        ["small_blocks [+585.9 KiB: 293.0 KiB → 878.9 KiB]", "main [+2.3 MiB: 1.1 MiB → 3.4 MiB]"]
    {
        assert!(svg.contains(title), "{svg}");
    }
    let other = Recording::of(&[&program("templates")]);
    let svg = stdout_of(&mut other.ask(&["diff", "--base", &base.file, "--format", "flame"]));
    assert!(svg.contains("small_blocks [-293.0 KiB: 293.0 KiB → 0 B]"), "{svg}");
}

#[test]
fn tables_charge_the_users_line_and_shorten_names_that_json_keeps() {
    let recording = Recording::of(&[&program("templates")]);
    let line = format!("templates.cpp:{}", recording.truth.0["line"]);
    let first = |options: &[&str]| {
        let table = stdout_of(recording.ask(&["top", "--by", "line"]).args(options));
        table.lines().nth(1).unwrap().to_owned()
    };
    assert!(first(&[]).ends_with(&line), "{}", first(&[]));
    assert!(first(&["--charge", "caller"]).contains("/include/c++/"));
    let name = |options: &[&str]| {
        recording.json(&[&["top", "--by", "line"], options].concat())["rows"][0]["name"].to_string()
    };
    assert!(name(&[]).contains("/include/c++/") && name(&["--charge", "origin"]).contains(&line));

    let rows = &recording.json(&["top", "--focus", "Holder"])["rows"];
    assert_eq!([&rows[0]["flat"], &rows[1]["flat"]], [50000, 30000]);
    assert!(rows[0]["name"].as_str().unwrap().len() > 2000);
    let table = stdout_of(&mut recording.ask(&["top", "--focus", "Holder"]));
    let names: Vec<&str> = table.lines().filter_map(|it| Some(&it[it.find("Holder")?..])).collect();
    assert!(
        names[0] != names[1] && names.iter().all(|it| it.starts_with("Holder<…>::keep")),
        "{table}"
    );
}

#[test]
fn the_answer_comes_first_and_minor_notes_share_a_line() {
    let recording = Recording::with(&["--sample", "4KiB"], &[&program("templates")], |_| {});
    let said = |options: &[&str]| {
        Running::start({
            let mut top = recording.ask(&["top", "-n", "0"]);
            top.args(options);
            top
        })
        .read_to_end()
    };
    let (brief, whole) = (said(&[]), said(&["--notes"]));
    assert!(brief.trim_start().starts_with("flat") && !brief.contains("note: "), "{brief}");
    assert!(
        brief.lines().last().unwrap().contains("allocations were sampled; tracing has ended"),
        "{brief}"
    );
    let notices = recording.report(&[]).notices;
    assert!(notices.len() >= 2 && notices.iter().all(|it| whole.contains(it)), "{whole}");
}

#[test]
fn a_stripped_program_gets_the_way_to_its_names() {
    let scratch = Scratch::default();
    let stripped = scratch.copy(program("templates"), "bare");
    stdout_of(&mut command(&["strip", &stripped]));
    let recording = Recording::of(&[&stripped]);
    let said = Running::start(recording.ask(&["top"])).read_to_end();
    assert!(
        said.contains("note: bare is stripped") && said.contains("memtraced --debug-dir"),
        "{said}"
    );
    assert_fails(
        &mut recording.ask(&["top", "--debug-dir", "/usr"]),
        1,
        &["only for heap dumps", "memtraced"],
    );
}

#[test]
fn explain_says_that_it_leaves_out_children() {
    let parent = Running::target(&["sh", "-c", "exec 3<&0; cat <&3 & echo ready; wait"]);
    let said = Running::start(memtrace(&["explain", "--pid", &parent.pid()])).read_to_end();
    assert!(said.contains(&format!("To see them, add --pid {}", parent.child_pid())), "{said}");
}

#[test]
fn a_slow_answer_shows_progress_on_a_terminal_and_then_erases_it() {
    let mut target = leaking();
    let daemon = Daemon::exact(&target.pid());
    target.step();
    let scratch = Scratch::default();
    let (screen, server) = (scratch.path("screen"), daemon.options());
    let top = [&*binary("memtrace"), "top", &server[0], &server[1]].map(quoted).join(" ");
    let mut terminal = daemon.process.stopped_during(|| {
        let mut script = command(&["script", "--quiet", "--flush", "--command", &top, &screen]);
        script.env("TERM", "xterm");
        let terminal = Running::start(script);
        wait_until("progress is shown", || {
            fs::read_to_string(&screen).is_ok_and(|it| it.contains("… "))
        });
        terminal
    });
    let shown = terminal.read_to_end();
    let (_, last) = shown.rsplit_once("\r\x1b[K").unwrap();
    assert!(last.trim_start().starts_with("flat") && !last.contains('…'), "{shown:?}");
}

/// Returns a moment between two steps of a target, as `--since` takes it.
pub(crate) fn moment_between(target: &mut Running) -> String {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    target.step();
    let moment = now() + 2;
    wait_until("the moment has passed", || now() > moment);
    target.step();
    format!("@{moment}")
}

#[test]
fn growth_between_moments_is_shown_and_can_be_cut_out() {
    let mut target = leaking();
    let daemon = Daemon::exact(&target.pid());
    let moment = moment_between(&mut target);
    let table = daemon.json(&["diff", "--since", &moment]);
    let growth = row(&table, "many_blocks");
    assert_eq!([&growth["before"], &growth["after"], &table["change"]], [1000, 2000, 1000]);

    let scratch = Scratch::default();
    for (selection, bytes) in [
        (&["--pid", &target.pid()], 2000),
        (&["--since", &moment], 1000),
        (&["--at", &moment], 1000),
    ] {
        let file = scratch.path(&selection[0][2..]);
        stdout_of(daemon.ask(&["export", "--format", "recording", "-o", &file]).args(selection));
        assert_eq!(file.report(&[]).under("many_blocks"), bytes, "{selection:?}");
    }
}

#[test]
fn go_pprof_reads_the_export_and_agrees_on_the_bytes() {
    let (recording, scratch) = (sizes("300000"), Scratch::default());
    let file = scratch.path("heap.pb.gz");
    stdout_of(&mut recording.ask(&["export", "--format", "pprof", "-o", &file]));
    for (index, times) in [("-sample_index=inuse_space", 1), ("-sample_index=alloc_space", 2)] {
        let top = go_pprof(&["-top", "-unit=byte", index, &file]);
        for (function, bytes) in &recording.truth.0 {
            let line = top.lines().find(|line| line.ends_with(function)).unwrap();
            assert!(line.trim().starts_with(&format!("{}B ", bytes * times)), "{top}");
        }
        assert!(top.contains("File: volume-glibc"), "{top}");
    }
}

#[test]
fn a_real_programs_call_graph_is_pruned_and_well_formed() {
    let recording = Recording::of(&["/usr/bin/python3", "-c", "import json, decimal, asyncio"]);
    let scratch = Scratch::default();
    let [svg, dot] = ["calls.svg", "calls.dot"].map(|name| scratch.path(name));
    for file in [&svg, &dot] {
        stdout_of(&mut recording.ask(&[
            "graph",
            "--metric",
            "alloc_space",
            "-n",
            "30",
            "-o",
            file,
        ]));
    }
    let script = "import sys, xml.dom.minidom as xml; print(len(xml.parse(sys.argv[1]).getElementsByTagName('rect')))";
    assert_eq!(stdout_of(&mut command(&["/usr/bin/python3", "-c", script, &svg])), "31\n");
    assert_eq!(fs::read_to_string(dot).unwrap().matches("fillcolor").count(), 30);
}

#[test]
fn completions_and_man_pages_know_the_options() {
    let script = stdout_of(&mut memtrace(&["completions", "bash"]));
    let probe = r#"COMP_WORDS=(memtrace leaks --fail); COMP_CWORD=2; _memtrace memtrace --fail leaks; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        stdout_of(&mut command(&["bash", "-c", &format!("{script}\n{probe}")])),
        "--fail-above\n"
    );
    let scratch = Scratch::default();
    stdout_of(&mut memtrace(&["manual", &scratch.path("man")]));
    assert!(
        fs::read_to_string(scratch.path("man/memtrace-leaks.1")).unwrap().contains("fail\\-above")
    );
}
