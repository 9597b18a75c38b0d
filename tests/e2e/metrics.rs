//! Metrics of a whole run, which Python functions compute once its trials have finished.

use evalq_core::report::{Metric, RunStatus};
use evalq_core::trial::RunState;
use serde_json::{Value, json};

use crate::support::cluster::TOKEN;
use crate::support::{Cluster, Lab, http, say, script, test_python, until, until_some};

const FUNCTIONS: &str = r#"
import os, sys, time

def weighted(trials):
    print("a line that is not JSON")
    return sum(t.scores["ok"] * t.row["weight"] for t in trials) / sum(t.row["weight"] for t in trials)

async def counts(trials):
    return {"trials": len(trials), "sorted": [(int(t.sample_id), t.epoch) for t in trials] == [
        (n // 2 + 1, n % 2 + 1) for n in range(len(trials))]}

def in_parts(trial):
    return {"part": 1} if trial.output == "yes" else 0

def parts(trials):
    return {"indexed": sum(t.scores["s.part"] + 1 for t in trials),
            "got": sum(t.scores.get("s.part", 9) + 1 for t in trials),
            "held": sum("s.part" in t.scores for t in trials),
            "other": sum("other.part" in t.scores for t in trials)}

def picky(trial):
    return 1 / trial.row["weight"] > 0

def broken(trials):
    return trials[0].row["<missing>"]

def undefined(trials):
    return float("nan")

def wordy(trials):
    return "0.5"

def dies(trials):
    os._exit(7)

def hangs(trials):
    while True:
        pass

def stuck(trials):
    while sys.executable == trials[0].row["stuck_in"]:
        time.sleep(1)
    return 1
"#;

fn lab() -> Lab {
    let lab = Lab::new();
    lab.write("measures.py", FUNCTIONS);
    lab
}

fn row(reply: &str, weight: u32) -> Value {
    json!({"input": script([say(reply)])["input"], "target": "yes", "weight": weight})
}

/// On this row the metric `stuck` never ends in the tests' own Python, and gives 1 in any other.
fn stuck_row() -> Value {
    let mut row = row("yes", 1);
    row["stuck_in"] = json!(test_python());
    row
}

fn eval(rows: Vec<Value>, names: &[&str]) -> Value {
    let metrics = names.iter().map(|name| (*name, json!({"function": format!("measures.py:{name}")})));
    json!({"dataset": rows, "scorers": {"ok": {"type": "exact"}}, "metrics": Value::from_iter(metrics)})
}

fn values(run: &RunStatus) -> Vec<(&str, Option<f64>)> {
    run.metrics.iter().map(|(name, metric)| (name.as_str(), metric.value)).collect()
}

#[test]
fn a_metric_sees_every_trial_in_order_and_is_shown() {
    let lab = lab();
    let rows = (0..600).map(|n| if n < 200 { row("yes", 2) } else { row("no", 3) });
    let run = lab.run(eval(rows.collect(), &["weighted", "counts"]), &["--epochs", "2"]);
    assert_eq!(values(&run), [("weighted", Some(0.25)), ("counts.trials", Some(1200.)), ("counts.sorted", Some(1.))]);
    assert_eq!(lab.json::<Value>(&["status", "latest"])["metrics"]["weighted"], json!({"value": 0.25}));
    let printed = lab.evalq(&["status", "latest"]).exits(0).stdout;
    assert!(printed.lines().any(|line| line.starts_with("weighted") && line.contains("0.25")), "{printed}");
}

#[test]
fn a_scorers_plain_zero_stands_for_its_named_values() {
    let mut spec = eval(vec![row("yes", 1), row("no", 1)], &["parts"]);
    spec["scorers"] = json!({"s": {"type": "python", "function": "measures.py:in_parts"}});
    let expected = [("parts.indexed", 3.), ("parts.got", 3.), ("parts.held", 2.), ("parts.other", 0.)];
    assert_eq!(values(&lab().run(spec, &[])), expected.map(|(name, value)| (name, Some(value))));
}

#[test]
fn a_metric_that_fails_has_no_value_and_spares_the_others() {
    let lab = lab();
    let rows = vec![row("yes", 1)];
    let mut spec = eval(rows.clone(), &["broken", "undefined", "wordy", "dies", "hangs", "weighted"]);
    spec["metrics"]["hangs"]["timeout"] = json!(0.5);
    let run: RunStatus = lab.start_run(spec, &[]).exits(1).json();
    assert_eq!((run.state, run.metrics["weighted"].value), (RunState::Completed, Some(1.)));
    let causes =
        [("broken", "in broken"), ("undefined", "NaN"), ("wordy", "str"), ("dies", "7"), ("hangs", "timed out")];
    for (name, cause) in causes {
        let Metric { value, error, .. } = &run.metrics[name];
        assert!(value.is_none() && error.as_ref().unwrap().contains(cause), "{name}: {error:?}");
    }
    assert!(lab.evalq(&["status", "latest"]).exits(1).stdout.contains("\n  KeyError: '<missing>'"));

    lab.write("measures.py", "def broken(trials): return len(trials)");
    let corrected: RunStatus = lab.json(&["rescore", "latest", lab.eval(eval(rows, &["broken"]))]);
    assert_eq!(values(&corrected), [("broken", Some(1.))]);
}

#[test]
fn errored_and_unscored_trials_are_left_out_until_they_are_retried() {
    let lab = lab();
    let failing = json!({"input": script([say("no").failing(400, "odd")])["input"], "target": "yes", "weight": 3});
    let mut spec = eval(vec![row("yes", 1), failing.clone(), row("no", 0)], &["weighted"]);
    spec["scorers"]["picky"] = json!({"type": "python", "function": "measures.py:picky"});
    let run: RunStatus = lab.start_run(spec, &[]).exits(1).json();
    assert_eq!(run.metrics["weighted"], Metric { value: Some(1.), error: None, left_out: Some(2) });

    let empty: RunStatus = lab.start_run(eval(vec![failing], &["counts"]), &[]).exits(1).json();
    assert_eq!(values(&empty), [("counts", None)]);

    lab.model.heal();
    let retried: RunStatus = lab.evalq(&["retry", &run.id.0, "--json"]).exits(1).json();
    assert_eq!(retried.metrics["weighted"], Metric { value: Some(0.25), error: None, left_out: Some(1) });
}

#[test]
fn a_metric_that_cannot_be_called_is_refused_before_any_model_call() {
    let lab = lab();
    let stderr = lab.start_run(eval(vec![row("yes", 1)], &["wieghted"]), &[]).exits(2).stderr;
    assert!(stderr.contains("metrics.wieghted.function"), "{stderr}");
}

#[test]
fn an_embedded_run_that_is_killed_during_its_metrics_is_resumed() {
    let lab = lab();
    let file = lab.eval(eval(vec![stuck_row()], &["stuck"]));
    let mut process = lab.start(lab.command(&["run", file]).env("EVALQ_PYTHON", test_python()));
    until("the metrics are due", || {
        let runs: Vec<RunStatus> = lab.json(&["runs"]);
        runs.first().is_some_and(|run| run.trials.are_all_finished())
    });
    process.kill();
    assert_eq!(values(&lab.json(&["resume", "latest"])), [("stuck", Some(1.))]);
}

#[test]
fn a_worker_that_leaves_or_dies_during_the_metrics_is_replaced() {
    let lab = lab();
    let cluster = Cluster::new(&lab);
    let held_in_attempt = |attempt: &str| {
        until("a worker has the job", || {
            cluster.sql("SELECT metrics_attempts FROM runs WHERE metrics_lease_until > 0") == attempt
        });
    };
    let stuck_worker = || cluster.worker_with(&[], &[("EVALQ_PYTHON", &test_python())]);
    let leaving = stuck_worker();
    let run = lab.submit(eval(vec![stuck_row()], &["stuck", "broken"]));
    held_in_attempt("1");
    leaving.terminate();
    let waiting = until_some("the wait is explained", || lab.status(&run).reason);
    assert!(waiting.contains("no live worker"), "{waiting}");

    let mut dying = stuck_worker();
    held_in_attempt("1");
    dying.kill();
    cluster.sql("UPDATE deployment SET lease_clock = lease_clock + 19000");
    let _last = cluster.worker(&[]);
    let run: RunStatus = lab.evalq(&["wait", &run.id.0, "--json"]).exits(1).json();
    assert_eq!(values(&run), [("stuck", Some(1.)), ("broken", None)]);
    assert_eq!(cluster.sql("SELECT metrics_attempts FROM runs"), "2");

    let page = http().get(format!("{}/run?run={}", cluster.coordinator.url(), run.id)).bearer_auth(TOKEN);
    let page = page.send().unwrap().text().unwrap();
    assert!(page.contains("<dt>stuck</dt>") && page.contains("KeyError: '&lt;missing&gt;'"), "{page}");
}
