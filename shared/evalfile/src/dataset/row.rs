//! A dataset row, and a reading of JSON that drops no repeated key and rounds no identifier.

use std::fmt;

use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Number, Value};

use crate::limits::{MAX_ROW_DEPTH, MAX_ROW_VALUES};

#[derive(Clone, Debug, Default)]
pub(crate) struct Row {
    pub fields: Map<String, Value>,
    /// The fields that hold a number which would print in another way (`1.50`), with such numbers as text.
    pub as_written: Map<String, Value>,
    /// Whether its file can hold nothing but text.
    pub is_from_table: bool,
}

pub(crate) struct JsonError {
    /// How many lines below the row's first the error is.
    pub lines_in: usize,
    pub message: String,
}

impl From<Map<String, Value>> for Row {
    fn from(fields: Map<String, Value>) -> Self {
        Self { fields, ..Self::default() }
    }
}

impl TryFrom<Value> for Row {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value {
            Value::Object(fields) => Ok(fields.into()),
            _ => Err("a row must be a map, such as {input: …, target: …}".into()),
        }
    }
}

impl Row {
    pub fn parse(text: &str) -> Result<Self, JsonError> {
        let mut row = Self::default();
        let mut reading = RowVisitor { row: Some(&mut row.as_written), ..RowVisitor::default() };
        let mut json = serde_json::Deserializer::from_str(text);
        match json.deserialize_map(&mut reading).and_then(|value| json.end().map(|()| value)) {
            Ok(Value::Object(fields)) => row.fields = fields,
            Ok(_) => {}
            Err(error) => return Err(describe(text, &error)),
        }
        Ok(row)
    }
}

/// Any JSON value, by the same rules as a row.
pub(super) fn parse_value(text: &str) -> Result<Value, String> {
    serde_json::from_str(text).and_then(|raw| RowVisitor::default().value(raw)).map_err(|error| without_place(&error))
}

fn describe(text: &str, error: &serde_json::Error) -> JsonError {
    let lines_in = error.line().saturating_sub(1);
    if error.is_data() {
        return JsonError { lines_in, message: without_place(error) };
    }
    let line = text.lines().nth(lines_in).unwrap_or_default();
    let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
    let hint = match rest.starts_with("NaN") || rest.starts_with("Infinity") {
        true => "; JSON has no NaN or Infinity, so write null",
        false if rest.starts_with(['/', '#']) => "; JSON has no comments",
        false => "",
    };
    JsonError {
        lines_in,
        message: format!("not valid JSON: {} at column {}{hint}", without_place(error), error.column()),
    }
}

fn without_place(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause).to_owned()
}

#[derive(Default)]
struct RowVisitor<'a> {
    /// Receives the outermost object's `as_written`.
    row: Option<&'a mut Map<String, Value>>,
    values: usize,
    depth: usize,
    /// Whether a number was met that prints in another way than it was written.
    respelled: bool,
    /// Whether to keep such numbers as text.
    keep_spelling: bool,
}

impl RowVisitor<'_> {
    fn value<E: de::Error>(&mut self, raw: &RawValue) -> Result<Value, E> {
        self.values += 1;
        if self.values > MAX_ROW_VALUES || self.depth >= MAX_ROW_DEPTH {
            let limits = format!("{MAX_ROW_VALUES} values or {MAX_ROW_DEPTH} levels");
            return Err(E::custom(format!("the row is over the limit of {limits}")));
        }
        let text = raw.get();
        self.depth += 1;
        let value = match text.as_bytes().first() {
            Some(b'{' | b'[') => serde_json::Deserializer::from_str(text).deserialize_any(&mut *self),
            Some(b'-' | b'0'..=b'9') => Ok(self.number(text)),
            _ => serde_json::from_str(text),
        };
        self.depth -= 1;
        value.map_err(|error| E::custom(without_place(&error)))
    }

    fn number(&mut self, text: &str) -> Value {
        match text.parse::<Number>() {
            Ok(number) if !number.is_f64() || number.to_string() == text => number.into(),
            Ok(number) if text.contains(['.', 'e', 'E']) && !self.keep_spelling => {
                self.respelled = true;
                number.into()
            }
            // A whole number beyond 64 bits would lose digits as a float.
            _ => text.into(),
        }
    }
}

impl<'de> Visitor<'de> for &mut RowVisitor<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a row, which is a JSON object in braces")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut values = Vec::new();
        while let Some(raw) = items.next_element()? {
            values.push(self.value(raw)?);
        }
        Ok(Value::Array(values))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut as_written = self.row.take();
        let mut fields = Map::new();
        while let Some((key, raw)) = entries.next_entry::<String, &RawValue>()? {
            if fields.contains_key(&key) {
                return Err(de::Error::custom(format!("the key `{key}` is given twice")));
            }
            let value = self.value(raw)?;
            if let Some(as_written) = &mut as_written
                && std::mem::take(&mut self.respelled)
                && !holds_objects(&value)
            {
                as_written.insert(key.clone(), RowVisitor { keep_spelling: true, ..RowVisitor::default() }.value(raw)?);
            }
            fields.insert(key, value);
        }
        Ok(Value::Object(fields))
    }
}

/// Such a value is used as JSON, in which a number must stay a number.
fn holds_objects(value: &Value) -> bool {
    value.is_object()
        || value.as_array().is_some_and(|items| items.iter().any(|item| item.is_object() || item.is_array()))
}
