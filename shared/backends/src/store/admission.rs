//! Storing and deleting a run. Both take many short transactions, during which no reader sees the run, so
//! that it is there whole or not at all and a large one holds up no other.

use std::time::Duration;

use evalq_core::plan::Plan;
use evalq_core::sample::StoredSample;
use evalq_core::trial::{RunId, TrialNumber};
use serde_json::to_string;

use super::sql::{ROW_STRIDE, TRANSCRIPT_STRIDE, strides};
use super::{Result, RunHeader, Store, StoreError, with_retry};

pub struct NewRun<'a> {
    pub id: &'a RunId,
    pub plan: &'a Plan,
    /// As JSON.
    pub eval: &'a str,
    pub header: &'a RunHeader,
    pub samples: i64,
    pub traceparent: Option<&'a str>,
    pub owner: &'a str,
    pub priority: i64,
}

/// What makes a repeated submission recognisable.
#[derive(Clone, Debug)]
pub struct Request {
    pub key: String,
    /// Of the submission's content.
    pub digest: String,
}

impl Store {
    /// Starts a run that stays hidden until [`Store::open_run`], with all its trials pending. Retries through any
    /// outage.
    pub async fn begin_run(&self, run: NewRun<'_>) -> Result<()> {
        let epochs = i64::from(run.plan.epochs);
        let total = run.samples * epochs;
        with_retry(|| self.insert_run(&run, epochs, total)).await?;
        let trials = "WITH RECURSIVE series (n) AS
                          (SELECT CAST($1 AS BIGINT) UNION ALL SELECT n + 1 FROM series WHERE n + 1 < $2)
                      INSERT INTO trials (run, n, sample) SELECT $3, n, n / $4 FROM series WHERE true
                      ON CONFLICT DO NOTHING";
        for (start, end) in strides(total, ROW_STRIDE) {
            let insert = || self.query(trials).bind(start).bind(end).bind(&run.id.0).bind(epochs);
            with_retry(|| self.write("admit", insert())).await?;
        }
        Ok(())
    }

    async fn insert_run(&self, run: &NewRun<'_>, epochs: i64, total: i64) -> Result<()> {
        let mut transaction = self.begin("admit").await?;
        self.query(
            "INSERT INTO runs (id, state, lane, traceparent, created_at, epochs, total, budget, heading, has_metrics,
                               owner, priority, dependencies)
             VALUES ($1, 'admitting', $2, $3, {now}, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT DO NOTHING",
        )
        .bind(&run.id.0)
        .bind(run.plan.lane().0)
        .bind(run.traceparent)
        .bind(epochs)
        .bind(total)
        .bind(to_string(&run.plan.budget)?)
        .bind(to_string(run.header)?)
        .bind(i64::from(run.plan.has_metrics()))
        .bind(run.owner)
        .bind(run.priority)
        .bind(to_string(&run.plan.dependencies())?)
        .execute(&mut transaction)
        .await?;
        let plan = self.query("INSERT INTO plans VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
        plan.bind(&run.id.0).bind(to_string(run.plan)?).bind(run.eval).execute(&mut transaction).await?;
        transaction.commit().await
    }

    /// Each sample comes with its position in the run.
    pub async fn add_samples(&self, run: &RunId, samples: &[(i64, StoredSample)]) -> Result<()> {
        let whole = Vec::from_iter(samples.iter().map(|(_, sample)| sample.json.as_str()));
        let bodies = self.store_long_texts(run, &whole).await?;
        let rows = Vec::from_iter(samples.iter().zip(&bodies));
        let mut transaction = self.begin("admit").await?;
        let insert = "INSERT INTO samples {rows} ON CONFLICT DO NOTHING";
        self.batch(insert, &rows, |statement, ((n, sample), body)| {
            let label = serde_json::json!([sample.id, sample.group, sample.cluster, sample.fingerprint]);
            let statement = statement.bind(&run.0).bind(n).bind(label[0].to_string()).bind(label.to_string());
            statement.bind(&body[..]).bind((sample.json.len() - body.len()) as i64)
        })
        .execute(&mut transaction)
        .await?;
        let largest = whole.iter().map(|json| json.len() as i64).max().unwrap_or(0);
        let raise = self.query("UPDATE runs SET sample_bytes = $2 WHERE id = $1 AND sample_bytes < $2");
        raise.bind(&run.0).bind(largest).execute(&mut transaction).await?;
        transaction.commit().await
    }

    /// Gives each of a hidden run's `total` trials the transcript and files that it has in another run.
    pub async fn copy_generations(&self, from: &RunId, to: &RunId, total: i64) -> Result<()> {
        let copies = [
            "UPDATE trials SET checkpoint = (SELECT checkpoint FROM trials old WHERE old.run = $1 AND old.n = trials.n)
             WHERE run = $2 AND n >= $3 AND n < $4",
            "INSERT INTO history SELECT $2, trial, start, events FROM history
             WHERE run = $1 AND trial >= $3 AND trial < $4 ON CONFLICT DO NOTHING",
        ];
        for (start, end) in strides(total, TRANSCRIPT_STRIDE) {
            for copy in copies {
                self.write("admit", self.query(copy).bind(&from.0).bind(&to.0).bind(start).bind(end)).await?;
            }
        }
        self.copy_files(from, to, "true").await
    }

    /// Makes a hidden run a fork of a trial, and gives it the files that came with that trial's eval.
    pub async fn link_fork(&self, (from, trial): (&RunId, TrialNumber), to: &RunId) -> Result<()> {
        let link = self.query("INSERT INTO forks VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
        self.write("admit", link.bind(&to.0).bind(&from.0).bind(trial)).await?;
        self.copy_files(from, to, "owner = -1").await
    }

    /// The blobs for which `condition` holds, with the names of the assets and the pinned images.
    async fn copy_files(&self, from: &RunId, to: &RunId, condition: &str) -> Result<()> {
        self.copy_blobs(from, to, condition).await?;
        let facts = self.query(
            "INSERT INTO facts SELECT $2, kind, name, value FROM facts
             WHERE run = $1 AND kind IN ('asset', 'image') ON CONFLICT DO NOTHING",
        );
        self.write("admit", facts.bind(&from.0).bind(&to.0)).await?;
        let remains = self.query("SELECT id FROM runs WHERE id = $1 AND state <> 'deleting'").bind(&from.0);
        match remains.fetch_all(&self.writer).await?.is_empty() {
            true => Err(StoreError::Failed(format!("run {from} was deleted while it was being copied"))),
            false => Ok(()),
        }
    }

    /// Lets the run start, unless another already answers the same request. Says whether it did.
    pub async fn open_run(&self, run: &RunId, request: Option<&Request>) -> Result<bool> {
        let opened = self
            .query(
                "UPDATE runs SET state = CASE state WHEN 'admitting' THEN 'running' ELSE state END, ready_at = {now},
                 changed_at = {now}, request_key = $2, request_digest = $3 WHERE id = $1 AND state <> 'deleting'",
            )
            .bind(&run.0)
            .bind(request.map(|request| request.key.as_str()))
            .bind(request.map(|request| request.digest.as_str()))
            .execute(&self.writer)
            .await;
        match opened {
            Err(StoreError::Duplicate(_)) => Ok(false),
            Ok(0) => Err(StoreError::Failed("the run's admission took too long".into())),
            other => other.map(|_| true),
        }
    }

    /// The run that was made for a request key, and the digest of what was submitted.
    pub async fn run_for_request(&self, key: &str) -> Result<Option<(RunId, String)>> {
        let find = self.query("SELECT id, request_digest FROM runs WHERE request_key = $1").bind(key);
        find.fetch_optional(&self.reader).await?.map(|row| Ok((RunId(row.text(0)?), row.text(1)?))).transpose()
    }

    /// Deletes a run with all that it stored. Returns false, and does nothing, if it is running.
    pub async fn delete_run(&self, run: &RunId) -> Result<bool> {
        self.delete_run_if(run, "state <> 'running'").await
    }

    /// Deletes one of [`Self::leftover_runs`], unless it has been admitted since.
    pub async fn delete_leftover(&self, run: &RunId) -> Result<bool> {
        self.delete_run_if(run, "state IN ('admitting', 'deleting')").await
    }

    async fn delete_run_if(&self, run: &RunId, condition: &str) -> Result<bool> {
        let hide = format!(
            "UPDATE runs SET state = 'deleting', request_key = NULL WHERE id = $1 AND {condition} RETURNING total"
        );
        let Some(row) = self.query(&hide).bind(&run.0).fetch_optional(&self.writer).await? else { return Ok(false) };
        for (start, end) in strides(row.number(0)?, TRANSCRIPT_STRIDE) {
            for (table, key) in [
                ("trials", "n"),
                ("history", "trial"),
                ("scores", "trial"),
                ("replies", "trial"),
                ("sources", "trial"),
                ("progress", "trial"),
                ("samples", "n"),
                ("finishes", "position"),
            ] {
                let delete = self.query(&format!("DELETE FROM {table} WHERE run = $1 AND {key} >= $2 AND {key} < $3"));
                self.write("delete", delete.bind(&run.0).bind(start).bind(end)).await?;
            }
        }
        // Retries give places past the number of trials.
        self.write("delete", self.query("DELETE FROM finishes WHERE run = $1").bind(&run.0)).await?;
        self.drop_blobs(run, "true").await?;
        self.write("delete", self.query("DELETE FROM runs WHERE id = $1").bind(&run.0)).await?;
        Ok(true)
    }

    /// Runs whose deletion was cut short, or whose admission began longer ago than `abandoned` and never ended.
    pub async fn leftover_runs(&self, abandoned: Duration) -> Result<Vec<RunId>> {
        let find = self.query(
            "SELECT id FROM runs WHERE state IN ('admitting', 'deleting') AND (state = 'deleting' OR created_at < {now} - $1)",
        );
        let rows = find.bind(abandoned.as_millis() as i64).fetch_all(&self.reader).await?;
        rows.iter().map(|row| row.text(0).map(RunId)).collect()
    }
}
