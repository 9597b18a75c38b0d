//! The order in which a run's trials finish, for a reader who follows it.
//!
//! Places are given while the run's row is locked, so they become visible in order, and a reader who has seen one can
//! have missed no earlier one.

use std::collections::{HashMap, HashSet};

use evalq_core::trial::{FinishedTrial, Lease, RunId, TrialNumber, TrialState};
use serde_json::to_string;

use super::leases::lease_of;
use super::pages::{FIRST_PAGE, PAGE_BYTES, next_page_size};
use super::sql::{TRANSCRIPT_STRIDE, Transaction, strides};
use super::trials::record_columns;
use super::{Result, RunRow, Store};

const MOST_BATCHES: i64 = 128;

/// A reader's place among a run's finished trials.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    after: i64,
    page_size: i64,
}

impl Cursor {
    /// 0 is before the first.
    pub fn after(after: i64) -> Self {
        Self { after, page_size: FIRST_PAGE }
    }
}

/// A trial whose row has just been given this state.
pub(super) struct Settled<'a> {
    pub run: &'a RunId,
    pub lease: Lease,
    pub state: TrialState,
}

struct FinishRow<'a> {
    run: &'a RunId,
    last: i64,
    trials: String,
}

fn listed(finished: impl Iterator<Item = Lease>) -> Result<String> {
    Ok(to_string(&Vec::from_iter(finished.map(|lease| (lease.trial, lease.fence))))?)
}

impl Store {
    /// Counts the trials that finished and gives them places, and marks as changed the runs that have any of those or
    /// one that is pending again. It comes last in a transaction, since every worker waits for a run's row.
    ///
    /// Returns the runs that turn out to be over. If there are any, the transaction must be rolled back.
    pub(super) async fn count_settled<'a>(
        &self,
        transaction: &mut Transaction,
        mut trials: Vec<Settled<'a>>,
    ) -> Result<HashSet<&'a RunId>> {
        trials.retain(|trial| trial.state != TrialState::Running);
        trials.sort_by_key(|trial| trial.run);
        let runs = Vec::from_iter(trials.chunk_by(|a, b| a.run == b.run).map(|trials| (trials[0].run, trials)));
        let count = "WITH v (v_run, v_completed, v_errored) AS ({rows})
             UPDATE runs SET completed = completed + v_completed, errored = errored + v_errored,
                             finishes = finishes + v_completed + v_errored, changed_at = {now},
                             revision = revision + CASE v_completed + v_errored WHEN 0 THEN 0 ELSE 1 END
             FROM v WHERE id = v_run AND (state || '' IN ('running', 'paused') OR v_completed + v_errored = 0)
             RETURNING id, finishes";
        let rows = self.batch(count, &runs, |statement, (run, trials)| {
            let are = |state| trials.iter().filter(|trial| trial.state == state).count() as i64;
            statement.bind(&run.0).bind(are(TrialState::Completed)).bind(are(TrialState::Errored))
        });
        let last_places =
            rows.fetch_all(&mut *transaction).await?.into_iter().map(|row| Ok((row.text(0)?, row.number(1)?)));
        let last_places = last_places.collect::<Result<HashMap<_, _>>>()?;

        let (mut places, mut over) = (Vec::new(), HashSet::new());
        for (run, trials) in runs {
            let mut finished = trials.iter().filter(|trial| trial.state != TrialState::Pending).peekable();
            match last_places.get(&run.0) {
                None => drop(over.insert(run)),
                Some(_) if finished.peek().is_none() => {}
                Some(&last) => places.push(FinishRow { run, last, trials: listed(finished.map(|trial| trial.lease))? }),
            }
        }
        self.list_finished(transaction, &places).await?;
        Ok(over)
    }

    async fn list_finished(&self, transaction: &mut Transaction, places: &[FinishRow<'_>]) -> Result<()> {
        let listed = self.batch("INSERT INTO finishes {rows}", places, |statement, places| {
            statement.bind(&places.run.0).bind(places.last).bind(&places.trials)
        });
        listed.execute(&mut *transaction).await.map(drop)
    }

    /// For the trials that finished before schema 5, in the order of their numbers.
    pub(super) async fn list_earlier_finishes(&self, transaction: &mut Transaction) -> Result<()> {
        for row in self.query("SELECT id, total FROM runs").fetch_all(&mut *transaction).await? {
            let run = RunId(row.text(0)?);
            for (start, end) in strides(row.number(1)?, TRANSCRIPT_STRIDE) {
                let find = self.query(
                    "SELECT n, fence FROM trials
                     WHERE run = $1 AND n >= $2 AND n < $3 AND state IN ('completed', 'errored') ORDER BY n",
                );
                let rows = find.bind(&run.0).bind(start).bind(end).fetch_all(&mut *transaction).await?;
                let finished = rows.iter().map(lease_of).collect::<Result<Vec<_>>>()?;
                if !finished.is_empty() {
                    let count = self.query("UPDATE runs SET finishes = finishes + $2 WHERE id = $1 RETURNING finishes");
                    let count = count.bind(&run.0).bind(finished.len() as i64).fetch_one(&mut *transaction).await?;
                    let places = FinishRow { run: &run, last: count.number(0)?, trials: listed(finished.into_iter())? };
                    self.list_finished(transaction, &[places]).await?;
                }
            }
        }
        Ok(())
    }

    /// The next trials to have finished and the cursor past them, or `None` if there are none yet. The cost does not
    /// depend on the run's size. An ending that a retry has undone since is passed over, so a page may be empty.
    pub async fn finished(&self, run: &RunRow, cursor: Cursor) -> Result<Option<(Vec<FinishedTrial>, Cursor)>> {
        let find = self
            .query("SELECT position, trials FROM finishes WHERE run = $1 AND position > $2 ORDER BY position LIMIT $3");
        let find = find.bind(&run.id.0).bind(cursor.after).bind(cursor.page_size.min(MOST_BATCHES));
        let mut places = Vec::new();
        for batch in find.fetch_all(&self.reader).await? {
            let trials: Vec<(TrialNumber, i64)> = batch.json(1)?;
            let first = batch.number(0)? + 1 - trials.len() as i64;
            places.extend((first..).zip(trials).filter(|(place, _)| *place > cursor.after));
            if places.len() as i64 >= cursor.page_size {
                break;
            }
        }
        places.truncate((cursor.page_size as usize).min(PAGE_BYTES.div_ceil(run.sample_bytes.max(1))));
        let Some(&(after, _)) = places.last() else { return Ok(None) };

        let mut trials = Vec::from_iter(places.iter().map(|(_, (trial, _))| *trial));
        trials.sort_unstable();
        trials.dedup();
        let read = async |columns: &str, table: &str, rest: &str| {
            // SQLite keeps the order of a CROSS JOIN, and so looks each trial up.
            let text =
                format!("WITH v (v_run, v_n) AS ({{rows}}) SELECT {columns} FROM v CROSS JOIN {table} WHERE {rest}");
            self.batch(&text, &trials, |statement, n| statement.bind(&run.id.0).bind(n)).fetch_all(&self.reader).await
        };
        // The history comes first. If a retry rewrites it meanwhile, the trial's row then shows that.
        let pieces = read("trial, start, events", "history", "run = v_run AND trial = v_n ORDER BY trial, start");
        let pieces = pieces.await?;
        let ended = "run = v_run AND n = v_n AND state IN ('completed', 'errored')";
        let rows = read(&record_columns(), "trials", ended).await?;

        let stored = self.stored_trials(rows, pieces).await?;
        let endings = stored.rows.iter().map(lease_of).collect::<Result<Vec<_>>>()?;
        let mut parsed = HashMap::<_, _>::from_iter(endings.into_iter().zip(stored.parse(run)?));
        let page = Vec::from_iter(places.into_iter().filter_map(|(cursor, (trial, fence))| {
            Some(FinishedTrial { cursor, trial: parsed.remove(&Lease { trial, fence })?.record })
        }));
        let page_size = next_page_size(cursor.page_size, page.len(), stored.bytes()?);
        Ok(Some((page, Cursor { after, page_size })))
    }
}
