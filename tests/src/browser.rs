//! Headless Chromium, driven through chromedriver.

use serde_json::{Value, json};

use crate::{Running, Scratch, command, http, wait_until};

pub struct Browser {
    session: String,
    _driver: Running,
    _profile: Scratch,
}

fn post(url: &str, body: &Value) -> Value {
    let mut response = http::agent().post(url).send(body.to_string()).unwrap();
    let answer: Value =
        serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap();
    assert!(response.status().is_success(), "{body}: {answer}");
    answer["value"].clone()
}

impl Browser {
    pub fn open(page: &str) -> Self {
        let mut driver = Running::start(command(&["chromedriver", "--port=0"]));
        let line = driver.read_until("started successfully on port");
        let port = line.trim_end_matches('.').rsplit(' ').next().unwrap();
        let profile = Scratch::default();
        let flags = format!(
            "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
             --disable-component-update --disable-sync --window-size=1400,900 --user-data-dir={}",
            profile.path("profile")
        );
        let sandbox = nix::unistd::geteuid().is_root().then_some("--no-sandbox");
        let options = json!({ "goog:chromeOptions": { "args": flags.split(' ').chain(sandbox).collect::<Vec<_>>() } });
        let sessions = format!("http://127.0.0.1:{port}/session");
        let created = post(&sessions, &json!({ "capabilities": { "alwaysMatch": options } }));
        let session = format!("{sessions}/{}", created["sessionId"].as_str().unwrap());
        let browser = Self { session, _driver: driver, _profile: profile };
        browser.send("url", &json!({ "url": page }));
        browser
    }

    pub fn send(&self, command: &str, body: &Value) -> Value {
        post(&format!("{}/{command}", self.session), body)
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.send("execute/sync", &json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn wait_for(&self, id: &str, phrase: &str) {
        wait_until(&format!("#{id} says {phrase}"), || {
            self.evaluate(&format!("document.getElementById('{id}').textContent"))
                .as_str()
                .unwrap()
                .contains(phrase)
        });
    }

    fn find(&self, selector: &str) -> String {
        let found = self.send("element", &json!({ "using": "css selector", "value": selector }));
        found.as_object().unwrap().values().next().unwrap().as_str().unwrap().to_owned()
    }

    pub fn click(&self, selector: &str) {
        self.send(&format!("element/{}/click", self.find(selector)), &json!({}));
    }

    pub fn type_into(&self, selector: &str, text: &str) {
        self.send(&format!("element/{}/value", self.find(selector)), &json!({ "text": text }));
    }

    /// Presses and releases the mouse at shares of an element's width, so far below its top.
    pub fn drag(&self, id: &str, shares: [f64; 2], down: f64) {
        let area =
            self.evaluate(&format!("document.getElementById('{id}').getBoundingClientRect()"));
        let side = |name: &str| area[name].as_f64().unwrap();
        let [from, to] = shares.map(|share| {
            json!({ "type": "pointerMove", "x": (side("x") + share * side("width")) as u32, "y": (side("y") + down) as u32 })
        });
        let actions = json!([from, { "type": "pointerDown", "button": 0 }, to, { "type": "pointerUp", "button": 0 }]);
        self.send(
            "actions",
            &json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": actions }] }),
        );
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = http::agent().delete(&self.session).call();
    }
}
