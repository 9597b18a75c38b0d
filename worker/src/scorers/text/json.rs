//! The JSON in the output, against a schema and a target where there are any.

use evalq_shared::json_schema::Schema;
use evalq_shared::number::last_number;
use evalq_shared::trial::Score;
use serde_json::Value;

use super::wrong;

pub fn score(output: &str, expected: &[Value], schema: Option<&Schema>) -> Score {
    let Some(found) = find(output) else {
        return wrong("the output holds no JSON");
    };
    match schema.map(|schema| schema.check(&found)) {
        Some(Err(fault)) => wrong(fault),
        _ => Score::passed(expected.is_empty() || expected.iter().any(|target| same(&found, target))),
    }
}

/// All of the output, else its last code block, else all from its first bracket to its last. Never a smaller piece:
/// broken JSON nearly always has a sound piece inside.
fn find(output: &str) -> Option<Value> {
    let block = output.split("```").skip(1).step_by(2).last();
    let block = block.map(|block| block.strip_prefix("json").or(block.strip_prefix("JSON")).unwrap_or(block));
    let bracketed = output.find(['{', '[']).zip(output.rfind(['}', ']'])).and_then(|(from, to)| output.get(from..=to));
    [Some(output), block, bracketed].into_iter().flatten().find_map(|text| serde_json::from_str(text).ok())
}

/// Equality in which `1` is `1.0`.
fn same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => last_number(&one.to_string()) == last_number(&other.to_string()),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| same(one, other))
        }
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len()
                && one.iter().all(|(name, one)| other.get(name).is_some_and(|other| same(one, other)))
        }
        _ => one == other,
    }
}
