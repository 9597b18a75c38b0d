//! The worker as a whole: it takes trials off the queue, holds their leases, and hands them back when it leaves.

mod announce;
mod attempt;
mod billing;
mod breaker;
mod fork;
mod health;
mod inspect;
mod intake;
mod meter;
mod metered;
mod permits;
mod progress;
mod python;
mod replay;
mod run;
mod run_metrics;
mod runtime;
mod shares;
mod stored_replies;
mod suspects;
#[cfg(test)]
mod tests;
mod watch;
mod writer;

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use evalq_backends::services::Services;
use evalq_core::flow::Flow;
use evalq_core::plan::{Plan, Size};
use evalq_core::policy::Policy;
use evalq_core::providers::Catalogue;
use evalq_core::runtime::RuntimeSettings;
use evalq_core::trial::RunId;
use evalq_evalfile::template::Templates;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::announce::Peers;
use self::billing::Billing;
use self::health::Health;
use self::permits::Permits;
use self::python::PythonNeeds;
use self::run::Run;
use self::suspects::Quarantine;
use self::writer::BatchWriter;
use crate::context::{Signal, TrialError};
use crate::install::Installer;
use crate::models::Models;
use crate::python::inspect::Hosts;
use crate::sandboxes::Sandboxes;
use crate::trial::Registry;

/// How often a trial is saved, unless a test says otherwise.
pub const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(30);

/// What a leaving worker asks of its trials once their grace is over, and how long each step may take.
const AFTER_GRACE: [(Signal, Duration); 2] =
    [(Signal::DropTurn, Duration::from_secs(3)), (Signal::Abort, Duration::from_secs(1))];

/// How long a worker that is done waits for its first sweep, which a very short run outpaces.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(2);

pub struct WorkerOptions {
    /// Trials at once.
    pub concurrency: Option<NonZeroUsize>,
    /// Sandboxes at once.
    pub sandboxes: Option<NonZeroUsize>,
    /// What its trials' prompts and transcripts may take together.
    pub memory: Option<Size>,
    /// How long a leaving worker waits for the current turns.
    pub grace: Duration,
    pub catalogue: Catalogue,
    pub policy: Policy,
    pub runtime: RuntimeSettings,
    pub registry: Registry,
    /// Hosts that have built the Inspect tasks already. With none, each run gets its own.
    pub inspect_hosts: Option<Hosts>,
    pub checkpoint_interval: Duration,
}

pub struct Worker {
    host: Arc<Host>,
}

/// What all of a worker's trials share.
struct Host {
    pub id: String,
    pub services: Services,
    pub catalogue: Catalogue,
    pub models: Models,
    pub sandboxes: Sandboxes,
    pub installer: Installer,
    pub registry: Registry,
    pub policy: Policy,
    pub inspect_hosts: Option<Hosts>,
    pub templates: Arc<Templates>,
    pub checkpoint_interval: Duration,
    pub writer: BatchWriter,
    pub billing: Billing,
    pub permits: Permits,
    health: Health,
    quarantine: Quarantine,
    peers: Peers,
    grace: Duration,
    /// Those that have a running run, each with one such run.
    flows: Mutex<HashMap<Flow, RunId>>,
    /// The runs that are going on. One that stops is taken out, so that it comes back afresh if it is resumed.
    runs: Mutex<HashMap<RunId, Arc<Run>>>,
    /// What this worker has, of all that a lane may need.
    capabilities: tokio::sync::watch::Sender<Vec<String>>,
    /// What the worker's own leaving asks of its trials.
    leaving: tokio::sync::watch::Sender<Signal>,
    python: PythonNeeds,
    attempts: TaskTracker,
    has_announced: AtomicBool,
}

impl Worker {
    pub fn new(services: Services, options: WorkerOptions) -> Self {
        let host = Host {
            id: hex::encode(rand::random::<[u8; 6]>()),
            permits: Permits::new(&options),
            models: Models::new(options.catalogue.clone(), services.counters.clone()),
            catalogue: options.catalogue,
            sandboxes: Sandboxes::new(services.store.deployment(), options.policy.clone(), options.runtime),
            installer: Installer::default(),
            policy: options.policy,
            inspect_hosts: options.inspect_hosts,
            registry: options.registry,
            templates: Arc::default(),
            checkpoint_interval: options.checkpoint_interval,
            writer: BatchWriter::new(services.store.clone()),
            billing: Billing::new(services.store.clone()),
            health: Health::default(),
            quarantine: Quarantine::new(),
            peers: Peers::default(),
            grace: options.grace,
            flows: Mutex::default(),
            runs: Mutex::default(),
            capabilities: tokio::sync::watch::Sender::default(),
            leaving: tokio::sync::watch::Sender::new(Signal::Go),
            python: PythonNeeds::default(),
            attempts: TaskTracker::new(),
            has_announced: AtomicBool::new(false),
            services,
        };
        Self { host: Arc::new(host) }
    }

    /// Works until `stop`, then hands back what it holds.
    pub async fn run(self, stop: CancellationToken) {
        let host = self.host;
        let sweeper = host.clone();
        let sweep = AbortOnDropHandle::new(tokio::spawn(async move { sweeper.sandboxes.sweep().await }));
        // In this task, so that a panic in one of them ends the worker and does not leave it half alive.
        let background = async {
            tokio::join!(
                host.writer.run(),
                host.billing.run(),
                host.permits.run(),
                watch::follow_runs(&host, &stop),
                announce::keep_announcing(&host),
                python::follow(&host)
            )
        };
        let deadline = tokio::select! {
            deadline = host.hand_back_at(&stop) => deadline,
            _ = background => unreachable!("the background tasks never end"),
        };
        let retire = async {
            if host.has_announced.load(Ordering::Relaxed) {
                let _ = host.services.store.retire_worker(&host.id).await;
            }
        };
        let tidy = async {
            tokio::join!(
                host.writer.flush(),
                host.billing.flush(),
                retire,
                host.sandboxes.drain(),
                timeout(SWEEP_TIMEOUT, sweep)
            )
        };
        let _ = timeout_at(deadline, tidy).await;
    }
}

impl Host {
    /// Waits for `stop`, hands the trials back, and says by when the worker must be gone.
    async fn hand_back_at(&self, stop: &CancellationToken) -> Instant {
        stop.cancelled().await;
        // A fleet's worker is killed if it lingers. The embedded engine can wait for its last containers to be removed.
        let to_tidy = Duration::from_millis(if self.services.scope.is_fleet() { 5500 } else { 60_000 });
        let deadline = Instant::now() + self.grace + to_tidy;
        self.attempts.close();
        for (signal, time) in [(Signal::Halt, self.grace)].into_iter().chain(AFTER_GRACE) {
            self.leaving.send_replace(signal);
            if timeout(time, self.attempts.wait()).await.is_ok() {
                return deadline;
            }
        }
        tracing::warn!("leaving with {} trials not handed back", self.writer.holding().values().sum::<usize>());
        deadline
    }
}

/// Checks that this host has a plan's Python and can start its sandboxes, so that a missing image costs no model call.
pub async fn preflight(plan: &Plan, policy: Policy, runtime: RuntimeSettings) -> Result<(), TrialError> {
    if let Some(python) = &plan.python {
        python::check(python).await.map_err(TrialError::transient)?;
    }
    let sandboxes = Sandboxes::new("", policy, runtime);
    // Not every runtime builds, and a scorer's image is built only after the model's work.
    for spec in plan.sandboxes().into_iter().filter(|spec| spec.has_build()) {
        sandboxes.check_spec(spec).await?;
    }
    let needed: BTreeSet<_> = plan.sandboxes().iter().map(|spec| (spec.kind(), spec.image.as_deref())).collect();
    for (kind, image) in needed {
        sandboxes.check(kind).await.map_err(|error| TrialError::Transient(error.into()))?;
        if let Some(image) = image.filter(|image| !image.contains('{'))
            && let Err(error) = sandboxes.pin(image).await
        {
            sandboxes.drain().await;
            return Err(error.into());
        }
    }
    Ok(())
}
