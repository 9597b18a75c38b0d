//! Takes pointers off one flow's queue as permits come free, and claims their trials.
//!
//! A pointer is acknowledged before its claim. If the worker dies between the two, the trial is still pending, and the
//! dispatcher publishes it again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use evalq_backends::queue::{Pointer, QueueError, Subscription};
use evalq_backends::retry::retry_outages;
use evalq_backends::store::{self, SUSPICIOUS_DEATHS, StoreError, with_retry};
use evalq_backends::telemetry::metrics;
use evalq_core::flow::Flow;
use futures::FutureExt;
use futures::future::join_all;
use indexmap::IndexMap;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::attempt::{self, Arrival};
use super::health::Failure;
use super::permits::{Demand, Permit};
use super::shares::MOST_CREDITS;
use super::suspects::group_size;
use super::{Host, Run};

/// How long a full worker keeps pointers from the others before it gives them back.
const HOLD: Duration = Duration::from_millis(200);
/// How long places are kept for a flow whose next pointer has not come.
const RESERVE: Duration = Duration::from_millis(30);

pub async fn take_from(host: Arc<Host>, flow: Flow, stop: CancellationToken) {
    let room = host.permits.room();
    let most = if flow.lane().keeps_sandbox() { room.sandboxes.min(room.trials) } else { room.trials };
    let prefetch = Prefetch::new(most.min(MOST_CREDITS));
    let mut intake = Intake { host, flow, subscription: None, demand: None, prefetch };
    // Only the waiting may be cancelled. A claim that was sent must be seen through, or its trials wait out a lease.
    while let Some(taken) = stop.run_until_cancelled(intake.next_batch()).await {
        match taken {
            Ok((pointers, permits)) => match intake.start(&pointers, permits).await {
                Ok(()) => continue,
                Err(error) => tracing::error!("cannot take trials: {error}"),
            },
            Err(error) => tracing::warn!("lost the queue: {error}"),
        }
        intake.demand = None;
        sleep(HOLD).await;
    }
}

struct Intake {
    host: Arc<Host>,
    flow: Flow,
    subscription: Option<Box<dyn Subscription>>,
    demand: Option<Demand>,
    prefetch: Prefetch,
}

impl Intake {
    async fn subscribe(&self) -> Result<Box<dyn Subscription>, QueueError> {
        retry_outages("RabbitMQ", || self.host.services.queue.subscribe(&self.flow, self.prefetch.size as u16)).await
    }

    async fn until_able_to_take(host: &Host, flow: &Flow) {
        let mut capabilities = host.capabilities.subscribe();
        while !host.suits(flow.lane()) {
            let _ = capabilities.changed().await;
        }
        while let Some(until) = host.health.aside_until(flow) {
            sleep_until(until).await;
        }
        host.quarantine.until_open().await;
    }

    async fn next_batch(&mut self) -> Result<(Vec<Pointer>, Vec<Permit>), QueueError> {
        if Self::until_able_to_take(&self.host, &self.flow).now_or_never().is_none() {
            (self.subscription, self.demand) = (None, None);
            Self::until_able_to_take(&self.host, &self.flow).await;
        }
        let mut subscription = match self.subscription.take() {
            Some(subscription) => subscription,
            None => self.subscribe().await?,
        };
        match timeout(RESERVE, subscription.ready()).await {
            Ok(ready) => ready?,
            Err(_) => {
                self.demand = None;
                subscription.ready().await?;
            }
        }

        let demand = self.demand.get_or_insert_with(|| self.host.permits.demand(&self.flow));
        let mut permits = match timeout(HOLD, demand.take()).await {
            Ok(permits) => permits,
            Err(_) => {
                drop(subscription);
                let permits = demand.take().await;
                self.prefetch.restart(permits.len());
                subscription = self.subscribe().await?;
                timeout(RESERVE, subscription.ready()).await.unwrap_or(Ok(()))?;
                permits
            }
        };
        let offered = permits.len();
        let is_fit = self.host.suits(self.flow.lane());
        let pointers = subscription.take(if is_fit { self.host.health.allow(&self.flow, offered) } else { 0 }).await?;
        permits.truncate(pointers.len());
        self.subscription = self.prefetch.still_fits(offered, pointers.len()).then_some(subscription);
        Ok((pointers, permits))
    }

    async fn start(&self, pointers: &[Pointer], permits: Vec<Permit>) -> store::Result<()> {
        let (host, began) = (&self.host, SystemTime::now());
        let (store, lane) = (&host.services.store, self.flow.lane());
        if pointers.is_empty() {
            return Ok(());
        }
        metrics::messages_consumed(host.services.queue.system(), lane.as_str(), pointers.len() as u64);
        let runs = host.runs(pointers.iter().map(|pointer| &pointer.run)).await?;
        // A trial that is left out stays pending, and is published again.
        let wanted = pointers.iter().zip(permits).filter_map(|(pointer, permit)| {
            let run = runs.get(&pointer.run).filter(|run| permit.fits(run.sample_bytes))?;
            Some(((&pointer.run, pointer.trial), (run, permit, pointer.traceparent.as_deref())))
        });
        let mut wanted = IndexMap::<_, _>::from_iter(wanted);
        let trials = Vec::from_iter(wanted.keys().copied());
        let reusing = Vec::from_iter(trials.iter().copied().filter(|(run, _)| !runs[*run].plan.reuses.is_empty()));
        // Before the claim, whose leases nothing would renew meanwhile.
        let take = async {
            let sources = with_retry(|| store.earlier(&reusing)).await?;
            Ok((sources, with_retry(|| store.claim(&trials)).await?))
        };
        let (mut sources, claims) = match take.await {
            Err(StoreError::Objects(refusal)) => return self.give_up(runs.values(), &refusal.to_string()).await,
            claims => claims?,
        };

        let mut groups = HashMap::new();
        for deaths in claims.iter().map(|claim| claim.deaths) {
            if deaths >= SUSPICIOUS_DEATHS && !groups.contains_key(&deaths) {
                groups.insert(deaths, group_size(with_retry(|| store.count_suspects(deaths)).await?, deaths));
            }
        }
        let claimed = began..SystemTime::now();
        let keyed =
            claims.into_iter().filter_map(|claim| Some(((&runs.get(&claim.run)?.id, claim.lease.trial), claim)));
        let mut claims = HashMap::<_, _>::from_iter(keyed);
        for (trial, (run, permit, submission)) in wanted.drain(..) {
            if let Some(claim) = claims.remove(&trial) {
                let group_size = groups.get(&claim.deaths).copied();
                let sources = sources.remove(&(run.id.clone(), claim.lease.trial)).unwrap_or_default();
                let arrival = Arrival { submission, claimed: claimed.clone(), group_size, sources };
                attempt::spawn(host, run, claim, permit, arrival);
            }
        }
        Ok(())
    }

    /// For a cause that every trial would meet here. Pauses the runs, unless another worker may do better.
    async fn give_up(&self, runs: impl Iterator<Item = &Arc<Run>>, why: &str) -> store::Result<()> {
        let (is_of_host, is_certain) = (true, true);
        let failure =
            Failure { why, is_of_host, is_certain, has_waited: false, is_last_attempt: false, failed_on: &[] };
        if !self.host.leaves_to_another(&self.flow, failure).await? {
            join_all(runs.map(|run| run.pause(&self.host, why))).await;
        }
        Ok(())
    }
}

/// How many pointers the broker sends ahead. They are out of the dispatcher's reach, and a new run waits behind them,
/// so this follows the worker's pace.
struct Prefetch {
    size: usize,
    most: usize,
    /// Of this period: the pointers taken, or the most that could have been taken at once if that is more.
    needed: usize,
    since: Instant,
}

impl Prefetch {
    const PERIOD: Duration = Duration::from_millis(500);

    fn new(most: usize) -> Self {
        Self { size: most, most, needed: 0, since: Instant::now() }
    }

    fn restart(&mut self, needed: usize) {
        *self = Self { size: needed.next_power_of_two().max(2).min(self.most), ..Self::new(self.most) };
    }

    /// False if the size has changed, which takes a new subscription.
    fn still_fits(&mut self, offered: usize, taken: usize) -> bool {
        let size = self.size;
        self.needed = (self.needed + taken).max(offered);
        if offered.min(self.most) > size || self.since.elapsed() >= Self::PERIOD {
            self.restart(self.needed);
        }
        self.size == size
    }
}
