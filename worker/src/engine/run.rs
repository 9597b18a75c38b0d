//! What a worker keeps for one run while that run is going on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use evalq_backends::store::{self, Fact, Owner, RunRow, StoredAsset, with_retry};
use evalq_core::files::asset_name;
use evalq_core::plan::BuildOptions;
use evalq_core::plan::Plan;
use evalq_core::trial::{RunId, RunState};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};

use super::Host;
use super::breaker::CircuitBreaker;
use super::fork::ForkedReplies;
use super::meter::Meter;
use crate::context::{Asset, RunContext, Scorers, Signal, TrialError, recorded_turns};
use crate::python::inspect::Runner;
use crate::trial::TrialRunner;

pub struct Run {
    pub id: RunId,
    pub owner: String,
    pub plan: Arc<Plan>,
    /// The size of its largest sample.
    pub sample_bytes: usize,
    pub meter: Meter,
    pub context: Arc<RunContext>,
    /// An error makes each trial errored.
    pub runner: anyhow::Result<TrialRunner>,
    /// In its place, for an Inspect task.
    pub inspect: Option<anyhow::Result<Runner>>,
    pub(super) forked_replies: Option<ForkedReplies>,
    signal: watch::Sender<Signal>,
    assets: Memo<Arc<Asset>>,
    images: Memo<String>,
    facts: Memo<()>,
    pub(super) breaker: Mutex<CircuitBreaker>,
    paused_for: OnceCell<Vec<(String, ())>>,
}

/// Does a piece of work once for each name, however many trials ask at the same time. A failure is not remembered.
struct Memo<T>(Mutex<HashMap<String, Arc<OnceCell<T>>>>);

impl<T: Clone> Memo<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    async fn get(&self, name: &str, work: impl Future<Output = Result<T, TrialError>>) -> Result<T, TrialError> {
        let cell = self.0.lock().entry(name.into()).or_default().clone();
        cell.get_or_try_init(|| work).await.cloned()
    }
}

impl Host {
    /// `None` unless the run is running.
    pub(super) async fn run(self: &Arc<Self>, id: &RunId) -> store::Result<Option<Arc<Run>>> {
        Ok(self.runs([id]).await?.remove(id))
    }

    /// Those of the runs that are running, and can be read.
    pub(super) async fn runs<'a>(
        self: &Arc<Self>,
        ids: impl IntoIterator<Item = &'a RunId>,
    ) -> store::Result<HashMap<RunId, Arc<Run>>> {
        let (store, mut runs, mut unknown) = (&self.services.store, HashMap::new(), Vec::new());
        for id in HashSet::<_>::from_iter(ids) {
            match self.runs.lock().get(id) {
                Some(run) => drop(runs.insert(id.clone(), run.clone())),
                None => unknown.push(id),
            }
        }
        let (rows, mut plans) =
            tokio::try_join!(with_retry(|| store.runs_by_id(&unknown)), with_retry(|| store.plans(&unknown)))?;
        for row in rows.into_iter().filter(|row| row.state == RunState::Running) {
            match plans.remove(&row.id) {
                Some(Ok(plan)) => {
                    let run = Arc::new(self.load(&row, Arc::new(plan)).await?);
                    runs.insert(row.id.clone(), self.runs.lock().entry(row.id).or_insert(run).clone());
                }
                Some(Err(error)) => tracing::error!("cannot take trials of run {}: {error}", row.id),
                None => {}
            }
        }
        Ok(runs)
    }

    async fn load(self: &Arc<Self>, row: &RunRow, plan: Arc<Plan>) -> store::Result<Run> {
        let (runner, scorers) = match TrialRunner::new(&plan, &self.registry, &self.templates) {
            Ok((runner, scorers)) => (Ok(runner), scorers),
            Err(error) => (Err(error), Scorers::default()),
        };
        let mut context = RunContext::new(plan.clone(), self.templates.clone(), scorers, self.checkpoint_interval);
        let mut forked_replies = None;
        if let Some(fork) = &plan.fork {
            let log = with_retry(|| self.services.store.fact::<Vec<_>>(&row.id, Fact::ForkedLog, "")).await?;
            let log = log.unwrap_or_default();
            (forked_replies, context.recorded) =
                (Some(ForkedReplies::new(&plan, fork, &log)), recorded_turns(&log, fork.from.turn));
        }
        Ok(Run {
            forked_replies,
            id: row.id.clone(),
            sample_bytes: row.sample_bytes,
            meter: Meter::new(self, &row.id, row.budget).await?,
            owner: row.owner.clone(),
            context: Arc::new(context),
            runner,
            inspect: plan.inspect.as_ref().map(|task| super::inspect::runner(self, &row.id, &plan, task)),
            plan,
            signal: watch::Sender::new(Signal::Go),
            assets: Memo::new(),
            images: Memo::new(),
            facts: Memo::new(),
            breaker: Mutex::default(),
            paused_for: OnceCell::new(),
        })
    }

    pub(super) fn forget(&self, run: &Run) {
        let mut runs = self.runs.lock();
        if runs.get(&run.id).is_some_and(|known| std::ptr::eq(known.as_ref(), run)) {
            runs.remove(&run.id);
        }
    }
}

impl Run {
    pub(super) fn inspect_runner(&self) -> Result<Option<&Runner>, TrialError> {
        let runner = self.inspect.as_ref().map(Result::as_ref).transpose();
        runner.map_err(|error| TrialError::permanent(format!("{error:#}")))
    }

    /// Whether this error has paused the run before, and `resume` has gone past it.
    pub(super) async fn was_paused_for(&self, host: &Host, error_key: &str) -> store::Result<bool> {
        let read = || with_retry(|| host.services.store.facts(&self.id, Fact::PausedFor));
        Ok(self.paused_for.get_or_try_init(read).await?.iter().any(|(key, ())| key == error_key))
    }

    pub(super) fn raise(&self, signal: Signal) {
        self.signal.send_if_modified(|current| std::mem::replace(current, signal.max(*current)) < signal);
    }

    pub fn signal(&self, host: &Host) -> Signal {
        (*self.signal.borrow()).max(*host.leaving.borrow())
    }

    /// Resolves once `signal`, or a harsher one, is given to the run or to the whole worker.
    pub async fn signalled(&self, host: &Host, signal: Signal) {
        let given = async |sender: &watch::Sender<Signal>| {
            let _ = sender.subscribe().wait_for(|current| *current >= signal).await;
        };
        tokio::select! {
            () = given(&self.signal) => {}
            () = given(&host.leaving) => {}
        }
    }

    /// Stops this worker's trials of the run at once, and the other workers' through the database.
    pub async fn pause(&self, host: &Host, reason: &str) {
        self.raise(Signal::Halt);
        if let Err(error) = with_retry(|| host.services.store.pause(&self.id, reason)).await {
            tracing::error!("cannot pause run {}: {error}", self.id);
        }
        host.forget(self);
    }

    pub async fn asset(&self, host: &Host, path: &str) -> Result<Arc<Asset>, TrialError> {
        let (store, name) = (&host.services.store, asset_name(path));
        let fetch = async {
            let stored = with_retry(|| store.fact::<StoredAsset>(&self.id, Fact::Asset, &name)).await?;
            let StoredAsset { kind, blob } =
                stored.ok_or_else(|| TrialError::permanent(format!("`{path}` was not sent with the eval")))?;
            Ok(Arc::new(Asset { kind, file: store.get_blob(&self.id, Owner::Eval, &blob).await?, hash: blob.hash }))
        };
        self.assets.get(&name, fetch).await
    }

    /// The first worker to resolve a name decides what it means for the whole run.
    pub async fn image(&self, host: &Host, name: &str) -> Result<String, TrialError> {
        let store = &host.services.store;
        let pin = async {
            let pinned = match with_retry(|| store.fact::<String>(&self.id, Fact::Image, name)).await? {
                Some(pinned) => pinned,
                None => {
                    let own = host.sandboxes.pin(name).await?;
                    with_retry(|| store.get_or_insert_fact(&self.id, Fact::Image, name, &own)).await?
                }
            };
            // Another worker may have pinned an image that this host has yet to pull.
            host.sandboxes.pin(&pinned).await?;
            Ok(pinned)
        };
        self.images.get(name, pin).await
    }

    pub async fn built_image(
        &self,
        host: &Host,
        folder: &str,
        options: &BuildOptions,
        timeout: Option<Duration>,
    ) -> Result<String, TrialError> {
        let context = self.asset(host, folder).await?;
        let build = async { Ok(host.sandboxes.build(&context.hash, &context.file, options, timeout).await?) };
        self.images.get(&format!("built from {} with {options:?}", context.hash), build).await
    }

    /// Stores a fact that has no value, once.
    pub async fn record(&self, host: &Host, kind: Fact, name: &str) -> Result<(), TrialError> {
        let record =
            async { Ok(with_retry(|| host.services.store.get_or_insert_fact(&self.id, kind, name, &())).await?) };
        self.facts.get(name, record).await
    }

    pub fn has_recorded(&self, name: &str) -> bool {
        self.facts.0.lock().get(name).is_some_and(|cell| cell.initialized())
    }
}
