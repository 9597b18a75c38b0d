//! Parts of a request, refused in the API's own error shape.

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_LENGTH;
use axum::http::request::Parts;
use evalq_backends::store::RunRow;
use serde::de::DeserializeOwned;

use crate::Coordinator;
use crate::error::{Error, Result};

/// The run that the path names.
pub struct NamedRun(pub RunRow);

impl FromRequestParts<Coordinator> for NamedRun {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, coordinator: &Coordinator) -> Result<Self> {
        let Path(name) = Path::<String>::from_request_parts(parts, coordinator).await.map_err(Error::invalid)?;
        coordinator.find(&name).await.map(Self)
    }
}

pub struct Params<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Params<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(params)| Self(params))
            .map_err(|error| Error::invalid(error.body_text()))
    }
}

pub fn too_large(most: u64) -> Error {
    Error::TooLarge(format!("the request is over the limit of {} MiB", most >> 20))
}

/// Refuses a body that says it is too large, before any of it is read.
pub fn check_length(headers: &HeaderMap, most: u64) -> Result<()> {
    let length = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    if length.is_some_and(|length| length > most) { Err(too_large(most)) } else { Ok(()) }
}
