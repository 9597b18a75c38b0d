//! The Responses API as a command-line agent sees it.

use evalq_core::transcript::Message;
use serde_json::{Value, json};

use super::{Responses, turn};
use crate::json::{Object, content_text, items, set, text};
use crate::providers::proxy::{Proxy, named_events, tool_result, user_message};

impl Proxy for Responses {
    fn fields(&self) -> &'static [&'static str] {
        &["input", "instructions", "max_output_tokens", "include", "reasoning", "text", "truncation", "max_tool_calls"]
    }

    fn transcript(&self, request: &Object) -> Vec<Message> {
        let instructions =
            request.get("instructions").map(|content| Message::System { content: content_text(content) });
        let mut messages = Vec::from_iter(instructions);
        let input = request.get("input").unwrap_or(&Value::Null);
        messages.extend(input.as_str().map(Message::user));

        let is_models = |item: &Value| match item["role"].as_str() {
            Some(role) => role == "assistant",
            None => !text(&item["type"]).ends_with("_output"),
        };
        for run in items(input).as_slice().chunk_by(|one, next| is_models(one) && is_models(next)) {
            let item = &run[0];
            messages.push(match text(&item["role"]) {
                _ if is_models(item) => Message::Assistant(turn(run, false)),
                "system" | "developer" => Message::System { content: content_text(&item["content"]) },
                "" => Message::Tool(tool_result(&item["call_id"], &item["output"])),
                _ => user_message(&item["content"]),
            });
        }
        messages
    }

    fn stream(&self, response: &Value) -> String {
        let mut opening = emptied(response, "output", json!([]));
        set(&mut opening, "status", "in_progress");
        let mut events = vec![json!({"type": "response.created", "response": opening})];
        for (index, item) in items(&response["output"]).enumerate() {
            events.extend(item_events(item).into_iter().map(|mut event| {
                set(&mut event, "output_index", index);
                set(&mut event, "item_id", item["id"].clone());
                event
            }));
        }
        let closing = if response["status"] == "incomplete" { "response.incomplete" } else { "response.completed" };
        events.push(json!({"type": closing, "response": response}));
        for (number, event) in events.iter_mut().enumerate() {
            set(event, "sequence_number", number);
        }
        named_events(events)
    }
}

fn item_events(item: &Value) -> Vec<Value> {
    let (opening, middle) = match text(&item["type"]) {
        "message" => {
            (emptied(item, "content", json!([])), items(&item["content"]).enumerate().flat_map(part_events).collect())
        }
        "function_call" => {
            let (name, arguments) = (&item["name"], &item["arguments"]);
            let delta = json!({"type": "response.function_call_arguments.delta", "delta": arguments});
            let done = json!({"type": "response.function_call_arguments.done", "name": name, "arguments": arguments});
            (emptied(item, "arguments", json!("")), vec![delta, done])
        }
        _ => (item.clone(), Vec::new()),
    };
    let added = json!({"type": "response.output_item.added", "item": opening});
    [vec![added], middle, vec![json!({"type": "response.output_item.done", "item": item})]].concat()
}

fn part_events((index, part): (usize, &Value)) -> [Value; 4] {
    let (kind, field) = if part["type"] == "refusal" { ("refusal", "refusal") } else { ("output_text", "text") };
    [
        json!({"type": "response.content_part.added", "part": emptied(part, field, json!(""))}),
        json!({"type": format!("response.{kind}.delta"), "delta": part[field], "logprobs": []}),
        json!({"type": format!("response.{kind}.done"), field: part[field], "logprobs": []}),
        json!({"type": "response.content_part.done", "part": part}),
    ]
    .map(|mut event| {
        set(&mut event, "content_index", index);
        event
    })
}

fn emptied(whole: &Value, field: &str, empty: Value) -> Value {
    let mut opening = whole.clone();
    set(&mut opening, field, empty);
    opening
}
