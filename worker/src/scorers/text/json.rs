//! The JSON in the output, against a schema and a target where there are any.

use std::ops::Range;

use evalq_core::exact_json::ExactJson;
use evalq_core::reading::number::Number;
use evalq_core::trial::Score;
use evalq_evalfile::json_schema::Schema;
use serde_json::Value;

use super::pass_or_fail;

/// The schema comes as it was written and compiled.
pub fn score(output: &str, expected: &[ExactJson], schema: Option<(&Value, &Schema)>) -> Score {
    let opener = match (expected.first(), schema.and_then(|(written, _)| written["type"].as_str())) {
        (Some(ExactJson::Map(_)), _) | (None, Some("object")) => Some('{'),
        (Some(ExactJson::List(_)), _) | (None, Some("array")) => Some('['),
        _ => None,
    };
    let has_numbers =
        |(written, _): (&Value, _)| matches!(written["items"]["type"].as_str(), Some("integer" | "number"));
    let likeness = match expected.iter().map(|target| Likeness::of(&target.to_string())).min() {
        Some(least) => least,
        None if schema.is_some_and(has_numbers) => Likeness::Numbers,
        None => Likeness::Json,
    };
    let Some(found) = find(output, opener, likeness) else {
        return Score::unread("the output's JSON is missing or broken");
    };
    let answer = found.to_string();
    match schema.map(|(_, schema)| schema.check(&found.rounded())) {
        Some(Err(fault)) => pass_or_fail(false, &answer).because(fault),
        _ => pass_or_fail(expected.is_empty() || expected.iter().any(|target| same(&found, target)), &answer),
    }
}

/// How surely brackets hold an answer: `[1]` and `[1, 2]` may be citations, and `[ ]` a check box.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Likeness {
    Mark,
    Numbers,
    Json,
}

impl Likeness {
    fn of(piece: &str) -> Self {
        match piece.chars().all(|character| character.is_ascii_digit() || "[]{}-., \n".contains(character)) {
            false => Self::Json,
            true if piece.matches('[').count() > 1 && piece.contains(',') => Self::Json,
            true if piece.contains([',', '.']) => Self::Numbers,
            true => Self::Mark,
        }
    }
}

/// All of the output, else its last code block, else its last outermost brackets that look like JSON. Never a piece
/// inside other brackets: broken JSON nearly always has a valid piece inside.
fn find(output: &str, opener: Option<char>, expected: Likeness) -> Option<ExactJson> {
    let block = output.split("```").skip(1).step_by(2).last();
    let block = block.map(|block| block.strip_prefix("json").or(block.strip_prefix("JSON")).unwrap_or(block));
    [Some(output), block].into_iter().flatten().find_map(|text| text.parse().ok()).or_else(|| {
        let pieces =
            outermost_brackets(output).into_iter().map(|range| &output[range]).filter(|piece| starts_as_json(piece));
        // Of those that could be the answer, the last wins.
        let best = pieces.max_by_key(|piece| {
            (opener.is_some_and(|opener| piece.starts_with(opener)), Likeness::of(piece).min(expected))
        });
        best?.parse().ok()
    })
}

/// The outermost pieces that start as JSON objects, valid or not.
pub fn objects(text: &str) -> impl Iterator<Item = &str> {
    let pieces = outermost_brackets(text).into_iter().map(|range| &text[range]);
    pieces.filter(|piece| piece.starts_with('{') && starts_as_json(piece))
}

fn starts_as_json(piece: &str) -> bool {
    let inside = piece[1..].trim_start();
    if piece.starts_with('{') {
        return inside.starts_with(['"', '\'', '}']);
    }
    inside.starts_with(|first: char| first.is_ascii_digit() || "-\"[]{".contains(first))
        || ["true", "false", "null"].iter().any(|word| inside.starts_with(word))
}

/// Each runs from a `{` or `[` to the bracket that closes it. JSON that is never closed runs to the end.
fn outermost_brackets(text: &str) -> Vec<Range<usize>> {
    let (mut pieces, mut open) = (Vec::<Range<usize>>::new(), Vec::new());
    let mut add = |piece: Range<usize>| {
        pieces.truncate(pieces.partition_point(|earlier| earlier.start < piece.start));
        pieces.push(piece);
    };
    let (mut in_string, mut is_escaped) = (false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if std::mem::take(&mut is_escaped) => {}
            b'\\' if in_string => is_escaped = true,
            b'"' if !open.is_empty() => in_string = !in_string,
            b'\n' => in_string = false,
            _ if in_string => {}
            b'{' | b'[' => open.push(at),
            // These count so that the interval `[0, 1)` ends.
            b'(' if !open.is_empty() => open.push(at),
            b'}' | b']' | b')' => match open.pop() {
                Some(start) if !text[start..].starts_with('(') && byte != b')' => add(start..at + 1),
                _ => {}
            },
            _ => {}
        }
    }
    if let Some(start) = open.into_iter().find(|at| !text[*at..].starts_with('(') && starts_as_json(&text[*at..])) {
        add(start..text.len());
    }
    pieces
}

/// Equality in which `1` is `1.0`.
fn same(one: &ExactJson, other: &ExactJson) -> bool {
    match (one, other) {
        (ExactJson::Text(one), ExactJson::Text(other)) => one == other,
        (ExactJson::Literal(one), ExactJson::Literal(other)) => {
            let (one, other) = (one.get(), other.get());
            one == other || Number::from_literal(one).is_some_and(|number| Number::from_literal(other) == Some(number))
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
