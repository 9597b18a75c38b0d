//! The HTTP end of the model proxy: a port inside the sandbox whose requests come out to the trial.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::serve::Listener;
use tokio::io::DuplexStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::answer::{error, refusal};
use crate::models::{AgentRequest, local_answer, parse_json};
use crate::sandboxes::{Sandbox, SandboxError, Secrets};

const MOST_REQUEST_BYTES: usize = 32 << 20;
/// So many requests are read at once.
const MOST_UPLOADS: usize = 4;

pub struct Proxy {
    pub port: u16,
    requests: mpsc::Receiver<ProxyRequest>,
    _server: AbortOnDropHandle<()>,
}

pub struct ProxyRequest {
    /// Or why it cannot be read as a request for a turn.
    pub request: Result<AgentRequest, String>,
    pub respond: oneshot::Sender<Response>,
}

impl Proxy {
    pub async fn open(sandbox: &Sandbox, model: &str) -> Result<Self, SandboxError> {
        let (port, connections) = sandbox.listen().await?;
        let (sender, requests) = mpsc::channel(MOST_UPLOADS);
        let state = Relay { trial: sender, model: model.to_owned(), secrets: sandbox.secrets.clone() };
        let routes = axum::Router::new().fallback(relay).with_state(state);
        let server = tokio::spawn(async move {
            let _ = axum::serve(Connections(connections), routes).await;
        });
        Ok(Self { port, requests, _server: AbortOnDropHandle::new(server) })
    }

    pub async fn next(&mut self) -> ProxyRequest {
        match self.requests.recv().await {
            Some(request) => request,
            None => std::future::pending().await,
        }
    }
}

#[derive(Clone)]
struct Relay {
    trial: mpsc::Sender<ProxyRequest>,
    model: String,
    secrets: Secrets,
}

async fn relay(State(Relay { trial, model, secrets }): State<Relay>, request: Request) -> Response {
    // The body is read only when there is room, so that an agent cannot fill the worker's memory with requests.
    let Ok(room) = trial.reserve().await else { return StatusCode::GONE.into_response() };
    let (head, body) = request.into_parts();
    let (path, body) = (head.uri.path(), axum::body::to_bytes(body, MOST_REQUEST_BYTES).await);
    if let Some(answer) = local_answer(path, &model, body.as_ref().map_or(MOST_REQUEST_BYTES, Bytes::len)) {
        return Json(answer).into_response();
    }
    if head.method != Method::POST {
        return refusal(StatusCode::NOT_FOUND, error("not_found", "the model proxy has nothing at this path"));
    }
    let unreadable = |error: &dyn std::fmt::Display| {
        format!("the request is not JSON of at most {} MiB: {error}", MOST_REQUEST_BYTES >> 20)
    };
    let request = (body.map_err(|error| unreadable(&error)))
        .and_then(|bytes| parse_json(&secrets.hide(&bytes)).map_err(|error| unreadable(&error)))
        .and_then(|body| AgentRequest::read(path, &head.headers, body));
    let (respond, response) = oneshot::channel();
    room.send(ProxyRequest { request, respond });
    response.await.unwrap_or_else(|_| StatusCode::GONE.into_response())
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
