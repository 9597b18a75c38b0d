//! Many runs as one table: a row for each score of each eval, and a column for each model.

use std::collections::HashMap;

use evalq_core::plan::Reduce;
use evalq_core::report::{Metrics, PerTrial, ScoreSummary};
use evalq_core::trial::RunId;
use evalq_core::words::{is_replay, plain};
use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::compare::{SIGNIFICANT, listed};

/// What the table needs of a run.
#[derive(Default)]
pub struct Entry {
    pub id: RunId,
    pub eval: String,
    pub model: Option<String>,
    pub agents: Vec<String>,
    pub params: Map<String, Value>,
    pub reduce: Reduce,
    pub scores: IndexMap<String, ScoreSummary>,
    pub metrics: Metrics,
    pub is_partial: bool,
    pub per_trial: Option<PerTrial>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Grid {
    /// Each is a model, with its agent and the params that tell it from others.
    pub columns: Vec<String>,
    pub rows: Vec<GridRow>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct GridRow {
    pub eval: String,
    pub score: String,
    /// Absent for a metric.
    #[schema(value_type = Option<String>)]
    pub reduce: Option<Reduce>,
    pub is_macro: bool,
    /// One for each column.
    pub cells: Vec<Option<GridCell>>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct GridCell {
    pub run: RunId,
    #[serialize_always]
    pub mean: Option<f64>,
    #[serialize_always]
    pub stderr: Option<f64>,
    #[schema(value_type = Option<Vec<f64>>)]
    pub ci95: Option<[f64; 2]>,
    /// Some of the run's trials are unfinished, errored or unscored, and are not in the mean.
    pub incomplete: bool,
    /// In a row of several.
    pub highest: bool,
    /// Of a paired test against the row's highest, corrected for all the pairs in the row.
    pub p_value: Option<f64>,
    /// It is lower than the highest, with that p-value under 0.05.
    pub significant: bool,
    /// Why it could not be tested.
    pub untested: Option<String>,
    pub per_trial: Option<PerTrial>,
}

impl Grid {
    /// With `wanted` it has only those scores or metrics, and else every score.
    pub fn new(entries: &[Entry], wanted: &[String]) -> Result<Self, String> {
        let mut names = IndexSet::<_>::from_iter(entries.iter().flat_map(|entry| entry.scores.keys()));
        names.extend(entries.iter().flat_map(|entry| entry.metrics.keys()));
        if let Some(unknown) = wanted.iter().find(|name| !names.contains(name)) {
            return Err(format!("none of the runs has a score `{unknown}`; they have {}", listed(names.into_iter())));
        }
        let labels = labels(entries);
        let columns = IndexSet::<_>::from_iter(&labels);
        let mut evals = IndexMap::<_, IndexMap<_, Vec<Option<GridCell>>>>::new();
        for (entry, label) in entries.iter().zip(&labels) {
            let rows = evals.entry(&entry.eval).or_default();
            for (key, cell) in entry.cells(wanted) {
                let cells = rows.entry(key).or_insert_with(|| vec![None; columns.len()]);
                cells[columns.get_index_of(&label).unwrap_or_default()] = Some(cell);
            }
        }
        let rows = evals.into_iter().flat_map(|(eval, rows)| {
            rows.into_iter().map(|((score, reduce, is_macro), cells)| {
                GridRow { eval: eval.clone(), score: score.into(), reduce, is_macro, cells }.with_highest()
            })
        });
        Ok(Self { rows: rows.collect(), columns: columns.into_iter().cloned().collect() })
    }
}

/// Each run's column. A later run of one eval and model gets a column of its own.
fn labels(entries: &[Entry]) -> Vec<String> {
    let mut seen = HashMap::<_, usize>::new();
    let label = |entry: &Entry| {
        let siblings = || entries.iter().filter(|other| other.eval == entry.eval);
        let swept =
            entry.params.iter().filter(|(name, value)| siblings().any(|it| it.params.get(*name) != Some(value)));
        let model = entry.model.clone().unwrap_or("no model".into());
        let words = [model].into_iter().chain(is_replay(entry.model.as_deref()).then(|| "(recorded)".into()));
        let words =
            words.chain(entry.agents.clone()).chain(swept.map(|(name, value)| format!("{name}={}", plain(value))));
        let label = Vec::from_iter(words).join(" ");
        match *seen.entry((entry.eval.clone(), label.clone())).and_modify(|count| *count += 1).or_insert(1) {
            1 => label,
            count => format!("{label} ({count})"),
        }
    };
    entries.iter().map(label).collect()
}

/// A row's score, its reduction, and whether it is the macro-average.
type RowKey<'a> = (&'a str, Option<Reduce>, bool);

impl Entry {
    fn cells(&self, wanted: &[String]) -> Vec<(RowKey<'_>, GridCell)> {
        let cell = |mean, stderr, ci95, has_gaps: bool| GridCell {
            run: self.id.clone(),
            mean,
            stderr,
            ci95,
            incomplete: self.is_partial || has_gaps,
            per_trial: self.per_trial,
            ..GridCell::default()
        };
        let mut cells = Vec::new();
        for (name, score) in self.scores.iter().filter(|(name, _)| wanted.is_empty() || wanted.contains(name)) {
            let several = score.reductions.iter().filter_map(|(key, it)| Some((key.clone().try_into().ok()?, it)));
            for (reduce, it) in several.chain(score.reductions.is_empty().then_some((self.reduce, score))) {
                let has_gaps = it.worst_case.is_some() || it.unscored > 0;
                cells.push(((name.as_str(), Some(reduce), false), cell(it.mean, it.stderr, it.ci95, has_gaps)));
                let average = it.macro_average.map(|it| cell(it.mean, it.stderr, it.ci95, has_gaps));
                cells.extend(average.map(|cell| ((name.as_str(), Some(reduce), true), cell)));
            }
        }
        for (name, metric) in self.metrics.iter().filter(|(name, _)| wanted.contains(name)) {
            cells.push(((name, None, false), cell(metric.value, None, None, metric.left_out.is_some())));
        }
        cells
    }
}

impl GridRow {
    /// The score, with whatever makes it other than a plain mean.
    pub fn label(&self) -> String {
        let reduce = self.reduce.filter(|reduce| *reduce != Reduce::Mean).map(|reduce| format!(" {reduce}"));
        format!("{}{}{}", self.score, reduce.unwrap_or_default(), if self.is_macro { " macro" } else { "" })
    }

    pub fn valued(&mut self) -> impl Iterator<Item = &mut GridCell> {
        self.cells.iter_mut().flatten().filter(|cell| cell.mean.is_some())
    }

    fn with_highest(mut self) -> Self {
        let highest = self.valued().filter_map(|cell| cell.mean).reduce(f64::max);
        if self.valued().count() > 1 {
            self.valued().for_each(|cell| cell.highest = cell.mean == highest);
        }
        self
    }

    /// Corrects the p-values by Holm's method. The highest was picked from the data, so every pair in the row counts as
    /// tested. `significant` must come in saying whether the paired difference is a drop.
    pub fn correct(&mut self) {
        let runs = self.valued().count();
        let mut tested = Vec::from_iter(self.valued().filter_map(|cell| Some((cell.p_value?, cell))));
        tested.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut corrected = 0_f64;
        for (rank, (p, cell)) in tested.into_iter().enumerate() {
            corrected = corrected.max((runs * (runs - 1) / 2 - rank) as f64 * p).min(1.0);
            (cell.p_value, cell.significant) = (Some(corrected), cell.significant && corrected < SIGNIFICANT);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn entry(eval: &str, model: &str, params: Value, mean: f64) -> Entry {
        let scores = [("ok".into(), ScoreSummary { mean: Some(mean), ..ScoreSummary::default() })].into();
        let params = params.as_object().unwrap().clone();
        Entry { eval: eval.into(), model: Some(model.into()), params, scores, ..Entry::default() }
    }

    #[test]
    fn no_run_hides_another_and_no_row_mixes_reductions() {
        let entries = [
            entry("a", "m", json!({"shots": 5}), 0.1),
            entry("a", "m", json!({"shots": 5}), 0.2),
            entry("b", "m", json!({"style": "x"}), 0.3),
            Entry { reduce: Reduce::PassAt(2), ..entry("b", "m", json!({"style": "y"}), 0.4) },
        ];
        let grid = Grid::new(&entries, &[]).unwrap();
        assert_eq!(grid.columns, ["m", "m (2)", "m style=x", "m style=y"]);
        assert_eq!(Vec::from_iter(grid.rows.iter().map(GridRow::label)), ["ok", "ok", "ok pass_at_2"]);
        assert_eq!(Vec::from_iter(grid.rows[0].cells.iter().flatten().map(|cell| cell.highest)), [false, true]);
        assert!(Grid::new(&entries, &["ko".into()]).unwrap_err().contains("they have `ok`"));
    }

    #[test]
    fn the_correction_counts_every_pair_in_the_row() {
        let entries = ["a", "b", "c", "d"].map(|model| entry("e", model, json!({}), 0.));
        let row = &mut Grid::new(&entries, &[]).unwrap().rows[0];
        for (cell, p) in row.valued().zip([0.03125, 0.0078125, 0.03]) {
            (cell.p_value, cell.significant) = (Some(p), true);
        }
        row.correct();
        let found = Vec::from_iter(row.valued().map(|cell| (cell.p_value, cell.significant)));
        assert_eq!(found, [(Some(0.15), false), (Some(0.046875), true), (Some(0.15), false), (None, false)]);
    }
}
