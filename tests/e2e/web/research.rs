//! The pages for looking into runs: the table, search, Markdown, files, forks, a live trial, and steering.

use evalq_core::report::RunStatus;
use reqwest::Url;
use serde_json::{Value, json};

use super::{Browser, HOSTILE, TOKEN, assert_fits, view};
use crate::support::{Cluster, Lab, bash, say, script, submit};

#[test]
fn the_table_marks_and_plots_significant_differences() {
    let lab = Lab::new();
    crate::tables::sweep(&lab);
    let ((_viewer, link), mut browser) = (view(&lab), Browser::start());
    browser.open(link.as_str());
    browser.follow("Table");
    browser.sees("p = 0.094");
    assert_eq!(browser.texts(".grid td").iter().filter(|cell| cell.contains('↓')).count(), 1);
    assert_eq!([".plot circle", ".plot .hollow"].map(|selector| browser.texts(selector).len()), [6, 1]);
    let latex = "fetch(document.querySelector('[download$=tex]').href).then(response => response.text())";
    assert!(browser.evaluate(latex).as_str().unwrap().starts_with(r"\begin{tabular}{llrrr}"));

    browser.evaluate("[...document.querySelectorAll('.choices label')].filter(it => /riddles|other/.test(it.textContent)).forEach(it => it.click())");
    browser.follow("Show");
    assert_eq!(browser.texts(".grid tbody td").len(), 4);
    browser.be_narrow_and_dark();
    assert_fits(&mut browser);
    browser.follow("p = ");
    browser.follow("Side by side");
    let mut answers = browser.texts(".sides .assistant .prose");
    answers.sort();
    assert_eq!(answers, ["41", "42"]);
    assert_fits(&mut browser);
    assert_eq!(browser.complaints, [Value::Null; 0]);
}

#[test]
fn an_agent_is_watched_live_searched_and_forked_and_its_files_are_compared() {
    let lab = Lab::new();
    lab.write("repo/main.py", "a = 1\nb = 2\n");
    lab.write("repo/old.txt", "old\n");
    lab.write("repo/kept.txt", "kept\n");
    let edit = r#"sed -i 's/b = 2/b = "<b>"/' repo/main.py; rm repo/old.txt; echo new >repo/new.txt; date +%N"#;
    let said = format!("**Done**: \\( x^2 \\) {HOSTILE}");
    let mut row = script([bash(edit), say(&said).and(submit()).behind("seen")]);
    (row["id"], row["target"]) = (json!("it's"), json!("2"));
    let running = lab.start_run(
        json!({
            "dataset": [row], "tools": {"bash": {"builtin": "bash"}}, "sandbox": {"files": {"repo": {"path": "repo"}}},
            "scorers": {"ok": {"type": "regex", "pattern": r"x\^(\d)"}},
        }),
        &[],
    );
    let ((_viewer, link), mut browser) = (view(&lab), Browser::start());
    browser.open(link.as_str());
    browser.follow("lab");
    assert!(browser.texts("#steering button").is_empty(), "the viewer's link only reads");
    browser.follow("it's");
    browser.wait_for("document.querySelector('#turn-1 .result')");
    lab.model.open("seen");
    browser.wait_for("document.querySelector('#turn-2 .markdown math msup')");
    let run: RunStatus = running.exits(0).json();
    browser.sees("Answer read");

    let shown = "document.querySelector('#turn-2').innerText.includes('**Done**')";
    assert_eq!(browser.evaluate(shown), false);
    for is_raw in [true, false] {
        browser.press("r");
        assert_eq!(browser.evaluate(shown), is_raw);
    }
    assert_eq!(
        browser.evaluate("[document.scripts.length, document.images.length, window.hacked ?? 0]"),
        json!([1, 0, 0])
    );

    let command = browser.texts("#turn-1 .fork pre").remove(0);
    assert_eq!(command, format!(r#"evalq fork {} "it's" --turn 1"#, run.id));
    let fork: RunStatus = lab.json(&["fork", &run.id.0, "it's", "--turn", "1"]);
    let transcript = browser.url();
    browser.open(&transcript);
    browser.follow(&fork.id.0);
    browser.follow(&format!("in run {}", run.id));
    browser.sees("Forked here");
    browser.open(Url::parse(&transcript).unwrap().join(&format!("trial?run={}", fork.id)).unwrap().as_str());
    browser.sees("gave other output when it ran again");
    browser.follow("Side by side");
    assert_eq!(browser.texts(".whose .mono"), [&*fork.id.0, &*run.id.0]);

    browser.open(&transcript);
    browser.follow("Files");
    assert_eq!(browser.texts(".tree a"), ["changed main.py", "written new.txt", "deleted old.txt"]);
    assert_eq!(browser.texts(".diff .removed td:last-child"), ["b = 2", "old"]);
    assert_eq!(browser.texts(".diff .added td:last-child"), [r#"b = "<b>""#, "new"]);
    browser.be_narrow_and_dark();
    assert_fits(&mut browser);

    browser.open(&transcript);
    browser.follow("lab");
    assert_eq!(browser.texts("#trials .brief"), ["2", "2"]);
    browser.press("s");
    browser.submit(r#"B = "<b>""#);
    assert_eq!(browser.texts("#trials mark"), [r#"b = "<b>""#]);
    assert_eq!(browser.complaints, [Value::Null; 0]);
}

#[test]
fn only_a_runs_owner_steers_it_and_only_from_our_own_page() {
    let lab = Lab::new();
    let (cluster, mut browser) = (Cluster::new(&lab), Browser::start());
    let stranger = lab.json::<Value>(&["tokens", "create", "stranger"])["token"].as_str().unwrap().to_owned();
    let run = lab.submit(json!({"dataset": [script([say("yes")])]}));
    let page = format!("{}/run?run={}", cluster.coordinator.url(), run.id);
    let post = |key: &str| {
        let address = format!("steer-run?run={}&action=cancel", run.id);
        format!("fetch('{address}', {{method: 'POST', body: 'key={key}'}}).then(response => response.status)")
    };
    browser.open(&page);
    browser.submit(TOKEN);
    let key = browser.evaluate("document.querySelector('#steering button').value");
    assert_eq!(browser.evaluate(&post("guessed")), 403);
    for (button, state) in [("Pause", "paused"), ("Resume", "running")] {
        browser.follow(button);
        assert_eq!(lab.status(&run).state.as_str(), state);
    }
    let own = browser.url();

    browser.open(&page);
    browser.submit(&stranger);
    assert!(browser.texts("#steering button").is_empty());
    assert_eq!(browser.evaluate(&post(key.as_str().unwrap())), 403);
    browser.open(&own);
    browser.follow("End it for good");
    browser.sees("1 cancelled");
}
