//! Calls a coordinator's API: over HTTP in a cluster, and straight into its routes when embedded.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{self, HeaderValue, Method, StatusCode};
use evalq_coordinator::ErrorBody;
use evalq_coordinator::api::IDEMPOTENCY_KEY;
use evalq_shared::faults::{Fault, Faults};
use evalq_shared::report::RunStatus;
use evalq_shared::submission::{Submission, UPLOAD_MEDIA_TYPE};
use futures::{TryStreamExt, stream};
use reqwest::Url;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;
use tokio::io::AsyncBufRead;
use tokio::time::{Instant, sleep};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};
use tower::ServiceExt;

use crate::exit::Failure;

/// How long to keep trying a coordinator that does not answer. A wrong address should be told quickly.
const PATIENCE: Duration = Duration::from_secs(3);
/// The same for one that answers, but is waiting for its database.
const DATABASE_PATIENCE: Duration = Duration::from_secs(30);
/// The same while following a run, which should outlast a restart.
const FOLLOWING_PATIENCE: Duration = Duration::from_secs(600);

/// While an answer is awaited, `/healthz` is asked this often, and has twice as long to say anything.
const PROBE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Client {
    way: Way,
    patience: Duration,
}

#[derive(Clone)]
enum Way {
    Remote { http: reqwest::Client, base: Url, authorization: HeaderValue },
    InProcess { routes: Router, _scratch: Option<Arc<TempDir>> },
}

/// A request to `/v1/…`.
pub struct Ask<'a> {
    method: Method,
    path: &'a [&'a str],
    query: String,
    payload: Payload<'a>,
}

enum Payload<'a> {
    None,
    Json(Bytes),
    /// With its idempotency key, which makes it safe to send again.
    Upload(&'a Submission, String),
}

impl<'a> Ask<'a> {
    pub fn new(method: Method, path: &'a [&'a str]) -> Self {
        Self { method, path, query: String::new(), payload: Payload::None }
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
        Self { payload: Payload::Upload(submission, hex::encode(rand::random::<[u8; 16]>())), ..self }
    }

    fn request(&self, mut url: Url) -> anyhow::Result<http::Request<Body>> {
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(self.path);
        }
        url.set_query(Some(self.query.as_str()).filter(|query| !query.is_empty()));
        let request = http::Request::builder().method(&self.method).uri(url.as_str());
        Ok(match &self.payload {
            Payload::None => request.body(Body::empty()),
            Payload::Json(body) => request.header(CONTENT_TYPE, "application/json").body(body.clone().into()),
            Payload::Upload(submission, key) => {
                let ((writer, reader), submission) = (tokio::io::duplex(1 << 18), Submission::clone(submission));
                // The upload says how many samples it has, so the coordinator refuses one that ends early.
                tokio::task::spawn_blocking(move || submission.write_upload(SyncIoBridge::new(writer)));
                let body = Body::from_stream(ReaderStream::with_capacity(reader, 1 << 18));
                request.header(CONTENT_TYPE, UPLOAD_MEDIA_TYPE).header(IDEMPOTENCY_KEY, key).body(body)
            }
        }?)
    }
}

pub fn refusal(status: StatusCode, message: String) -> Failure {
    match status.as_u16() {
        404 | 409 | 413 | 422 => Failure::bad_input(message),
        401 => Failure::service(format!("{message}; set EVALQ_TOKEN to the coordinator's")),
        _ => Failure::service(message),
    }
}

impl Client {
    pub fn remote(server: &str, token: Option<&str>) -> Result<Self, Failure> {
        let base = Url::parse(server).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base =
            base.ok_or_else(|| Failure::bad_input("EVALQ_SERVER must be a URL, such as http://127.0.0.1:7700"))?;
        let bearer = format!("Bearer {}", token.unwrap_or_default().trim());
        let mut authorization =
            HeaderValue::try_from(bearer).map_err(|_| Failure::bad_input("EVALQ_TOKEN is not a token"))?;
        authorization.set_sensitive(true);
        let mut http = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(10))
            .redirect(reqwest::redirect::Policy::none());
        if base.scheme() == "http" {
            // Loading the system's certificates would take longer than most commands.
            http = http.tls_certs_only([]);
        }
        Ok(Self {
            way: Way::Remote { http: http.build().map_err(Failure::service)?, base, authorization },
            patience: PATIENCE,
        })
    }

    pub fn in_process(routes: Router, scratch: Option<Arc<TempDir>>) -> Self {
        Self { way: Way::InProcess { routes, _scratch: scratch }, patience: PATIENCE }
    }

    pub fn is_in_process(&self) -> bool {
        matches!(self.way, Way::InProcess { .. })
    }

    pub fn following(&self) -> Self {
        Self { patience: FOLLOWING_PATIENCE, ..self.clone() }
    }

    pub async fn status(&self, run: &str) -> Result<RunStatus, Failure> {
        self.json(Ask::get(&["runs", run])).await
    }

    pub async fn json<T: DeserializeOwned>(&self, ask: Ask<'_>) -> Result<T, Failure> {
        let body = axum::body::to_bytes(self.send(&ask).await?, usize::MAX).await.map_err(Failure::service)?;
        serde_json::from_slice(&body)
            .map_err(|error| Failure::service(format!("the answer is not a coordinator's: {error}")))
    }

    pub async fn stream(&self, ask: Ask<'_>) -> Result<impl AsyncBufRead + Unpin + use<>, Failure> {
        let cut_short = |error| io::Error::other(format!("the answer was cut short: {:#}", anyhow::Error::new(error)));
        Ok(StreamReader::new(self.send(&ask).await?.into_data_stream().map_err(cut_short)))
    }

    /// Every request of ours is safe to repeat.
    pub async fn send(&self, ask: &Ask<'_>) -> Result<Body, Failure> {
        let mut failing_since = None;
        loop {
            let (failure, patience) = match self.send_once(ask).await {
                Ok(response) if response.status().is_success() => return Ok(response.into_body()),
                Ok(response) if matches!(response.status().as_u16(), 502..=504) => {
                    (read_refusal(response, ask).await, self.patience.max(DATABASE_PATIENCE))
                }
                Ok(response) => return Err(read_refusal(response, ask).await),
                Err(error) => (Failure::service(format!("cannot reach the coordinator: {error:#}")), self.patience),
            };
            if failing_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                return Err(failure);
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn send_once(&self, ask: &Ask<'_>) -> anyhow::Result<http::Response<Body>> {
        match &self.way {
            Way::InProcess { routes, .. } => {
                Ok(routes.clone().oneshot(ask.request("http://embedded".parse()?)?).await?)
            }
            Way::Remote { http, base, authorization } => {
                let (parts, body) = ask.request(base.clone())?.into_parts();
                let mut request = http.request(parts.method, parts.uri.to_string()).headers(parts.headers);
                if !matches!(ask.payload, Payload::None) {
                    request = request.body(reqwest::Body::wrap_stream(body.into_data_stream()));
                }
                let mut health = base.clone();
                if let Ok(mut segments) = health.path_segments_mut() {
                    segments.pop_if_empty().push("healthz");
                }
                let probe = Probe { http: http.clone(), health };
                let sent = probe.unless_silent(request.header(AUTHORIZATION, authorization).send()).await?;
                let response = http::Response::from(sent.map_err(reqwest::Error::without_url)?);
                Ok(response.map(|body| probe.watching(Body::new(body))))
            }
        }
    }
}

/// Tells a coordinator that is frozen or cut off from one that is busy. A plain timeout cannot, since admitting or
/// exporting a large run sends nothing for minutes.
struct Probe {
    http: reqwest::Client,
    health: Url,
}

impl Probe {
    async fn unless_silent<T>(&self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        let silence = async {
            loop {
                sleep(PROBE).await;
                let answer = self.http.get(self.health.clone()).timeout(2 * PROBE).send().await;
                // One that is stopping refuses new connections, and still finishes its answers.
                if answer.is_err_and(|error| error.is_timeout()) {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = silence => anyhow::bail!("it has stopped answering"),
        }
    }

    fn watching(self, body: Body) -> Body {
        Body::from_stream(stream::try_unfold((self, body.into_data_stream()), |(probe, mut chunks)| async move {
            let chunk = probe.unless_silent(chunks.try_next()).await??;
            anyhow::Ok(chunk.map(|chunk| (chunk, (probe, chunks))))
        }))
    }
}

async fn read_refusal(response: http::Response<Body>, ask: &Ask<'_>) -> Failure {
    let status = response.status();
    let body = axum::body::to_bytes(response.into_body(), 16 << 20).await.unwrap_or_default();
    match (serde_json::from_slice::<ErrorBody>(&body), &ask.payload) {
        // The coordinator knows a key's place in the upload, and the user wants its place in their file.
        (Ok(ErrorBody { faults, .. }), Payload::Upload(submission, _)) if !faults.is_empty() => {
            let in_file = |fault: Fault| match &fault.key {
                Some(key) => submission.places.fault(&Vec::from_iter(key.split('.')), &fault.message),
                None => fault,
            };
            Faults(faults.into_iter().map(in_file).collect()).into()
        }
        (Ok(body), _) => refusal(status, body.error),
        (Err(_), _) => Failure::service(format!("the server answered {status}; is EVALQ_SERVER a coordinator?")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exit::Exit;

    #[tokio::test(start_paused = true)]
    async fn a_coordinator_that_falls_silent_is_given_up_on() {
        evalq_shared::tls::install_tls_provider();
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let server = format!("http://{}", silent.local_addr().unwrap());
        let failure = Client::remote(&server, None).unwrap().status("latest").await.unwrap_err();
        assert_eq!(failure.exit, Exit::Service);

        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let unfinished = Body::from_stream(stream::pending::<io::Result<Bytes>>());
        let body = Probe { http, health: server.parse().unwrap() }.watching(unfinished);
        assert!(axum::body::to_bytes(body, 1).await.unwrap_err().to_string().contains("stopped answering"));
    }
}
