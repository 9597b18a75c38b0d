//! Makes finished trials pending again. They go on from their checkpoints.

use evalq_core::report::Metric;
use evalq_core::trial::{RunId, RunState};

use super::run_metrics::RESET;
use super::runs::RESUME;
use super::sql::{ROW_STRIDE, strides};
use super::trials::SAVED_FILES;
use super::{Fact, Result, RunRow, Store};

const UNSCORED: &str = "state = 'completed' AND checkpoint IS NOT NULL
    AND (n IN (SELECT trial FROM scores WHERE run = $1 AND trial >= $2 AND trial < $3 AND value IS NULL)) IS TRUE";
const HAS_FILES: &str = "EXISTS (SELECT 1 FROM blobs WHERE blobs.run = $1 AND owner = trials.n)";

impl Store {
    /// Reopens the errored and the unscored trials, and says how many there were. They reuse no other run's replies,
    /// which may be what failed. The metrics are computed again after them, and also if one of the metrics failed.
    pub async fn retry(&self, run: &RunId) -> Result<u64> {
        let Some(row) = self.run(run).await? else { return Ok(0) };
        let reopened = self.reopen(&row, None).await?;
        if reopened == 0 && row.metrics.values().any(Metric::has_failed) {
            let again = self.query(&format!(
                "UPDATE runs SET {RESUME}, finished_at = NULL, {RESET}, changed_at = {{now}}
                 WHERE id = $1 AND state = 'completed'"
            ));
            self.write("steer", again.bind(&run.0)).await?;
        }
        Ok(reopened)
    }

    /// Reopens the trials that errored for one cause, if the run is paused.
    pub async fn reopen_errored(&self, run: &RunId, error_key: &str) -> Result<u64> {
        match self.run(run).await?.filter(|row| row.state == RunState::Paused && row.trials.errored > 0) {
            Some(row) => self.reopen(&row, Some(error_key)).await,
            None => Ok(0),
        }
    }

    /// Without a key, it is a retry.
    async fn reopen(&self, run: &RunRow, error_key: Option<&str>) -> Result<u64> {
        let (change, states) = match error_key {
            Some(_) => (String::new(), "'paused'"),
            None => (format!("{RESUME}, finished_at = NULL, keeps_files = 1,"), "'running', 'paused', 'completed'"),
        };
        // A retry sets the column `keeps_files` so that the new files expire too. The fact records that older ones did.
        if !run.keeps_files && run.trials.completed > 0 {
            self.get_or_insert_fact(&run.id, Fact::ExpiredFiles, "", &()).await?;
        }
        let unscored = match run.keeps_files {
            true => UNSCORED.into(),
            false => format!("{UNSCORED} AND (NOT {SAVED_FILES} OR {HAS_FILES})"),
        };
        let mut reopened = 0;
        for (start, end) in strides(run.trials.total as i64, ROW_STRIDE) {
            let mut transaction = self.begin("steer").await?;
            let again = |condition: &str| {
                let again = self.query(&format!(
                    "UPDATE trials SET state = 'pending', attempts = 0, deaths = 0, error_key = NULL, outcome = NULL,
                                       ended_by = NULL, reused_calls = NULL, failed_on = '', ready_at = {{now}}
                     WHERE run = $1 AND n >= $2 AND n < $3 AND {condition} RETURNING n"
                ));
                again.bind(&run.id.0).bind(start).bind(end)
            };
            let errored = again("state = 'errored' AND ($4 IS NULL OR error_key = $4)").bind(error_key);
            let mut trials = errored.fetch_all(&mut transaction).await?;
            let errored = trials.len() as i64;
            if error_key.is_none() {
                trials.extend(again(&unscored).fetch_all(&mut transaction).await?);
                let keys = trials.iter().map(|row| Ok((&run.id, row.number(0)?))).collect::<Result<Vec<_>>>()?;
                self.clear(&mut transaction, "scores", &keys).await?;
                self.clear(&mut transaction, "sources", &keys).await?;
            }
            let count = self.query(&format!(
                "UPDATE runs SET {change} errored = errored - $2, completed = completed - $3, revision = revision + 1,
                                 {RESET}, changed_at = {{now}}
                 WHERE id = $1 AND state IN ({states})"
            ));
            let count = count.bind(&run.id.0).bind(errored).bind(trials.len() as i64 - errored);
            if !trials.is_empty() && count.execute(&mut transaction).await? > 0 {
                transaction.commit().await?;
                reopened += trials.len() as u64;
            }
        }
        Ok(reopened)
    }
}
