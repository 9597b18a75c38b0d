//! The log's `header.json`: what was run, and its results.

use evalq_core::report::ScoreSummary;
use evalq_core::trial::RunState;
use indexmap::IndexSet;
use serde_json::{Map, Value, json};

use super::messages::usage;
use super::{Log, without_nulls};

/// `ids` are those of the samples in the log, by which `read_eval_log_samples` goes through it.
pub fn header(log: &Log, ids: &IndexSet<Value>) -> Value {
    let Log { run, plan, model, .. } = *log;
    let status = match run.state {
        RunState::Completed => "success",
        RunState::Cancelled => "cancelled",
        RunState::Running | RunState::Paused => "started",
    };
    let mut scores = Vec::new();
    for (name, summary) in &run.scores {
        scores.push(score(name, json!(plan.reduce.first()), summary));
        scores.extend(summary.reductions.iter().skip(1).map(|(reducer, summary)| score(name, json!(reducer), summary)));
    }
    let of_run = metrics(run.metrics.iter().map(|(name, metric)| (name.as_str(), metric.value)));
    if !of_run.is_empty() {
        scores.push(json!({"name": "metrics", "scorer": "metrics", "params": {}, "metrics": of_run}));
    }
    json!({
        "version": 2,
        "status": status,
        "eval": {
            "eval_id": run.id,
            "run_id": run.id,
            "task_id": run.id,
            "created": log.time(0.0),
            "task": run.name,
            "task_version": 0,
            "task_attribs": {},
            "task_args": run.params,
            "task_args_passed": run.params,
            "dataset": {
                "name": run.name,
                "samples": run.trials.total / u64::from(plan.epochs.max(1)),
                "sample_ids": ids,
            },
            "model": model,
            "model_args": {},
            "model_generate_config": {},
            "config": {"epochs": plan.epochs, "epochs_reducer": plan.reduce.all(), "fail_on_error": false},
            "packages": {"evalq": env!("CARGO_PKG_VERSION")},
            "metadata": {"generate": plan.generate, "trials": run.trials, "tools": run.tools, "notes": run.notes},
        },
        "plan": {"name": "evalq", "steps": [], "config": {}},
        "results": {"total_samples": run.trials.total, "completed_samples": run.trials.completed, "scores": scores},
        "stats": {
            "started_at": log.time(0.0),
            "completed_at": log.time(run.seconds),
            "model_usage": {model: usage(&run.usage)},
        },
    })
}

fn metrics<'a>(values: impl IntoIterator<Item = (&'a str, Option<f64>)>) -> Map<String, Value> {
    let metric = |(name, value): (&str, Option<f64>)| {
        Some((name.to_owned(), json!({"name": name, "value": value?, "params": {}})))
    };
    values.into_iter().filter_map(metric).collect()
}

fn score(name: &str, reducer: Value, summary: &ScoreSummary) -> Value {
    let values = [
        ("mean", summary.mean),
        ("stderr", summary.stderr),
        ("ci95_low", summary.ci95.map(|[low, _]| low)),
        ("ci95_high", summary.ci95.map(|[_, high]| high)),
        ("worst_case", summary.worst_case),
        ("macro_average", summary.macro_average.and_then(|average| average.mean)),
    ];
    without_nulls(json!({
        "name": name,
        "scorer": name,
        "reducer": reducer,
        "scored_samples": summary.scored,
        "unscored_samples": summary.unscored,
        "params": {},
        "metrics": metrics(values),
        "metadata": (!summary.groups.is_empty()).then(|| json!({"groups": summary.groups})),
    }))
}
