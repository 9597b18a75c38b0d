//! Python functions as tools, scorers and solvers.

mod environments;
mod scorers;
mod solvers;
mod tools;

use evalq_core::report::RunStatus;
use evalq_core::trial::Score;
use serde_json::{Value, json};

use crate::support::{Lab, test_python};

/// With `code` in `own.py`.
fn lab_with(settings: &str, code: &str) -> Lab {
    let lab = Lab::with_settings(settings);
    lab.set_env("EVALQ_PYTHON", test_python());
    lab.write("own.py", format!("import asyncio, os, time\nimport evalq\n{code}"));
    lab
}

fn lab(code: &str) -> Lab {
    lab_with("", code)
}

/// The scorer `ok`.
fn scorer(name: &str) -> Value {
    json!({"ok": {"type": "python", "function": format!("own.py:{name}")}})
}

/// One row for each case, to which `replay` answers "42".
fn cases(cases: &[&str]) -> Value {
    cases.iter().map(|case| json!({"input": "Go", "target": "7", "case": case, "replay": [{"say": "42"}]})).collect()
}

fn scores(lab: &Lab, run: &RunStatus) -> Vec<Score> {
    lab.results(run).into_iter().map(|trial| trial.outcome.scores.get("ok").cloned().unwrap_or_default()).collect()
}

fn values(lab: &Lab, run: &RunStatus) -> Vec<Option<f64>> {
    scores(lab, run).iter().map(|score| score.value).collect()
}
