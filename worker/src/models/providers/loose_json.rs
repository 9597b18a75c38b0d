//! Reading and mending JSON that comes from outside, and so may have any shape.

use serde_json::Value;

use super::Object;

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

/// The text of content that is either a string or a list of parts.
pub fn content_text(content: &Value) -> String {
    content.as_str().map_or_else(|| items(content).map(|part| text(&part["text"])).collect(), String::from)
}
