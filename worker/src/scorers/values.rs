//! Reading scores from what a command printed or wrote. An error says why there is no score.

use evalq_core::trial::{Score, Scores};
use evalq_core::words::plain;
use serde_json::{Map, Value};

use crate::context::single;

/// The first of these that is there holds the scorer's own score.
const OWN_KEYS: [&str; 2] = ["value", "score"];
/// Each name becomes a column of the run's summary, and the agent's work may be what prints them.
const MOST_VALUES: usize = 100;
const LONGEST_NAME: usize = 200;

/// An answer is kept with each score of each trial, so only the start of a long one is.
const LONGEST_ANSWER: usize = 200;

pub fn short_answer(answer: &str) -> String {
    match answer.char_indices().nth(LONGEST_ANSWER) {
        Some((end, _)) => format!("{}…", &answer[..end]),
        None => answer.into(),
    }
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|value: &f64| value.is_finite())
}

fn final_line(text: &str) -> &str {
    text.trim_end().lines().next_back().unwrap_or_default()
}

pub fn last_line(name: &str, stdout: &str) -> Result<Scores, String> {
    let value = number(final_line(stdout)).ok_or("the last line of the output is not a finite number")?;
    Ok(single(name, Score::of(value)))
}

/// A JSON object, as the whole output or its last line. `value` or `score` is the scorer's own score, `explanation` and
/// a text `answer` go with it, and any other number, here or under `values`, is the score `NAME.KEY`.
pub fn named(name: &str, stdout: &str) -> Result<Scores, String> {
    let parse = serde_json::from_str::<Map<String, Value>>;
    let fields = parse(stdout)
        .or_else(|_| parse(final_line(stdout)))
        .map_err(|_| "the output does not end with a JSON object")?;
    of_map(name, fields)
}

/// The same for a map that has been read.
pub fn of_map(name: &str, mut fields: Map<String, Value>) -> Result<Scores, String> {
    let explanation = fields.shift_remove("explanation").filter(|text| !text.is_null());
    let take_own = |fields: &mut Map<String, Value>| OWN_KEYS.into_iter().find_map(|key| fields.shift_remove(key));
    // Before the nested values join the rest, so that none of them replaces it.
    let own = take_own(&mut fields);
    if let Some(nested) = fields.get_mut("values").and_then(Value::as_object_mut).map(std::mem::take) {
        fields.extend(nested);
    }
    let own = own.or_else(|| take_own(&mut fields));
    if fields.get("answer").is_some_and(Value::is_null) {
        fields.shift_remove("answer");
    }
    let answer = fields.get("answer").and_then(Value::as_str).map(short_answer);
    fields.retain(|_, value| matches!(value, Value::Number(_) | Value::Bool(_) | Value::Null));
    let own = own.map(|value| (name.to_owned(), value));
    let mut scores = scores_of(own, fields, &format!("{name}."))?;
    if let Some((_, first)) = scores.first_mut() {
        first.answer = answer;
        if let Some(text) = explanation {
            first.explanation = Some(plain(&text));
        }
    }
    Ok(scores)
}

/// Harbor's files: the JSON one has named values and wins, and the other has one number.
pub fn reward(name: &str, json: Option<&[u8]>, text: Option<&[u8]>) -> Result<Scores, String> {
    match (json, text) {
        (Some(json), _) => {
            let fields =
                serde_json::from_slice(json).map_err(|error| format!("reward.json is not a JSON object: {error}"))?;
            scores_of(None, fields, "")
        }
        (None, Some(text)) => {
            let value = number(&String::from_utf8_lossy(text)).ok_or("reward.txt does not hold a finite number")?;
            Ok(single(name, Score::of(value)))
        }
        (None, None) => Err("the verifier wrote no reward file".into()),
    }
}

fn scores_of(own: Option<(String, Value)>, fields: Map<String, Value>, prefix: &str) -> Result<Scores, String> {
    let count = fields.len() + usize::from(own.is_some());
    if !(1..=MOST_VALUES).contains(&count) || fields.keys().any(|key| key.len() > LONGEST_NAME) {
        return Err(format!("there must be 1 to {MOST_VALUES} values, with names of at most {LONGEST_NAME} bytes"));
    }
    let score = |value: &Value| match (value.as_f64(), value.as_bool()) {
        (Some(number), _) => Score::of(number),
        (_, Some(passed)) => Score::passed(passed),
        _ => Score::unscored("the value is not a number"),
    };
    let named = fields.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value));
    Ok(own.into_iter().chain(named).map(|(name, value)| (name, score(&value))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(scores: Result<Scores, String>) -> Vec<(String, Option<f64>)> {
        scores.unwrap().into_iter().map(|(name, score)| (name, score.value)).collect()
    }

    #[test]
    fn only_a_finite_last_line_is_a_score() {
        assert_eq!(values(last_line("s", "1\nlog\r\n 0.25 \r\n\n")), [("s".into(), Some(0.25))]);
        for output in ["", "1\ndone", "NaN", "inf", "1e999", "1 of 2"] {
            assert!(last_line("s", output).is_err(), "{output}");
        }
    }

    #[test]
    fn named_values_keep_the_scorers_own_first() {
        let scores = named(
            "s",
            "log\n{\"speed\": 2, \"ok\": true, \"odd\": null, \"id\": \"1\", \"answer\": \"73\", \"failed\": [], \"value\": 0.5, \"explanation\": \"why\"}\n",
        );
        assert_eq!(scores.as_ref().unwrap()[0].explanation.as_deref(), Some("why"));
        assert_eq!(scores.as_ref().unwrap()[0].answer.as_deref(), Some("73"));
        let expected = [("s", Some(0.5)), ("s.speed", Some(2.0)), ("s.ok", Some(1.0)), ("s.odd", None)];
        assert_eq!(values(scores), expected.map(|(name, value)| (name.into(), value)));
        for output in ["{}", "[1]", "{\"value\": NaN}", "{\"explanation\": \"only\"}"] {
            assert!(named("s", output).is_err(), "{output}");
        }
    }

    #[test]
    fn a_nested_value_never_replaces_the_scorers_own() {
        for (output, expected) in [
            (r#"{"score": 1, "values": {"score": 0.3}}"#, vec![("s", 1.0), ("s.score", 0.3)]),
            (r#"{"score": 1, "values": {"value": 0.2}}"#, vec![("s", 1.0), ("s.value", 0.2)]),
            (r#"{"values": {"a": 2, "score": 0.3}}"#, vec![("s", 0.3), ("s.a", 2.0)]),
            (r#"{"value": 1, "values": 3}"#, vec![("s", 1.0), ("s.values", 3.0)]),
        ] {
            let expected = Vec::from_iter(expected.into_iter().map(|(name, value)| (name.into(), Some(value))));
            assert_eq!(values(named("s", output)), expected, "{output}");
        }
    }

    #[test]
    fn a_missing_or_broken_reward_is_no_score() {
        assert_eq!(values(reward("reward", Some(br#"{"a": 1}"#), Some(b"0"))), [("a".into(), Some(1.0))]);
        assert_eq!(values(reward("reward", None, Some(b"0.5\n"))), [("reward".into(), Some(0.5))]);
        assert!(reward("reward", None, None).is_err());
        assert!(reward("reward", Some(b""), Some(b"1")).is_err());
        assert!(reward("reward", None, Some(b"nan")).is_err());
    }
}
