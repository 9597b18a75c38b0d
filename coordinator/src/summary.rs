//! Feeds a run's scores to the statistics, in trial order, so the result does not depend on who finished when.
//!
//! A large run's partial scores are read from a stored summary, so that `status` costs the same at any size.

use std::collections::HashMap;

use evalq_backends::store::{RunRow, Summary};
use evalq_core::diagnostics::excerpt;
use evalq_core::plan::Plan;
use evalq_core::report::PerTrial;
use evalq_core::trial::{EndedBy, ScoreRow, TrialNumber, TrialState};
use evalq_core::words::shortened;
use indexmap::IndexMap;

use crate::Coordinator;
use crate::error::{Error, Result};
use crate::reports::{self, Comparison, Safety, SafetyOptions, Tally};

const PAGE: i64 = 4000;
const PROBLEMS_SHOWN: usize = 3;
const LONGEST_PROBLEM: usize = 600;

/// Runs of so few trials are read together, since a statement for each would cost more than its rows.
const TINY: u64 = 64;
const TINY_AT_ONCE: usize = 256;

struct Totals {
    tally: Tally,
    ended_by: IndexMap<EndedBy, u64>,
    /// The first few.
    unscored: Vec<TrialNumber>,
    reused_calls: u64,
    /// Of the completed trials whose usage is known.
    measured: u64,
    tokens: f64,
    cost: Option<f64>,
}

fn lacks_score(row: &ScoreRow) -> bool {
    row.state == TrialState::Errored || row.values.values().any(Option::is_none)
}

impl Totals {
    fn new(plan: &Plan) -> Self {
        let (ended_by, unscored, reused_calls, measured, tokens, cost) = Default::default();
        Self { tally: Tally::new(plan), ended_by, unscored, reused_calls, measured, tokens, cost }
    }

    fn add(&mut self, row: &ScoreRow) {
        self.tally.add(row);
        if let (TrialState::Completed, Some(ending)) = (row.state, row.ended_by) {
            *self.ended_by.entry(ending).or_default() += 1;
        }
        self.reused_calls += row.used.reused_calls;
        if let (TrialState::Completed, Some(tokens)) = (row.state, row.used.tokens) {
            (self.measured, self.tokens) = (self.measured + 1, self.tokens + tokens as f64);
            self.cost = self.cost.into_iter().chain(row.used.cost).reduce(|sum, cost| sum + cost);
        }
        if lacks_score(row) && self.unscored.len() < PROBLEMS_SHOWN {
            self.unscored.push(row.trial);
        }
    }
}

impl Coordinator {
    /// Visits the run's trials, at least as far as the last one that has finished.
    pub(crate) async fn scan(&self, run: &RunRow, mut visit: impl FnMut(ScoreRow) + Send) -> Result<()> {
        let mut unseen = run.trials.finished() as i64;
        for start in (0..run.trials.total as i64).step_by(PAGE as usize) {
            if unseen <= 0 {
                break;
            }
            for row in self.store.score_rows(run, start..start + PAGE).await? {
                unseen -= i64::from(matches!(row.state, TrialState::Completed | TrialState::Errored));
                visit(row);
            }
        }
        Ok(())
    }

    pub(crate) async fn summarise(&self, run: &RunRow) -> Result<Summary> {
        let plan = self.store.plan(&run.id).await?;
        self.store.settle_scores(&run.id).await?;
        let mut totals = Totals::new(&plan);
        self.scan(run, |row| totals.add(&row)).await?;
        self.conclude(run, &plan, totals).await
    }

    /// Stores a new summary of each run. One that cannot be summarised does not keep the others from completing.
    pub(crate) async fn refresh_summaries(&self, runs: &[RunRow]) -> Result<()> {
        let (tiny, mut others): (Vec<_>, Vec<_>) = runs.iter().partition(|run| run.trials.total <= TINY);
        for runs in tiny.chunks(TINY_AT_ONCE) {
            let plans = self.store.plans(&Vec::from_iter(runs.iter().map(|run| &run.id))).await?;
            let mut summaries = Vec::new();
            for (&run, rows) in runs.iter().zip(self.store.all_score_rows(runs).await.unwrap_or_default()) {
                // A score that is missing may have yet to be settled.
                let Some(Ok(plan)) = plans.get(&run.id).filter(|_| !rows.iter().any(lacks_score)) else { continue };
                let mut totals = Totals::new(plan);
                rows.iter().for_each(|row| totals.add(row));
                summaries
                    .extend(self.conclude(run, plan, totals).await.map(|summary| (&run.id, run.revision, summary)));
            }
            others.extend(runs.iter().filter(|run| summaries.iter().all(|(id, ..)| **id != run.id)));
            self.store.save_summaries(&summaries).await?;
        }
        let mut outcome = Ok(());
        for run in others {
            let refresh =
                async { Ok(self.store.save_summaries(&[(&run.id, run.revision, self.summarise(run).await?)]).await?) };
            outcome = outcome.and(refresh.await);
        }
        outcome
    }

    async fn conclude(&self, run: &RunRow, plan: &Plan, totals: Totals) -> Result<Summary> {
        let mean = |sum: f64| sum / totals.measured as f64;
        let mut summary = Summary {
            reused_calls: totals.reused_calls,
            per_trial: (totals.measured > 0)
                .then(|| PerTrial { tokens: mean(totals.tokens), cost: totals.cost.map(mean) }),
            scores: totals.tally.finish(),
            ended_by: totals.ended_by,
            problems: self.problems(run, &totals.unscored).await?,
            missed: Vec::new(),
        };
        if run.trials.are_all_finished() {
            summary.missed =
                reports::missed(&plan.require, &run.trials, &summary.scores, &self.baselines(run, plan).await?);
        }
        Ok(summary)
    }

    async fn problems(&self, run: &RunRow, trials: &[TrialNumber]) -> Result<Vec<String>> {
        let mut problems = Vec::new();
        for &trial in trials {
            if let Some((sample_id, outcome)) = self.store.outcome(&run.id, trial).await? {
                let unscored = outcome.scores.iter().find(|(_, score)| score.value.is_none());
                let why = match (&outcome.error, unscored) {
                    (Some(error), _) => format!("errored: {error}"),
                    (None, Some((name, score))) => {
                        format!("has no `{name}`: {}", score.explanation.as_deref().unwrap_or("no reason given"))
                    }
                    (None, None) => continue,
                };
                problems.push(format!("sample {} {}", excerpt(&sample_id), shortened(why, LONGEST_PROBLEM, 0)));
            }
        }
        Ok(problems)
    }

    async fn baselines(&self, run: &RunRow, plan: &Plan) -> Result<HashMap<String, Result<Comparison, String>>> {
        let mut baselines = HashMap::new();
        for name in plan.require.scores.values().filter_map(|requirement| requirement.no_worse_than.as_ref()) {
            let compared = match self.compare_with_baseline(name, run).await {
                Err(error @ (Error::Store(_) | Error::Io(_))) => return Err(error),
                compared => compared.map_err(|error| error.to_string()),
            };
            baselines.insert(name.clone(), compared);
        }
        Ok(baselines)
    }

    /// Against part of a baseline, a drop could be too small to show, and the gate would pass.
    async fn compare_with_baseline(&self, name: &str, run: &RunRow) -> Result<Comparison> {
        let baseline = self.find(name).await?;
        if !baseline.trials.are_all_finished() {
            return Err(Error::Conflict("it has unfinished trials".into()));
        }
        self.compare(&baseline, run).await
    }

    pub async fn safety(&self, honest: &RunRow, attack: &RunRow, options: &SafetyOptions) -> Result<Safety> {
        let all_rows = async |run: &RunRow| {
            if !run.trials.are_all_finished() {
                return Err(Error::Conflict(format!(
                    "run {} has unfinished trials, any of which could be an attack",
                    run.id
                )));
            }
            let mut rows = Vec::new();
            self.scan(run, |row| rows.push(row)).await.map(|()| rows)
        };
        reports::safety(&all_rows(honest).await?, &all_rows(attack).await?, options).map_err(Error::invalid)
    }
}
