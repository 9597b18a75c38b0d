//! Lays runs out as a table, from their summaries, and tests each row's differences from their scores.

use std::collections::HashMap;
use std::collections::hash_map::Entry::Vacant;

use evalq_backends::store::RunRow;
use evalq_core::plan::{Plan, Reduce, Reductions};
use evalq_core::trial::RunId;
use indexmap::IndexMap;

use crate::Coordinator;
use crate::error::{Error, Result};
use crate::people::Caller;
use crate::reports::grid::{Entry, Grid};
use crate::reports::{self, Comparison, SampleScores};

pub const MOST_RUNS: usize = 1000;

impl Coordinator {
    /// In the order given, each once.
    pub(crate) async fn find_all(&self, caller: &Caller, names: &[&str]) -> Result<Vec<RunRow>> {
        if !(1..=MOST_RUNS).contains(&names.len()) {
            return Err(Error::invalid(format!("a table takes 1 to {MOST_RUNS} runs")));
        }
        let ids = names.iter().filter(|name| name.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let ids = Vec::from_iter(ids.map(|name| RunId((*name).into())));
        let whole = self.store.runs_by_id(&Vec::from_iter(&ids)).await?;
        let mut whole = HashMap::<_, _>::from_iter(whole.into_iter().map(|run| (run.id.0.clone(), run)));
        let mut runs = IndexMap::new();
        for name in names {
            let run = match whole.remove(*name) {
                Some(run) => run,
                None => self.find_for(caller, name).await?,
            };
            runs.insert(run.id.clone(), run);
        }
        Ok(runs.into_values().collect())
    }

    /// With no tests yet.
    pub(crate) async fn grid(&self, runs: &[RunRow], scores: &[String]) -> Result<Grid> {
        let mut entries = Vec::new();
        for run in runs {
            let mut run = run.clone();
            let summary = self.current_summary(&mut run, false).await?;
            let reduce = match run.header.reduce {
                Some(reduce) => reduce,
                None => self.store.plan(&run.id).await?.reduce.first(),
            };
            entries.push(Entry {
                is_partial: !run.trials.are_all_finished(),
                id: run.id,
                eval: run.header.name,
                model: run.header.model,
                agents: run.header.agents.into_iter().map(|agent| agent.name).collect(),
                params: run.header.params,
                reduce,
                scores: summary.scores,
                metrics: run.metrics,
                per_trial: summary.per_trial,
            });
        }
        Grid::new(&entries, scores).map_err(Error::invalid)
    }

    /// Tests each cell against its row's highest. It holds the samples of two runs at a time.
    pub(crate) async fn test_grid(&self, mut grid: Grid, runs: &[RunRow]) -> Result<Grid> {
        let runs = HashMap::<_, _>::from_iter(runs.iter().map(|run| (&run.id, run)));
        // One comparison serves all the scores of two runs.
        let mut comparisons = HashMap::<_, Result<Comparison, String>>::new();
        for row in &mut grid.rows {
            let highest = row.valued().find(|cell| cell.highest).map(|cell| runs[&cell.run]);
            let (Some(reduce), Some(highest)) = (row.reduce, highest) else { continue };
            let (name, is_macro, mut of_highest) = (row.score.clone(), row.is_macro, None);
            for cell in row.valued().filter(|cell| !cell.highest) {
                let (other, key) = (runs[&cell.run], (highest.id.clone(), cell.run.clone(), reduce));
                if let Vacant(place) = comparisons.entry(key.clone()) {
                    let a = match &mut of_highest {
                        Some(scores) => scores,
                        unread => unread.insert(self.reduced(highest, reduce).await?),
                    };
                    let b = self.reduced(other, reduce).await?;
                    place.insert(match self.reworded((highest, a), (other, &b)).await {
                        Ok(_) => reports::compare(a, &b),
                        Err(error @ Error::Invalid(_)) => Err(error.to_string()),
                        Err(error) => return Err(error),
                    });
                }
                let comparison = comparisons[&key].as_ref().map_err(String::as_str);
                match comparison.and_then(|comparison| difference_and_p(comparison, &name, is_macro)) {
                    Ok((difference, p)) => (cell.p_value, cell.significant) = (Some(p), difference < 0.0),
                    Err(why) => cell.untested = Some(why.into()),
                }
            }
            row.correct();
        }
        Ok(grid)
    }

    async fn reduced(&self, run: &RunRow, reduce: Reduce) -> Result<SampleScores> {
        self.sample_scores(run, &Plan { reduce: Reductions::One(reduce), ..self.store.plan(&run.id).await? }).await
    }
}

fn difference_and_p(comparison: &Comparison, score: &str, is_macro: bool) -> Result<(f64, f64), &'static str> {
    let paired = comparison.scores.get(score);
    let plain = paired.and_then(|it| it.difference.zip(it.p_value)).ok_or("no sample has a value in both runs")?;
    if !is_macro {
        return Ok(plain);
    }
    let average = paired.and_then(|it| it.macro_average).ok_or("the runs do not put each sample in the same group")?;
    Ok((average.difference, average.p_value))
}
