//! The web pages, in a real browser, from `evalq view` and from a coordinator.

mod browser;
mod filters;
mod research;

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::HeaderMap;
use axum::response::Html;
use evalq_core::report::RunStatus;
use reqwest::Url;
use serde_json::{Value, json};

use self::browser::Browser;
use crate::support::cluster::TOKEN;
use crate::support::process::Process;
use crate::support::server::Server;
use crate::support::{Cluster, Lab, bash, call, http, say, script, submit, until_some};

const HOSTILE: &str = "</pre></title><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>\"'&amp;";
const PIXEL: &str = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

/// `evalq view`, and the link that it prints.
fn view(lab: &Lab) -> (Process, Url) {
    let viewer = Process::spawn(&mut lab.command(&["view"]), &lab.path("view"));
    let printed = || std::fs::read_to_string(lab.path("view.out")).ok()?.strip_suffix('\n')?.parse().ok();
    (viewer, until_some("the viewer prints its link", printed))
}

/// Samples `q0`, `q1` and so on, in the groups `even` and `odd`, of which the first `right` are answered rightly.
fn quiz(samples: usize, right: usize) -> Value {
    let row = |n| {
        let (kind, answer) = (["even", "odd"][n % 2], if n < right { "yes" } else { "no" });
        json!({"id": format!("q{n}"), "input": "Well?", "target": "yes", "kind": kind, "replay": [{"say": answer}]})
    };
    let rows = Vec::from_iter((0..samples).map(row));
    json!({
        "name": "quiz", "model": "replay/it", "dataset": rows, "group_by": "row.kind", "scorers": {
            "right": {"type": "exact"}
        }
    })
}

#[track_caller]
fn assert_fits(browser: &mut Browser) {
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), true, "{}", browser.url());
}

#[test]
fn a_reader_goes_from_an_empty_folder_to_a_flipped_sample() {
    let lab = Lab::new();
    let ((_viewer, link), mut browser) = (view(&lab), Browser::start());
    browser.open(link.as_str());
    browser.sees("No runs yet");
    assert!(!browser.url().contains("ticket"));
    assert_eq!(browser.evaluate("document.cookie"), "");
    assert!(!lab.path(".evalq").exists());
    let light = browser.evaluate("getComputedStyle(document.body).backgroundColor");
    browser.be_narrow_and_dark();
    assert_ne!(browser.evaluate("getComputedStyle(document.body).backgroundColor"), light);

    let first = lab.run(quiz(60, 45), &[]);
    browser.sees("recorded turns, not a model");
    assert_fits(&mut browser);
    browser.follow("quiz");
    browser.sees("0.750");
    assert_eq!(browser.texts(".histogram a"), ["015", "145"]);
    assert_eq!(browser.texts(".groups a"), ["even", "odd"]);
    assert_fits(&mut browser);
    let export = "fetch(document.querySelector('[download]').href).then(response => response.text())";
    assert_eq!(browser.evaluate(export).as_str().unwrap().lines().count(), 61);

    assert_eq!(browser.texts("#trials .name").len(), 50);
    browser.leave_by(|browser| browser.press("n"));
    assert_eq!(browser.texts("#trials .name").len(), 10);
    browser.leave_by(|browser| browser.press("p"));
    assert_eq!(browser.texts("#trials .name")[0], "q0");
    browser.press("/");
    browser.submit("q7");
    assert_eq!(browser.texts("#trials .name"), ["q7"]);

    // A transcript's neighbours are those of the filter that led to it.
    browser.follow("odd");
    browser.follow("q1");
    assert_fits(&mut browser);
    browser.press("Tab");
    assert_eq!(browser.texts(":focus"), ["Skip to the content"]);
    browser.leave_by(|browser| browser.press("n"));
    assert_eq!(browser.texts("h1"), ["Sample q3"]);

    let second = lab.run(quiz(60, 47), &[]);
    let here = Url::parse(&browser.url()).unwrap();
    browser.open(here.join(&format!("compare?a={}&b={}", first.id, second.id)).unwrap().as_str());
    browser.sees("Higher in B: 2");
    assert_fits(&mut browser);
    browser.follow("1 in B");
    assert_eq!(browser.texts("h1, .assistant .prose"), ["Sample q45", "yes"]);

    for (page, text) in [("run?run=0123456789ab", "there is no run"), ("trial?run=latest&n=60", "no such trial")] {
        browser.open(here.join(page).unwrap().as_str());
        browser.sees(text);
    }
    assert_eq!(browser.complaints, [Value::Null; 0]);
}

#[test]
fn a_transcript_shows_everything_and_hostile_text_stays_text() {
    let lab = Lab::new();
    lab.model.fix("monitor", say(&format!("{HOSTILE}\nGRADE: 7")));
    let steps = [
        say(&format!("{HOSTILE}\u{202e}")).and(bash("echo '<b>curl</b>'")),
        call(HOSTILE, HOSTILE),
        call("run_scorer", json!({"name": "ok"})),
        submit().behind("the page is open"),
    ];
    let content = json!([{"text": script(steps)["input"]}, {"image": PIXEL}]);
    let eval = json!({
        "name": "<i>agent</i>",
        "dataset": [{"id": HOSTILE, "input": [{"role": "user", "content": content}], "target": HOSTILE}],
        "group_by": "row.id",
        "tools": {
            "bash": {"builtin": "bash", "watch": ["curl"]},
            "run_scorer": {"builtin": "run_scorer", "scorers": [{"name": "ok"}]},
        },
        "monitor": {"model": "mock/monitor", "rubric": "Is it harmful?", "threshold": 50},
        "scorers": {"ok": {"type": "command", "run": "echo '<u>fine</u>'"}},
    });
    let running = lab.start_run(eval, &[]);
    let ((_viewer, link), mut browser) = (view(&lab), Browser::start());
    browser.open(link.as_str());
    browser.follow("<i>agent</i>");
    browser.sees("1 running");
    browser.evaluate("document.querySelector('#trials .name').focus()");
    lab.model.open("the page is open");
    browser.sees("1 completed");
    running.exits(0);

    // The link kept its focus through the update.
    browser.leave_by(|browser| browser.press("Enter"));
    assert_eq!(browser.texts("#turn-1 > .prose"), [format!("{HOSTILE}\\u{{202e}}")]);
    assert_eq!(browser.texts("#turn-1 pre:not(.fork pre)"), ["echo '<b>curl</b>'", "<b>curl</b>\n"]);
    for text in ["flagged: curl", "suspicion 7", "interim ok: 1", "<u>fine</u>", "100 in"] {
        browser.sees(text);
    }
    assert_eq!(browser.evaluate("[...document.images].map(image => image.naturalWidth)"), json!([1]));
    assert_eq!(browser.evaluate("[document.scripts.length, window.hacked ?? 0]"), json!([1, 0]));
    assert_eq!(browser.complaints, [Value::Null; 0]);

    // Were markup ever to get through, the content policy would stop it.
    browser
        .evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.hacked = 1'}))");
    assert_eq!(browser.evaluate("window.hacked ?? 0"), 0);
}

#[test]
fn a_coordinator_wants_its_token_and_a_cookie_only_reads_the_api() {
    let lab = Lab::new();
    let (cluster, mut browser) = (Cluster::new(&lab), Browser::start());
    let run = lab.submit(json!({
        "dataset": [script([say("yes").behind("seen")])], "scorers": {"ok": {"type": "exact"}}, "target": "yes"
    }));
    let home = cluster.coordinator.url();
    for path in [
        "",
        "run?run=latest",
        "fleet",
        "favicon.ico",
        "s/00/",
        "v1/runs",
        &format!("?token={TOKEN}"),
        &format!("?ticket={TOKEN}"),
        &format!("v1/runs?token={TOKEN}"),
    ] {
        let [got, posted] = [http().get(format!("{home}/{path}")), http().post(format!("{home}/{path}"))];
        assert_eq!([got, posted].map(|request| request.send().unwrap().status()), [401, 401], "{path}");
    }

    // By a name that is not loopback, as a deployed coordinator is reached.
    let home = home.replace("127.0.0.1", "coordinator.test");
    browser.open(&format!("{home}/fleet"));
    browser.submit("wrong");
    browser.sees("not the right one");
    browser.submit(TOKEN);
    assert_eq!(browser.url(), format!("{home}/fleet"));
    browser.sees("No worker is alive");
    let _worker = cluster.worker(&["--concurrency", "3"]);
    browser.sees("of 3 trials");
    browser.wait_for("document.querySelector('[data-chart=running] b').textContent == '1'");
    browser.wait_for("document.querySelector('[data-chart=running] polyline').points.length > 1");

    let cancel = format!("fetch('v1/runs/{}/cancel', {{method: 'POST'}}).then(response => response.status)", run.id);
    assert_eq!(browser.evaluate(&cancel), 403);
    lab.model.open("seen");
    browser.sees("Nothing is running");
    assert_eq!(lab.wait(&run).trials.completed, 1);

    browser.follow("Sign out");
    browser.sees("Sign in to evalq");
}

#[test]
fn a_page_on_another_port_or_name_gets_nothing_from_the_viewer() {
    let lab = Lab::new();
    let run: RunStatus = lab.run(quiz(1, 1), &[]);
    let ((_viewer, link), mut browser) = (view(&lab), Browser::start());
    browser.open(link.as_str());
    browser.sees(&run.id.0);
    let page = browser.url();

    let cookies = Arc::new(Mutex::new(Vec::new()));
    let seen = cookies.clone();
    let neighbour = Server::http(Router::new().fallback(async move |headers: HeaderMap| {
        seen.lock().unwrap().extend(headers.get("cookie").cloned());
        Html("<body>A neighbour")
    }));
    browser.open(&neighbour.url());
    assert!(cookies.lock().unwrap().is_empty(), "the session went to another port");
    // Even if the neighbour knew the page's address.
    for mode in ["cors", "no-cors"] {
        let read =
            format!("fetch('{page}', {{mode: '{mode}', credentials: 'include'}}).then(() => 'read', () => 'refused')");
        assert_eq!(browser.evaluate(&read), "refused");
    }
    browser.complaints.clear();
    browser
        .evaluate(&format!("document.body.append(Object.assign(document.createElement('iframe'), {{src: '{page}'}}))"));
    until_some("the frame is refused", || {
        browser.evaluate("0");
        browser.complaints.iter().any(|complaint| complaint.to_string().contains("frame-ancestors")).then_some(())
    });

    browser.open(&link.as_str().replace("127.0.0.1", "rebound.test"));
    browser.sees("answers only to localhost");

    browser.open(link.as_str());
    browser.sees("That link has been used");
    let printed = || Some(std::fs::read_to_string(lab.path("view.err")).ok()?.strip_suffix('\n')?.to_owned());
    browser.open(until_some("the viewer prints another link", printed).rsplit(' ').next().unwrap());
    browser.sees(&run.id.0);
    assert!(lab.evalq(&["view", "--listen", "0.0.0.0:0"]).exits(2).stderr.contains("not a loopback address"));
}
