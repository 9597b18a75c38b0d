//! Pausing, resuming, cancelling, retrying and deleting a cluster's runs, and holding them to a budget.

use std::process::Command;

use evalq_core::report::RunStatus;
use evalq_core::trial::{RunState, TrialState};
use serde_json::{Value, json};

use crate::support::{
    Cluster, Lab, Service, bash, containers, say, script, submit, test_image, tool_results, until, until_some,
};

/// Of every reply from the stand-in.
const TOKENS: u64 = 110;

fn steer(lab: &Lab, action: &str, run: &RunStatus, flags: &[&str]) -> RunStatus {
    lab.evalq(&[&[action, &run.id.0, "--json"], flags].concat()).answers().json()
}

fn until_at_rest(lab: &Lab, run: &RunStatus) -> RunStatus {
    steer(lab, "wait", run, &[])
}

fn exact(rows: Vec<Value>) -> Value {
    json!({"dataset": rows, "target": "yes", "scorers": {"right": {"type": "exact"}}})
}

#[test]
fn a_paused_trial_stops_at_its_next_turn_and_goes_on_from_there() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    // It never submits, so it is still going whenever the pause reaches it.
    let row = script([bash("echo >> turns; wc -l < turns; sleep 0.1").behind("counted")]);
    lab.model.open("counted");
    let run = lab.submit(json!({"dataset": [row], "tools": {"bash": {"builtin": "bash"}}}));
    let mut turns = 0;
    for _ in 0..2 {
        until("it takes more turns", || lab.model.requests() > turns + 1);
        steer(&lab, "pause", &run, &[]);
        let paused = until_at_rest(&lab, &run);
        assert_eq!((paused.state, paused.trials.pending, paused.partial), (RunState::Paused, 1, true));

        let trial = lab.results(&run).remove(0);
        turns = lab.model.requests();
        let counted: Vec<usize> =
            tool_results(&trial).iter().map(|said| said.content.trim().parse().unwrap()).collect();
        assert_eq!((counted, trial.attempts), (Vec::from_iter(1..=turns), 0));
        steer(&lab, "resume", &run, &[]);
    }
    assert_eq!(lab.model.repeats(), 0);
}

#[test]
fn cancel_ends_sandboxes_and_keeps_finished_trials_and_delete_leaves_nothing() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    let rows = [script([bash("echo kept > file").and(submit())]), script([bash("sleep 600")])];
    let tools = json!({"bash": {"builtin": "bash", "timeout": 600}});
    let run = lab.submit(json!({"dataset": rows, "tools": tools, "sandbox": {"image": test_image()}}));
    until("one has finished and one sleeps", || lab.status(&run).trials.completed == 1 && containers(&run).len() == 1);
    assert!(lab.evalq(&["delete", &run.id.0]).exits(2).stderr.contains("cancel it first"));

    let cancelled = steer(&lab, "cancel", &run, &[]);
    assert_eq!((cancelled.state, cancelled.trials.cancelled), (RunState::Cancelled, 1));
    until("the sandbox is gone", || containers(&run).is_empty());
    assert!(lab.results(&run).iter().map(|trial| trial.state).eq([TrialState::Completed, TrialState::Cancelled]));
    assert_eq!(lab.evalq(&["wait", &run.id.0, "--json"]).exits(1).json::<RunStatus>().scores["ok"].scored, 1);
    lab.evalq(&["resume", &run.id.0]).exits(2);

    assert_ne!(cluster.sql("SELECT count(*) FROM blobs"), "0");
    lab.evalq(&["delete", &run.id.0]).exits(0);
    lab.evalq(&["status", &run.id.0]).exits(2);
    for table in ["runs", "plans", "samples", "trials", "history", "blobs", "facts", "finishes"] {
        assert_eq!(cluster.sql(&format!("SELECT count(*) FROM {table}")), "0", "{table}");
    }
}

#[test]
fn retry_runs_the_errored_trials_and_no_others() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    let run = lab.submit(exact(vec![script([say("yes")]), script([say("yes").failing(400, "bad_request")])]));
    assert_eq!(until_at_rest(&lab, &run).trials.errored, 1);

    lab.model.heal();
    steer(&lab, "retry", &run, &[]);
    let run = lab.wait(&run);
    assert_eq!((run.trials.errored, run.scores["right"].scored, run.scores["right"].worst_case), (0, 2, None));
    assert_eq!((lab.model.requests(), steer(&lab, "retry", &run, &[]).state), (3, RunState::Completed));
}

#[test]
fn a_budget_counts_departed_workers_through_a_wipe_and_can_be_raised() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let mut eval =
        exact((0..20).map(|n| script([if n < 5 { say("yes") } else { say("yes").behind("wipe") }])).collect());
    eval["budget"] = json!({"tokens": 10 * TOKENS});
    let run = lab.submit(eval);
    let mut first = cluster.worker(&["--concurrency", "1"]);
    until("five calls are paid for", || lab.model.arrivals("wipe") == 1);
    first.signal(rustix::process::Signal::TERM);
    until("the first worker has left", || !first.is_running());
    let _second = cluster.worker(&["--concurrency", "1"]);
    until("the second has a call in flight", || lab.model.arrivals("wipe") == 2);

    let key = format!("evalq:{}:spend:{}", cluster.sql("SELECT id FROM deployment"), run.id);
    let wiped = Command::new("redis-cli").args(["-u", Service::Redis.shared_url().as_str(), "DEL", &key]).output();
    assert_eq!(wiped.unwrap().stdout, b"1\n");
    lab.model.open("wipe");
    for calls in [10, 15] {
        let paused = until_at_rest(&lab, &run);
        assert_eq!(
            (paused.state, paused.trials.completed, paused.usage.tokens()),
            (RunState::Paused, calls, calls * TOKENS)
        );
        assert!(paused.reason.unwrap().contains("--budget"));
        steer(&lab, "resume", &run, &["--budget", &((calls + 5) * TOKENS).to_string()]);
    }
    assert_eq!(lab.wait(&run).trials.completed, 20);
}

#[test]
fn a_budget_given_to_a_running_run_takes_hold() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&["--concurrency", "1"]);
    let mut eval = exact(vec![script([say("yes").after(std::time::Duration::from_millis(50))])]);
    eval["epochs"] = json!(1000);
    let run = lab.submit(eval);
    until("it has spent something", || lab.model.requests() > 1);
    steer(&lab, "resume", &run, &["--budget", "tokens=1"]);
    let stopped = until_some("it stops", || Some(lab.status(&run)).filter(RunStatus::is_at_rest));
    assert_eq!(stopped.state, RunState::Paused);
}

#[test]
fn a_budget_counts_spend_that_an_old_copy_of_redis_lacks() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&["--concurrency", "1"]);
    let mut eval = exact(vec![script([say("yes").after(std::time::Duration::from_millis(50))])]);
    (eval["epochs"], eval["budget"]) = (json!(1000), json!({"tokens": 1_000_000}));
    let run = lab.submit(eval);
    until("it has spent something", || lab.model.requests() > 1);
    let spent = json!({"input_tokens": 1_000_000, "output_tokens": 0});
    cluster.sql(&format!("INSERT INTO facts VALUES ('{}', 'spend', '\"departed\"', '{spent}')", run.id));
    assert_eq!(until_at_rest(&lab, &run).state, RunState::Paused);
}
