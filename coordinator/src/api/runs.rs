//! Routes that list, show and steer runs. A run is named by its id, the start of its id, or `latest`.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use evalq_backends::store::RunRow;
use evalq_core::report::RunStatus;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::error::{Error, Result};
use crate::extract::{NamedRun, OwnRun, Params};
use crate::people::Caller;
use crate::{BudgetChange, Coordinator, ErrorBody};

pub const LARGEST_PAGE: usize = 500;
const LONGEST_WAIT: f64 = 60.0;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Page {
    /// The last run of the page before.
    after: Option<String>,
    /// At most 500. The default is 50.
    limit: Option<usize>,
}

/// Runs, newest first.
#[utoipa::path(get, path = "/v1/runs", operation_id = "list_runs", params(Page), responses((status = 200, body = Vec<RunStatus>), (status = 422, body = ErrorBody)))]
pub async fn list(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Params(page): Params<Page>,
) -> Result<Json<Vec<RunStatus>>> {
    let limit = page.limit.unwrap_or(50);
    if limit > LARGEST_PAGE {
        return Err(Error::invalid(format!("`limit` is at most {LARGEST_PAGE}")));
    }
    let after = match &page.after {
        Some(name) => Some(coordinator.find_for(&caller, name).await?),
        None => None,
    };
    let mut statuses = Vec::new();
    for run in coordinator.store.runs(after.as_ref(), limit).await? {
        statuses.push(coordinator.status(run).await?);
    }
    Ok(Json(statuses))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WaitQuery {
    /// Seconds, at most 60, to wait for the run to come to rest before answering.
    wait: Option<f64>,
}

/// How a run stands.
#[utoipa::path(get, path = "/v1/runs/{run}", params(("run" = String, Path), WaitQuery), responses((status = 200, body = RunStatus), (status = 404, body = ErrorBody)))]
pub async fn status(
    State(coordinator): State<Coordinator>,
    Params(query): Params<WaitQuery>,
    NamedRun(run): NamedRun,
) -> Result<Json<RunStatus>> {
    let seconds = query.wait.unwrap_or(0.0);
    if !(0.0..=LONGEST_WAIT).contains(&seconds) {
        return Err(Error::invalid(format!("`wait` is 0 to {LONGEST_WAIT} seconds")));
    }
    Ok(Json(coordinator.wait(run, Duration::from_secs_f64(seconds)).await?))
}

/// The eval as it ran, with its flags and defaults filled in. Its dataset is in the results, as each trial's `row`.
#[utoipa::path(get, path = "/v1/runs/{run}/eval", params(("run" = String, Path)), responses((status = 200, body = Object), (status = 404, body = ErrorBody)))]
pub async fn eval(State(coordinator): State<Coordinator>, NamedRun(run): NamedRun) -> Result<Json<serde_json::Value>> {
    Ok(Json(coordinator.store.eval(&run.id).await?))
}

async fn current_status(coordinator: &Coordinator, run: &RunRow) -> Result<Json<RunStatus>> {
    Ok(Json(coordinator.status(coordinator.find(&run.id.0).await?).await?))
}

/// Stops the run's trials at their next turn.
#[utoipa::path(post, path = "/v1/runs/{run}/pause", params(("run" = String, Path)), responses((status = 200, body = RunStatus), (status = 403, body = ErrorBody), (status = 404, body = ErrorBody)))]
pub async fn pause(State(coordinator): State<Coordinator>, OwnRun(run): OwnRun) -> Result<Json<RunStatus>> {
    coordinator.pause(&run).await?;
    current_status(&coordinator, &run).await
}

/// Lets a paused run go on, with a new budget if one is given.
#[utoipa::path(post, path = "/v1/runs/{run}/resume", params(("run" = String, Path), BudgetChange), responses((status = 200, body = RunStatus), (status = 403, body = ErrorBody), (status = 404, body = ErrorBody), (status = 409, body = ErrorBody)))]
pub async fn resume(
    State(coordinator): State<Coordinator>,
    Params(change): Params<BudgetChange>,
    OwnRun(run): OwnRun,
) -> Result<Json<RunStatus>> {
    coordinator.resume(&run, change).await?;
    current_status(&coordinator, &run).await
}

/// Ends the run for good, and keeps the trials that have finished.
#[utoipa::path(post, path = "/v1/runs/{run}/cancel", params(("run" = String, Path)), responses((status = 200, body = RunStatus), (status = 403, body = ErrorBody), (status = 404, body = ErrorBody)))]
pub async fn cancel(State(coordinator): State<Coordinator>, OwnRun(run): OwnRun) -> Result<Json<RunStatus>> {
    coordinator.store.cancel(&run.id).await?;
    current_status(&coordinator, &run).await
}

/// Runs the errored trials again, and scores the unscored ones again.
#[utoipa::path(post, path = "/v1/runs/{run}/retry", params(("run" = String, Path)), responses((status = 200, body = RunStatus), (status = 403, body = ErrorBody), (status = 404, body = ErrorBody), (status = 409, body = ErrorBody)))]
pub async fn retry(State(coordinator): State<Coordinator>, OwnRun(run): OwnRun) -> Result<Json<RunStatus>> {
    coordinator.retry(&run).await?;
    current_status(&coordinator, &run).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Priority {
    /// Among the owner's runs, the trials of a higher priority start first. The default is 0.
    pub priority: Option<i32>,
}

/// Changes the run's priority.
#[utoipa::path(post, path = "/v1/runs/{run}/priority", params(("run" = String, Path), Priority), responses((status = 200, body = RunStatus), (status = 403, body = ErrorBody), (status = 404, body = ErrorBody)))]
pub async fn priority(
    State(coordinator): State<Coordinator>,
    Params(Priority { priority }): Params<Priority>,
    OwnRun(run): OwnRun,
) -> Result<Json<RunStatus>> {
    coordinator.set_priority(&run, priority.unwrap_or(0)).await?;
    current_status(&coordinator, &run).await
}

/// Deletes a run that is not running, with its transcripts and files.
#[utoipa::path(delete, path = "/v1/runs/{run}", params(("run" = String, Path)), responses((status = 204), (status = 403, body = ErrorBody), (status = 404, body = ErrorBody), (status = 409, body = ErrorBody)))]
pub async fn delete(State(coordinator): State<Coordinator>, OwnRun(run): OwnRun) -> Result<StatusCode> {
    coordinator.delete(&run).await.map(|()| StatusCode::NO_CONTENT)
}
