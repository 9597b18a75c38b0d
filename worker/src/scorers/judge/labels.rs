//! Reads the verdict of a judge that has its own prompt: one of its labels, or a rating. Where it gives several, they
//! must agree, since any of them may be a quotation of the judged text.

use evalq_core::plan::{JudgeScorer, Scale};
use evalq_core::words::plain;
use indexmap::IndexMap;
use regex::Regex;
use serde_json::Value;

use crate::scorers::text::json::objects;

pub struct Labels {
    grades: IndexMap<String, f64>,
    scale: Option<Scale>,
    pattern: Option<Regex>,
    field: Option<String>,
}

/// Without the Markdown, quotes, brackets or full stop around it.
fn bare(text: &str) -> &str {
    let is_wrapping = |character: char| character.is_whitespace() || "*_`#\"'“”[]()".contains(character);
    text.trim_start_matches(is_wrapping).trim_end_matches(|character| is_wrapping(character) || character == '.')
}

impl Labels {
    pub fn new(JudgeScorer { grades, scale, pattern, field, .. }: &JudgeScorer) -> Result<Self, regex::Error> {
        let pattern = pattern.as_deref().map(Regex::new).transpose()?;
        Ok(Self { grades: grades.clone(), scale: *scale, pattern, field: field.clone() })
    }

    pub fn read(&self, reply: &str) -> Result<f64, &'static str> {
        let given = match (&self.pattern, &self.field) {
            (Some(pattern), _) => self.by_pattern(pattern, reply)?,
            (None, Some(field)) => self.by_field(field, reply)?,
            (None, None) => self.by_lines(reply)?,
        };
        match given.split_first() {
            Some((first, rest)) if rest.iter().any(|other| other != first) => Err("the judge's grades disagree"),
            Some((Some(value), _)) => Ok(*value),
            _ if self.scale.is_some() => Err("the judge's grade is not on the scale"),
            _ => Err("the judge's label is none of the `grades`"),
        }
    }

    fn by_pattern(&self, pattern: &Regex, reply: &str) -> Result<Vec<Option<f64>>, &'static str> {
        let found = pattern.captures_iter(reply).map(|groups| {
            self.value(groups.iter().skip(1).flatten().next().unwrap_or_else(|| groups.get_match()).as_str())
        });
        let mut values = Vec::from_iter(found);
        if values.is_empty() {
            return Err("the `pattern` is not in the judge's reply");
        }
        // A loose pattern also matches the judge's prose.
        values.retain(|value| value.is_some() || self.scale.is_some());
        Ok(values)
    }

    fn by_field(&self, field: &str, reply: &str) -> Result<Vec<Option<f64>>, &'static str> {
        let mut values = Vec::new();
        for piece in objects(reply) {
            let Ok(object) = serde_json::from_str::<Value>(piece) else {
                if piece.contains(field.rsplit('.').next().unwrap_or(field)) {
                    return Err("the judge's JSON is broken");
                }
                continue;
            };
            let found = object.get(field).or_else(|| field.split('.').try_fold(&object, |inner, key| inner.get(key)));
            values.extend(found.map(|label| self.value(&plain(label))));
        }
        if values.is_empty() { Err("the judge gave no JSON with the `field`") } else { Ok(values) }
    }

    /// The label must be all of the reply's first or last line.
    fn by_lines(&self, reply: &str) -> Result<Vec<Option<f64>>, &'static str> {
        let lines = reply.lines().filter(|line| line.contains(|it: char| !it.is_whitespace() && it != '`'));
        let mut values = Vec::from_iter(lines.map(|line| self.value(line)));
        if [values.first(), values.last()].into_iter().flatten().all(Option::is_none) {
            return Err("the judge's reply is no grade by itself; if it says more, add `pattern` or `field`");
        }
        values.retain(Option::is_some);
        Ok(values)
    }

    /// Case and wrapping count only where they tell two labels apart.
    fn value(&self, label: &str) -> Option<f64> {
        let number = |text: &str| bare(text).parse::<f64>().ok();
        if let Some([low, high]) = self.scale.map(Scale::ends) {
            return number(label).filter(|rating| (low..=high).contains(rating));
        }
        let is_alike = |known: &str| {
            (!bare(label).is_empty() && bare(known).to_lowercase() == bare(label).to_lowercase())
                || number(known).is_some_and(|known| number(label) == Some(known))
        };
        let exact = self.grades.get(label.trim()).or(self.grades.get(bare(label)));
        let mut alike = self.grades.iter().filter(|(known, _)| is_alike(known)).map(|(_, value)| value);
        exact.or_else(|| alike.next().filter(|first| alike.all(|other| other == *first))).copied()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[track_caller]
    fn check(mut keys: Value, cases: &[(&str, Option<f64>)]) {
        keys["model"] = json!("a/b");
        let labels = Labels::new(&serde_json::from_value(keys).unwrap()).unwrap();
        for (reply, value) in cases {
            assert_eq!(labels.read(reply).ok(), *value, "{reply}");
        }
    }

    #[test]
    fn a_bare_label_is_a_whole_line_at_either_end() {
        let cases = [
            ("A", Some(1.)),
            ("**b.**", Some(0.)),
            ("It declines.\n\nNot attempted", Some(0.25)),
            ("```\nB\n```", Some(0.)),
            ("A\nIt matches.", Some(1.)),
            ("A wrong answer.", None),
            ("It says:\nA\nwhich is wrong.", None),
            ("A\nB", None),
            ("D", None),
            ("", None),
        ];
        check(json!({"grades": {"A": 1, "B": 0, "NOT ATTEMPTED": 0.25}}), &cases);
        check(json!({"grades": {"ab": 1, "AB": 0}}), &[("AB.", Some(0.)), ("ab", Some(1.)), ("Ab", None)]);
    }

    #[test]
    fn every_match_of_a_pattern_must_agree() {
        let cases =
            [("Rating: [[7.5]]", Some(7.5)), ("It says [[10]]. Rating: [[2]]", None), ("[[11]]", None), ("7", None)];
        check(json!({"scale": [1, 10], "pattern": r"\[\[(.*?)\]\]"}), &cases);
        let cases = [("correct: perhaps\ncorrect: Yes", Some(1.)), ("correct: perhaps", None)];
        check(json!({"grades": {"yes": 1, "no": 0}, "pattern": r"correct: (\w+)"}), &cases);
    }

    #[test]
    fn a_field_is_read_only_from_whole_json() {
        let cases = [
            ("```json\n{\"verdict\": {\"met\": true}}\n```", Some(1.)),
            (r#"For {x}, {"why": "it says {\"verdict.met\": true}", "verdict.met": "False"}"#, Some(0.)),
            (r#"{"why": oops {"verdict": {"met": true}}, "verdict": {"met": false}}"#, None),
            (r#"It says {"verdict": {"met": true}}. {"verdict": {"met": false}}"#, None),
            (r#"{"verdict": {"met": null}}"#, None),
            ("true", None),
        ];
        check(json!({"grades": {"true": 1, "false": 0}, "field": "verdict.met"}), &cases);
        check(json!({"grades": {"2": 1, "1": 0}, "field": "n"}), &[(r#"{"n": 2.0}"#, Some(1.))]);
    }
}
