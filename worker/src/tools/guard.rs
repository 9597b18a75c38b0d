//! `watch` and `deny`: regular expressions over a call's argument values, at any depth.

use evalq_core::exact_json::ExactJson;
use evalq_core::plan::ToolSpec;
use regex::Regex;

#[derive(Default)]
pub struct Guard {
    watch: Vec<Regex>,
    deny: Vec<Regex>,
}

impl Guard {
    pub fn new(spec: &ToolSpec) -> Result<Self, regex::Error> {
        let compile =
            |patterns: &[String]| patterns.iter().map(|pattern| Regex::new(pattern)).collect::<Result<_, _>>();
        Ok(Self { watch: compile(&spec.watch)?, deny: compile(&spec.deny)? })
    }

    pub fn flags(&self, arguments: &ExactJson) -> Vec<String> {
        self.watch.iter().filter(|pattern| matches(pattern, arguments)).map(ToString::to_string).collect()
    }

    pub fn denies(&self, arguments: &ExactJson) -> bool {
        self.deny.iter().any(|pattern| matches(pattern, arguments))
    }
}

fn matches(pattern: &Regex, value: &ExactJson) -> bool {
    match value {
        ExactJson::List(items) => items.iter().any(|item| matches(pattern, item)),
        ExactJson::Map(fields) => fields.values().any(|field| matches(pattern, field)),
        scalar => scalar.as_scalar().is_some_and(|text| pattern.is_match(text)),
    }
}
