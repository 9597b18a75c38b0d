//! A transcript as a Responses request.

use evalq_shared::transcript::{Message, Reply};
use serde::Serialize;
use serde_json::{Value, json};

use super::RAW;
use crate::models::providers::Object;
use crate::models::providers::encoding::{
    DataUrl, Piece, body, native_tool, object_or_empty, pieces, rename_max_tokens, valid_name,
};
use crate::models::providers::loose_json::items;
use crate::models::{Request, ToolDefinition, ToolKind};

#[derive(Serialize)]
struct Fields<'a> {
    input: Vec<Item<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Tool<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item<'a> {
    Message {
        role: &'static str,
        content: &'a str,
    },
    #[serde(rename = "message")]
    MessageWithImages {
        role: &'static str,
        content: Vec<Part<'a>>,
    },
    FunctionCall {
        call_id: &'a str,
        name: &'a str,
        arguments: &'a str,
    },
    FunctionCallOutput {
        call_id: &'a str,
        output: &'a str,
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

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Tool<'a> {
    Function {
        name: &'a str,
        description: &'a str,
        parameters: &'a Value,
        /// Strict mode, this API's default, would make optional parameters required.
        strict: bool,
    },
    #[serde(untagged)]
    Native(Value),
}

pub fn encode(request: &Request, mut settings: Object) -> serde_json::Result<Vec<u8>> {
    rename_max_tokens(&mut settings, "max_output_tokens");
    let mut input = Vec::with_capacity(request.messages.len());
    for message in request.messages {
        match message {
            Message::System { content } => input.push(Item::Message { role: "system", content }),
            Message::User { content, images } if images.is_empty() => {
                input.push(Item::Message { role: "user", content })
            }
            Message::User { content, images } => {
                input.push(Item::MessageWithImages {
                    role: "user",
                    content: pieces(content, images).map(part).collect(),
                });
            }
            Message::Assistant(reply) => push_turn(&mut input, reply),
            Message::Tool(result) => {
                input.push(Item::FunctionCallOutput { call_id: &result.tool_call_id, output: &result.content });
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
        input.push(Item::Message { role: "assistant", content: &reply.content });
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

fn tool(tool: &ToolDefinition) -> Tool<'_> {
    match &tool.kind {
        ToolKind::Function { description, schema } => {
            Tool::Function { name: &tool.name, description, parameters: schema, strict: false }
        }
        ToolKind::Native { name, options } => Tool::Native(native_tool(json!({"type": name}), options)),
    }
}
