//! Anthropic's Messages API.

mod input;
mod proxy;
mod request;
mod stream;

use evalq_shared::providers::{Endpoint, Key};
use evalq_shared::transcript::{Reply, Stop, ToolCall, Usage};
use serde_json::{Value, json};

use super::encoding::mend_name;
use super::loose_json::{arguments, content_text, count, ensure_id, has_more_than, items, items_mut, paragraphs, text};
use super::proxy::Proxy;
use super::{Assembler, Object, Provider};
use crate::models::Request;
use crate::models::failure::Failure;

/// Marks a turn's `raw` as this API's.
const RAW: &str = "anthropic";

pub struct Anthropic;

impl Provider for Anthropic {
    /// Anthropic's own clients take a base URL without the version, and others take one with it.
    fn path(&self, base: &str) -> String {
        format!("{}/v1/messages", base.strip_suffix("/v1").unwrap_or(base))
    }

    fn headers(&self, key: Option<&Key>) -> Vec<(&'static str, String)> {
        let key = key.map(|key| ("x-api-key", key.reveal().into()));
        key.into_iter().chain([("anthropic-version", "2023-06-01".into())]).collect()
    }

    fn request(&self, request: &Request, settings: Object, _: &Endpoint) -> serde_json::Result<Vec<u8>> {
        request::encode(request, settings)
    }

    fn assembler(&self) -> Box<dyn Assembler> {
        Box::<stream::Events>::default()
    }

    fn reply(&self, response: &mut Value) -> Result<Reply, Failure> {
        if !response["content"].is_array() {
            return Err(Failure::transient("the reply has no content"));
        }
        for call in items_mut(response.get_mut("content")).filter(|block| block["type"] == "tool_use") {
            ensure_id(call, "id");
        }
        let stop = match text(&response["stop_reason"]) {
            "max_tokens" => Some(Stop::Length),
            "model_context_window_exceeded" => Some(Stop::Context),
            "refusal" => Some(Stop::Refusal),
            "pause_turn" => Some(Stop::Paused),
            "schema_enforcement_failed" => return Err(Failure::malformed("the reply does not fit its schema")),
            _ => None,
        };
        Ok(Reply { raw: raw(&response["content"]), stop, ..turn(&response["content"]) })
    }

    fn usage(&self, usage: &Value) -> Usage {
        let (read, written) = (count(&usage["cache_read_input_tokens"]), count(&usage["cache_creation_input_tokens"]));
        Usage {
            input_tokens: count(&usage["input_tokens"]).saturating_add(read).saturating_add(written),
            output_tokens: count(&usage["output_tokens"]),
            cache_read_tokens: read,
            cache_write_tokens: written,
            reasoning_tokens: count(&usage["output_tokens_details"]["thinking_tokens"]),
            ..Usage::default()
        }
    }

    fn proxy(&self) -> &dyn Proxy {
        self
    }
}

fn turn(content: &Value) -> Reply {
    let call = |block: &Value| ToolCall {
        id: text(&block["id"]).into(),
        name: text(&block["name"]).into(),
        arguments: arguments(&block["input"]),
    };
    Reply {
        content: content_text(content),
        tool_calls: items(content).filter(|block| block["type"] == "tool_use").map(call).collect(),
        reasoning: paragraphs(items(content).map(|block| text(&block["thinking"]))),
        ..Reply::default()
    }
}

/// The blocks to send back, where they hold more than text and calls: thinking, citations or a hosted tool's work.
fn raw(content: &Value) -> Option<Value> {
    let is_plain = |block: &Value| match text(&block["type"]) {
        "text" => !has_more_than(block, &["type", "text"]),
        kind => kind == "tool_use",
    };
    (!items(content).all(is_plain)).then(|| {
        // The API writes, but does not accept, empty text.
        let is_empty = |block: &Value| block["type"] == "text" && text(&block["text"]).is_empty();
        let mut blocks: Vec<Value> = items(content).filter(|block| !is_empty(block)).cloned().collect();
        blocks.iter_mut().filter(|block| block["type"] == "tool_use").for_each(mend_name);
        json!({RAW: blocks})
    })
}
