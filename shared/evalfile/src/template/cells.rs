//! Refuses text where a template wants a number or a boolean. To the engine `"2" >= 3` and `"false"` both hold, and
//! every cell of a table is text, so the wrong rows or prompts would be chosen with no error.

use evalq_core::diagnostics::excerpt;
use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::error::Misuse;

/// `name` is how the template reads `value`, and `other` is what it is compared with.
pub(super) fn compared(value: Value, name: &str, other: &Value, is_ordered: bool) -> Result<Value, Error> {
    let is_number = |text: &str| text.parse().is_ok_and(f64::is_finite);
    match (value.as_str().map(str::trim), other.kind()) {
        (Some(text), ValueKind::Number) if is_ordered || is_number(text) => {
            Err(refuse(name, text, "cannot be compared with a number", "float"))
        }
        (Some(text), ValueKind::Bool | ValueKind::Number) if is_any(text, &["true", "false"]) || is_number(text) => {
            Err(refuse(name, text, "is not a boolean", &format!("lower == '{}'", excerpt(text).to_lowercase())))
        }
        _ => Ok(value),
    }
}

/// For a value that is a condition by itself.
pub(super) fn tested(value: Value, name: &str) -> Result<Value, Error> {
    match value.as_str().map(str::trim).filter(|text| is_any(text, &["false", "no", "0"])) {
        Some(text) => Err(refuse(name, text, "counts as true", &format!("lower != '{}'", text.to_lowercase()))),
        None => Ok(value),
    }
}

fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

fn refuse(name: &str, text: &str, why: &str, filter: &str) -> Error {
    let (name, text) = (excerpt(name), excerpt(text));
    Misuse(format!("`{name}` is the text `{text}`, which {why}; write `{name} | {filter}`")).into()
}
