//! Background tasks: dispatching, reaping, summarising large runs and cleaning up.
//!
//! In a cluster one coordinator at a time does it, to save effort. Two doing it at once would do no harm.

use std::time::Duration;

use anyhow::Result;
use evalq_backends::services::Services;
use evalq_backends::telemetry::metrics;
use evalq_core::trial::RunId;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::Coordinator;
use crate::dispatcher::Dispatcher;
use crate::status::SMALL;

/// How long a coordinator stays the leader without renewing its lease.
const LEADER_LEASE: Duration = Duration::from_secs(4);
const SECOND: Duration = Duration::from_secs(1);
/// A pass that takes longer than this is stuck on a connection that was cut off.
const PASS_TIMEOUT: Duration = Duration::from_secs(30);
/// In a cluster, an admission that has not ended after this long has lost its coordinator.
const ABANDONED: Duration = Duration::from_secs(6 * 3600);

/// Logs a failure when it begins, not on every pass that it lasts.
#[derive(Default)]
struct FailureLog {
    failing: bool,
}

impl FailureLog {
    fn check<T>(&mut self, duty: &str, result: Result<T>) -> Option<T> {
        if let (Err(error), false) = (&result, std::mem::replace(&mut self.failing, result.is_err())) {
            tracing::warn!("cannot {duty} for now: {error}");
        }
        result.ok()
    }
}

async fn with_timeout<T>(pass: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(PASS_TIMEOUT, pass).await?
}

impl Coordinator {
    /// Returns at `stop`.
    pub async fn upkeep(self, services: Services, stop: CancellationToken) {
        if !services.scope.is_fleet() {
            stop.run_until_cancelled(self.leader_tasks(&services)).await;
            return;
        }
        let name = RunId::random().0;
        stop.run_until_cancelled(async { tokio::join!(self.lead(&name, &services), self.report_backlog()) }).await;
        let _ = timeout(SECOND, self.store.lead(&name, Duration::ZERO)).await;
    }

    /// Runs the background tasks whenever this coordinator is the leader.
    async fn lead(&self, name: &str, services: &Services) {
        let leads = async || matches!(timeout(LEADER_LEASE, self.store.lead(name, LEADER_LEASE)).await, Ok(Ok(true)));
        let stay_in_lead = async || {
            sleep(SECOND).await;
            while leads().await {
                sleep(SECOND).await;
            }
        };
        loop {
            if leads().await {
                tokio::select! {
                    () = stay_in_lead() => {}
                    _ = async { tokio::join!(self.leader_tasks(services), self.reap()) } => {}
                }
            }
            sleep(SECOND / 4).await;
        }
    }

    async fn leader_tasks(&self, services: &Services) {
        tokio::join!(self.dispatch(services), self.keep_summaries(services), self.clean_up());
    }

    async fn dispatch(&self, services: &Services) {
        let (quickest, slowest) = (Duration::from_millis(5), Duration::from_millis(100));
        let (mut dispatcher, mut failures, mut pause) = (Dispatcher::default(), FailureLog::default(), quickest);
        let mut next_refresh = Instant::now();
        loop {
            let pass = async {
                if Instant::now() >= next_refresh {
                    dispatcher.refresh(services).await?;
                    next_refresh = Instant::now() + slowest;
                }
                dispatcher.pass(services).await
            };
            let began = Instant::now();
            let moving = failures.check("fill the queue", with_timeout(pass).await);
            pause = if moving == Some(true) { (pause / 2).max(2 * quickest) } else { (pause * 2).min(slowest) };
            // Submissions that come in a burst are taken together.
            let rest = sleep((began.elapsed() * 4).min(pause));
            if tokio::join!(timeout(pause, self.new_work.notified()), rest).0.is_ok() {
                (pause, next_refresh) = (quickest, Instant::now());
            }
        }
    }

    async fn reap(&self) {
        let mut failures = FailureLog::default();
        loop {
            let reaped = with_timeout(async { Ok(self.store.reap().await?) }).await;
            if let Some(reaped @ 1..) = failures.check("free the trials of dead workers", reaped) {
                tracing::warn!("{reaped} trials lost their worker");
                metrics::leases_expired(reaped);
            }
            sleep(SECOND).await;
        }
    }

    async fn keep_summaries(&self, services: &Services) {
        let (mut failures, mut next_partial) = (FailureLog::default(), Instant::now());
        loop {
            sleep(SECOND / 10).await;
            failures.check("summarise runs", self.summarise_due(services, &mut next_partial).await);
        }
    }

    async fn summarise_due(&self, services: &Services, next_partial: &mut Instant) -> Result<()> {
        let (partial_due, began) = (Instant::now() >= *next_partial, Instant::now());
        let mut runs = self.store.runs_to_summarise().await?;
        runs.retain(|run| services.scope.covers(&run.id));
        runs.retain(|run| {
            run.trials.are_all_finished() || run.is_at_rest() || (partial_due && run.trials.finished() > SMALL / 2)
        });
        let outcome = self.refresh_summaries(&runs).await;
        if partial_due {
            // Partial summaries take a twentieth of the time at most, so their cost grows no faster than the run.
            *next_partial = Instant::now() + (began.elapsed() * 20).max(SECOND);
        }
        Ok(outcome?)
    }

    async fn clean_up(&self) {
        let mut failures = FailureLog::default();
        loop {
            failures.check("tidy up", self.clean_up_once().await);
            sleep(60 * SECOND).await;
        }
    }

    async fn clean_up_once(&self) -> Result<()> {
        for run in self.store.leftover_runs(if self.owners.is_some() { Duration::ZERO } else { ABANDONED }).await? {
            if !self.owners.as_ref().is_some_and(|owners| owners.is_owned(&run)) {
                self.store.delete_leftover(&run).await?;
            }
        }
        self.store.expire_files(self.rules.keep_files).await?;
        Ok(self.store.collect_chunks().await?)
    }

    async fn report_backlog(&self) {
        loop {
            let began = Instant::now();
            let _ = with_timeout(self.measure_backlog()).await;
            // It reads every running run, and takes a hundredth of the time at most.
            sleep((began.elapsed() * 100).clamp(SECOND, 15 * SECOND)).await;
        }
    }

    async fn measure_backlog(&self) -> Result<()> {
        metrics::backlog(self.store.backlog().await?);
        metrics::workers_alive(self.store.workers().await?.len() as u64);
        Ok(())
    }
}
