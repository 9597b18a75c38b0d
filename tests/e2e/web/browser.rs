//! Headless Chromium, driven by the DevTools protocol over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::until;

/// Chromium reads commands on descriptor 3 and answers on 4.
const LAUNCH: &str = r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#;
const FLAGS: [&str; 8] = [
    "--headless",
    "--remote-debugging-pipe",
    // Its sandbox refuses to start as root, and it only ever loads the test's own pages.
    "--no-sandbox",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-dev-shm-usage",
    "--disable-gpu",
];

/// Names under `.test` lead to loopback, and no other name leads anywhere.
pub struct Browser {
    chromium: Child,
    answers: BufReader<ChildStdout>,
    session: Option<Value>,
    sent: u64,
    /// Uncaught exceptions, and whatever the content policy had to stop.
    pub complaints: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        let profile = TempDir::with_prefix("evalq-chromium-").unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", LAUNCH, "sh"]).args(FLAGS).arg(format!("--user-data-dir={}", profile.path().display()));
        let mut chromium = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(chromium.stdout.take().unwrap());
        let mut browser = Self { chromium, answers, session: None, sent: 0, complaints: vec![], _profile: profile };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let tab = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", tab)["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        browser
    }

    /// Null for a call that failed, as one does in the middle of a navigation.
    fn call(&mut self, method: &str, params: Value) -> Value {
        self.sent += 1;
        let mut command = json!({"id": self.sent, "method": method, "params": params});
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        self.chromium.stdin.as_ref().unwrap().write_all(format!("{command}\0").as_bytes()).unwrap();
        loop {
            let mut message = Vec::new();
            self.answers.read_until(0, &mut message).unwrap();
            assert_eq!(message.pop(), Some(0), "Chromium ended, or is not installed");
            let mut message: Value = serde_json::from_slice(&message).unwrap();
            if message["id"] == self.sent {
                return message["result"].take();
            }
            let entry = &message["params"]["entry"];
            if message["method"] == "Runtime.exceptionThrown"
                || (entry["source"] == "security" && entry["level"] == "error")
            {
                self.complaints.push(message);
            }
        }
    }

    pub fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        self.call("Runtime.evaluate", params)["result"]["value"].take()
    }

    #[track_caller]
    pub fn wait_for(&mut self, condition: &str) {
        until(condition, || self.evaluate(&format!("document.readyState == 'complete' && !!({condition})")) == true);
    }

    #[track_caller]
    pub fn sees(&mut self, text: &str) {
        self.wait_for(&format!("document.body.innerText.includes({})", json!(text)));
    }

    /// Does something that loads another page, and waits for that page.
    #[track_caller]
    pub fn leave_by(&mut self, action: impl FnOnce(&mut Self)) {
        self.evaluate("window.left = true");
        action(self);
        self.wait_for("!window.left");
    }

    #[track_caller]
    pub fn open(&mut self, url: &str) {
        self.leave_by(|browser| drop(browser.call("Page.navigate", json!({"url": url}))));
    }

    /// Clicks the first link or button with this text in it.
    #[track_caller]
    pub fn follow(&mut self, text: &str) {
        let all = "[...document.querySelectorAll('a[href], button')]";
        let found = format!("{all}.find(each => each.textContent.includes({}))", json!(text));
        self.wait_for(&found);
        self.leave_by(|browser| drop(browser.evaluate(&format!("{found}.click()"))));
    }

    /// A character, `Enter` or `Tab`.
    pub fn press(&mut self, key: &str) {
        let (text, code) = match key {
            "Enter" => ("\r", 13),
            "Tab" => ("", 9),
            character => (character, 0),
        };
        for kind in ["keyDown", "keyUp"] {
            let event = json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code});
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    /// Types into what has the focus, and presses Enter.
    #[track_caller]
    pub fn submit(&mut self, text: &str) {
        self.wait_for("document.activeElement.tagName == 'INPUT'");
        self.call("Input.insertText", json!({"text": text}));
        self.leave_by(|browser| browser.press("Enter"));
    }

    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let texts = format!("[...document.querySelectorAll({})].map(each => each.textContent)", json!(selector));
        serde_json::from_value(self.evaluate(&texts)).unwrap()
    }

    pub fn url(&mut self) -> String {
        self.evaluate("location.href").as_str().unwrap().into()
    }

    pub fn be_narrow_and_dark(&mut self) {
        let screen = json!({"width": 380, "height": 700, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen);
        self.call(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]}),
        );
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Closing the pipe makes Chromium shut down along with its helpers, which a kill would leave behind.
        drop(self.chromium.stdin.take());
        let _ = self.chromium.wait();
    }
}
