//! The JSON in the output, against a schema and a target where there are any.

use evalq_shared::exact_json::ExactJson;
use evalq_shared::json_schema::Schema;
use evalq_shared::reading::number::last_number;
use evalq_shared::trial::Score;

use super::wrong;

pub fn score(output: &str, expected: &[ExactJson], schema: Option<&Schema>) -> Score {
    let Some(found) = find(output) else {
        return wrong("the output is not JSON, nor is its last code block, nor all between its outer brackets");
    };
    match schema.map(|schema| schema.check(&found.rounded())) {
        Some(Err(fault)) => wrong(fault),
        _ => Score::passed(expected.is_empty() || expected.iter().any(|target| same(&found, target))),
    }
}

/// All of the output, else its last code block, else all from its first bracket to its last. Never a smaller piece:
/// broken JSON nearly always has a sound piece inside.
fn find(output: &str) -> Option<ExactJson> {
    let block = output.split("```").skip(1).step_by(2).last();
    let block = block.map(|block| block.strip_prefix("json").or(block.strip_prefix("JSON")).unwrap_or(block));
    let bracketed = output.find(['{', '[']).zip(output.rfind(['}', ']'])).and_then(|(from, to)| output.get(from..=to));
    [Some(output), block, bracketed].into_iter().flatten().find_map(|text| text.parse().ok())
}

/// Equality in which `1` is `1.0`.
fn same(one: &ExactJson, other: &ExactJson) -> bool {
    match (one, other) {
        (ExactJson::Text(one), ExactJson::Text(other)) => one == other,
        (ExactJson::Literal(one), ExactJson::Literal(other)) => {
            let (one, other) = (one.get(), other.get());
            one == other || last_number(one).is_some_and(|number| last_number(other) == Some(number))
        }
        (ExactJson::List(one), ExactJson::List(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| same(one, other))
        }
        (ExactJson::Map(one), ExactJson::Map(other)) => {
            one.len() == other.len()
                && one.iter().all(|(name, one)| other.get(name).is_some_and(|other| same(one, other)))
        }
        _ => false,
    }
}
