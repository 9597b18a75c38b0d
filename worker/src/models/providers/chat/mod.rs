//! OpenAI's Chat Completions, which most other servers speak too.

mod proxy;
mod request;
mod stream;

use evalq_shared::providers::Endpoint;
use evalq_shared::transcript::{Reply, Stop, ToolCall, Usage};
use serde_json::{Value, json};

use super::encoding::{NOTHING, mend_call};
use super::loose_json::{arguments, content_text, count, ensure_id, has_more_than, items, items_mut, paragraphs, text};
use super::proxy::Proxy;
use super::{Assembler, Object, Provider};
use crate::models::Request;
use crate::models::failure::Failure;

/// Marks a turn's `raw` as this API's.
const RAW: &str = "openai-chat";

pub struct Chat;

impl Provider for Chat {
    fn path(&self, base: &str) -> String {
        format!("{base}/chat/completions")
    }

    fn request(&self, request: &Request, settings: Object, endpoint: &Endpoint) -> serde_json::Result<Vec<u8>> {
        request::encode(request, settings, &endpoint.max_tokens_field)
    }

    fn assembler(&self) -> Box<dyn Assembler> {
        Box::<stream::Chunks>::default()
    }

    fn reply(&self, response: &mut Value) -> Result<Reply, Failure> {
        let choice = response.get_mut("choices").and_then(|choices| choices.get_mut(0));
        let choice = choice.ok_or_else(|| Failure::transient("the reply has no choices"))?;
        // Gemini's word for it, which OpenRouter passes on in a field of its own.
        let reasons = [&choice["finish_reason"], &choice["native_finish_reason"]];
        if reasons.iter().any(|reason| text(reason).ends_with("MALFORMED_FUNCTION_CALL")) {
            return Err(Failure::malformed("the model's tool call is malformed"));
        }
        if let Some(failure) = Failure::within(choice) {
            return Err(failure);
        }
        let stop = match text(&choice["finish_reason"]) {
            "length" => Some(Stop::Length),
            "model_length" => Some(Stop::Context),
            // Gemini adds the filter's name.
            reason if reason.starts_with("content_filter") => Some(Stop::Refusal),
            reason @ ("error" | "abort" | "insufficient_system_resource") => {
                return Err(Failure::transient(format!("the reply broke off with `{reason}`")));
            }
            _ if !choice["message"].is_object() => return Err(Failure::transient("the reply has no message")),
            _ => None,
        };
        for call in items_mut(choice.get_mut("message").and_then(|message| message.get_mut("tool_calls"))) {
            ensure_id(call, "id");
        }
        let message = &choice["message"];
        let mut reply = turn(message);
        reply.stop = reply.stop.or(stop);
        let thinking = split_thinking(&reply.content, reply.stop.is_some());
        reply.raw = (thinking.is_some() || holds_more(message)).then(|| raw(message));
        if let Some((thought, said)) = thinking {
            reply.reasoning = paragraphs(reply.reasoning.as_deref().into_iter().chain([thought]));
            reply.content = said.into();
        }
        Ok(reply)
    }

    fn usage(&self, usage: &Value) -> Usage {
        let (input_tokens, cache) = (count(&usage["prompt_tokens"]), &usage["prompt_tokens_details"]);
        let beyond_input =
            if input_tokens > 0 { count(&usage["total_tokens"]).saturating_sub(input_tokens) } else { 0 };
        Usage {
            input_tokens,
            // Gemini counts reasoning in the total alone.
            output_tokens: count(&usage["completion_tokens"]).max(beyond_input),
            cache_read_tokens: count(&cache["cached_tokens"]).max(count(&usage["prompt_cache_hit_tokens"])),
            cache_write_tokens: count(&cache["cache_write_tokens"]),
            reasoning_tokens: count(&usage["completion_tokens_details"]["reasoning_tokens"]),
            ..Usage::default()
        }
    }

    fn proxy(&self) -> &dyn Proxy {
        self
    }
}

fn turn(message: &Value) -> Reply {
    let call = |call: &Value| ToolCall {
        id: text(&call["id"]).into(),
        name: text(&call["function"]["name"]).into(),
        arguments: arguments(&call["function"]["arguments"]),
    };
    let refusal = text(&message["refusal"]);
    let reasoning = message["reasoning_content"].as_str().or(message["reasoning"].as_str());
    Reply {
        content: content_text(&message["content"]) + refusal,
        tool_calls: items(&message["tool_calls"]).map(call).collect(),
        reasoning: paragraphs(reasoning.into_iter()),
        stop: (!refusal.is_empty()).then_some(Stop::Refusal),
        ..Reply::default()
    }
}

/// Servers that do not set reasoning apart leave it at the start of the text, where scorers would take it for the answer.
fn split_thinking(content: &str, was_cut_off: bool) -> Option<(&str, &str)> {
    let rest = content.trim_start().strip_prefix("<think>")?;
    let (thought, said) = rest.split_once("</think>").or(was_cut_off.then_some((rest, "")))?;
    Some((thought.trim(), said.trim_start_matches(['\r', '\n'])))
}

/// Whether a message holds more than text and calls: reasoning, or a signature on a call.
fn holds_more(message: &Value) -> bool {
    has_more_than(message, &["role", "content", "tool_calls", "refusal", "annotations"])
        || items(&message["tool_calls"]).any(|call| has_more_than(call, &["index", "id", "type", "function"]))
}

/// The message to send back.
fn raw(message: &Value) -> Value {
    let is_silent = content_text(&message["content"]).trim().is_empty();
    let mut message = message.as_object().cloned().unwrap_or_default();
    // Servers reject in a request the empty fields that they put in a response, and Groq its own `channel`.
    message.retain(|name, value| !["annotations", "channel"].contains(&name.as_str()) && !value.is_null());
    message.retain(|_, value| *value != json!([]));
    message.insert("role".into(), "assistant".into());
    if is_silent && !message.contains_key("tool_calls") {
        message.insert("content".into(), NOTHING.into());
    }
    items_mut(message.get_mut("tool_calls")).filter_map(|call| call.get_mut("function")).for_each(mend_call);
    json!({RAW: message})
}
