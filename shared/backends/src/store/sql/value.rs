//! The values that statements take, and the rows that they return.

use std::str::FromStr;

use serde::de::DeserializeOwned;

use crate::store::{Result, StoreError};

/// Postgres needs the type of a NULL too.
#[derive(Debug)]
pub enum Value {
    Integer(Option<i64>),
    Real(Option<f64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

impl Value {
    fn is_null(&self) -> bool {
        matches!(self, Self::Integer(None) | Self::Real(None) | Self::Text(None) | Self::Bytes(None))
    }
}

pub trait ToValue {
    const NULL: Value;

    fn to_value(&self) -> Value;
}

macro_rules! to_value {
    ($($type:ty => $variant:ident),*) => {$(
        impl ToValue for $type {
            const NULL: Value = Value::$variant(None);

            fn to_value(&self) -> Value {
                Value::$variant(Some(self.to_owned()))
            }
        }
    )*};
}

to_value!(i64 => Integer, f64 => Real, str => Text, String => Text, [u8] => Bytes);

impl<T: ToValue + ?Sized> ToValue for &T {
    const NULL: Value = T::NULL;

    fn to_value(&self) -> Value {
        T::to_value(self)
    }
}

impl<T: ToValue> ToValue for Option<T> {
    const NULL: Value = T::NULL;

    fn to_value(&self) -> Value {
        self.as_ref().map_or(T::NULL, T::to_value)
    }
}

pub struct Row(pub(super) Vec<Value>);

fn unexpected(column: usize) -> StoreError {
    StoreError::Failed(format!("column {column} of a row has an unexpected type"))
}

impl Row {
    fn read<'a, T>(&'a self, column: usize, typed: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        match self.0.get(column) {
            Some(value) if value.is_null() => Ok(None),
            value => value.and_then(typed).map(Some).ok_or_else(|| unexpected(column)),
        }
    }

    pub fn maybe_number(&self, column: usize) -> Result<Option<i64>> {
        self.read(column, |value| if let Value::Integer(number) = value { *number } else { None })
    }

    pub fn maybe_real(&self, column: usize) -> Result<Option<f64>> {
        self.read(column, |value| if let Value::Real(number) = value { *number } else { None })
    }

    pub fn maybe_str(&self, column: usize) -> Result<Option<&str>> {
        self.read(column, |value| if let Value::Text(text) = value { text.as_deref() } else { None })
    }

    pub fn number(&self, column: usize) -> Result<i64> {
        self.maybe_number(column)?.ok_or_else(|| unexpected(column))
    }

    pub fn str(&self, column: usize) -> Result<&str> {
        self.maybe_str(column)?.ok_or_else(|| unexpected(column))
    }

    pub fn text(&self, column: usize) -> Result<String> {
        self.str(column).map(String::from)
    }

    pub fn into_bytes(self, column: usize) -> Result<Vec<u8>> {
        match self.0.into_iter().nth(column) {
            Some(Value::Bytes(Some(bytes))) => Ok(bytes),
            _ => Err(unexpected(column)),
        }
    }

    /// NULL reads as JSON's `null`.
    pub fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        Ok(serde_json::from_str(self.maybe_str(column)?.unwrap_or("null"))?)
    }

    pub fn parsed<T: FromStr<Err = String>>(&self, column: usize) -> Result<T> {
        self.str(column)?.parse().map_err(StoreError::Failed)
    }

    pub fn maybe_parsed<T: FromStr<Err = String>>(&self, column: usize) -> Result<Option<T>> {
        self.maybe_str(column)?.map(str::parse).transpose().map_err(StoreError::Failed)
    }
}
