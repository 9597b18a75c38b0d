//! Retries calls to an unavailable service with no limit, so processes can start in any order and survive any outage.

use std::fmt::Display;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};

pub trait Outage: Display {
    /// Whether the same call may work later.
    fn is_outage(&self) -> bool;

    /// What is unavailable, if it is something behind the service that was called.
    fn service(&self) -> Option<&str> {
        None
    }
}

/// Repeats `call` for as long as `service` is unavailable. A call that failed may still have taken effect, so it must
/// be safe to repeat. It must also have a deadline of its own.
pub async fn retry_outages<T, E: Outage, F: Future<Output = Result<T, E>>>(
    service: &str,
    call: impl FnMut() -> F,
) -> Result<T, E> {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_millis(500))
        .with_jitter()
        .without_max_times();
    let mut failures = 0;
    call.retry(backoff)
        .when(E::is_outage)
        .notify(|error, _| {
            if failures % 40 == 0 {
                tracing::warn!("waiting for {}: {error}", error.service().unwrap_or(service));
            }
            failures += 1;
        })
        .await
}
