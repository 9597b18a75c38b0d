//! Refuses text where the eval wants a number or a boolean. In Jinja `"2" >= 3` and `"false"` both hold, and every
//! cell of a table is text, so the wrong rows would be chosen without a word.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::Row;
use super::columns::{REFERENCE, named_by};
use crate::faults::excerpt;
use crate::template::{is_template, sole_expression};

const CONDITIONS: [&str; 2] = ["filter", "when"];
const LABELS: [&str; 2] = ["group_by", "cluster_by"];
/// Braces in these are the shell's.
const COMMANDS: [&str; 3] = ["run", "setup", "install"];

/// What follows a value that is compared with a number or a boolean, and what precedes one.
#[expect(clippy::unwrap_used, reason = "the patterns are fixed")]
static COMPARISON: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [
        r"^[\])]? *(?:[<>]=?|[=!]=|(?:not )?in *[\[(]) *(?:-?[0-9]|(?i-u:(?:true|false)\b))",
        r"(?:^|[ ({])-?[0-9.]+ *(?:[<>]=?|[=!]=) *$",
    ]
    .map(|pattern| Regex::new(pattern).unwrap())
});

#[derive(Default)]
pub(super) struct TextCells {
    compared: BTreeSet<String>,
    /// Columns that are a condition by themselves.
    tested: BTreeSet<String>,
}

impl TextCells {
    pub fn of(eval: &Value) -> Self {
        let mut cells = Self::default();
        cells.add("", eval);
        cells
    }

    fn add(&mut self, key: &str, value: &Value) {
        match value {
            Value::String(code) if CONDITIONS.contains(&key) => {
                self.add_comparisons(code);
                self.add_tests(sole_expression(code).unwrap_or(code));
            }
            Value::String(code) if LABELS.contains(&key) || (is_template(code) && !COMMANDS.contains(&key)) => {
                self.add_comparisons(code);
            }
            Value::Array(items) => items.iter().for_each(|item| self.add(key, item)),
            Value::Object(fields) => fields.iter().for_each(|(key, field)| self.add(key, field)),
            _ => {}
        }
    }

    fn add_comparisons(&mut self, code: &str) {
        let mut since = 0;
        for found in REFERENCE.captures_iter(code) {
            let [follows, precedes] = &*COMPARISON;
            let (before, after) = (&code[since..found.get_match().start()], &code[found.get_match().end()..]);
            // In `len(row.a) > 3` the bracket closes a call, and in `3 < row.a | int` the filter comes first.
            let is_called = after.starts_with(')') && !found[0].contains("get(");
            let is_converted = after.trim_start_matches([']', ')', ' ']).starts_with(['|', '.', '[']);
            if (follows.is_match(after) && !is_called) || (precedes.is_match(before) && !is_converted) {
                self.compared.extend(named_by(&found).map(String::from));
            }
            since = found.get_match().end();
        }
    }

    fn add_tests(&mut self, condition: &str) {
        for part in condition.split(" and ").flat_map(|part| part.split(" or ")) {
            let part = part.trim_matches([' ', '(', ')']).trim_start_matches("not ").trim_end_matches(']');
            let whole = REFERENCE.captures(part).filter(|found| found[0].len() == part.len());
            self.tested.extend(whole.as_ref().and_then(named_by).map(String::from));
        }
    }

    pub fn check(&self, row: &Row) -> Result<(), String> {
        let text = |name| Some((name, row.fields.get::<String>(name)?.as_str()?));
        let is_any = |cell: &str, words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(cell.trim()));
        let refuse = |name: &str, cell: &str, why: &str, filter: &str| {
            let (name, cell) = (excerpt(name), excerpt(cell));
            Err(format!("`{name}` is the text `{cell}`, {why}; write `row.{name} | {filter}`"))
        };
        for (name, cell) in self.compared.iter().filter_map(text) {
            if cell.trim().parse::<f64>().is_ok_and(f64::is_finite) {
                return refuse(name, cell, "which cannot be compared with a number", "float");
            } else if is_any(cell, &["true", "false"]) {
                return refuse(name, cell, "which is not a boolean", "lower == 'true'");
            }
        }
        match self.tested.iter().filter_map(text).find(|(_, cell)| is_any(cell, &["false", "no", "0"])) {
            Some((name, cell)) => {
                refuse(name, cell, "which counts as true", &format!("lower != '{}'", cell.to_lowercase()))
            }
            None => Ok(()),
        }
    }
}
