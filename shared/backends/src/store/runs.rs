//! Reading runs and changing their state.

use std::collections::HashMap;

use evalq_core::flow::Flow;
use evalq_core::fork::ForkPoint;
use evalq_core::plan::{Budget, Plan, Reduce};
use evalq_core::report::{AgentRecord, Metrics, PerTrial, ScoreSummary, ToolRecord, TrialCounts};
use evalq_core::trial::{EndedBy, RunId, RunState, TrialNumber, TrialState};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, to_string};

use super::dispatch::flow_of;
use super::sql::Row;
use super::{Result, Store};
use crate::telemetry::metrics;

/// What a list of runs shows of an eval, so that it need not read the plans.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunHeader {
    pub name: String,
    pub model: Option<String>,
    pub params: Map<String, Value>,
    pub tools: Vec<ToolRecord>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub agents: Vec<AgentRecord>,
    pub max_errored: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<evalq_core::report::Skipped>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<evalq_core::report::TaskSource>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reuses: Vec<RunId>,
    /// The first. Runs of earlier releases have it only in their plans.
    #[serde(default)]
    pub reduce: Option<Reduce>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<ForkPoint>,
    /// The run that it only scores again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generated_in: Option<RunId>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub scores: IndexMap<String, ScoreSummary>,
    #[serde(default)]
    pub ended_by: IndexMap<EndedBy, u64>,
    pub problems: Vec<String>,
    pub missed: Vec<String>,
    #[serde(default)]
    pub reused_calls: u64,
    #[serde(default)]
    pub per_trial: Option<PerTrial>,
}

#[derive(Clone, Debug)]
pub struct RunRow {
    pub id: RunId,
    pub state: RunState,
    pub reason: Option<String>,
    pub flow: Flow,
    /// The size of its largest sample.
    pub sample_bytes: usize,
    pub header: RunHeader,
    pub budget: Budget,
    pub epochs: i64,
    pub trials: TrialCounts,
    /// Milliseconds since 1970, as are the other times.
    pub created_at: i64,
    pub finished_at: Option<i64>,
    pub read_at: i64,
    /// Rises whenever a trial finishes or is retried.
    pub revision: i64,
    pub summary: Option<Summary>,
    pub summary_is_current: bool,
    /// Whether none of its trials' files have expired. A trial that was retried since then may have files again.
    pub keeps_files: bool,
    pub has_metrics: bool,
    /// Empty until the run is completed.
    pub metrics: Metrics,
    /// The name of the token that submitted it. It is empty for the operator's runs.
    pub owner: String,
    /// Among one owner's runs, the trials of a higher priority start first.
    pub priority: i64,
}

impl RunRow {
    pub fn is_at_rest(&self) -> bool {
        self.trials.are_at_rest(self.state)
    }

    /// Whether its metrics are all that a running run lacks.
    pub fn awaits_metrics(&self) -> bool {
        self.has_metrics && self.state == RunState::Running && self.trials.are_all_finished()
    }

    /// Cancelling a run rewrites none of its trials.
    pub(super) fn state_of(&self, stored: TrialState) -> TrialState {
        match (self.state, stored) {
            (RunState::Cancelled, TrialState::Pending | TrialState::Running) => TrialState::Cancelled,
            _ => stored,
        }
    }
}

const VISIBLE: &str = "state NOT IN ('admitting', 'deleting')";
pub(super) const RESUME: &str =
    "state = 'running', reason = NULL, ready_at = CASE state WHEN 'running' THEN ready_at ELSE {now} END";
const COLUMNS: &str = "id, state, reason, sample_bytes, heading, budget, epochs, total, completed, errored,
    (SELECT count(*) FROM trials WHERE run = runs.id AND state = 'running'),
    created_at, finished_at, {now}, revision, summary, summarised,
    keeps_files - (SELECT count(*) FROM facts WHERE run = runs.id AND kind = 'expired_files'),
    has_metrics, metrics, lane, owner, priority, dependencies";

fn run_row(row: &Row) -> Result<RunRow> {
    let state = row.parsed(1)?;
    let count = |column| row.number(column).map(|count| count as u64);
    let mut trials = TrialCounts { total: count(7)?, completed: count(8)?, errored: count(9)?, ..Default::default() };
    let unfinished = trials.total.saturating_sub(trials.finished());
    if state == RunState::Cancelled {
        // Cancelling rewrites no trial, so it takes no longer for a large run.
        trials.cancelled = unfinished;
    } else {
        trials.running = count(10)?;
        trials.pending = unfinished.saturating_sub(trials.running);
    }
    Ok(RunRow {
        id: RunId(row.text(0)?),
        state,
        reason: row.json(2)?,
        flow: flow_of(row, 20)?,
        sample_bytes: row.number(3)? as usize,
        header: row.json(4)?,
        budget: row.json(5)?,
        epochs: row.number(6)?,
        trials,
        created_at: row.number(11)?,
        finished_at: row.maybe_number(12)?,
        read_at: row.number(13)?,
        revision: row.number(14)?,
        summary: row.json(15)?,
        summary_is_current: row.number(16)? == row.number(14)?,
        keeps_files: row.number(17)? == 1,
        has_metrics: row.number(18)? == 1,
        metrics: row.json::<Option<_>>(19)?.unwrap_or_default(),
        owner: row.text(21)?,
        priority: row.number(22)?,
    })
}

impl Store {
    pub async fn run(&self, run: &RunId) -> Result<Option<RunRow>> {
        let find = self.query(&format!("SELECT {COLUMNS} FROM runs WHERE id = $1 AND {VISIBLE}"));
        find.bind(&run.0).fetch_optional(&self.reader).await?.as_ref().map(run_row).transpose()
    }

    /// Newest first, starting after the run `after`.
    pub async fn runs(&self, after: Option<&RunRow>, limit: usize) -> Result<Vec<RunRow>> {
        let (created_at, id) = after.map_or((i64::MAX, ""), |run| (run.created_at, &run.id.0));
        let page = self.query(&format!(
            "SELECT {COLUMNS} FROM runs WHERE (created_at, id) < ($1, $2) AND {VISIBLE}
             ORDER BY created_at DESC, id DESC LIMIT $3"
        ));
        page.bind(created_at).bind(id).bind(limit as i64).fetch_all(&self.reader).await?.iter().map(run_row).collect()
    }

    pub async fn latest_run_of(&self, owner: &str) -> Result<Option<RunId>> {
        let find = self.query(&format!(
            "SELECT id FROM runs WHERE owner = $1 AND {VISIBLE} ORDER BY created_at DESC, id DESC LIMIT 1"
        ));
        find.bind(owner).fetch_optional(&self.reader).await?.map(|row| row.text(0).map(RunId)).transpose()
    }

    /// The newest forks of one trial.
    pub async fn forks_of(&self, run: &RunId, trial: TrialNumber, limit: usize) -> Result<Vec<RunRow>> {
        let find = self.query(&format!(
            "SELECT {COLUMNS} FROM runs
             WHERE id IN (SELECT run FROM forks WHERE source = $1 AND source_trial = $2) AND {VISIBLE}
             ORDER BY created_at DESC LIMIT {limit}"
        ));
        find.bind(&run.0).bind(trial).fetch_all(&self.reader).await?.iter().map(run_row).collect()
    }

    /// Up to two runs whose ids start with `prefix`: enough to tell whether it names one.
    pub async fn runs_by_prefix(&self, prefix: &str) -> Result<Vec<RunId>> {
        let find =
            self.query(&format!("SELECT id FROM runs WHERE substr(id, 1, length($1)) = $1 AND {VISIBLE} LIMIT 2"));
        find.bind(prefix).fetch_all(&self.reader).await?.iter().map(|row| row.text(0).map(RunId)).collect()
    }

    /// Those of the runs that exist, in any order.
    pub async fn runs_by_id(&self, runs: &[&RunId]) -> Result<Vec<RunRow>> {
        let find = format!(
            "WITH v (v_run) AS ({{rows}}) SELECT {COLUMNS} FROM v CROSS JOIN runs WHERE id = v_run AND {VISIBLE}"
        );
        self.batch(&find, runs, |statement, run| statement.bind(&run.0))
            .fetch_all(&self.reader)
            .await?
            .iter()
            .map(run_row)
            .collect()
    }

    pub async fn plan(&self, run: &RunId) -> Result<Plan> {
        self.query("SELECT body FROM plans WHERE run = $1").bind(&run.0).fetch_one(&self.reader).await?.json(0)
    }

    /// The eval as it was submitted, or the plan of a run that is older than that record.
    pub async fn eval(&self, run: &RunId) -> Result<Value> {
        let find = self.query("SELECT coalesce(eval, body) FROM plans WHERE run = $1");
        find.bind(&run.0).fetch_one(&self.reader).await?.json(0)
    }

    /// Of those of the runs that exist. One that cannot be read fails no other.
    pub async fn plans(&self, runs: &[&RunId]) -> Result<HashMap<RunId, Result<Plan>>> {
        let find = "WITH v (v_run) AS ({rows}) SELECT run, body FROM v CROSS JOIN plans WHERE run = v_run";
        let rows = self.batch(find, runs, |statement, run| statement.bind(&run.0)).fetch_all(&self.reader).await?;
        rows.into_iter().map(|row| Ok((RunId(row.text(0)?), row.json(1)))).collect()
    }

    /// The runs whose summary is out of date, but for small ones in progress.
    pub async fn runs_to_summarise(&self) -> Result<Vec<RunRow>> {
        // As the index has it.
        let find = self.query(&format!(
            "SELECT {COLUMNS} FROM runs WHERE {VISIBLE} AND summarised <> revision
             AND (completed + errored = total OR completed + errored > 2500 OR state <> 'running')"
        ));
        find.fetch_all(&self.reader).await?.iter().map(run_row).collect()
    }

    /// Keeps a summary of each run as it stood at a revision. If it still stands so, and every trial has finished, the
    /// run is completed in the same step, unless it has metrics. A completed run therefore always has its final summary.
    pub async fn save_summaries(&self, summaries: &[(&RunId, i64, Summary)]) -> Result<()> {
        let done = "revision = v_revision AND completed + errored = total AND has_metrics = 0
                    AND state IN ('running', 'paused')";
        let save = format!(
            "WITH v (v_run, v_revision, v_summary) AS ({{rows}})
             UPDATE runs SET summary = v_summary, summarised = v_revision,
             changed_at = CASE WHEN completed + errored = total THEN {{now}} ELSE changed_at END,
             state = CASE WHEN {done} THEN 'completed' ELSE state END,
             reason = CASE WHEN {done} THEN NULL ELSE reason END,
             finished_at = CASE WHEN {done} THEN {{now}} ELSE finished_at END
             FROM v WHERE id = v_run AND summarised < v_revision"
        );
        let rows = summaries.iter().map(|(run, revision, summary)| Ok((&run.0, *revision, to_string(summary)?)));
        let mut rows = rows.collect::<Result<Vec<_>>>()?;
        rows.sort_unstable();
        metrics::store_transaction("summarise");
        let saved = self.batch(&save, &rows, |statement, (run, revision, summary)| {
            statement.bind(*run).bind(revision).bind(summary)
        });
        saved.execute(&self.writer).await.map(drop)
    }

    /// Does nothing unless the run is running.
    pub async fn pause(&self, run: &RunId, reason: &str) -> Result<()> {
        let pause = self.query(
            "UPDATE runs SET state = 'paused', reason = $2, changed_at = {now} WHERE id = $1 AND state = 'running'",
        );
        self.write("steer", pause.bind(&run.0).bind(to_string(reason)?)).await.map(drop)
    }

    /// Does nothing if the run has ended.
    pub async fn resume(&self, run: &RunId, budget: &Budget) -> Result<()> {
        let resume = self
            .query(&format!("UPDATE runs SET {RESUME}, budget = $2, changed_at = {{now}} WHERE id = $1 AND state IN ('running', 'paused')"));
        self.write("steer", resume.bind(&run.0).bind(to_string(budget)?)).await.map(drop)
    }

    /// Does nothing if the run has ended.
    pub async fn cancel(&self, run: &RunId) -> Result<()> {
        let cancel = self.query(
            "UPDATE runs SET state = 'cancelled', reason = NULL, finished_at = {now}, changed_at = {now}
             WHERE id = $1 AND state IN ('running', 'paused')",
        );
        self.write("steer", cancel.bind(&run.0)).await.map(drop)
    }

    pub async fn set_priority(&self, run: &RunId, priority: i64) -> Result<()> {
        let set = self.query("UPDATE runs SET priority = $2, changed_at = {now} WHERE id = $1");
        self.write("steer", set.bind(&run.0).bind(priority)).await.map(drop)
    }
}
