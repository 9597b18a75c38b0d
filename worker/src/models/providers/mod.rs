//! The model APIs. Each turns a transcript into its request and its response into a reply, and does no I/O.
//!
//! Requests borrow from the transcript, since it is sent again on every turn. Responses are read as loose JSON,
//! since compatible servers differ in the details and their extra fields have to go back to them.

mod anthropic;
mod chat;
mod responses;

use bytes::Bytes;
use evalq_shared::providers::{Api, Endpoint, Key};
use evalq_shared::transcript::{Image, Message, Reply, ToolResult, Usage};
use serde::de::IgnoredAny;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

pub use self::anthropic::Anthropic;
pub use self::chat::Chat;
pub use self::responses::Responses;
use super::failure::Failure;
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

/// The server's side of an API, which a command-line agent talks to.
pub trait Proxy: Sync {
    /// The request fields of this API alone that ask for nothing but generation.
    fn fields(&self) -> &'static [&'static str];

    fn transcript(&self, request: &Object) -> Vec<Message>;

    /// A whole response as server-sent events.
    fn stream(&self, response: &Value) -> String;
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

/// The settings and an API's own fields as one object. A setting of `null` is left out, which removes a default.
fn body(mut settings: Object, fields: impl Serialize) -> serde_json::Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Body<T> {
        #[serde(flatten)]
        settings: Object,
        #[serde(flatten)]
        fields: T,
    }
    settings.retain(|_, value| !value.is_null());
    serde_json::to_vec(&Body { settings, fields })
}

fn rename_max_tokens(settings: &mut Object, field: &str) {
    if let Some(limit) = settings.shift_remove("max_tokens") {
        settings.entry(field).or_insert(limit);
    }
}

/// A hosted tool's entry in `tools`: the defaults with the eval's options laid over them.
fn native_tool(mut defaults: Value, options: &Object) -> Value {
    if let Value::Object(fields) = &mut defaults {
        fields.extend(options.clone());
    }
    defaults
}

enum Piece<'a> {
    Text(&'a str),
    Image(&'a Image),
}

/// A message's text with each image in its place.
fn pieces<'a>(content: &'a str, images: &'a [Image]) -> impl Iterator<Item = Piece<'a>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    for image in images {
        let end = content.floor_char_boundary(image.at).max(start);
        pieces.extend([Piece::Text(&content[start..end]), Piece::Image(image)]);
        start = end;
    }
    pieces.push(Piece::Text(&content[start..]));
    pieces.into_iter().filter(|piece| !matches!(piece, Piece::Text(text) if text.trim().is_empty()))
}

struct DataUrl<'a>(&'a Image);

impl Serialize for DataUrl<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&format_args!("data:{};base64,{}", self.0.media_type, self.0.data))
    }
}

/// Servers parse the arguments of earlier calls, and would reject every later request over one that is broken.
/// The model learns of its mistake from the tool's message.
fn object_or_empty(arguments: &str) -> &str {
    let is_object = arguments.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(arguments).is_ok();
    if is_object { arguments } else { "{}" }
}

/// A call's arguments as text. Some servers send them parsed, or send nothing where there are none.
fn arguments(value: &Value) -> String {
    match value {
        Value::String(text) if !text.trim().is_empty() => text.clone(),
        Value::String(_) | Value::Null => "{}".into(),
        parsed => parsed.to_string(),
    }
}

/// Gives a tool call an id if it has none, since its result has to name it.
fn ensure_id(call: &mut Value, field: &str) {
    if text(&call[field]).is_empty() {
        set(call, field, format!("call_{:016x}", rand::random::<u64>()));
    }
}

// `Value`'s own `[]=` panics on a value of another shape, and these values come from outside.
fn set(target: &mut Value, field: &str, value: impl Into<Value>) {
    if let Value::Object(fields) = target {
        fields.insert(field.into(), value.into());
    }
}

fn take(source: &mut Object, field: &str) -> Value {
    source.get_mut(field).map(Value::take).unwrap_or_default()
}

/// Adds a stream's fragment to a field: text and lists grow, objects merge, and anything else is replaced.
fn append(target: &mut Object, field: &str, fragment: Value) {
    match (target.get_mut(field), fragment) {
        (Some(_), Value::Null) => {}
        (Some(Value::String(text)), Value::String(more)) => text.push_str(&more),
        (Some(Value::Array(list)), Value::Array(more)) => list.extend(more),
        (Some(Value::Object(fields)), Value::Object(more)) => {
            more.into_iter().for_each(|(name, fragment)| append(fields, &name, fragment));
        }
        (_, fragment) => drop(target.insert(field.into(), fragment)),
    }
}

/// Lays the fields that have a value over `target`.
fn update(target: &mut Object, source: Value) {
    if let Value::Object(source) = source {
        target.extend(source.into_iter().filter(|(_, value)| !value.is_null()));
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map_or(&[][..], Vec::as_slice).iter()
}

fn items_mut(value: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    value.and_then(Value::as_array_mut).into_iter().flatten()
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str() == Some("") || value.as_array().is_some_and(Vec::is_empty)
}

/// Whether an object says anything beyond the given fields.
fn has_more_than(value: &Value, fields: &[&str]) -> bool {
    value.as_object().into_iter().flatten().any(|(name, value)| !fields.contains(&name.as_str()) && !is_blank(value))
}

/// Texts that stand apart, as one. `None` if all are empty.
fn paragraphs<'a>(texts: impl Iterator<Item = &'a str>) -> Option<String> {
    Some(texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n")).filter(|text| !text.is_empty())
}

/// The text of content that is either a string or a list of parts.
fn content_text(content: &Value) -> String {
    content.as_str().map_or_else(|| items(content).map(|part| text(&part["text"])).collect(), String::from)
}

/// A user's message in any of the APIs, with its inline images.
fn user_message(content: &Value) -> Message {
    let (mut all, mut images) = (text(content).to_owned(), Vec::new());
    for part in items(content) {
        let url = part["image_url"].as_str().or(part["image_url"]["url"].as_str());
        let inline = (url.and_then(|url| url.strip_prefix("data:")?.split_once(";base64,")))
            .or(part["source"]["media_type"].as_str().zip(part["source"]["data"].as_str()))
            .filter(|(media_type, _)| media_type.starts_with("image/"));
        images.extend(inline.map(|(kind, data)| Image { media_type: kind.into(), data: data.into(), at: all.len() }));
        all.push_str(text(&part["text"]));
    }
    Message::User { content: all, images }
}

/// A tool's result as an agent sent it, which is without the tool's name.
fn tool_result(id: &Value, content: &Value) -> ToolResult {
    ToolResult { tool_call_id: text(id).into(), content: content_text(content), ..ToolResult::default() }
}

/// Events that are named by their `type`, as a stream.
fn named_events(events: impl IntoIterator<Item = Value>) -> String {
    events.into_iter().map(|event| format!("event: {}\ndata: {event}\n\n", text(&event["type"]))).collect()
}
