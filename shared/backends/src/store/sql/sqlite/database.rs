//! An open SQLite file, as its own thread uses it.

use std::path::Path;

use rusqlite::types::{ToSqlOutput, ValueRef};
use rusqlite::{Connection, Error, OpenFlags, Result, ToSql};

use super::batch::BatchTable;
use crate::store::sql::{Form, Response, Row, Statement, Value};

const SESSION: &str = "PRAGMA busy_timeout = 30000; PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY;
    PRAGMA journal_size_limit = 67108864";
/// A stored result survives a power cut. Batches keep the cost of that small.
const DURABLE: &str = "PRAGMA synchronous = FULL";
const VOLATILE: &str = "PRAGMA synchronous = NORMAL";
const PREPARED_STATEMENTS: usize = 100;

pub struct Database {
    connection: Connection,
    batch: BatchTable,
}

impl Database {
    pub fn open(file: &Path) -> Result<Self> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(file, flags)?;
        connection.set_prepared_statement_cache_capacity(PREPARED_STATEMENTS);
        connection.execute_batch(SESSION)?;
        connection.execute_batch(DURABLE)?;
        Ok(Self { batch: BatchTable::add_to(&connection)?, connection })
    }

    pub fn is_in_transaction(&self) -> bool {
        !self.connection.is_autocommit()
    }

    pub fn run(&self, Statement { text, values, form, is_durable }: Statement) -> Result<Response> {
        if !is_durable {
            self.connection.execute_batch(VOLATILE)?;
        }
        let response = match form {
            Form::Single => self.query(&text, &values),
            Form::Batch { width } => self.batch.holding(values, width, || self.query(&text, &[])),
            Form::Script => self.connection.execute_batch(&text).map(|()| Response::default()),
        };
        if !is_durable {
            self.connection.execute_batch(DURABLE)?;
        }
        response
    }

    fn query(&self, text: &str, values: &[Value]) -> Result<Response> {
        let mut statement = self.connection.prepare_cached(text)?;
        // To SQLite, `$2` is a name. It numbers the names in the order in which they appear.
        for index in 1..=statement.parameter_count() {
            let name = statement.parameter_name(index).unwrap_or_default();
            let number = name.strip_prefix('$').and_then(|number| number.parse::<usize>().ok());
            let value = number.and_then(|number| values.get(number.checked_sub(1)?));
            let value = value.ok_or_else(|| Error::InvalidParameterName(name.into()))?;
            statement.raw_bind_parameter(index, value)?;
        }
        let width = statement.column_count();
        let rows = statement.raw_query().mapped(|row| decode(row, width)).collect::<Result<_>>()?;
        Ok(Response { rows, changed: self.connection.changes() })
    }
}

fn decode(row: &rusqlite::Row, width: usize) -> Result<Row> {
    let mut values = Vec::with_capacity(width);
    for column in 0..width {
        values.push(match row.get_ref(column)? {
            ValueRef::Null => Value::Text(None),
            ValueRef::Integer(number) => Value::Integer(Some(number)),
            ValueRef::Real(number) => Value::Real(Some(number)),
            text @ ValueRef::Text(_) => Value::Text(Some(text.as_str()?.into())),
            ValueRef::Blob(bytes) => Value::Bytes(Some(bytes.into())),
        });
    }
    Ok(Row(values))
}

impl ToSql for Value {
    fn to_sql(&self) -> Result<ToSqlOutput<'_>> {
        match self {
            Self::Integer(number) => number.to_sql(),
            Self::Real(number) => number.to_sql(),
            Self::Text(text) => text.to_sql(),
            Self::Bytes(bytes) => bytes.to_sql(),
        }
    }
}
