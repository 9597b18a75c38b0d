//! The database, which holds all durable state: Postgres in a cluster, SQLite when embedded.
//!
//! Every query is written once, and [`sql::Dialect`] holds what differs. Unless it says otherwise, a write is safe to
//! repeat after an error. Every statement has a deadline, so work that grows with a run is done in strides.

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
pub use self::sources::ReusableTrial;
pub use self::tokens::TokenRow;
pub use self::writes::{Change, LogPiece, Write};
use crate::objects::ObjectError;
use crate::retry::Outage;

#[derive(Clone)]
pub struct Store {
    reader: sql::Pool,
    /// The same pool on Postgres. SQLite takes one writer at a time, and queueing here is quicker than its lock.
    writer: sql::Pool,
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
    #[error("the database is not available: {0}")]
    Unavailable(#[source] DriverError),
    #[error("the database is not available: no answer")]
    TimedOut,
    #[error("database error: {0}")]
    Duplicate(#[source] DriverError),
    #[error("database error: {0}")]
    BrokenReference(#[source] DriverError),
    #[error("database error: {0}")]
    Query(#[source] DriverError),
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

#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error("{}", .0.as_database_error().map_or_else(|| .0.to_string(), |error| error.message().into()))]
    Postgres(#[from] sqlx::Error),
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error("cannot start a thread: {0}")]
    Thread(#[from] std::io::Error),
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

/// [`crate::retry::retry_outages`], for the database and its object store.
pub async fn with_retry<T, F: Future<Output = Result<T>>>(call: impl FnMut() -> F) -> Result<T> {
    crate::retry::retry_outages("the database", call).await
}
