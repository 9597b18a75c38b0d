//! Routes that read one trial's files.

use std::num::NonZeroU32;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use evalq_backends::store::{Owner, RunRow};
use evalq_core::checkpoint::Files;
use evalq_core::files::TrialFiles;
use evalq_core::saved_sandbox::SavedSandbox;
use evalq_core::trial::TrialNumber;
use serde::Deserialize;
use tokio_util::io::ReaderStream;
use utoipa::IntoParams;

use super::body;
use crate::error::{Error, Result};
use crate::extract::{NamedRun, Params};
use crate::files::StoredFiles;
use crate::{Coordinator, ErrorBody};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Trial {
    sample: String,
    /// From 1, which is the default.
    #[param(value_type = Option<u32>)]
    epoch: Option<NonZeroU32>,
}

impl Trial {
    async fn number(&self, coordinator: &Coordinator, run: &RunRow) -> Result<TrialNumber> {
        coordinator.trial_of(run, &self.sample, self.epoch.map_or(1, NonZeroU32::get)).await
    }
}

async fn stored(coordinator: &Coordinator, run: &RunRow, trial: Trial) -> Result<StoredFiles> {
    coordinator.files(run, trial.number(coordinator, run).await?).await
}

/// What the agent added or changed in its sandbox, and its verifier's logs.
#[utoipa::path(get, path = "/v1/runs/{run}/files", params(("run" = String, Path), Trial), responses((status = 200, body = TrialFiles), (status = 404, body = ErrorBody), (status = 409, body = ErrorBody)))]
pub async fn files(
    State(coordinator): State<Coordinator>,
    Params(trial): Params<Trial>,
    NamedRun(run): NamedRun,
) -> Result<Json<TrialFiles>> {
    Ok(Json(stored(&coordinator, &run, trial).await?.listing()))
}

/// The same as a tar, less those that are `left_out`.
#[utoipa::path(get, path = "/v1/runs/{run}/files.tar", params(("run" = String, Path), Trial), responses((status = 200, content_type = "application/x-tar"), (status = 404, body = ErrorBody), (status = 409, body = ErrorBody)))]
pub async fn files_tar(
    State(coordinator): State<Coordinator>,
    Params(trial): Params<Trial>,
    NamedRun(run): NamedRun,
) -> Result<Response> {
    let files = stored(&coordinator, &run, trial).await?;
    let headers = [(CONTENT_TYPE, "application/x-tar"), (CONTENT_DISPOSITION, "attachment; filename=\"files.tar\"")];
    Ok((headers, body::written_by(move |out| files.write_tar(out))).into_response())
}

/// What `evalq shell` needs to start the trial's sandbox again. Its form may change with any release.
#[utoipa::path(get, path = "/v1/runs/{run}/sandbox", params(("run" = String, Path), Trial), responses((status = 200, body = Object), (status = 404, body = ErrorBody), (status = 409, body = ErrorBody)))]
pub async fn sandbox(
    State(coordinator): State<Coordinator>,
    Params(trial): Params<Trial>,
    NamedRun(run): NamedRun,
) -> Result<Json<SavedSandbox>> {
    Ok(Json(coordinator.saved_sandbox(&run, trial.number(&coordinator, &run).await?).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct BlobName {
    /// The file that came with the eval under this hash. Without it, the trial's snapshot.
    asset: Option<String>,
    sample: String,
    #[param(value_type = Option<u32>)]
    epoch: Option<NonZeroU32>,
}

/// The content of a blob that the trial's sandbox names.
#[utoipa::path(get, path = "/v1/runs/{run}/sandbox/blob", params(("run" = String, Path), BlobName), responses((status = 200, content_type = "application/octet-stream"), (status = 404, body = ErrorBody), (status = 409, body = ErrorBody)))]
pub async fn blob(
    State(coordinator): State<Coordinator>,
    Params(BlobName { asset, sample, epoch }): Params<BlobName>,
    NamedRun(run): NamedRun,
) -> Result<Response> {
    let trial = Trial { sample, epoch }.number(&coordinator, &run).await?;
    let saved = coordinator.saved_sandbox(&run, trial).await?;
    let found = match (asset, saved.files) {
        (Some(hash), _) => saved.assets.into_values().find(|it| it.blob.hash == hash).map(|it| (Owner::Eval, it.blob)),
        (None, Files::Saved { blob, .. }) => Some((Owner::Trial(trial), blob)),
        (None, _) => None,
    };
    let (owner, blob) = found.ok_or_else(|| Error::NotFound("the trial's sandbox has no such blob".into()))?;
    let file = tokio::fs::File::open(coordinator.store.get_blob(&run.id, owner, &blob).await?).await?;
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(ReaderStream::new(file))).into_response())
}
