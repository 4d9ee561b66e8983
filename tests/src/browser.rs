//! A headless browser, driven through WebDriver.

use serde_json::{Value, json};

use crate::{Running, Scratch, command, http, program, wait_until};

#[derive(Clone, Copy)]
pub enum Engine {
    Chromium,
    Firefox,
}

pub struct Browser {
    session: String,
    _driver: Running,
    _profile: Scratch,
}

/// The size of a small laptop's screen.
const SCREEN: [u32; 2] = [1366, 768];

fn post(url: &str, body: &Value) -> Value {
    let request = http::agent().post(url).header("Content-Type", "application/json");
    let mut response = request.send(body.to_string()).unwrap();
    let answer: Value =
        serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap();
    assert!(response.status().is_success(), "{body}: {answer}");
    answer["value"].clone()
}

impl Engine {
    /// Starts the driver, and returns it with its port. The browser lives in Tokyo, where no test's memtrace does.
    fn start(self, profile: &Scratch) -> (Running, String) {
        let (mut driver, phrase) = match self {
            Self::Chromium => {
                (command(&["chromedriver", "--port=0"]), "started successfully on port")
            }
            Self::Firefox => {
                let mut driver = command(&[&program("geckodriver/bin/geckodriver"), "--port=0"]);
                driver.args(["--websocket-port=0", "--profile-root", &profile.path(".")]);
                driver.env("HOME", profile.path("."));
                (driver, "Listening on")
            }
        };
        driver.env("TZ", "Asia/Tokyo");
        let mut driver = Running::start(driver);
        let line = driver.read_until(phrase);
        (driver, line.trim_end_matches('.').rsplit([' ', ':']).next().unwrap().to_owned())
    }

    fn options(self, profile: &Scratch) -> Value {
        match self {
            Self::Chromium => {
                let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                             --disable-component-update --disable-sync";
                let directory = format!("--user-data-dir={}", profile.path("profile"));
                let sandbox = nix::unistd::geteuid().is_root().then_some("--no-sandbox");
                let flags: Vec<_> = flags.split(' ').chain([&*directory]).chain(sandbox).collect();
                json!({ "goog:chromeOptions": { "args": flags } })
            }
            // Without names to look up, Firefox can reach only the addresses that a test gives it.
            Self::Firefox => {
                json!({ "moz:firefoxOptions": { "args": ["-headless"], "prefs": { "network.dns.disabled": true } } })
            }
        }
    }
}

impl Browser {
    /// Keys that have no character, as WebDriver numbers them.
    pub const BACKSPACE: &str = "\u{e003}";
    pub const ENTER: &str = "\u{e007}";
    pub const ESCAPE: &str = "\u{e00c}";
    pub const UP: &str = "\u{e013}";
    pub const DOWN: &str = "\u{e015}";

    pub fn open(engine: Engine, page: &str) -> Self {
        let profile = Scratch::default();
        let (driver, port) = engine.start(&profile);
        let sessions = format!("http://127.0.0.1:{port}/session");
        let created = post(
            &sessions,
            &json!({ "capabilities": { "alwaysMatch": engine.options(&profile) } }),
        );
        let session = format!("{sessions}/{}", created["sessionId"].as_str().unwrap());
        let browser = Self { session, _driver: driver, _profile: profile };
        browser.send("window/rect", &json!({ "width": SCREEN[0], "height": SCREEN[1] }));
        browser.visit(page);
        browser
    }

    pub fn visit(&self, page: &str) {
        self.send("url", &json!({ "url": page }));
    }

    pub fn send(&self, command: &str, body: &Value) -> Value {
        post(&format!("{}/{command}", self.session), body)
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.send("execute/sync", &json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// What the elements that match each selector show, all at one instant.
    pub fn texts<const N: usize>(&self, selectors: [&str; N]) -> [String; N] {
        let shown = "[...document.querySelectorAll(it)].filter(it => it.checkVisibility()).map(it => it.innerText)";
        let texts =
            self.evaluate(&format!("{}.map(it => {shown}.join('\\n'))", json!(selectors[..])));
        std::array::from_fn(|index| texts[index].as_str().unwrap().to_owned())
    }

    pub fn text(&self, selector: &str) -> String {
        self.texts([selector]).concat()
    }

    pub fn wait_for(&self, selector: &str, phrase: &str) {
        wait_until(&format!("{selector} says {phrase}"), || self.text(selector).contains(phrase));
    }

    fn find(&self, selector: &str) -> String {
        let found = self.send("element", &json!({ "using": "css selector", "value": selector }));
        found.as_object().unwrap().values().next().unwrap().as_str().unwrap().to_owned()
    }

    pub fn click(&self, selector: &str) {
        self.send(&format!("element/{}/click", self.find(selector)), &json!({}));
    }

    /// Gives an element the focus, and presses keys.
    pub fn type_into(&self, selector: &str, text: &str) {
        self.evaluate(&format!("document.querySelector({}).focus()", json!(selector)));
        let press =
            |key: char| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let actions: Vec<Value> = text.chars().flat_map(press).collect();
        self.send(
            "actions",
            &json!({ "actions": [{ "type": "key", "id": "keys", "actions": actions }] }),
        );
    }

    /// A move of the mouse to a share of an element's width, so far below its top.
    fn moving(&self, selector: &str, share: f64, down: f64) -> Value {
        let area = self.evaluate(&format!(
            "document.querySelector({}).getBoundingClientRect().toJSON()",
            json!(selector)
        ));
        let side = |name: &str| area[name].as_f64().unwrap();
        json!({ "type": "pointerMove", "x": (side("x") + share * side("width")) as u32, "y": (side("y") + down) as u32 })
    }

    fn use_mouse(&self, actions: &[Value]) {
        self.send(
            "actions",
            &json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": actions }] }),
        );
    }

    pub fn point_at(&self, selector: &str, share: f64, down: f64) {
        self.use_mouse(&[self.moving(selector, share, down)]);
    }

    /// Presses and releases the mouse at two shares of an element's width.
    pub fn drag(&self, selector: &str, shares: [f64; 2], down: f64) {
        let [from, to] = shares.map(|share| self.moving(selector, share, down));
        let [press, release] =
            ["pointerDown", "pointerUp"].map(|kind| json!({ "type": kind, "button": 0 }));
        self.use_mouse(&[from, press, to, release]);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = http::agent().delete(&self.session).call();
    }
}
