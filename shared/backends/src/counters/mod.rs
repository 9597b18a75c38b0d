//! What workers must agree on from one moment to the next: scorer calls, request rates and spend.
//!
//! Counters may be wiped at any time, so every call brings along what is needed to rebuild them. Calls do not fail:
//! they wait for as long as the counters are unavailable.

mod memory;
mod redis;

use std::time::Duration;

use async_trait::async_trait;
use evalq_core::transcript::Usage;

pub use self::memory::MemoryCounters;
pub use self::redis::RedisCounters;

/// How much of a rate may be used at once.
const BURST: Duration = Duration::from_secs(1);

#[async_trait]
pub trait RateLimiter: Send + Sync {
    /// Books `amount` on a fleet-wide bucket, and says how long to wait before using it. A negative amount gives back.
    async fn book(&self, bucket: &str, amount: f64, per_minute: f64) -> Duration;
}

#[async_trait]
pub trait Counters: RateLimiter {
    /// Grants `call` unless `limit` calls are already granted, and says how many are granted now. `earlier` lists the
    /// grants that the transcript shows. Asking again for the same call grants it only once.
    async fn reserve(&self, counter: &str, call: &str, limit: u32, earlier: &[&str]) -> Option<u32>;

    /// Raises each meter of a run to its reading, and returns the sum of all its meters. A run that the counters do
    /// not know gives `None`, unless `complete` says that `readings` are all that the database has.
    async fn spend(&self, run: &str, readings: &[(String, Spend)], complete: bool) -> Option<Spend>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spend {
    pub tokens: u64,
    pub cost: f64,
}

impl From<Usage> for Spend {
    fn from(usage: Usage) -> Self {
        Self { tokens: usage.tokens(), cost: usage.cost.unwrap_or(0.0) }
    }
}
