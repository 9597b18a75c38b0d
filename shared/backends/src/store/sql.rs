//! Statements: what differs between Postgres and SQLite, their deadline, and those over many rows at once.

use std::fmt::Write as _;
use std::time::Duration;

use futures::TryFutureExt;
use serde::de::DeserializeOwned;
use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, AnyConnection, AssertSqlSafe, Encode, Executor, Row, Transaction, Type};

use super::{Result, Store, StoreError};
use crate::telemetry::metrics;

pub struct Dialect {
    /// Milliseconds since 1970.
    pub now: &'static str,
    pub begin: &'static str,
    /// Makes other transactions that run this statement wait until this one ends.
    pub exclude_others: &'static str,
    pub blob: &'static str,
    /// Makes a column fit for `LIKE` with a pattern in lower case, so that ASCII letters match in either case.
    pub caseless: fn(&str) -> String,
    /// Changes a statement whose effect matters only to this process, so that it need not wait for the disk.
    pub volatile: fn(String) -> String,
    /// The text of a batch with this many rows and columns.
    rows: fn(usize, usize) -> String,
    /// A larger batch takes several statements.
    most_rows: usize,
    /// Whether those texts repeat, so that their statements are worth keeping prepared. That of one row always is.
    keeps_batches: bool,
}

pub static POSTGRES: Dialect = Dialect {
    now: "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)",
    begin: "BEGIN",
    exclude_others: "SET LOCAL client_min_messages = error; DO 'BEGIN PERFORM pg_advisory_xact_lock(435644099697); END'",
    blob: "BYTEA",
    caseless: |column| format!(r#"lower({column} COLLATE "C")"#),
    // The server may crash and the process live on.
    volatile: |statement| statement,
    rows: |rows, width| values(rows, width, |list, n| write!(list, "${n}")),
    most_rows: 512,
    keeps_batches: false,
};

pub static SQLITE: Dialect = Dialect {
    now: "CAST(unixepoch('subsec') * 1000 AS BIGINT)",
    // A volatile statement that fails leaves the setting changed.
    begin: "PRAGMA synchronous = FULL; BEGIN IMMEDIATE",
    exclude_others: "SELECT 1",
    blob: "BLOB",
    caseless: |column| column.into(),
    volatile: |statement| format!("PRAGMA synchronous = NORMAL; {statement}; PRAGMA synchronous = FULL"),
    // Preparing takes half as long as running, so there are few sizes. The rows that are not bound are NULL.
    // SQLite looks `$1` up by name, which is slow, so it gets `?`.
    rows: |rows, width| {
        let padded = values(rows.next_power_of_two(), width, |list, _| list.write_char('?'));
        format!("SELECT * FROM ({padded}) WHERE column1 IS NOT NULL")
    },
    most_rows: 64,
    keeps_batches: true,
};

/// For one statement. A connection to a host that was cut off never fails by itself, and sqlx waits for ever.
const DEADLINE: Duration = Duration::from_secs(60);

/// How many trials one statement may cover and stay far from its deadline: their rows alone, or their transcripts too.
pub const ROW_STRIDE: i64 = 10_000;
pub const TRANSCRIPT_STRIDE: i64 = 500;

/// The start and end of each stretch of `0..total`.
pub fn strides(total: i64, stride: i64) -> impl Iterator<Item = (i64, i64)> {
    (0..total).step_by(stride as usize).map(move |start| (start, total.min(start + stride)))
}

/// Gives one exchange with the database its deadline.
pub async fn with_deadline<T>(exchange: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(DEADLINE, exchange).await;
    Ok(answer.map_err(|_| StoreError::TimedOut)??)
}

/// A query that cannot be run without the deadline.
pub struct Statement(Query<'static, Any, AnyArguments>);

impl Statement {
    pub fn bind<'v>(self, value: impl Encode<'v, Any> + Type<Any>) -> Self {
        Self(self.0.bind(value))
    }

    pub fn fetch_all<'c>(
        self,
        on: impl Executor<'c, Database = Any>,
    ) -> impl Future<Output = Result<Vec<AnyRow>>> + Send {
        with_deadline(on.fetch_all(self.0))
    }

    pub fn fetch_one<'c>(self, on: impl Executor<'c, Database = Any>) -> impl Future<Output = Result<AnyRow>> + Send {
        with_deadline(on.fetch_one(self.0))
    }

    /// Says how many rows it changed.
    pub fn execute<'c>(self, on: impl Executor<'c, Database = Any>) -> impl Future<Output = Result<u64>> + Send {
        with_deadline(on.execute(self.0)).map_ok(|done| done.rows_affected())
    }
}

impl Store {
    /// A statement in which `{now}` stands for the database's clock.
    pub(super) fn query(&self, text: &str) -> Statement {
        Statement(sqlx::query(AssertSqlSafe(text.replace("{now}", self.dialect.now))))
    }

    /// Runs one statement that writes, and says how many rows it changed.
    pub(super) async fn write(&self, kind: &'static str, statement: Statement) -> Result<u64> {
        metrics::store_transaction(kind);
        statement.execute(&self.writer).await
    }

    pub(super) async fn begin(&self, kind: &'static str) -> Result<Transaction<'static, Any>> {
        metrics::store_transaction(kind);
        with_deadline(self.writer.begin_with(self.dialect.begin)).await
    }

    /// Other transactions that call this wait until this one ends.
    pub(super) async fn lock_out_others(&self, transaction: &mut AnyConnection) -> Result<()> {
        with_deadline(transaction.execute(self.dialect.exclude_others)).await.map(drop)
    }

    /// Runs `text` with `{rows}` standing for a `VALUES` list, in which `bind` fills `width` columns for each item.
    ///
    /// The run's id belongs in the rows. As a constant it can lead Postgres, which has no statistics on a new run, to
    /// scan all of that run.
    pub(super) async fn batch<T>(
        &self,
        connection: &mut AnyConnection,
        (text, width): (&str, usize),
        items: &[T],
        bind: impl Fn(Statement, &T) -> Statement,
    ) -> Result<Vec<AnyRow>> {
        let mut returned = Vec::new();
        for chunk in items.chunks(self.dialect.most_rows) {
            let Statement(query) = self.query(&text.replace("{rows}", &(self.dialect.rows)(chunk.len(), width)));
            let statement = Statement(query.persistent(self.dialect.keeps_batches || chunk.len() == 1));
            returned.extend(chunk.iter().fold(statement, &bind).fetch_all(&mut *connection).await?);
        }
        Ok(returned)
    }

    /// A [`Store::batch`] that only reads.
    pub(super) async fn read_batch<T>(
        &self,
        statement: (&str, usize),
        items: &[T],
        bind: impl Fn(Statement, &T) -> Statement,
    ) -> Result<Vec<AnyRow>> {
        if items.is_empty() {
            return Ok(Vec::new());
        }
        self.batch(&mut *self.reader.acquire().await?, statement, items, bind).await
    }
}

/// `placeholder` writes the one with this number.
fn values(rows: usize, width: usize, placeholder: fn(&mut String, usize) -> std::fmt::Result) -> String {
    let mut list = String::from("VALUES ");
    for cell in 0..rows * width {
        list += match (cell, cell % width) {
            (0, _) => "(",
            (_, 0) => "),(",
            _ => ",",
        };
        let _ = placeholder(&mut list, cell + 1);
    }
    list + ")"
}

/// Reads columns in the forms that the tables use.
pub trait Columns {
    fn number(&self, column: usize) -> Result<i64>;
    fn text(&self, column: usize) -> Result<String>;
    /// NULL reads as JSON's `null`.
    fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T>;
    fn parsed<T: std::str::FromStr<Err = String>>(&self, column: usize) -> Result<T>;
    fn maybe_parsed<T: std::str::FromStr<Err = String>>(&self, column: usize) -> Result<Option<T>>;
}

impl Columns for AnyRow {
    fn number(&self, column: usize) -> Result<i64> {
        Ok(self.try_get(column)?)
    }

    fn text(&self, column: usize) -> Result<String> {
        Ok(self.try_get(column)?)
    }

    fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        Ok(serde_json::from_str(self.try_get::<Option<&str>, _>(column)?.unwrap_or("null"))?)
    }

    fn parsed<T: std::str::FromStr<Err = String>>(&self, column: usize) -> Result<T> {
        self.try_get::<&str, _>(column)?.parse().map_err(StoreError::Failed)
    }

    fn maybe_parsed<T: std::str::FromStr<Err = String>>(&self, column: usize) -> Result<Option<T>> {
        self.try_get::<Option<&str>, _>(column)?.map(str::parse).transpose().map_err(StoreError::Failed)
    }
}
