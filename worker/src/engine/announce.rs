//! What a worker tells the fleet about itself, and what it learns of the others.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use evalq_backends::store::{self, with_retry};
use evalq_backends::telemetry::metrics;
use evalq_core::flow::Flow;
use evalq_core::lane;
use evalq_core::plan::SandboxKind;
use evalq_core::report::WorkerStatus;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::health::Failure;
use super::{Host, Run};
use crate::context::Signal;

const ANNOUNCE: Duration = Duration::from_secs(1);
/// A worker that has been silent for this long is not counted on.
const ALIVE: Duration = Duration::from_secs(5);
/// The time between looks for what dead workers left, and for sandboxes that have become usable.
const PROBE: Duration = Duration::from_secs(30);
/// Trials that fail together share one look at the other workers.
const PEERS_ARE_FRESH: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Peers {
    last_read: Mutex<Option<(Instant, Arc<[WorkerStatus]>)>>,
    /// When an announcement last got through after a delay. The others' will have been held up too.
    last_outage: parking_lot::Mutex<Option<Instant>>,
}

impl Host {
    fn status(&self) -> WorkerStatus {
        let (runs, flows) = (Vec::from_iter(self.runs.lock().values().cloned()), self.flows.lock().clone());
        let waiting = |flow: &Flow| {
            let for_model = || flow.models().iter().find_map(|model| self.models.waiting(model));
            self.python.refusal(flow.lane()).or_else(for_model)
        };
        let failing = |run: &Run| run.breaker.lock().tripped().map(String::from);
        let is_leaving = *self.leaving.borrow() > Signal::Go;
        WorkerStatus {
            id: self.id.clone(),
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            version: env!("CARGO_PKG_VERSION").into(),
            concurrency: self.permits.room().trials,
            sandboxes: self.permits.room().sandboxes,
            capabilities: if is_leaving { Vec::new() } else { self.capabilities.borrow().clone() },
            holding: self.writer.holding(),
            queues: self.permits.demands(),
            waiting: flows.keys().filter_map(|flow| Some((flow.id().into(), waiting(flow)?))).collect(),
            stands_aside: self.health.reasons(),
            failing: runs.iter().filter_map(|run| Some((run.id.clone(), failing(run)?))).collect(),
        }
    }

    async fn announce(&self, status: &WorkerStatus) -> store::Result<()> {
        self.has_announced.store(true, Ordering::Relaxed);
        let began = Instant::now();
        with_retry(|| self.services.store.announce_worker(status)).await?;
        if began.elapsed() > 2 * ANNOUNCE {
            *self.peers.last_outage.lock() = Some(Instant::now());
        }
        Ok(())
    }

    /// The other live workers. The embedded engine has none.
    async fn peers(&self) -> store::Result<Arc<[WorkerStatus]>> {
        if !self.services.scope.is_fleet() {
            return Ok(Arc::default());
        }
        let mut known = self.peers.last_read.lock().await;
        if let Some((_, peers)) = known.as_ref().filter(|(read, _)| read.elapsed() < PEERS_ARE_FRESH) {
            return Ok(peers.clone());
        }
        loop {
            let workers = with_retry(|| self.services.store.workers_seen_within(ALIVE)).await?;
            let (own, others): (Vec<_>, _) = workers.into_iter().partition(|worker| worker.id == self.id);
            // Just after an outage of the database, everybody seems dead.
            if !own.is_empty() && self.peers.last_outage.lock().is_none_or(|end| end.elapsed() > ALIVE) {
                return Ok(known.insert((Instant::now(), others.into())).1.clone());
            }
            sleep(PEERS_ARE_FRESH).await;
        }
    }

    /// Says whether the trial is left to another worker. If so, this one stands aside from the flow.
    pub(super) async fn leaves_to_another(&self, flow: &Flow, failure: Failure<'_>) -> store::Result<bool> {
        let (in_a_row, peers) = (self.health.failed(flow), self.peers().await?);
        let suited = Vec::from_iter(peers.iter().filter(|peer| flow.lane().suits(&peer.capabilities)));
        let passes = failure.is_worth_passing_on(in_a_row, flow, &suited);
        match passes {
            true => self.stand_aside(flow, failure.why).await?,
            false => self.health.stop_standing_aside(flow),
        }
        Ok(passes)
    }

    pub(super) async fn stand_aside(&self, flow: &Flow, why: &str) -> store::Result<()> {
        if self.health.stand_aside(flow, why) {
            tracing::warn!("leaving some runs to other workers for now: {why}");
            self.announce(&self.status()).await?;
        }
        Ok(())
    }

    /// Whether every other worker that can take the run meets this error on sample after sample, or stands aside.
    pub(super) async fn all_fail(&self, run: &Run, flow: &Flow, key: &str) -> store::Result<bool> {
        let fails = |peer: &WorkerStatus| {
            peer.failing.get(&run.id).is_some_and(|theirs| theirs == key) || peer.stands_aside.contains_key(flow.id())
        };
        Ok(self.peers().await?.iter().filter(|peer| flow.lane().suits(&peer.capabilities)).all(fails))
    }
}

/// Never returns.
pub async fn keep_announcing(host: &Host) {
    if !host.services.scope.is_fleet() {
        return announce_each_second(host).await;
    }
    host.capabilities.send_replace(probe_capabilities(host, true).await);
    // Apart from the announcements, which a slow Docker must not hold up.
    let probe = async {
        loop {
            sleep(PROBE).await;
            host.capabilities.send_replace(probe_capabilities(host, false).await);
            host.sandboxes.sweep().await;
        }
    };
    tokio::join!(announce_each_second(host), probe);
}

async fn announce_each_second(host: &Host) {
    let is_fleet = host.services.scope.is_fleet();
    loop {
        // The embedded engine announces itself only once `status` has a wait to show.
        let status = host.status();
        metrics::stands_aside(status.stands_aside.len());
        if (is_fleet || !status.waiting.is_empty() || host.has_announced.load(Ordering::Relaxed))
            && let Err(error) = host.announce(&status).await
        {
            tracing::error!("{error}");
        }
        sleep(ANNOUNCE).await;
    }
}

async fn probe_capabilities(host: &Host, first: bool) -> Vec<String> {
    let mut capabilities: Vec<_> = host.catalogue.usable().iter().map(|name| lane::provider(name)).collect();
    capabilities.extend(host.registry.capabilities());
    for kind in [SandboxKind::Image, SandboxKind::NoImage] {
        match host.sandboxes.check(kind).await {
            Ok(runtime) if first && kind == SandboxKind::Image => {
                tracing::info!("sandboxes with an image run on: {runtime}");
                capabilities.push(kind.name().into());
            }
            Ok(_) => capabilities.push(kind.name().into()),
            Err(why) if first => tracing::info!("taking no trials that need {}: {why}", kind.name()),
            Err(_) => {}
        }
    }
    capabilities.extend(host.policy.may_host_python().is_ok().then(|| lane::HOST_PYTHON.into()));
    capabilities.extend(host.python.met());
    if first {
        tracing::info!("worker {} is ready, with {}", host.id, capabilities.join(", "));
    }
    capabilities
}
