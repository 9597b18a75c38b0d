//! Labels as the pages write them.

use std::fmt::Display;

use evalq_core::report::RunStatus;
use evalq_core::transcript::Usage;
use evalq_core::trial::RunId;
pub use evalq_core::words::*;
use maud::{Markup, html};

const EXCERPT: usize = 160;

/// A single score, which is often whole.
pub fn value(value: f64) -> String {
    if value.fract() == 0.0 && value.abs() < 1e9 { value.to_string() } else { number(Some(value)) }
}

/// Nothing says that a score is a pass or a fail, so 1 and 0 differ only in font weight.
pub fn score(score: Option<f64>) -> Markup {
    html! {
        @match score {
            Some(score) => span.score.zero[score == 0.0] { (value(score)) },
            None => span.badge.warn { "unscored" },
        }
    }
}

pub fn started(run: &RunStatus) -> Markup {
    let shown = run.created_at.parse().map(|time: jiff::Timestamp| time.strftime("%Y-%m-%d %H:%M UTC").to_string());
    html! { time datetime=(run.created_at) { (shown.unwrap_or_default()) } }
}

pub fn tokens(usage: &Usage) -> String {
    let estimated = if usage.estimated { " (estimated)" } else { "" };
    format!("{} in, {} out{estimated}", count(usage.input_tokens), count(usage.output_tokens))
}

pub fn state(state: impl Display) -> Markup {
    html! { span class={ "badge " (state) } { (state) } }
}

pub fn model(model: Option<&str>) -> Markup {
    html! {
        (model.unwrap_or("no model"))
        @if is_replay(model) { " " span.badge.warn { "recorded turns, not a model" } }
    }
}

/// The model, and the parameters that tell the runs of a sweep apart.
pub fn subject(run: &RunStatus) -> Markup {
    html! {
        (model(run.model.as_deref()))
        @for (name, value) in &run.params { " " code { (name) "=" (excerpt(&plain(value))) } }
    }
}

pub fn run_address(run: &RunId) -> String {
    format!("run?run={run}")
}

pub fn excerpt(text: &str) -> String {
    let end = text.floor_char_boundary(EXCERPT);
    visible(&text[..end]) + if end < text.len() { "…" } else { "" }
}
