//! Makes what a provider sent fit to keep: valid text, with no key in it.

use std::borrow::Cow;
use std::sync::LazyLock;

use evalq_shared::exact_json::ExactJson;
use regex::{Captures, Regex};
use serde_json::Value;

const REDACTED: &str = "[redacted]";

/// A surrogate pair, a lone surrogate (the group), or any other escape, so that `\\ud800` is not taken for one.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(d[89a-f][0-9a-f]{2}))|\\.").expect("a valid pattern")
});

/// JSON in which invalid UTF-8 and lone surrogates become U+FFFD.
pub fn parse_json(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(bytes).or_else(|_| serde_json::from_str(&mend(&String::from_utf8_lossy(bytes))))
}

/// A tool call's arguments, in which lone surrogates become U+FFFD.
pub fn parse_arguments(text: &str) -> serde_json::Result<ExactJson> {
    text.parse().or_else(|_| mend(text).parse())
}

fn mend(json: &str) -> Cow<'_, str> {
    ESCAPE.replace_all(json, |escape: &Captures| escape.get(1).map_or(&escape[0], |_| "\u{fffd}").to_owned())
}

/// Takes a key out of whatever echoes it.
#[derive(Clone, Copy)]
pub struct Redactor<'a>(Option<&'a str>);

impl<'a> Redactor<'a> {
    /// A local server's `EMPTY` or `anything` is no secret, and removing such a word from answers would change scores.
    pub fn for_replies(key: Option<&'a str>) -> Self {
        let is_word = |key: &str| key.len() < 16 && key.bytes().all(|byte| byte.is_ascii_alphabetic());
        Self(key.filter(|key| key.len() >= 8 && !is_word(key)))
    }

    /// A key of a letter or two would only make the message unreadable.
    pub fn for_errors(key: Option<&'a str>) -> Self {
        Self(key.filter(|key| key.len() > 3))
    }

    pub fn text(self, text: &mut String) {
        if let Some(key) = self.0.filter(|key| text.contains(key)) {
            *text = text.replace(key, REDACTED);
        }
    }

    pub fn value(self, value: &mut Value) {
        match value {
            Value::String(text) => self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.value(item)),
            Value::Object(fields) => fields.retain(|name, field| {
                self.value(field);
                !self.0.is_some_and(|key| name.contains(key))
            }),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_is_broken_is_replaced() {
        let parsed = parse_json(b"\"\\ud83d\\uDE00 \\uD83D \\ude00 \\\\ud83d \xff \\u0000\"").unwrap();
        assert_eq!(parsed, "😀 \u{fffd} \u{fffd} \\ud83d \u{fffd} \0");
    }

    #[test]
    fn keys_go_and_placeholders_stay() {
        let mut value = json!({"sk-12345678": 1, "said": ["anything sk-12345678"]});
        Redactor::for_replies(Some("anything")).value(&mut value);
        Redactor::for_replies(Some("sk-12345678")).value(&mut value);
        assert_eq!(value, json!({"said": ["anything [redacted]"]}));
    }
}
