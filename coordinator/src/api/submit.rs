//! Routes that make a run. An upload is validated before the database is touched.

use std::io::{self, Read};

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use evalq_backends::store::Request;
use evalq_core::fork::NewFork;
use evalq_core::report::RunStatus;
use evalq_core::trial::RunId;
use evalq_evalfile::spec::MAX_FILE_BYTES;
use evalq_evalfile::submission::{MAX_TOTAL_ASSET_BYTES, MAX_TOTAL_SAMPLE_BYTES, Submission, UPLOAD_MEDIA_TYPE};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use utoipa::IntoParams;

use super::runs::Priority;
use super::upload;
use crate::error::{Error, Result};
use crate::extract::{NamedRun, Params};
use crate::people::{Caller, Submitter};
use crate::{Coordinator, ErrorBody};

pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
const LONGEST_KEY: usize = 255;
const LARGEST_FORK: u64 = 1 << 20;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RunOptions {
    /// Among the owner's runs, the trials of a higher priority start first. The default is 0.
    priority: Option<i32>,
    /// The runs whose replies answer the same calls again, with commas between them.
    reuse: Option<String>,
}

/// Submits an eval. A repeated request with the same `Idempotency-Key` returns the same run.
#[utoipa::path(
    post, path = "/v1/runs",
    params(("Idempotency-Key" = Option<String>, Header), RunOptions),
    request_body(content((Object = "application/json"), (String = "application/yaml"), (String = "application/toml"), (String = "application/x-ndjson"))),
    responses((status = 201, body = RunStatus), (status = 403, body = ErrorBody), (status = 409, body = ErrorBody), (status = 413, body = ErrorBody), (status = 422, body = ErrorBody)),
)]
pub async fn submit(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Params(options): Params<RunOptions>,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<RunStatus>)> {
    let (submission, submitter) = receive(&coordinator, caller, options, &headers, body, "").await?;
    created(coordinator, |coordinator| async move { coordinator.admit(RunId::random(), submission, submitter).await })
        .await
}

/// Makes a new run that scores this run's transcripts with the uploaded eval's scorers.
#[utoipa::path(
    post, path = "/v1/runs/{run}/rescore",
    params(("run" = String, Path), ("Idempotency-Key" = Option<String>, Header), RunOptions),
    request_body(content((Object = "application/json"), (String = "application/x-ndjson"))),
    responses((status = 201, body = RunStatus), (status = 403, body = ErrorBody), (status = 404, body = ErrorBody), (status = 409, body = ErrorBody), (status = 422, body = ErrorBody)),
)]
pub async fn rescore(
    State(coordinator): State<Coordinator>,
    Path(original): Path<String>,
    caller: Caller,
    Params(options): Params<RunOptions>,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<RunStatus>)> {
    let (submission, submitter) = receive(&coordinator, caller, options, &headers, body, &original).await?;
    let original = coordinator.find_for(&submitter.caller, &original).await?;
    created(coordinator, |coordinator| async move {
        coordinator.rescore(RunId::random(), &original, submission, submitter).await
    })
    .await
}

/// Makes a new run that has one trial's first turns and their files, and goes on from there.
#[utoipa::path(
    post, path = "/v1/runs/{run}/fork",
    params(("run" = String, Path), ("Idempotency-Key" = Option<String>, Header), Priority),
    request_body = NewFork,
    responses((status = 201, body = RunStatus), (status = 403, body = ErrorBody), (status = 404, body = ErrorBody), (status = 422, body = ErrorBody)),
)]
pub async fn fork(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Params(Priority { priority }): Params<Priority>,
    NamedRun(source): NamedRun,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<RunStatus>)> {
    let (key, mut hasher) = (idempotency_key(&caller, &headers)?, Sha256::new_with_prefix(&source.id.0));
    let parse = |body: &mut dyn Read| serde_json::from_reader::<_, NewFork>(body).map_err(Error::invalid);
    let new = upload::read(&coordinator, (&headers, body), LARGEST_FORK, |chunk| hasher.update(chunk), parse).await?;
    let request = key.map(|key| Request { key, digest: hex::encode(hasher.finalize()) });
    let submitter = Submitter { caller, priority: priority.unwrap_or(0), reuse: Vec::new(), request };
    let draft = coordinator.draft_fork(&source, &new).await?;
    created(coordinator, |coordinator| async move { coordinator.fork(RunId::random(), draft, submitter).await }).await
}

/// Admission goes on in a task of its own, so a client that hangs up leaves no run half-made.
async fn created<F: Future<Output = Result<RunId>> + Send + 'static>(
    coordinator: Coordinator,
    admit: impl FnOnce(Coordinator) -> F,
) -> Result<(StatusCode, Json<RunStatus>)> {
    let id = tokio::spawn(admit(coordinator.clone())).await.map_err(io::Error::from)??;
    Ok((StatusCode::CREATED, Json(coordinator.status(coordinator.find(&id.0).await?).await?)))
}

/// `subject` is whatever else, beside the body, makes this request what it is.
async fn receive(
    coordinator: &Coordinator,
    caller: Caller,
    RunOptions { priority, reuse }: RunOptions,
    headers: &HeaderMap,
    body: Body,
    subject: &str,
) -> Result<(Submission, Submitter)> {
    let key = idempotency_key(&caller, headers)?;
    let media_type = headers.get(CONTENT_TYPE).and_then(|header| header.to_str().ok()).unwrap_or_default().to_string();
    let most = match media_type.starts_with(UPLOAD_MEDIA_TYPE) {
        true => MAX_TOTAL_SAMPLE_BYTES + 2 * MAX_TOTAL_ASSET_BYTES,
        false => MAX_FILE_BYTES as u64,
    };
    let (mut hasher, rules) = (
        Sha256::new_with_prefix(subject).chain_update(reuse.as_deref().unwrap_or_default()),
        coordinator.rules.clone(),
    );
    let parse = move |body: &mut dyn Read| Ok(Submission::from_upload(body, &media_type, &rules.extensions)?);
    let submission = upload::read(coordinator, (headers, body), most, |chunk| hasher.update(chunk), parse).await?;

    let request = key.map(|key| Request { key, digest: hex::encode(hasher.finalize()) });
    let reuse = reuse.iter().flat_map(|names| names.split(',')).map(String::from).collect();
    Ok((submission, Submitter { caller, priority: priority.unwrap_or(0), reuse, request }))
}

fn idempotency_key(caller: &Caller, headers: &HeaderMap) -> Result<Option<String>> {
    let key =
        headers.get(IDEMPOTENCY_KEY).map(|key| key.to_str().ok().filter(|key| (1..=LONGEST_KEY).contains(&key.len())));
    let key = key
        .map(|key| key.ok_or_else(|| Error::invalid("an idempotency key is 1 to 255 ASCII characters")))
        .transpose()?;
    // Each person has keys of their own. No header can hold a line break, so none can name another's.
    Ok(key.map(|key| if let Caller::Person(name) = caller { format!("{name}\n{key}") } else { key.into() }))
}
