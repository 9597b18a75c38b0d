//! Prompts and outputs in the GenAI conventions' JSON, for operators who ask for them.

use std::sync::LazyLock;

use evalq_core::transcript::{Message, Reply, Stop};
use serde_json::{Value, json};

use super::variable;

/// Longer texts are cut here. The whole of them is in the run's results.
const MAX_TEXT_BYTES: usize = 16 * 1024;

pub fn wanted() -> bool {
    static WANTED: LazyLock<bool> = LazyLock::new(|| {
        variable("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
            .is_some_and(|value| matches!(&*value.to_ascii_lowercase(), "true" | "span_only" | "span_and_event"))
    });
    *WANTED
}

/// Only what follows the model's last turn: the rest is on earlier spans, and a trace stays linear in its turns.
pub fn input(asked: &[Message]) -> String {
    let first_new = asked.iter().rposition(Message::is_generated).map_or(0, |last| last + 1);
    asked[first_new..].iter().map(message).collect::<Value>().to_string()
}

pub fn output(reply: &Reply) -> String {
    json!([{"role": "assistant", "parts": parts(reply), "finish_reason": finish_reason(reply)}]).to_string()
}

pub fn finish_reason(reply: &Reply) -> &'static str {
    match reply.stop {
        Some(Stop::Length | Stop::Context) => "length",
        Some(Stop::Refusal) => "content_filter",
        Some(Stop::Paused) => "paused",
        Some(Stop::Malformed) => "error",
        None if reply.tool_calls.is_empty() => "stop",
        None => "tool_call",
    }
}

pub fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

fn message(message: &Message) -> Value {
    match message {
        Message::System { content } => json!({"role": "system", "parts": [text(content)]}),
        Message::User { content, .. } => json!({"role": "user", "parts": [text(content)]}),
        Message::Assistant(reply) => json!({"role": "assistant", "parts": parts(reply)}),
        Message::Tool(result) => json!({
            "role": "tool",
            "parts": [{"type": "tool_call_response", "id": result.tool_call_id, "response": cut(&result.content)}],
        }),
    }
}

fn parts(reply: &Reply) -> Value {
    let calls = reply
        .tool_calls
        .iter()
        .map(|call| json!({"type": "tool_call", "id": call.id, "name": call.name, "arguments": cut(&call.arguments)}));
    (!reply.content.is_empty()).then(|| text(&reply.content)).into_iter().chain(calls).collect()
}

fn text(content: &str) -> Value {
    json!({"type": "text", "content": cut(content)})
}
