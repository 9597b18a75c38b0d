//! Reads answers as people and models write them. Scorers read replies with this, and the checks read targets.

pub mod letters;
mod marks;
mod markup;
pub mod number;
mod numeral;
pub mod numeric;
pub mod pattern;
#[cfg(test)]
mod tests;
pub mod typography;
pub mod words;
mod working;

/// A regular expression that is compiled at its first use.
macro_rules! re {
    ($pattern:expr) => {{
        static REGEX: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| super::compile($pattern));
        &*REGEX
    }};
}
use re;

#[expect(clippy::expect_used, reason = "each pattern is a constant")]
fn compile(pattern: &str) -> regex::Regex {
    regex::Regex::new(pattern).expect("a valid pattern")
}

/// The end of a text. Rules look back only this far, so that their cost does not grow with the reply.
fn tail(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(48))..]
}
