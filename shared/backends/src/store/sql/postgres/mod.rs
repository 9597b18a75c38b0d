//! The driver for Postgres. A batch goes as one array for each column.

mod tls;

use std::str::FromStr;
use std::time::Duration;

use futures::TryStreamExt;
use sqlx::postgres::types::Oid;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgRow};
use sqlx::{AssertSqlSafe, Column, ConnectOptions, Connection, Either, PgExecutor, PgPool, Row as _};

use super::deadline::{ACQUIRE_TIMEOUT, with_deadline};
use super::{Form, Response, Row, Statement, Value};
use crate::store::{Result, StoreError};

/// A frozen process must not keep its row locks. Every query is a look-up by key in tables whose statistics lag far
/// behind their size, so the planner is steered to indexes, and plans each time with the sizes of the moment.
const SESSION: &str = "SET idle_in_transaction_session_timeout = '5s'; SET jit = off;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET plan_cache_mode = force_custom_plan";

/// How long a connection that has nothing to do may take to answer.
const PING_TIMEOUT: Duration = Duration::from_secs(2);

const BYTEA: Oid = Oid(17);
const BIGINT: Oid = Oid(20);
const INTEGER: Oid = Oid(23);
const DOUBLE_PRECISION: Oid = Oid(701);

fn options(url: &str) -> Result<PgConnectOptions> {
    if !["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)) {
        return Err(StoreError::Failed("the database URL must start with postgres://".into()));
    }
    let url = tls::as_libpq_reads(url, |name| std::env::var(name).ok())?;
    Ok(PgConnectOptions::from_str(&url)?.disable_statement_logging())
}

pub async fn ping(url: &str) -> Result<()> {
    with_deadline(async { Ok(options(url)?.connect().await?.close().await?) }).await
}

pub fn pool(url: &str, connections: u32) -> Result<PgPool> {
    let pool = PgPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(ACQUIRE_TIMEOUT)
        .after_connect(|connection, _| Box::pin(async { sqlx::raw_sql(SESSION).execute(connection).await.map(drop) }))
        // A connection may fall silent for good. sqlx would wait on it for ever, and keep its place in the pool.
        .test_before_acquire(false)
        .before_acquire(|connection, _| Box::pin(check_connection(connection.ping())))
        .after_release(|connection, _| Box::pin(check_connection(connection.flush())));
    Ok(pool.connect_lazy_with(options(url)?))
}

/// An error has the pool drop the connection without a clean close.
async fn check_connection(exchange: impl Future<Output = sqlx::Result<()>>) -> sqlx::Result<bool> {
    tokio::time::timeout(PING_TIMEOUT, exchange).await.map_err(std::io::Error::from)??;
    Ok(true)
}

pub(super) async fn run<'c>(on: impl PgExecutor<'c>, statement: Statement) -> Result<Response> {
    let Statement { text, values, form, .. } = statement;
    let mut results = match form {
        Form::Script => on.fetch_many(sqlx::raw_sql(AssertSqlSafe(text))),
        Form::Single => on.fetch_many(values.into_iter().fold(sqlx::query(AssertSqlSafe(text)), bind_value)),
        Form::Batch { width } => {
            let bind = |query, first| bind_column(query, &values[first..], width);
            on.fetch_many((0..width).fold(sqlx::query(AssertSqlSafe(text)), bind))
        }
    };
    let mut response = Response::default();
    while let Some(result) = results.try_next().await? {
        match result {
            Either::Left(done) => response.changed += done.rows_affected(),
            Either::Right(row) => response.rows.push(decode(&row)?),
        }
    }
    Ok(response)
}

type Query = sqlx::query::Query<'static, sqlx::Postgres, sqlx::postgres::PgArguments>;

fn bind_value(query: Query, value: Value) -> Query {
    match value {
        Value::Integer(number) => query.bind(number),
        Value::Real(number) => query.bind(number),
        Value::Text(text) => query.bind(text),
        Value::Bytes(bytes) => query.bind(bytes),
    }
}

/// Binds the first of `cells`, and every `width`th after it.
fn bind_column(query: Query, cells: &[Value], width: usize) -> Query {
    macro_rules! array {
        ($variant:ident) => {
            query.bind(Vec::from_iter(cells.iter().step_by(width).map(|cell| match cell {
                Value::$variant(value) => value.as_ref(),
                _ => None,
            })))
        };
    }
    match cells[0] {
        Value::Integer(_) => array!(Integer),
        Value::Real(_) => array!(Real),
        Value::Text(_) => array!(Text),
        Value::Bytes(_) => array!(Bytes),
    }
}

fn decode(row: &PgRow) -> sqlx::Result<Row> {
    let mut values = Vec::with_capacity(row.len());
    for (at, column) in row.columns().iter().enumerate() {
        values.push(match column.type_info().oid() {
            Some(BIGINT | INTEGER) => Value::Integer(row.try_get_unchecked(at)?),
            Some(DOUBLE_PRECISION) => Value::Real(row.try_get_unchecked(at)?),
            Some(BYTEA) => Value::Bytes(row.try_get_unchecked(at)?),
            _ => Value::Text(row.try_get(at)?),
        });
    }
    Ok(Row(values))
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        use sqlx::Error::{Io, PoolTimedOut, Protocol, Tls};
        // Connection, transaction state, deadlock, resources, shutdown, system.
        let is_transient =
            |code: &str| ["08", "25", "40", "53", "57", "58"].iter().any(|class| code.starts_with(class));
        match error.as_database_error() {
            None if matches!(error, Io(_) | Tls(_) | Protocol(_) | PoolTimedOut) => Self::Unavailable(error.into()),
            Some(refusal) if refusal.code().is_some_and(|code| is_transient(&code)) => Self::Unavailable(error.into()),
            Some(refusal) if refusal.is_unique_violation() => Self::Duplicate(error.into()),
            Some(refusal) if refusal.is_foreign_key_violation() => Self::BrokenReference(error.into()),
            _ => Self::Query(error.into()),
        }
    }
}
