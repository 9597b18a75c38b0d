//! The trial on whose behalf a model is called.

use std::time::Duration;

use async_trait::async_trait;
use evalq_core::providers::Price;
use evalq_core::transcript::Usage;

use crate::error::ModelError;

/// A trial's budget and its clock.
#[async_trait]
pub trait Caller: Send + Sync {
    /// Asked just before each request. `Halted` when the budget is spent, the run paused or the worker draining.
    async fn admit(&self) -> Result<(), ModelError>;

    /// Resolves when waits should be abandoned with `Halted`.
    async fn halted(&self);

    fn price(&self, model: &str) -> Option<Price>;

    /// Told after every request that used tokens, failed ones too.
    async fn spent(&self, usage: Usage);

    /// True when a wait that is off the trial's clock starts, and false when it ends.
    fn pause_clock(&self, waiting: bool);

    /// Gives back time that has already run on the trial's clock: that of a failed request, from its first byte.
    fn refund(&self, lost: Duration);

    /// Adds time that was off the trial's clock: a stall in a reply that went on, since the model may have been thinking.
    fn charge(&self, time: Duration);

    /// True when `model` starts to hold one of the caller's calls back, and false when that ends or the call is
    /// dropped. A call has at most one hold at a time, and one that never waits has none.
    fn hold(&self, model: &str, hold: Hold, is_held: bool);
}

/// Why a call is held back, in the order in which reasons are reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Hold {
    Outage,
    /// By the provider, or by the limit that was learnt from it.
    Throttled,
    /// By the limit in the settings.
    RateLimit,
    /// The request has been out for some seconds, and its reply has not begun.
    FirstByte,
}

/// Runs `wait` with the caller's clock paused, and gives it up when the caller is halted.
pub async fn with_clock_paused<T>(caller: &dyn Caller, wait: impl Future<Output = T>) -> Result<T, ModelError> {
    let _pause = pause_clock(caller);
    tokio::select! {
        biased;
        outcome = wait => Ok(outcome),
        () = caller.halted() => Err(ModelError::Halted),
    }
}

/// Keeps the caller's clock paused until the result is dropped.
pub fn pause_clock(caller: &dyn Caller) -> impl Send {
    caller.pause_clock(true);
    scopeguard::guard(caller, |caller| caller.pause_clock(false))
}
