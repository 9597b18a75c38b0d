//! Claiming trials and writing to them.
//!
//! A claim raises the trial's fence, and every later write names the fence that it was given. So once a trial has
//! been claimed again, or has left the state `running`, nothing that its former holder sends can change it.

use std::collections::HashSet;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::to_string;
use sqlx::AnyConnection;
use sqlx::any::AnyRow;

use super::sql::{Columns, answered};
use super::{Blob, Result, Store, patiently};
use crate::sample::Sample;
use crate::telemetry::metrics;
use crate::transcript::{Message, Usage};
use crate::trial::{EndedBy, Lease, Outcome, RunId, Scores, TrialNumber, TrialState};

/// How long a claim holds without being renewed.
pub const LEASE: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub struct Claim {
    pub lease: Lease,
    /// This one included.
    pub attempts: u32,
    /// How often a worker has died with this trial in hand, since its transcript last grew.
    pub deaths: u32,
    pub checkpoint: Checkpoint,
    pub sample: Sample,
}

/// A point from which any worker can go on. The default is the beginning.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoint {
    /// How many messages of the history it covers.
    pub messages: usize,
    pub usage: Usage,
    pub seconds: f64,
    pub files: Files,
    /// Set once the model has finished, after which only scoring is left.
    pub ended_by: Option<EndedBy>,
    /// By scorer, for those that are already done.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub scored: IndexMap<String, Scores>,
}

/// The sandbox's files at a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Files {
    /// The sandbox was never started.
    #[default]
    Untouched,
    /// `whole` is false when processes or services held more of the sandbox's state.
    Saved { blob: Blob, whole: bool },
    /// The agent left nothing that could be saved, for this reason.
    Wrecked(String),
    /// They were not kept, for this reason.
    Dropped(String),
}

#[derive(Debug)]
pub enum Change {
    /// The holder goes on.
    Progress,
    /// Pending again, and the attempt does not count.
    HandBack,
    /// Pending again, after a fault.
    Fail,
    Finish(Outcome),
}

/// One fenced write, serialised by its own trial so that a batch has little left to do.
#[derive(Debug)]
pub struct Write {
    lease: Lease,
    state: TrialState,
    refund: i64,
    marks: Option<String>,
    outcome: Option<String>,
    checkpoint: Option<String>,
    /// The trial's other blobs are no longer needed.
    kept_blob: Option<String>,
    history: Option<(i64, String)>,
}

impl Write {
    /// `messages` continue the history at position `start`. Without a `checkpoint` the last one stands.
    pub fn new(
        lease: Lease,
        change: &Change,
        checkpoint: Option<&Checkpoint>,
        start: usize,
        messages: &[Message],
    ) -> Result<Self> {
        let (state, outcome) = match change {
            Change::Progress => (TrialState::Running, None),
            Change::HandBack | Change::Fail => (TrialState::Pending, None),
            Change::Finish(outcome) if outcome.error.is_some() => (TrialState::Errored, Some(outcome)),
            Change::Finish(outcome) => (TrialState::Completed, Some(outcome)),
        };
        let marks = outcome.map(|outcome| {
            let values: IndexMap<_, _> = outcome.scores.iter().map(|(name, score)| (name, score.value)).collect();
            to_string(&(outcome.ended_by, values))
        });
        Ok(Self {
            lease,
            state,
            refund: matches!(change, Change::HandBack).into(),
            marks: marks.transpose()?,
            outcome: outcome.map(to_string).transpose()?,
            checkpoint: checkpoint.map(to_string).transpose()?,
            kept_blob: match checkpoint.map(|checkpoint| &checkpoint.files) {
                Some(Files::Saved { blob, .. }) => Some(blob.hash.clone()),
                _ => None,
            },
            history: if messages.is_empty() { None } else { Some((start as i64, to_string(messages)?)) },
        })
    }

    pub fn lease(&self) -> Lease {
        self.lease
    }

    /// Roughly, in bytes.
    pub fn size(&self) -> usize {
        self.history.as_ref().map_or(0, |(_, messages)| messages.len()) + self.outcome.as_ref().map_or(0, String::len)
    }
}

/// Joins a batch's rows to the trials that they still hold. The `|| ''` keeps a planner from starting at an index on
/// the state, which may cover a million rows.
const HELD: &str = "run = v_run AND n = v_n AND fence = v_fence AND state || '' = 'running'";

fn lease_of(row: &AnyRow) -> Result<Lease> {
    Ok(Lease { trial: row.number(0)?, fence: row.number(1)? })
}

impl Store {
    /// Claims those of `trials` that are pending, if the run is running. A claim whose answer is lost expires.
    pub async fn claim(&self, run: &RunId, trials: &[TrialNumber]) -> Result<Vec<Claim>> {
        let claim = format!(
            "WITH v (v_run, v_n) AS ({{rows}})
             UPDATE trials SET state = 'running', fence = fence + 1, attempts = attempts + 1, alone = 0,
                               lease_until = {{now}} + {}
             FROM v WHERE run = v_run AND n = v_n AND state || '' = 'pending'
                      AND (SELECT state FROM runs WHERE id = v_run) = 'running'
             RETURNING n, fence, attempts, deaths, checkpoint,
                       (SELECT body FROM samples WHERE samples.run = trials.run AND samples.n = trials.sample)",
            LEASE.as_millis()
        );
        // One order for everybody, so that two workers with the same pointers cannot deadlock.
        let mut trials = trials.to_vec();
        trials.sort_unstable();
        trials.dedup();
        metrics::store_transaction("claim");
        let mut connection = self.writer.acquire().await?;
        let rows =
            self.batch(&mut connection, (&claim, 2), &trials, |statement, n| statement.bind(&run.0).bind(n)).await?;
        let claimed = |row: &AnyRow| -> Result<Claim> {
            Ok(Claim {
                lease: lease_of(row)?,
                attempts: row.number(2)? as u32,
                deaths: row.number(3)? as u32,
                checkpoint: row.json::<Option<_>>(4)?.unwrap_or_default(),
                sample: row.json(5)?,
            })
        };
        drop(connection);
        let mut claims = Vec::with_capacity(rows.len());
        for row in &rows {
            match claimed(row) {
                Ok(claim) => claims.push(claim),
                // Failing the batch would leave all of it to be reaped and claimed again, for ever.
                Err(error) => {
                    let errored = Change::Finish(Outcome { error: Some(error.to_string()), ..Outcome::default() });
                    let write = [&Write::new(lease_of(row)?, &errored, None, 0, &[])?];
                    metrics::trials_given_up(patiently(|| self.commit(run, &write, &[])).await?.len() as u64);
                }
            }
        }
        Ok(claims)
    }

    /// Returns the leases that still hold.
    pub async fn renew(&self, run: &RunId, leases: &[Lease]) -> Result<HashSet<Lease>> {
        self.update_held("renew", &format!("lease_until = {{now}} + {}", LEASE.as_millis()), run, leases).await
    }

    /// Notes that the holder runs nothing else, so that this trial is to blame if it dies.
    pub async fn mark_alone(&self, run: &RunId, lease: Lease) -> Result<()> {
        self.update_held("isolate", "alone = 1", run, &[lease]).await.map(drop)
    }

    async fn update_held(
        &self,
        kind: &'static str,
        set: &str,
        run: &RunId,
        leases: &[Lease],
    ) -> Result<HashSet<Lease>> {
        let update = format!(
            "WITH v (v_run, v_n, v_fence) AS ({{rows}}) UPDATE trials SET {set} FROM v WHERE {HELD} RETURNING n, fence"
        );
        metrics::store_transaction(kind);
        let mut connection = self.writer.acquire().await?;
        let rows = self.batch(&mut connection, (&update, 3), leases, |statement, lease| {
            statement.bind(&run.0).bind(lease.trial).bind(lease.fence)
        });
        rows.await?.iter().map(lease_of).collect()
    }

    /// Applies, all together, the writes whose leases still hold, and returns those leases. A cancelled run takes none.
    /// `spend` is a meter's reading, which counts even if the writes do not.
    pub async fn commit(&self, run: &RunId, writes: &[&Write], spend: &[(String, Usage)]) -> Result<HashSet<Lease>> {
        let mut transaction = self.begin("commit").await?;
        let (accepted, open) = self.apply(&mut transaction, run, writes).await?;
        if !open {
            answered(transaction.rollback()).await?;
            transaction = self.begin("commit").await?;
        }
        self.record_spend(&mut transaction, run, spend).await?;
        answered(transaction.commit()).await?;
        Ok(if open { accepted } else { HashSet::new() })
    }

    /// The flag is false if the run turns out to be over, in which case the changes must be rolled back.
    async fn apply(
        &self,
        connection: &mut AnyConnection,
        run: &RunId,
        writes: &[&Write],
    ) -> Result<(HashSet<Lease>, bool)> {
        let update = format!(
            "WITH v (v_run, v_n, v_fence, v_state, v_refund, v_marks, v_outcome, v_checkpoint) AS ({{rows}})
             UPDATE trials SET state = v_state, attempts = attempts - v_refund, marks = v_marks, outcome = v_outcome,
                               checkpoint = coalesce(v_checkpoint, checkpoint)
             FROM v WHERE {HELD} RETURNING n, fence"
        );
        let rows = self.batch(connection, (&update, 8), writes, |statement, write| {
            let statement = statement.bind(&run.0).bind(write.lease.trial).bind(write.lease.fence);
            let statement = statement.bind(write.state.as_str()).bind(write.refund);
            statement.bind(write.marks.as_deref()).bind(write.outcome.as_deref()).bind(write.checkpoint.as_deref())
        });
        let accepted = rows.await?.iter().map(lease_of).collect::<Result<HashSet<_>>>()?;
        let writes: Vec<_> = writes.iter().filter(|write| accepted.contains(&write.lease)).collect();

        // A piece past the last checkpoint belongs to an errored attempt, and the retry's piece takes its place.
        let append =
            "INSERT INTO history {rows} ON CONFLICT (run, trial, start) DO UPDATE SET messages = excluded.messages";
        let pieces: Vec<_> =
            writes.iter().filter_map(|write| Some((write.lease.trial, write.history.as_ref()?))).collect();
        self.batch(connection, (append, 4), &pieces, |statement, (trial, (start, messages))| {
            statement.bind(&run.0).bind(trial).bind(start).bind(messages)
        })
        .await?;

        // A trial that saves new turns is getting somewhere, so the deaths before them are not held against it.
        let advanced = writes.iter().filter(|write| write.state == TrialState::Running && write.history.is_some());
        let advanced: Vec<_> = advanced.map(|write| write.lease.trial).collect();
        let forgive = "WITH v (v_run, v_n) AS ({rows})
                       UPDATE trials SET deaths = 0, alone = 0 FROM v WHERE run = v_run AND n = v_n AND deaths > 0";
        self.batch(connection, (forgive, 2), &advanced, |statement, n| statement.bind(&run.0).bind(n)).await?;

        for (write, hash) in writes.iter().filter_map(|write| Some((write, write.kept_blob.as_ref()?))) {
            let replaced = self.query("DELETE FROM blobs WHERE run = $1 AND owner = $2 AND hash <> $3");
            replaced.bind(&run.0).bind(write.lease.trial).bind(hash).execute(&mut *connection).await?;
        }

        let count = |state| writes.iter().filter(|write| write.state == state).count() as i64;
        let open =
            self.count_finished(connection, run, count(TrialState::Completed), count(TrialState::Errored)).await?;
        Ok((accepted, open))
    }

    /// Comes last in a transaction, since every worker waits for this one row. False if the run is over.
    async fn count_finished(
        &self,
        connection: &mut AnyConnection,
        run: &RunId,
        completed: i64,
        errored: i64,
    ) -> Result<bool> {
        if completed + errored == 0 {
            return Ok(true);
        }
        let count = self.query(
            "UPDATE runs SET completed = completed + $2, errored = errored + $3, revision = revision + 1
             WHERE id = $1 AND state IN ('running', 'paused')",
        );
        Ok(count.bind(&run.0).bind(completed).bind(errored).execute(connection).await? == 1)
    }

    /// Frees the trials whose leases ran out, and says how many. One that was running alone is errored instead.
    pub async fn reap(&self) -> Result<u64> {
        let find = self.query("SELECT DISTINCT run FROM trials WHERE state = 'running' AND lease_until < {now}");
        let error = Some("its worker died three times, the last time with no other trial in hand".into());
        let blamed = to_string(&Outcome { error, ..Outcome::default() })?;
        let mut reaped = 0;
        for row in find.fetch_all(&self.reader).await? {
            let run = RunId(row.text(0)?);
            let mut transaction = self.begin("reap").await?;
            let free = self.query(
                "UPDATE trials SET state = CASE alone WHEN 1 THEN 'errored' ELSE 'pending' END, deaths = deaths + 1,
                                   outcome = CASE alone WHEN 1 THEN $2 END
                 WHERE run = $1 AND state = 'running' AND lease_until < {now} RETURNING alone",
            );
            let rows = free.bind(&run.0).bind(&blamed).fetch_all(&mut *transaction).await?;
            let errored = rows.iter().map(|row| row.number(0)).sum::<Result<i64>>()?;
            if self.count_finished(&mut transaction, &run, 0, errored).await? {
                answered(transaction.commit()).await?;
                metrics::trials_given_up(errored as u64);
                reaped += rows.len() as u64;
            } else {
                answered(transaction.rollback()).await?;
                self.release_all(&run).await?;
            }
        }
        Ok(reaped)
    }

    /// Frees all of a run's trials at once, for a caller who knows that their holder is gone.
    pub async fn release_all(&self, run: &RunId) -> Result<()> {
        let free = self.query("UPDATE trials SET state = 'pending' WHERE run = $1 AND state = 'running'");
        self.write("reap", free.bind(&run.0)).await.map(drop)
    }
}
