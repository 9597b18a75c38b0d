//! Reads a request that a command-line agent wrote.

use std::collections::HashMap;
use std::sync::OnceLock;

use evalq_core::events::Shape;
use evalq_core::providers::Api;
use evalq_core::transcript::Message;
use regex::regex;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::restrict::restrict;
use super::writer::ResponseWriter;
use crate::gateway::{BYTES_PER_TOKEN, model_name};
use crate::json::{Object, items_mut};
use crate::providers::{self, Provider};

const APIS: [Api; 3] = [Api::OpenAiChat, Api::OpenAiResponses, Api::Anthropic];
/// The only header of the agent's that is passed on. What it switches on still has to pass as a field or a tool.
const BETA_HEADER: &str = "anthropic-beta";
/// With these Claude Code and Codex name the conversation that a request is part of.
const CONVERSATION_HEADERS: [&str; 3] = ["x-claude-code-session-id", "x-claude-code-agent-id", "thread-id"];
const SUB_AGENT_HEADERS: [&str; 2] = ["x-claude-code-agent-id", "x-codex-parent-thread-id"];
/// The clients of OpenAI and Anthropic count their tries in this.
const RETRY_HEADER: &str = "x-stainless-retry-count";
/// They say how the reply is delivered, and not what it is.
const DELIVERY_FIELDS: [&str; 3] = ["stream", "stream_options", "prompt_cache_key"];

/// An agent's request for a turn. Its path tells which API it is written in.
pub struct AgentRequest {
    /// What the agent sent, as a transcript. A turn's `raw` may be filled in, which a translated request sends back.
    pub messages: Vec<Message>,
    pub origin: Origin,
    pub(super) api: Api,
    pub(super) provider: &'static dyn Provider,
    pub(super) headers: HeaderMap,
    /// Or what in it is not allowed.
    pub(super) body: Result<Object, String>,
    digest: OnceLock<String>,
}

/// What a request's headers say of its sender.
#[derive(Clone, Default)]
pub struct Origin {
    /// Empty where the agent does not name its conversations.
    pub conversation: String,
    pub is_sub_agent: bool,
    pub is_retry: bool,
}

impl AgentRequest {
    pub fn read(path: &str, headers: &HeaderMap, body: Value) -> Result<Self, String> {
        let mut apis = APIS.into_iter().filter_map(|api| Some((api, providers::of(api)?)));
        let (api, provider) =
            apis.find(|(_, provider)| route(&provider.path("/v1")) == route(path)).ok_or_else(|| {
                format!(
                    "the model proxy serves /v1/chat/completions, /v1/responses and /v1/messages, and not {path:.100}"
                )
            })?;
        let Value::Object(mut body) = body else { return Err("the request is not a JSON object".into()) };
        let allowed = restrict(&mut body, provider.fields());
        let mut messages = provider.transcript(&body);
        name_results(&mut messages);
        let origin = Origin {
            conversation: CONVERSATION_HEADERS.iter().filter_map(|name| headers.get(*name)?.to_str().ok()).collect(),
            is_sub_agent: SUB_AGENT_HEADERS.iter().any(|name| headers.contains_key(*name)),
            is_retry: headers.get(RETRY_HEADER).is_some_and(|count| count != "0"),
        };
        let betas = headers.iter().filter(|(name, _)| *name == BETA_HEADER);
        let headers = betas.map(|(name, value)| (name.clone(), value.clone())).collect();
        Ok(Self { messages, origin, api, provider, headers, body: allowed.map(|()| body), digest: OnceLock::new() })
    }

    pub fn offers_tools(&self) -> bool {
        self.body.as_ref().is_ok_and(|body| !self.provider.offered(body).is_empty())
    }

    pub fn wants_stream(&self) -> bool {
        self.body.as_ref().is_ok_and(|body| body.get("stream") == Some(&Value::Bool(true)))
    }

    pub fn writer(&self) -> ResponseWriter {
        ResponseWriter::new(self.provider, self.wants_stream())
    }

    /// As JSON, less what is dropped. `null` if it is not allowed.
    pub fn body(&self) -> String {
        serde_json::to_string(&self.body.as_ref().ok()).unwrap_or_default()
    }

    /// The same for requests that ask the same, whether the agent tries again or has been started again.
    pub fn digest(&self) -> &str {
        self.digest.get_or_init(|| {
            let mut body = self.body.clone().unwrap_or_default();
            body.retain(|name, _| !DELIVERY_FIELDS.contains(&name.as_str()));
            for item in items_mut(body.get_mut("input")).filter_map(Value::as_object_mut) {
                item.shift_remove("id");
            }
            // Codex keeps the reasoning of a stream that broke.
            if let Some(Value::Array(input)) = body.get_mut("input") {
                while input.pop_if(|item| item["type"] == "reasoning").is_some() {}
            }
            hex::encode(Sha256::digest(without_stamps(&json!([self.api, body]))))
        })
    }

    pub fn shape(&self) -> Shape {
        Shape::of(&self.messages, self.offers_tools())
    }
}

/// As JSON text, less what an agent adds to a command's output and is never the same twice.
pub fn without_stamps(value: &Value) -> String {
    // The random id and the duration with which Codex heads a command's output.
    regex!(r"Chunk ID: [0-9a-f]+\\n|Wall time:? [0-9.]+ seconds\\n").replace_all(&value.to_string(), "").into_owned()
}

/// Answers what clients ask beside generation, without the provider: the list of models, and an estimate of tokens.
pub fn local_answer(path: &str, model: &str, body_bytes: usize) -> Option<Value> {
    let id = model_name(model);
    // With the fields of OpenAI's form and of Anthropic's.
    let entry = json!({
        "id": id, "object": "model", "created": 0, "owned_by": "evalq",
        "type": "model", "display_name": id, "created_at": "1970-01-01T00:00:00Z",
    });
    match route(path) {
        "/models" => Some(json!({"object": "list", "data": [entry], "has_more": false, "first_id": id, "last_id": id})),
        "/messages/count_tokens" | "/responses/input_tokens" => {
            Some(json!({"object": "response.input_tokens", "input_tokens": body_bytes.div_ceil(BYTES_PER_TOKEN)}))
        }
        route => route.starts_with("/models/").then_some(entry),
    }
}

/// Clients differ in whether they add `/v1` to a base URL, so it may be there once, twice or not at all.
fn route(path: &str) -> &str {
    path.split('?').next().unwrap_or(path).trim_start_matches("/v1").trim_end_matches('/')
}

fn name_results(messages: &mut [Message]) {
    let mut names = HashMap::new();
    for message in messages {
        match message {
            Message::Assistant(reply) => names.extend(reply.tool_calls.iter().map(|call| (&call.id, &call.name))),
            Message::Tool(result) => result.name = names.remove(&result.tool_call_id).cloned().unwrap_or_default(),
            _ => {}
        }
    }
}
