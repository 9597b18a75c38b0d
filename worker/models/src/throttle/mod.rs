//! Keeps the calls to one model within the limits that its refusals show. A model that refuses nothing costs no wait and
//! no call to the counters.
//!
//! A request that is not refused soon counts as accepted, because a reply may take minutes and waiting for it would
//! slow the search for the limit.

mod controller;
mod gate;
mod pace;
#[cfg(test)]
mod tests;
mod window;

use std::sync::Arc;
use std::time::Duration;

use evalq_backends::counters::RateLimiter;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use self::controller::{Controller, Ticket};
use self::gate::Gate;
pub use self::gate::time_to_fail;

/// What a server said when it turned a request away for now.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Refusal {
    /// What it has had too much of.
    pub unit: Unit,
    /// The limit on that, if it states one.
    pub per_minute: Option<f64>,
    pub retry_after: Option<Duration>,
    /// It reported its own load, and not a limit.
    pub is_overload: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unit {
    #[default]
    Requests,
    Tokens,
}

impl Unit {
    pub fn name(self) -> &'static str {
        ["requests", "tokens"][self as usize]
    }
}

pub struct Throttle {
    model: String,
    limiter: Arc<dyn RateLimiter>,
    controller: Mutex<Controller>,
    /// Keeps waiters in order. Only the first books, so a worker is never more than one call ahead of the others.
    queue: tokio::sync::Mutex<()>,
    ended: Notify,
}

/// A request in flight.
pub struct Permit<'a> {
    throttle: &'a Throttle,
    ticket: Ticket,
}

impl Throttle {
    pub fn new(model: &str, limiter: Arc<dyn RateLimiter>) -> Self {
        let (controller, queue, ended) = Default::default();
        Self { model: model.into(), limiter, controller, queue, ended }
    }

    /// A permit for a request of about `tokens`, unless a limit or a closure is in force.
    pub fn acquire_if_unlimited(&self, tokens: u64) -> Option<Permit<'_>> {
        let (mut controller, now) = (self.controller.lock(), Instant::now());
        let mut ticket = Ticket::new(tokens, now);
        (!controller.is_limited(now) && controller.send(&mut ticket, now)).then(|| Permit { throttle: self, ticket })
    }

    /// `on_wait` is called before any wait.
    pub async fn acquire(&self, tokens: u64, on_wait: impl Fn()) -> Permit<'_> {
        let _first = match self.queue.try_lock() {
            Ok(first) => first,
            Err(_) => {
                on_wait();
                self.queue.lock().await
            }
        };
        let mut ticket = Ticket::new(tokens, Instant::now());
        loop {
            let shut_until = self.controller.lock().shut_until(Instant::now());
            if let Some(until) = shut_until {
                on_wait();
                let _ = timeout_at(until, self.ended.notified()).await;
                continue;
            }
            let wait = self.book(&mut ticket, Unit::Requests).await.max(self.book(&mut ticket, Unit::Tokens).await);
            if !wait.is_zero() {
                on_wait();
                sleep(wait).await;
            }
            if self.controller.lock().send(&mut ticket, Instant::now()) {
                return Permit { throttle: self, ticket };
            }
        }
    }

    async fn book(&self, ticket: &mut Ticket, unit: Unit) -> Duration {
        let Some(booking) = self.controller.lock().booking(ticket, unit) else { return Duration::ZERO };
        let booked = self.limiter.pace(&format!("{}:{}", self.model, unit.name()), booking).await;
        self.controller.lock().booked(ticket, unit, booked, Instant::now());
        booked.wait
    }

    /// Holds all calls for `gap`. One then goes, and the rest follow unless this is called again within `probe_for`.
    pub fn close(&self, gap: Duration, probe_for: Duration) {
        self.controller.lock().gate.close(Instant::now() + gap, probe_for);
    }

    pub fn open(&self) {
        self.controller.lock().gate = Gate::Open;
        self.ended.notify_one();
    }

    pub fn in_flight(&self) -> usize {
        self.controller.lock().in_flight()
    }
}

impl Permit<'_> {
    /// Notes that the request goes out now, since other waits may come after the throttle's.
    pub fn send(&mut self) -> Instant {
        self.ticket.sent = Instant::now();
        self.ticket.sent
    }

    pub fn sent(&self) -> Instant {
        self.ticket.sent
    }

    /// True if this is what starts the limit.
    pub fn refused(self, refusal: &Refusal) -> bool {
        let (mut controller, now) = (self.throttle.controller.lock(), Instant::now());
        let was_limited = controller.is_limited(now);
        controller.refused(&self.ticket, refusal, now);
        controller.is_limited(now) && !was_limited
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.throttle.controller.lock().ended();
        self.throttle.ended.notify_one();
    }
}
