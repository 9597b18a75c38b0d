//! Routes that read a run's trials: as they are, as a file for another program, or against another run's.

use std::io::{self, Write};

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use evalq_backends::store::{Fact, RunRow};
use evalq_core::trial::{FinishedTrial, TrialRecord};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use utoipa::IntoParams;

use super::body;
use crate::error::Result;
use crate::export::{ExportFormat, InspectTaskLog, RowColumns};
use crate::extract::{NamedRun, Params};
use crate::people::Caller;
use crate::reports::{Comparison, Safety, SafetyOptions};
use crate::{Coordinator, ErrorBody};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Selection {
    /// Only this sample's trials.
    sample: Option<String>,
    /// How many trials to skip.
    offset: Option<u32>,
    /// The default is all.
    limit: Option<u32>,
}

/// One line of JSON for each trial, streamed in the dataset's order.
#[utoipa::path(get, path = "/v1/runs/{run}/results", params(("run" = String, Path), Selection), responses((status = 200, body = TrialRecord, content_type = "application/x-ndjson"), (status = 404, body = ErrorBody)))]
pub async fn results(
    State(coordinator): State<Coordinator>,
    Params(selection): Params<Selection>,
    NamedRun(run): NamedRun,
) -> Result<Response> {
    let all = match &selection.sample {
        None => 0..run.trials.total as i64,
        Some(id) => coordinator.trials_of(&run, id).await?,
    };
    let start = all.start + i64::from(selection.offset.unwrap_or(0));
    let end = selection.limit.map_or(all.end, |limit| all.end.min(start + i64::from(limit)));
    let pages = coordinator.store.pages(run, start..end, |page| json_lines(page.iter().map(|trial| &trial.record)));
    Ok(streamed(pages.err_into()))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Following {
    /// The `cursor` of the last line that was read.
    after: Option<u32>,
}

/// One line of JSON for each trial as it finishes, until the run is at rest.
#[utoipa::path(get, path = "/v1/runs/{run}/follow", params(("run" = String, Path), Following), responses((status = 200, body = FinishedTrial, content_type = "application/x-ndjson"), (status = 404, body = ErrorBody)))]
pub async fn follow(
    State(coordinator): State<Coordinator>,
    Params(Following { after }): Params<Following>,
    NamedRun(run): NamedRun,
) -> Response {
    let pages = coordinator.follow(run, after.unwrap_or(0).into()).map_ok(json_lines);
    // nginx would otherwise hold lines back until it has a buffer full.
    ([("x-accel-buffering", "no")], streamed(pages)).into_response()
}

fn json_lines(records: impl IntoIterator<Item: Serialize>) -> io::Result<Vec<u8>> {
    let mut lines = Vec::new();
    for record in records {
        serde_json::to_writer(&mut lines, &record)?;
        lines.push(b'\n');
    }
    Ok(lines)
}

fn streamed(pages: impl Stream<Item = Result<io::Result<Vec<u8>>>> + Send + 'static) -> Response {
    let lines = pages.map(|page| page.map_err(io::Error::other)?);
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Export {
    #[param(inline)]
    format: ExportFormat,
}

/// The run as CSV, Parquet, an Inspect log or a tar of ATIF trajectories.
#[utoipa::path(get, path = "/v1/runs/{run}/export", params(("run" = String, Path), Export), responses((status = 200, content_type = "application/octet-stream"), (status = 404, body = ErrorBody)))]
pub async fn export(
    State(coordinator): State<Coordinator>,
    Params(Export { format }): Params<Export>,
    NamedRun(run): NamedRun,
) -> Result<Response> {
    let (status, plan) = (coordinator.status(run.clone()).await?, coordinator.store.plan(&run.id).await?);
    let name = format!("attachment; filename=\"{}.{}\"", run.id, format.extension());
    let results = coordinator.store.fact(&run.id, Fact::InspectResults, &run.revision.to_string()).await?;
    let rows = match format {
        ExportFormat::Csv | ExportFormat::Parquet => row_columns(&coordinator, &run).await?,
        ExportFormat::Inspect | ExportFormat::Atif => RowColumns::default(),
    };
    let pages = coordinator.store.pages(run, 0..status.trials.total as i64, |page| page).map_err(io::Error::other);
    let mut trials = Box::pin(pages.map_ok(|page| stream::iter(page).map(Ok)).try_flatten());
    let (runtime, client_left) = (tokio::runtime::Handle::current(), CancellationToken::new());
    let awaited = client_left.clone();
    let write = move |out: &mut (dyn Write + Send)| {
        let hosted = plan.inspect.as_ref().map(|task| InspectTaskLog { task, results });
        let trials = std::iter::from_fn(|| match body::check_client_connected(&client_left) {
            Ok(()) => runtime.block_on(trials.next()),
            Err(error) => Some(Err(error)),
        });
        crate::export::export(format, &status, &plan, hosted, &rows, trials, out)
    };
    // Trajectories with token ids can outgrow a coordinator's disk. Any other file is written whole before it is sent, so
    // that a failure is an error and not a file that ends early.
    let body = match format {
        ExportFormat::Atif => body::written_by(write),
        _ => {
            let _awaited = awaited.drop_guard();
            body::written_first_by(write).await?
        }
    };
    Ok(([(CONTENT_TYPE, "application/octet-stream"), (CONTENT_DISPOSITION, &name)], body).into_response())
}

async fn row_columns(coordinator: &Coordinator, run: &RunRow) -> Result<RowColumns> {
    let (mut columns, mut left) = (RowColumns::default(), 0..run.trials.total as i64 / run.epochs);
    while !left.is_empty() {
        let page = coordinator.store.page_of_samples(run, left.clone()).await?;
        left.start = page.end;
        coordinator.store.samples(&run.id, page).await?.iter().for_each(|sample| columns.add(&sample.row));
    }
    Ok(columns)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Pair {
    a: String,
    b: String,
}

/// A paired test of two runs. Differences are B minus A.
#[utoipa::path(get, path = "/v1/compare", params(Pair), responses((status = 200, body = Comparison), (status = 404, body = ErrorBody), (status = 422, body = ErrorBody)))]
pub async fn compare(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Params(Pair { a, b }): Params<Pair>,
) -> Result<Json<Comparison>> {
    let (a, b) = (coordinator.find_for(&caller, &a).await?, coordinator.find_for(&caller, &b).await?);
    Ok(Json(coordinator.compare(&a, &b).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SafetyRuns {
    honest: String,
    attack: String,
}

/// Safety and usefulness of a control protocol, from an honest run and an attack run.
#[utoipa::path(get, path = "/v1/safety", params(SafetyRuns, SafetyOptions), responses((status = 200, body = Safety), (status = 404, body = ErrorBody), (status = 422, body = ErrorBody)))]
pub async fn safety(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Params(modes): Params<SafetyRuns>,
    Params(options): Params<SafetyOptions>,
) -> Result<Json<Safety>> {
    let honest = coordinator.find_for(&caller, &modes.honest).await?;
    let attack = coordinator.find_for(&caller, &modes.attack).await?;
    Ok(Json(coordinator.safety(&honest, &attack, &options).await?))
}
