//! A transcript as a Messages request.

use evalq_shared::transcript::{Message, Reply};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::RAW;
use crate::models::providers::Object;
use crate::models::providers::encoding::{NOTHING, Piece, body, native_tool, object_or_empty, pieces, valid_name};
use crate::models::providers::loose_json::{count, items, paragraphs, text};
use crate::models::{Request, ToolDefinition, ToolKind};

/// The API requires a limit, which thinking counts towards. A low one would cut off right answers.
const DEFAULT_MAX_TOKENS: u64 = 32_000;
/// The least that the default leaves beside a thinking budget.
const ROOM_TO_ANSWER: u64 = 16_384;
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
    tools: Vec<Tool<'a>>,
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
        content: &'a str,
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

#[derive(Serialize)]
#[serde(untagged)]
enum Tool<'a> {
    Function { name: &'a str, description: &'a str, input_schema: &'a Value },
    Native(Value),
}

pub fn encode(request: &Request, mut settings: Object) -> serde_json::Result<Vec<u8>> {
    let thinking = settings.get("thinking").map_or(0, |thinking| count(&thinking["budget_tokens"]));
    settings.entry("max_tokens").or_insert(DEFAULT_MAX_TOKENS.max(thinking.saturating_add(ROOM_TO_ANSWER)).into());
    // Writing to the cache costs extra, which pays only in a conversation that goes on.
    let is_generated = |message: &Message| matches!(message, Message::Assistant(Reply { usage: Some(_), .. }));
    if !request.tools.is_empty() || request.messages.iter().any(is_generated) {
        settings.entry("cache_control").or_insert(json!({"type": "ephemeral"}));
    }

    let (mut system, mut messages) = (Vec::new(), Vec::<Entry>::new());
    for message in request.messages {
        let (role, mut content) = match message {
            Message::System { content } => {
                system.push(content.as_str());
                continue;
            }
            Message::User { content, images } => ("user", pieces(content, images).map(block).collect()),
            Message::Assistant(reply) => ("assistant", turn(reply)?),
            Message::Tool(result) => {
                let is_error = result.error.is_some() && !result.content.is_empty();
                (
                    "user",
                    vec![Block::ToolResult { tool_use_id: &result.tool_call_id, content: &result.content, is_error }],
                )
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
        return items(raw).map(raw_block).collect();
    }
    let calls = reply.tool_calls.iter().map(|call| tool_use(&call.id, &call.name, &call.arguments));
    pieces(&reply.content, &[]).map(block).map(Ok).chain(calls).collect()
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

fn tool(tool: &ToolDefinition) -> Tool<'_> {
    match &tool.kind {
        ToolKind::Function { description, schema } => {
            Tool::Function { name: &tool.name, description, input_schema: schema }
        }
        ToolKind::Native { name, options } => {
            let version = NATIVE_VERSIONS.iter().find(|known| known.0 == name).map_or(name.as_str(), |known| known.1);
            Tool::Native(native_tool(json!({"type": version, "name": name}), options))
        }
    }
}
