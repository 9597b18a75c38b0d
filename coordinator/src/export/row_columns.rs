//! The dataset's own columns in a tabular export. They and their types are found by reading every row first.

use indexmap::IndexMap;
use serde_json::Value;

/// Rows that each have keys of their own would make a table of mostly empty cells.
const MOST_COLUMNS: usize = 256;
/// Inspect's samples and Harbor's tasks keep their columns under this key.
const NESTED: &str = "metadata";

/// Each can hold the values of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Empty,
    Whole,
    Number,
    Text,
}

/// By name, each with its JSON pointer into a row.
#[derive(Default)]
pub struct RowColumns(pub(super) IndexMap<String, (String, Kind)>);

impl Kind {
    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Empty,
            // A larger one is probably an id, and would lose digits beside a fraction.
            Value::Number(number) if number.as_i64().is_some_and(|whole| whole.unsigned_abs() < 1 << 53) => Self::Whole,
            Value::Number(number) if number.is_f64() => Self::Number,
            _ => Self::Text,
        }
    }
}

impl RowColumns {
    pub fn add(&mut self, row: &Value) {
        for (key, value) in row.as_object().into_iter().flatten() {
            match value.as_object().filter(|_| key == NESTED) {
                Some(inner) => inner.iter().for_each(|(key, value)| self.add_cell(&[NESTED, key], value)),
                None => self.add_cell(&[key], value),
            }
        }
    }

    fn add_cell(&mut self, path: &[&str], value: &Value) {
        let (name, has_room) = (path.join("."), self.0.len() < MOST_COLUMNS);
        match self.0.get_mut(&name) {
            Some((_, kind)) => *kind = Kind::of(value).max(*kind),
            None if has_room => {
                let steps = path.iter().map(|key| format!("/{}", key.replace('~', "~0").replace('/', "~1")));
                self.0.insert(name, (steps.collect(), Kind::of(value)));
            }
            None => {}
        }
    }
}
