//! JSON whose numbers keep their digits. A `Value` rounds a whole number beyond 64 bits, and refuses one beyond 10³⁰⁸.

use std::fmt;
use std::str::FromStr;

use indexmap::IndexMap;
use serde::Serialize;
use serde::de::Error;
use serde_json::Value;
use serde_json::value::RawValue;

/// Leaves room for a transcript around the value, within the 128 levels that serde_json reads.
const MAX_DEPTH: usize = 100;

/// Of a key that is given twice only the last stays, so what is printed is what was checked.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum ExactJson {
    Text(String),
    List(Vec<Self>),
    Map(IndexMap<String, Self>),
    /// A number, `true`, `false` or `null`, as it was written.
    Literal(Box<RawValue>),
}

impl ExactJson {
    fn read(raw: &RawValue, depth: usize) -> serde_json::Result<Self> {
        let (text, inner) = (raw.get(), |raw| Self::read(raw, depth + 1));
        Ok(match text.as_bytes().first() {
            _ if depth > MAX_DEPTH => return Err(Error::custom(format!("it is over {MAX_DEPTH} levels deep"))),
            Some(b'"') => Self::Text(serde_json::from_str(text)?),
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(text)?;
                Self::List(items.into_iter().map(inner).collect::<Result<_, _>>()?)
            }
            Some(b'{') => {
                let fields: IndexMap<String, &RawValue> = serde_json::from_str(text)?;
                let fields = fields.into_iter().map(|(name, raw)| inner(raw).map(|field| (name, field)));
                Self::Map(fields.collect::<Result<_, _>>()?)
            }
            _ => Self::Literal(raw.to_owned()),
        })
    }

    /// With each number as near as a `Value` can hold it.
    pub fn rounded(&self) -> Value {
        match self {
            Self::Text(text) => text.as_str().into(),
            Self::List(items) => items.iter().map(Self::rounded).collect(),
            Self::Map(fields) => fields.iter().map(|(name, field)| (name.clone(), field.rounded())).collect(),
            Self::Literal(raw) => serde_json::from_str(raw.get())
                .unwrap_or_else(|_| if raw.get().starts_with('-') { f64::MIN } else { f64::MAX }.into()),
        }
    }

    /// The text itself, or a number or boolean as it was written.
    pub fn as_scalar(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Literal(raw) => Some(raw.get()).filter(|literal| *literal != "null"),
            Self::List(_) | Self::Map(_) => None,
        }
    }
}

/// Roughly the bytes of memory that a value holds.
pub fn json_size(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(json_size).sum(),
            Value::Object(fields) => fields.iter().map(|(name, field)| name.len() + json_size(field)).sum(),
            _ => 0,
        }
}

impl FromStr for ExactJson {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> serde_json::Result<Self> {
        Self::read(serde_json::from_str(text)?, 0)
    }
}

impl fmt::Display for ExactJson {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn numbers_keep_their_digits_and_a_key_its_last_value() {
        let json: ExactJson =
            r#" {"a": 1, "b": [1.50, -1e999, null], "\u0061": 18446744073709551617} "#.parse().unwrap();
        assert_eq!(json.to_string(), r#"{"a":18446744073709551617,"b":[1.50,-1e999,null]}"#);
        assert_eq!(json.rounded(), json!({"a": 2_f64.powi(64), "b": [1.5, f64::MIN, null]}));
    }

    #[test]
    fn nesting_cannot_overflow_the_stack() {
        let nested = |depth| format!("{}1{}", "[".repeat(depth), "]".repeat(depth)).parse::<ExactJson>();
        assert!(nested(MAX_DEPTH).is_ok() && nested(10_000).is_err());
    }
}
