//! Removes a provider's key and header values from whatever echoes them.

use evalq_core::providers::is_distinctive;
use serde_json::Value;

const REDACTED: &str = "[redacted]";

/// Its methods say whether they removed anything.
pub struct Redactor(Vec<String>);

impl Redactor {
    /// Removing an ordinary word from answers would change scores.
    pub fn for_replies<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        Self::new(secrets.filter(|secret| is_distinctive(secret)))
    }

    /// Removing a key of a letter or two would only make the message unreadable.
    pub fn for_errors<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        Self::new(secrets.filter(|secret| secret.len() > 3))
    }

    fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let mut secrets: Vec<String> = secrets.map(String::from).collect();
        // The longest first, since one may contain another.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self(secrets)
    }

    pub fn text(&self, text: &mut String) -> bool {
        let mut found = false;
        for secret in &self.0 {
            if text.contains(secret) {
                (*text, found) = (text.replace(secret, REDACTED), true);
            }
        }
        found
    }

    /// The longest end of `text` with which a secret starts.
    pub fn unfinished<'a>(&self, text: &'a str) -> &'a str {
        let from = text.len().saturating_sub(self.0.first().map_or(0, String::len));
        let mut ends = (from..text.len()).filter_map(|start| text.get(start..));
        ends.find(|end| self.0.iter().any(|secret| secret.starts_with(end))).unwrap_or_default()
    }

    pub fn value(&self, value: &mut Value) -> bool {
        let mut found = false;
        match value {
            Value::String(text) => found = self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| found |= self.value(item)),
            Value::Object(fields) => fields.retain(|name, field| {
                let has_secret = self.0.iter().any(|secret| name.contains(secret));
                found |= self.value(field) || has_secret;
                !has_secret
            }),
            _ => {}
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_go_and_placeholders_stay() {
        let mut value = json!({"sk-12345678": 1, "said": ["anything sk-12345678 sk-12345678-more"]});
        assert!(Redactor::for_replies(["anything", "sk-12345678", "sk-12345678-more"].into_iter()).value(&mut value));
        assert_eq!(value, json!({"said": ["anything [redacted] [redacted]"]}));
    }

    #[test]
    fn a_key_in_the_name_of_a_field_counts_as_found() {
        assert!(Redactor::for_replies(["sk-12345678"].into_iter()).value(&mut json!({"sk-12345678": 1})));
    }
}
