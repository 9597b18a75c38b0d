//! Reading and repairing JSON that comes from outside, and so may have any shape.

use std::borrow::Cow;

use evalq_core::exact_json::{ExactJson, json_size};
use regex::{Captures, regex};
use serde_json::{Map, Value};

pub type Object = Map<String, Value>;

/// JSON in which invalid UTF-8 and lone surrogates become U+FFFD.
pub fn parse_json(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(bytes).or_else(|_| parse_lossy(bytes, |text| serde_json::from_str(text)))
}

/// [`parse_json`], with a parser of the caller's.
pub fn parse_lossy<T>(bytes: &[u8], mut parse: impl FnMut(&str) -> serde_json::Result<T>) -> serde_json::Result<T> {
    let text = String::from_utf8_lossy(bytes);
    parse(&text).or_else(|_| parse(&without_lone_surrogates(&text)))
}

/// A tool call's arguments, in which lone surrogates become U+FFFD.
pub fn parse_arguments(text: &str) -> serde_json::Result<ExactJson> {
    text.parse().or_else(|_| without_lone_surrogates(text).parse())
}

fn without_lone_surrogates(json: &str) -> Cow<'_, str> {
    // A surrogate pair, a lone surrogate (the group), or any other escape, so that `\\ud800` is not taken for one.
    let escapes = regex!(r"\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(d[89a-f][0-9a-f]{2}))|\\.");
    escapes.replace_all(json, |escape: &Captures| escape.get(1).map_or(&escape[0], |_| "\u{fffd}").to_owned())
}

/// A call's arguments as text. Some servers send them parsed, or send nothing where there are none.
pub fn arguments(value: &Value) -> String {
    match value {
        Value::String(text) if !text.trim().is_empty() => text.clone(),
        Value::String(_) | Value::Null => "{}".into(),
        parsed => parsed.to_string(),
    }
}

/// Gives a tool call an id if it has none, since its result has to name it.
pub fn ensure_id(call: &mut Value, field: &str) {
    if text(&call[field]).is_empty() {
        set(call, field, format!("call_{:016x}", rand::random::<u64>()));
    }
}

// `Value`'s own `[]=` panics on a value of another shape, and these values come from outside.
pub fn set(target: &mut Value, field: &str, value: impl Into<Value>) {
    if let Value::Object(fields) = target {
        fields.insert(field.into(), value.into());
    }
}

pub fn take(source: &mut Object, field: &str) -> Value {
    source.get_mut(field).map(Value::take).unwrap_or_default()
}

/// Adds a stream's fragment to a field: text and lists grow, objects merge, and anything else is replaced.
pub fn append(target: &mut Object, field: &str, fragment: Value) {
    match (target.get_mut(field), fragment) {
        (Some(_), Value::Null) => {}
        (Some(Value::String(text)), Value::String(more)) => text.push_str(&more),
        (Some(Value::Array(list)), Value::Array(more)) => list.extend(more),
        (Some(Value::Object(fields)), Value::Object(more)) => {
            more.into_iter().for_each(|(name, fragment)| append(fields, &name, fragment));
        }
        (_, fragment) => drop(target.insert(field.into(), fragment)),
    }
}

/// Lays the fields that have a value over `target`.
pub fn update(target: &mut Object, source: Value) {
    if let Value::Object(source) = source {
        target.extend(source.into_iter().filter(|(_, value)| !value.is_null()));
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map_or(&[][..], Vec::as_slice).iter()
}

pub fn items_mut(value: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    value.and_then(Value::as_array_mut).into_iter().flatten()
}

pub fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

pub fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str() == Some("") || value.as_array().is_some_and(Vec::is_empty)
}

/// Whether an object says anything beyond the given fields.
pub fn has_more_than(value: &Value, fields: &[&str]) -> bool {
    value.as_object().into_iter().flatten().any(|(name, value)| !fields.contains(&name.as_str()) && !is_blank(value))
}

/// Texts that stand apart, as one. `None` if all are empty.
pub fn paragraphs<'a>(texts: impl Iterator<Item = &'a str>) -> Option<String> {
    Some(texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n")).filter(|text| !text.is_empty())
}

/// The text of content that is either a string or a list of parts, without any reasoning among the parts.
pub fn content_text(content: &Value) -> String {
    content.as_str().map_or_else(|| items(content).map(part_text).collect(), String::from)
}

fn part_text(part: &Value) -> &str {
    if is_reasoning(part) { "" } else { text(&part["text"]) }
}

/// The text of each part that is reasoning. Mistral's `thinking` is itself a list of parts.
pub fn content_reasoning(content: &Value) -> impl Iterator<Item = String> {
    items(content).filter(|part| is_reasoning(part)).map(|part| {
        ["thinking", "reasoning", "text", "summary"].iter().map(|field| content_text(&part[field])).collect()
    })
}

fn is_reasoning(part: &Value) -> bool {
    let kind = text(&part["type"]);
    kind.contains("think") || kind.starts_with("reasoning") || part["thought"] == true
}

/// Roughly the bytes of memory that these values hold.
pub fn size<'a>(values: impl IntoIterator<Item = &'a Value>) -> usize {
    values.into_iter().map(json_size).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_broken_is_replaced() {
        let parsed = parse_json(b"\"\\ud83d\\uDE00 \\uD83D \\ude00 \\\\ud83d \xff \\u0000\"").unwrap();
        assert_eq!(parsed, "😀 \u{fffd} \u{fffd} \\ud83d \u{fffd} \0");
    }
}
