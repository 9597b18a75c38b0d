//! Reading scores from what a command printed or wrote. An error says why there is no score.

use evalq_core::trial::{Score, Scores};
use serde_json::{Map, Value};

use crate::context::single;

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
    if let Some(Value::Object(values)) = fields.shift_remove("values") {
        fields.extend(values);
    }
    if fields.get("answer").is_some_and(Value::is_null) {
        fields.shift_remove("answer");
    }
    let own = ["value", "score"].into_iter().find(|key| fields.contains_key(*key));
    let answer = fields.get("answer").and_then(Value::as_str).map(short_answer);
    fields.retain(|key, value| {
        Some(key.as_str()) == own || matches!(value, Value::Number(_) | Value::Bool(_) | Value::Null)
    });
    let mut scores = scores_of(fields, |key| if Some(key) == own { name.into() } else { format!("{name}.{key}") })?;
    if let Some(own) = scores.get_index_of(name) {
        scores.move_index(own, 0);
    }
    if let Some((_, first)) = scores.first_mut() {
        first.answer = answer;
        if let Some(text) = explanation {
            first.explanation = Some(text.as_str().map_or_else(|| text.to_string(), Into::into));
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
            scores_of(fields, str::to_string)
        }
        (None, Some(text)) => {
            let value = number(&String::from_utf8_lossy(text)).ok_or("reward.txt does not hold a finite number")?;
            Ok(single(name, Score::of(value)))
        }
        (None, None) => Err("the verifier wrote no reward file".into()),
    }
}

fn scores_of(fields: Map<String, Value>, name_of: impl Fn(&str) -> String) -> Result<Scores, String> {
    if fields.is_empty() || fields.len() > MOST_VALUES || fields.keys().any(|key| key.len() > LONGEST_NAME) {
        return Err(format!("there must be 1 to {MOST_VALUES} values, with names of at most {LONGEST_NAME} bytes"));
    }
    let score = |value: &Value| match (value.as_f64(), value.as_bool()) {
        (Some(number), _) => Score::of(number),
        (_, Some(passed)) => Score::passed(passed),
        _ => Score::unscored("the value is not a number"),
    };
    Ok(fields.iter().map(|(key, value)| (name_of(key), score(value))).collect())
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
    fn a_missing_or_broken_reward_is_no_score() {
        assert_eq!(values(reward("reward", Some(br#"{"a": 1}"#), Some(b"0"))), [("a".into(), Some(1.0))]);
        assert_eq!(values(reward("reward", None, Some(b"0.5\n"))), [("reward".into(), Some(0.5))]);
        assert!(reward("reward", None, None).is_err());
        assert!(reward("reward", Some(b""), Some(b"1")).is_err());
        assert!(reward("reward", None, Some(b"nan")).is_err());
    }
}
