//! The Messages API at either end of a translated call.

use evalq_core::transcript::{Reply, Stop};
use serde_json::{Value, json};

use super::{Anthropic, input};
use crate::json::Object;
use crate::providers::translation::{Envelope, Settings, ToolChoice, Tools, Translation, field};

impl Translation for Anthropic {
    fn add_tool(&self, tool: &Value, tools: &mut Tools) -> bool {
        tool["input_schema"].is_object().then(|| tools.add_function(tool, "input_schema")).is_some()
    }

    fn read_settings(&self, request: &Object) -> Settings {
        let formats = [&field(request, "output_config")["format"], field(request, "output_format")];
        Settings {
            stop: field(request, "stop_sequences").clone(),
            schema: formats.into_iter().find_map(|format| format.get("schema")).cloned(),
            ..Settings::common(request)
        }
    }

    fn write_settings(&self, settings: &Settings) -> Value {
        let mut choice = match &settings.tool_choice {
            ToolChoice::Auto if !settings.one_call_at_a_time => Value::Null,
            ToolChoice::Auto => json!({"type": "auto"}),
            ToolChoice::None => json!({"type": "none"}),
            ToolChoice::Any => json!({"type": "any"}),
            ToolChoice::Named(name) => json!({"type": "tool", "name": name}),
        };
        if settings.one_call_at_a_time && settings.tool_choice != ToolChoice::None {
            choice["disable_parallel_tool_use"] = true.into();
        }
        let format =
            settings.schema.as_ref().map(|schema| json!({"format": {"type": "json_schema", "schema": schema}}));
        json!({
            "temperature": settings.temperature, "top_p": settings.top_p, "stop_sequences": settings.stop,
            "tool_choice": choice, "output_config": format,
        })
    }

    fn response(&self, reply: &Reply, envelope: &Envelope) -> Value {
        // Clients drop thinking that has no signature. This one never reaches a server.
        let thinking = |thinking| json!({"type": "thinking", "thinking": thinking, "signature": "evalq"});
        let mut content = Vec::from_iter(reply.reasoning.as_ref().map(thinking));
        content.extend((!reply.content.trim().is_empty()).then(|| json!({"type": "text", "text": reply.content})));
        content.extend(reply.tool_calls.iter().map(|call| {
            let (tool, arguments) = envelope.tools.for_agent(call);
            json!({"type": "tool_use", "id": call.id, "name": tool.name, "input": input::exact(&arguments)})
        }));
        let stop_reason = match reply.stop {
            Some(Stop::Length) => "max_tokens",
            Some(Stop::Context) => "model_context_window_exceeded",
            Some(Stop::Refusal) => "refusal",
            _ if reply.tool_calls.is_empty() => "end_turn",
            _ => "tool_use",
        };
        let usage = reply.usage.unwrap_or_default();
        json!({
            "id": format!("msg_{}", envelope.id), "type": "message", "role": "assistant", "model": envelope.model,
            "content": content, "stop_reason": stop_reason, "stop_sequence": null,
            "usage": {
                "input_tokens": usage.uncached_tokens(), "output_tokens": usage.output_tokens,
                "cache_read_input_tokens": usage.cache_read_tokens, "cache_creation_input_tokens": usage.cache_write_tokens,
                "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
            },
        })
    }
}
