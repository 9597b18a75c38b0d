//! A transcript as a Chat Completions request.

use evalq_shared::transcript::{Message, ToolCall};
use serde::Serialize;
use serde_json::{Value, json};

use super::RAW;
use crate::models::providers::Object;
use crate::models::providers::encoding::{
    DataUrl, NOTHING, Piece, body, native_tool, object_or_empty, pieces, rename_max_tokens, valid_name,
};
use crate::models::{Request, ToolKind};

#[derive(Serialize)]
struct Fields<'a> {
    messages: Vec<Entry<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Tool<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum Entry<'a> {
    System {
        content: &'a str,
    },
    User {
        content: &'a str,
    },
    #[serde(rename = "user")]
    UserWithImages {
        content: Vec<Part<'a>>,
    },
    Assistant {
        content: Option<&'a str>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Call<'a>>,
    },
    Tool {
        tool_call_id: &'a str,
        content: &'a str,
    },
    #[serde(untagged)]
    Raw(&'a Value),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    Text { text: &'a str },
    ImageUrl { image_url: Url<'a> },
}

#[derive(Serialize)]
struct Url<'a> {
    url: DataUrl<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "function")]
struct Call<'a> {
    id: &'a str,
    function: Invocation<'a>,
}

#[derive(Serialize)]
struct Invocation<'a> {
    name: &'a str,
    arguments: &'a str,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Tool<'a> {
    Function {
        function: Signature<'a>,
    },
    #[serde(untagged)]
    Native(Value),
}

#[derive(Serialize)]
struct Signature<'a> {
    name: &'a str,
    description: &'a str,
    parameters: &'a Value,
}

pub fn encode(request: &Request, mut settings: Object, max_tokens_field: &str) -> serde_json::Result<Vec<u8>> {
    rename_max_tokens(&mut settings, max_tokens_field);
    let mut tools = Vec::new();
    for tool in request.tools {
        match &tool.kind {
            ToolKind::Function { description, schema } => {
                tools
                    .push(Tool::Function { function: Signature { name: &tool.name, description, parameters: schema } });
            }
            ToolKind::Native { name, options } if name == "web_search" && !options.contains_key("type") => {
                settings.insert("web_search_options".into(), options.clone().into());
            }
            ToolKind::Native { name, options } => tools.push(Tool::Native(native_tool(json!({"type": name}), options))),
        }
    }
    body(settings, Fields { messages: request.messages.iter().map(entry).collect(), tools })
}

fn entry(message: &Message) -> Entry<'_> {
    match message {
        Message::System { content } => Entry::System { content },
        Message::User { content, images } if images.is_empty() => Entry::User { content },
        Message::User { content, images } => {
            Entry::UserWithImages { content: pieces(content, images).map(part).collect() }
        }
        Message::Assistant(reply) => match reply.raw.as_ref().and_then(|raw| raw.get(RAW)) {
            Some(raw) => Entry::Raw(raw),
            None if reply.tool_calls.is_empty() && reply.content.trim().is_empty() => {
                Entry::Assistant { content: Some(NOTHING), tool_calls: Vec::new() }
            }
            None => Entry::Assistant {
                content: (!reply.content.is_empty()).then_some(&reply.content),
                tool_calls: reply.tool_calls.iter().map(call).collect(),
            },
        },
        Message::Tool(result) => Entry::Tool { tool_call_id: &result.tool_call_id, content: &result.content },
    }
}

fn part(piece: Piece) -> Part {
    match piece {
        Piece::Text(text) => Part::Text { text },
        Piece::Image(image) => Part::ImageUrl { image_url: Url { url: DataUrl(image) } },
    }
}

fn call(call: &ToolCall) -> Call<'_> {
    Call {
        id: &call.id,
        function: Invocation { name: valid_name(&call.name), arguments: object_or_empty(&call.arguments) },
    }
}
