//! The job of computing a run's metrics, and the trials that it reads.
//!
//! It is due once the final summary is stored, since that settles the pending scores. It is held as a trial is, with a
//! fence and a lease on the same clock. `retry` raises the fence too, so metrics of other results are never stored.

use evalq_core::report::Metrics;
use evalq_core::sample::Sample;
use evalq_core::trial::{Outcome, RunId, TrialNumber};
use serde_json::to_string;

use super::leases::CLOCK;
use super::pages::{LARGEST_PAGE, PAGE_BYTES, SAMPLE_BYTES};
use super::sql::Row;
use super::trials::of_sample;
use super::{Result, RunRow, Store};

/// The assignments that forget a run's metrics, and end any job on them.
pub(super) const RESET: &str =
    "metrics = NULL, metrics_fence = metrics_fence + 1, metrics_attempts = 0, metrics_lease_until = 0";
/// The assignments that free the job, and do not count its attempt.
pub(super) const HAND_BACK: &str = "metrics_lease_until = 0, metrics_attempts = metrics_attempts - 1";
const HELD: &str = "id = $1 AND metrics_fence = $2 AND metrics_lease_until > 0 AND state IN ('running', 'paused')";

/// Holds for a row of `runs` whose job waits for a worker.
pub(super) fn is_due() -> String {
    format!(
        "state = 'running' AND has_metrics = 1 AND completed + errored = total AND summarised = revision
         AND metrics_lease_until <= (SELECT {CLOCK} FROM deployment)"
    )
}

#[derive(Clone, Debug)]
pub struct MetricsClaim {
    pub run: RunId,
    fence: i64,
    /// This one included.
    pub attempts: u32,
}

#[derive(Debug)]
pub struct CompletedTrial {
    pub number: TrialNumber,
    pub epoch: u32,
    pub sample: Sample,
    pub outcome: Outcome,
}

#[derive(Debug)]
pub struct CompletedPage {
    pub trials: Vec<CompletedTrial>,
    /// Where the next page starts, if there is one.
    pub next: Option<TrialNumber>,
}

impl Store {
    /// `None` unless the job is due. A claim whose answer is lost expires.
    pub async fn claim_metrics(&self, run: &RunId) -> Result<Option<MetricsClaim>> {
        let claim = self.query(&format!(
            "UPDATE runs SET metrics_fence = metrics_fence + 1, metrics_attempts = metrics_attempts + 1,
                             metrics_lease_until = {}, changed_at = {{now}}
             WHERE id = $1 AND {} RETURNING metrics_fence, metrics_attempts",
            self.new_lease(),
            is_due()
        ));
        let claimed =
            |row: &Row| Ok(MetricsClaim { run: run.clone(), fence: row.number(0)?, attempts: row.number(1)? as u32 });
        claim.bind(&run.0).fetch_optional(&self.writer).await?.as_ref().map(claimed).transpose()
    }

    /// Says whether the claim still holds.
    pub async fn renew_metrics(&self, claim: &MetricsClaim) -> Result<bool> {
        let renew = self.query(&format!("UPDATE runs SET metrics_lease_until = {} WHERE {HELD}", self.new_lease()));
        Ok(self.write("renew", renew.bind(&claim.run.0).bind(claim.fence)).await? == 1)
    }

    /// Makes the job due again. The attempt counts only if it `failed`.
    pub async fn release_metrics(&self, claim: &MetricsClaim, failed: bool) -> Result<()> {
        let free = if failed { "metrics_lease_until = 0" } else { HAND_BACK };
        let release = self.query(&format!("UPDATE runs SET {free}, changed_at = {{now}} WHERE {HELD}"));
        self.write("commit", release.bind(&claim.run.0).bind(claim.fence)).await.map(drop)
    }

    /// Frees the jobs whose leases ran out before `clock`. Their attempts count.
    pub(super) async fn reap_metrics(&self, clock: i64) -> Result<()> {
        let free = self.query(
            "UPDATE runs SET metrics_lease_until = 0, changed_at = {now}
             WHERE metrics_lease_until > 0 AND metrics_lease_until < $1",
        );
        free.bind(clock).execute(&self.writer).await.map(drop)
    }

    /// Stores the metrics and completes the run, if the claim still holds.
    pub async fn save_metrics(&self, claim: &MetricsClaim, metrics: &Metrics) -> Result<()> {
        let save = self.query(&format!(
            "UPDATE runs SET metrics = $3, metrics_lease_until = 0, state = 'completed', reason = NULL,
                             finished_at = {{now}}, changed_at = {{now}}
             WHERE {HELD}"
        ));
        self.write("commit", save.bind(&claim.run.0).bind(claim.fence).bind(to_string(metrics)?)).await.map(drop)
    }

    /// The first completed trials from number `from` on: a few megabytes of them at most, or one that is larger.
    pub async fn completed_trials(&self, run: &RunRow, from: TrialNumber) -> Result<CompletedPage> {
        let ranged = |columns: &str, end: TrialNumber| {
            let find = self.query(&format!(
                "SELECT n, {columns} FROM trials WHERE run = $1 AND n >= $2 AND n < $3 AND state = 'completed' ORDER BY n"
            ));
            find.bind(&run.id.0).bind(from).bind(end).fetch_all(&self.reader)
        };
        let size = format!("CAST({} + octet_length(outcome) AS BIGINT)", of_sample(SAMPLE_BYTES));
        let (mut end, mut bytes) = (from + LARGEST_PAGE, 0);
        for row in ranged(&size, end).await? {
            if bytes >= PAGE_BYTES {
                end = row.number(0)?;
                break;
            }
            bytes += row.number(1)? as usize;
        }
        let rows = ranged(&format!("{}, outcome", of_sample("body")), end).await?;
        let texts = self.long_texts(&rows, 1).await?;
        let trial = |row: &Row| {
            let number = row.number(0)?;
            let epoch = (number % run.epochs + 1) as u32;
            Ok(CompletedTrial { number, epoch, sample: texts.json(row, 1)?, outcome: row.json(2)? })
        };
        let trials = rows.iter().map(trial).collect::<Result<_>>()?;
        Ok(CompletedPage { trials, next: (end < run.trials.total as i64).then_some(end) })
    }
}
