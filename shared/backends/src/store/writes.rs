//! What the holder of a lease writes to its trial: checkpoints, history and the outcome.

use std::borrow::Cow;
use std::collections::HashSet;

use evalq_core::checkpoint::{Checkpoint, Files};
use evalq_core::trial::{EndedBy, Lease, Outcome, RunId, TrialNumber, TrialState, Used, error_key};
use serde::Serialize;
use serde_json::to_string;

use super::facts::Spend;
use super::finishes::Settled;
use super::leases::{HELD, held_by};
use super::scores::{ScoreCell, cells};
use super::sql::Transaction;
use super::{Result, Store, StoreError};

#[derive(Debug)]
pub enum Change {
    /// The holder goes on.
    Progress,
    /// Pending again, and the attempt does not count.
    HandBack,
    /// Pending again, after this failure.
    Fail(String),
    Finish(Outcome),
}

/// Events that continue a trial's log at a position, in place of whatever it had from there on.
#[derive(Debug, Default)]
pub struct LogPiece(Option<(i64, String)>);

impl LogPiece {
    pub fn new(start: usize, events: &[impl Serialize]) -> Result<Self> {
        Ok(Self(if events.is_empty() { None } else { Some((start as i64, to_string(events)?)) }))
    }

    /// Ends the log at `start`.
    pub fn end_at(start: usize) -> Self {
        Self(Some((start as i64, "[]".into())))
    }
}

/// One fenced write, serialised by its own trial so that a batch has little left to do.
#[derive(Debug)]
pub struct Write {
    lease: Lease,
    state: TrialState,
    refund: i64,
    ended_by: Option<EndedBy>,
    error_key: Option<String>,
    /// A line to add to `failed_attempts`, or nothing.
    failure: String,
    scores: Vec<ScoreCell>,
    used: Used,
    outcome: Option<String>,
    checkpoint: Option<String>,
    /// The trial's other blobs are no longer needed.
    kept_blob: Option<String>,
    history: Option<(i64, String)>,
    replies: Option<(i64, String)>,
    drops_replies: bool,
    progress: Option<(i64, String)>,
    drops_progress: bool,
    /// What to add to the trial's `failed_on`.
    failed_on: String,
}

pub(super) fn failure_line(why: &str) -> Result<String> {
    Ok(to_string(why)? + "\n")
}

impl Write {
    /// Without a `checkpoint` the last one is kept.
    pub fn new(lease: Lease, change: &Change, checkpoint: Option<&Checkpoint>, log: LogPiece) -> Result<Self> {
        let (state, outcome) = match change {
            Change::Progress => (TrialState::Running, None),
            Change::HandBack | Change::Fail(_) => (TrialState::Pending, None),
            Change::Finish(outcome) if outcome.error.is_some() => (TrialState::Errored, Some(outcome)),
            Change::Finish(outcome) => (TrialState::Completed, Some(outcome)),
        };
        let error = outcome.and_then(|outcome| outcome.error.as_deref());
        let failure = if let Change::Fail(why) = change { Some(why.as_str()) } else { error };
        Ok(Self {
            lease,
            state,
            refund: matches!(change, Change::HandBack).into(),
            ended_by: outcome.and_then(|outcome| outcome.ended_by),
            error_key: error.map(error_key),
            failure: failure.map(failure_line).transpose()?.unwrap_or_default(),
            scores: outcome.map(|outcome| cells(&outcome.scores)).transpose()?.unwrap_or_default(),
            used: outcome.map(Used::from).unwrap_or_default(),
            outcome: outcome.map(to_string).transpose()?,
            checkpoint: checkpoint.map(to_string).transpose()?,
            kept_blob: match checkpoint.map(|checkpoint| &checkpoint.files) {
                Some(Files::Saved { blob, .. }) => Some(blob.hash.clone()),
                _ => None,
            },
            history: log.0,
            replies: None,
            drops_replies: false,
            progress: None,
            drops_progress: false,
            failed_on: String::new(),
        })
    }

    /// Also adds to the replies that a later attempt may be answered from.
    #[must_use]
    pub fn keeping_replies(self, replies: LogPiece) -> Self {
        Self { replies: replies.0, ..self }
    }

    /// Also deletes those replies.
    #[must_use]
    pub fn dropping_replies(self) -> Self {
        Self { drops_replies: true, ..self }
    }

    /// Also shows readers events that no checkpoint covers yet.
    #[must_use]
    pub fn showing_progress(self, events: LogPiece) -> Self {
        Self { progress: events.0, ..self }
    }

    /// Also deletes what this attempt and earlier ones have shown so.
    #[must_use]
    pub fn dropping_progress(self) -> Self {
        Self { drops_progress: true, ..self }
    }

    /// Also lists `worker` among those on which the trial has failed.
    #[must_use]
    pub fn failed_on(self, worker: &str) -> Self {
        Self { failed_on: format!("{worker} "), ..self }
    }

    pub fn lease(&self) -> Lease {
        self.lease
    }

    /// Such a trial is getting somewhere, so the deaths before are not held against it.
    pub fn has_new_turns(&self) -> bool {
        self.state == TrialState::Running && (self.history.is_some() || self.replies.is_some())
    }

    /// Roughly, in bytes.
    pub fn size(&self) -> usize {
        self.history.iter().chain(&self.replies).chain(&self.progress).map(|(_, piece)| piece.len()).sum::<usize>()
            + self.outcome.as_ref().map_or(0, String::len)
    }
}

/// For each write that has a `part`: its run, its trial and that part.
fn parts<'a, T>(
    writes: &[(&'a RunId, &'a Write)],
    part: impl Fn(&'a Write) -> Option<T>,
) -> Vec<(&'a str, TrialNumber, T)> {
    writes.iter().filter_map(|(run, write)| Some((&*run.0, write.lease.trial, part(write)?))).collect()
}

impl Store {
    /// Stores the images and long texts of a write's log apart, ahead of the batch. Waits through any outage. They stay
    /// in the log if the object store refuses them.
    pub async fn move_long_texts_to_blobs(&self, run: &RunId, mut write: Write) -> Result<Write> {
        for (_, events) in write.history.iter_mut().chain(&mut write.progress) {
            let short = match self.store_long_texts(run, &[events.as_str()]).await {
                Err(StoreError::Objects(_)) => None,
                stored => stored?.pop(),
            };
            if let Some(Cow::Owned(short)) = short {
                *events = short;
            }
        }
        Ok(write)
    }

    /// Applies, all together, the writes whose leases still hold, and returns those leases. No trial of a cancelled run
    /// finishes. `spend` counts even if the writes do not. The number of statements does not grow with that of runs.
    pub async fn commit(&self, writes: &[(&RunId, &Write)], spend: &[Spend]) -> Result<HashSet<(RunId, Lease)>> {
        // Everybody locks trials in this order, and then their runs, so that nobody can deadlock.
        let mut writes = writes.to_vec();
        writes.sort_unstable_by_key(|(run, write)| (*run, write.lease.trial));
        loop {
            let mut transaction = self.begin("commit").await?;
            let accepted = self.update_trials(&mut transaction, &writes).await?;
            writes.retain(|(run, write)| accepted.contains(&((*run).clone(), write.lease)));
            self.write_parts(&mut transaction, &writes).await?;
            self.record_spend(&mut transaction, spend).await?;
            let settled = writes.iter().map(|(run, write)| Settled { run, lease: write.lease, state: write.state });
            let over = self.count_settled(&mut transaction, settled.collect()).await?;
            if over.is_empty() {
                return transaction.commit().await.map(|()| accepted);
            }
            drop(transaction);
            writes.retain(|(run, _)| !over.contains(run));
        }
    }

    async fn update_trials(
        &self,
        transaction: &mut Transaction,
        writes: &[(&RunId, &Write)],
    ) -> Result<HashSet<(RunId, Lease)>> {
        let update = format!(
            "WITH v (v_run, v_n, v_fence, v_state, v_refund, v_ended_by, v_error_key, v_failure, v_outcome, v_checkpoint,
                     v_failed_on, v_tokens, v_cost, v_reused_calls) AS ({{rows}})
             UPDATE trials SET state = v_state, attempts = attempts - v_refund, ended_by = v_ended_by,
                               error_key = v_error_key, failed_attempts = failed_attempts || v_failure,
                               outcome = v_outcome, checkpoint = coalesce(v_checkpoint, checkpoint),
                               failed_on = failed_on || v_failed_on, tokens = v_tokens, cost = v_cost,
                               reused_calls = v_reused_calls,
                               ready_at = CASE v_state WHEN 'pending' THEN {{now}} ELSE 0 END
             FROM v WHERE {HELD} RETURNING n, fence, run"
        );
        let rows = self.batch(&update, writes, |statement, (run, write)| {
            let statement = statement.bind(&run.0).bind(write.lease.trial).bind(write.lease.fence);
            let statement = statement.bind(write.state.as_str()).bind(write.refund);
            let statement = statement.bind(write.ended_by.map(EndedBy::as_str)).bind(write.error_key.as_deref());
            let statement = statement.bind(&write.failure).bind(write.outcome.as_deref());
            let Used { tokens, cost, reused_calls } = write.used;
            let statement = statement.bind(write.checkpoint.as_deref()).bind(&write.failed_on);
            let statement = statement.bind(tokens.map(|tokens| i64::try_from(tokens).unwrap_or(i64::MAX)));
            statement.bind(cost).bind(reused_calls as i64)
        });
        rows.fetch_all(&mut *transaction).await?.iter().map(held_by).collect()
    }

    /// What accepted writes bring besides their trials' new state. A part that none of them has costs no statement.
    async fn write_parts(&self, transaction: &mut Transaction, writes: &[(&RunId, &Write)]) -> Result<()> {
        let scores =
            writes.iter().flat_map(|(run, write)| write.scores.iter().map(|cell| (&*run.0, write.lease.trial, cell)));
        self.write_scores(transaction, &Vec::from_iter(scores)).await?;

        // A piece past the last checkpoint belongs to an errored attempt, and the retry's piece takes its place.
        self.append(transaction, ("history", "events"), &parts(writes, |write| write.history.as_ref())).await?;
        self.append(transaction, ("replies", "replies"), &parts(writes, |write| write.replies.as_ref())).await?;

        let shown = parts(writes, |write| Some((write.lease.fence, write.progress.as_ref()?)));
        let show = "INSERT INTO progress {rows} ON CONFLICT DO NOTHING";
        self.batch(show, &shown, |statement, (run, n, (fence, (start, events)))| {
            statement.bind(*run).bind(n).bind(fence).bind(start).bind(events)
        })
        .execute(&mut *transaction)
        .await?;

        let trials = |drops: fn(&Write) -> bool| {
            Vec::from_iter(
                writes.iter().filter(|(_, write)| drops(write)).map(|(run, write)| (*run, write.lease.trial)),
            )
        };
        self.clear(transaction, "replies", &trials(|write| write.drops_replies)).await?;
        self.clear(transaction, "progress", &trials(|write| write.drops_progress)).await?;

        let advanced = parts(writes, |write| write.has_new_turns().then_some(()));
        let reset = "WITH v (v_run, v_n) AS ({rows})
                     UPDATE trials SET deaths = 0, alone = 0 FROM v WHERE run = v_run AND n = v_n AND deaths > 0";
        self.batch(reset, &advanced, |statement, (run, n, ())| statement.bind(*run).bind(n))
            .execute(&mut *transaction)
            .await?;

        for (run, trial, hash) in parts(writes, |write| write.kept_blob.as_ref()) {
            self.drop_replaced(transaction, (run, trial), hash).await?;
        }
        Ok(())
    }

    /// Deletes these trials' rows from a table.
    pub(super) async fn clear(
        &self,
        transaction: &mut Transaction,
        table: &str,
        trials: &[(&RunId, TrialNumber)],
    ) -> Result<()> {
        let delete = format!(
            "WITH v (v_run, v_n) AS ({{rows}}) DELETE FROM {table}
             WHERE (run, trial) IN (SELECT run, n FROM v JOIN trials ON run = v_run AND n = v_n)"
        );
        self.batch(&delete, trials, |statement, (run, n)| statement.bind(&run.0).bind(n))
            .execute(transaction)
            .await
            .map(drop)
    }

    async fn append(
        &self,
        transaction: &mut Transaction,
        (table, column): (&str, &str),
        pieces: &[(&str, TrialNumber, &(i64, String))],
    ) -> Result<()> {
        let insert = format!(
            "INSERT INTO {table} {{rows}} ON CONFLICT (run, trial, start) DO UPDATE SET {column} = excluded.{column}"
        );
        let inserted = self.batch(&insert, pieces, |statement, (run, trial, (start, piece))| {
            statement.bind(*run).bind(trial).bind(start).bind(piece)
        });
        inserted.execute(&mut *transaction).await.map(drop)
    }
}
