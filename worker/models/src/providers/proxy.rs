//! What the APIs share when evalq is their server, and a command-line agent their client.

use evalq_core::transcript::{Image, Message, ToolResult};
use serde_json::Value;

use crate::json::{Object, items, text};

/// The server's side of an API, which a command-line agent talks to.
pub trait Proxy: Sync {
    /// The request fields of this API alone that ask for nothing but generation.
    fn fields(&self) -> &'static [&'static str];

    fn transcript(&self, request: &Object) -> Vec<Message>;

    fn json(&self, response: &Value) -> String {
        response.to_string()
    }

    /// A whole response as server-sent events.
    fn stream(&self, response: &Value) -> String;
}

pub fn user_message(content: &Value) -> Message {
    let (content, images) = text_and_images(content);
    Message::User { content, images }
}

/// A tool's result as an agent sent it, which is without the tool's name.
pub fn tool_result(id: &Value, content: &Value) -> ToolResult {
    let (content, images) = text_and_images(content);
    ToolResult { tool_call_id: text(id).into(), content, images, ..ToolResult::default() }
}

/// Content in any of the APIs, with its inline images.
fn text_and_images(content: &Value) -> (String, Vec<Image>) {
    let (mut all, mut images) = (text(content).to_owned(), Vec::new());
    for part in items(content) {
        let url = part["image_url"].as_str().or(part["image_url"]["url"].as_str());
        let inline = (url.and_then(|url| url.strip_prefix("data:")?.split_once(";base64,")))
            .or(part["source"]["media_type"].as_str().zip(part["source"]["data"].as_str()))
            .filter(|(media_type, _)| media_type.starts_with("image/"));
        images.extend(inline.map(|(kind, data)| Image { media_type: kind.into(), data: data.into(), at: all.len() }));
        all.push_str(text(&part["text"]));
    }
    (all, images)
}

/// Events that are named by their `type`, as a stream.
pub fn named_events(events: impl IntoIterator<Item = Value>) -> String {
    events.into_iter().map(|event| format!("event: {}\ndata: {event}\n\n", text(&event["type"]))).collect()
}
