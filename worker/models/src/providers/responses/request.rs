//! A transcript as a Responses request.

use evalq_core::providers::{Endpoint, Vendor};
use evalq_core::transcript::{Message, Piece, Reply, ToolDefinition, ToolKind};
use serde::Serialize;
use serde_json::{Value, json};

use super::RAW;
use crate::json::{Object, items};
use crate::providers::encoding::{Content, DataUrl, body, native_tool, object_or_empty, rename_max_tokens, valid_name};
use crate::providers::schema::flattened;
use crate::request::Request;

#[derive(Serialize)]
struct Fields<'a> {
    input: Vec<Item<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Value>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item<'a> {
    Message {
        role: &'static str,
        content: Content<'a, Part<'a>>,
    },
    FunctionCall {
        call_id: &'a str,
        name: &'a str,
        arguments: &'a str,
    },
    FunctionCallOutput {
        call_id: &'a str,
        output: Content<'a, Part<'a>>,
    },
    #[serde(untagged)]
    Raw(&'a Value),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    InputText { text: &'a str },
    InputImage { image_url: DataUrl<'a>, detail: &'static str },
}

pub fn encode(request: &Request, mut settings: Object, endpoint: &Endpoint) -> serde_json::Result<Vec<u8>> {
    rename_max_tokens(&mut settings, "max_output_tokens");
    // Without it, a server that stores nothing may send reasoning that cannot go back. OpenAI includes it unasked.
    if endpoint.vendor != Some(Vendor::OpenAi) && settings.get("store").is_some_and(|store| *store == false) {
        settings.entry("include").or_insert(json!(["reasoning.encrypted_content"]));
    }
    let mut input = Vec::with_capacity(request.messages.len());
    for message in request.messages {
        match message {
            Message::System { content } => {
                input.push(Item::Message { role: "system", content: Content::Text(content) })
            }
            Message::User { content, images } => {
                input.push(Item::Message { role: "user", content: Content::new(content, images, part) });
            }
            Message::Assistant(reply) => push_turn(&mut input, reply),
            Message::Tool(result) => {
                input.push(Item::FunctionCallOutput {
                    call_id: &result.tool_call_id,
                    output: Content::new(&result.content, &result.images, part),
                });
            }
        }
    }
    body(settings, Fields { input, tools: request.tools.iter().map(tool).collect() })
}

fn push_turn<'a>(input: &mut Vec<Item<'a>>, reply: &'a Reply) {
    if let Some(raw) = reply.raw.as_ref().and_then(|raw| raw.get(RAW)) {
        // Reasoning that was cut off before anything followed it is rejected when it comes back.
        let raw = items(raw).as_slice();
        let end = raw.iter().rposition(|item| item["type"] != "reasoning").map_or(0, |last| last + 1);
        return input.extend(raw[..end].iter().map(Item::Raw));
    }
    if !reply.content.is_empty() || reply.tool_calls.is_empty() {
        input.push(Item::Message { role: "assistant", content: Content::Text(&reply.content) });
    }
    input.extend(reply.tool_calls.iter().map(|call| Item::FunctionCall {
        call_id: &call.id,
        name: valid_name(&call.name),
        arguments: object_or_empty(&call.arguments),
    }));
}

fn part(piece: Piece) -> Part {
    match piece {
        Piece::Text(text) => Part::InputText { text },
        Piece::Image(image) => Part::InputImage { image_url: DataUrl(image), detail: "auto" },
    }
}

fn tool(tool: &ToolDefinition) -> Value {
    match &tool.kind {
        ToolKind::Function { description, schema } => {
            let (name, schema) = (&tool.name, flattened(schema));
            // Strict mode, this API's default, would make optional parameters required.
            json!({"type": "function", "name": name, "description": description, "parameters": schema, "strict": false})
        }
        ToolKind::Native { name, options } => native_tool(json!({"type": name}), options),
    }
}
