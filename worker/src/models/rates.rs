//! A provider's requests and tokens per minute, booked on buckets that the whole fleet shares.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use evalq_shared::counters::RateLimiter;
use evalq_shared::providers::Endpoint;

pub struct Rates {
    limiter: Arc<dyn RateLimiter>,
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
    /// Calls book one at a time. Were thousands to book ahead, cancelling them would leave the fleet in debt for
    /// requests that nobody sends, and a busy worker would shut out the others.
    line: tokio::sync::Mutex<()>,
}

struct Bucket {
    name: String,
    per_minute: f64,
}

impl Rates {
    /// `None` for a provider with no limit.
    pub fn new(provider: &str, endpoint: &Endpoint, limiter: Arc<dyn RateLimiter>) -> Option<Self> {
        let bucket = |unit: &str, limit: Option<NonZeroU64>| {
            limit.map(|limit| Bucket { name: format!("{provider}:{unit}"), per_minute: limit.get() as f64 })
        };
        let requests = bucket("requests", endpoint.requests_per_minute);
        let tokens = bucket("tokens", endpoint.tokens_per_minute);
        (requests.is_some() || tokens.is_some()).then(|| Self { limiter, requests, tokens, line: Default::default() })
    }

    /// Returns when one request of about `tokens` may be sent.
    pub async fn reserve(&self, tokens: u64) {
        let _first = self.line.lock().await;
        for (bucket, amount) in [(&self.tokens, tokens as f64), (&self.requests, 1.0)] {
            let wait = self.book(bucket, amount).await;
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
        }
    }

    /// Corrects a reservation. Any debt delays the next request, since this one is over.
    pub async fn settle(&self, reserved: u64, used: u64) {
        self.book(&self.tokens, used as f64 - reserved as f64).await;
    }

    async fn book(&self, bucket: &Option<Bucket>, amount: f64) -> Duration {
        match bucket {
            Some(bucket) => self.limiter.book(&bucket.name, amount, bucket.per_minute).await,
            None => Duration::ZERO,
        }
    }
}
