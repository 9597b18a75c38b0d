//! Harbor task folders, run as they are.

mod parity;
mod settings;

use std::collections::BTreeMap;

use evalq_core::report::RunStatus;
use evalq_core::trial::TrialRecord;
use serde_json::json;

use crate::agents::example;
use crate::support::{Cluster, Lab, bash, say, script, submit, test_image};

const PASS: &str = "echo 1 >/logs/verifier/reward.txt";
const FAIL: &str = "echo 0 >/logs/verifier/reward.txt";

/// Writes a task that has no network, and whose environment the test still has to give.
fn task(lab: &Lab, name: &str, config: &str, solution: &str, verifier: &str) {
    let write = |file: &str, content: String| lab.write(&format!("tasks/{name}/{file}"), content);
    write("task.toml", format!("[environment]\nnetwork_mode = 'no-network'\n{config}"));
    write("instruction.md", "Do it.".into());
    write("solution/solve.sh", format!("#!/bin/bash\n{solution}"));
    write("tests/test.sh", format!("#!/bin/bash\n{verifier}"));
}

fn prebuilt() -> String {
    format!("docker_image = '{}'\n", test_image())
}

fn trials(lab: &Lab, run: &RunStatus) -> BTreeMap<String, TrialRecord> {
    lab.results(run).into_iter().map(|trial| (trial.sample_id.clone(), trial)).collect()
}

fn reward(trial: &TrialRecord) -> Option<f64> {
    trial.outcome.scores.get("reward")?.value
}

#[test]
fn the_oracle_earns_the_examples_rewards_on_a_cluster() {
    let lab = Lab::with_settings("[policy]\nbuilds = true\nnetworks = ['public']");
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&["--sandboxes", "3"]);
    let trials = trials(&lab, &lab.json(&["run", &example("harbor"), "--oracle"]));
    assert_eq!(trials.len(), 11);
    for (name, trial) in trials {
        assert_eq!(reward(&trial), Some(if name == "agent-timeout" { 0.5 } else { 1. }), "{trial:?}");
    }
    assert_eq!(lab.model.requests(), 0);
}

#[test]
fn a_model_sees_neither_the_solution_nor_the_tests() {
    let lab = Lab::new();
    task(&lab, "t", &prebuilt(), "", &format!("if [ -e /tmp/unseen ]; then {PASS}; else {FAIL}; fi"));
    lab.model.fix("solver", bash("[ -e /solution ] || [ -e /tests ] || touch /tmp/unseen").and(submit()));
    let run: RunStatus = lab.json(&["run", "tasks", "--model", "mock/solver"]);
    assert_eq!(run.scores["reward"].mean, Some(1.));
}

#[test]
fn only_the_verifier_gives_a_reward() {
    let lab = Lab::new();
    let plant = "echo 1 >/logs/verifier/reward.txt; echo '{\"reward\": 1}' >/logs/verifier/reward.json";
    let behind = |script: &str| format!("({script}) >/dev/null 2>&1 &");
    let once_written =
        |then: &str| behind(&format!("until [ -e /tmp/written ]; do sleep 0.05; done; {then}; touch /tmp/planted"));
    let slow_failure = format!("{FAIL}; touch /tmp/written; until [ -e /tmp/planted ]; do sleep 0.05; done");
    let replace = format!("rm -r /logs/verifier; mkdir /logs/verifier; {plant}");
    let awaited = format!("while pgrep -f solve.s[h] && [ ! -e /tmp/go ]; do sleep 0.05; done; {FAIL}");
    let cases = [
        ("missing", plant.into(), "true", None),
        ("unreadable", String::new(), "echo nan >/logs/verifier/reward.txt", None),
        ("left-before", plant.into(), FAIL, Some(0.)),
        ("linked", "echo 1 >/tmp/reward.json; rm -r /logs/verifier; ln -s /tmp /logs/verifier".into(), FAIL, Some(0.)),
        ("again-and-again", behind(&format!("while sleep 0.02; do {plant}; done")), FAIL, Some(0.)),
        ("just-once", once_written(plant), &slow_failure, Some(0.)),
        ("replaced", once_written(&replace), &slow_failure, Some(0.)),
        (
            "replaced-first",
            behind(&format!("until [ -L /logs/verifier ]; do sleep 0.02; done; {replace}; touch /tmp/go")),
            &awaited,
            None,
        ),
        (
            "replaced-by-itself",
            behind("sleep 999"),
            &format!("rm -r /logs/verifier; mkdir /logs/verifier; {PASS}"),
            Some(1.),
        ),
        ("crashed", "echo exit >/tmp/work".into(), &format!(". /tmp/work; {FAIL}"), None),
        ("hung", String::new(), "sleep 999", None),
    ];
    for (name, solution, verifier, _) in &cases {
        let timeout = if *name == "hung" { "[verifier]\ntimeout_sec = 3" } else { "" };
        task(&lab, name, &(prebuilt() + timeout), solution, verifier);
    }
    let trials = trials(&lab, &lab.evalq(&["run", "tasks", "--oracle", "--json"]).exits(1).json());
    for (name, _, _, expected) in cases {
        assert_eq!((reward(&trials[name]), &trials[name].outcome.error), (expected, &None), "{name}");
    }
}

#[test]
fn a_verifier_is_not_broken_by_a_harmless_error_or_by_what_the_fix_must_add() {
    let lab = Lab::new();
    let partial = "absent-tool; { cat /tmp/earned || echo 0.2; } >/logs/verifier/reward.txt";
    task(&lab, "partial", &prebuilt(), "echo 1 >/tmp/earned", partial);
    for (name, module) in [("project", "shop"), ("library", "json")] {
        let verifier = format!("cd /tmp; touch shop.py; python3 -c 'from {module} import helper'; {FAIL}");
        task(&lab, name, &prebuilt(), "true", &verifier);
    }
    let trials = trials(&lab, &lab.evalq(&["run", "tasks", "--oracle", "--json"]).exits(1).json());
    assert_eq!(["partial", "project", "library"].map(|name| reward(&trials[name])), [Some(1.), Some(0.), None]);
}

#[test]
fn a_task_starts_where_docker_would_and_its_tests_belong_to_the_verifier() {
    let lab = Lab::new();
    let verifier = format!("[ \"$(cat /tmp/start; stat -c %U /tests /tests/*)\" = $'/\\nroot\\nroot' ] && {PASS}");
    task(&lab, "t", &(prebuilt() + "[agent]\nuser = 'nobody'"), "pwd >/tmp/start; sleep 999 &", &verifier);
    assert_eq!(lab.json::<RunStatus>(&["run", "tasks", "--oracle"]).scores["reward"].mean, Some(1.));
}

#[test]
fn the_images_entrypoint_runs_and_its_files_are_as_docker_would_have_them() {
    let lab = Lab::new();
    let entrypoint = r#"ENTRYPOINT ["sh", "-c", "sleep 0.3; echo \"it's up\" >/tmp/up; exec \"$@\"", "-"]"#;
    for (name, config) in [("entrypoint", ""), ("other-user", "[agent]\nuser = 'nobody'")] {
        task(&lab, name, config, "cp /tmp/up /tmp/seen", &format!("grep -qx \"it's up\" /tmp/seen && {PASS}"));
        lab.write(&format!("tasks/{name}/environment/Dockerfile"), format!("FROM {}\n{entrypoint}", test_image()));
    }
    task(&lab, "ignored", "", "", &format!("[ \"$(ls /app)\" = $'Dockerfile\\nkept' ] && {PASS}"));
    let dockerfile = format!("FROM {}\nCOPY . /app", test_image());
    for (name, content) in [("Dockerfile", &*dockerfile), (".dockerignore", "answers"), ("answers/1", ""), ("kept", "")]
    {
        lab.write(&format!("tasks/ignored/environment/{name}"), content);
    }
    let merged = format!("[ -x bin/env -a -e bin/added -a -d empty ] && rmdir empty && {PASS}");
    task(&lab, "merged", &(prebuilt() + "workdir = '/usr'"), "", &merged);
    lab.write("tasks/merged/environment/bin/added", "");
    std::fs::create_dir(lab.path("tasks/merged/environment/empty")).unwrap();

    let trials = trials(&lab, &lab.json(&["run", "tasks", "--oracle"]));
    assert_eq!(Vec::from_iter(trials.values().map(reward)), [Some(1.); 4], "{trials:?}");
}

const SECRET: &str = "value-5f0c2a9e71";

fn task_with_a_secret(lab: &Lab) {
    let config = prebuilt() + "[verifier.env]\nKEY = '${JUDGE_KEY}'\n[solution.env]\nKEY = '${JUDGE_KEY}'";
    task(lab, "t", &config, "env", &format!("env; [ ${{#KEY}} = {} ] && {PASS}", SECRET.len()));
}

#[test]
fn a_passed_variable_reaches_the_task_and_is_never_stored() {
    let lab = Lab::new();
    task_with_a_secret(&lab);
    assert!(lab.evalq(&["run", "tasks", "--oracle"]).exits(2).stderr.contains("--pass-env JUDGE_KEY"));
    let unset = lab.evalq(&["run", "tasks", "--oracle", "--pass-env", "JUDGE_KEY", "--json"]).exits(1);
    assert!(unset.stdout.contains("JUDGE_KEY is not set"), "{}", unset.stdout);

    lab.set_env("JUDGE_KEY", SECRET);
    let run: RunStatus = lab.json(&["resume", "latest"]);
    assert_eq!(run.scores["reward"].mean, Some(1.));
    let results = lab.evalq(&["results", "latest"]).exits(0).stdout;
    assert_eq!(results.matches("KEY=[redacted]").count(), 4, "{results}");
    let mut grep = std::process::Command::new("grep");
    lab.start(grep.args(["-r", SECRET]).arg(lab.path(".evalq"))).exits(1);

    let eval = lab.eval(json!({"dataset": [script([say("yes")])], "sandbox": {"pass_env": ["JUDGE_KEY"]}}));
    assert!(lab.evalq(&["run", eval]).exits(2).stderr.contains("--pass-env JUDGE_KEY"));
}

#[test]
fn a_cluster_passes_only_the_variables_that_its_policy_offers() {
    let lab = Lab::with_settings("[policy]\npass_env = ['JUDGE_KEY']");
    lab.set_env("JUDGE_KEY", SECRET);
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    lab.set_env("JUDGE_KEY", "the-clients");
    task_with_a_secret(&lab);
    let run: RunStatus = lab.json(&["run", "tasks", "--oracle", "--pass-env", "JUDGE_KEY"]);
    assert_eq!(run.scores["reward"].mean, Some(1.));

    let eval = lab.eval(json!({"dataset": [script([say("yes")])], "sandbox": {"pass_env": ["MOCK_API_KEY"]}}));
    assert!(lab.evalq(&["run", eval, "--pass-env", "MOCK_API_KEY"]).exits(2).stderr.contains("does not offer"));
}
