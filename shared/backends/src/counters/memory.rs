//! Counters for one process.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{BURST, Booked, Booking, Counters, LONGEST_BOOKING, PACE_LIFETIME, RateLimiter, SLACK, Spend};

/// Past this many scorer counters, idle ones are forgotten. The transcript rebuilds one that is still in use.
const MAX_COUNTERS: usize = 10_000;
const IDLE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct MemoryCounters {
    /// When all that was booked on each bucket will have been refilled.
    refilled_at: Mutex<HashMap<String, Instant>>,
    paces: Mutex<HashMap<String, Pace>>,
    grants: Mutex<HashMap<String, (Instant, HashSet<String>)>>,
    meters: Mutex<HashMap<String, HashMap<String, Spend>>>,
}

struct Pace {
    rate: f64,
    total: f64,
    /// When the next booking's turn comes.
    next: Instant,
}

#[async_trait]
impl RateLimiter for MemoryCounters {
    async fn book(&self, bucket: &str, amount: f64, per_minute: f64) -> Duration {
        let now = Instant::now();
        let cost = Duration::from_secs_f64((amount.abs() * 60.0 / per_minute).min(1e6));
        let mut buckets = self.refilled_at.lock();
        let refilled_at = buckets.entry(bucket.into()).or_insert(now);
        let start = now.max(*refilled_at);
        if amount < 0.0 {
            *refilled_at = start - cost.min(start - now);
            return Duration::ZERO;
        }
        *refilled_at = start + cost;
        (start - now + cost.min(BURST)).saturating_sub(BURST)
    }

    async fn pace(&self, name: &str, Booking { amount, unused, at_most, factor, first_rate }: Booking) -> Booked {
        let (now, mut paces) = (Instant::now(), self.paces.lock());
        paces.retain(|_, pace| now < pace.next + PACE_LIFETIME);
        let pace = paces.entry(name.into()).or_insert(Pace { rate: first_rate, total: 0.0, next: now });
        let rate = (pace.rate.min(at_most) * factor).max(amount / LONGEST_BOOKING.as_secs_f64());
        let (start, total) = (pace.next.max(now - SLACK), pace.total - unused);
        *pace = Pace { rate, total: total + amount, next: start + Duration::from_secs_f64(amount / rate) };
        Booked { wait: start.saturating_duration_since(now), rate, total }
    }
}

#[async_trait]
impl Counters for MemoryCounters {
    async fn reserve(&self, counter: &str, call: &str, limit: u32, earlier: &[&str]) -> Option<u32> {
        let mut grants = self.grants.lock();
        if !grants.is_empty() && grants.len().is_multiple_of(MAX_COUNTERS) {
            grants.retain(|_, (used, _)| used.elapsed() < IDLE);
        }
        let (used, granted) = grants.entry(counter.into()).or_insert_with(|| (Instant::now(), HashSet::new()));
        *used = Instant::now();
        granted.extend(earlier.iter().map(ToString::to_string));
        if granted.len() < limit as usize {
            granted.insert(call.into());
        }
        granted.contains(call).then_some(granted.len() as u32)
    }

    async fn spend(&self, run: &str, readings: &[(String, Spend)], complete: bool) -> Option<Spend> {
        let mut runs = self.meters.lock();
        let meters = if complete { runs.entry(run.into()).or_default() } else { runs.get_mut(run)? };
        for (name, reading) in readings {
            let meter = meters.entry(name.clone()).or_default();
            *meter = Spend { tokens: meter.tokens.max(reading.tokens), cost: meter.cost.max(reading.cost) };
        }
        Some(Spend { tokens: meters.values().map(|m| m.tokens).sum(), cost: meters.values().map(|m| m.cost).sum() })
    }
}
