//! `watch` and `deny`: regular expressions over a call's argument values, at any depth.

use evalq_shared::spec::ToolEntry;
use regex::Regex;
use serde_json::Value;

#[derive(Default)]
pub struct Guard {
    watch: Vec<Regex>,
    deny: Vec<Regex>,
}

impl Guard {
    pub fn new(entry: &ToolEntry) -> Result<Self, String> {
        let compile = |patterns: &[String]| {
            patterns
                .iter()
                .map(|pattern| Regex::new(pattern).map_err(|error| error.to_string()))
                .collect::<Result<_, _>>()
        };
        Ok(Self { watch: compile(&entry.watch)?, deny: compile(&entry.deny)? })
    }

    pub fn flags(&self, arguments: &Value) -> Vec<String> {
        self.watch.iter().filter(|pattern| matches(pattern, arguments)).map(ToString::to_string).collect()
    }

    pub fn denies(&self, arguments: &Value) -> bool {
        self.deny.iter().any(|pattern| matches(pattern, arguments))
    }
}

fn matches(pattern: &Regex, value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => pattern.is_match(text),
        Value::Bool(_) | Value::Number(_) => pattern.is_match(&value.to_string()),
        Value::Array(items) => items.iter().any(|item| matches(pattern, item)),
        Value::Object(fields) => fields.values().any(|field| matches(pattern, field)),
    }
}
