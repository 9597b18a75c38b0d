//! The HTTP end of the model proxy: a port inside the sandbox whose requests come out to the trial.

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::serve::Listener;
use serde_json::{Value, json};
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::sandboxes::{Sandbox, SandboxError};

const MOST_REQUEST_BYTES: usize = 32 << 20;

pub struct Proxy {
    pub port: u16,
    requests: mpsc::Receiver<ProxyRequest>,
    _server: AbortOnDropHandle<()>,
}

pub struct ProxyRequest {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Value,
    pub answer: Answer,
}

pub struct Answer(oneshot::Sender<Response>);

impl Answer {
    pub fn send(self, content_type: &str, body: Bytes) {
        let _ = self.0.send(([(CONTENT_TYPE, content_type)], body).into_response());
    }

    pub fn refuse(self, code: &str, message: &str) {
        let _ = self.0.send(refusal(code, message));
    }
}

/// In a shape that the clients of all three APIs read.
fn refusal(code: &str, message: &str) -> Response {
    let error = json!({"type": "error", "error": {"type": "invalid_request_error", "code": code, "message": message}});
    (StatusCode::BAD_REQUEST, Json(error)).into_response()
}

impl Proxy {
    pub async fn open(sandbox: &Sandbox) -> Result<Self, SandboxError> {
        let (port, connections) = sandbox.listen().await?;
        let (sender, requests) = mpsc::channel(1);
        let routes = axum::Router::new().fallback(post(relay));
        let server = tokio::spawn(async move {
            let _ = axum::serve(Connections(connections), routes.with_state(sender)).await;
        });
        Ok(Self { port, requests, _server: AbortOnDropHandle::new(server) })
    }

    pub async fn next(&mut self) -> Option<ProxyRequest> {
        self.requests.recv().await
    }
}

async fn relay(
    State(trial): State<mpsc::Sender<ProxyRequest>>,
    uri: Uri,
    headers: HeaderMap,
    request: axum::extract::Request,
) -> Response {
    // The body is read only when there is room, so that an agent cannot fill the worker's memory with requests.
    let Ok(room) = trial.reserve().await else { return StatusCode::GONE.into_response() };
    let body = axum::body::to_bytes(request.into_body(), MOST_REQUEST_BYTES).await.map_err(|error| error.to_string());
    let body = match body.and_then(|bytes| serde_json::from_slice(&bytes).map_err(|error| error.to_string())) {
        Ok(body) => body,
        Err(why) => {
            return refusal("invalid_request_error", &format!("the request is not JSON of at most 32 MiB: {why}"));
        }
    };
    let (answer, answered) = oneshot::channel();
    room.send(ProxyRequest { path: uri.path().into(), headers, body, answer: Answer(answer) });
    answered.await.unwrap_or_else(|_| StatusCode::GONE.into_response())
}

struct Connections(mpsc::Receiver<DuplexStream>);

impl Listener for Connections {
    type Io = DuplexStream;
    type Addr = ();

    async fn accept(&mut self) -> (DuplexStream, ()) {
        match self.0.recv().await {
            Some(connection) => (connection, ()),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> std::io::Result<()> {
        Ok(())
    }
}
