//! Tests of the statistics. Reference values come from SciPy and from control-arena 20.1.1.

mod compare;
mod distributions;
mod properties;
mod safety;
mod tally;

use evalq_core::plan::Plan;
use evalq_core::report::ScoreSummary;
use evalq_core::trial::{ScoreRow, TrialState};
use evalq_evalfile::spec::Eval;
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::{SampleScores, Tally};

/// An eval with one scorer, `ok`, unless `settings` has others.
fn eval(mut settings: Value) -> Plan {
    settings.as_object_mut().unwrap().entry("scorers").or_insert(json!({"ok": {"type": "exact"}}));
    serde_json::from_value::<Eval>(settings).unwrap().compile(&IndexMap::new())
}

/// One list for each sample, or else its only trial. A trial is the value of `ok`, a map of values, or a state.
fn rows(samples: Value) -> Vec<ScoreRow> {
    let mut rows = Vec::new();
    for (id, sample) in samples.as_array().unwrap().iter().enumerate() {
        for trial in sample.as_array().map_or(std::slice::from_ref(sample), Vec::as_slice) {
            let (state, values) = match trial {
                Value::String(state) => (state.parse().unwrap(), json!({})),
                Value::Object(_) => (TrialState::Completed, trial.clone()),
                value => (TrialState::Completed, json!({"ok": value})),
            };
            rows.push(ScoreRow {
                trial: rows.len() as i64,
                sample_id: id.to_string(),
                state,
                ended_by: None,
                group: None,
                cluster: None,
                fingerprint: 0,
                used: Default::default(),
                values: serde_json::from_value(values).unwrap(),
                causes: Vec::new(),
            });
        }
    }
    rows
}

/// Puts each `size` rows in a cluster.
fn clustered(mut rows: Vec<ScoreRow>, size: usize) -> Vec<ScoreRow> {
    rows.iter_mut().enumerate().for_each(|(place, row)| row.cluster = Some((place / size).to_string()));
    rows
}

fn tally(settings: Value, rows: &[ScoreRow]) -> IndexMap<String, ScoreSummary> {
    let mut tally = Tally::new(&eval(settings));
    rows.iter().for_each(|row| tally.add(row));
    tally.finish()
}

fn summary(settings: Value, samples: Value) -> ScoreSummary {
    tally(settings, &rows(samples))["ok"].clone()
}

fn collect(settings: Value, rows: &[ScoreRow]) -> SampleScores {
    let mut collector = SampleScores::collector(&eval(settings));
    rows.iter().for_each(|row| collector.add(row));
    collector.finish()
}

#[track_caller]
fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() <= 1e-8 * expected.abs(), "{found:e} is not {expected:e}");
}

#[track_caller]
fn assert_interval(found: Option<[f64; 2]>, [low, high]: [f64; 2]) {
    assert_close(found.unwrap()[0], low);
    assert_close(found.unwrap()[1], high);
}
