//! Takes log probabilities out of a response as it is parsed. As JSON values they would take 50 times the memory.

use std::collections::HashSet;
use std::sync::Arc;

use evalq_core::transcript::TokenLogprob;
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::Error;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::json::parse_lossy;

/// The fields that lead to `logprobs` in the responses and events of Chat Completions and Responses.
const PARENTS: [&str; 6] = ["choices", "response", "output", "item", "content", "part"];
/// OpenAI's value for a token that has no chance, since JSON has no infinity.
const IMPOSSIBLE: f64 = -9999.0;
/// Far beyond any real response. A `RawValue` has no limit of its own, and the stack would overflow.
const MAX_DEPTH: usize = 32;

#[derive(Deserialize)]
struct Entry {
    token: String,
    logprob: Option<f64>,
    bytes: Option<Vec<u8>>,
    top_logprobs: Option<Vec<Entry>>,
}

/// Holds each token's text once.
#[derive(Default)]
pub struct LogprobParser(HashSet<Arc<str>>);

impl LogprobParser {
    /// The JSON with its lists of log probabilities emptied, and their entries. `None` if it has none.
    pub fn parse(&mut self, bytes: &[u8]) -> Option<(Value, Vec<TokenLogprob>)> {
        if str::from_utf8(bytes).is_ok_and(|text| !text.contains("\"logprob\"")) {
            return None;
        }
        let parsed = parse_lossy(bytes, |text| {
            let mut found = Vec::new();
            Ok((self.value(text, 0, false, &mut found)?, found))
        });
        parsed.ok()
    }

    fn value(
        &mut self,
        text: &str,
        depth: usize,
        is_logprobs: bool,
        found: &mut Vec<TokenLogprob>,
    ) -> serde_json::Result<Value> {
        match text.trim_start().as_bytes().first() {
            _ if depth > MAX_DEPTH => Err(Error::custom("it is nested too deeply")),
            Some(b'{') => (serde_json::from_str::<IndexMap<String, &RawValue>>(text)?.into_iter())
                .map(|(name, field)| {
                    let field = match name.as_str() {
                        "logprobs" => self.value(field.get(), depth + 1, true, found),
                        name if PARENTS.contains(&name) => self.value(field.get(), depth + 1, is_logprobs, found),
                        _ => serde_json::from_str(field.get()),
                    };
                    Ok((name, field?))
                })
                .collect(),
            Some(b'[') if is_logprobs => {
                for entry in serde_json::from_str::<Vec<&RawValue>>(text)? {
                    let mut entry: Entry = serde_json::from_str(entry.get())?;
                    let top = entry.top_logprobs.take().unwrap_or_default();
                    let top = top.iter().map(|other| self.pair(other)).collect();
                    let (token, logprob) = self.pair(&entry);
                    found.push(TokenLogprob { token, logprob, top });
                }
                Ok(json!([]))
            }
            Some(b'[') => (serde_json::from_str::<Vec<&RawValue>>(text)?.into_iter())
                .map(|item| self.value(item.get(), depth + 1, false, found))
                .collect(),
            _ => serde_json::from_str(text),
        }
    }

    fn pair(&mut self, entry: &Entry) -> (Arc<str>, f64) {
        let partial = entry.bytes.as_ref().filter(|bytes| str::from_utf8(bytes).is_err());
        let escaped = partial.map(|bytes| format!("bytes:{}", bytes.escape_ascii()));
        let text = escaped.as_deref().unwrap_or(&entry.token);
        let token = self.0.get(text).cloned().unwrap_or_else(|| {
            let token = Arc::<str>::from(text);
            self.0.insert(token.clone());
            token
        });
        (token, entry.logprob.unwrap_or(IMPOSSIBLE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_logprobs_cannot_overflow_the_stack() {
        let nested = format!(r#"{}"logprob"{}"#, "[".repeat(20_000), "]".repeat(20_000));
        assert!(LogprobParser::default().parse(nested.as_bytes()).is_none());
    }
}
