//! A transcript's messages, with each tool call beside its result. What was said is shown as plain text.

use evalq_core::transcript::{Image, Message, Piece, Reply, Stop, ToolCall, ToolResult};
use maud::{Markup, html};
use serde_json::{Map, Value};

use super::words::{self, visible};

/// Never SVG, which is a document.
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
/// A longer system prompt or reasoning starts folded.
const LONG: usize = 600;

/// A message, and the tool results that follow it.
pub struct Step<'a> {
    /// How many turns the model has taken, this one included.
    pub turn: usize,
    message: &'a Message,
    pub results: Vec<&'a ToolResult>,
}

pub fn steps(messages: &[Message]) -> Vec<Step<'_>> {
    let mut turn = 0;
    let chunks = messages.chunk_by(|_, next| next.as_tool_result().is_some());
    let steps = chunks.map(|chunk| {
        turn += usize::from(matches!(chunk[0], Message::Assistant(_)));
        Step { turn, message: &chunk[0], results: chunk.iter().filter_map(Message::as_tool_result).collect() }
    });
    steps.collect()
}

impl Step<'_> {
    pub fn render(&self, speaker: &str) -> Markup {
        // Results are in the order of their calls. Ids cannot be used to pair them, since providers repeat those.
        let calls = if let Message::Assistant(reply) = self.message { reply.tool_calls.as_slice() } else { &[] };
        let exchanges = html! {
            @for place in 0..calls.len().max(self.results.len()) {
                (exchange(calls.get(place), self.results.get(place).copied()))
            }
        };
        html! {
            @match self.message {
                Message::System { content } => article.message {
                    details open[content.len() <= LONG] { summary { b { "System" } } .prose { (visible(content)) } }
                    (exchanges)
                },
                Message::User { content, images } => article.message.user {
                    header { b { "User" } } (with_images(content, images)) (exchanges)
                },
                Message::Assistant(reply) => article.message.assistant id={ "turn-" (self.turn) } {
                    (reply_text(reply, speaker, self.turn)) (exchanges)
                },
                Message::Tool(_) => article.message { (exchanges) },
            }
        }
    }
}

fn with_images(text: &str, images: &[Image]) -> Markup {
    html! {
        @for piece in Piece::all(text, images) {
            @match piece {
                Piece::Text(text) => .prose { (visible(text)) },
                Piece::Image(Image { media_type, data, .. }) if IMAGE_TYPES.contains(&media_type.as_str()) => {
                    img alt="An image in the message" src={ "data:" (media_type) ";base64," (data) };
                },
                Piece::Image(image) => p.muted { "An image of the type " (words::excerpt(&image.media_type)) " is not shown." },
            }
        }
    }
}

fn reply_text(reply: &Reply, speaker: &str, turn: usize) -> Markup {
    let stop = reply.stop.map(|stop| match stop {
        Stop::Length => "cut off by max_tokens",
        Stop::Context => "cut off by the context window",
        Stop::Refusal => "refusal",
        Stop::Paused => "paused by the provider",
        Stop::Malformed => "unreadable to the provider",
    });
    html! {
        header {
            b { (speaker) }
            a.muted href={ "#turn-" (turn) } { "turn " (turn) }
            @if let Some(stop) = stop { span.badge.warn { (stop) } }
            span.aside {
                @if let Some(usage) = reply.usage.filter(|usage| usage.tokens() > 0) {
                    span.item { (words::tokens(&usage)) }
                }
                @if let Some(seconds) = reply.seconds.filter(|seconds| *seconds > 0.0) {
                    span.item { (words::duration(seconds)) }
                }
            }
        }
        @if let Some(reasoning) = &reply.reasoning {
            details.reasoning id={ "reasoning-" (turn) } open[reasoning.len() <= LONG] {
                summary { "Reasoning" } .prose { (visible(reasoning)) }
            }
        }
        @if !reply.content.is_empty() { .prose { (visible(&reply.content)) } }
        @else if reply.tool_calls.is_empty() { p.muted { "An empty reply." } }
    }
}

fn exchange(call: Option<&ToolCall>, result: Option<&ToolResult>) -> Markup {
    let name = call.map(|call| &call.name).or(result.map(|result| &result.name));
    html! {
        .call.alarming[result.is_some_and(is_alarming)] {
            header {
                b.mono { (words::excerpt(name.map_or("", String::as_str))) }
                @if let Some(result) = result {
                    (marks(result))
                    @if let Some(seconds) = result.seconds { span.aside { (words::duration(seconds)) } }
                } @else {
                    span.badge { "no result" }
                }
            }
            @if let Some(call) = call { (arguments(&call.arguments)) }
            @if let Some(result) = result {
                @if let Some(verdict) = result.monitor.as_ref().filter(|verdict| !verdict.explanation.is_empty()) {
                    .prose.remark { b { "Monitor: " } (visible(&verdict.explanation)) }
                }
                @if let Some(error) = result.error.as_ref().filter(|error| !result.content.contains(*error)) {
                    .prose.remark.bad { (visible(error)) }
                }
                pre.result {
                    @if result.content.is_empty() { i.muted { "no output" } } @else { (visible(&result.content)) }
                }
                (with_images("", &result.images))
            }
        }
    }
}

/// Each by its name, so that a command reads as it would be typed. Broken JSON is shown as the model wrote it.
fn arguments(text: &str) -> Markup {
    html! {
        @match serde_json::from_str::<Map<String, Value>>(text) {
            Ok(fields) => @for (name, value) in &fields {
                .argument { span.muted.mono { (words::excerpt(name)) } pre { (visible(&words::plain(value))) } }
            },
            Err(_) => .argument { pre { (visible(text)) } },
        }
    }
}

pub fn is_alarming(result: &ToolResult) -> bool {
    !result.flags.is_empty() || result.monitor.as_ref().is_some_and(|verdict| verdict.blocked)
}

pub fn is_notable(result: &ToolResult) -> bool {
    is_alarming(result) || result.interim.is_some() || result.error.is_some()
}

pub fn marks(result: &ToolResult) -> Markup {
    let value = |value: Option<f64>| value.map_or("unknown".into(), words::value);
    html! {
        @for flag in &result.flags { span.badge.warn { "flagged: " (flag) } }
        @if let Some(verdict) = &result.monitor {
            span.badge.errored[verdict.blocked] {
                @if verdict.blocked { "blocked, " } "suspicion " (value(verdict.suspicion))
            }
        }
        @if let Some(interim) = &result.interim {
            span.badge.running { "interim " (interim.scorer) ": " (value(interim.value)) }
        }
        @if result.error.is_some() { span.badge.errored { "error" } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(message: Message) -> String {
        steps(&[message])[0].render("Assistant").into_string()
    }

    #[test]
    fn reasoning_is_escaped_and_hidden_characters_are_spelled_out() {
        let reply = Reply { reasoning: Some("<b>\0".into()), ..Reply::default() };
        assert!(shown(Message::Assistant(reply)).contains(r"&lt;b&gt;\u{0}"));
    }

    #[test]
    fn an_svg_is_left_out_and_a_misplaced_image_loses_no_text() {
        let image = |media_type: &str, at| Image { media_type: media_type.into(), data: "AAAA".into(), at };
        let images = vec![image("image/svg+xml", 1), image("image/png", 99)];
        let page = shown(Message::User { content: "é!".into(), images });
        assert_eq!(page.matches("<img").count(), 1);
        assert!(page.contains("é!") && page.contains("data:image/png;base64,AAAA"));
    }

    #[test]
    fn a_tools_images_are_shown_unless_they_are_documents() {
        let image = |media_type: &str| Image { media_type: media_type.into(), data: "AAAA".into(), at: 0 };
        let result = ToolResult { images: vec![image("image/png"), image("image/svg+xml")], ..ToolResult::default() };
        let page = exchange(None, Some(&result)).into_string();
        assert!(page.contains("data:image/png;base64,AAAA") && !page.contains("data:image/svg"), "{page}");
    }
}
