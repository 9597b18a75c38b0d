//! What is read to hand out work: the runs that are running, and their pending trials.

use std::sync::Arc;

use evalq_core::flow::Flow;
use evalq_core::lane::Lane;
use evalq_core::plan::Budget;
use evalq_core::trial::{RunId, TrialNumber};

use super::sql::Row;
use super::{Result, Store, run_metrics};

/// A run whose state is `running`.
#[derive(Clone, Debug)]
pub struct ActiveRun {
    pub id: RunId,
    pub flow: Flow,
    pub traceparent: Option<Arc<str>>,
    pub budget: Budget,
    pub created_at: i64,
    pub unfinished: u64,
    /// The size of its largest sample.
    pub sample_bytes: usize,
    /// Whether a worker could claim the job on its metrics.
    pub metrics_are_due: bool,
}

/// From `lane, owner, priority, dependencies`, starting at `column`.
pub(super) fn flow_of(row: &Row, column: usize) -> Result<Flow> {
    let dependencies = row.json::<Option<_>>(column + 3)?.unwrap_or_default();
    Ok(Flow::new(Lane(row.text(column)?), row.text(column + 1)?, row.number(column + 2)?, dependencies))
}

fn select_runs(condition: &str) -> String {
    format!(
        "SELECT id, state, traceparent, budget, created_at, total - completed - errored, sample_bytes,
                CASE WHEN {} THEN has_metrics ELSE 0 END, lane, owner, priority, dependencies
         FROM runs WHERE {condition}",
        run_metrics::is_due()
    )
}

fn active_run(row: &Row) -> Result<ActiveRun> {
    Ok(ActiveRun {
        id: RunId(row.text(0)?),
        traceparent: row.maybe_str(2)?.map(Arc::from),
        budget: row.json(3)?,
        created_at: row.number(4)?,
        unfinished: row.number(5)? as u64,
        sample_bytes: row.number(6)? as usize,
        metrics_are_due: row.number(7)? == 1,
        flow: flow_of(row, 8)?,
    })
}

impl Store {
    /// The database's clock, in milliseconds since 1970.
    pub async fn now(&self) -> Result<i64> {
        self.query("SELECT {now}").fetch_one(&self.reader).await?.number(0)
    }

    /// Oldest first.
    pub async fn active_runs(&self) -> Result<Vec<ActiveRun>> {
        let find = self.query(&select_runs("state = 'running' ORDER BY created_at, id"));
        find.fetch_all(&self.reader).await?.iter().map(active_run).collect()
    }

    /// The runs that have changed after a time, with `None` for those that are not running.
    pub async fn changed_runs(&self, since: i64) -> Result<Vec<(RunId, Option<ActiveRun>)>> {
        let changed = |row: &Row| {
            let is_running = row.str(1)? == "running";
            Ok((RunId(row.text(0)?), is_running.then(|| active_run(row)).transpose()?))
        };
        let find = self.query(&select_runs("changed_at > $1")).bind(since);
        find.fetch_all(&self.reader).await?.iter().map(changed).collect()
    }

    /// For each run, its first `limit` pending trials from the given number on.
    pub async fn pending(&self, runs: &[(&RunId, TrialNumber)], limit: usize) -> Result<Vec<Vec<TrialNumber>>> {
        let first = format!(
            "SELECT string_agg(CAST(n AS TEXT), ',') FROM
                 (SELECT n FROM trials WHERE run = v_run AND n >= v_n AND state = 'pending' ORDER BY n LIMIT {limit}) p"
        );
        let listed = |row: &Row| {
            let list = row.maybe_str(0)?.unwrap_or_default();
            let mut trials: Vec<TrialNumber> = serde_json::from_str(&format!("[{list}]"))?;
            trials.sort_unstable();
            Ok(trials)
        };
        self.for_each_run(&first, runs).await?.iter().map(listed).collect()
    }

    /// For each run, how many trials before the given number are pending.
    pub async fn count_pending(&self, runs: &[(&RunId, TrialNumber)]) -> Result<Vec<usize>> {
        let count = "SELECT count(*) FROM trials WHERE run = v_run AND n < v_n AND state = 'pending'";
        self.for_each_run(count, runs).await?.iter().map(|row| Ok(row.number(0)? as usize)).collect()
    }

    /// One row for each run, in order, with the value of a query that may name `v_run` and `v_n`.
    async fn for_each_run(&self, query: &str, runs: &[(&RunId, TrialNumber)]) -> Result<Vec<Row>> {
        let select = format!("WITH v (v_at, v_run, v_n) AS ({{rows}}) SELECT ({query}) FROM v ORDER BY v_at");
        let numbered = Vec::from_iter((0_i64..).zip(runs));
        self.batch(&select, &numbered, |statement, (at, (run, n))| statement.bind(at).bind(&run.0).bind(n))
            .fetch_all(&self.reader)
            .await
    }
}
