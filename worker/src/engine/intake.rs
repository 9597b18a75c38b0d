//! Takes pointers off one lane as permits come free, and claims their trials.
//!
//! A pointer is acknowledged before its claim. If the worker dies between the two, the trial is still pending, and the
//! dispatcher publishes it again.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use evalq_backends::queue::{Pointer, QueueError, Subscription};
use evalq_backends::retry::retry_outages;
use evalq_backends::store::{self, with_retry};
use evalq_backends::telemetry::metrics;
use evalq_core::lane::Lane;
use evalq_core::trial::RunId;
use indexmap::IndexMap;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Host;
use super::attempt::{self, Arrival};
use super::permits::Permit;

/// How long a full worker keeps pointers from the others before it gives them back.
const HOLD: Duration = Duration::from_millis(200);
/// The most trials in one claim.
const BATCH: usize = 256;

pub async fn take_from(host: Arc<Host>, lane: Lane, stop: CancellationToken) {
    let mut intake = Intake { host, lane, subscription: None };
    // Only the waiting may be cancelled. A claim that was sent must be seen through, or its trials wait out a lease.
    while let Some(taken) = stop.run_until_cancelled(intake.next_batch()).await {
        match taken {
            Ok((pointers, permits)) => intake.start_all(pointers, permits).await,
            Err(error) => {
                tracing::warn!("lost the queue: {error}");
                sleep(HOLD).await;
            }
        }
    }
}

struct Intake {
    host: Arc<Host>,
    lane: Lane,
    subscription: Option<Box<dyn Subscription>>,
}

impl Intake {
    async fn subscribe(&self) -> Result<Box<dyn Subscription>, QueueError> {
        let permits = &self.host.permits;
        let room =
            if self.lane.keeps_sandbox() { permits.sandboxes.min(permits.concurrency) } else { permits.concurrency };
        retry_outages("RabbitMQ", || self.host.services.queue.subscribe(&self.lane, room.min(BATCH) as u16)).await
    }

    async fn next_batch(&mut self) -> Result<(Vec<Pointer>, Vec<Permit>), QueueError> {
        let mut capabilities = self.host.capabilities.subscribe();
        while !self.host.suits(&self.lane) {
            self.subscription = None;
            let _ = capabilities.changed().await;
        }
        let mut subscription = match self.subscription.take() {
            Some(subscription) => subscription,
            None => self.subscribe().await?,
        };
        subscription.ready().await?;

        let (permits, with_sandbox) = (&self.host.permits, self.lane.keeps_sandbox());
        let mut waiting = pin!(permits.wait(with_sandbox));
        let first = match timeout(HOLD, &mut waiting).await {
            Ok(permit) => permit,
            Err(_) => {
                drop(subscription);
                let permit = waiting.await;
                subscription = self.subscribe().await?;
                timeout(HOLD, subscription.ready()).await.unwrap_or(Ok(()))?;
                permit
            }
        };
        let mut free: Vec<_> =
            [first].into_iter().chain(std::iter::from_fn(|| permits.free(with_sandbox))).take(BATCH).collect();
        let pointers = subscription.take(free.len()).await?;
        free.truncate(pointers.len());
        self.subscription = Some(subscription);
        Ok((pointers, free))
    }

    async fn start_all(&self, pointers: Vec<Pointer>, mut permits: Vec<Permit>) {
        metrics::messages_consumed(self.host.services.queue.system(), self.lane.as_str(), pointers.len() as u64);
        let mut by_run: IndexMap<RunId, Vec<Pointer>> = IndexMap::new();
        for pointer in pointers {
            by_run.entry(pointer.run.clone()).or_default().push(pointer);
        }
        for (run, pointers) in by_run {
            if let Err(error) = self.start(&run, &pointers, &mut permits).await {
                tracing::error!("cannot take trials of run {run}: {error}");
                sleep(HOLD).await;
            }
        }
    }

    async fn start(&self, run: &RunId, pointers: &[Pointer], permits: &mut Vec<Permit>) -> store::Result<()> {
        let host = &self.host;
        let began = SystemTime::now();
        let Some(run) = host.run(run).await? else { return Ok(()) };
        let trials: Vec<_> = pointers.iter().map(|pointer| pointer.trial).collect();
        let mut claims = with_retry(|| host.services.store.claim(&run.id, &trials)).await?;
        claims.sort_unstable_by_key(|claim| claim.lease.trial);
        let submission = pointers.first().and_then(|pointer| pointer.traceparent.as_deref());
        let arrival = Arrival { lane: &self.lane, submission, claimed: began..SystemTime::now() };
        for (claim, permit) in claims.into_iter().zip(std::iter::from_fn(|| permits.pop())) {
            attempt::spawn(host, &run, claim, permit, &arrival);
        }
        Ok(())
    }
}
