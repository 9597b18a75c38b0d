//! What is done with runs: sweeps, gates, rescoring, comparing, exporting and looking them up.

use std::fs;
use std::process::Command;

use evalq_core::report::RunStatus;
use serde_json::{Value, json};

use crate::support::{API_KEY, Lab, bash, say, script, submit};

/// Eight questions, of which the stand-in gets the first `right` right.
fn quiz(right: usize) -> Value {
    let rows = (0..8)
        .map(|n| json!({"id": format!("q{n}"), "input": format!("{n}?"), "target": if n < right { 42 } else { 7 }}));
    json!({"dataset": Vec::from_iter(rows), "scorers": {"right": {"type": "numeric"}}})
}

#[test]
fn a_sweep_makes_one_run_for_each_combination() {
    let lab = Lab::new();
    lab.model.fix("seven", say("7"));
    let mut spec = quiz(6);
    (spec["params"], spec["system"]) = (json!({"tone": "calm"}), json!("Be {{ params.tone }}."));
    let flags = ["--model", "mock/usual", "--model", "mock/seven", "--set", "tone=dry", "--set", "tone=warm"];
    let runs: Vec<RunStatus> = lab.start_run(spec, &flags).exits(0).json();

    let line = |run: &RunStatus| {
        let system = &json!(lab.results(run)[0].messages[0])["content"];
        format!("{} {} {system}", run.model.as_ref().unwrap(), run.scores["right"].mean.unwrap())
    };
    let mut lines = Vec::from_iter(runs.iter().map(line));
    lines.sort();
    let expected =
        ["seven 0.25", "usual 0.75"].map(|run| ["dry", "warm"].map(|tone| format!("mock/{run} \"Be {tone}.\"")));
    assert_eq!(lines, expected.concat());
}

#[test]
fn a_worse_run_shows_in_compare_and_misses_the_gate() {
    let lab = Lab::new();
    lab.model.fix("seven", say("7"));
    let baseline = lab.run(quiz(8), &[]);
    let gated = |require: Value| {
        let mut spec = quiz(8);
        spec["require"] = json!({"right": require});
        spec
    };
    lab.run(gated(json!({"min": 1, "no_worse_than": baseline.id})), &[]);
    for require in [json!({"min": 0.1}), json!({"no_worse_than": baseline.id})] {
        let missed: RunStatus = lab.start_run(gated(require), &["--model", "mock/seven"]).exits(4).json();
        assert_eq!(missed.missed.len(), 1);
    }

    let compared = &lab.json::<Value>(&["compare", &baseline.id.0[..8], "latest"])["scores"]["right"];
    assert_eq!((&compared["pairs"], &compared["difference"]), (&json!(8), &json!(-1.)));
    assert!((compared["p_value"].as_f64().unwrap() - 2. / 256.).abs() < 1e-12);

    lab.run(quiz(7), &[]);
    assert!(lab.evalq(&["compare", &baseline.id.0, "latest"]).exits(2).stderr.contains("q7"));
}

#[test]
fn a_gate_is_not_passed_against_part_of_a_baseline() {
    let lab = Lab::new();
    let mut spec = quiz(8);
    spec["budget"] = json!({"tokens": 1});
    let paused: RunStatus = lab.start_run(spec, &["--concurrency", "1"]).exits(1).json();
    assert_eq!(paused.scores["right"].scored, 1);

    let mut spec = quiz(8);
    spec["require"] = json!({"right": {"no_worse_than": paused.id}});
    let gated: RunStatus = lab.start_run(spec, &[]).exits(4).json();
    assert!(gated.missed[0].contains("unfinished"), "{:?}", gated.missed);
}

#[test]
fn rescoring_takes_new_targets_and_the_saved_files_but_no_new_question() {
    let lab = Lab::new();
    let input = &script([bash("echo 5 > answer"), submit()])["input"];
    let spec = |input: &Value, target: &str| {
        let scorer = json!({"type": "command", "env": {"T": "{{ target }}"}, "run": "grep -qx $T answer"});
        let rows = json!([{"input": input, "target": target}]);
        json!({"dataset": rows, "tools": {"bash": {"builtin": "bash"}}, "scorers": {"right": scorer}})
    };
    let first = lab.run(spec(input, "4"), &[]);
    let rescore = |run: &RunStatus, spec| lab.evalq(&["rescore", &run.id.0, lab.eval(spec), "--json"]);
    let second: RunStatus = rescore(&first, spec(input, "5")).exits(0).json();
    let means = [&first, &second].map(|run| lab.status(run).scores["right"].mean);
    assert_eq!(means, [Some(0.), Some(1.)]);
    assert_eq!(lab.results(&second)[0].messages, lab.results(&first)[0].messages);
    assert!(rescore(&first, spec(&json!("Another question"), "5")).exits(2).stderr.contains("another input"));

    lab.evalq(&["delete", &first.id.0]).exits(0);
    let third: RunStatus = rescore(&second, spec(input, "5")).exits(0).json();
    assert_eq!((third.scores["right"].mean, lab.model.requests()), (Some(1.), 2));
}

#[test]
fn each_rescore_of_plain_answers_takes_the_new_evals_sandbox() {
    let lab = Lab::new();
    let mut spec = json!({"dataset": [script([say("42")])]});
    let mut run = lab.run(spec.clone(), &[]);
    spec["scorers"] = json!({"mark": {"type": "command", "run": "cat mark", "value": "stdout"}});
    for mark in [0.25, 0.5] {
        spec["sandbox"] = json!({"setup": format!("echo {mark} > mark")});
        run = lab.json(&["rescore", &run.id.0, lab.eval(spec.clone())]);
        assert_eq!(run.scores["mark"].mean, Some(mark));
    }
}

#[test]
fn rescoring_keeps_the_params_that_the_model_was_given() {
    let lab = Lab::new();
    let mut spec = json!({"dataset": [script([say("42")]), script([say("42")])], "params": {"heat": 0.2, "key": "41"}});
    spec["dataset"][1]["id"] = json!("b");
    spec["dataset"][0]["id"] = json!("a");
    spec["generate"] = json!({"temperature": "{{ params.heat }}"});
    spec["target"] = json!("{{ params.key }}");
    spec["scorers"] = json!({"ok": {"type": "exact"}});
    let own = json!({"type": "command", "run": "[ $KEY = 42 ]", "env": {"KEY": "{{ params.key }}"}});
    spec["overrides"] = json!({"b": {"scorers": {"ok": own}}});
    let run = lab.run(spec.clone(), &["--set", "heat=0.9"]);
    spec["params"]["key"] = json!("42");
    let again: RunStatus = lab.json(&["rescore", &run.id.0, lab.eval(spec)]);
    assert_eq!((json!(again.params), again.scores["ok"].mean), (json!({"heat": 0.9, "key": "42"}), Some(1.)));
}

#[test]
fn rescoring_takes_the_runs_epochs_and_the_new_evals_variables() {
    let lab = Lab::new();
    lab.set_env("A", "p${B}");
    lab.set_env("B", "q");
    let old = json!({"dataset": [{}], "input": "Try {{ epoch }}", "tools": {"bash": {"builtin": "bash"}}});
    let first = lab.run(old.clone(), &["--epochs", "2"]);

    let mut new = old.clone();
    new["sandbox"] = json!({"pass_env": ["A", "B"]});
    new["scorers"] = json!({"ok": {"type": "command", "env": {"X": "${A}-${B}${C}"}, "run": "[ $X = 'p${B}-q${C}' ]"}});
    let second: RunStatus = lab.json(&["rescore", &first.id.0, lab.eval(new), "--pass-env", "A", "--pass-env", "B"]);
    assert_eq!((second.epochs, second.scores["ok"].mean), (2, Some(1.)));

    let mut other = old;
    other["input"] = json!("Try {{ epoch * epoch }}");
    let third = lab.run(other, &["--epochs", "2"]);
    assert_eq!(lab.json::<Value>(&["compare", &first.id.0, &third.id.0])["prompts_differ"], 1);
}

#[test]
fn a_run_is_shown_and_exported_and_its_key_is_nowhere_on_disk() {
    let lab = Lab::new();
    let mut row = script([bash("env | tee seen"), say("=1+1").and(submit())]);
    row["id"] = json!("sum");
    let run = lab.run(json!({"dataset": [row], "tools": {"bash": {"builtin": "bash"}}}), &["--epochs", "2"]);

    let shown = lab.evalq(&["show", &run.id.0[..4], "sum", "--epoch", "2"]).exits(0).stdout;
    assert!(shown.contains("PATH=") && shown.contains("=1+1"), "{shown}");
    lab.evalq(&["show", "latest", "product"]).exits(2);
    lab.evalq(&["status", "nothing"]).exits(2);

    lab.evalq(&["export", "latest", "--output", "run.jsonl"]).exits(2);
    lab.evalq(&["export", "latest", "--output", "new/folder/run.eval"]).exits(0);
    for (format, start) in [("csv", "\u{feff}\"sample_id\","), ("parquet", "PAR1"), ("inspect", "PK")] {
        lab.evalq(&["export", "latest", "--format", format, "--output", format]).exits(0);
        assert!(fs::read(lab.path(format)).unwrap().starts_with(start.as_bytes()), "{format}");
    }
    assert_eq!(fs::read_to_string(lab.path("csv")).unwrap().matches("\"'=1+1\"").count(), 2);

    let is_on_disk = |text| Command::new("grep").args(["-rqF", text]).arg(lab.path("")).status().unwrap().success();
    assert!(lab.model.keys().contains(API_KEY) && is_on_disk("PATH=") && !is_on_disk(API_KEY));
}
