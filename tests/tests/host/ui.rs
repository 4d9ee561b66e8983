//! The web page, in a real browser.

use memtrace_tests::{Browser, Daemon, Running, Scratch, Source, http, program};
use serde_json::json;

use crate::reports::moment_between;

#[test]
fn dragging_zooming_and_searching_change_the_view_and_its_address() {
    let scratch = Scratch::default();
    let name = "<img src=x>";
    let mut target =
        Running::target(&[&scratch.copy(program("volume-glibc"), name), "blocks", "10"]);
    let mut daemon = Daemon::exact(&target.pid());
    let moment = moment_between(&mut target);
    target.finish();
    daemon.process.finish();
    let mut server = Running::start(daemon.data_dir.ask(&["ui"]));
    let page = server.read_until("http://127.0.0.1:");
    let guess = format!("{}{}/status", &page[..page.len() - 33], "0".repeat(32));
    assert_eq!(http::get(&guess, None).0, 403);

    let browser = Browser::open(&page);
    browser.wait_for("top", "many_blocks2.0 KiB");
    browser.wait_for("processes", name);
    browser.wait_for("suspects", "a verdict takes 20s");
    assert_eq!(browser.evaluate("document.images.length"), 0);

    let totals = &daemon.data_dir.json(&["status"])["traces"][0]["totals"];
    let [start, end] = ["start", "end"].map(|name| totals[name].as_f64().unwrap());
    let share = (moment[1..].parse::<f64>().unwrap() + 0.2 - start) / (end - start);
    browser.drag("timeline", [0.07 + 0.93 * share, 0.999], 50.0);
    browser.wait_for("top", "many_blocks1000 B");
    browser.drag("flame", [0.5, 0.5], 27.0);
    browser.type_into("#search", "many_");
    browser.wait_for("matched", "1000 B matched (100.0%)");
    browser.click("option[value=inuse_objects]");
    browser.click("#theme");
    let address = browser.evaluate("location.hash").to_string();
    assert!(
        ["since=", "zoom=_start", "search=many_", "theme=dark"]
            .iter()
            .all(|part| address.contains(part)),
        "{address}"
    );

    browser.send("refresh", &json!({}));
    browser.wait_for("matched", "10 matched");
    browser.click("#reset");
    browser.wait_for("matched", "20 matched");
}
