//! Who holds a trial: claiming it, renewing the lease, and taking it back.
//!
//! A claim raises the trial's fence, and every later write names the fence that it was given. So once a trial has
//! been claimed again, or has left the state `running`, nothing that its former holder sends can change it.
//!
//! Leases run on a clock that the reaper advances with each pass, and that stops 2 s after the last. While the database
//! is down no worker can renew, and no lease ages either. However often it fails, the time in between adds up.

use std::collections::HashSet;
use std::time::Duration;

use evalq_core::checkpoint::Checkpoint;
use evalq_core::sample::Sample;
use evalq_core::trial::{Lease, Outcome, RunId, TrialNumber, TrialState};
use serde_json::to_string;

use super::finishes::Settled;
use super::run_metrics::HAND_BACK;
use super::sql::Row;
use super::trials::of_sample;
use super::writes::failure_line;
use super::{Change, LogPiece, Result, Store, Write, with_retry};
use crate::telemetry::metrics;

pub(super) const DEFAULT_LEASE: Duration = Duration::from_secs(20);

const WORKER_LOST: &str = "its worker died, or lost touch with the database";

/// The lease clock, from the table `deployment`.
pub(super) const CLOCK: &str =
    "lease_clock + CASE WHEN {now} - wound_at BETWEEN 0 AND 2000 THEN {now} - wound_at ELSE 2000 END";

/// A trial that was running on this many workers when they died is suspected of killing them. The index of such
/// trials has this number too.
pub const SUSPICIOUS_DEATHS: u32 = 2;

#[derive(Debug)]
pub struct Claim {
    pub run: RunId,
    pub lease: Lease,
    /// This one included.
    pub attempts: u32,
    /// How often a worker has died while running this trial, since its transcript last grew.
    pub deaths: u32,
    /// The worker of each attempt that failed.
    pub failed_on: Vec<String>,
    pub checkpoint: Checkpoint,
    pub sample: Sample,
    /// The size of the sample as it is stored.
    pub bytes: usize,
}

/// Joins a batch's rows to the trials that they still hold. The `|| ''` keeps a planner from starting at an index on
/// the state, which may cover a million rows.
pub(super) const HELD: &str = "run = v_run AND n = v_n AND fence = v_fence AND state || '' = 'running'";

pub(super) fn lease_of(row: &Row) -> Result<Lease> {
    Ok(Lease { trial: row.number(0)?, fence: row.number(1)? })
}

/// From a row that starts with `n, fence, run`.
pub(super) fn held_by(row: &Row) -> Result<(RunId, Lease)> {
    Ok((RunId(row.text(2)?), lease_of(row)?))
}

impl Store {
    /// How long a claim holds without being renewed.
    pub fn lease(&self) -> Duration {
        self.lease
    }

    /// For tests. All processes on one database must agree on it.
    #[must_use]
    pub fn with_lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// The end of a lease that starts now.
    pub(super) fn new_lease(&self) -> String {
        format!("(SELECT {CLOCK} FROM deployment) + {}", self.lease.as_millis())
    }

    /// Claims those of `trials` that are pending, in runs that are running. A claim whose answer is lost expires. If
    /// the object store refuses to give a sample's images, all are pending again.
    ///
    /// A suspect may wait for its turn, and is not charged with a death before [`Store::start_suspect`].
    pub async fn claim(&self, trials: &[(&RunId, TrialNumber)]) -> Result<Vec<Claim>> {
        let claim = format!(
            "WITH v (v_run, v_n) AS ({{rows}})
             UPDATE trials SET state = 'running', fence = fence + 1, attempts = attempts + 1, lease_until = {},
                               alone = CASE WHEN deaths >= {SUSPICIOUS_DEATHS} THEN -1 ELSE 0 END
             FROM v WHERE run = v_run AND n = v_n AND state || '' = 'pending'
                      AND (SELECT state FROM runs WHERE id = v_run) = 'running'
             RETURNING n, fence, run, attempts, deaths, failed_on, checkpoint, {}",
            self.new_lease(),
            of_sample("body")
        );
        // One order for everybody, so that two workers with the same pointers cannot deadlock.
        let mut trials = trials.to_vec();
        trials.sort_unstable();
        trials.dedup();
        metrics::store_transaction("claim");
        let claim = self.batch(&claim, &trials, |statement, (run, n)| statement.bind(&run.0).bind(n));
        let rows = claim.volatile().fetch_all(&self.writer).await?;
        let leases = rows.iter().map(held_by).collect::<Result<Vec<_>>>()?;
        let texts = match self.renewing(&leases, Box::pin(with_retry(|| self.long_texts(&rows, 7)))).await {
            Ok(texts) => texts,
            Err(error) => return Box::pin(self.hand_back(&leases)).await.and(Err(error)),
        };
        let claimed = |row: &Row, run: RunId, lease| -> Result<Claim> {
            Ok(Claim {
                run,
                lease,
                attempts: row.number(3)? as u32,
                deaths: row.number(4)? as u32,
                failed_on: row.text(5)?.split_whitespace().map(String::from).collect(),
                checkpoint: row.json::<Option<_>>(6)?.unwrap_or_default(),
                sample: texts.json(row, 7)?,
                bytes: texts.length(row.str(7)?),
            })
        };
        let mut claims = Vec::with_capacity(rows.len());
        for (row, (run, lease)) in rows.iter().zip(leases) {
            match claimed(row, run.clone(), lease) {
                Ok(claim) => claims.push(claim),
                // Failing the batch would leave all of it to be reaped and claimed again, for ever.
                Err(error) => {
                    let errored = Change::Finish(Outcome { error: Some(error.to_string()), ..Outcome::default() });
                    let write = [(&run, &Write::new(lease, &errored, None, LogPiece::default())?)];
                    metrics::trials_given_up(with_retry(|| self.commit(&write, &[])).await?.len() as u64);
                }
            }
        }
        Ok(claims)
    }

    async fn hand_back(&self, leases: &[(RunId, Lease)]) -> Result<()> {
        let writes = leases.iter().map(|(_, lease)| Write::new(*lease, &Change::HandBack, None, LogPiece::default()));
        let writes = writes.collect::<Result<Vec<_>>>()?;
        let writes = Vec::from_iter(leases.iter().map(|(run, _)| run).zip(&writes));
        with_retry(|| self.commit(&writes, &[])).await.map(drop)
    }

    /// Keeps new leases alive for as long as `work` takes, which is long if the object store is away.
    async fn renewing<T>(&self, leases: &[(RunId, Lease)], work: impl Future<Output = T>) -> T {
        let renew = async {
            loop {
                tokio::time::sleep(self.lease / 5).await;
                let _ = self.renew(leases).await;
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            never = Box::pin(renew) => never,
        }
    }

    /// Returns the leases that still hold.
    pub async fn renew(&self, leases: &[(RunId, Lease)]) -> Result<HashSet<(RunId, Lease)>> {
        self.update_held("renew", &format!("lease_until = {}", self.new_lease()), leases).await
    }

    /// How many trials of running runs were running at this many worker deaths or more.
    pub async fn count_suspects(&self, deaths: u32) -> Result<usize> {
        let count = self.query(&format!(
            "SELECT count(*) FROM trials WHERE deaths >= {SUSPICIOUS_DEATHS} AND deaths >= $1
             AND (SELECT state FROM runs WHERE id = run) = 'running'"
        ));
        Ok(count.bind(i64::from(deaths)).fetch_one(&self.reader).await?.number(0)? as usize)
    }

    /// Notes that a suspect begins. If the holder runs nothing else, its death is attributed to this trial.
    pub async fn start_suspect(&self, run: &RunId, lease: Lease, is_alone: bool) -> Result<()> {
        self.update_held("isolate", &format!("alone = {}", i64::from(is_alone)), &[(run.clone(), lease)])
            .await
            .map(drop)
    }

    async fn update_held(
        &self,
        kind: &'static str,
        set: &str,
        leases: &[(RunId, Lease)],
    ) -> Result<HashSet<(RunId, Lease)>> {
        let update = format!(
            "WITH v (v_run, v_n, v_fence) AS ({{rows}})
             UPDATE trials SET {set} FROM v WHERE {HELD} RETURNING n, fence, run"
        );
        let mut leases = Vec::from_iter(leases);
        leases.sort_unstable_by_key(|(run, lease)| (run, lease.trial));
        metrics::store_transaction(kind);
        let rows = self.batch(&update, &leases, |statement, (run, lease)| {
            statement.bind(&run.0).bind(lease.trial).bind(lease.fence)
        });
        rows.fetch_all(&self.writer).await?.iter().map(held_by).collect()
    }

    /// Advances the lease clock, frees the trials whose leases ran out, and says how many. One that was running alone
    /// is errored instead. Jobs on metrics are freed too. Call it every second.
    pub async fn reap(&self) -> Result<u64> {
        let advance = format!("UPDATE deployment SET lease_clock = {CLOCK}, wound_at = {{now}} RETURNING lease_clock");
        metrics::store_transaction("reap");
        let clock = self.query(&advance).fetch_optional(&self.writer).await?.map_or(Ok(0), |row| row.number(0))?;
        self.reap_metrics(clock).await?;
        let find = || self.query("SELECT n FROM trials WHERE state = 'running' AND lease_until < $1 LIMIT 1");
        while !find().bind(clock).fetch_all(&self.reader).await?.is_empty() {
            if let Some(reaped) = self.reap_trials(clock).await? {
                return Ok(reaped);
            }
        }
        Ok(0)
    }

    /// `None` if it came to error a trial of a cancelled run, and has freed only the trials of such runs.
    async fn reap_trials(&self, clock: i64) -> Result<Option<u64>> {
        let error = Some("its worker died three times or more, the last time while running no other trial".into());
        let blamed = to_string(&Outcome { error, ..Outcome::default() })?;
        let mut transaction = self.begin("reap").await?;
        // The index of running trials gives them in the order in which everybody locks them.
        let free = self.query(
            "UPDATE trials SET state = CASE alone WHEN 1 THEN 'errored' ELSE 'pending' END,
                               deaths = deaths + CASE alone WHEN -1 THEN 0 ELSE 1 END,
                               outcome = CASE alone WHEN 1 THEN $1 END, ready_at = {now},
                               failed_attempts = failed_attempts || $3
             WHERE state = 'running' AND lease_until < $2 RETURNING n, fence, run, state",
        );
        let rows = free.bind(blamed).bind(clock).bind(failure_line(WORKER_LOST)?).fetch_all(&mut transaction).await?;
        let freed = rows.iter().map(|row| Ok((held_by(row)?, row.parsed(3)?))).collect::<Result<Vec<_>>>()?;
        let settled = freed.iter().map(|((run, lease), state)| Settled { run, lease: *lease, state: *state });
        let over = self.count_settled(&mut transaction, settled.collect()).await?;
        if over.is_empty() {
            transaction.commit().await?;
            metrics::trials_given_up(freed.iter().filter(|(_, state)| *state == TrialState::Errored).count() as u64);
            return Ok(Some(freed.len() as u64));
        }
        drop(transaction);
        for run in over {
            self.release_all(run).await?;
        }
        Ok(None)
    }

    /// Frees all of a run's trials at once, and the job on its metrics, for a caller who knows that their holder is gone.
    pub async fn release_all(&self, run: &RunId) -> Result<()> {
        let mut transaction = self.begin("reap").await?;
        let free = self.query(
            "UPDATE trials SET state = 'pending', failed_attempts = failed_attempts || $2
             WHERE run = $1 AND state = 'running'",
        );
        free.bind(&run.0).bind(failure_line(WORKER_LOST)?).execute(&mut transaction).await?;
        let free_job = format!("UPDATE runs SET {HAND_BACK} WHERE id = $1 AND metrics_lease_until > 0");
        for update in [&free_job, "UPDATE runs SET changed_at = {now} WHERE id = $1"] {
            self.query(update).bind(&run.0).execute(&mut transaction).await?;
        }
        transaction.commit().await
    }
}
