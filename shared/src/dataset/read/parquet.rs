//! Reads the rows of a Parquet file.

use std::fs::File;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::file::reader::SerializedFileReader;
use parquet::record::reader::RowIter;
use parquet::record::{self, Field};
use serde_json::{Map, Value};

use super::Rows;
use crate::dataset::row::Row;

/// Small, because a cell may hold an image.
const BATCH_ROWS: usize = 64;

pub(super) fn rows(file: File) -> io::Result<Rows> {
    let reader = SerializedFileReader::new(file).map_err(io::Error::other)?;
    let mut remaining = Some(RowIter::from_file_into(Box::new(reader)).with_batch_size(BATCH_ROWS));
    let rows = std::iter::from_fn(move || {
        let mut records = remaining.take()?;
        // The crate panics on some damaged files, and on column types that it does not know.
        let row = match catch_unwind(AssertUnwindSafe(|| records.next().map(|record| record.map(fields)))) {
            Ok(row) => row?.map(Row::from).map_err(|error| error.to_string()),
            Err(_) => Err("the file is damaged, or has a column of a type that cannot be read".into()),
        };
        remaining = row.is_ok().then_some(records);
        Some(row)
    });
    Ok(Box::new((1..).zip(rows)))
}

fn fields(record: record::Row) -> Map<String, Value> {
    record.into_columns().into_iter().map(|(name, field)| (name, value(field))).collect()
}

fn value(field: Field) -> Value {
    match field {
        Field::Str(text) => Value::String(text),
        // Widening the bits would turn 0.1 into 0.10000000149011612.
        Field::Float(number) => number.to_string().parse::<f64>().map_or(Value::Null, Value::from),
        // Some writers do not mark their text as such. Other bytes, such as an image's, become base64.
        Field::Bytes(bytes) if bytes.as_utf8().is_ok() => bytes.as_utf8().unwrap_or_default().into(),
        // The crate would write `18.`.
        Field::Decimal(ref decimal) if decimal.scale() == 0 => field.to_string().trim_end_matches('.').into(),
        Field::Group(record) => Value::Object(fields(record)),
        Field::ListInternal(list) => list.elements().iter().cloned().map(value).collect(),
        other => other.to_json_value(),
    }
}
