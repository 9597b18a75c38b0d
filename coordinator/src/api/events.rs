//! Routes that read one trial's log of events.

use axum::Json;
use axum::extract::State;
use evalq_backends::store::RunRow;
use evalq_core::events::{Event, request_at};
use serde::Deserialize;
use serde_json::Value;
use utoipa::IntoParams;

use crate::error::{Error, Result};
use crate::extract::{NamedRun, Params};
use crate::{Coordinator, ErrorBody};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Place {
    /// Its line in `results`, from 0.
    trial: u32,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CallPlace {
    trial: u32,
    /// The position of a `model_call` among the trial's events, from 0.
    event: usize,
}

async fn log(coordinator: &Coordinator, run: &RunRow, trial: i64) -> Result<Vec<Event>> {
    let record = coordinator.store.records(run, trial..trial + 1).await?.pop();
    let record = record.ok_or_else(|| Error::NotFound(format!("run {} has no trial {trial}", run.id)))?;
    let logged = coordinator.store.logs(&run.id, trial..trial + 1).await?.remove(&trial).unwrap_or_default();
    let failures = record.failed_attempts.into_iter().map(|error| Event::FailedAttempt { error });
    let scores = record.outcome.scores.into_iter().map(|(name, score)| Event::Score { name, score });
    Ok(logged.into_iter().chain(failures).chain(scores).collect())
}

/// What happened in a trial as far as it is stored, then its failed attempts and its scores.
#[utoipa::path(get, path = "/v1/runs/{run}/events", params(("run" = String, Path), Place), responses((status = 200, body = Vec<Event>), (status = 404, body = ErrorBody)))]
pub async fn events(
    State(coordinator): State<Coordinator>,
    Params(Place { trial }): Params<Place>,
    NamedRun(run): NamedRun,
) -> Result<Json<Vec<Event>>> {
    Ok(Json(log(&coordinator, &run, trial.into()).await?))
}

/// What a model was asked in one call.
#[utoipa::path(get, path = "/v1/runs/{run}/request", params(("run" = String, Path), CallPlace), responses((status = 200, body = Object), (status = 404, body = ErrorBody)))]
pub async fn request(
    State(coordinator): State<Coordinator>,
    Params(CallPlace { trial, event }): Params<CallPlace>,
    NamedRun(run): NamedRun,
) -> Result<Json<Value>> {
    let (events, plan) = (log(&coordinator, &run, trial.into()).await?, coordinator.store.plan(&run.id).await?);
    let request = request_at(&events, event, &plan.generate);
    request.map(Json).ok_or_else(|| Error::NotFound(format!("event {event} of trial {trial} is no model call")))
}
