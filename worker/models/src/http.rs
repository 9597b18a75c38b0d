//! One HTTP request to a provider, with its deadlines.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use evalq_core::awake;
use evalq_core::providers::Endpoint;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Response, Url};

use super::error_body;
use crate::error::{Cause, RequestError};
use crate::json::parse_json;
use crate::providers::{Asked, Provider};
use crate::reader::{Exchange, Reader};

const MAX_ERROR_BYTES: usize = 64 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Reading on to the end of a finished stream keeps the connection usable, but is not worth a longer wait.
const LINGER: Duration = Duration::from_millis(250);
/// For how many read timeouts a server may send nothing but keep-alives. No trial's clock runs then to end the call.
const KEEP_ALIVE_TIMEOUTS: u32 = 10;
/// A reply that has made no progress for this long, or for half of the read timeout, has stalled.
const STALL: Duration = Duration::from_secs(30);

/// Asked when the read timeout has passed and the reply has not begun: how much longer to wait.
type TimeLeft<'a> = &'a (dyn Fn() -> Duration + Sync);

/// A request that is ready to send.
pub struct Call<'a> {
    /// `provider/model`.
    pub model: &'a str,
    pub asked: Asked<'a>,
    /// The API that `body` is written in. An agent's may be another than the provider's usual one.
    pub api: &'static dyn Provider,
    /// Sent beside the provider's own.
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub struct Http {
    client: Client,
    headers: HeaderMap,
    base_url: Url,
    read_timeout: Duration,
}

impl Http {
    pub fn new(endpoint: &Endpoint, provider: &dyn Provider) -> Result<Self, Cause> {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        for (name, value) in provider.headers(endpoint.key.clone()?.as_ref()) {
            let mut value = HeaderValue::try_from(value).map_err(|_| "the key cannot be sent in a header")?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        headers.extend(endpoint.headers.clone());
        let url = &endpoint.base_url;

        let builder = evalq_backends::http::client_for(url)
            .user_agent(concat!("evalq/", env!("CARGO_PKG_VERSION")))
            // HTTP/2 would put every call on one connection, where servers allow about a hundred at once.
            .http1_only()
            .connect_timeout(CONNECT_TIMEOUT);

        Ok(Self { client: builder.build()?, headers, base_url: url.clone(), read_timeout: endpoint.read_timeout })
    }

    /// Calls `on_first_byte` when the reply itself begins, which is after its headers and any keep-alives. Calls
    /// `on_stall` when the reply stalls, and drops its result when the reply goes on or ends.
    pub async fn post<Stall>(
        &self,
        call: &Call<'_>,
        time_left: TimeLeft<'_>,
        on_first_byte: impl FnOnce(),
        on_stall: impl Fn() -> Stall,
    ) -> Exchange {
        let failed = |error| Exchange { error: Some(error), ..Exchange::default() };
        let mut response = match self.in_time(self.send(call), Some(time_left)).await {
            Ok(response) => response,
            Err(error) => return failed(self.with_address(error)),
        };
        // Boxed, so that a call which still waits for its headers stays small.
        Box::pin(async move {
            if !response.status().is_success() {
                let error = self.read_error(&mut response).await;
                return failed(if error.no_route { self.with_address(error) } else { error });
            }
            let mut reader = Reader::new(call.api.assembler(), &call.asked);
            let outcome = self.read(&mut response, &mut reader, time_left, on_first_byte, on_stall).await;
            reader.finish(outcome)
        })
        .await
    }

    fn send(&self, call: &Call) -> impl Future<Output = reqwest::Result<Response>> {
        let (mut url, mut headers) = (self.base_url.clone(), self.headers.clone());
        url.set_path(&call.api.path(self.base_url.path().trim_end_matches('/')));
        for (name, value) in &call.headers {
            headers.append(name, value.clone());
        }
        self.client.post(url).headers(headers).body(call.body.clone()).send()
    }

    async fn read<Stall>(
        &self,
        response: &mut Response,
        reader: &mut Reader<'_>,
        time_left: TimeLeft<'_>,
        on_first_byte: impl FnOnce(),
        on_stall: impl Fn() -> Stall,
    ) -> Result<(), RequestError> {
        let (patience, longest) =
            (STALL.min(self.read_timeout / 2), self.read_timeout.saturating_mul(KEEP_ALIVE_TIMEOUTS));
        let (mut on_first_byte, mut progressed, mut stall) = (Some(on_first_byte), awake::Instant::now(), None);
        loop {
            let (before, has_begun) = (reader.progress(), reader.has_begun());
            let chunk = {
                let mut next = pin!(self.in_time(response.chunk(), (!has_begun).then_some(time_left)));
                let may_stall = has_begun && stall.is_none();
                tokio::select! {
                    biased;
                    chunk = &mut next => chunk,
                    () = async { awake::sleep(patience.saturating_sub(progressed.elapsed())).await }, if may_stall => {
                        stall = Some(on_stall());
                        next.await
                    }
                }
            };
            let Some(chunk) = chunk? else { break };
            reader.push(&chunk)?;
            if reader.progress() > before {
                (progressed, stall) = (awake::Instant::now(), None);
            }
            if let Some(notify) = on_first_byte.take_if(|_| reader.has_begun()) {
                notify();
            }
            if reader.is_closed() {
                let _ = tokio::time::timeout(LINGER, response.chunk()).await;
                break;
            }
            if progressed.elapsed() > longest && (has_begun || time_left().is_zero()) {
                return Err(RequestError::unavailable(format!("the server sent only keep-alives for {longest:?}")));
            }
        }
        Ok(())
    }

    async fn read_error(&self, response: &mut Response) -> RequestError {
        let mut body = Vec::new();
        while body.len() < MAX_ERROR_BYTES
            && let Ok(Some(chunk)) = self.in_time(response.chunk(), None).await
        {
            body.extend_from_slice(&chunk);
        }
        let body = parse_json(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into());
        error_body::of_status(response.status().as_u16(), response.headers(), &body)
    }

    async fn in_time<T>(
        &self,
        step: impl Future<Output = reqwest::Result<T>>,
        time_left: Option<TimeLeft<'_>>,
    ) -> Result<T, RequestError> {
        let (mut step, mut wait) = (pin!(step), self.read_timeout);
        while !wait.is_zero() {
            if let Some(outcome) = awake::timeout(wait, &mut step).await {
                return outcome.map_err(RequestError::unavailable);
            }
            wait = time_left.map_or(Duration::ZERO, |time_left| time_left());
        }
        Err(RequestError::unavailable(format!(
            "the server sent nothing for {:?}, its `read_timeout`",
            self.read_timeout
        )))
    }

    /// Without the URL's password and query, which may be secrets.
    fn with_address(&self, error: RequestError) -> RequestError {
        let (origin, path) = (self.base_url.origin().ascii_serialization(), self.base_url.path());
        error.with_note(format!("its `base_url` is {origin}{path}"))
    }
}
