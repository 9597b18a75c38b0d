//! Tells a model's outage from a request that fails by its own fault. It does no I/O and reads no clock.
//!
//! The two look alike for as long as nothing else is answered, as at the end of a run, or when failing requests have
//! taken every place. So a request is blamed only if a later one was answered. If there is none, a ping settles it.

use std::time::Duration;

use tokio::time::Instant;

use crate::throttle::time_to_fail;

/// For one call, while the model answers others. Throttled requests do not count.
pub const MAX_TRIES: u32 = 5;
/// So many failures with no answer between them stop all calls but a probe.
const STREAK_TO_CLOSE: u32 = 8;
/// The first and the longest time between two probes.
const GAP: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(8));
/// A probe that is taken for accepted too soon lets every waiting call fail. A stream that broke off after many minutes
/// says little about how long a failure takes.
const PROBE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// The longest wait for a server that has never been reached, whose address is more likely wrong.
const NEVER_REACHED: Duration = Duration::from_secs(90);
/// Failures say nothing about a call that starts this much later.
const STALE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Availability {
    max_outage: Duration,
    /// When the latest of the requests that were answered had been sent.
    answered: Option<Instant>,
    /// When a ping last failed.
    confirmed: Option<Instant>,
    /// When the server first reported overload after its last answer.
    busy_since: Option<Instant>,
    streak: Option<Streak>,
}

/// Failures with no answer between them.
#[derive(Debug)]
struct Streak {
    since: Instant,
    last: Instant,
    failures: u32,
    /// When calls were last stopped, and for how long.
    closed: Option<(Instant, Duration)>,
    has_given_up: bool,
}

/// The failures of one call.
#[derive(Debug)]
pub struct Tries {
    started: Instant,
    last_failed: Instant,
    pub failures: u32,
}

impl Tries {
    pub fn new(now: Instant) -> Self {
        Self { started: now, last_failed: now, failures: 0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub sent: Instant,
    /// The server reported overload, and is at work on other calls.
    pub is_busy: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// The request is at fault, and has had its tries.
    pub is_final: bool,
    /// For how long to stop all calls, and how long the probe then has to fail.
    pub close: Option<(Duration, Duration)>,
    pub needs_ping: bool,
}

#[derive(Debug, PartialEq)]
pub enum Outage {
    Begins,
    GoesOn,
    /// With how long it has lasted.
    TooLong(Duration),
}

impl Availability {
    pub fn new(max_outage: Duration) -> Self {
        Self { max_outage, answered: None, confirmed: None, busy_since: None, streak: None }
    }

    pub fn has_answered(&self) -> bool {
        self.answered.is_some()
    }

    /// True if calls were stopped, and should go on.
    pub fn answered(&mut self, sent: Instant) -> bool {
        (self.answered, self.busy_since) = (self.answered.max(Some(sent)), None);
        let ended = self.streak.take_if(|streak| streak.closed.is_none_or(|(closed, _)| closed <= sent));
        ended.is_some_and(|streak| streak.closed.is_some())
    }

    pub fn failed(&mut self, tries: &mut Tries, Failure { sent, is_busy }: Failure, now: Instant) -> Verdict {
        let before = Some(std::mem::replace(&mut tries.last_failed, now));
        if self.confirmed >= before {
            tries.failures = 0;
        }
        let is_overtaken = self.answered >= before && self.answered > self.confirmed;
        // A gateway in front of a dead server looks busy too, but never answers.
        if is_busy && !is_overtaken && now - *self.busy_since.get_or_insert(now) < STALE {
            return Verdict::default();
        }
        tries.failures += 1;
        if is_overtaken && tries.failures >= MAX_TRIES {
            return Verdict { is_final: true, ..Verdict::default() };
        }

        self.streak.take_if(|streak| streak.last + STALE < tries.started);
        let streak =
            self.streak.get_or_insert(Streak { since: now, last: now, failures: 0, closed: None, has_given_up: false });
        (streak.last, streak.failures) = (now, streak.failures + 1);
        let gap = match streak.closed {
            Some((closed, gap)) => (closed < sent).then_some((2 * gap).min(GAP.1)),
            None => (streak.failures >= STREAK_TO_CLOSE).then_some(GAP.0),
        };
        let was_probe = streak.closed.is_some() && gap.is_some();
        streak.closed = gap.map(|gap| (now, gap)).or(streak.closed);
        let is_overdue = tries.failures + 1 >= MAX_TRIES || now - streak.since >= self.max_outage;
        Verdict {
            is_final: false,
            close: gap.map(|gap| (gap, time_to_fail(now - sent).clamp(PROBE.0, PROBE.1))),
            needs_ping: was_probe || (is_overdue && !is_overtaken),
        }
    }

    /// For the call that sent the ping. `is_unreachable` if no server gave even an error.
    pub fn ping_failed(&mut self, tries: &Tries, is_unreachable: bool, now: Instant) -> Outage {
        // Another request was answered meanwhile.
        let Some(streak) = &mut self.streak else { return Outage::GoesOn };
        let is_new = self.confirmed.replace(now) < Some(streak.since);
        streak.closed.get_or_insert((now, GAP.0));
        // A run that is resumed gets the whole time again.
        let waited = now - if streak.has_given_up { streak.since.max(tries.started) } else { streak.since };
        if waited >= self.max_outage || (is_unreachable && self.answered.is_none() && waited >= NEVER_REACHED) {
            streak.has_given_up = true;
            return Outage::TooLong(waited);
        }
        if is_new { Outage::Begins } else { Outage::GoesOn }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const MAX_OUTAGE: Duration = Duration::from_secs(600);

    /// Fails once a second, and so does every ping, until the outage has lasted too long.
    fn wait_out(model: &mut Availability, start: Instant, is_unreachable: bool) -> Duration {
        let mut tries = Tries::new(start);
        for now in (1..).map(|seconds| start + seconds * SECOND) {
            let verdict = model.failed(&mut tries, Failure { sent: now, is_busy: false }, now);
            assert!(!verdict.is_final);
            if verdict.needs_ping
                && let Outage::TooLong(waited) = model.ping_failed(&tries, is_unreachable, now)
            {
                return waited;
            }
        }
        unreachable!()
    }

    #[test]
    fn an_outage_is_waited_for_up_to_the_limit_and_as_long_again_after_a_resume() {
        let (mut model, start) = (Availability::new(MAX_OUTAGE), Instant::now());
        model.answered(start);
        assert_eq!(wait_out(&mut model, start, true), MAX_OUTAGE);
        assert_eq!(wait_out(&mut model, start + MAX_OUTAGE + 5 * SECOND, true), MAX_OUTAGE);
    }

    #[test]
    fn a_server_that_was_never_reached_gets_less_time() {
        assert_eq!(wait_out(&mut Availability::new(MAX_OUTAGE), Instant::now(), true), NEVER_REACHED);
        assert_eq!(wait_out(&mut Availability::new(MAX_OUTAGE), Instant::now(), false), MAX_OUTAGE);
    }

    #[test]
    fn a_reply_that_began_before_the_outage_does_not_end_it() {
        let (mut model, start) = (Availability::new(MAX_OUTAGE), Instant::now());
        let (failure, now) = (Failure { sent: start + SECOND, is_busy: false }, start + 2 * SECOND);
        let closures = (0..100).filter_map(|_| model.failed(&mut Tries::new(start), failure, now).close);
        assert_eq!(closures.count(), 1);
        assert!(!model.answered(start));
        assert!(model.answered(now + SECOND));
    }

    #[test]
    fn the_time_that_replies_had_streamed_is_no_part_of_the_outage() {
        let (mut model, sent) = (Availability::new(MAX_OUTAGE), Instant::now());
        let (failure, now) = (Failure { sent, is_busy: false }, sent + 2 * MAX_OUTAGE);
        let closure = (0..100).find_map(|_| model.failed(&mut Tries::new(sent), failure, now).close);
        assert_eq!(closure, Some((GAP.0, PROBE.1)));
        assert_eq!(model.ping_failed(&Tries::new(sent), false, now), Outage::Begins);
    }

    #[test]
    fn a_server_that_is_always_busy_and_never_answers_is_an_outage() {
        let (mut model, start) = (Availability::new(MAX_OUTAGE), Instant::now());
        let mut tries = Tries::new(start);
        let pinged = (1..1000)
            .map(|seconds| start + seconds * SECOND)
            .find(|&sent| model.failed(&mut tries, Failure { sent, is_busy: true }, sent).needs_ping);
        assert!(pinged.is_some_and(|pinged| (STALE..2 * STALE).contains(&(pinged - start))));
    }

    #[test]
    fn a_busy_server_uses_up_tries_only_when_it_answers_later_requests() {
        for answers_others in [false, true] {
            let (mut model, start) = (Availability::new(MAX_OUTAGE), Instant::now());
            let mut tries = Tries::new(start);
            let last = (1..100).find(|seconds| {
                let sent = start + *seconds * SECOND;
                if answers_others {
                    model.answered(sent);
                }
                model.failed(&mut tries, Failure { sent, is_busy: true }, sent + SECOND / 2).is_final
            });
            assert_eq!(last, answers_others.then_some(MAX_TRIES));
        }
    }
}
