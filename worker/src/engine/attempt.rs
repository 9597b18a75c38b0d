//! One worker's go at one trial, from the claim to the write that ends it.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::SystemTime;

use evalq_shared::lane::Lane;
use evalq_shared::store::{self, Change, Claim, Fact, patiently};
use evalq_shared::telemetry::{metrics, spans};
use evalq_shared::trial::{Outcome, TrialState, error_key};
use futures::FutureExt;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::breaker::{SAMPLES_IN_A_ROW, Ticket};
use super::ledger::Holding;
use super::seats::{Seat, Solitude};
use super::{Host, Run, Signal};
use crate::Setback;
use crate::trial::Trial;

const MOST_ATTEMPTS: u32 = 3;
/// A trial that was in hand when this many workers died runs alone, and is blamed if its worker dies again.
const SUSPICIOUS_DEATHS: u32 = 2;

/// How a batch of claims came in, for their traces.
pub struct Arrival<'a> {
    pub lane: &'a Lane,
    pub submission: Option<&'a str>,
    pub claimed: Range<SystemTime>,
}

pub fn spawn(host: &Arc<Host>, run: &Arc<Run>, claim: Claim, mut seat: Seat, arrival: &Arrival) {
    let Claim { lease, attempts, deaths, checkpoint, sample } = claim;
    let epoch = (lease.trial % i64::from(run.plan.eval.epochs)) as u32 + 1;
    let span = spans::attempt(spans::AttemptInfo {
        system: host.services.queue.system(),
        lane: arrival.lane.as_str(),
        run: &run.id,
        sample_id: &sample.id,
        epoch,
        attempt: attempts,
        submission: arrival.submission,
        claimed: arrival.claimed.clone(),
    });
    let holding = host.ledger.hold(run, lease);
    let suspect = deaths >= SUSPICIOUS_DEATHS;
    // A suspect waits for its neighbours to end, and they may need this seat to do so.
    let sandbox_seat = seat.sandbox.take().filter(|_| !suspect);
    let trial = Trial::new(host.clone(), run.clone(), lease, (sample, epoch), checkpoint, sandbox_seat);
    let ticket = run.breaker.lock().start();
    let attempt = Attempt { trial, ticket, attempts, suspect, holding, _seat: seat };
    host.attempts.spawn(Box::new(attempt).run().instrument(span));
}

struct Attempt {
    trial: Trial,
    ticket: Ticket,
    attempts: u32,
    suspect: bool,
    holding: Holding,
    _seat: Seat,
}

impl Attempt {
    /// Boxed, since an async function keeps a second copy of what it is given, and thousands run at once.
    async fn run(mut self: Box<Self>) {
        let began = Instant::now();
        let (host, run) = (self.trial.host.clone(), self.trial.run.clone());
        // Kept until the result is stored, or the next suspect could kill the worker while this one is marked alone.
        let mut solitude = None;
        let result = tokio::select! {
            biased;
            () = self.holding.lost.cancelled() => return run.breaker.lock().forget(self.ticket),
            () = run.signalled(&host, Signal::Abort) => Err(Setback::Halted),
            result = AssertUnwindSafe(play(&mut self.trial, self.suspect, &mut solitude)).catch_unwind() => {
                result.unwrap_or_else(|_| Err(Setback::Fault("the worker hit a bug; its log has the details".into())))
            }
        };
        let change = self.decide(result).await;
        run.breaker.lock().forget(self.ticket);
        self.trial.end_sandbox();
        let stored = match self.trial.write(&change).await {
            Ok(stored) => stored,
            Err(error) => self.trial.write_only_error(format!("the result could not be stored: {error}")).await,
        };
        if let (true, Change::Finish(outcome)) = (stored, change) {
            // The breaker may have put the other trials back while this one was being written.
            if let Some(key) = outcome.error.as_deref().map(error_key).filter(|key| self.has_paused_for(key)) {
                let _ = patiently(|| host.services.store.put_back(&run.id, &key)).await;
            }
            let state = if outcome.error.is_some() { TrialState::Errored } else { TrialState::Completed };
            spans::record_ending(&Span::current(), outcome.ended_by);
            metrics::trial_finished(state, outcome.ended_by, began.elapsed().as_secs_f64());
        }
    }

    async fn decide(&self, result: Result<Outcome, Setback>) -> Change {
        let Trial { host, run, .. } = &self.trial;
        let sample = &self.trial.state().sample_id;
        match result {
            Ok(outcome) => {
                run.breaker.lock().completed(self.ticket);
                Change::Finish(outcome)
            }
            Err(Setback::Halted) => Change::HandBack,
            Err(Setback::Pause(reason)) => {
                run.pause(host, &reason).await;
                Change::HandBack
            }
            Err(Setback::Fault(_)) if !Box::pin(host.still_suits(&run.plan.lane())).await => Change::HandBack,
            Err(Setback::Fault(why) | Setback::Outage(why)) if self.attempts < MOST_ATTEMPTS => {
                spans::record_error(&Span::current(), "fault");
                tracing::debug!(run = %run.id, ?sample, "attempt {} failed: {why}", self.attempts);
                Change::Fail(why)
            }
            Err(Setback::Outage(why)) => self.errored(why),
            Err(Setback::Fault(why) | Setback::Fatal(why) | Setback::Unfit(why) | Setback::Ended(_, why)) => {
                match Box::pin(self.trips_breaker(&why)).await {
                    Ok(true) => Change::HandBack,
                    _ => self.errored(why),
                }
            }
        }
    }

    fn errored(&self, why: String) -> Change {
        spans::record_error(&Span::current(), "errored");
        Change::Finish(Outcome { error: Some(why), ..self.trial.outcome_so_far() })
    }

    fn has_paused_for(&self, key: &str) -> bool {
        let Trial { host, run, .. } = &self.trial;
        run.signal(host) >= Signal::Halt && run.breaker.lock().tripped() == Some(key)
    }

    /// Pauses the run if this error meets every sample, and says whether the run is paused for it.
    async fn trips_breaker(&self, why: &str) -> store::Result<bool> {
        let (Trial { host, run, .. }, key) = (&self.trial, error_key(why));
        if self.has_paused_for(&key) {
            return Ok(true);
        }
        // One epoch stands for its sample.
        let counts = self.trial.state().epoch == 1 && !run.paused_for.contains(&key);
        let is_in_row = counts && run.breaker.lock().errored(self.ticket, &key);
        if !is_in_row || !host.all_fail(run, &key).await? {
            return Ok(false);
        }
        let store = &host.services.store;
        run.pause(
            host,
            &format!("{SAMPLES_IN_A_ROW} samples in a row errored for one cause, and are pending again: {why}"),
        )
        .await;
        patiently(|| store.settle_fact(&run.id, Fact::PausedFor, &key, &())).await?;
        patiently(|| store.put_back(&run.id, &key)).await?;
        Ok(true)
    }
}

async fn play(trial: &mut Trial, suspect: bool, solitude: &mut Option<Solitude>) -> Result<Outcome, Setback> {
    let (host, run) = (trial.host.clone(), trial.run.clone());
    if !suspect {
        // Another worker can run it sooner than a suspect here will end.
        let _together = host.seats.company.try_read().map_err(|_| Setback::Halted)?;
        return trial.play().await;
    }
    *solitude = tokio::select! {
        biased;
        () = run.signalled(&host, Signal::Halt) => None,
        alone = host.seats.alone() => alone,
    };
    if solitude.is_none() {
        return Err(Setback::Halted);
    }
    patiently(|| host.services.store.mark_alone(&run.id, trial.lease)).await?;
    Box::pin(trial.play()).await
}
