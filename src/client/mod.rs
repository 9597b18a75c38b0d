//! Calls a coordinator's API: over HTTP in a cluster, and straight into its routes when embedded. It prints nothing.

mod call;
mod finished;
mod probe;
mod refusal;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::header::AUTHORIZATION;
use axum::http::{self, HeaderValue};
use evalq_core::report::RunStatus;
use evalq_core::trial::{RunId, RunState};
use futures::TryStreamExt;
use reqwest::Url;
use serde::de::DeserializeOwned;
use tempfile::TempDir;
use tokio::io::AsyncBufRead;
use tokio::time::{Instant, sleep};
use tokio_util::io::StreamReader;
use tower::ServiceExt;

pub use self::call::ApiCall;
use self::call::Payload;
use self::probe::Probe;
use self::refusal::read_refusal;
use crate::exit::Failure;

/// How long to keep trying a coordinator that does not answer. A wrong address should be reported quickly.
const RETRY_PERIOD: Duration = Duration::from_secs(3);
/// The same for one that answers, but is waiting for its database.
const DATABASE_RETRY_PERIOD: Duration = Duration::from_secs(30);
/// The same while following a run, which should survive a coordinator's restart.
const FOLLOW_RETRY_PERIOD: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Client {
    transport: Transport,
    retry_period: Duration,
}

#[derive(Clone)]
enum Transport {
    Remote { http: reqwest::Client, base: Url, authorization: HeaderValue },
    InProcess { routes: Router, _scratch: Option<Arc<TempDir>> },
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
        let http = evalq_backends::http::client_for(&base).connect_timeout(Duration::from_secs(10));

        Ok(Self {
            transport: Transport::Remote { http: http.build().map_err(Failure::service)?, base, authorization },
            retry_period: RETRY_PERIOD,
        })
    }

    pub fn in_process(routes: Router, scratch: Option<Arc<TempDir>>) -> Self {
        Self { transport: Transport::InProcess { routes, _scratch: scratch }, retry_period: RETRY_PERIOD }
    }

    /// For messages. It leaves out any password that the URL holds.
    fn at_address(&self) -> String {
        match &self.transport {
            Transport::Remote { base, .. } => format!(" at {}", base.origin().ascii_serialization()),
            Transport::InProcess { .. } => String::new(),
        }
    }

    fn with_long_retries(&self) -> Self {
        Self { retry_period: FOLLOW_RETRY_PERIOD, ..self.clone() }
    }

    /// A local run whose process has died counts as stopped. A run on a cluster may still get a worker.
    fn has_stopped(&self, run: &RunStatus) -> bool {
        let is_local = matches!(self.transport, Transport::InProcess { .. });
        run.is_at_rest() || (is_local && run.state == RunState::Running && run.reason.is_some())
    }

    /// Waits until the run stops, and reports its status every `interval` seconds meanwhile.
    pub async fn follow(
        &self,
        id: &RunId,
        interval: f64,
        mut report: impl FnMut(&RunStatus),
    ) -> Result<RunStatus, Failure> {
        let client = self.with_long_retries();
        // The first report comes early, to tell the user if no worker can take the run.
        let mut wait = interval.min(2.0);
        loop {
            let run: RunStatus = client.json(ApiCall::get(&["runs", &id.0]).query([("wait", wait)])).await?;
            if self.has_stopped(&run) {
                return Ok(run);
            }
            report(&run);
            wait = interval;
        }
    }

    pub async fn status(&self, run: &str) -> Result<RunStatus, Failure> {
        self.json(ApiCall::get(&["runs", run])).await
    }

    pub async fn json<T: DeserializeOwned>(&self, call: ApiCall<'_>) -> Result<T, Failure> {
        let body = axum::body::to_bytes(self.send(&call).await?, usize::MAX).await.map_err(Failure::service)?;
        serde_json::from_slice(&body)
            .map_err(|error| Failure::service(format!("the response is not a coordinator's: {error}")))
    }

    pub async fn stream(&self, call: ApiCall<'_>) -> Result<impl AsyncBufRead + Unpin + use<>, Failure> {
        let cut_short =
            |error| io::Error::other(format!("the response was cut short: {:#}", anyhow::Error::new(error)));
        Ok(StreamReader::new(self.send(&call).await?.into_data_stream().map_err(cut_short)))
    }

    /// Every request of ours is safe to repeat.
    pub async fn send(&self, call: &ApiCall<'_>) -> Result<Body, Failure> {
        let mut failing_since = None;
        loop {
            let (failure, retry_period) = match self.send_once(call).await {
                Ok(response) if response.status().is_success() => return Ok(response.into_body()),
                Ok(response) if matches!(response.status().as_u16(), 502..=504) => {
                    (read_refusal(response, call).await, self.retry_period.max(DATABASE_RETRY_PERIOD))
                }
                Ok(response) => return Err(read_refusal(response, call).await),
                Err(error) => (
                    Failure::service(format!("cannot reach the coordinator{}: {error:#}", self.at_address())),
                    self.retry_period,
                ),
            };
            if failing_since.get_or_insert_with(Instant::now).elapsed() >= retry_period {
                return Err(failure);
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn send_once(&self, call: &ApiCall<'_>) -> anyhow::Result<http::Response<Body>> {
        match &self.transport {
            Transport::InProcess { routes, .. } => {
                Ok(routes.clone().oneshot(call.request(&"http://embedded".parse()?)?).await?)
            }
            Transport::Remote { http, base, authorization } => {
                let (parts, body) = call.request(base)?.into_parts();
                let mut request = http.request(parts.method, parts.uri.to_string()).headers(parts.headers);
                if !matches!(call.payload, Payload::None) {
                    request = request.body(reqwest::Body::wrap_stream(body.into_data_stream()));
                }
                let probe = Probe { http: http.clone(), health: join_path(base, &["healthz"]) };
                let sent = probe.while_reachable(request.header(AUTHORIZATION, authorization).send()).await?;
                let response = http::Response::from(sent.map_err(reqwest::Error::without_url)?);
                Ok(response.map(|body| probe.watch_body(Body::new(body))))
            }
        }
    }
}

fn join_path(base: &Url, path: &[&str]) -> Url {
    let mut url = base.clone();
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop_if_empty().extend(path);
    }
    url
}
