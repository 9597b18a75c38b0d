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
/// How much of a learnt pace may be caught up on, since timers are late.
const SLACK: Duration = Duration::from_millis(20);
/// A pace is forgotten when nothing has been booked on it for this long.
const PACE_LIFETIME: Duration = Duration::from_secs(60);
/// No booking takes up more of a pace than this, however far the rate has fallen.
const LONGEST_BOOKING: Duration = Duration::from_secs(30);

#[async_trait]
pub trait RateLimiter: Send + Sync {
    /// Books `amount` on a fleet-wide bucket, and says how long to wait before using it. A negative amount gives back.
    async fn book(&self, bucket: &str, amount: f64, per_minute: f64) -> Duration;

    /// Books on a fleet-wide pace, which has no burst, and whose rate is kept with it for all workers to adjust.
    async fn pace(&self, name: &str, booking: Booking) -> Booked;

    /// Whether, in the last `period`, a reply began to a request that may be ahead of this one in a server's queue.
    /// Only a fleet has anything to tell.
    async fn queue_has_moved(&self, _server: &str, _request: Queued, _period: Duration) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Queued {
    pub waited: Duration,
    /// Its own reply has just begun, which other workers are then told.
    pub is_answered: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Booking {
    pub amount: f64,
    /// Of earlier bookings. It comes off the total, and frees no time.
    pub unused: f64,
    /// The rate is first lowered to this, so that workers which meet the same refusals cut it once.
    pub at_most: f64,
    /// It is then multiplied by this.
    pub factor: f64,
    /// For a pace that the counters do not know.
    pub first_rate: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Booked {
    pub wait: Duration,
    /// For each second.
    pub rate: f64,
    /// All that was booked before.
    pub total: f64,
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
