//! OpenAI's Responses API, used without stored state: every request carries the whole history, reasoning included.

mod proxy;
mod request;

use evalq_shared::providers::Endpoint;
use evalq_shared::transcript::{Reply, Stop, ToolCall, Usage};
use serde_json::{Value, json};

use super::encoding::mend_call;
use super::loose_json::{
    arguments, content_text, count, ensure_id, is_blank, items, items_mut, paragraphs, set, take, text,
};
use super::proxy::Proxy;
use super::{Assembler, Object, Provider};
use crate::models::Request;
use crate::models::failure::Failure;

/// Marks a turn's `raw` as this API's.
const RAW: &str = "openai-responses";

pub struct Responses;

impl Provider for Responses {
    fn path(&self, base: &str) -> String {
        format!("{base}/responses")
    }

    fn request(&self, request: &Request, settings: Object, _: &Endpoint) -> serde_json::Result<Vec<u8>> {
        request::encode(request, settings)
    }

    fn assembler(&self) -> Box<dyn Assembler> {
        Box::<Events>::default()
    }

    fn reply(&self, response: &mut Value) -> Result<Reply, Failure> {
        let stop = match (text(&response["status"]), text(&response["incomplete_details"]["reason"])) {
            ("incomplete", "content_filter") => Some(Stop::Refusal),
            ("incomplete", _) => Some(Stop::Length),
            ("completed" | "", _) if response["output"].is_array() => None,
            ("completed" | "", _) => return Err(Failure::transient("the reply has no output")),
            (status, _) => return Err(Failure::transient(format!("the response is {status}"))),
        };
        for call in items_mut(response.get_mut("output")).filter(|item| item["type"] == "function_call") {
            ensure_id(call, "call_id");
        }
        let output = items(&response["output"]).as_slice();
        let reply = turn(output);
        Ok(Reply { raw: raw(output), stop: reply.stop.or(stop), ..reply })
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

    fn proxy(&self) -> &dyn Proxy {
        self
    }
}

/// The items that the model wrote in one turn.
fn turn(output: &[Value]) -> Reply {
    let messages = || output.iter().filter(|item| item["type"] == "message" || item["role"] == "assistant");
    let refusals = messages().flat_map(|item| items(&item["content"])).map(|part| text(&part["refusal"]));
    let refusal = paragraphs(refusals);
    let said: Vec<String> = messages().map(|item| content_text(&item["content"])).chain(refusal.clone()).collect();
    let thoughts = output.iter().filter(|item| item["type"] == "reasoning");
    let thoughts = thoughts.flat_map(|item| items(&item["summary"]).chain(items(&item["content"])));
    // Only an agent's own tools give calls that are not function calls, and those have a `call_id` too.
    let call = |item: &Value| ToolCall {
        id: text(&item["call_id"]).into(),
        name: item["name"].as_str().unwrap_or(text(&item["type"])).into(),
        arguments: ["arguments", "input", "action", "operation"]
            .iter()
            .find_map(|field| item.get(field))
            .map_or_else(|| "{}".into(), arguments),
    };
    let is_call = |item: &&Value| item["call_id"].is_string() && text(&item["type"]).ends_with("_call");
    Reply {
        content: paragraphs(said.iter().map(String::as_str)).unwrap_or_default(),
        tool_calls: output.iter().filter(is_call).map(call).collect(),
        reasoning: paragraphs(thoughts.map(|part| text(&part["text"]))),
        stop: refusal.map(|_| Stop::Refusal),
        ..Reply::default()
    }
}

/// The items to send back, where they hold more than text and calls: reasoning, a hosted tool's work, or a phase.
fn raw(output: &[Value]) -> Option<Value> {
    let is_plain = |item: &Value| match text(&item["type"]) {
        "message" => is_blank(&item["phase"]),
        kind => kind == "function_call",
    };
    (!output.iter().all(is_plain)).then(|| {
        let mut output = output.to_vec();
        output.iter_mut().filter(|item| item["type"] == "function_call").for_each(mend_call);
        json!({RAW: output})
    })
}

/// Deltas are passed over, since each item arrives again when it is done.
#[derive(Default)]
struct Events {
    items: Vec<(u64, Value)>,
    response: Option<Value>,
}

impl Assembler for Events {
    fn push(&mut self, mut event: Object) {
        match text(&take(&mut event, "type")) {
            "response.output_item.done" => {
                self.items.push((count(&take(&mut event, "output_index")), take(&mut event, "item")));
            }
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.response = Some(take(&mut event, "response"));
            }
            _ => {}
        }
    }

    fn is_closed(&self) -> bool {
        self.response.is_some()
    }

    fn finish(mut self: Box<Self>) -> Value {
        let mut response = self.response.unwrap_or_default();
        // The closing event may leave the items out, or their encrypted reasoning.
        if self.items.len() >= items(&response["output"]).len().max(1) {
            self.items.sort_by_key(|(index, _)| *index);
            set(&mut response, "output", self.items.into_iter().map(|(_, item)| item).collect::<Value>());
        }
        response
    }
}
