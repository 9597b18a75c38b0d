//! Statements, which run alike on Postgres and SQLite. Each has a driver of its own.

mod deadline;
mod dialect;
mod pool;
pub mod postgres;
pub mod sqlite;
mod strides;
mod value;

pub use self::dialect::{Dialect, POSTGRES, SQLITE};
pub use self::pool::{Executor, Pool, Transaction};
pub use self::strides::{ROW_STRIDE, TRANSCRIPT_STRIDE, strides};
pub use self::value::Row;
use self::value::{ToValue, Value};
use super::{Result, Store, StoreError};
use crate::telemetry::metrics;

#[must_use]
pub struct Statement {
    text: String,
    values: Vec<Value>,
    form: Form,
    is_durable: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// The values are `$1`, `$2` and so on.
    Single,
    /// The values are the cells of a table, row after row.
    Batch { width: usize },
    /// Any number of statements, without values.
    Script,
}

#[derive(Default)]
pub struct Response {
    rows: Vec<Row>,
    changed: u64,
}

impl Statement {
    fn new(text: String, form: Form) -> Self {
        Self { text, values: Vec::new(), form, is_durable: true }
    }

    pub fn script(text: impl Into<String>) -> Self {
        Self::new(text.into(), Form::Script)
    }

    pub fn bind(mut self, value: impl ToValue) -> Self {
        self.values.push(value.to_value());
        self
    }

    /// For a write outside a transaction that matters only while the processes which made it live. SQLite then does not
    /// wait for the disk. Postgres does, since it may crash while they live on.
    pub fn volatile(self) -> Self {
        Self { is_durable: false, ..self }
    }

    async fn run(self, on: impl Executor) -> Result<Response> {
        if self.form == (Form::Batch { width: 0 }) { Ok(Response::default()) } else { on.run(self).await }
    }

    pub async fn fetch_all(self, on: impl Executor) -> Result<Vec<Row>> {
        Ok(self.run(on).await?.rows)
    }

    pub async fn fetch_optional(self, on: impl Executor) -> Result<Option<Row>> {
        Ok(self.fetch_all(on).await?.into_iter().next())
    }

    pub async fn fetch_one(self, on: impl Executor) -> Result<Row> {
        self.fetch_optional(on).await?.ok_or_else(|| StoreError::Failed("a row is missing".into()))
    }

    /// Says how many rows it changed.
    pub async fn execute(self, on: impl Executor) -> Result<u64> {
        Ok(self.run(on).await?.changed)
    }
}

impl Store {
    /// A statement in which `{now}` stands for the database's clock.
    pub(super) fn query(&self, text: &str) -> Statement {
        Statement::new(text.replace("{now}", self.dialect.now), Form::Single)
    }

    /// A [`Store::query`] in which `{rows}` selects one row for each item, with the columns that `bind` fills. It
    /// must bind the same types for every item, and nothing may be bound afterwards. With no items it is not sent.
    ///
    /// The run's id belongs in the rows. As a constant it can lead Postgres, which has no statistics on a new run, to
    /// scan all of that run.
    pub(super) fn batch<T>(&self, text: &str, items: &[T], bind: impl Fn(Statement, &T) -> Statement) -> Statement {
        let mut statement = items.iter().fold(Statement::new(String::new(), Form::Batch { width: 0 }), bind);
        if let Some(width) = statement.values.len().checked_div(items.len()) {
            statement.text = self.query(&text.replace("{rows}", &(self.dialect.rows)(width))).text;
            statement.form = Form::Batch { width };
        }
        statement
    }

    /// Runs one statement that writes, and says how many rows it changed.
    pub(super) async fn write(&self, kind: &'static str, statement: Statement) -> Result<u64> {
        metrics::store_transaction(kind);
        statement.execute(&self.writer).await
    }

    pub(super) async fn begin(&self, kind: &'static str) -> Result<Transaction> {
        metrics::store_transaction(kind);
        self.writer.begin().await
    }

    /// Other transactions that call this wait until this one ends.
    pub(super) async fn lock_out_others(&self, transaction: &mut Transaction) -> Result<()> {
        Statement::script(self.dialect.exclude_others).execute(transaction).await.map(drop)
    }
}
