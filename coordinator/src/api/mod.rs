//! The HTTP API. The embedded CLI calls these same routes without a socket, so each command is written once.

mod access;
mod body;
mod browser;
mod connections;
mod events;
mod files;
mod library;
mod results;
mod runs;
mod server;
mod submit;
mod table;
mod tokens;
mod upload;

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Extension, Json, Router, middleware};
use evalq_backends::telemetry;
use evalq_core::report::WorkerStatus;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Info, OpenApi};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::access::Guard;
pub use self::access::{Tokens, random_token};
pub use self::runs::LARGEST_PAGE;
pub use self::server::{ClientLimits, serve};
pub use self::submit::IDEMPOTENCY_KEY;
pub use self::tokens::TokenStatus;
use crate::Coordinator;
use crate::error::{Error, Result};
use crate::people::Caller;

fn documented() -> OpenApiRouter<Coordinator> {
    OpenApiRouter::new()
        .routes(routes!(runs::list, submit::submit))
        .routes(routes!(runs::status, runs::delete))
        .routes(routes!(runs::eval))
        .routes(routes!(runs::pause))
        .routes(routes!(runs::resume))
        .routes(routes!(runs::cancel))
        .routes(routes!(runs::retry))
        .routes(routes!(runs::priority))
        .routes(routes!(submit::rescore))
        .routes(routes!(submit::fork))
        .routes(routes!(results::results))
        .routes(routes!(results::follow))
        .routes(routes!(events::events))
        .routes(routes!(events::request))
        .routes(routes!(files::files))
        .routes(routes!(files::files_tar))
        .routes(routes!(files::sandbox))
        .routes(routes!(files::blob))
        .routes(routes!(results::export))
        .routes(routes!(results::compare))
        .routes(routes!(table::table))
        .routes(routes!(results::safety))
        .routes(routes!(library::list, library::push))
        .routes(routes!(tokens::list))
        .routes(routes!(tokens::create, tokens::revoke))
        .routes(routes!(tokens::set_limit))
        .routes(routes!(workers))
}

pub fn openapi() -> OpenApi {
    let mut document = documented().into_openapi();
    document.info = Info::new("evalq", env!("CARGO_PKG_VERSION"));
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    document
}

/// The API, taking whoever asks for the operator.
pub fn unguarded(coordinator: Coordinator) -> Router {
    api(coordinator).layer(Extension(Caller::Operator))
}

fn api(coordinator: Coordinator) -> Router {
    Router::from(documented())
        .route("/v1/openapi.json", get(async || Json(openapi())))
        .fallback(async || Error::NotFound("there is no such route; /v1/openapi.json lists them".into()))
        .with_state(coordinator)
}

/// All that a coordinator serves. Only `/healthz` and `/metrics` are open.
pub fn guarded(coordinator: Coordinator, tokens: Tokens) -> Router {
    let open = Router::new().route("/healthz", get(health)).with_state(coordinator.clone());
    authenticated(tokens, coordinator).merge(open).merge(metrics())
}

/// All that `evalq view` serves. It answers only to a loopback name.
pub fn viewer(coordinator: Coordinator, tokens: Tokens) -> Router {
    authenticated(tokens, coordinator).layer(middleware::from_fn(browser::require_loopback))
}

/// The API and the pages. They are a router within a router, so that the guard may change a path before it is matched.
fn authenticated(tokens: Tokens, coordinator: Coordinator) -> Router {
    let guard = Guard { tokens, store: coordinator.store.clone() };
    Router::new()
        .fallback_service(api(coordinator.clone()).merge(crate::web::pages(coordinator)))
        .layer(middleware::from_fn_with_state(guard, access::require_token))
        .layer(middleware::map_response(browser::security_headers))
}

pub fn metrics() -> Router {
    Router::new().route("/metrics", get(async || telemetry::prometheus_text()))
}

async fn health(State(coordinator): State<Coordinator>) -> (StatusCode, &'static str) {
    match tokio::time::timeout(Duration::from_secs(2), coordinator.store.workers()).await {
        Ok(Ok(_)) => (StatusCode::OK, "ready\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the database\n"),
    }
}

/// The workers that are alive, and what they hold.
#[utoipa::path(get, path = "/v1/workers", responses((status = 200, body = Vec<WorkerStatus>)))]
async fn workers(State(coordinator): State<Coordinator>) -> Result<Json<Vec<WorkerStatus>>> {
    Ok(Json(coordinator.store.workers().await?))
}
