//! Routes that make a run from an upload. It is validated as it streams in, before the database is touched.

use std::io::{self, Read};
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use evalq_backends::store::Request;
use evalq_core::report::RunStatus;
use evalq_core::trial::RunId;
use evalq_evalfile::spec::MAX_FILE_BYTES;
use evalq_evalfile::submission::{MAX_TOTAL_ASSET_BYTES, MAX_TOTAL_SAMPLE_BYTES, Submission, UPLOAD_MEDIA_TYPE};
use futures::{StreamExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::error::{Error, Result, blocking};
use crate::extract::{check_length, too_large};
use crate::{Coordinator, ErrorBody};

pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
const LONGEST_KEY: usize = 255;
/// How long an upload may send nothing.
const UPLOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// Submits an eval. A repeated request with the same `Idempotency-Key` returns the same run.
#[utoipa::path(
    post, path = "/v1/runs",
    params(("Idempotency-Key" = Option<String>, Header)),
    request_body(content((Object = "application/json"), (String = "application/yaml"), (String = "application/toml"), (String = "application/x-ndjson"))),
    responses((status = 201, body = RunStatus), (status = 409, body = ErrorBody), (status = 413, body = ErrorBody), (status = 422, body = ErrorBody)),
)]
pub async fn submit(
    State(coordinator): State<Coordinator>,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<RunStatus>)> {
    let (submission, request) = receive(&coordinator, &headers, body, "").await?;
    created(coordinator, |coordinator| async move { coordinator.admit(RunId::random(), submission, request).await })
        .await
}

/// Makes a new run that scores this run's transcripts with the uploaded eval's scorers.
#[utoipa::path(
    post, path = "/v1/runs/{run}/rescore",
    params(("run" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    request_body(content((Object = "application/json"), (String = "application/x-ndjson"))),
    responses((status = 201, body = RunStatus), (status = 404, body = ErrorBody), (status = 409, body = ErrorBody), (status = 422, body = ErrorBody)),
)]
pub async fn rescore(
    State(coordinator): State<Coordinator>,
    Path(original): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<RunStatus>)> {
    let (submission, request) = receive(&coordinator, &headers, body, &original).await?;
    let original = coordinator.find(&original).await?;
    created(coordinator, |coordinator| async move {
        coordinator.rescore(RunId::random(), &original, submission, request).await
    })
    .await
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
    headers: &HeaderMap,
    body: Body,
    subject: &str,
) -> Result<(Submission, Option<Request>)> {
    let key =
        headers.get(IDEMPOTENCY_KEY).map(|key| key.to_str().ok().filter(|key| (1..=LONGEST_KEY).contains(&key.len())));
    let key = key
        .map(|key| key.ok_or_else(|| Error::invalid("an idempotency key is 1 to 255 ASCII characters")))
        .transpose()?;
    let media_type = headers.get(CONTENT_TYPE).and_then(|header| header.to_str().ok()).unwrap_or_default().to_string();
    let most = match media_type.starts_with(UPLOAD_MEDIA_TYPE) {
        true => MAX_TOTAL_SAMPLE_BYTES + 2 * MAX_TOTAL_ASSET_BYTES,
        false => MAX_FILE_BYTES as u64,
    };
    check_length(headers, most)?;

    let chunks = stream::unfold(body.into_data_stream(), async |mut chunks| {
        match tokio::time::timeout(UPLOAD_IDLE_TIMEOUT, chunks.next()).await {
            Ok(chunk) => Some((chunk?.map_err(io::Error::other), chunks)),
            Err(_) => Some((Err(io::ErrorKind::TimedOut.into()), chunks)),
        }
    });
    let mut hasher = Sha256::new_with_prefix(subject);
    let (rules, turn) = (coordinator.rules.clone(), coordinator.uploads.clone().acquire_owned().await);
    let (submission, digest) = blocking(move || {
        let _turn = turn;
        let hashed = Box::pin(chunks.fuse()).inspect_ok(|chunk| hasher.update(chunk));
        let mut upload = SyncIoBridge::new(StreamReader::new(hashed)).take(most + 1);
        let read = Submission::from_upload(&mut upload, &media_type, &rules.extensions);
        if upload.limit() == 0 { Err(too_large(most)) } else { Ok((read?, hex::encode(hasher.finalize()))) }
    })
    .await?;
    Ok((submission, key.map(|key| Request { key: key.into(), digest })))
}
