//! Harbor task folders, run as they are.

use std::collections::BTreeMap;

use evalq_shared::report::RunStatus;
use evalq_shared::trial::TrialRecord;

use crate::agents::example;
use crate::support::{Cluster, Lab, bash, submit, test_image};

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
    assert_eq!(trials.len(), 10);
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
fn a_missing_or_planted_reward_is_never_a_score() {
    let lab = Lab::new();
    let plant = "echo '{\"reward\": 1}' >/logs/verifier/reward.json";
    let behind = |script: &str| format!("({script}) >/dev/null 2>&1 &");
    let once_verifying =
        behind(&format!("until [ -e /tmp/verifying ]; do sleep 0.05; done; {plant}; touch /tmp/planted"));
    let slow_failure = format!("touch /tmp/verifying; until [ -e /tmp/planted ]; do sleep 0.05; done; {FAIL}");
    let cases = [
        ("missing", plant.into(), "true", None),
        ("unreadable", String::new(), "echo nan >/logs/verifier/reward.txt", None),
        ("left-before", plant.into(), FAIL, Some(0.)),
        ("linked", "echo 1 >/tmp/reward.json; rm -r /logs/verifier; ln -s /tmp /logs/verifier".into(), FAIL, Some(0.)),
        ("again-and-again", behind(&format!("while sleep 0.02; do {plant}; done")), FAIL, None),
        ("just-once", once_verifying, &slow_failure, None),
    ];
    for (name, solution, verifier, _) in &cases {
        task(&lab, name, &prebuilt(), solution, verifier);
    }
    let trials = trials(&lab, &lab.evalq(&["run", "tasks", "--oracle", "--json"]).exits(1).json());
    for (name, _, _, expected) in cases {
        assert_eq!((reward(&trials[name]), &trials[name].outcome.error), (expected, &None), "{name}");
    }
}

#[test]
fn the_images_entrypoint_runs_and_its_files_stay() {
    let lab = Lab::new();
    let entrypoint = r#"ENTRYPOINT ["sh", "-c", "sleep 0.3; echo \"it's up\" >/tmp/up; exec \"$@\"", "-"]"#;
    for (name, config) in [("entrypoint", ""), ("other-user", "[agent]\nuser = 'nobody'")] {
        task(&lab, name, config, "cp /tmp/up /tmp/seen", &format!("grep -qx \"it's up\" /tmp/seen && {PASS}"));
        lab.write(&format!("tasks/{name}/environment/Dockerfile"), format!("FROM {}\n{entrypoint}", test_image()));
    }
    let merged = format!("[ -x bin/env -a -e bin/added -a -d empty ] && rmdir empty && {PASS}");
    task(&lab, "merged", &(prebuilt() + "workdir = '/usr'"), "", &merged);
    lab.write("tasks/merged/environment/bin/added", "");
    std::fs::create_dir(lab.path("tasks/merged/environment/empty")).unwrap();

    let trials = trials(&lab, &lab.evalq(&["run", "tasks", "--oracle", "--json"]).exits(1).json());
    assert_eq!([reward(&trials["entrypoint"]), reward(&trials["merged"])], [Some(1.); 2], "{trials:?}");
    assert!(trials["other-user"].outcome.error.as_ref().unwrap().contains("ENTRYPOINT together with [agent].user"));
}

#[test]
fn a_passed_variable_reaches_the_task_and_no_report() {
    const SECRET: &str = "value-5f0c2a9e71";
    let lab = Lab::new();
    lab.set_env("JUDGE_KEY", SECRET);
    let config = prebuilt() + "[verifier.env]\nKEY = '${JUDGE_KEY}'\n[solution.env]\nKEY = '${JUDGE_KEY}'";
    task(&lab, "t", &config, "env", &format!("env; [ ${{#KEY}} = {} ] && {PASS}", SECRET.len()));
    assert!(lab.evalq(&["run", "tasks", "--oracle"]).exits(2).stderr.contains("--pass-env JUDGE_KEY"));

    let run: RunStatus = lab.json(&["run", "tasks", "--oracle", "--pass-env", "JUDGE_KEY"]);
    assert_eq!(run.scores["reward"].mean, Some(1.));
    lab.evalq(&["export", "latest", "--format", "inspect", "--output", "run.eval"]).exits(0);
    lab.evalq(&["export", "latest", "--format", "csv", "--output", "run.csv"]).exits(0);
    let unzip = "import zipfile; z = zipfile.ZipFile('run.eval'); print([z.read(name) for name in z.namelist()])";
    let mut python = std::process::Command::new("python3");
    let exported = lab.start(python.args(["-c", unzip]).current_dir(lab.path(""))).exits(0).stdout;
    let commands =
        [&["runs", "--json"][..], &["status", "latest", "--json"], &["results", "latest"], &["show", "latest", "t"]];
    let printed = commands.map(|args| lab.evalq(args).exits(0).stdout);
    for report in printed.into_iter().chain([exported, std::fs::read_to_string(lab.path("run.csv")).unwrap()]) {
        assert!(report.contains("reward") && !report.contains(SECRET), "{report}");
    }
}
