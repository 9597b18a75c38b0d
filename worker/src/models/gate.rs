//! How many calls one provider gets at once: any number until it throttles, then fewer, and soon more again.
//!
//! A throttled call keeps its slot while it waits, so that the next in line does not run into the same refusal.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

const FEWEST_SLOTS: f64 = 4.0;
/// A full gate so grows by a quarter in the time that one call takes.
const GROWTH_PER_SUCCESS: f64 = 0.25;
/// The limit is lifted after this long without throttling.
const CALM: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Gate {
    state: Mutex<State>,
    /// Keeps waiters in order. Only the first of them listens to `freed`.
    line: tokio::sync::Mutex<()>,
    freed: Notify,
}

#[derive(Default)]
struct State {
    taken: usize,
    limit: Option<Limit>,
    /// Calls let in before the latest cut say nothing of the present limit, so one wave of refusals makes one cut.
    cuts: u64,
}

#[derive(Clone, Copy)]
struct Limit {
    slots: f64,
    until: Instant,
}

impl State {
    fn limit(&mut self) -> Option<Limit> {
        self.limit.take_if(|limit| limit.until <= Instant::now());
        self.limit
    }
}

pub struct Slot<'a> {
    gate: &'a Gate,
    cuts: u64,
}

impl Gate {
    /// A slot at once, unless a limit is in force.
    pub fn enter_if_open(&self) -> Option<Slot<'_>> {
        let mut state = self.state.lock();
        state.limit().is_none().then(|| self.take(&mut state))
    }

    pub async fn enter(&self) -> Slot<'_> {
        let _first = self.line.lock().await;
        loop {
            let lifted = {
                let mut state = self.state.lock();
                match state.limit() {
                    Some(limit) if state.taken as f64 + 1.0 > limit.slots => limit.until,
                    _ => return self.take(&mut state),
                }
            };
            let _ = tokio::time::timeout_at(lifted, self.freed.notified()).await;
        }
    }

    fn take(&self, state: &mut State) -> Slot<'_> {
        state.taken += 1;
        Slot { gate: self, cuts: state.cuts }
    }
}

impl Slot<'_> {
    pub fn succeeded(self) {
        if let Some(limit) = &mut self.gate.state.lock().limit {
            limit.slots += GROWTH_PER_SUCCESS;
        }
    }

    /// The provider asked for `wait`. True if it had not been throttling before.
    pub fn throttled(&self, wait: Duration) -> bool {
        let mut state = self.gate.state.lock();
        let before = state.limit();
        let mut slots = before.map_or(f64::INFINITY, |limit| limit.slots);
        if self.cuts == state.cuts || before.is_none() {
            slots = (slots.min(state.taken as f64) / 2.0).max(FEWEST_SLOTS);
            state.cuts += 1;
        }
        state.limit = Some(Limit { slots, until: Instant::now() + wait + CALM });
        before.is_none()
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.gate.state.lock().taken -= 1;
        self.gate.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// Every slot that can be had now, up to 1,000.
    fn fill(gate: &Gate) -> Vec<Slot<'_>> {
        std::iter::from_fn(|| tokio::task::unconstrained(gate.enter()).now_or_never()).take(1000).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_wave_of_refusals_halves_the_limit_once_and_successes_raise_it() {
        let gate = Gate::default();
        let wave = fill(&gate);
        assert_eq!(wave.len(), 1000);
        assert_eq!(wave.iter().filter(|slot| slot.throttled(Duration::ZERO)).count(), 1);
        drop(wave);

        let wave = fill(&gate);
        assert_eq!(wave.len(), 500);
        wave.into_iter().for_each(Slot::succeeded);
        assert_eq!(fill(&gate).len(), 625);
    }

    #[tokio::test(start_paused = true)]
    async fn a_waiter_gets_a_freed_slot_or_passes_when_calm_returns() {
        let gate = Gate::default();
        gate.enter().await.throttled(Duration::ZERO);
        let (mut held, start) = (fill(&gate), Instant::now());
        assert_eq!(held.len() as f64, FEWEST_SLOTS);

        let (_slot, ()) = tokio::join!(gate.enter(), async { drop(held.pop()) });
        assert_eq!(start.elapsed(), Duration::ZERO);
        let _beyond = gate.enter().await;
        assert_eq!(start.elapsed(), CALM);
        assert!(gate.enter_if_open().is_some());
    }
}
