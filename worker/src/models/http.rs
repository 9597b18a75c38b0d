//! One request to a provider, and its response as one JSON value, whether or not it came as a stream.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use evalq_shared::providers::Endpoint;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Response, Url};
use serde_json::Value;

use super::ModelError;
use super::failure::{Failure, Remedy};
use super::providers::{Assembler, Provider};
use super::scrub::parse_json;

/// As sent. A stream spends some 300 bytes on each token.
pub const MAX_RESPONSE_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 64 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Reading on to the end of a finished stream keeps the connection usable, but is not worth a longer wait.
const LINGER: Duration = Duration::from_millis(250);

pub struct Http {
    client: Client,
    base_url: Url,
}

/// What came of one request.
pub struct Exchange {
    /// As much of the response as arrived.
    pub response: Value,
    /// How many stream events arrived.
    pub events: u64,
    pub failure: Option<Failure>,
}

impl Http {
    pub fn new(endpoint: &Endpoint, provider: &dyn Provider) -> Result<Self, String> {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        for (name, value) in provider.headers(endpoint.key.clone()?.as_ref()) {
            let mut value = HeaderValue::try_from(value).map_err(|error| error.to_string())?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        let url = &endpoint.base_url;

        evalq_shared::tls::install_tls_provider();
        let mut builder = Client::builder()
            .user_agent(concat!("evalq/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers)
            // A redirect would carry the prompt, and a key in a header of the provider's own, to another host.
            .redirect(reqwest::redirect::Policy::none())
            // HTTP/2 would put every call on one connection, where servers allow about a hundred at once.
            .http1_only()
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(endpoint.read_timeout);
        if url.scheme() == "http" {
            // Loading the system's roots takes longer than the rest of start-up.
            builder = builder.tls_certs_only([]);
        }
        if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            builder = builder.no_proxy();
        }
        Ok(Self { client: builder.build().map_err(|error| unreachable_because(error).message)?, base_url: url.clone() })
    }

    pub async fn post(&self, headers: &HeaderMap, body: Bytes, provider: &dyn Provider) -> Exchange {
        let failed = |failure| Exchange { response: Value::Null, events: 0, failure: Some(failure) };
        let mut url = self.base_url.clone();
        url.set_path(&provider.path(self.base_url.path().trim_end_matches('/')));
        let sent = self.client.post(url).headers(headers.clone()).body(body).send();
        let mut response = match sent.await {
            Ok(response) => response,
            Err(error) => return failed(self.with_address(unreachable_because(error))),
        };
        if !response.status().is_success() {
            let failure = read_error(&mut response).await;
            return failed(if failure.no_route { self.with_address(failure) } else { failure });
        }
        let mut reader = Reader::new(provider.assembler());
        // Boxed, so that a call which still waits for its first byte stays small.
        let outcome = Box::pin(reader.read(&mut response)).await;
        reader.finish(outcome)
    }

    /// Without the URL's password and query, which may be secrets.
    fn with_address(&self, failure: Failure) -> Failure {
        let (origin, path) = (self.base_url.origin().ascii_serialization(), self.base_url.path());
        Failure { message: format!("{} (its `base_url` is {origin}{path})", failure.message), ..failure }
    }
}

async fn read_error(response: &mut Response) -> Failure {
    let mut body = Vec::new();
    while body.len() < MAX_ERROR_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    let body = parse_json(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into());
    Failure::of_status(response.status().as_u16(), response.headers(), &body)
}

/// The causes without the URL, whose query may hold a secret.
fn unreachable_because(error: reqwest::Error) -> Failure {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
    Failure::transient(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

/// Reads a body as JSON or as server-sent events. Its first byte tells which, since servers mislabel both.
struct Reader {
    assembler: Box<dyn Assembler>,
    is_json: Option<bool>,
    /// All of a JSON body, or a stream's unfinished line.
    pending: Vec<u8>,
    /// The unfinished event.
    data: Vec<u8>,
    events: u64,
}

impl Reader {
    fn new(assembler: Box<dyn Assembler>) -> Self {
        Self { assembler, is_json: None, pending: Vec::new(), data: Vec::new(), events: 0 }
    }

    async fn read(&mut self, response: &mut Response) -> Result<(), Failure> {
        let mut size = 0;
        while let Some(chunk) = response.chunk().await.map_err(unreachable_because)? {
            size += chunk.len();
            if size > MAX_RESPONSE_BYTES {
                let message = format!("the reply is over {} MiB; set `max_tokens`", MAX_RESPONSE_BYTES >> 20);
                // A stream of that length is a model that does not stop.
                let failure = Failure::new(Remedy::GiveUp(ModelError::Rejected), message);
                return Err(Failure { is_malformed_turn: self.events > 0, ..failure });
            }
            self.push(&chunk)?;
            if self.assembler.is_closed() {
                let _ = tokio::time::timeout(LINGER, response.chunk()).await;
                return Ok(());
            }
        }
        // The last event may lack its blank line.
        self.push(b"\n\n")
    }

    fn push(&mut self, chunk: &[u8]) -> Result<(), Failure> {
        self.is_json = self.is_json.or_else(|| chunk.trim_ascii_start().first().map(|byte| b"{[".contains(byte)));
        if self.is_json == Some(true) {
            self.pending.extend_from_slice(chunk);
            return Ok(());
        }
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.pending.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                if let Some(data) = self.pending.strip_prefix(b"data:") {
                    self.data.extend_from_slice(data);
                } else if self.pending.trim_ascii().is_empty() {
                    self.end_event()?;
                }
                self.pending.clear();
            }
        }
        Ok(())
    }

    fn end_event(&mut self) -> Result<(), Failure> {
        match self.data.trim_ascii() {
            b"" => {}
            b"[DONE]" => self.assembler.done(),
            data => {
                let event = parse_json(data).map_err(|error| Failure::transient(format!("a broken event: {error}")))?;
                if let Some(failure) = Failure::within(&event) {
                    return Err(failure);
                }
                self.events += 1;
                if let Value::Object(event) = event {
                    self.assembler.push(event);
                }
            }
        }
        self.data.clear();
        Ok(())
    }

    fn finish(self, outcome: Result<(), Failure>) -> Exchange {
        let (response, fault) = if self.is_json == Some(true) {
            match self.assembler.parse(&self.pending) {
                Ok(response) => (response, None),
                Err(error) => (Value::Null, Some(Failure::transient(format!("the reply is not JSON: {error}")))),
            }
        } else {
            let fault =
                if self.events == 0 { "the reply holds neither JSON nor events" } else { "the stream was cut short" };
            let fault = (!self.assembler.is_whole()).then(|| Failure::transient(fault));
            (self.assembler.finish(), fault)
        };
        let failure = outcome.err().or_else(|| Failure::within(&response)).or(fault);
        Exchange { response, events: self.events, failure }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::models::providers::Chat;

    const STREAM: &str = ": hello\r\n\r\nevent: x\r\ndata:{\"choices\": [{\"delta\":\r\ndata: {\"content\": \"é😀\"}}]}\r\n\r\n\
        data: {\"choices\": [{\"delta\": {\"content\": \"!\"}, \"finish_reason\": \"stop\"}]}\n\ndata: [DONE]\n\n";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn where_the_bytes_are_split_makes_no_difference(size in 1..STREAM.len()) {
            let mut reader = Reader::new(Chat.assembler());
            let outcome = STREAM.as_bytes().chunks(size).try_for_each(|chunk| reader.push(chunk));
            let mut exchange = reader.finish(outcome);
            prop_assert!(exchange.failure.is_none());
            prop_assert_eq!(Chat.reply(&mut exchange.response).unwrap().content, "é😀!");
        }
    }
}
