//! How many calls one provider gets at once: any number until it throttles, then fewer, and soon more again.
//!
//! A throttled call keeps its permit while it waits, so that the next in line does not run into the same 429.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

const MIN_PERMITS: f64 = 4.0;
/// A limit that is in full use then grows by a quarter in the time that one call takes.
const GROWTH_PER_SUCCESS: f64 = 0.25;
/// The limit is lifted after this long without throttling.
const RECOVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct ConcurrencyLimiter {
    state: Mutex<State>,
    /// Keeps waiters in order. Only the first of them listens to `freed`.
    queue: tokio::sync::Mutex<()>,
    freed: Notify,
}

#[derive(Default)]
struct State {
    taken: usize,
    limit: Option<Limit>,
    /// Calls let in before the latest cut say nothing of the present limit, so one burst of 429s makes one cut.
    cuts: u64,
}

#[derive(Clone, Copy)]
struct Limit {
    permits: f64,
    until: Instant,
}

impl State {
    fn limit(&mut self) -> Option<Limit> {
        self.limit.take_if(|limit| limit.until <= Instant::now());
        self.limit
    }
}

pub struct Permit<'a> {
    limiter: &'a ConcurrencyLimiter,
    cuts: u64,
}

impl ConcurrencyLimiter {
    /// A permit at once, unless a limit is in force.
    pub fn acquire_if_unlimited(&self) -> Option<Permit<'_>> {
        let mut state = self.state.lock();
        state.limit().is_none().then(|| self.take(&mut state))
    }

    pub async fn acquire(&self) -> Permit<'_> {
        let _first = self.queue.lock().await;
        loop {
            let lifted = {
                let mut state = self.state.lock();
                match state.limit() {
                    Some(limit) if state.taken as f64 + 1.0 > limit.permits => limit.until,
                    _ => return self.take(&mut state),
                }
            };
            let _ = tokio::time::timeout_at(lifted, self.freed.notified()).await;
        }
    }

    fn take(&self, state: &mut State) -> Permit<'_> {
        state.taken += 1;
        Permit { limiter: self, cuts: state.cuts }
    }
}

impl Permit<'_> {
    pub fn succeeded(self) {
        if let Some(limit) = &mut self.limiter.state.lock().limit {
            limit.permits += GROWTH_PER_SUCCESS;
        }
    }

    /// The provider asked for `wait`. True if it had not been throttling before.
    pub fn throttled(&self, wait: Duration) -> bool {
        let mut state = self.limiter.state.lock();
        let before = state.limit();
        let mut permits = before.map_or(f64::INFINITY, |limit| limit.permits);
        if self.cuts == state.cuts || before.is_none() {
            permits = (permits.min(state.taken as f64) / 2.0).max(MIN_PERMITS);
            state.cuts += 1;
        }
        state.limit = Some(Limit { permits, until: Instant::now() + wait + RECOVERY });
        before.is_none()
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.limiter.state.lock().taken -= 1;
        self.limiter.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// Every permit that can be had now, up to 1,000.
    fn fill(limiter: &ConcurrencyLimiter) -> Vec<Permit<'_>> {
        std::iter::from_fn(|| tokio::task::unconstrained(limiter.acquire()).now_or_never()).take(1000).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_of_429s_halves_the_limit_once_and_successes_raise_it() {
        let limiter = ConcurrencyLimiter::default();
        let wave = fill(&limiter);
        assert_eq!(wave.len(), 1000);
        assert_eq!(wave.iter().filter(|permit| permit.throttled(Duration::ZERO)).count(), 1);
        drop(wave);

        let wave = fill(&limiter);
        assert_eq!(wave.len(), 500);
        wave.into_iter().for_each(Permit::succeeded);
        assert_eq!(fill(&limiter).len(), 625);
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiter_gets_a_freed_permit_or_passes_when_the_limit_is_lifted() {
        let limiter = ConcurrencyLimiter::default();
        limiter.acquire().await.throttled(Duration::ZERO);
        let (mut held, start) = (fill(&limiter), Instant::now());
        assert_eq!(held.len() as f64, MIN_PERMITS);

        let (_permit, ()) = tokio::join!(limiter.acquire(), async { drop(held.pop()) });
        assert_eq!(start.elapsed(), Duration::ZERO);
        let _beyond = limiter.acquire().await;
        assert_eq!(start.elapsed(), RECOVERY);
        assert!(limiter.acquire_if_unlimited().is_some());
    }
}
