//! Scans that a daemon makes: with the stacks of its trace, stored, and only for those who may.

use std::fs::File;

use memtrace_tests::arch::libraries_in;
use memtrace_tests::{
    Browser, Daemon, Engine, Running, Scratch, Source, assert_fails, binary, command, http,
    memtrace, program, quoted, stdout_of, wait_until,
};
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use serde_json::{Value, json};

use super::{group, holder, items, notices, number};
use crate::ui::{in_each_browser, serve, sessions};

in_each_browser!(the_page_shows_the_last_scan);

/// The sampled stack that ends in this function.
fn stack<'a>(scan: &'a Value, function: &str) -> &'a Value {
    let found = items(&scan["stacks"]).find(|it| items(&it["stack"]).any(|name| name == function));
    found.unwrap_or_else(|| panic!("{function} is not among {:#}", scan["stacks"]))
}

#[test]
fn an_old_group_looks_like_the_stack_that_allocates_such_blocks_today() {
    for options in
        [&["--sample", "exact", "--max-overhead", "none"][..], &["--gate", "--sample", "4KiB"]]
    {
        let mut target = Running::target(&[&program("lost-glibc")]);
        let daemon = Daemon::start(&target.pid(), options);
        let truth = target.step().0;
        target.wait_until_asleep();
        let scan = daemon.json(&["heap", "--holders"]);
        let (plain, held) = (group(&scan, "size", 200), group(&scan, "size", 424));
        assert_eq!(plain["blocks"], 10_500);
        assert_eq!(items(&plain["looks_like"]).last().unwrap(), "lose_plainly");
        assert_eq!(items(&held["looks_like"]).last().unwrap(), "hold");
        assert!(group(&scan, "size", 1000)["looks_like"].is_null());
        // The gate knows the address of each sample, and must not pass for its holder.
        assert_eq!(
            [&stack(&scan, "lose_plainly")["verdict"], &stack(&scan, "hold")["verdict"]],
            ["lost", "held"]
        );
        assert!(number(&scan["lost_blocks"]) > truth["lost"]);
        assert!(
            stdout_of(&mut daemon.ask(&["heap"]))
                .contains("looks like the blocks that are allocated today by lose_plainly")
        );
    }
}

#[test]
fn without_a_census_the_stacks_that_lose_their_blocks_are_still_found() {
    for allocator in ["mimalloc", "tcmalloc", "musl"] {
        let mut target = Running::target(&[&program(&format!("lost-{allocator}"))]);
        let daemon = Daemon::exact(&target.pid());
        target.step();
        target.wait_until_asleep();
        let scan = daemon.json(&["heap"]);
        assert!(
            number(&stack(&scan, "lose_plainly")["lost_blocks"]) > 400,
            "{allocator}: {scan:#}"
        );
        assert_eq!(stack(&scan, "hold")["held_blocks"], 500, "{allocator}: {scan:#}");
        assert!(notices(&scan).contains("may still leak"), "{allocator}: {}", notices(&scan));
    }
}

#[test]
fn leaks_tells_on_request_whether_a_suspects_blocks_are_lost_or_held() {
    let scratch = Scratch::default();
    let held = Running::start(command(&[&sessions(&scratch).0]));
    let lost = Running::target(&[&program("census-glibc"), "growing-slowly", "512"]);
    let daemon = Daemon::start(&held.pid(), &["--pid", &lost.pid()]);
    wait_until("both are suspects", || items(&daemon.json(&["leaks"])["suspects"]).count() == 2);
    assert!(daemon.json(&["leaks"])["suspects"][0]["reach"].is_null());
    let leaks = daemon.json(&["leaks", "--holders"]);
    let reach = |target: &Running| {
        &items(&leaks["suspects"])
            .find(|it| it["pid"].as_u64() == target.pid().parse().ok())
            .unwrap()["reach"]
    };
    assert_eq!(
        (&reach(&held)["lost_blocks"], &reach(&held)["holders"][0]["name"]),
        (&json!(0), &json!("sessions"))
    );
    assert!(
        number(&reach(&lost)["lost_blocks"]) > 20 * number(&reach(&lost)["held_blocks"]),
        "{leaks:#}"
    );

    let recording = scratch.path("out.memtrace");
    stdout_of(&mut daemon.ask(&["export", "--format", "recording", "-o", &recording]));
    let text = stdout_of(&mut recording.ask(&["leaks", "--holders"]));
    assert!(
        text.contains("are held by sessions → ") && text.contains("so this is a leak"),
        "{text}"
    );
}

#[test]
fn a_scan_is_stored_whether_or_not_its_process_is_traced() {
    let [mut traced, untraced] =
        ["lost-glibc", "kinds"].map(|name| Running::target(&[&program(name)]));
    let mut daemon = Daemon::exact(&traced.pid());
    assert_fails(&mut daemon.ask(&["heap", "--at", "0s"]), 1, &["no stored scan"]);
    let other = daemon.json(&["heap", "--pid", &untraced.pid()]);
    let own = daemon.json(&["heap", "--holders"]);
    assert_eq!(holder(&own, "registry")["blocks"], 10_000);
    traced.finish();
    daemon.process.finish();
    let stored = |options: &[&str]| daemon.data_dir.json(&[&["heap"], options].concat());
    for (stored, fresh) in
        [(stored(&["--previous"]), own), (stored(&["--pid", &untraced.pid()]), other)]
    {
        assert!(
            ["groups", "holders", "at", "notices"].iter().all(|it| stored[it] == fresh[it]),
            "{stored:#}"
        );
    }
    assert_fails(
        &mut daemon.data_dir.ask(&["heap", "--holders", "--pid", &untraced.pid()]),
        1,
        &["without --holders"],
    );
}

fn the_page_shows_the_last_scan(engine: Engine) {
    let target = Running::target(&[&program("kinds")]);
    let daemon = Daemon::exact(&target.pid());
    let (_server, page) = serve(daemon.ask(&["ui"]));
    let browser = Browser::open(engine, &page);
    browser.wait_for("#account", "malloc (glibc");
    assert_eq!(browser.evaluate("document.getElementById('scan').hidden"), true);
    let said = stdout_of(&mut daemon.ask(&["heap", "--holders"]));
    browser.wait_for("#heap", said.lines().next().unwrap());
    browser.wait_for("#heap", "shop::carts → 56 B → shop::Cart<shop::Item> → shop::Item");
}

#[test]
fn a_scan_takes_the_right_to_trace_and_a_reader_gets_the_stored_one() {
    let (target, scratch) = (Running::target(&[&program("kinds")]), Scratch::default());
    let (address, control) = (format!("127.0.0.1:{}", http::free_port()), scratch.path("control"));
    std::fs::write(&control, "stronger\n").unwrap();
    let _daemon = Daemon::start(
        &target.pid(),
        &["--listen", &address, "--token", "secret", "--control-token-file", &control],
    );
    let heap = |token: &str| {
        let mut client = memtrace(&["heap", "--format", "json", "--server", &address]);
        client.env("MEMTRACE_TOKEN", token);
        client
    };
    assert_fails(&mut heap("secret"), 1, &["control token"]);
    assert!(!stdout_of(&mut heap("stronger")).contains("last stored scan"));
    assert!(stdout_of(&mut heap("secret")).contains("last stored scan"));
}

/// Whoever opens this file waits until the result is dropped.
fn hold_up_readers_of(path: &str) -> Fanotify {
    let flags = InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC;
    let (hold, file) = (Fanotify::init(flags, EventFFlags::O_RDONLY).unwrap(), File::open(path));
    hold.mark(MarkFlags::FAN_MARK_ADD, MaskFlags::FAN_OPEN_PERM, file.unwrap(), None::<&str>)
        .unwrap();
    hold
}

#[test]
fn one_scan_runs_at_a_time_shows_its_progress_and_ends_with_its_client() {
    let (traced, scratch) = (Running::target(&[&program("lost-glibc")]), Scratch::default());
    let library = scratch.copy(format!("{}/libm.so.6", libraries_in("")), "libm.so.6");
    let scanned =
        Running::target(&["env", &format!("LD_PRELOAD={library}"), &program("lost-glibc")]);
    let daemon = Daemon::exact(&traced.pid());
    // A scan reads the libraries in its first step, so it lasts for as long as the test needs it.
    let hold = hold_up_readers_of(&library);
    let (screen, server) = (scratch.path("screen"), daemon.options());
    // A shell has its background jobs ignore SIGINT, and these tests may be one.
    let heap = [
        "env",
        "--default-signal=INT",
        &*binary("memtrace"),
        "heap",
        "--holders",
        "--pid",
        &scanned.pid(),
        &server[0],
        &server[1],
    ];
    let mut script = command(&[
        "script",
        "--quiet",
        "--flush",
        "--command",
        &heap.map(quoted).join(" "),
        &screen,
    ]);
    script.env("TERM", "xterm");
    let mut terminal = Running::start(script);
    wait_until("progress is shown", || {
        std::fs::read_to_string(&screen).is_ok_and(|it| it.contains("%… "))
    });
    // This is Ctrl-C.
    terminal.send("\x03");
    terminal.read_to_end();
    assert_fails(&mut daemon.ask(&["heap"]), 1, &["another scan"]);
    drop(hold);
    wait_until("the turn is free", || daemon.ask(&["heap"]).output().unwrap().status.success());
    assert_fails(
        &mut daemon.ask(&["heap", "--at", "0s", "--pid", &scanned.pid()]),
        1,
        &["no stored scan"],
    );
}
