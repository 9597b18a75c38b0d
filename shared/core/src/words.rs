//! Numbers, times and untrusted text as people read them, in the terminal and on the web pages alike.

use serde_json::Value;

use crate::providers::{REPLAY, split_model};

pub const NOTHING: &str = "–";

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

/// With its standard error, if it has one.
pub fn estimate(mean: Option<f64>, stderr: Option<f64>) -> String {
    number(mean) + &stderr.map(|_| format!(" ± {}", number(stderr))).unwrap_or_default()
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

/// Such a run's scores must not be mistaken for a model's.
pub fn is_replay(model: Option<&str>) -> bool {
    model.and_then(split_model).is_some_and(|(provider, _)| provider == REPLAY)
}

/// Text as it is, and anything else as JSON.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// Escapes the characters that control a terminal, are invisible, or reorder the text.
pub fn visible(text: &str) -> String {
    let is_hidden = |character: char| match character {
        '\n' | '\t' => false,
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}' => true,
        // Not the joiners, which emoji and some scripts need.
        '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2060}' | '\u{feff}' => true,
        _ => character.is_control(),
    };
    let (mut shown, mut copied) = (String::with_capacity(text.len()), 0);
    for (at, hidden) in text.match_indices(is_hidden).filter(|(at, _)| !text[*at..].starts_with("\r\n")) {
        shown += &text[copied..at];
        shown.extend(hidden.escape_unicode());
        copied = at + hidden.len();
    }
    shown + &text[copied..]
}

/// The head and tail of a text, within `most` bytes. `dropped` is how many bytes its middle lacks already.
pub fn shortened(whole: String, most: usize, dropped: u64) -> String {
    if whole.len() <= most && dropped == 0 {
        return whole;
    }
    let half = most.min(whole.len()) / 2;
    let (head, tail) = (whole.floor_char_boundary(half), whole.ceil_char_boundary(whole.len() - half));
    format!("{}\n[… {} bytes left out …]\n{}", &whole[..head], dropped + (tail - head) as u64, &whole[tail..])
}
