//! One worker's attempt at one trial, from the claim to the write that ends it.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::SystemTime;

use evalq_backends::store::{self, Change, Claim, Fact, LogPiece, ReusableTrial, Write, with_retry};
use evalq_backends::telemetry::{metrics, spans};
use evalq_core::calls::turns;
use evalq_core::sample::TaskState;
use evalq_core::trial::{Outcome, RunId, TrialState, error_key};
use futures::FutureExt;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::breaker::{SAMPLES_IN_A_ROW, Ticket};
use super::health::Failure;
use super::permits::Permit;
use super::replay::Replay;
use super::runtime::EngineRuntime;
use super::stored_replies::{StoredReply, calls_in, replies_in};
use super::writer::LeaseGuard;
use super::{Host, Run};
use crate::context::{Disposition, Runtime, Signal, TrialContext, TrialError};
use crate::models::ModelError;

pub(super) const MOST_ATTEMPTS: u32 = 3;
pub(super) const BUG: &str = "the worker hit a bug; its log has the details";

/// How a claim came in.
pub struct Arrival<'a> {
    /// For its trace, as is `claimed`.
    pub submission: Option<&'a str>,
    pub claimed: Range<SystemTime>,
    /// If it is suspected of killing workers, how many such trials may run at once.
    pub group_size: Option<usize>,
    pub sources: Sources,
}

/// What the same trial has stored in each run that this one reuses.
pub type Sources = HashMap<RunId, ReusableTrial<StoredReply>>;

pub fn spawn(host: &Arc<Host>, run: &Arc<Run>, claim: Claim, permit: Permit, arrival: Arrival) {
    let Claim { lease, attempts, failed_on, checkpoint, sample, bytes, .. } = claim;
    let epoch = (lease.trial % i64::from(run.plan.epochs)) as u32 + 1;
    let span = spans::attempt(spans::AttemptInfo {
        system: host.services.queue.system(),
        lane: permit.flow().lane().as_str(),
        run: &run.id,
        sample_id: &sample.id,
        epoch,
        attempt: attempts,
        submission: arrival.submission,
        claimed: arrival.claimed,
    });
    if arrival.group_size.is_some() {
        // A suspect waits for its neighbours to end, and they may need a sandbox to do so.
        permit.give_back_sandbox();
    }
    let starts_again = !run.plan.has_loop_for(&sample.id);
    let runtime = EngineRuntime {
        host: host.clone(),
        run: run.clone(),
        lease,
        permit,
        bytes: bytes.into(),
        memory: Default::default(),
        pass: Default::default(),
        replay: Replay::default(),
        progress: Default::default(),
        has_unsaved: Default::default(),
        pending_turns: Default::default(),
        has_differed: false.into(),
        starts_again,
    };
    // A fork's files must come out as they first did, and their templates may read the epoch.
    let epoch = run.plan.seen_epoch.filter(|_| run.inspect.is_none()).unwrap_or(epoch);
    let (runtime, state) = (Arc::new(runtime), TaskState::new(sample, epoch, run.plan.params.clone()));
    let attempt = Attempt {
        trial: TrialContext::new(run.context.clone(), runtime.clone(), state, checkpoint),
        ticket: run.breaker.lock().start(),
        lease: host.writer.hold(run, lease),
        runtime,
        attempts,
        failed_on,
        group_size: arrival.group_size,
        sources: arrival.sources,
    };
    host.attempts.spawn(Box::new(attempt).run().instrument(span));
}

struct Attempt {
    trial: TrialContext,
    runtime: Arc<EngineRuntime>,
    ticket: Ticket,
    attempts: u32,
    failed_on: Vec<String>,
    group_size: Option<usize>,
    sources: Sources,
    lease: LeaseGuard,
}

impl Attempt {
    /// Boxed, since an async function keeps a second copy of what it is given, and thousands run at once.
    async fn run(mut self: Box<Self>) {
        let (began, runtime) = (Instant::now(), self.runtime.clone());
        let EngineRuntime { host, run, .. } = &*runtime;
        run.forked_replies.iter().for_each(|forked| runtime.replay.reuse(forked.others.clone()));
        let mut sources = std::mem::take(&mut self.sources);
        for (source, generate) in &run.plan.reuses {
            if let Some(ReusableTrial { log, replies }) = sources.remove(source) {
                runtime.replay.reuse(replies_in(&log, generate));
                runtime.replay.reuse(replies);
            }
        }
        let result = tokio::select! {
            biased;
            () = self.lease.lost.cancelled() => return run.breaker.lock().forget(self.ticket),
            () = run.signalled(host, Signal::Abort) => Err(TrialError::Interrupted),
            never = runtime.keep_saving() => match never {},
            result = AssertUnwindSafe(run_trial(&runtime, &mut self.trial, self.group_size)).catch_unwind() => {
                result.unwrap_or_else(|_| Err(TrialError::transient(BUG)))
            }
        };
        let has_failed = result.as_ref().is_err_and(|error| error.disposition() != Disposition::HandBack);
        let change = self.decide(result).await;
        run.breaker.lock().forget(self.ticket);
        self.trial.workspace.end_sandbox();
        let stored = match self.write(&change, has_failed).await {
            Ok(stored) => stored,
            Err(error) => Box::pin(self.write_only_error(format!("the result could not be stored: {error}"))).await,
        };
        if let (true, Change::Finish(outcome)) = (stored, change) {
            // The breaker may have put the other trials back while this one was being written.
            if let Some(key) =
                outcome.error.as_deref().map(error_key).filter(|key| run.breaker.lock().is_tripped_by(key))
            {
                let _ = Box::pin(with_retry(|| host.services.store.reopen_errored(&run.id, &key))).await;
            }
            let state = if outcome.error.is_some() { TrialState::Errored } else { TrialState::Completed };
            spans::record_ending(&Span::current(), outcome.ended_by);
            metrics::trial_finished(state, outcome.ended_by, began.elapsed().as_secs_f64());
        }
    }

    async fn decide(&self, result: Result<Outcome, TrialError>) -> Change {
        let EngineRuntime { host, run, permit, .. } = &*self.runtime;
        let error = match result {
            Ok(outcome) => {
                run.breaker.lock().completed(self.ticket);
                host.health.succeeded(permit.flow());
                return Change::Finish(outcome);
            }
            Err(error) => error,
        };
        let (disposition, is_of_host, why) = (error.disposition(), error.may_be_of_host(), error.to_string());
        let failure = Failure {
            why: &why,
            is_of_host,
            is_certain: disposition == Disposition::PauseRun,
            has_waited: matches!(error, TrialError::Model(ModelError::Outage(_))),
            is_last_attempt: self.attempts >= MOST_ATTEMPTS,
            failed_on: &self.failed_on,
        };
        let may_work_elsewhere = is_of_host || !matches!(disposition, Disposition::Error | Disposition::Score(_));
        match disposition {
            Disposition::HandBack => Change::HandBack,
            Disposition::Retry if !Box::pin(host.still_suits(permit.flow().lane())).await => Change::HandBack,
            _ if may_work_elsewhere
                && Box::pin(host.leaves_to_another(permit.flow(), failure)).await.unwrap_or(false) =>
            {
                Change::HandBack
            }
            Disposition::PauseRun => {
                run.pause(host, &why).await;
                Change::HandBack
            }
            Disposition::Retry if self.attempts < MOST_ATTEMPTS => {
                spans::record_error(&Span::current(), "fault");
                let sample = &self.trial.state().sample_id;
                tracing::debug!(run = %run.id, ?sample, "attempt {} failed: {why}", self.attempts);
                Change::Fail(why)
            }
            // An ending that gets this far came from a scorer, and not from the model.
            Disposition::Retry | Disposition::Error | Disposition::Score(_) => {
                match Box::pin(self.trips_breaker(&why)).await {
                    Ok(true) => Change::HandBack,
                    _ => self.errored(why),
                }
            }
        }
    }

    /// Writes a change with the staged checkpoint, and says whether the lease still held.
    async fn write(&self, change: &Change, has_failed: bool) -> store::Result<bool> {
        let (EngineRuntime { host, run, lease, .. }, checkpoints) = (&*self.runtime, &self.trial.checkpoints);
        self.trial.log.note_refusals();
        let log = checkpoints.unsaved(&self.trial.log, matches!(change, Change::Finish(_)))?;
        let write = Write::new(*lease, change, checkpoints.staged.as_ref(), log)?;
        let replay = &self.runtime.replay;
        let write = match change {
            // A `retry` must not meet the same replies, which may be what errored the trial.
            Change::Finish(_) if replay.is_in_store() => write.dropping_replies(),
            Change::HandBack | Change::Fail(_) => write.keeping_replies(replay.drain()?),
            _ => write,
        };
        let write =
            if self.runtime.progress.is_in_store() || lease.fence > 1 { write.dropping_progress() } else { write };
        host.writer.write(&run.id, if has_failed { write.failed_on(&host.id) } else { write }).await
    }

    /// The last resort, when the database refuses the trial's own content.
    async fn write_only_error(&self, why: String) -> bool {
        let EngineRuntime { host, run, lease, .. } = &*self.runtime;
        tracing::error!(run = %run.id, "{why}");
        let change = Change::Finish(Outcome { error: Some(why), ..Outcome::default() });
        let write = async { host.writer.write(&run.id, Write::new(*lease, &change, None, LogPiece::default())?).await };
        write.await.unwrap_or(false)
    }

    fn errored(&self, why: String) -> Change {
        spans::record_error(&Span::current(), "errored");
        Change::Finish(Outcome { error: Some(why), ..self.trial.outcome_so_far() })
    }

    /// Pauses the run if this error meets every sample. Says whether the trial should go back to pending for that.
    async fn trips_breaker(&self, why: &str) -> store::Result<bool> {
        let (EngineRuntime { host, run, permit, .. }, key) = (&*self.runtime, error_key(why));
        // One epoch stands for its sample.
        if self.trial.state().epoch == 1 && !run.was_paused_for(host, &key).await? {
            run.breaker.lock().errored(self.ticket, &key);
        }
        if !run.breaker.lock().is_tripped_by(&key) {
            return Ok(false);
        }
        if self.runtime.signal() >= Signal::Halt {
            return Ok(true);
        }
        if !host.all_fail(run, permit.flow(), &key).await? {
            return host.stand_aside(permit.flow(), why).await.map(|()| true);
        }
        let store = &host.services.store;
        run.pause(
            host,
            &format!("{SAMPLES_IN_A_ROW} samples in a row errored for one cause, and are pending again: {why}"),
        )
        .await;
        with_retry(|| store.get_or_insert_fact(&run.id, Fact::PausedFor, &key, &())).await?;
        with_retry(|| store.reopen_errored(&run.id, &key)).await?;
        Ok(true)
    }
}

async fn run_trial(
    runtime: &EngineRuntime,
    trial: &mut TrialContext,
    group_size: Option<usize>,
) -> Result<Outcome, TrialError> {
    let EngineRuntime { host, run, lease, .. } = runtime;
    let (store, covered) = (&host.services.store, trial.checkpoints.stored.events);
    let given = match group_size {
        None => host.quarantine.pass(),
        Some(size) => tokio::select! {
            biased;
            () = run.signalled(host, Signal::Halt) => None,
            given = Box::pin(host.quarantine.enter(size)) => given,
        },
    };
    *runtime.pass.lock() = Some(given.ok_or(TrialError::Interrupted)?);
    if let Some(size) = group_size {
        Box::pin(with_retry(|| store.start_suspect(&run.id, *lease, size == 1))).await?;
    }
    if runtime.starts_again && lease.fence > 1 {
        runtime.replay.load(Box::pin(with_retry(|| store.replies(&run.id, lease.trial))).await?);
    }
    let history = match covered {
        0 => Vec::new(),
        _ => Box::pin(with_retry(|| store.history(&run.id, lease.trial, covered))).await?,
    };
    if let Some(forked_replies) = &run.forked_replies {
        runtime.pending_turns.load(forked_replies, turns(&history).count());
    }
    // The calls that the checkpoint covers have used their replies. Those of a rescored trial were another run's.
    if runtime.replay.has_unused() && run.plan.rescores.is_none() {
        for log in [&history, &trial.checkpoints.stored.scoring_events] {
            calls_in(log, &run.plan.generate).iter().for_each(|(_, made)| drop(runtime.replay.take(&made.request)));
        }
    }
    if let Some(runner) = run.inspect_runner()? {
        return Box::pin(runner.run(trial, history)).await;
    }
    let runner = run.runner.as_ref().map_err(|error| TrialError::permanent(format!("{error:#}")))?;
    runner.run(trial, history).await
}
