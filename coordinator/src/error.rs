//! Why a request was not met, and how that looks over HTTP.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use evalq_backends::retry::Outage;
use evalq_backends::store::StoreError;
use evalq_core::diagnostics::{Diagnostic, Diagnostics};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Diagnostics),
    #[error("{0}")]
    NotFound(String),
    /// The run is in no state for it.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("the token is missing, wrong or revoked")]
    Unauthorized,
    #[error("{0}")]
    Forbidden(String),
    #[error("the request's body did not arrive whole: {0}")]
    BodyUnfinished(axum::Error),
    #[error("this token has too many requests open; try again")]
    Busy,
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{0}")]
    Io(#[from] std::io::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    pub error: String,
    /// Each thing that is wrong with a submission, and where.
    #[serde(rename = "faults", default, skip_serializing_if = "Vec::is_empty")]
    pub diagnostics: Vec<Diagnostic>,
}

impl Error {
    pub fn invalid(message: impl std::fmt::Display) -> Self {
        Self::Invalid(Diagnostics::one(message))
    }

    /// For a run that has gone since the request found it.
    pub(crate) fn deleted() -> Self {
        Self::NotFound("the run was deleted".into())
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::Invalid(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::BodyUnfinished(_) => StatusCode::REQUEST_TIMEOUT,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
            Self::Store(error) if error.is_outage() => StatusCode::SERVICE_UNAVAILABLE,
            Self::Store(_) | Self::Io(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, error) = (self.status(), self.to_string());
        let diagnostics = if let Self::Invalid(Diagnostics(diagnostics)) = self { diagnostics } else { Vec::new() };
        (status, Json(ErrorBody { error, diagnostics })).into_response()
    }
}
