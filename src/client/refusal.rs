//! What a coordinator's refusal means for the user, and for the exit code.

use axum::body::Body;
use axum::http::{self, StatusCode};
use evalq_coordinator::ErrorBody;
use evalq_core::diagnostics::{Diagnostic, Diagnostics};

use super::call::{ApiCall, Payload};
use crate::exit::Failure;

impl From<evalq_coordinator::Error> for Failure {
    fn from(error: evalq_coordinator::Error) -> Self {
        refusal(error.status(), error.to_string())
    }
}

fn refusal(status: StatusCode, message: String) -> Failure {
    match status.as_u16() {
        404 | 409 | 413 | 422 => Failure::bad_input(message),
        401 => Failure::service(format!("{message}; set EVALQ_TOKEN to the one that the operator gave you")),
        _ => Failure::service(message),
    }
}

pub(super) async fn read_refusal(response: http::Response<Body>, call: &ApiCall<'_>) -> Failure {
    let status = response.status();
    let body = axum::body::to_bytes(response.into_body(), 16 << 20).await.unwrap_or_default();
    match (serde_json::from_slice::<ErrorBody>(&body), &call.payload) {
        // The coordinator knows a key's place in the upload, and the user wants its place in their file.
        (Ok(ErrorBody { diagnostics, .. }), Payload::Upload(submission)) if !diagnostics.is_empty() => {
            let in_file = |diagnostic: Diagnostic| match &diagnostic.key {
                Some(key) => submission.places.diagnostic(&Vec::from_iter(key.split('.')), &diagnostic.message),
                None => diagnostic,
            };
            Diagnostics(diagnostics.into_iter().map(in_file).collect()).into()
        }
        (Ok(body), _) => refusal(status, body.error),
        (Err(_), _) => Failure::service(format!("the server answered {status}; is EVALQ_SERVER a coordinator?")),
    }
}
