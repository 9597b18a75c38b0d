//! Lets an eval name a column in any case, with or without the spaces, hyphens and underscores between its words.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use regex::regex;
use serde_json::{Map, Value};

use super::row::Row;

/// The columns that are read with no template.
const DEFAULTS: [&str; 4] = ["input", "target", "id", "choices"];

/// Each spelling is a copy of the cell, so a row could otherwise be made to grow without bound.
const MAX_SPELLINGS: usize = 6;

/// The names in `row.name`, `row['name']` and `row.get('name'`. ASCII classes keep the pattern quick to compile.
fn names_in(text: &str) -> impl Iterator<Item = &str> {
    let reference =
        regex!(r#"(?-u:\b)row(?:(?:\[|\.get\() *(?:'([^']+)'|"([^"]+)")|\.([A-Za-z0-9_\x{80}-\x{10FFFF}]+))"#);
    reference.captures_iter(text).filter_map(|found| Some(found.iter().skip(1).flatten().next()?.as_str()))
}

/// The columns that an eval reads.
#[derive(Clone, Debug, Default)]
pub(crate) struct Columns {
    /// The eval's spellings of each folded name. Sorted, so that a row is stored the same way each time.
    spellings: BTreeMap<String, BTreeSet<String>>,
}

impl Columns {
    /// Notes every column that a text anywhere in `eval` refers to.
    pub fn of(eval: &Value) -> Self {
        let mut columns = Self::default();
        columns.add(eval);
        columns
    }

    fn add(&mut self, value: &Value) {
        match value {
            Value::String(text) if text.contains("row") => {
                for name in names_in(text) {
                    let spellings = self.spellings.entry(folded(name).collect()).or_default();
                    if spellings.len() < MAX_SPELLINGS {
                        spellings.insert(name.into());
                    }
                }
            }
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(fields) => fields.values().for_each(|field| self.add(field)),
            _ => {}
        }
    }

    pub fn includes(&self, name: &str) -> bool {
        self.spellings.contains_key(name)
    }

    /// How many different columns of the eval's are among `names`.
    pub fn count_among<'a>(&self, names: impl Iterator<Item = &'a String>) -> usize {
        let names = names.map(|name| folded(name).collect::<String>());
        names.filter(|name| DEFAULTS.contains(&name.as_str()) || self.includes(name)).collect::<HashSet<_>>().len()
    }

    /// Gives each column the eval's spelling too. That is stored with the row, so trials need no such leniency.
    pub fn add_spellings(&self, row: &mut Row) -> Result<(), String> {
        let mut missing = Vec::new();
        for name in self.spellings.values().flatten().filter(|name| !row.fields.contains_key(*name)) {
            missing.extend(find(&row.fields, name)?.map(|(found, _)| (name, found.clone())));
        }
        for (name, found) in missing {
            for fields in [&mut row.fields, &mut row.as_written] {
                if let Some(value) = fields.get(&found).cloned() {
                    fields.insert(name.clone(), value);
                }
            }
        }
        Ok(())
    }
}

/// The column that `name` means. Two that fit must agree.
pub(super) fn find<'a>(fields: &'a Map<String, Value>, name: &str) -> Result<Option<(&'a String, &'a Value)>, String> {
    let mut fitting = fields.iter().filter(|(column, _)| folded(column).eq(folded(name)));
    let Some(first) = fitting.next() else { return Ok(None) };
    match fitting.find(|(_, value)| *value != first.1) {
        Some((second, _)) => Err(format!(
            "`{name}` could mean the column `{0}` or `{second}`; rename one, or name it exactly, as in row['{0}']",
            first.0
        )),
        None => Ok(Some(first)),
    }
}

/// A leading underscore counts, so that `_id` is not `id`.
fn folded(name: &str) -> impl Iterator<Item = char> {
    let joins_words = |letter: char| letter.is_whitespace() || matches!(letter, '_' | '-');
    let letters = name.trim().char_indices().filter(move |&(at, letter)| at == 0 || !joins_words(letter));
    letters.flat_map(|(_, letter)| letter.to_lowercase())
}
