//! Requests that a command-line agent wrote. They are untrusted, and the provider would act on them with our key and
//! its own network, so only what is known to be plain generation gets through.

use std::collections::HashMap;

use evalq_shared::transcript::Message;
use reqwest::header::HeaderMap;
use serde_json::Value;

use super::gateway::{Call, Gateway, model_name};
use super::providers::{Object, address, items, text};
use super::{Caller, Forwarded, ModelError};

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
];
/// Left out of the request: they name the user, keep data at the provider, or buy service that prices do not cover.
const DROPPED_FIELDS: &[&str] =
    &["user", "metadata", "client_metadata", "safety_identifier", "store", "service_tier", "speed"];
/// Tools that the agent runs itself. A trailing `_` stands for any version.
const CLIENT_TOOLS: &[&str] =
    &["function", "custom", "namespace", "local_shell", "apply_patch", "bash_", "text_editor_", "computer_", "memory_"];
/// The only header of the agent's that is passed on. What it switches on still has to pass as a field or a tool.
const BETA_HEADER: &str = "anthropic-beta";

pub async fn forward(
    gateway: &Gateway,
    model: &str,
    path: &str,
    headers: &HeaderMap,
    body: Value,
    caller: &dyn Caller,
) -> Result<Forwarded, ModelError> {
    let (provider, proxy) = (gateway.provider, gateway.provider.proxy());
    let served = provider.path("/v1");
    let path = path.split('?').next().unwrap_or(path);
    if path != served && Some(path) != served.strip_prefix("/v1") {
        return Err(ModelError::Rejected(format!("the model proxy serves only {served}")));
    }
    let Value::Object(mut body) = body else {
        return Err(ModelError::Rejected("the request is not a JSON object".into()));
    };
    confine(&mut body, proxy.fields())
        .map_err(|what| ModelError::Rejected(format!("the model proxy does not allow {what}")))?;

    let wants_stream = body.get("stream") == Some(&Value::Bool(true));
    let mut messages = proxy.transcript(&body);
    name_results(&mut messages);
    address(&mut body, gateway.endpoint.api, model_name(model), gateway.endpoint.stream);
    let betas = headers.iter().filter(|(name, _)| *name == BETA_HEADER);
    let headers = betas.map(|(name, value)| (name.clone(), value.clone())).collect();
    let call = Call { model, asked: &messages, headers, body: Value::Object(body).to_string().into() };
    let answer = gateway.call(&call, caller).await?;

    // Written anew from the whole, redacted response: the provider's own stream could hold the key in pieces.
    let (content_type, body) = if wants_stream {
        ("text/event-stream", proxy.stream(&answer.response))
    } else {
        ("application/json", answer.response.to_string())
    };
    Ok(Forwarded { messages, reply: answer.reply, content_type: content_type.into(), body: body.into() })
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
fn confine(body: &mut Object, fields: &[&str]) -> Result<(), String> {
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
