//! An Inspect task's own reducers and metrics, over the completed trials of a run.

use async_trait::async_trait;
use evalq_backends::store::{Fact, RunRow, Store, with_retry};
use evalq_core::inspect::{InspectRecord, InspectResults};
use evalq_core::report::{Metric, Metrics};
use evalq_core::trial::{TrialNumber, TrialState};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::runner::{OWN_TIME, Runner};
use crate::context::TrialError;
use crate::python::{Access, CallbackError, Callbacks, Request, parse};

/// The most trials that one callback gives. Each is read with its whole log.
const PAGE: i64 = 32;

#[derive(Deserialize)]
struct Computed {
    values: IndexMap<String, Option<f64>>,
    log: InspectResults,
}

struct Records<'a> {
    store: &'a Store,
    run: &'a RunRow,
}

impl Runner {
    /// Also stores Inspect's own form of them, for the export.
    pub async fn metrics(&self, store: &Store, run: &RunRow) -> Result<Metrics, TrialError> {
        let records = Records { store, run };
        let request = Request {
            callbacks: Some(&records),
            timeout: Some(OWN_TIME),
            is_journaled: false,
            ..Request::new("metrics", &json!({"task": self.task, "total": run.trials.total}))
        };
        let Computed { values, log } =
            self.hosts.0.request(request, Access::None).await.map_err(|it| self.failed(it))?;
        let revision = run.revision.to_string();
        with_retry(|| store.get_or_insert_fact(&run.id, Fact::InspectResults, &revision, &log)).await?;
        let left_out = Some(run.trials.errored).filter(|errored| *errored > 0);
        Ok(values.into_iter().map(|(name, value)| (name, Metric { value, left_out, ..Metric::default() })).collect())
    }
}

#[async_trait]
impl Callbacks for Records<'_> {
    async fn call(&self, _: &str, params: &RawValue, _: &Access<'_>) -> Result<Option<Value>, CallbackError> {
        let (start, total): (TrialNumber, _) = (parse(params)?, self.run.trials.total as i64);
        let end = total.min(start + PAGE);
        let rows = with_retry(|| self.store.score_rows(self.run, start..end)).await?;
        let logs = with_retry(|| self.store.logs(&self.run.id, start..end)).await?;
        let completed = rows.iter().filter(|row| row.state == TrialState::Completed);
        let records = completed.filter_map(|row| InspectRecord::last_in(logs.get(&row.trial)?));
        let records = Vec::from_iter(records.map(|record| json!({"id": record.id, "scores": record.scores})));
        Ok(Some(json!({"records": records, "next": (end < total).then_some(end)})))
    }
}
