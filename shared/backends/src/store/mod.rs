//! The database, which holds all durable state: Postgres in a cluster, SQLite when embedded.
//!
//! Every query is written once, and [`sql::Dialect`] holds what differs. Unless it says otherwise, a write is safe to
//! repeat after an error. Every statement has a deadline, so work that grows with a run is done in batches.
//!
//! The deadline is needed because a connection that was cut off never fails by itself.

mod admission;
mod blobs;
mod browse;
mod connect;
mod dispatch;
mod facts;
mod finishes;
mod fleet;
mod leases;
mod library;
mod migrations;
mod pages;
mod reopen;
mod run_metrics;
mod runs;
mod scores;
mod search;
mod sources;
mod sql;
mod tokens;
mod trials;
mod writes;

use std::sync::Arc;

use sqlx::AnyPool;

pub use self::admission::{NewRun, Request};
pub use self::blobs::Owner;
pub use self::browse::{Seek, TrialFilter, TrialLine, ValueFilter};
pub use self::dispatch::ActiveRun;
pub use self::facts::{Fact, Spend, StoredAsset};
pub use self::finishes::Cursor;
pub use self::leases::{Claim, SUSPICIOUS_DEATHS};
pub use self::library::LibraryEntry;
pub use self::run_metrics::{CompletedPage, CompletedTrial, MetricsClaim};
pub use self::runs::{RunHeader, RunRow, Summary};
pub use self::search::Excerpt;
pub use self::sources::Earlier;
pub use self::tokens::TokenRow;
pub use self::writes::{Change, LogPiece, Write};
use crate::objects::ObjectError;
use crate::retry::Outage;

#[derive(Clone)]
pub struct Store {
    reader: AnyPool,
    /// The same pool on Postgres. SQLite takes one writer at a time, and queueing here is quicker than its lock.
    writer: AnyPool,
    dialect: &'static sql::Dialect,
    deployment: Arc<str>,
    secret: Arc<str>,
    lease: std::time::Duration,
    places: blobs::Places,
}

impl Store {
    /// Generated when the database is created. It keeps apart the queues, counters and containers of different
    /// databases.
    pub fn deployment(&self) -> &str {
        &self.deployment
    }

    /// Generated with it, and never shown.
    pub fn secret(&self) -> &str {
        &self.secret
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the database is not available: {}", message_of(.0))]
    Unavailable(#[source] sqlx::Error),
    #[error("the database is not available: no answer")]
    TimedOut,
    #[error("database error: {}", message_of(.0))]
    Duplicate(#[source] sqlx::Error),
    #[error("database error: {}", message_of(.0))]
    Query(#[source] sqlx::Error),
    #[error("database error: a stored value cannot be read: {0}")]
    Json(#[from] serde_json::Error),
    #[error("database error: a file cannot be used: {0}")]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Objects(#[from] ObjectError),
    /// One of the store's own checks failed.
    #[error("database error: {0}")]
    Failed(String),
}

fn message_of(error: &sqlx::Error) -> String {
    error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().into())
}

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

impl Outage for StoreError {
    fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::TimedOut | Self::Objects(ObjectError::Unavailable(_)))
    }

    fn service(&self) -> Option<&str> {
        matches!(self, Self::Objects(_)).then_some("the object store")
    }
}

impl StoreError {
    fn is_broken_reference(&self) -> bool {
        matches!(self, Self::Query(sqlx::Error::Database(error)) if error.is_foreign_key_violation())
    }
}

/// [`crate::retry::retry_outages`], for the database and its object store.
pub async fn with_retry<T, F: Future<Output = Result<T>>>(call: impl FnMut() -> F) -> Result<T> {
    crate::retry::retry_outages("the database", call).await
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        use sqlx::Error::{Database, Io, PoolTimedOut, Protocol, Tls};
        let transient = match &error {
            Io(_) | Tls(_) | Protocol(_) | PoolTimedOut => true,
            Database(error) => error.code().is_some_and(|code| is_transient(&code)),
            _ => false,
        };
        match error.as_database_error() {
            _ if transient => Self::Unavailable(error),
            Some(refusal) if refusal.is_unique_violation() => Self::Duplicate(error),
            _ => Self::Query(error),
        }
    }
}

fn is_transient(code: &str) -> bool {
    if code.len() == 5 {
        // Postgres: connection, transaction state, deadlock, resources, shutdown, system.
        ["08", "25", "40", "53", "57", "58"].iter().any(|class| code.starts_with(class))
    } else {
        // SQLite: busy, locked, disk full; and a failed write, sync, truncation or growth, as over a quota.
        code.parse::<u32>()
            .is_ok_and(|extended| matches!(extended & 0xff, 5 | 6 | 13) || [778, 1034, 1546, 4874].contains(&extended))
    }
}
