//! The metrics of a finished run. A host asks for its trials page by page, so the worker never holds them all.

use std::sync::Arc;

use async_trait::async_trait;
use evalq_backends::store::{CompletedTrial, RunRow, Store, with_retry};
use evalq_core::plan::{Plan, PythonFunction};
use evalq_core::report::{Metric, Metrics};
use evalq_core::words::shortened;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::{Access, CallbackError, Callbacks, Failure, Pool, Request, functions, parse};
use crate::context::{Asset, TrialError, duration};
use crate::sandboxes::DEFAULT_TIMEOUT;

/// Of one function. Every summary of the run holds them all.
const MOST_VALUES: usize = 1000;
const MOST_ERROR_BYTES: usize = 8000;

/// A run whose trials have all finished.
pub(crate) struct FinishedRun {
    pub store: Store,
    pub row: RunRow,
}

/// A function's own fault is in its metric. An error is the worker's, and says nothing about any of them.
pub(crate) async fn compute<'a, Fetch>(
    plan: &'a Plan,
    run: &FinishedRun,
    fetch: impl Fn(&'a str) -> Fetch,
) -> Result<Metrics, TrialError>
where
    Fetch: Future<Output = Result<Arc<Asset>, TrialError>>,
{
    let (pool, mut metrics) = (functions::pool_for_metrics(plan, fetch).await?, Metrics::new());
    for (name, function) in &plan.metrics {
        match call(&pool, function, run).await {
            Ok(answer) => metrics.extend(answer.into_metrics(name, run.row.trials.total)),
            Err(Failure::Trial(error)) => return Err(error),
            Err(fault) => drop(metrics.insert(name.clone(), failed(fault.to_string()))),
        }
    }
    Ok(metrics)
}

/// What is stored when [`compute`] is given up.
pub(crate) fn all_failed(plan: &Plan, why: &str) -> Metrics {
    let of_inspect = plan.inspect.as_ref().map(|_| plan.name.clone());
    plan.metrics.keys().cloned().chain(of_inspect).map(|name| (name, failed(why.into()))).collect()
}

fn failed(why: String) -> Metric {
    Metric::failed(shortened(why, MOST_ERROR_BYTES, 0))
}

async fn call(pool: &Pool, function: &PythonFunction, run: &FinishedRun) -> Result<Answer, Failure> {
    let request = Request {
        name: &function.function,
        timeout: Some(function.timeout.map_or(DEFAULT_TIMEOUT, duration)),
        callbacks: Some(run),
        is_journaled: false,
        ..Request::new("metric", &json!({"function": function.function}))
    };
    pool.request(request, Access::None).await
}

#[derive(Deserialize)]
struct Answer {
    /// How many the function was given. With none it is not called.
    trials: u64,
    result: Values,
}

/// `None` stands for NaN and the infinities too.
#[derive(Deserialize)]
#[serde(untagged)]
enum Values {
    One(Option<f64>),
    Named(IndexMap<String, Option<f64>>),
}

impl Answer {
    fn into_metrics(self, name: &str, total: u64) -> Metrics {
        let metric = |value: Option<f64>| match value {
            Some(_) => Metric { value, ..Metric::default() },
            None => Metric::failed("it returned None, NaN or an infinity"),
        };
        let only = |metric| Metrics::from([(name.into(), metric)]);
        let mut metrics = match self.result {
            _ if self.trials == 0 => only(Metric::failed("every trial is errored or unscored")),
            Values::One(value) => only(metric(value)),
            Values::Named(values) if values.is_empty() || values.len() > MOST_VALUES => {
                only(Metric::failed(format!("its dict must have 1 to {MOST_VALUES} values, not {}", values.len())))
            }
            Values::Named(values) => {
                values.into_iter().map(|(key, value)| (format!("{name}.{key}"), metric(value))).collect()
            }
        };
        let left_out = Some(total.saturating_sub(self.trials)).filter(|trials| *trials > 0);
        metrics.values_mut().for_each(|metric| metric.left_out = left_out);
        metrics
    }
}

/// `None` if a score is missing, since the simplest code would take that for a 0.
fn scored(CompletedTrial { epoch, sample, outcome, .. }: CompletedTrial) -> Option<Value> {
    let scores = outcome.scores.into_iter().map(|(name, score)| Some((name, score.value?.into())));
    let scores = scores.collect::<Option<Map<_, _>>>()?;
    Some(Value::Array(vec![sample.id.into(), epoch.into(), sample.row, scores.into()]))
}

#[async_trait]
impl Callbacks for FinishedRun {
    async fn call(&self, method: &str, params: &RawValue, _: &Access<'_>) -> Result<Option<Value>, CallbackError> {
        if method != "scored_trials" {
            return Ok(None);
        }
        let from = i64::from(parse::<u32>(params)?);
        let page = with_retry(|| self.store.completed_trials(&self.row, from)).await?;
        Ok(Some(Value::Array(vec![page.trials.into_iter().filter_map(scored).collect(), page.next.into()])))
    }
}
