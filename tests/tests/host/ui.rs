//! The web page, in real browsers.

use std::fs;
use std::process::Command;

use memtrace_tests::{
    Browser, Cgroup, Daemon, Engine, Running, Sandbox, Scratch, Source, command, http, program,
    stdout_of, text, wait_until,
};
use serde_json::json;

use crate::manual::in_docs;
use crate::reports::moment_between;
use crate::tcp::certificate;

/// Makes each function a test in each browser.
macro_rules! in_each_browser {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            fn chromium() {
                super::$test(memtrace_tests::Engine::Chromium);
            }

            #[test]
            fn firefox() {
                super::$test(memtrace_tests::Engine::Firefox);
            }
        }
    )*};
}
pub(crate) use in_each_browser;

in_each_browser!(
    the_view_lives_in_the_address_and_starts_from_the_options,
    a_live_page_leads_from_a_suspect_to_its_line_and_rides_out_a_lost_daemon
);

/// Runs `memtrace ui`, and returns it with the page's address.
pub(crate) fn serve(ui: Command) -> (Running, String) {
    let mut server = Running::start(ui);
    let page = server.read_until("http://127.0.0.1:");
    (server, page)
}

/// Builds the manual's leaking C++ service. Returns it, and the file and line of its leak.
pub(crate) fn sessions(scratch: &Scratch) -> (String, String) {
    let (source, built) = (in_docs("cases/sessions.cpp"), scratch.path("sessions"));
    stdout_of(&mut command(&["g++", "-g", "-O1", "-o", &built, &source]));
    let line = fs::read_to_string(source).unwrap().lines().position(|it| it.contains("resize"));
    (built, format!("sessions.cpp:{}", line.unwrap() + 1))
}

/// The last of the times in a text, with its zone.
fn last_time(text: &str) -> &str {
    let end = text.rfind(" IST").unwrap_or_else(|| panic!("no time in `{text}`"));
    &text[end - "2026-01-31 14:05:00".len()..end]
}

fn the_view_lives_in_the_address_and_starts_from_the_options(engine: Engine) {
    let scratch = Scratch::default();
    let name = "<img src=x>";
    let mut target =
        Running::target(&[&scratch.copy(program("volume-glibc"), name), "blocks", "10"]);
    let mut daemon = Daemon::exact(&target.pid());
    let moment = moment_between(&mut target);
    target.finish();
    daemon.process.finish();
    let options = ["ui", "--since", "1h", "--focus", "nothing", "--trace", "1"];
    let (_server, page) = serve(daemon.data_dir.ask(&options));
    let guess = format!("{}{}/status", &page[..page.len() - 33], "0".repeat(32));
    assert_eq!(http::get(&guess, None).0, 403);
    for route in ["status", "timelines", "leaks", "profile"] {
        assert_eq!(http::get(&format!("{page}{route}?metric=inuse_space"), None).0, 200);
    }

    let browser = Browser::open(engine, &page);
    browser.wait_for("#chosen", &format!("trace {name} (pid {})", target.pid()));
    let inputs =
        browser.evaluate("[...document.forms[0].querySelectorAll('input')].map(it => it.value)");
    assert_eq!(inputs, json!(["1h", "", "nothing", ""]));
    browser.click("#show-stacks");
    browser.wait_for("#headline", " 0 B");
    for option in ["focus", "since", "trace"] {
        browser.click(&format!(".chip[name={option}]"));
    }
    browser.wait_for("#top", "many_blocks\n2.0 KiB");
    assert_eq!(browser.evaluate("document.images.length"), 0);

    browser.click("#show-overview");
    browser.click("#verdict summary");
    let said = daemon.data_dir.ask(&["leaks", "--notes"]).output().unwrap();
    let (said, shown) = (text(&[said.stdout, said.stderr].concat()), browser.text("#verdict"));
    assert!(
        said.contains("a verdict takes 20s") && said.contains("exited with status 0"),
        "{said}"
    );
    assert!(
        said.lines().all(|line| shown.contains(line.trim_start_matches("note: "))),
        "{said}\n{shown}"
    );

    let totals = &daemon.data_dir.json(&["status"])["traces"][0]["totals"];
    let [start, end] = ["start", "end"].map(|name| totals[name].as_f64().unwrap());
    let share = (moment[1..].parse::<f64>().unwrap() + 0.2 - start) / (end - start);
    browser.click("#show-stacks");
    browser.drag("#timeline", [0.053 + 0.947 * share, 0.999], 30.0);
    browser.wait_for("#top", "many_blocks\n1000 B");
    browser.drag("#flame", [0.5, 0.5], 27.0);
    browser.type_into("#search", "MANY_.*s");
    browser.wait_for("#matched", "1000 B (100.0%) matched");
    browser.click("option[value=inuse_objects]");
    browser.click("#theme");
    let address = browser.evaluate("location.hash").to_string();
    let keys = ["since=", "zoom=_start", "search=MANY_", "theme=dark"];
    assert!(keys.iter().all(|key| address.contains(key)), "{address}");

    browser.send("refresh", &json!({}));
    browser.wait_for("#matched", "10 (100.0%) matched");
    browser.click(".chip[name=since]");
    browser.wait_for("#matched", "20 (100.0%) matched");
    browser.type_into("[name=ignore]", &format!("(open{}", Browser::ENTER));
    browser.wait_for("#problem", "unclosed group");
    assert!(browser.text("#top").contains("many_blocks"));
}

fn a_live_page_leads_from_a_suspect_to_its_line_and_rides_out_a_lost_daemon(engine: Engine) {
    let scratch = Scratch::default();
    let (service, line) = sessions(&scratch);
    let targets = [(); 2].map(|()| Running::start(command(&[&service])));
    let address = format!("127.0.0.1:{}", http::free_port());
    let [certificate, key] = certificate(&scratch, "IP:127.0.0.1");
    let start_daemon = || {
        Daemon::with(&targets[0].pid(), |daemon| {
            daemon.args(["--pid", &targets[1].pid(), "--listen", &address]);
            daemon.args(["--sample", "exact", "--max-overhead", "none"]);
            daemon
                .args(["--tls-cert", &certificate, "--tls-key", &key])
                .env("MEMTRACED_TOKEN", "secret");
        })
    };
    let mut daemon = start_daemon();
    let mut ui = ["--server".to_owned(), address.clone()].ask(&["ui", "--tls-ca", &certificate]);
    ui.env("MEMTRACE_TOKEN", "secret").env("TZ", "IST-5:30");
    let (_server, page) = serve(ui);
    let browser = Browser::open(engine, &page);

    // Nobody touches the page until it has a verdict, which takes 20 s.
    let titles =
        targets.each_ref().map(|it| format!("open_session in sessions (pid {})", it.pid()));
    titles.iter().for_each(|title| browser.wait_for("#verdict", title));
    browser.wait_for("#account", "malloc (glibc");
    browser.wait_for("#state", "Live");
    let [state, verdict, legend] = browser.texts(["#state", "#verdict > .faint", "#legend strong"]);
    assert_eq!([last_time(&verdict), last_time(&legend)], [last_time(&state); 2]);
    browser.point_at("#timeline", 0.3, 40.0);
    wait_until("the legend shows the moment that is pointed at", || {
        last_time(&browser.text("#legend")) < last_time(&state)
    });

    browser.click("#pause");
    browser.wait_for("#state", "Paused");
    let paused = browser.text("#state");
    let watched = || daemon.report(&[]).watched_ms;
    let before = watched();
    wait_until("the page would have asked again", || watched() > before + 6000);
    let first = browser.text("button.entry strong").lines().next().unwrap().to_owned();
    browser.type_into("button.entry", Browser::ENTER);
    let process = first.split(" in ").nth(1).unwrap().split(',').next().unwrap();
    browser.wait_for("#headline", &format!("{process} · "));
    let [state, headline, origin] = browser.texts(["#state", "#headline", "#frame .origin"]);
    assert!(state == paused && last_time(&headline) == last_time(&paused), "{state}: {headline}");
    assert!(origin.starts_with("open_session") && origin.ends_with(&line), "{origin}");
    let zoom = browser.evaluate("new URLSearchParams(location.hash).getAll('zoom')");
    let calls = browser.evaluate("document.querySelectorAll('#frame li').length");
    assert_eq!(zoom.as_array().unwrap().len() as u64, calls.as_u64().unwrap() + 1, "{zoom}");

    browser.type_into(
        "#flame",
        &[Browser::ESCAPE, &Browser::DOWN.repeat(7), Browser::UP, Browser::ENTER].concat(),
    );
    browser.wait_for("#frame h2", "handle");
    browser.type_into("#search", "operator[]x");
    browser.wait_for("#matched", "0 B (0.0%) matched");
    browser.type_into("#search", Browser::BACKSPACE);
    browser.wait_for("#matched", "iB (");
    assert!(browser.text("#origins").starts_with("open_session"));
    browser.type_into("#top button[title*=_Rb_tree_node]", Browser::ENTER);
    browser.wait_for("#frame h2", "<…>");
    assert!(browser.text("#frame .whole").contains("std::pair<long const, std::vector<char"));

    browser.type_into("[name=ignore]", &format!("log_request{}", Browser::ENTER));
    wait_until("the cache is left out", || !browser.text("#top").contains("_M_construct"));
    assert_eq!(browser.text("#state"), paused);

    browser.click("#pause");
    daemon.stop();
    browser.click("#refresh");
    browser.wait_for("#state", "Connection lost");
    let [problem, top] = browser.texts(["#problem", "#top"]);
    assert!(problem.contains(&address) && top.contains("allocate"), "{problem}\n{top}");
    assert_eq!(
        browser.evaluate("document.getElementById('processes').textContent.includes('live')"),
        false
    );
    let _successor = start_daemon();
    browser.wait_for("#state", "Live");
    assert_eq!(browser.text("#problem"), "");
}

#[test]
fn after_an_oom_kill_the_page_shows_what_filled_the_limit() {
    let (cgroup, sandbox) = (Cgroup::with_limit("page", 24 << 20), Sandbox::default());
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut daemon = Daemon::selecting(&sandbox, &["--cgroup", cgroup.0.to_str().unwrap()]);
    let words = [
        &*program("growing"),
        "leaking",
        "600",
        directory.path().to_str().unwrap(),
        "closed_files",
    ];
    let mut target = sandbox.target(&cgroup.joining(&words));
    daemon.process.read_until("(closed_files)");
    let (_server, page) = serve(daemon.ask(&["ui"]));
    let browser = Browser::open(Engine::Chromium, &page);
    browser.wait_for("#account", "of a 24.0 MiB limit");
    browser.wait_for("#state", "Live");
    assert!(browser.text("#account td").starts_with("cgroup"));

    target.resume();
    browser.wait_for("#kills", "was OOM-killed at");
    browser.click("#kills button");
    browser.wait_for("#account", "The OOM killer struck");
    let [finding, legend] = browser.texts(["#account .entry", "#legend"]);
    assert!(finding.contains("/dev/shm/"), "{finding}");
    assert!(
        legend.contains("shared memory and tmpfs") && legend.contains("limit 24.0 MiB"),
        "{legend}"
    );
}
