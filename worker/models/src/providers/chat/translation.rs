//! Chat Completions at either end of a translated call.

use evalq_core::transcript::{Reply, Stop};
use serde_json::{Value, json};

use super::Chat;
use crate::json::Object;
use crate::providers::translation::{Envelope, Settings, Tools, Translation, field};

impl Translation for Chat {
    fn add_tool(&self, tool: &Value, tools: &mut Tools) -> bool {
        (tool["type"] == "function").then(|| tools.add_function(&tool["function"], "parameters")).is_some()
    }

    fn read_settings(&self, request: &Object) -> Settings {
        let stop = field(request, "stop");
        Settings {
            stop: if stop.is_string() { json!([stop]) } else { stop.clone() },
            schema: field(request, "response_format")["json_schema"].get("schema").cloned(),
            ..Settings::common(request)
        }
    }

    fn write_settings(&self, settings: &Settings) -> Value {
        let format = |schema| json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}});
        let mut written = settings.for_openai(|name| json!({"type": "function", "function": {"name": name}}));
        written["stop"] = settings.stop.clone();
        written["response_format"] = settings.schema.as_ref().map(format).into();
        written
    }

    fn response(&self, reply: &Reply, envelope: &Envelope) -> Value {
        let content = Some(&reply.content).filter(|content| !content.is_empty() || reply.tool_calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content});
        if let Some(reasoning) = &reply.reasoning {
            message["reasoning_content"] = reasoning.as_str().into();
        }
        if !reply.tool_calls.is_empty() {
            let calls = reply.tool_calls.iter().map(|call| {
                let (tool, arguments) = envelope.tools.for_agent(call);
                json!({"id": call.id, "type": "function", "function": {"name": tool.name, "arguments": arguments}})
            });
            message["tool_calls"] = calls.collect();
        }
        let finish_reason = match reply.stop {
            Some(Stop::Length | Stop::Context) => "length",
            Some(Stop::Refusal) => "content_filter",
            _ if reply.tool_calls.is_empty() => "stop",
            _ => "tool_calls",
        };
        let usage = reply.usage.unwrap_or_default();
        json!({
            "id": format!("chatcmpl-{}", envelope.id), "object": "chat.completion", "created": envelope.created,
            "model": envelope.model, "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
            "usage": {
                "prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens, "total_tokens": usage.tokens(),
                "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            },
        })
    }
}
