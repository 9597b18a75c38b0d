//! The table of scores, which statistics and filters read. A trial's outcome holds the same scores with their texts.

use std::ops::Range;

use evalq_core::trial::{Cause, Outcome, Pending, RunId, ScoreRow, Scores, TrialNumber, Used};
use serde_json::to_string;

use super::sql::{Row, TRANSCRIPT_STRIDE, Transaction};
use super::trials::of_sample;
use super::{Fact, Result, RunRow, Store};

/// One row of the table, without its trial.
#[derive(Debug)]
pub(super) struct ScoreCell {
    position: i64,
    name: String,
    value: Option<f64>,
    cause: Option<Cause>,
    pending: Option<String>,
}

pub(super) fn cells(scores: &Scores) -> Result<Vec<ScoreCell>> {
    let cells = (0..).zip(scores).map(|(position, (name, score))| {
        let pending = score.pending.as_ref().map(|pending| pending.key.clone());
        Ok(ScoreCell { position, name: to_string(name)?, value: score.value, cause: score.cause, pending })
    });
    cells.collect()
}

/// What [`score_row`] reads of the table `trials`.
pub(super) fn score_columns() -> String {
    format!("n, state, ended_by, {}, tokens, cost, reused_calls", of_sample("label"))
}

/// A row with no scores yet.
pub(super) fn score_row(run: &RunRow, row: &Row) -> Result<ScoreRow> {
    let (sample_id, group, cluster, fingerprint) = row.json(3)?;
    let (trial, state, ended_by) = (row.number(0)?, run.state_of(row.parsed(1)?), row.maybe_parsed(2)?);
    let (values, causes) = Default::default();
    let count = |column: usize| row.maybe_number(column).map(|count| count.map(|count| count as u64));
    let used = Used { tokens: count(4)?, cost: row.maybe_real(5)?, reused_calls: count(6)?.unwrap_or(0) };
    Ok(ScoreRow { trial, sample_id, state, ended_by, group, cluster, fingerprint, values, causes, used })
}

/// From a cell that has `name, value, cause` after its first column.
fn add_score(row: Option<&mut ScoreRow>, cell: &Row) -> Result<()> {
    if let Some(row) = row.filter(|row| row.ended_by.is_some()) {
        row.add_score(cell.json(1)?, cell.maybe_real(2)?, cell.maybe_parsed(3)?);
    }
    Ok(())
}

impl Store {
    pub(super) async fn write_scores(
        &self,
        transaction: &mut Transaction,
        cells: &[(&str, TrialNumber, &ScoreCell)],
    ) -> Result<()> {
        let insert = "INSERT INTO scores {rows} ON CONFLICT (run, trial, position)
                      DO UPDATE SET value = excluded.value, cause = excluded.cause, pending = excluded.pending";
        let written = self.batch(insert, cells, |statement, (run, trial, cell)| {
            let statement = statement.bind(*run).bind(trial).bind(cell.position).bind(&cell.name).bind(cell.value);
            statement.bind(cell.cause.map(Cause::as_str)).bind(cell.pending.as_deref())
        });
        written.execute(&mut *transaction).await.map(drop)
    }

    pub async fn score_rows(&self, run: &RunRow, trials: Range<TrialNumber>) -> Result<Vec<ScoreRow>> {
        let ranged = |text: &str| self.query(text).bind(&run.id.0).bind(trials.start).bind(trials.end);
        // Trials are read first, so that none is seen completed without its scores.
        let find =
            ranged(&format!("SELECT {} FROM trials WHERE run = $1 AND n >= $2 AND n < $3 ORDER BY n", score_columns()));
        let mut rows =
            find.fetch_all(&self.reader).await?.iter().map(|row| score_row(run, row)).collect::<Result<Vec<_>>>()?;
        let find = ranged(
            "SELECT trial, name, value, cause FROM scores WHERE run = $1 AND trial >= $2 AND trial < $3
             ORDER BY trial, position",
        );
        for cell in find.fetch_all(&self.reader).await? {
            add_score(rows.get_mut((cell.number(0)? - trials.start) as usize), &cell)?;
        }
        Ok(rows)
    }

    /// All the rows of each of many small runs. A join on whole keys is one that no planner turns into a scan.
    pub async fn all_score_rows(&self, runs: &[&RunRow]) -> Result<Vec<Vec<ScoreRow>>> {
        let keys =
            (0_i64..).zip(runs).flat_map(|(at, run)| (0..run.trials.total as i64).map(move |n| (at, &run.id, n)));
        let keys = Vec::from_iter(keys);
        let read = async |select: &str| {
            let select = format!("WITH v (v_at, v_run, v_n) AS ({{rows}}) {select}");
            self.batch(&select, &keys, |statement, (at, run, n)| statement.bind(at).bind(&run.0).bind(n))
                .fetch_all(&self.reader)
                .await
        };
        let mut rows = Vec::from_iter(runs.iter().map(|_| Vec::new()));
        let trials = format!(
            "SELECT {}, v_at FROM v CROSS JOIN trials WHERE run = v_run AND n = v_n ORDER BY n",
            score_columns()
        );
        for row in read(&trials).await? {
            let at = row.number(7)? as usize;
            rows[at].push(score_row(runs[at], &row)?);
        }
        let cells = "SELECT trial, name, value, cause, v_at FROM v CROSS JOIN scores WHERE run = v_run AND trial = v_n
                     ORDER BY position";
        for cell in read(cells).await? {
            add_score(rows[cell.number(4)? as usize].get_mut(cell.number(0)? as usize), &cell)?;
        }
        Ok(rows)
    }

    /// Gives their values to the pending scores whose [`Fact::Supplied`] is known by now.
    pub async fn settle_scores(&self, run: &RunId) -> Result<()> {
        let keys = self.query("SELECT DISTINCT pending FROM scores WHERE run = $1 AND pending IS NOT NULL");
        for row in keys.bind(&run.0).fetch_all(&self.reader).await? {
            let key = row.text(0)?;
            for evidence in Pending::settled_by(&key) {
                if self.fact::<()>(run, Fact::Supplied, evidence).await?.is_some() {
                    while self.settle_some(run, &key).await? {}
                }
            }
        }
        Ok(())
    }

    /// Says whether there were any.
    async fn settle_some(&self, run: &RunId, key: &str) -> Result<bool> {
        let mut transaction = self.begin("summarise").await?;
        // Two coordinators may each settle another score of the same outcome.
        self.lock_out_others(&mut transaction).await?;
        let find = self.query(
            "SELECT n, outcome FROM trials
             WHERE run = $1 AND n IN (SELECT trial FROM scores WHERE run = $1 AND pending = $2 LIMIT $3)",
        );
        let rows = find.bind(&run.0).bind(key).bind(TRANSCRIPT_STRIDE).fetch_all(&mut transaction).await?;
        for row in &rows {
            let (trial, mut outcome) = (row.number(0)?, row.json::<Outcome>(1)?);
            outcome.scores.values_mut().for_each(|score| score.settle(key));
            let update = self.query("UPDATE trials SET outcome = $3 WHERE run = $1 AND n = $2");
            update.bind(&run.0).bind(trial).bind(to_string(&outcome)?).execute(&mut transaction).await?;
            let cells = cells(&outcome.scores)?;
            self.write_scores(&mut transaction, &Vec::from_iter(cells.iter().map(|cell| (&*run.0, trial, cell))))
                .await?;
        }
        transaction.commit().await?;
        Ok(!rows.is_empty())
    }
}
