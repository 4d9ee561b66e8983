//! A scan leaves its target alone, keeps its secrets, and stays within its own memory.

use std::fs;

use memtrace_tests::{
    Cgroup, Daemon, Running, Scratch, Source, assert_fails, assert_near, binary, command, memtrace,
    program, status_bytes, stdout_of, text,
};

use super::{group, notices, number, scan};

#[test]
fn the_target_is_never_woken_and_keeps_its_pages() {
    let target = Running::target(&[&program("census-glibc"), "mixed", "64"]);
    target.wait_until_asleep();
    let pid = target.pid();
    let figures = || {
        let [rollup, status] = ["smaps_rollup", "status"]
            .map(|it| fs::read_to_string(format!("/proc/{pid}/{it}")).unwrap());
        let lines = rollup.lines().chain(status.lines());
        let wanted = lines.filter(|line| {
            ["Rss:", "Anonymous:", "ctxt_switches"].iter().any(|it| line.contains(it))
        });
        (wanted.collect::<String>(), status_bytes(&pid, "VmPTE"))
    };
    let (before, scan) = (figures(), scan(&pid, &["--holders"]));
    assert_eq!(figures(), before);
    // mallinfo also counts the headers, and the blocks in the threads' caches.
    assert_near(number(&scan["bytes"]), target.truth().0["in_use"], 0.02);
}

#[test]
fn no_contents_are_printed_stored_or_sent() {
    let (target, scratch) = (Running::target(&[&program("kinds")]), Scratch::default());
    let daemon = Daemon::exact(&target.pid());
    let mut said = String::new();
    for format in ["text", "json", "svg"] {
        let output = daemon.ask(&["heap", "--holders", "--format", format]).output().unwrap();
        assert!(output.status.success() && text(&output.stdout).contains("passwords"));
        said += &text(&[output.stdout, output.stderr].concat());
    }
    // Surveys are stored compressed, so the recording is unpacked by other hands.
    let recording = scratch.path("out.memtrace");
    stdout_of(&mut daemon.ask(&["export", "--format", "recording", "-o", &recording]));
    let unpack = "import sqlite3, sys, zlib\n\
                  for row, in sqlite3.connect(sys.argv[1]).execute('select survey from surveys'): print(zlib.decompress(row, -15))";
    let stored = stdout_of(&mut command(&["/usr/bin/python3", "-c", unpack, &recording]));
    assert!(stored.contains("passwords"), "{stored}");
    assert!(!(said + &stored).contains("swordfish"));
}

#[test]
fn a_scan_that_would_not_fit_is_refused_and_one_that_is_said_to_fit_does() {
    let target = Running::target(&[&program("census-glibc"), "full", "96", "24"]);
    let heap = [&*binary("memtrace"), "heap", "--holders", "--pid", &target.pid()];
    assert_fails(
        command(&heap).args(["--max-memory", "40MiB"]),
        1,
        &["would take about", "Raise --max-memory"],
    );
    let within = |mebibytes: u64| {
        let cgroup = Cgroup::with_limit("scan", mebibytes << 20);
        command(&cgroup.joining(&heap)).output().unwrap()
    };
    let refusal = within(48);
    assert!(
        refusal.status.code() == Some(1) && text(&refusal.stderr).contains("Give it more memory"),
        "{refusal:?}"
    );
    assert!(within(256).status.success());
}

#[test]
fn a_damaged_heap_is_listed_around_the_damage() {
    let target = Running::target(&[&program("census-glibc"), "spoiled", "64"]);
    let scan = scan(&target.pid(), &["--holders"]);
    assert_near(number(&group(&scan, "size", 200)["blocks"]), (64 << 20) / 208, 0.01);
    assert!(notices(&scan).contains("could not be read as blocks"), "{}", notices(&scan));
}

#[test]
fn a_heap_that_cannot_be_listed_is_said_to_be_so() {
    let scan_of = |allocator: &str, shape: &str| {
        let target = Running::target(&[&program(&format!("census-{allocator}")), shape, "16"]);
        let scan = scan(&target.pid(), &["--holders"]);
        assert!(scan["has_verdict"] == false && scan["lost_bytes"] == 0, "{scan:#}");
        notices(&scan)
    };
    for allocator in ["mimalloc", "tcmalloc", "musl"] {
        let said = scan_of(allocator, "full-of-pages");
        assert!(
            said.contains(&format!("malloc ({allocator}) has "))
                && said.contains("cannot be listed"),
            "{said}"
        );
    }
    assert!(scan_of("glibc", "scattered").contains("`brk` has failed"));
}

#[test]
fn a_selection_that_is_wrong_gets_its_remedy() {
    let (mut gone, scratch) = (Running::target(&[&program("lost-glibc")]), Scratch::default());
    gone.finish();
    assert_fails(&mut memtrace(&["heap"]), 1, &["--pid"]);
    assert_fails(&mut memtrace(&["heap", "--pid", &gone.pid()]), 1, &["no process with pid"]);
    let target = Running::target(&[&program("lost-glibc")]);
    let copy = scratch.copy(binary("memtrace"), "memtrace");
    stdout_of(&mut command(&["chmod", "a+rx", &scratch.path("")]));
    let mut stranger =
        command(&["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", &copy]);
    assert_fails(stranger.args(["heap", "--pid", &target.pid()]), 1, &["sudo"]);

    let larger = Running::target(&[&program("kinds")]);
    let scan = scan(&format!("{},{}", target.pid(), larger.pid()), &[]);
    assert_eq!(scan["subject"]["pid"].to_string(), larger.pid());
    assert!(notices(&scan).contains(&format!("--pid with one of {}", target.pid())));
}
