//! Decides when the next call to one model may go, from the refusals so far. It does no I/O and reads no clock.
//!
//! There is no limit until a refusal. Calls are then paced, unless refusals keep coming at the same number of calls in
//! flight, which means slots and makes that number the window. Refusals in a row stop all calls but a probe.

use std::time::Duration;

use evalq_backends::counters::{Booked, Booking};
use tokio::time::Instant;

use super::gate::{Gate, time_to_fail};
use super::pace::Pace;
use super::window::Window;
use super::{Refusal, Unit};

/// The limit is lifted when it has met no refusal and held up no call for this long.
pub const RECOVERY: Duration = Duration::from_secs(60);
/// In calls a second. Too high a start costs a few refusals, and too low a one costs seconds.
const LOWEST_START: f64 = 10.0;
/// Between two probes, unless the server names a time.
const LONGEST_GAP: Duration = Duration::from_secs(4);
/// From so many refusals in a row, the wait that one of them asks for holds for every call.
const STREAK_TO_HOLD_ALL: u32 = 3;
/// The share and the number of recent refusals below which a server fails at random, and slowing down would not help.
const OVERLOADED: (f64, f64) = (0.5, 8.0);
const RECENT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Controller {
    in_flight: usize,
    sent: u64,
    recent: Recent,
    limit: Option<Limit>,
    pub gate: Gate,
}

/// Sums that fade, so that each is about what happened in the last second.
#[derive(Debug, Default)]
struct Recent {
    at: Option<Instant>,
    /// Of each unit, what was sent and not refused.
    accepted: [f64; 2],
    refused: f64,
}

#[derive(Debug)]
struct Limit {
    /// For each unit that a refusal has named.
    paces: [Option<Pace>; 2],
    window: Option<Window>,
    /// Requests up to this number were out when the last refusal came, so theirs say nothing new.
    known: u64,
    /// How many other calls were in flight at the last refusal, and how long it took to come back.
    concurrent: usize,
    latency: Duration,
    /// The most calls that were in flight since.
    peak: usize,
    /// How many refusals have followed it with no request accepted in between.
    streak: u32,
    until: Instant,
}

/// One request, from before its bookings to its end.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    amounts: [f64; 2],
    /// On each pace.
    booked: [Option<Booked>; 2],
    number: u64,
    /// How many calls were in flight when it was sent, and the limit's `peak` then.
    concurrent: usize,
    peak: usize,
    pub sent: Instant,
}

impl Ticket {
    pub fn new(tokens: u64, now: Instant) -> Self {
        Self { amounts: [1.0, tokens.max(1) as f64], booked: [None; 2], number: 0, concurrent: 0, peak: 0, sent: now }
    }
}

impl Controller {
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn is_limited(&mut self, now: Instant) -> bool {
        self.limit.take_if(|limit| limit.until <= now);
        self.limit.is_some()
    }

    /// When to ask again, if no request may go now whatever the pace. The end of another call may bring that forward.
    pub fn shut_until(&mut self, now: Instant) -> Option<Instant> {
        let gate = self.gate.shut_until(now);
        let Some(limit) = &mut self.limit else { return gate };
        limit.window.take_if(|window| !window.holds(now));
        let window = limit.window.as_ref().and_then(|window| window.full_until(self.in_flight, now));
        gate.or(window).inspect(|until| limit.until = *until + RECOVERY)
    }

    /// What to book on the fleet's pace for `unit`, if there is one.
    pub fn booking(&mut self, ticket: &Ticket, unit: Unit) -> Option<Booking> {
        let limit = self.limit.as_mut()?;
        let pace = limit.paces[unit as usize].as_mut()?;
        if limit.window.as_ref().is_some_and(Window::is_sure) {
            pace.forget_last_refusal();
            return None;
        }
        Some(pace.booking(ticket.amounts[unit as usize]))
    }

    pub fn booked(&mut self, ticket: &mut Ticket, unit: Unit, booked: Booked, now: Instant) {
        let Some(limit) = &mut self.limit else { return };
        if let Some(pace) = &mut limit.paces[unit as usize] {
            pace.booked(ticket.amounts[unit as usize], booked, limit.latency, now);
            ticket.booked[unit as usize] = Some(booked);
        }
        if !booked.wait.is_zero() {
            limit.until = now + booked.wait + RECOVERY;
        }
    }

    /// Whether the request may go. It then counts as in flight until [`Self::ended`], and otherwise has to book again.
    pub fn send(&mut self, ticket: &mut Ticket, now: Instant) -> bool {
        if self.shut_until(now).is_some() {
            self.give_back(ticket);
            ticket.booked = [None; 2];
            return false;
        }
        if let Some(limit) = &mut self.limit {
            (ticket.peak, limit.peak) = (limit.peak, limit.peak.max(self.in_flight + 1));
            if let Some(window) = &mut limit.window {
                window.sent(self.in_flight, limit.latency, now);
            }
        }
        self.gate.pass(now);
        (ticket.number, ticket.concurrent, ticket.sent) = (self.sent + 1, self.in_flight, now);
        (self.sent, self.in_flight) = (self.sent + 1, self.in_flight + 1);
        self.recent.add(ticket, 1.0, now);
        true
    }

    pub fn ended(&mut self) {
        self.in_flight -= 1;
    }

    /// For a request that is still counted as in flight.
    pub fn refused(&mut self, ticket: &Ticket, refusal: &Refusal, now: Instant) {
        self.give_back(ticket);
        self.recent.add(ticket, -1.0, now);
        self.recent.refused += 1.0;
        let Recent { accepted, refused, .. } = self.recent;
        let is_rare = refused < OVERLOADED.1 || refused < OVERLOADED.0 * (refused + accepted[0]);
        if refusal.is_overload && is_rare && !self.is_limited(now) {
            return;
        }

        let (unit, others, latency) = (refusal.unit as usize, self.in_flight - 1, now - ticket.sent);
        let limit = self.limit.get_or_insert_with(|| {
            // The other requests that are out get time to be refused too.
            self.gate.close(now + time_to_fail(latency).min(LONGEST_GAP), time_to_fail(latency));
            let (paces, known) = ([None, None], self.sent);
            Limit { paces, window: None, known, concurrent: others, latency, peak: 0, streak: 0, until: now }
        });
        limit.until = now + refusal.retry_after.unwrap_or_default() + RECOVERY;
        let guess = accepted[unit].max(LOWEST_START * ticket.amounts[unit]);
        let start = guess.max(refusal.per_minute.unwrap_or(0.0) / 60.0);
        let pace = limit.paces[unit].get_or_insert_with(|| Pace::new(start));
        if ticket.number <= limit.known {
            pace.revise_start(start);
            limit.concurrent = limit.concurrent.min(others);
            limit.window.iter_mut().for_each(|window| window.shrink_to(others));
            return;
        }

        let (before, concurrent) = (limit.concurrent, others.max(ticket.concurrent));
        let is_in_streak = ticket.number == limit.known + 1;
        limit.streak = if is_in_streak { limit.streak + 1 } else { 0 };
        (limit.known, limit.concurrent, limit.latency, limit.peak) = (self.sent, concurrent, latency, 0);
        let interval = pace.interval(ticket.amounts[unit]);
        let is_explained = match &mut limit.window {
            Some(window) => window.refused(concurrent, now),
            None if is_in_streak => {
                let gap = interval.saturating_mul(1 << limit.streak.min(16)).min(LONGEST_GAP);
                let asked = refusal.retry_after.filter(|_| limit.streak >= STREAK_TO_HOLD_ALL);
                self.gate.close(now + asked.unwrap_or(gap), time_to_fail(latency));
                true
            }
            None => {
                limit.window = Window::detect(before, ticket.peak, concurrent, interval, now);
                limit.window.is_some()
            }
        };
        if let Some(booked) = ticket.booked[unit].filter(|_| !is_explained) {
            pace.cut(ticket.amounts[unit], booked, ticket.sent);
        }
    }

    fn give_back(&mut self, ticket: &Ticket) {
        let paces = self.limit.iter_mut().flat_map(|limit| &mut limit.paces);
        for ((pace, booked), amount) in paces.zip(ticket.booked).zip(ticket.amounts) {
            if let (Some(pace), Some(_)) = (pace, booked) {
                pace.give_back(amount);
            }
        }
    }
}

impl Recent {
    fn add(&mut self, ticket: &Ticket, sign: f64, now: Instant) {
        let fade = |since: Instant| (-(now - since).div_duration_f64(RECENT)).exp();
        let left = self.at.replace(now).map_or(0.0, fade);
        self.refused *= left;
        for (sum, amount) in self.accepted.iter_mut().zip(ticket.amounts) {
            *sum = *sum * left + sign * amount * fade(ticket.sent);
        }
    }
}
