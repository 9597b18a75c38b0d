//! A transcript as a Messages request.

use evalq_core::transcript::{Message, Piece, Reply, ToolDefinition, ToolKind};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::RAW;
use crate::json::{Object, items, paragraphs, text};
use crate::providers::encoding::{Content, NOTHING, body, native_tool, object_or_empty, pieces, valid_name};
use crate::providers::schema::flattened;
use crate::request::Request;

/// Hosted tools are asked for by version. These are the ones that every current model takes.
const NATIVE_VERSIONS: [(&str, &str); 3] = [
    ("web_search", "web_search_20250305"),
    ("web_fetch", "web_fetch_20250910"),
    ("code_execution", "code_execution_20250825"),
];

#[derive(Serialize)]
struct Fields<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    system: Option<String>,
    messages: Vec<Entry<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Value>,
}

#[derive(Serialize)]
struct Entry<'a> {
    role: &'static str,
    content: Vec<Block<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    Text {
        text: &'a str,
    },
    Image {
        source: Source<'a>,
    },
    ToolUse {
        id: &'a str,
        name: &'a str,
        input: &'a RawValue,
    },
    ToolResult {
        tool_use_id: &'a str,
        content: Content<'a, Block<'a>>,
        is_error: bool,
    },
    #[serde(untagged)]
    Raw(&'a Value),
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "base64")]
struct Source<'a> {
    media_type: &'a str,
    data: &'a str,
}

pub fn encode(request: &Request, mut settings: Object) -> serde_json::Result<Vec<u8>> {
    let last_turn = request.messages.iter().rev().find_map(Message::as_reply);
    if let Some(container) = last_turn.and_then(|reply| reply.raw.as_ref()?.get("container")) {
        settings.entry("container").or_insert_with(|| container.clone());
    }
    // Writing to the cache costs extra, which pays only in a conversation that goes on.
    if !request.tools.is_empty() || request.messages.iter().any(Message::is_generated) {
        settings.entry("cache_control").or_insert(json!({"type": "ephemeral"}));
    }

    let (mut system, mut messages) = (Vec::new(), Vec::<Entry>::new());
    for message in request.messages {
        let (role, mut content) = match message {
            Message::System { content } => {
                system.extend(Some(content.as_str()).filter(|text| !text.trim().is_empty()));
                continue;
            }
            Message::User { content, images } => ("user", pieces(content, images).map(block).collect()),
            Message::Assistant(reply) => ("assistant", turn(reply)?),
            Message::Tool(result) => {
                let text = if result.content.trim().is_empty() { "" } else { &result.content };
                let (content, is_error) =
                    (Content::new(text, &result.images, block), result.error.is_some() && !text.is_empty());
                ("user", vec![Block::ToolResult { tool_use_id: &result.tool_call_id, content, is_error }])
            }
        };
        if content.is_empty() {
            content.push(Block::Text { text: NOTHING });
        }
        match messages.last_mut() {
            // The results of parallel calls belong in one message.
            Some(last) if role == "user" && last.role == role => last.content.extend(content),
            _ => messages.push(Entry { role, content }),
        }
    }
    let tools = request.tools.iter().map(tool).collect();
    body(settings, Fields { system: paragraphs(system.into_iter()), messages, tools })
}

fn turn(reply: &Reply) -> serde_json::Result<Vec<Block<'_>>> {
    if let Some(raw) = reply.raw.as_ref().and_then(|raw| raw.get(RAW)) {
        return raw_turn(raw);
    }
    let calls = reply.tool_calls.iter().map(|call| tool_use(&call.id, &call.name, &call.arguments));
    pieces(&reply.content, &[]).map(block).map(Ok).chain(calls).collect()
}

/// The API writes, but does not accept, blank text, thinking that was cut off unsigned, and a turn that ends in thinking.
fn raw_turn(raw: &Value) -> serde_json::Result<Vec<Block<'_>>> {
    let is_blank = |block: &Value| block["type"] == "text" && text(&block["text"]).trim().is_empty();
    let mut kept: Vec<&Value> = items(raw).filter(|block| !is_blank(block)).collect();
    kept.pop_if(|last| last["type"] == "thinking" && text(&last["signature"]).is_empty());
    let ends_in_thinking = kept.last().is_some_and(|last| text(&last["type"]).ends_with("thinking"));
    kept.into_iter().map(raw_block).chain(ends_in_thinking.then_some(Ok(Block::Text { text: NOTHING }))).collect()
}

fn raw_block(block: &Value) -> serde_json::Result<Block<'_>> {
    if block["type"] == "tool_use" && !block["input"].is_object() {
        return tool_use(text(&block["id"]), text(&block["name"]), text(&block["input"]));
    }
    Ok(Block::Raw(block))
}

fn tool_use<'a>(id: &'a str, name: &'a str, arguments: &'a str) -> serde_json::Result<Block<'a>> {
    Ok(Block::ToolUse { id, name: valid_name(name), input: serde_json::from_str(object_or_empty(arguments))? })
}

fn block(piece: Piece) -> Block {
    match piece {
        Piece::Text(text) => Block::Text { text },
        Piece::Image(image) => Block::Image { source: Source { media_type: &image.media_type, data: &image.data } },
    }
}

fn tool(tool: &ToolDefinition) -> Value {
    match &tool.kind {
        ToolKind::Function { description, schema } => {
            json!({"name": tool.name, "description": description, "input_schema": flattened(schema)})
        }
        ToolKind::Native { name, options } => {
            let version = NATIVE_VERSIONS.iter().find(|known| known.0 == name).map_or(name.as_str(), |known| known.1);
            native_tool(json!({"type": version, "name": name}), options)
        }
    }
}
