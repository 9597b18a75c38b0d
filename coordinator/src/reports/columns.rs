//! Sorts trials' values into one column for each score name, and passes each column its samples one by one.
//!
//! A scorer's named values are not known until a trial gives them, yet every trial that the scorer lost counts
//! against each of them. So a scorer keeps a blank column that counts only the trials it lost, and a new name starts as
//! a copy.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use evalq_core::plan::{Plan, ScorerSpec, ValueFrom};
use evalq_core::trial::{ScoreRow, TrialState};
use indexmap::IndexMap;

use super::epochs::Epochs;
use super::moments::Cluster;

/// The sample whose rows are being read.
#[derive(Debug, Default)]
pub struct Sample {
    /// From 1, and 0 before the first row.
    pub number: usize,
    pub id: String,
    pub group: Option<String>,
    pub cluster: Option<Cluster>,
}

/// Gathers one score over a run.
pub trait Sink: Clone {
    /// Called once for each sample with a finished trial that gave the score, or should have.
    fn take(&mut self, sample: &Sample, epochs: &Epochs);
}

/// A column at the end of the rows.
pub struct Finished<S> {
    pub name: String,
    /// This is the own name of a scorer whose only values are its named ones.
    pub is_only_a_prefix: bool,
    pub sink: S,
}

#[derive(Clone)]
struct Column<S> {
    /// `None` for a scorer's blank.
    name: Option<String>,
    epochs: Epochs,
    /// The last row that gave this column a value or a null.
    last_row: u64,
    sink: S,
}

/// Numbers are places in `Columns::columns`.
#[derive(Default)]
struct Scorer {
    blank: usize,
    own: usize,
    named: Vec<usize>,
    /// The last row in which it gave a value or a null, and the last in which it gave a null under its own name.
    last_row: u64,
    last_failure: u64,
    /// The last row in which all that it gave was 0 under its own name, as it does when it times out.
    last_bare_zero: u64,
    zero_counts_for_named_values: bool,
    /// It has given a value under its own name that was no bare 0.
    has_own_value: bool,
}

/// The scorers of one task, as places in `Columns::scorers`.
struct Task {
    scorers: Vec<usize>,
    /// The one whose named values have no prefix.
    bare: Option<usize>,
}

pub struct Columns<S> {
    scorers: IndexMap<String, Scorer>,
    /// The eval's own task, then the overrides', to which `task_of` points by sample id.
    tasks: Vec<Task>,
    task_of: HashMap<String, usize>,
    clustered: bool,
    columns: Vec<Column<S>>,
    /// The column and the scorer of each score name.
    names: HashMap<String, (usize, usize)>,
    rows: u64,
    sample: Sample,
    task: usize,
    /// The columns that hold epochs of `sample`.
    open: Vec<usize>,
}

impl<S: Sink> Columns<S> {
    pub fn new(plan: &Plan, sink: &S) -> Self {
        let (mut scorers, mut columns, mut names, mut tasks) = (IndexMap::new(), vec![], HashMap::new(), vec![]);
        for specs in plan.tasks().map(|task| task.scorers) {
            let mut task = Task { scorers: Vec::new(), bare: None };
            let hosted = plan.inspect.iter().flat_map(|task| &task.scores).map(|name| (name, None));
            for (name, spec) in specs.iter().map(|(name, spec)| (name, Some(spec))).chain(hosted) {
                let entry = scorers.entry(name.clone());
                let scorer = entry.index();
                entry.or_insert_with(|| {
                    let (blank, own) = (columns.len(), columns.len() + 1);
                    let column = |name| Column { name, epochs: Epochs::default(), last_row: 0, sink: sink.clone() };
                    columns.extend([None, Some(name.clone())].map(column));
                    names.insert(name.clone(), (own, scorer));
                    let zero_counts_for_named_values = spec.is_some_and(ScorerSpec::zero_counts_for_named_values);
                    Scorer { blank, own, zero_counts_for_named_values, ..Scorer::default() }
                });
                task.scorers.push(scorer);
                if matches!(spec, Some(ScorerSpec::Command(command)) if command.value == ValueFrom::Reward) {
                    task.bare.get_or_insert(scorer);
                }
            }
            tasks.push(task);
        }
        let task_of = plan.overrides.keys().cloned().zip(1..).collect();
        let (clustered, sample) = (plan.clustered, Sample::default());
        Self { scorers, tasks, task_of, clustered, columns, names, rows: 0, sample, task: 0, open: Vec::new() }
    }

    /// Returns the row's sample if the row is its first.
    pub fn add(&mut self, row: &ScoreRow) -> Option<&Sample> {
        self.rows += 1;
        let is_first = self.sample.number == 0 || self.sample.id != row.sample_id;
        if is_first {
            self.close_sample();
            self.open_sample(row);
        }
        match row.state {
            TrialState::Completed => {
                row.values.iter().for_each(|(name, value)| self.record(name, *value));
                for (name, cause) in &row.causes {
                    if let Some(&(place, _)) = self.names.get(name) {
                        self.columns[place].epochs.causes.push(*cause);
                    }
                }
                self.record_losses(|epochs| epochs.unscored += 1);
            }
            TrialState::Errored => self.record_losses(|epochs| epochs.errored += 1),
            TrialState::Pending | TrialState::Running | TrialState::Cancelled => {}
        }
        is_first.then_some(&self.sample)
    }

    /// In the order of the eval's scorers, each followed by its named values.
    pub fn finish(mut self) -> Vec<Finished<S>> {
        self.close_sample();
        let mut columns: Vec<_> = self.columns.into_iter().map(Some).collect();
        let mut finished = Vec::new();
        for scorer in self.scorers.values() {
            for &place in [scorer.own].iter().chain(&scorer.named) {
                if let Some(Column { name: Some(name), sink, .. }) = columns[place].take() {
                    let is_only_a_prefix = place == scorer.own && !scorer.named.is_empty() && !scorer.has_own_value;
                    finished.push(Finished { name, is_only_a_prefix, sink });
                }
            }
        }
        finished
    }

    fn open_sample(&mut self, row: &ScoreRow) {
        self.sample.number += 1;
        self.sample.id.clone_from(&row.sample_id);
        self.sample.group.clone_from(&row.group);
        // A sample with no cluster is alone in one.
        let cluster = row.cluster.as_ref().ok_or(&row.sample_id);
        self.sample.cluster = self.clustered.then(|| BuildHasherDefault::<DefaultHasher>::new().hash_one(cluster));
        self.task = self.task_of.get(&row.sample_id).copied().unwrap_or(0);
    }

    fn close_sample(&mut self) {
        for place in self.open.drain(..) {
            let column = &mut self.columns[place];
            column.sink.take(&self.sample, &column.epochs);
            column.epochs.clear();
        }
    }

    fn record(&mut self, name: &str, value: Option<f64>) {
        let Some((place, scorer)) = self.names.get(name).copied().or_else(|| self.add_name(name)) else { return };
        let (column, scorer) = (&mut self.columns[place], &mut self.scorers[scorer]);
        let is_bare_zero = scorer.zero_counts_for_named_values
            && place == scorer.own
            && value == Some(0.0)
            && scorer.last_row != self.rows;
        scorer.last_bare_zero = if is_bare_zero { self.rows } else { 0 };
        (column.last_row, scorer.last_row) = (self.rows, self.rows);
        if column.epochs.is_empty() {
            self.open.push(place);
        }
        if let Some(value) = value.filter(|value| value.is_finite()) {
            column.epochs.values.push(value);
        } else {
            column.epochs.unscored += 1;
            if place == scorer.own {
                scorer.last_failure = self.rows;
            }
        }
    }

    /// Counts the row against every name of each scorer that failed in it, gave nothing, or gave a bare 0.
    fn record_losses(&mut self, count: impl Fn(&mut Epochs)) {
        for &scorer in &self.tasks[self.task].scorers {
            let scorer = &mut self.scorers[scorer];
            let is_bare_zero = scorer.last_bare_zero == self.rows;
            if scorer.last_row == self.rows && scorer.last_failure != self.rows && !is_bare_zero {
                scorer.has_own_value |= self.columns[scorer.own].last_row == self.rows;
                continue;
            }
            for &place in [scorer.blank, scorer.own].iter().chain(&scorer.named) {
                let column = &mut self.columns[place];
                if column.last_row != self.rows {
                    if column.epochs.is_empty() {
                        self.open.push(place);
                    }
                    if is_bare_zero { column.epochs.values.push(0.0) } else { count(&mut column.epochs) }
                }
            }
        }
    }

    /// A name belongs to the scorer that it has as a prefix, else to the one that gives bare names, else to the first.
    fn add_name(&mut self, name: &str) -> Option<(usize, usize)> {
        let task = &self.tasks[self.task];
        let by_prefix = name.rmatch_indices('.').find_map(|(dot, _)| self.scorers.get_index_of(&name[..dot]));
        let owner = by_prefix.or(task.bare).or(task.scorers.first().copied())?;
        let (scorer, place) = (&mut self.scorers[owner], self.columns.len());
        let column = Column { name: Some(name.to_owned()), ..self.columns[scorer.blank].clone() };
        if !column.epochs.is_empty() {
            self.open.push(place);
        }
        self.columns.push(column);
        scorer.named.push(place);
        self.names.insert(name.to_owned(), (place, owner));
        Some((place, owner))
    }
}
