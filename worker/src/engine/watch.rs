//! Follows the database: which lanes have work that this worker can do, and which runs have been stopped.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use evalq_backends::store::{self, ActiveRun, with_retry};
use evalq_core::lane::{self, Lane};
use evalq_core::plan::SandboxKind;
use evalq_core::report::WorkerStatus;
use evalq_core::trial::{RunId, RunState};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{Host, Run, intake, python, run_metrics};
use crate::context::Signal;

const POLL: Duration = Duration::from_millis(100);
const ANNOUNCE: Duration = Duration::from_secs(1);
const DOCKER_CHECK: Duration = Duration::from_secs(2);
/// How many announcements pass between looks for what dead workers left, and for sandboxes that have become usable.
const PROBE_EVERY: u32 = 30;

impl Host {
    /// The embedded engine has checked its own runs' needs before admitting them.
    pub(super) fn suits(&self, lane: &Lane) -> bool {
        !self.services.scope.is_fleet() || lane.suits(&self.capabilities.borrow())
    }

    /// Whether this worker can still do a lane's work, after a fault. One whose Docker has gone would otherwise fail
    /// every trial in the queue three times over. The next probe that finds Docker lets it go on.
    pub(super) async fn still_suits(&self, lane: &Lane) -> bool {
        if lane.needs().any(|need| need == SandboxKind::Image.name())
            && self.suits(lane)
            && let Ok(Err(why)) = timeout(DOCKER_CHECK, self.sandboxes.check(SandboxKind::Image)).await
        {
            tracing::warn!("Docker has gone: {why}");
            self.capabilities.send_modify(|capabilities| capabilities.retain(|have| have != SandboxKind::Image.name()));
        }
        self.suits(lane)
    }
}

pub async fn watch(host: Arc<Host>, stop: CancellationToken) {
    tokio::join!(follow_runs(&host, &stop), announce(&host), python::follow(&host));
}

async fn follow_runs(host: &Arc<Host>, stop: &CancellationToken) {
    let mut intakes: HashMap<Lane, AbortOnDropHandle<()>> = HashMap::new();
    loop {
        let followed: store::Result<()> = async {
            let active = with_retry(|| host.services.active_runs()).await?;
            for ActiveRun { id, lane, budget, metrics_are_due, .. } in active.iter().filter(|run| host.suits(&run.lane))
            {
                if let Some(run) = host.runs.lock().get(id) {
                    run.meter.set_budget(*budget);
                }
                if *metrics_are_due && !stop.is_cancelled() {
                    run_metrics::spawn(host, id);
                }
                intakes.entry(lane.clone()).or_insert_with(|| {
                    let intake = intake::take_from(host.clone(), lane.clone(), stop.clone());
                    AbortOnDropHandle::new(tokio::spawn(host.attempts.track_future(intake)))
                });
            }
            signal_stopped(host, &active.iter().map(|run| &run.id).collect()).await
        }
        .await;
        if let Err(error) = followed {
            tracing::error!("{error}");
        }
        host.permits.report_load();
        sleep(POLL).await;
    }
}

async fn signal_stopped(host: &Host, active: &HashSet<&RunId>) -> store::Result<()> {
    let mut known = host.writer.held_runs();
    known.extend(host.runs.lock().values().cloned());
    for run in known.iter().filter(|run| !active.contains(&run.id)) {
        let signal = match with_retry(|| host.services.store.run(&run.id)).await?.map(|row| row.state) {
            Some(RunState::Running) => continue,
            Some(RunState::Paused | RunState::Completed) => Signal::Halt,
            Some(RunState::Cancelled) | None => Signal::Abort,
        };
        run.raise(signal);
        host.forget(run);
    }
    Ok(())
}

impl Host {
    fn status(&self) -> WorkerStatus {
        let runs = Vec::from_iter(self.runs.lock().values().cloned());
        let waiting = |run: &Run| run.plan.models().into_iter().find_map(|model| self.models.waiting(model));
        let failing = |run: &Run| run.breaker.lock().tripped().map(String::from);
        WorkerStatus {
            id: self.id.clone(),
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            version: env!("CARGO_PKG_VERSION").into(),
            concurrency: self.permits.concurrency,
            sandboxes: self.permits.sandboxes,
            capabilities: self.capabilities.borrow().clone(),
            holding: self.writer.holding(),
            waiting: runs
                .iter()
                .filter_map(|run| Some((run.id.clone(), waiting(run)?)))
                .chain(self.python.refusals())
                .collect(),
            failing: runs.iter().filter_map(|run| Some((run.id.clone(), failing(run)?))).collect(),
        }
    }

    async fn announce(&self, status: &WorkerStatus) -> store::Result<()> {
        self.has_announced.store(true, Ordering::Relaxed);
        with_retry(|| self.services.store.announce_worker(status)).await
    }

    /// Whether every worker that can take the run meets this error on sample after sample, as this one does.
    pub(super) async fn all_fail(&self, run: &Run, key: &str) -> store::Result<bool> {
        if !self.services.scope.is_fleet() {
            return Ok(true);
        }
        self.announce(&self.status()).await?;
        let (workers, lane) =
            (with_retry(|| self.services.store.workers_seen_within(5 * ANNOUNCE)).await?, run.plan.lane());
        let mut others = workers.iter().filter(|worker| worker.id != self.id && lane.suits(&worker.capabilities));
        Ok(others.all(|worker| worker.failing.get(&run.id).is_some_and(|theirs| theirs == key)))
    }
}

async fn announce(host: &Host) {
    let is_fleet = host.services.scope.is_fleet();
    for round in 0.. {
        if is_fleet && round % PROBE_EVERY == 0 {
            host.capabilities.send_replace(probe_capabilities(host, round == 0).await);
            if round > 0 {
                host.sandboxes.sweep().await;
            }
        }
        // The embedded engine has nobody to tell, until `status` has a wait to show.
        let status = host.status();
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
            Ok(()) => capabilities.push(kind.name().into()),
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
