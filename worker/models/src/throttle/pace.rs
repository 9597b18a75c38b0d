//! Learns how many requests or tokens a second a model takes. The rate itself is in the counters, for the whole fleet.
//!
//! Each call that has to wait raises the rate a little, and more the longer nothing has been refused. A refusal lowers
//! it halfway to what the model has accepted since earlier ones. Its allowance was used up each time, so that is its
//! limit, or less if some of the allowance lapsed in between.
//!
//! Workers change the shared rate only by factors and ceilings, which need no lock.

use std::time::Duration;

use evalq_backends::counters::{Booked, Booking};
use tokio::time::Instant;

/// The share by which one call raises the rate, just after a cut and at most.
const GROWTH: (f64, f64) = (0.0015, 0.15);
/// Growth has doubled after so many calls, and goes on with their square.
const CALLS_TO_DOUBLE: f64 = 15.0;
/// Calls that are closer together than this count as one, or the rate would run ahead of the refusals.
const SHORTEST_STEP: Duration = Duration::from_millis(40);
/// The least and the most that is left of the rate after a cut.
const CUT: (f64, f64) = (0.5, 0.97);
/// The weight that a measurement keeps at each refusal.
const MEMORY: f64 = 0.5;
/// A measurement of fewer calls is too coarse to be the best.
const CALLS_TO_TRUST: f64 = 4.0;
/// The best fades with time, but no faster than this at each refusal, or it would follow a falling rate down.
const BEST_LEFT: f64 = 0.99;
const HALF_LIFE_OF_BEST: Duration = Duration::from_secs(30);
/// The step and the bound of the share of refusals that is put down to chance.
const TOLERANCE: (f64, f64) = (0.15, 0.6);
/// What is left of that share after a refusal that a limit explains.
const TOLERANCE_LEFT: f64 = 0.9;
/// How many calls' worth of that share can be saved up.
const CALLS_OF_CREDIT: f64 = 15.0;

#[derive(Debug)]
pub struct Pace {
    /// For each second, as last heard from the counters, and their total then.
    rate: f64,
    total: Option<f64>,
    /// What the next booking has to tell them.
    at_most: f64,
    factor: f64,
    unused: f64,
    /// The fleet's calls since the last cut. Before the first it is infinite, so the rate climbs quickly.
    calls_since_cut: f64,
    /// The fleet's total at the last refusal.
    last_refusal: Option<(f64, Instant)>,
    /// What was accepted between recent refusals, and in how many seconds.
    measured: (f64, f64),
    /// The highest rate that was measured lately.
    best: f64,
    /// Some servers refuse a share of all requests at any rate. Cutting for each of those would end in a standstill.
    tolerance: f64,
    credit: f64,
}

impl Pace {
    /// `rate` holds unless the fleet already has one.
    pub fn new(rate: f64) -> Self {
        let (total, unused, last_refusal, measured, best, tolerance, credit) = Default::default();
        let (at_most, factor, calls_since_cut) = (f64::MAX, 1.0, f64::INFINITY);
        Self { rate, total, at_most, factor, unused, calls_since_cut, last_refusal, measured, best, tolerance, credit }
    }

    /// The time that `amount` takes up.
    pub fn interval(&self, amount: f64) -> Duration {
        Duration::try_from_secs_f64(amount / self.rate).unwrap_or(Duration::MAX)
    }

    /// Has no effect after the first booking.
    pub fn revise_start(&mut self, rate: f64) {
        if self.total.is_none() {
            self.rate = rate;
        }
    }

    pub fn booking(&mut self, amount: f64) -> Booking {
        let Self { unused, at_most, factor, rate: first_rate, .. } = *self;
        (self.unused, self.at_most, self.factor) = (0.0, f64::MAX, 1.0);
        Booking { amount, unused, at_most, factor, first_rate }
    }

    /// `latency` is how long a refusal takes to come back.
    pub fn booked(&mut self, amount: f64, booked: Booked, latency: Duration, now: Instant) {
        if booked.rate < self.rate {
            self.calls_since_cut = 0.0;
        }
        let fleets_calls = self.total.replace(booked.total).map_or(1.0, |before| (booked.total - before) / amount);
        self.rate = booked.rate;
        self.last_refusal.get_or_insert((booked.total, now));
        self.credit = (self.credit + self.tolerance).min(self.tolerance * CALLS_OF_CREDIT);
        if !booked.wait.is_zero() {
            let weight = self.interval(amount).div_duration_f64(SHORTEST_STEP.max(latency)).min(1.0);
            self.calls_since_cut += weight * fleets_calls.max(0.0);
            self.factor *=
                1.0 + weight * (GROWTH.0 * (1.0 + (self.calls_since_cut / CALLS_TO_DOUBLE).powi(2))).min(GROWTH.1);
        }
    }

    /// For a booking whose request was refused, or never sent.
    pub fn give_back(&mut self, amount: f64) {
        self.unused += amount;
    }

    /// For a call that goes without a booking, so that the total is short.
    pub fn forget_last_refusal(&mut self) {
        self.last_refusal = None;
    }

    /// A request of `amount` was refused. It was `booked`, and sent at `sent`.
    pub fn cut(&mut self, amount: f64, Booked { rate, total, .. }: Booked, sent: Instant) {
        let Some((before, since)) = self.last_refusal.replace((total, sent)) else { return };
        let span = sent - since;
        let (accepted, seconds) = &mut self.measured;
        (*accepted, *seconds) = (*accepted * MEMORY + (total - before), *seconds * MEMORY + span.as_secs_f64());
        let measured = *accepted / seconds.max(1e-3);

        self.best *= 0.5_f64.powf(span.div_duration_f64(HALF_LIFE_OF_BEST)).max(BEST_LEFT);
        if *accepted >= CALLS_TO_TRUST * amount {
            self.best = self.best.max(measured.min(rate));
        }
        if self.credit >= 1.0 {
            self.credit -= 1.0;
            return;
        }
        // A limit does not refuse half of what it has just allowed.
        let is_chance = rate < self.best / 2.0;
        self.tolerance =
            if is_chance { (self.tolerance + TOLERANCE.0).min(TOLERANCE.1) } else { self.tolerance * TOLERANCE_LEFT };
        if !is_chance || self.tolerance == TOLERANCE.1 {
            (self.at_most, self.factor) = (rate * (measured / rate).max(0.0).sqrt().clamp(CUT.0, CUT.1), 1.0);
        }
    }
}
