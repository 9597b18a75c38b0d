//! A transcript as a Chat Completions request.

use std::borrow::Cow;

use evalq_core::providers::{Endpoint, Vendor};
use evalq_core::transcript::{Message, Piece, ToolCall, ToolKind};
use serde::Serialize;
use serde_json::{Value, json};

use super::RAW;
use crate::json::Object;
use crate::providers::encoding::{
    Content, DataUrl, NOTHING, body, native_tool, object_or_empty, rename_max_tokens, valid_name,
};
use crate::providers::schema::as_object;
use crate::request::Request;

#[derive(Serialize)]
struct Fields<'a> {
    messages: Vec<Entry<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Value>,
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
enum Entry<'a> {
    System {
        content: &'a str,
    },
    User {
        content: Content<'a, Part<'a>>,
    },
    Assistant {
        content: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        reasoning_content: Option<&'a str>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tool_calls: Vec<Call<'a>>,
    },
    Tool {
        tool_call_id: &'a str,
        content: &'a str,
    },
    #[serde(untagged)]
    Raw {
        #[serde(flatten)]
        fields: &'a Object,
        #[serde(skip_serializing_if = "Option::is_none")]
        reasoning_content: Option<&'a str>,
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Part<'a> {
    Text { text: Cow<'a, str> },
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

pub fn encode(request: &Request, mut settings: Object, endpoint: &Endpoint) -> serde_json::Result<Vec<u8>> {
    rename_max_tokens(&mut settings, &endpoint.max_tokens_field);
    let mut tools = Vec::new();
    for tool in request.tools {
        match &tool.kind {
            ToolKind::Function { description, schema } => {
                let function = json!({"name": tool.name, "description": description, "parameters": as_object(schema)});
                tools.push(json!({"type": "function", "function": function}));
            }
            ToolKind::Native { name, options } if name == "web_search" && !options.contains_key("type") => {
                settings.insert("web_search_options".into(), options.clone().into());
            }
            ToolKind::Native { name, options } => tools.push(native_tool(json!({"type": name}), options)),
        }
    }
    body(settings, Fields { messages: entries(request.messages, endpoint), tools })
}

fn entries<'a>(messages: &'a [Message], endpoint: &Endpoint) -> Vec<Entry<'a>> {
    let mut entries = Vec::with_capacity(messages.len());
    for run in messages.chunk_by(|one, next| one.as_tool_result().and(next.as_tool_result()).is_some()) {
        entries.extend(run.iter().map(|message| entry(message, endpoint)));
        // A tool message takes only text, and nothing may come between the results of one turn.
        let mut parts = Vec::new();
        for result in run.iter().filter_map(Message::as_tool_result).filter(|result| !result.images.is_empty()) {
            let text = format!("Images from the result of `{}` ({}):", result.name, result.tool_call_id).into();
            parts.push(Part::Text { text });
            parts.extend(result.images.iter().map(Piece::Image).map(part));
        }
        entries.extend((!parts.is_empty()).then_some(Entry::User { content: Content::Parts(parts) }));
    }
    entries
}

fn entry<'a>(message: &'a Message, endpoint: &Endpoint) -> Entry<'a> {
    match message {
        Message::System { content } => Entry::System { content },
        Message::User { content, images } => Entry::User { content: Content::new(content, images, part) },
        Message::Assistant(reply) => {
            // DeepSeek rejects an earlier turn without it.
            let reasoning_content = (endpoint.vendor == Some(Vendor::DeepSeek)).then_some("");
            if let Some(fields) = reply.raw.as_ref().and_then(|raw| raw.get(RAW)?.as_object()) {
                let reasoning_content = reasoning_content.filter(|_| !fields.contains_key("reasoning_content"));
                return Entry::Raw { fields, reasoning_content };
            }
            let is_empty = reply.tool_calls.is_empty() && reply.content.trim().is_empty();
            let content = Some(if is_empty { NOTHING } else { &reply.content }).filter(|text| !text.is_empty());
            Entry::Assistant { content, reasoning_content, tool_calls: reply.tool_calls.iter().map(call).collect() }
        }
        Message::Tool(result) => Entry::Tool { tool_call_id: &result.tool_call_id, content: &result.content },
    }
}

fn part(piece: Piece) -> Part {
    match piece {
        Piece::Text(text) => Part::Text { text: text.into() },
        Piece::Image(image) => Part::ImageUrl { image_url: Url { url: DataUrl(image) } },
    }
}

fn call(call: &ToolCall) -> Call<'_> {
    Call {
        id: &call.id,
        function: Invocation { name: valid_name(&call.name), arguments: object_or_empty(&call.arguments) },
    }
}
