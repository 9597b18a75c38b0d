//! A stand-in for a provider on loopback, and one for the trial that calls it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::body::Body;
use axum::http::{HeaderMap, Response, Uri};
use bytes::Bytes;
use evalq_backends::counters::{MemoryCounters, RateLimiter};
use evalq_core::providers::{Api, Catalogue, Price};
use evalq_core::transcript::{Message, Reply, ToolDefinition, Usage};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::gateway::retries::PING;
use crate::{AgentRequest, Caller, Forwarded, Hold, ModelError, Models, Request};

pub const MODEL: &str = "test/org/model";
pub const KEY: &str = "sk-test-0123456789";

pub struct Seen {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Value,
}

/// What an agent got.
#[derive(Debug)]
pub struct Served {
    pub reply: Reply,
    /// The part of the body that came before the reply was whole.
    pub live: String,
    /// `None` if it could not be ended.
    pub body: Option<String>,
}

/// Gives the responses that a test has queued, in order, and keeps the requests.
pub struct StandIn {
    pub models: Models,
    pub trial: Trial,
    queued: Arc<Mutex<VecDeque<Response<Body>>>>,
    pub seen: Arc<Mutex<Vec<Seen>>>,
    pub pings: Arc<Mutex<Pings>>,
}

/// They are kept apart from the other requests.
#[derive(Default)]
pub struct Pings {
    pub sent: usize,
    pub failure: Option<u16>,
}

impl StandIn {
    pub async fn new(api: Api) -> Self {
        Self::with(json!({"api": api}), Arc::new(MemoryCounters::default())).await
    }

    pub async fn with(settings: Value, limiter: Arc<dyn RateLimiter>) -> Self {
        Self::named("test", settings, limiter).await
    }

    /// As the provider `name`, for a test that makes its own [`Request`].
    pub async fn named(name: &str, mut settings: Value, limiter: Arc<dyn RateLimiter>) -> Self {
        let (queued, seen) = (Arc::new(Mutex::new(VecDeque::new())), Arc::new(Mutex::new(Vec::new())));
        let pings = Arc::<Mutex<Pings>>::default();
        let serve = {
            let (queued, seen, pings) = (queued.clone(), seen.clone(), pings.clone());
            async move |uri: Uri, headers: HeaderMap, body: Bytes| {
                if String::from_utf8_lossy(&body).contains(PING) {
                    let mut pings = pings.lock();
                    pings.sent += 1;
                    return respond(pings.failure.unwrap_or(200), "{}");
                }
                seen.lock().push(Seen { path: uri.to_string(), headers, body: serde_json::from_slice(&body).unwrap() });
                queued.lock().pop_front().unwrap_or_else(|| respond(418, "no response is queued"))
            }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        settings["base_url"] = format!("http://{}/v1/", listener.local_addr().unwrap()).into();
        settings["api_key_env"] = "TEST_KEY".into();
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(serve)).into_future());

        let settings = serde_json::from_value(json!({name: settings})).unwrap();
        let catalogue = Catalogue::with_variables(&settings, |name| (name == "TEST_KEY").then(|| KEY.into())).unwrap();
        Self { models: Models::new(catalogue, limiter), trial: Trial::default(), queued, seen, pings }
    }

    pub fn queue(&self, response: Response<Body>) -> &Self {
        self.queued.lock().push_back(response);
        self
    }

    pub async fn ask(&self) -> Result<Reply, ModelError> {
        self.generate(&[Message::user("Hi")], &[], json!({})).await
    }

    pub async fn generate(
        &self,
        messages: &[Message],
        tools: &[ToolDefinition],
        generate: Value,
    ) -> Result<Reply, ModelError> {
        let generate = generate.as_object().unwrap();
        self.models.generate(Request { model: MODEL, messages, tools, generate, row: &Value::Null }, &self.trial).await
    }

    /// As an agent that sends its own credentials.
    pub async fn forward(&self, path: &str, body: Value) -> Result<Served, ModelError> {
        let headers = ["authorization", "x-api-key", "cookie", "openai-organization"];
        let headers = headers.map(|name| (name.parse().unwrap(), "agents-own".parse().unwrap()));
        let request = AgentRequest::read(path, &HeaderMap::from_iter(headers), body)
            .map_err(|why| ModelError::Rejected(why.into()))?;
        let written = Mutex::new((request.writer(), String::new()));
        let sink = |event| {
            let (writer, live) = &mut *written.lock();
            *live += &writer.live(event);
            true
        };
        let Forwarded { reply, response } =
            self.models.forward(MODEL, &Default::default(), &request, Some(&sink), &self.trial).await?;
        let (mut writer, live) = written.into_inner();
        let body = (!response.is_null()).then(|| writer.finish(&response)).flatten().map(|rest| live.clone() + &rest);
        Ok(Served { reply, live, body })
    }

    pub fn last_body(&self) -> Value {
        self.seen.lock().last().unwrap().body.clone()
    }

    pub fn requests(&self) -> usize {
        self.seen.lock().len()
    }
}

pub fn respond(status: u16, body: impl Into<Body>) -> Response<Body> {
    Response::builder().status(status).body(body.into()).unwrap()
}

/// An error that asks for the shortest wait.
pub fn error(status: u16, code: &str, message: &str) -> Response<Body> {
    with_header(respond(status, json!({"error": {"type": code, "message": message}}).to_string()), "retry-after", "0")
}

pub fn with_header(mut response: Response<Body>, name: &'static str, value: &str) -> Response<Body> {
    response.headers_mut().insert(name, value.parse().unwrap());
    response
}

#[derive(Default)]
pub struct Trial {
    pub halt: CancellationToken,
    pub spent: Mutex<Vec<Usage>>,
    pub pauses: Mutex<Vec<bool>>,
    pub refunds: Mutex<Vec<Duration>>,
    pub charged: Mutex<Duration>,
    pub holds: Mutex<Vec<(Hold, bool)>>,
}

#[async_trait]
impl Caller for Trial {
    async fn admit(&self) -> Result<(), ModelError> {
        if self.halt.is_cancelled() { Err(ModelError::Halted) } else { Ok(()) }
    }

    async fn halted(&self) {
        self.halt.cancelled().await;
    }

    fn price(&self, model: &str) -> Option<Price> {
        (model == MODEL).then_some(Price { input: 1e6, output: 10e6, cache_read: Some(0.0), cache_write: Some(2e6) })
    }

    async fn spent(&self, usage: Usage) {
        self.spent.lock().push(usage);
    }

    fn pause_clock(&self, waiting: bool) {
        self.pauses.lock().push(waiting);
    }

    fn refund(&self, lost: Duration) {
        // A clock that is paused has nothing to give back.
        let depth: i32 = self.pauses.lock().iter().map(|&is_paused| if is_paused { 1 } else { -1 }).sum();
        self.refunds.lock().extend((depth == 0).then_some(lost));
    }

    fn charge(&self, time: Duration) {
        *self.charged.lock() += time;
    }

    fn hold(&self, _: &str, hold: Hold, is_held: bool) {
        self.holds.lock().push((hold, is_held));
    }
}
