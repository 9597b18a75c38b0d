//! Tests of the eval file. A case is written once, in YAML, and is then spelled in all three formats.

mod documents;
mod properties;
mod reference;
mod rules;

use evalq_core::diagnostics::Diagnostics;
use serde_json::{Value, json};

use super::collector::Collector;
use super::conform::Conformer;
use super::shape::Shape;
use super::source::Source;
use super::*;

const FORMATS: [Format; 3] = [Format::Yaml, Format::Json, Format::Toml];
const HEAD: &str = "model: a/b\nscorers: {ok: {type: exact}}\n";

fn parse_as(format: Format, text: impl AsRef<[u8]>) -> Result<Parsed, Diagnostics> {
    let extensions = Extensions { solvers: Vec::new(), tools: vec!["extra".into()], scorers: vec!["extra".into()] };
    parse("dir/e.x", text.as_ref(), format, &Flags::default(), &extensions)
}

/// The eval as it would be stored.
fn stored(format: Format, text: impl AsRef<[u8]>) -> Value {
    serde_json::to_value(parse_as(format, text).unwrap().eval).unwrap()
}

fn refusal(format: Format, text: impl AsRef<[u8]>) -> String {
    parse_as(format, text).unwrap_err().to_string()
}

fn value_of(yaml: &str) -> Value {
    let source = Source::decode("case", yaml.as_bytes()).unwrap();
    let root = document::read(&source, Format::Yaml, &mut Vec::new()).unwrap();
    let collector = &mut Collector::default();
    let mut conformer = Conformer { source: &source, format: Format::Yaml, collector, path: Vec::new() };
    conformer.value(root, &Shape::of(&json!(true))).unwrap()
}

/// The smallest eval, with these top-level entries put in.
fn eval_with(entries: &str) -> Value {
    let (mut eval, Value::Object(entries)) = (value_of(HEAD), value_of(&format!("{{{entries}}}"))) else { panic!() };
    eval.as_object_mut().unwrap().extend(entries);
    eval
}

fn spell(value: &Value, format: Format) -> String {
    match format {
        Format::Yaml => block_yaml(value, 0),
        Format::Json => serde_json::to_string_pretty(value).unwrap(),
        Format::Toml => toml::to_string(value).unwrap(),
    }
}

fn block_yaml(value: &Value, indent: usize) -> String {
    let line = |head: String, value| format!("\n{}{head} {}", " ".repeat(indent), block_yaml(value, indent + 2));
    match value {
        Value::Array(items) if !items.is_empty() => items.iter().map(|item| line("-".into(), item)).collect(),
        Value::Object(map) if !map.is_empty() => {
            map.iter().map(|(k, value)| line(format!("{}:", json!(k)), value)).collect()
        }
        _ => value.to_string(),
    }
}
