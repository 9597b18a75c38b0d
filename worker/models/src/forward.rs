//! Requests that a command-line agent wrote. They are untrusted, and the provider would act on them with our key and
//! its own network, so only what is known to be plain generation gets through.

use std::collections::HashMap;

use bytes::Bytes;
use evalq_core::providers::{Api, Endpoint};
use evalq_core::transcript::{Message, Reply};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use crate::caller::Caller;
use crate::error::ModelError;
use crate::gateway::{BYTES_PER_TOKEN, Gateway, model_name};
use crate::http::Call;
use crate::json::{Object, items, text};
use crate::providers::{self, Asked, OUTPUT_LIMITS, Provider};

/// Allowed in every API, beside each one's own.
const COMMON_FIELDS: &[&str] = &[
    "model",
    "stream",
    "stream_options",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "top_k",
    "top_logprobs",
    "min_p",
    "cache_control",
    "chat_template_kwargs",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];
/// Left out of the request: they name the user, keep data at the provider, or buy service that prices do not cover.
const DROPPED_FIELDS: &[&str] = &[
    "user",
    "session_id",
    "metadata",
    "client_metadata",
    "safety_identifier",
    "store",
    "diagnostics",
    "service_tier",
    "speed",
    "inference_geo",
];
/// Tools that the agent runs itself. A trailing `_` stands for any version.
const CLIENT_TOOLS: &[&str] =
    &["function", "custom", "namespace", "local_shell", "apply_patch", "bash_", "text_editor_", "computer_", "memory_"];
/// The only header of the agent's that is passed on. What it switches on still has to pass as a field or a tool.
const BETA_HEADER: &str = "anthropic-beta";

const APIS: [Api; 3] = [Api::OpenAiChat, Api::OpenAiResponses, Api::Anthropic];

/// One exchange between a command-line agent and the model.
#[derive(Clone, Debug)]
pub struct Forwarded {
    pub reply: Reply,
    pub content_type: String,
    /// What the agent gets: JSON, or a whole event stream if it asked for one.
    pub body: Bytes,
    /// The server sent an error in place of the turn, so `body` holds none.
    pub is_error: bool,
}

/// An agent's request for a turn. Its path tells which API it is written in.
pub struct AgentRequest {
    /// What the agent sent, as a transcript.
    pub messages: Vec<Message>,
    api: Api,
    provider: &'static dyn Provider,
    headers: HeaderMap,
    /// Or what in it is not allowed.
    body: Result<Object, String>,
}

impl AgentRequest {
    pub fn offers_tools(&self) -> bool {
        self.body.as_ref().is_ok_and(|body| body.get("tools").is_some_and(|tools| items(tools).next().is_some()))
    }

    /// As JSON, less what is dropped. `null` if it is not allowed.
    pub fn body(&self) -> String {
        serde_json::to_string(&self.body.as_ref().ok()).unwrap_or_default()
    }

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
        let betas = headers.iter().filter(|(name, _)| *name == BETA_HEADER);
        let headers = betas.map(|(name, value)| (name.clone(), value.clone())).collect();
        Ok(Self { messages, api, provider, headers, body: allowed.map(|()| body) })
    }

    pub(super) async fn send(
        &self,
        gateway: &Gateway,
        model: &str,
        generate: &Object,
        caller: &dyn Caller,
    ) -> Result<Forwarded, ModelError> {
        providers::check_generate(generate)?;
        let refuse = |what| ModelError::Rejected(format!("the model proxy does not allow {what}").into());
        let mut body = self.body.clone().map_err(refuse)?;
        let wants_stream = body.get("stream") == Some(&Value::Bool(true));
        self.apply_settings(generate, &mut body, &gateway.endpoint);
        providers::set_own_fields(&mut body, self.api, model_name(model), &gateway.endpoint);
        let asked = Asked { by_agent: true, ..Asked::new(&self.messages, &body) };
        let (headers, body) = (self.headers.clone(), Value::Object(body).to_string().into());
        let call = Call { model, asked, api: self.provider, headers, body };
        let answer = gateway.call(&call, caller).await?;

        // Written anew from the whole, redacted response: the provider's own stream could hold the key in pieces.
        let (content_type, body) = if wants_stream {
            ("text/event-stream", self.provider.stream(&answer.response))
        } else {
            ("application/json", self.provider.json(&answer.response))
        };
        Ok(Forwarded {
            reply: answer.reply,
            content_type: content_type.into(),
            body: body.into(),
            is_error: answer.response.is_null(),
        })
    }

    /// The eval's settings win over the agent's, and one that is `null` removes the agent's.
    fn apply_settings(&self, generate: &Object, body: &mut Object, endpoint: &Endpoint) {
        if OUTPUT_LIMITS.iter().any(|name| generate.contains_key(*name)) {
            body.retain(|name, _| !OUTPUT_LIMITS.contains(&name.as_str()));
        }
        for (name, value) in generate {
            let name = match (name.as_str(), self.api) {
                ("max_tokens", Api::OpenAiChat) => &endpoint.max_tokens_field,
                ("max_tokens", Api::OpenAiResponses) => "max_output_tokens",
                _ => name.as_str(),
            };
            body.insert(name.into(), value.clone());
        }
        body.retain(|_, value| !value.is_null());
    }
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

/// The error names what is not allowed.
fn restrict(body: &mut Object, fields: &[&str]) -> Result<(), String> {
    body.retain(|name, value| {
        let is_default = matches!((name.as_str(), &*value), (_, Value::Null) | ("background", Value::Bool(false)))
            || (name == "n" && *value == 1);
        !is_default && !DROPPED_FIELDS.contains(&name.as_str())
    });
    for (name, value) in body {
        match name.as_str() {
            name if !COMMON_FIELDS.contains(&name) && !fields.contains(&name) => return Err(format!("`{name:.64}`")),
            "tools" => check_tools(value)?,
            "messages" | "input" | "system" | "instructions" | "context_management" => check_content(value)?,
            _ => {}
        }
    }
    Ok(())
}

fn check_tools(tools: &Value) -> Result<(), String> {
    if !tools.is_array() {
        return Err("`tools` that is not a list".into());
    }
    for tool in items(tools) {
        let is_local = tool["execution"] == "client" || tool["environment"]["type"] == "local";
        let allowed = match tool["type"].as_str() {
            None => tool["input_schema"].is_object(),
            Some("shell" | "tool_search") => is_local,
            Some(kind) => {
                CLIENT_TOOLS.iter().any(|known| kind == *known || (known.ends_with('_') && kind.starts_with(known)))
            }
        };
        if !allowed {
            return Err(format!("the hosted tool `{:.64}`", text(&tool["type"])));
        }
        tool.get("tools").map_or(Ok(()), check_tools)?;
    }
    Ok(())
}

/// Refuses content that the provider would fetch from the web or from the account, and work that usage leaves out.
fn check_content(content: &Value) -> Result<(), String> {
    let Value::Object(fields) = content else {
        return items(content).try_for_each(check_content);
    };
    let kind = text(&content["type"]);
    let is_reference = fields.contains_key("id") && fields.keys().all(|name| name == "id" || name == "type");
    if is_reference
        || kind.starts_with("compact_")
        || (kind == "compaction" && !fields.contains_key("encrypted_content"))
    {
        return Err("stored items or compaction by the provider".into());
    }
    for (name, value) in fields {
        match (name.as_str(), value) {
            // A tool call's arguments, which are only data to the provider.
            ("input" | "action" | "arguments", _) => {}
            ("tools", tools) => check_tools(tools)?,
            ("file_id", Value::String(_)) => return Err("stored files".into()),
            (name, Value::String(link)) if is_link(kind, name, link) => {
                return Err("content given by URL; send it as data".into());
            }
            _ => check_content(value)?,
        }
    }
    Ok(())
}

fn is_link(kind: &str, name: &str, value: &str) -> bool {
    let may_be_fetched = name == "url" || name.ends_with("_url") || (name == "file_data" && value.contains(':'));
    may_be_fetched && !value.starts_with("data:") && !kind.ends_with("citation")
}
