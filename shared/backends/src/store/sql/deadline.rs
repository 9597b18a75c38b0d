//! How long an exchange with the database may take.

use std::time::Duration;

use crate::store::{Result, StoreError};

/// A connection to a host that was cut off never fails by itself.
const DEADLINE: Duration = Duration::from_secs(60);
/// The longest wait for a free connection, so that a statement has most of its time left when it starts.
pub const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn with_deadline<T>(exchange: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(DEADLINE, exchange).await.map_err(|_| StoreError::TimedOut)?
}
