//! The model APIs. Each turns a transcript into its request and its response into a reply, and does no I/O.
//!
//! Responses are read as loose JSON, since compatible servers differ in the details and their extra fields have to go
//! back to them.

mod anthropic;
mod chat;
mod encoding;
pub mod loose_json;
mod proxy;
mod responses;

use bytes::Bytes;
use evalq_shared::providers::{Api, Endpoint, Key};
use evalq_shared::transcript::{Reply, Usage};
use serde_json::{Map, Value, json};

pub use self::anthropic::Anthropic;
pub use self::chat::Chat;
use self::proxy::Proxy;
pub use self::responses::Responses;
use super::failure::Failure;
use super::scrub::parse_json;
use super::{ModelError, Request};

pub type Object = Map<String, Value>;

/// The parts of a request that come from elsewhere in the eval.
const NOT_FOR_GENERATE: [&str; 6] = ["model", "messages", "input", "system", "tools", "background"];

pub trait Provider: Sync {
    /// The generation endpoint under a base path that has no slash at its end.
    fn path(&self, base: &str) -> String;

    fn headers(&self, key: Option<&Key>) -> Vec<(&'static str, String)> {
        key.map(|key| ("authorization", format!("Bearer {}", key.reveal()))).into_iter().collect()
    }

    /// `settings` is `generate` with the model's name and the streaming fields.
    fn request(&self, request: &Request, settings: Object, endpoint: &Endpoint) -> serde_json::Result<Vec<u8>>;

    fn assembler(&self) -> Box<dyn Assembler>;

    /// Also mends in `response` what the server left out, such as the id of a tool call.
    fn reply(&self, response: &mut Value) -> Result<Reply, Failure>;

    /// Zero where the server says nothing.
    fn usage(&self, usage: &Value) -> Usage;

    fn proxy(&self) -> &dyn Proxy;
}

/// Puts a stream's events together as the response that would have come without streaming.
pub trait Assembler: Send {
    fn push(&mut self, event: Object);

    /// Reads a response that came in one piece after all.
    fn parse(&self, body: &[u8]) -> serde_json::Result<Value> {
        parse_json(body)
    }

    /// The stream said `[DONE]`.
    fn done(&mut self) {}

    /// No more events are to come.
    fn is_closed(&self) -> bool;

    /// The model's turn has all arrived.
    fn is_whole(&self) -> bool {
        self.is_closed()
    }

    fn finish(self: Box<Self>) -> Value;
}

pub fn of(api: Api) -> Option<&'static dyn Provider> {
    match api {
        Api::OpenAiChat => Some(&Chat),
        Api::OpenAiResponses => Some(&Responses),
        Api::Anthropic => Some(&Anthropic),
        Api::Replay => None,
    }
}

pub fn encode(
    provider: &dyn Provider,
    endpoint: &Endpoint,
    model: &str,
    request: &Request,
) -> Result<Bytes, ModelError> {
    if let Some(name) = NOT_FOR_GENERATE.iter().find(|name| request.generate.contains_key(**name)) {
        return Err(ModelError::Rejected(format!("`generate` cannot set `{name}`")));
    }
    let mut settings = request.generate.clone();
    let stream = settings.get("stream").and_then(Value::as_bool).unwrap_or(endpoint.stream);
    address(&mut settings, endpoint.api, model, stream);
    let body = provider.request(request, settings, endpoint);
    body.map(Bytes::from).map_err(|error| ModelError::Rejected(error.to_string()))
}

/// Sets what evalq decides in every request, its own or an agent's.
pub fn address(body: &mut Object, api: Api, model: &str, stream: bool) {
    body.insert("model".into(), model.into());
    body.insert("stream".into(), stream.into());
    body.shift_remove("stream_options");
    if api == Api::OpenAiChat && stream {
        body.insert("stream_options".into(), json!({"include_usage": true}));
    }
    if api == Api::OpenAiResponses {
        body.entry("store").or_insert(false.into());
    }
}
