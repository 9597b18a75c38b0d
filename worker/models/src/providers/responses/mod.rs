//! OpenAI's Responses API, used without stored state: every request carries the whole history, reasoning included.

mod events;
mod proxy;
mod request;
mod stream;
mod translation;

use evalq_core::plan::SUBMIT;
use evalq_core::providers::Endpoint;
use evalq_core::transcript::{Message, Reply, Stop, ToolCall, Usage};
use serde_json::{Value, json};

use super::encoding::repair_call;
use super::provider::{Asked, Assembler, Provider};
use super::translation::qualified;
use super::{ending, reasoning};
use crate::error::RequestError;
use crate::json::{
    Object, arguments, content_reasoning, content_text, count, ensure_id, is_blank, items, items_mut, paragraphs, text,
};
use crate::request::Request;

/// Marks a turn's `raw` as this API's.
const RAW: &str = "openai-responses";

pub struct Responses;

impl Provider for Responses {
    fn path(&self, base: &str) -> String {
        format!("{base}/responses")
    }

    fn request(&self, request: &Request, settings: Object, endpoint: &Endpoint) -> serde_json::Result<Vec<u8>> {
        request::encode(request, settings, endpoint)
    }

    fn assembler(&self) -> Box<dyn Assembler> {
        Box::<stream::Events>::default()
    }

    fn reply(&self, response: &mut Value, asked: &Asked) -> Result<Reply, RequestError> {
        let stop = match (text(&response["status"]), text(&response["incomplete_details"]["reason"])) {
            ("incomplete", reason) => ending::read(reason)?,
            ("completed" | "", _) if response["output"].is_array() => None,
            ("completed" | "", _) => return Err(RequestError::invalid("the reply has no output")),
            (status, _) => return Err(RequestError::invalid(format!("the response is {status}"))),
        };
        // llama.cpp calls a reply completed even when the limit cut it off.
        let is_at_limit = asked.max_tokens.is_some_and(|limit| response["usage"]["output_tokens"] == limit);
        let stop = stop.or(is_at_limit.then_some(Stop::Length));
        let last = items(&response["output"]).last().unwrap_or(&Value::Null);
        if stop.is_none() && [&*response, last].iter().any(|part| part["status"] == "incomplete") {
            return Err(RequestError::invalid("the response is incomplete, and does not say why"));
        }
        for call in items_mut(response.get_mut("output")).filter(|item| item["type"] == "function_call") {
            ensure_id(call, "call_id");
        }
        let output = items(&response["output"]).as_slice();
        let mut reply = turn(output, commentary_is_the_answer(output, asked.messages));
        reply.stop = reply.stop.or(stop);
        reply.raw = (reasoning::separate(&mut reply) || holds_more(output)).then(|| raw(output));
        Ok(reply)
    }

    fn usage(&self, usage: &Value) -> Usage {
        Usage {
            input_tokens: count(&usage["input_tokens"]),
            output_tokens: count(&usage["output_tokens"]),
            cache_read_tokens: count(&usage["input_tokens_details"]["cached_tokens"]),
            cache_write_tokens: count(&usage["input_tokens_details"]["cache_write_tokens"]),
            reasoning_tokens: count(&usage["output_tokens_details"]["reasoning_tokens"]),
            ..Usage::default()
        }
    }
}

fn is_message(item: &Value) -> bool {
    item["type"] == "message" || item["role"] == "assistant"
}

/// A model marks any text before a tool call as commentary, so also the answer that it was told to give with `submit`.
/// That text counts when the model has said nothing else.
fn commentary_is_the_answer(output: &[Value], history: &[Message]) -> bool {
    let has_answered = |message: &Message| message.is_generated() && !message.content().trim().is_empty();
    output.iter().any(|item| item["type"] == "function_call" && item["name"] == SUBMIT)
        && output.iter().filter(|item| is_message(item)).all(|item| item["phase"] == "commentary")
        && !history.iter().any(has_answered)
}

/// The items that the model wrote in one turn.
fn turn(output: &[Value], with_commentary: bool) -> Reply {
    let (mut said, mut thoughts, mut refusals) = (Vec::new(), Vec::new(), Vec::new());
    for item in output {
        if item["type"] == "reasoning" {
            let parts = items(&item["summary"]).chain(items(&item["content"]));
            thoughts.extend(parts.map(|part| text(&part["text"]).to_owned()));
        } else if is_message(item) {
            let is_commentary = item["phase"] == "commentary" && !with_commentary;
            thoughts.extend(content_reasoning(&item["content"]));
            if is_commentary { &mut thoughts } else { &mut said }.push(content_text(&item["content"]));
            refusals.extend(items(&item["content"]).map(|part| text(&part["refusal"])));
        }
    }
    let refusal = paragraphs(refusals.into_iter());
    said.extend(refusal.clone());
    // Only an agent's own tools give calls that are not function calls, and those have a `call_id` too.
    let call = |item: &Value| ToolCall {
        id: text(&item["call_id"]).into(),
        name: qualified(text(&item["namespace"]), item["name"].as_str().unwrap_or(kind_of_call(item))),
        arguments: ["arguments", "input", "action", "operation"]
            .iter()
            .find_map(|field| item.get(field))
            .map_or_else(|| "{}".into(), arguments),
    };
    let is_call = |item: &&Value| item["call_id"].is_string() && text(&item["type"]).ends_with("_call");
    Reply {
        content: paragraphs(said.iter().map(String::as_str)).unwrap_or_default(),
        tool_calls: output.iter().filter(is_call).map(call).collect(),
        reasoning: paragraphs(thoughts.iter().map(String::as_str)),
        stop: refusal.map(|_| Stop::Refusal),
        ..Reply::default()
    }
}

fn kind_of_call(item: &Value) -> &str {
    if item["type"] == "tool_search_call" { "tool_search" } else { text(&item["type"]) }
}

/// Whether the items hold more than text and calls: reasoning, a hosted tool's work, or a phase.
fn holds_more(output: &[Value]) -> bool {
    output.iter().any(|item| match text(&item["type"]) {
        "message" => !is_blank(&item["phase"]),
        kind => kind != "function_call",
    })
}

/// The items to send back.
fn raw(output: &[Value]) -> Value {
    let mut output = output.to_vec();
    output.iter_mut().filter(|item| item["type"] == "function_call").for_each(repair_call);
    json!({RAW: output})
}
