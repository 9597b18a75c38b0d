//! A request to a coordinator, in a form that can be sent again.

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::http::{self, Method};
use evalq_coordinator::api::{IDEMPOTENCY_KEY, random_token};
use evalq_evalfile::submission::{Submission, UPLOAD_MEDIA_TYPE};
use reqwest::Url;
use serde::Serialize;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::join_path;

/// A request to `/v1/…`.
pub struct ApiCall<'a> {
    method: Method,
    path: &'a [&'a str],
    query: String,
    pub(super) payload: Payload<'a>,
    idempotency_key: Option<String>,
}

pub(super) enum Payload<'a> {
    None,
    Json(Bytes),
    Upload(&'a Submission),
}

impl<'a> ApiCall<'a> {
    pub fn new(method: Method, path: &'a [&'a str]) -> Self {
        Self { method, path, query: String::new(), payload: Payload::None, idempotency_key: None }
    }

    pub fn get(path: &'a [&'a str]) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn post(path: &'a [&'a str]) -> Self {
        Self::new(Method::POST, path)
    }

    pub fn query(self, query: impl Serialize) -> Self {
        Self { query: serde_urlencoded::to_string(query).unwrap_or_default(), ..self }
    }

    pub fn json(self, body: &serde_json::Value) -> Self {
        Self { payload: Payload::Json(body.to_string().into()), ..self }
    }

    pub fn upload(self, submission: &'a Submission) -> Self {
        Self { payload: Payload::Upload(submission), ..self }.with_idempotency_key()
    }

    /// For a request that makes a run, so that sending it again does not make a second.
    pub fn with_idempotency_key(self) -> Self {
        Self { idempotency_key: Some(random_token()), ..self }
    }

    pub(super) fn request(&self, base: &Url) -> anyhow::Result<http::Request<Body>> {
        let mut url = join_path(base, &[&["v1"], self.path].concat());
        url.set_query(Some(self.query.as_str()).filter(|query| !query.is_empty()));
        let request = http::Request::builder().method(&self.method).uri(url.as_str());
        let request = self.idempotency_key.iter().fold(request, |request, key| request.header(IDEMPOTENCY_KEY, key));
        Ok(match &self.payload {
            Payload::None => request.body(Body::empty()),
            Payload::Json(body) => request.header(CONTENT_TYPE, "application/json").body(body.clone().into()),
            Payload::Upload(submission) => {
                let ((writer, reader), submission) = (tokio::io::duplex(1 << 18), Submission::clone(submission));
                // The upload says how many samples it has, so the coordinator refuses one that ends early.
                tokio::task::spawn_blocking(move || submission.write_upload(SyncIoBridge::new(writer)));
                let body = Body::from_stream(ReaderStream::with_capacity(reader, 1 << 18));
                request.header(CONTENT_TYPE, UPLOAD_MEDIA_TYPE).body(body)
            }
        }?)
    }
}
