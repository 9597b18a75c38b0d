//! The route that lays runs out as a table.

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::error::Result;
use crate::export::GridFormat;
use crate::extract::Params;
use crate::people::Caller;
use crate::reports::grid::Grid;
use crate::{Coordinator, ErrorBody};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Table {
    /// With commas between them.
    runs: String,
    /// The scores or metrics to show, with commas between them. The default is every score.
    scores: Option<String>,
    /// The default is `json`.
    #[param(inline)]
    format: Option<GridFormat>,
}

/// Evals by models, with each difference from a row's highest tested.
#[utoipa::path(get, path = "/v1/table", params(Table), responses((status = 200, body = Grid), (status = 404, body = ErrorBody), (status = 422, body = ErrorBody)))]
pub async fn table(
    State(coordinator): State<Coordinator>,
    caller: Caller,
    Params(Table { runs, scores, format }): Params<Table>,
) -> Result<Response> {
    let runs = coordinator.find_all(&caller, &Vec::from_iter(runs.split(','))).await?;
    let scores = Vec::from_iter(scores.iter().flat_map(|names| names.split(',')).map(String::from));
    let grid = coordinator.test_grid(coordinator.grid(&runs, &scores).await?, &runs).await?;
    let format = format.unwrap_or_default();
    let media_type = if format == GridFormat::Json { "application/json" } else { "text/plain; charset=utf-8" };
    Ok(([(CONTENT_TYPE, media_type)], grid.written_as(format)?).into_response())
}
