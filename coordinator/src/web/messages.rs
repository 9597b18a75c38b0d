//! A transcript's messages, with each tool call beside its result. What tools got and gave is plain text.

use std::collections::HashMap;

use evalq_core::boilerplate;
use evalq_core::transcript::{Image, Message, Piece, Reply, Stop, ToolCall, ToolResult};
use maud::{Markup, html};
use serde_json::{Map, Value};

use super::markdown::prose;
use super::steps::Step;
use super::words::{self, visible};

/// Never SVG, which is a document.
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
/// A longer system prompt or reasoning starts folded.
const LONG: usize = 600;

/// How one transcript is shown.
#[derive(Default)]
pub struct View {
    pub speaker: &'static str,
    /// Keeps apart the ids of two transcripts on one page.
    pub prefix: &'static str,
    /// By a step's `turn`: the number by which `fork` knows it, and what is offered after it. Examples have none.
    pub forks: HashMap<usize, (usize, Markup)>,
}

/// Steps in order, with those of each thread but the agent's own folded together.
pub fn render(steps: &[&Step], view: &View) -> Markup {
    html! {
        @for run in steps.chunk_by(|one, next| one.thread.map(|thread| thread.id) == next.thread.map(|thread| thread.id)) {
            @let shown = html! { @for step in run { (step.render(view)) } };
            @if let Some(thread) = run[0].thread {
                @let turns = run.iter().filter(|step| step.message.as_reply().is_some()).count();
                details.thread id={ (view.prefix) "thread-" (thread.id) } {
                    summary {
                        b { (thread.kind.in_words()) }
                        span.badge { (turns) @if turns == 1 { " turn" } @else { " turns" } }
                        span { (words::excerpt(task(run))) }
                    }
                    (shown)
                }
            } @else { (shown) }
        }
    }
}

/// The last that the user said before the first turn.
fn task<'a>(steps: &[&Step<'a>]) -> &'a str {
    let opening = steps.iter().map(|step| step.message).take_while(|message| message.as_reply().is_none());
    let said = opening
        .filter(|message| matches!(message, Message::User { .. }))
        .flat_map(|message| boilerplate::parts(message.content()));
    said.filter(|(tag, _)| tag.is_none()).last().map_or("", |(_, text)| text)
}

impl Step<'_> {
    fn render(&self, view: &View) -> Markup {
        let exchanges = html! { @for (call, result) in self.exchanges() { (exchange(call, result)) } };
        html! {
            @if let Some(name) = self.begins {
                p.notice { b { "Step " (name) "." } " A new conversation begins." }
            }
            @if self.follows_compaction {
                p.notice.compaction { b { "Compaction." } " The agent shortened its history. What follows stands for the part that it left out." }
            }
            @match self.message {
                Message::System { content } => article.message {
                    details open[content.len() <= LONG] { summary { b { "System" } } .prose { (visible(content)) } }
                    (exchanges)
                },
                Message::User { content, images } => article.message.user {
                    header { b { "User" } } (with_images(content, images)) (exchanges)
                },
                Message::Assistant(reply) => article.message.assistant id={ (view.prefix) "turn-" (self.turn) } {
                    (reply_text(reply, view, self.turn)) (exchanges)
                    @if let Some((_, offer)) = view.forks.get(&self.turn) { (offer) }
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
                Piece::Text(text) => @for (tag, text) in boilerplate::parts(text) {
                    @if let Some(tag) = tag {
                        details.boilerplate { summary.mono { (tag) } .prose { (visible(text)) } }
                    } @else { (prose(text)) }
                },
                Piece::Image(Image { media_type, data, .. }) if IMAGE_TYPES.contains(&media_type.as_str()) => {
                    img alt="An image in the message" src={ "data:" (media_type) ";base64," (data) };
                },
                Piece::Image(image) => p.muted { "An image of the type " (words::excerpt(&image.media_type)) " is not shown." },
            }
        }
    }
}

fn reply_text(reply: &Reply, View { speaker, prefix, forks }: &View, turn: usize) -> Markup {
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
            a.muted href={ "#" (prefix) "turn-" (turn) } {
                @match forks.get(&turn) {
                    // Links from forks know only this number, which leaves out the examples.
                    Some((number, _)) => span id={ (prefix) "reply-" (number) } { "turn " (number) },
                    None if forks.is_empty() => { "turn " (turn) },
                    None => "given",
                }
            }
            @if let Some(stop) = stop { span.badge.warn { (stop) } }
            @if reply.reused { span.badge { "reused" } }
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
            details.reasoning id={ (prefix) "reasoning-" (turn) } open[reasoning.len() <= LONG] {
                summary { "Reasoning" } (prose(reasoning))
            }
        }
        @if !reply.content.is_empty() { (prose(&reply.content)) }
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
        crate::web::steps::steps(&[message], &[])[0].render(&View::default()).into_string()
    }

    #[test]
    fn reasoning_is_escaped_and_hidden_characters_are_spelled_out() {
        let reply = Reply { reasoning: Some("<b>\0".into()), ..Reply::default() };
        assert!(shown(Message::Assistant(reply)).contains(r"&lt;b&gt;\u{0}"));
    }

    #[test]
    fn a_forks_link_finds_its_turn_after_an_example() {
        let messages = ["example", "own"].map(|text| Message::Assistant(text.into()));
        let view = View { forks: [(2, (1, html! {}))].into(), ..View::default() };
        let steps = crate::web::steps::steps(&messages, &[]);
        assert_eq!([0, 1].map(|at| steps[at].render(&view).into_string().contains(r#"id="reply-1""#)), [false, true]);
    }

    #[test]
    fn a_reminder_is_folded_and_still_escaped() {
        let page = shown(Message::user("<system-reminder><b></system-reminder>\nThe task"));
        let (folded, rest) = page.split_once("</details>").unwrap();
        assert!(folded.contains("&lt;b&gt;") && !folded.contains(" open") && rest.contains("The task"), "{page}");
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
