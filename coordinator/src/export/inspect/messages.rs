//! Messages, tool calls, scores and usage in Inspect's shapes.

use evalq_core::transcript::{Image, Message, Piece, Reply, Stop, ToolCall, ToolResult, Usage};
use evalq_core::trial::Score;
use serde_json::{Map, Value, json};

use super::without_nulls;

/// `place` is the message's position in its transcript. The viewer tells messages apart by id.
pub fn message(place: usize, message: &Message) -> Value {
    let mut converted = match message {
        Message::System { content } => json!({"role": "system", "content": content}),
        Message::User { content, images } => json!({"role": "user", "content": with_images(content, images)}),
        Message::Assistant(reply) => assistant(reply),
        Message::Tool(result) => without_nulls(json!({
            "role": "tool",
            "content": with_images(&result.content, &result.images),
            "tool_call_id": result.tool_call_id,
            "function": result.name,
            "error": tool_error(result),
            "metadata": tool_metadata(result),
        })),
    };
    converted["id"] = message_id(place).into();
    converted
}

pub fn message_id(place: usize) -> String {
    format!("message-{place}")
}

fn with_images(text: &str, images: &[Image]) -> Value {
    if images.is_empty() {
        return text.into();
    }
    let part = |piece| match piece {
        Piece::Text(text) => json!({"type": "text", "text": text}),
        Piece::Image(image) => {
            json!({"type": "image", "image": format!("data:{};base64,{}", image.media_type, image.data)})
        }
    };
    Piece::all(text, images).map(part).collect()
}

fn assistant(reply: &Reply) -> Value {
    let content = match &reply.reasoning {
        Some(reasoning) => {
            json!([{"type": "reasoning", "reasoning": reasoning}, {"type": "text", "text": reply.content}])
        }
        None => json!(reply.content),
    };
    let calls: Vec<_> = reply.tool_calls.iter().map(tool_call).collect();
    without_nulls(json!({"role": "assistant", "content": content, "tool_calls": (!calls.is_empty()).then_some(calls)}))
}

fn tool_call(call: &ToolCall) -> Value {
    let (arguments, parse_error) = arguments(call);
    without_nulls(json!({
        "type": "function",
        "id": call.id,
        "function": call.name,
        "arguments": arguments,
        "parse_error": parse_error,
    }))
}

/// Inspect takes only an object. Anything else is kept as text under `raw`, with the reason.
pub fn arguments(call: &ToolCall) -> (Value, Option<String>) {
    match serde_json::from_str::<Map<_, _>>(&call.arguments) {
        Ok(arguments) => (arguments.into(), None),
        Err(_) if call.arguments.trim().is_empty() => (json!({}), None),
        Err(error) => (json!({"raw": call.arguments}), Some(error.to_string())),
    }
}

/// The viewer shows this in place of the result, so it holds all that the model was shown.
pub fn tool_error(result: &ToolResult) -> Option<Value> {
    let error = result.error.as_ref()?;
    Some(json!({"type": "unknown", "message": if result.content.is_empty() { error } else { &result.content }}))
}

/// What Inspect has no field for.
pub fn tool_metadata(result: &ToolResult) -> Option<Value> {
    let ToolResult { error, flags, monitor, .. } = result;
    let flags = (!flags.is_empty()).then_some(flags);
    (error.is_some() || flags.is_some() || monitor.is_some())
        .then(|| without_nulls(json!({"error": error, "flags": flags, "monitor": monitor})))
}

pub fn model_output(model: &str, place: usize, reply: &Reply) -> Value {
    let stop_reason = match reply.stop {
        Some(Stop::Length) => "max_tokens",
        Some(Stop::Context) => "model_length",
        Some(Stop::Refusal) => "content_filter",
        Some(Stop::Paused | Stop::Malformed) => "unknown",
        None if reply.tool_calls.is_empty() => "stop",
        None => "tool_calls",
    };
    let mut message = assistant(reply);
    message["id"] = message_id(place).into();
    without_nulls(json!({
        "model": model,
        "choices": [{"message": message, "stop_reason": stop_reason}],
        "completion": reply.content,
        "usage": reply.usage.as_ref().map(usage),
        "time": reply.seconds,
    }))
}

/// Inspect's `input_tokens` leaves out the cached ones.
pub fn usage(usage: &Usage) -> Value {
    let some = |count: u64| (count > 0).then_some(count);
    without_nulls(json!({
        "input_tokens": usage.uncached_tokens(),
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.tokens(),
        "input_tokens_cache_read": some(usage.cache_read_tokens),
        "input_tokens_cache_write": some(usage.cache_write_tokens),
        "reasoning_tokens": some(usage.reasoning_tokens),
        "total_cost": usage.cost,
    }))
}

/// `None` when it is unscored.
pub fn score(score: &Score) -> Option<Value> {
    Some(without_nulls(json!({
        "value": score.value?,
        "answer": score.answer,
        "explanation": score.explanation,
        "metadata": score.cause.map(|cause| json!({"cause": cause})),
    })))
}

pub fn error(message: &str) -> Value {
    json!({"message": message, "traceback": message, "traceback_ansi": message})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tools_image_stands_at_its_place_in_the_text() {
        let images = vec![Image { media_type: "image/png".into(), data: "AAAA".into(), at: 3 }];
        let result = ToolResult { content: "see".into(), images, ..ToolResult::default() };
        let parts = json!([{"type": "text", "text": "see"}, {"type": "image", "image": "data:image/png;base64,AAAA"}]);
        assert_eq!(message(0, &Message::Tool(result))["content"], parts);
    }
}
