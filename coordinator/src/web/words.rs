//! Numbers, times and labels as the pages write them.

use std::fmt::Display;

use evalq_shared::report::RunStatus;
use evalq_shared::transcript::Usage;
use evalq_shared::trial::RunId;
use maud::{Markup, html};
use serde_json::Value;

const NOTHING: &str = "–";
const EXCERPT: usize = 160;

/// With commas between the thousands.
pub fn count(count: u64) -> String {
    match count / 1000 {
        0 => count.to_string(),
        thousands => format!("{},{:03}", self::count(thousands), count % 1000),
    }
}

/// A statistic, to three places.
pub fn number(value: Option<f64>) -> String {
    match value {
        None => NOTHING.into(),
        Some(value) if value != 0.0 && !(1e-3..1e9).contains(&value.abs()) => format!("{value:.2e}"),
        Some(value) => format!("{value:.3}"),
    }
}

/// A single score, which is often whole.
pub fn value(value: f64) -> String {
    if value.fract() == 0.0 && value.abs() < 1e9 { value.to_string() } else { number(Some(value)) }
}

/// Nothing says that a score is a pass or a fail, so 1 and 0 are only told apart by weight.
pub fn score(score: Option<f64>) -> Markup {
    html! {
        @match score {
            Some(score) => span.score.zero[score == 0.0] { (value(score)) },
            None => span.badge.warn { "unscored" },
        }
    }
}

pub fn interval(bounds: Option<[f64; 2]>) -> String {
    bounds.map_or(NOTHING.into(), |[low, high]| format!("{} to {}", number(Some(low)), number(Some(high))))
}

pub fn duration(seconds: f64) -> String {
    match seconds as u64 {
        0 => format!("{:.0} ms", seconds * 1000.0),
        1..60 => format!("{seconds:.1} s"),
        whole @ 60..3600 => format!("{} min {} s", whole / 60, whole % 60),
        whole => format!("{} h {} min", whole / 3600, whole / 60 % 60),
    }
}

pub fn started(run: &RunStatus) -> Markup {
    let shown = run.created_at.parse().map(|time: jiff::Timestamp| time.strftime("%Y-%m-%d %H:%M UTC").to_string());
    html! { time datetime=(run.created_at) { (shown.unwrap_or_default()) } }
}

pub fn tokens(usage: &Usage) -> String {
    format!("{} in, {} out", count(usage.input_tokens), count(usage.output_tokens))
}

pub fn state(state: impl Display) -> Markup {
    html! { span class={ "badge " (state) } { (state) } }
}

pub fn is_replay(model: Option<&str>) -> bool {
    model.is_some_and(|model| model.starts_with("replay/"))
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

/// Text as it is, and anything else as JSON.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub fn excerpt(text: &str) -> String {
    let end = text.floor_char_boundary(EXCERPT);
    visible(&text[..end]) + if end < text.len() { "…" } else { "" }
}

/// Spells out the characters that a browser would drop, or that would make a command read as another.
pub fn visible(text: &str) -> String {
    let is_hidden = |character: char| match character {
        '\n' | '\r' | '\t' => false,
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}' => true,
        _ => character.is_control(),
    };
    let (mut shown, mut copied) = (String::with_capacity(text.len()), 0);
    for (at, hidden) in text.match_indices(is_hidden) {
        shown += &text[copied..at];
        shown.extend(hidden.escape_unicode());
        copied = at + hidden.len();
    }
    shown + &text[copied..]
}
