//! The Messages API as a command-line agent sees it.

use evalq_core::transcript::Message;
use serde_json::{Value, json};

use super::{Anthropic, input, turn};
use crate::json::{Object, arguments, content_text, items, set, text};
use crate::providers::proxy::{Proxy, named_events, tool_result, user_message};

impl Proxy for Anthropic {
    fn fields(&self) -> &'static [&'static str] {
        &[
            "messages",
            "system",
            "max_tokens",
            "stop_sequences",
            "thinking",
            "output_config",
            "output_format",
            "context_management",
        ]
    }

    fn transcript(&self, request: &Object) -> Vec<Message> {
        let system = request.get("system").map(|content| Message::System { content: content_text(content) });
        let mut messages = Vec::from_iter(system);
        for message in request.get("messages").into_iter().flat_map(items) {
            let content = &message["content"];
            if message["role"] == "assistant" {
                messages.push(Message::Assistant(turn(content)));
                continue;
            }
            let is_result = |block: &Value| block["type"] == "tool_result";
            for block in items(content).filter(|block| is_result(block)) {
                let mut result = tool_result(&block["tool_use_id"], &block["content"]);
                result.error = (block["is_error"] == true).then(|| "the agent's tool failed".into());
                messages.push(Message::Tool(result));
            }
            if content.is_string() || !items(content).all(is_result) {
                messages.push(user_message(content));
            }
        }
        messages
    }

    fn json(&self, response: &Value) -> String {
        input::write_response(response).unwrap_or_else(|| response.to_string())
    }

    fn stream(&self, response: &Value) -> String {
        let mut opening = response.clone();
        set(&mut opening, "content", json!([]));
        set(&mut opening, "stop_reason", Value::Null);
        let mut events = vec![json!({"type": "message_start", "message": opening})];
        for (index, block) in items(&response["content"]).enumerate() {
            let (opening, deltas) = split(block);
            events.push(json!({"type": "content_block_start", "index": index, "content_block": opening}));
            events.extend(
                deltas.iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})),
            );
            events.push(json!({"type": "content_block_stop", "index": index}));
        }
        let delta = json!({"stop_reason": response["stop_reason"], "stop_sequence": response["stop_sequence"]});
        events.push(json!({"type": "message_delta", "delta": delta, "usage": response["usage"]}));
        events.push(json!({"type": "message_stop"}));
        named_events(events)
    }
}

/// A block as it opens, and the deltas that fill it.
fn split(block: &Value) -> (Value, Vec<Value>) {
    let (mut opening, mut deltas) = (block.clone(), Vec::new());
    for field in ["text", "thinking", "signature"].into_iter().filter(|field| block[field].is_string()) {
        set(&mut opening, field, "");
        deltas.push(json!({"type": format!("{field}_delta"), field: text(&block[field])}));
    }
    if let Some(input) = block.get("input") {
        set(&mut opening, "input", json!({}));
        deltas.push(json!({"type": "input_json_delta", "partial_json": arguments(input)}));
    }
    (opening, deltas)
}
