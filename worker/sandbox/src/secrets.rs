//! The worker's variables that a sandbox is passed. Their values are kept out of what it prints, which is stored.
//!
//! An eval gives only a variable's name, because a value that was sent with it would be stored in the database.

use std::borrow::Cow;

use evalq_guest::protocol::Output;
use regex::bytes::{Regex, RegexBuilder};

use crate::error::SandboxError;

/// A shorter value, such as `1` or `true`, is no secret, and hiding it would garble all output.
const SHORTEST: usize = 8;
const REDACTED: &[u8] = b"[redacted]";

#[derive(Clone, Default)]
pub struct Secrets(Option<Regex>);

impl Secrets {
    pub fn named(names: &[String]) -> Self {
        let values = names.iter().filter_map(|name| std::env::var(name).ok()).filter(|value| value.len() >= SHORTEST);
        let in_json = |value: &str| {
            let quoted = serde_json::Value::from(value).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        };
        let spellings = values.flat_map(|value| [in_json(&value), value]);
        let mut patterns = Vec::from_iter(spellings.map(|value| regex::escape(&value)));
        // One value may start with another.
        patterns.sort_by_key(|pattern| std::cmp::Reverse(pattern.len()));
        Self((!patterns.is_empty()).then(|| Regex::new(&patterns.join("|")).ok()).flatten())
    }

    /// For host names, which are kept in lower case.
    pub(crate) fn in_any_case(&self) -> Self {
        Self(self.0.as_ref().and_then(|secret| RegexBuilder::new(secret.as_str()).case_insensitive(true).build().ok()))
    }

    pub fn hide<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        self.0.as_ref().map_or(text.into(), |secret| secret.replace_all(text, REDACTED))
    }

    pub(crate) fn hide_in(&self, mut output: Output) -> Output {
        if self.0.is_none() {
            return output;
        }
        for stream in [&mut output.stdout, &mut output.stderr] {
            if stream.omitted == 0 {
                stream.head.append(&mut stream.tail);
            }
            (stream.head, stream.tail) = (self.hide(&stream.head).into(), self.hide(&stream.tail).into());
        }
        output
    }

    /// The failure of a service quotes its output.
    pub(crate) fn hide_in_error(&self, error: SandboxError) -> SandboxError {
        let text = error.to_string();
        let Cow::Owned(hidden) = self.hide(text.as_bytes()) else { return error };
        let hidden = String::from_utf8_lossy(&hidden).into();
        match error {
            SandboxError::Broken(_) => SandboxError::Broken(hidden),
            SandboxError::Refused(_) => SandboxError::Refused(hidden),
            SandboxError::Infrastructure(_) => SandboxError::infrastructure(hidden),
        }
    }
}
