//! The SVG pictures, as a browser shows them.

use memtrace_tests::{
    Browser, Engine, Recording, Running, Scratch, Source, memtrace, program, stdout_of,
};

use crate::ui::in_each_browser;

in_each_browser!(pictures_open_on_their_content_and_keep_whole_names);

/// The tooltips of the shapes that are on the screen.
fn visible_titles(browser: &Browser) -> String {
    let shapes = "[...document.querySelectorAll('title')].map(it => [it.textContent, it.parentNode.getBoundingClientRect()])";
    let is_visible =
        "box.bottom > 0 && box.top < innerHeight && box.right > 0 && box.left < innerWidth";
    let titles =
        format!("{shapes}.filter(([, box]) => {is_visible}).map(([title]) => title).join('\\n')");
    browser.evaluate(&titles).as_str().unwrap().to_owned()
}

fn pictures_open_on_their_content_and_keep_whole_names(engine: Engine) {
    let (recording, scratch) = (Recording::of(&[&program("templates")]), Scratch::default());
    let drawn = |words: &[&str]| {
        let file = scratch.path(&format!("{}.svg", words[0]));
        stdout_of(recording.ask(words).args(["-o", &file]));
        format!("file://{file}")
    };
    let browser = Browser::open(engine, &drawn(&["flame"]));
    let (titles, height) = (
        visible_titles(&browser),
        "document.documentElement.height.baseVal.value > 2 * innerHeight",
    );
    assert!(titles.contains("main (") && browser.evaluate(height) == true, "{titles}");

    browser.visit(&drawn(&["graph", "--focus", "Holder"]));
    let titles = visible_titles(&browser);
    assert!(titles.lines().any(|it| it.len() > 2000 && it.ends_with("::keep")), "{titles}");
    let width = || {
        browser
            .evaluate("document.querySelector('#graph rect').getBoundingClientRect().width")
            .as_f64()
            .unwrap()
    };
    let before = width();
    browser.type_into("svg", "++");
    assert!(width() > 1.5 * before);

    let (target, file) =
        (Running::target(&[&program("census-glibc"), "peak", "32"]), scratch.path("parts.svg"));
    stdout_of(&mut memtrace(&["explain", "--pid", &target.pid(), "-o", &file]));
    browser.visit(&format!("file://{file}"));
    let bar = |name: &str| {
        let title = format!(
            "[...document.querySelectorAll('title')].find(it => it.textContent.startsWith('{name}'))"
        );
        browser.evaluate(&format!("{title}.parentNode.width.baseVal.value")).as_f64().unwrap()
    };
    let tree = memtrace_tests::Tree::of_pid(&target.pid());
    let share = tree.total("malloc_free") as f64 / tree.bytes as f64;
    assert!((bar("free, but resident") / bar("census-glibc") - share).abs() < 0.02);
}
