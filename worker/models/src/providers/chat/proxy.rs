//! Chat Completions as a command-line agent sees it.

use evalq_core::transcript::Message;
use serde_json::{Value, json};

use super::{Chat, turn};
use crate::json::{Object, content_text, items, items_mut, set, text};
use crate::providers::proxy::{Proxy, tool_result, user_message};

impl Proxy for Chat {
    fn fields(&self) -> &'static [&'static str] {
        &[
            "messages",
            "max_tokens",
            "max_completion_tokens",
            "stop",
            "seed",
            "frequency_penalty",
            "presence_penalty",
            "repetition_penalty",
            "logit_bias",
            "logprobs",
            "response_format",
            "reasoning",
            "reasoning_effort",
            "thinking",
            "verbosity",
            "enable_thinking",
            "include_reasoning",
            "prediction",
            "usage",
        ]
    }

    fn transcript(&self, request: &Object) -> Vec<Message> {
        let mut messages = Vec::new();
        for message in request.get("messages").into_iter().flat_map(items) {
            let content = &message["content"];
            messages.push(match text(&message["role"]) {
                "system" | "developer" => Message::System { content: content_text(content) },
                "assistant" => Message::Assistant(turn(message)),
                "tool" => Message::Tool(tool_result(&message["tool_call_id"], content)),
                _ => user_message(content),
            });
        }
        messages
    }

    fn stream(&self, response: &Value) -> String {
        let choice = &response["choices"][0];
        let mut delta = choice["message"].clone();
        for (index, call) in items_mut(delta.get_mut("tool_calls")).enumerate() {
            set(call, "index", index);
        }
        let chunk = |choice: Value, usage: &Value| {
            let (id, created, model) = (&response["id"], &response["created"], &response["model"]);
            let object = "chat.completion.chunk";
            json!({"id": id, "object": object, "created": created, "model": model, "choices": [choice], "usage": usage})
        };
        let first = json!({"index": 0, "delta": delta, "logprobs": choice["logprobs"], "finish_reason": null});
        let last =
            json!({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"].as_str().unwrap_or("stop")});
        format!("data: {}\n\ndata: {}\n\ndata: [DONE]\n\n", chunk(first, &Value::Null), chunk(last, &response["usage"]))
    }
}
