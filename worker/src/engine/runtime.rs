//! The engine as a trial sees it: the run's budget, the worker's permits, and the store.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use evalq_backends::store::{Change, Fact, LogPiece, Owner, StoreError, Write};
use evalq_backends::telemetry::{metrics, spans};
use evalq_core::checkpoint::Checkpoint;
use evalq_core::events::{Event, Role, Shape};
use evalq_core::files::Blob;
use evalq_core::plan::BuildOptions;
use evalq_core::plan::SandboxSpec;
use evalq_core::plan::{Package, Programs};
use evalq_core::providers::{Api, split_model};
use evalq_core::transcript::{Message, Reply};
use evalq_core::trial::Lease;
use evalq_core::words::is_replay;
use evalq_evalfile::agents::is_built_in;
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tempfile::TempPath;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::fork::PendingTurns;
use super::metered::Metered;
use super::permits::Permit;
use super::progress::Progress;
use super::replay::Replay;
use super::stored_replies::{StoredReply, digest_of, digest_of_proxied};
use super::suspects::Pass;
use super::{Host, Run};
use crate::context::{Asset, Clock, Runtime, SandboxHost, Signal, TrialError, duration};
use crate::models::{AgentRequest, Forwarded, ModelError, Request, Sink};
use crate::sandboxes::{MemoryAccount, Sandbox, SandboxError};

pub struct EngineRuntime {
    pub host: Arc<Host>,
    pub run: Arc<Run>,
    pub lease: Lease,
    pub permit: Permit,
    /// The size of its stored sample, or of its largest request if that is more.
    pub bytes: AtomicUsize,
    pub memory: MemoryAccount,
    /// Kept until the result is stored, or the next suspect could kill the worker while this one is marked alone.
    pub pass: Mutex<Option<Pass>>,
    pub replay: Replay,
    pub progress: Progress,
    /// Of replies or progress.
    pub has_unsaved: Notify,
    pub pending_turns: PendingTurns,
    /// Whether one of a fork's requests has differed from the recorded one. All later ones then do.
    pub has_differed: AtomicBool,
    /// Whether its solver can only start again, so that its own replies are kept. The built-in loop has checkpoints.
    pub starts_again: bool,
}

/// A trial that ends sooner than this never stores its replies or its progress.
const SAVE_DELAY: Duration = Duration::from_secs(1);

impl EngineRuntime {
    fn meter<'a>(&'a self, messages: &[Message], clock: &'a Clock) -> Metered<'a> {
        let bytes = messages.iter().map(Message::size).sum();
        self.permit.resize(self.bytes.fetch_max(bytes, Ordering::Relaxed).max(bytes));
        Metered::new(self, clock)
    }

    /// Also stores new replies, and says whether the lease still held. New turns clear a suspect, which then runs like
    /// any other trial.
    async fn write_progress(&self, write: Write) -> Result<bool, StoreError> {
        let write = self.host.services.store.move_long_texts_to_blobs(&self.run.id, write).await?;
        // The attempt may end at any await, so there must be none between taking the replies and queueing them.
        let write = write.keeping_replies(self.replay.drain()?);
        let (clears, is_stored) = (write.has_new_turns(), self.host.writer.enqueue(&self.run.id, write).await?);
        if clears && is_stored {
            let mut pass = self.pass.lock();
            *pass = pass.take().map(Pass::cleared);
        }
        Ok(is_stored)
    }

    fn keep(&self, reply: StoredReply) {
        self.replay.keep(reply);
        self.has_unsaved.notify_one();
    }

    /// Stores new replies and progress for as long as the attempt lasts.
    pub async fn keep_saving(&self) -> Infallible {
        loop {
            self.has_unsaved.notified().await;
            sleep(SAVE_DELAY).await;
            let save = async {
                let write = Write::new(self.lease, &Change::Progress, None, LogPiece::default())?;
                self.write_progress(write.showing_progress(self.progress.drain()?)).await
            };
            // Replies that are not stored are only paid for again.
            let _ = Box::pin(save).await;
        }
    }

    /// One of the turns that a fork begins with. `digest` gives the request's, as if it were for the model named.
    async fn recorded_turn(
        &self,
        digest: impl FnOnce(&str) -> String,
        shape: Shape,
        clock: &Clock,
    ) -> Option<StoredReply> {
        self.run.plan.fork.as_ref()?;
        let (stored, differs_at) = self.pending_turns.next(digest, shape)?;
        if let Some(turn) = differs_at.filter(|_| self.starts_again && !self.has_differed.swap(true, Ordering::Relaxed))
        {
            let note =
                format!("turn {turn} was asked for in other words than were recorded, and got the recorded reply");
            let _ = clock.pause_for(self.note(&note)).await;
        }
        Some(stored)
    }

    /// A stored reply counts towards the trial's limits, and costs nothing.
    async fn charged(&self, mut stored: StoredReply, model: &str, clock: &Clock) -> StoredReply {
        if let Some(usage) = stored.reply.usage.as_mut().filter(|usage| usage.cost.is_none()) {
            usage.cost = self.run.plan.prices.get(model).map(|price| price.cost(usage));
        }
        if clock.catch_up(duration(stored.elapsed), duration(stored.reply.seconds.unwrap_or_default())) {
            // It would have come too late. The caller sees that the time has run out, and gives the call up.
            std::future::pending::<()>().await;
        }
        stored
    }

    /// Comes before a call that is paid for. It pauses the run if its owner's cost limit, which may be newer than the run,
    /// could not count the call.
    async fn check_price(&self, model: &str) -> Result<(), ModelError> {
        let Self { host, run, .. } = self;
        if run.plan.only_rebuilds() {
            return Err(ModelError::Rejected("the trial made a call that it did not make when it was recorded".into()));
        }
        let unavailable = |error: StoreError| ModelError::Unavailable(error.to_string().into());
        if run.plan.lacks_price_for(model) && host.billing.limits_cost(&run.owner).await.map_err(unavailable)? {
            let owner = &run.owner;
            let why = format!("`{owner}` has a cost limit, and `{model}` had no price when this run was submitted");
            run.pause(host, &why).await;
            return Err(ModelError::Halted);
        }
        Ok(())
    }
}

#[async_trait]
impl Runtime for EngineRuntime {
    async fn generate(&self, role: Role, request: Request<'_>, clock: &Clock) -> Result<Reply, ModelError> {
        // Code may call a model that the eval does not name, and that admission therefore did not check.
        if self.run.meter.limits_cost() && !self.run.plan.prices.contains_key(request.model) {
            let why =
                format!("the run has a cost budget, and had no price for `{}` when it was submitted", request.model);
            return Err(ModelError::Rejected(why.into()));
        }
        let shape = Shape::of(request.messages, !request.tools.is_empty());
        let recorded_turn = match role {
            Role::Agent => {
                Box::pin(self.recorded_turn(|model| digest_of(&Request { model, ..request }), shape, clock)).await
            }
            _ => None,
        };
        // The turns of `replay` cost nothing, and follow from the row, which no digest covers.
        let may_be_stored = (self.starts_again || self.replay.has_unused()) && !is_replay(Some(request.model));
        let digest = may_be_stored.then(|| digest_of(&request));
        if let Some(stored) = recorded_turn.or_else(|| self.replay.take(digest.as_ref()?)) {
            return Ok(Box::pin(self.charged(stored, request.model, clock)).await.reply);
        }
        clock.pause_for(self.check_price(request.model)).await?;
        let caller = self.meter(request.messages, clock);
        let reply = caller.ended(self.host.models.generate(request, &caller).await)?;
        if let Some(request) = digest.filter(|_| self.starts_again) {
            let elapsed = clock.elapsed().as_secs_f64();
            self.keep(StoredReply { request, reply: reply.clone(), answer: Value::Null, elapsed, shape });
        }
        Ok(reply)
    }

    async fn forward(
        &self,
        (model, generate): (&str, &Map<String, Value>),
        request: &AgentRequest,
        live: Sink<'_>,
        clock: &Clock,
    ) -> Result<Forwarded, ModelError> {
        // A digest takes time, which most calls need not wait for.
        let digest = || digest_of_proxied((model, generate), request.digest());
        let recorded_turn =
            self.recorded_turn(|model| digest_of_proxied((model, generate), request.digest()), request.shape(), clock);
        if let Some(stored) =
            recorded_turn.await.or_else(|| self.replay.has_unused().then(|| self.replay.take(&digest()))?)
        {
            let StoredReply { reply, answer, .. } = self.charged(stored, model, clock).await;
            return Ok(Forwarded { reply, response: answer });
        }
        clock.pause_for(self.check_price(model)).await?;
        // An earlier attempt may have failed because its agent could not recover from a stream that broke.
        let live = (self.lease.fence <= 1).then_some(live);
        let caller = self.meter(&request.messages, clock);
        let forwarded = caller.ended(self.host.models.forward(model, generate, request, live, &caller).await)?;
        let (Forwarded { reply, response }, elapsed) = (forwarded.clone(), clock.elapsed().as_secs_f64());
        self.keep(StoredReply { request: digest(), reply, answer: response, elapsed, shape: request.shape() });
        Ok(forwarded)
    }

    fn secret(&self) -> &str {
        self.host.services.store.secret()
    }

    async fn install(&self, package: &Package) -> Result<Programs, TrialError> {
        let allowed = self.host.policy.may_install(package, || is_built_in(package));
        allowed.map_err(SandboxError::Refused)?;
        // Another worker may have another index.
        let installed = self.host.installer.install(package).await;
        installed.map_err(|error| TrialError::transient(format!("cannot install {package}: {error}")))
    }

    fn api(&self, model: &str) -> Option<Api> {
        let (provider, _) = split_model(model)?;
        self.host.catalogue.endpoints().find(|(name, _)| *name == provider).map(|(_, endpoint)| endpoint.api)
    }

    async fn store_snapshot(&self, file: &Path) -> Result<Blob, TrialError> {
        Ok(self.host.services.store.put_blob(&self.run.id, Owner::Trial(self.lease.trial), file).await?)
    }

    async fn store_logs(&self, file: &Path) -> Result<Blob, TrialError> {
        Ok(self.host.services.store.put_blob(&self.run.id, Owner::Logs(self.lease.trial), file).await?)
    }

    async fn save(&self, checkpoint: &Checkpoint, log: LogPiece) -> Result<(), TrialError> {
        let write = Write::new(self.lease, &Change::Progress, Some(checkpoint), log)?;
        self.write_progress(write).await?.then_some(()).ok_or(TrialError::Interrupted)
    }

    fn show(&self, start: usize, events: Vec<Event>) {
        self.progress.add(start, events);
        self.has_unsaved.notify_one();
    }

    async fn note(&self, text: &str) -> Result<(), TrialError> {
        self.run.record(&self.host, Fact::Note, text).await
    }

    /// Each claim has a counter of its own, seeded from the transcript. So a call that was lost with an earlier
    /// attempt's last turns is not counted, and one that the transcript holds always is.
    async fn reserve_call(&self, scorer: &str, reservation: &str, limit: u32, earlier: &[&str]) -> Option<u32> {
        let counter = format!("{}:{}:{}:{scorer}", self.run.id, self.lease.trial, self.lease.fence);
        self.host.services.counters.reserve(&counter, reservation, limit, earlier).await
    }

    async fn record_supplied(&self, key: &str) -> Result<(), TrialError> {
        self.run.record(&self.host, Fact::Supplied, key).await
    }

    fn is_supplied(&self, key: &str) -> bool {
        self.run.has_recorded(key)
    }

    fn signal(&self) -> Signal {
        self.run.signal(&self.host)
    }

    async fn signalled(&self, signal: Signal) {
        self.run.signalled(&self.host, signal).await;
    }
}

#[async_trait]
impl SandboxHost for EngineRuntime {
    fn variable(&self, name: &str) -> Result<Option<String>, TrialError> {
        Ok(self.host.sandboxes.variable(name)?)
    }

    async fn check_sandbox(&self, spec: &SandboxSpec) -> Result<(), TrialError> {
        Ok(self.host.sandboxes.check_spec(spec).await?)
    }

    async fn start_sandbox(&self, spec: &SandboxSpec) -> Result<Sandbox, TrialError> {
        let Self { host, run, .. } = self;
        self.permit.add_sandbox().await;
        let (kind, began) = (spec.kind().name(), Instant::now());
        let start = host.sandboxes.start_for(&self.memory, &run.id, spec);
        let sandbox = spans::within(spans::sandbox_start(kind), "not_started", start).await?;
        metrics::sandbox_started(kind, began.elapsed().as_secs_f64());
        for warning in sandbox.warnings() {
            run.record(host, Fact::Note, warning).await?;
        }
        Ok(sandbox)
    }

    async fn image(&self, name: &str) -> Result<String, TrialError> {
        self.run.image(&self.host, name).await
    }

    async fn built_image(
        &self,
        folder: &str,
        options: &BuildOptions,
        timeout: Option<Duration>,
    ) -> Result<String, TrialError> {
        self.run.built_image(&self.host, folder, options, timeout).await
    }

    async fn asset(&self, path: &str) -> Result<Arc<Asset>, TrialError> {
        self.run.asset(&self.host, path).await
    }

    async fn load_snapshot(&self, blob: &Blob) -> Result<TempPath, TrialError> {
        Ok(self.host.services.store.get_blob(&self.run.id, Owner::Trial(self.lease.trial), blob).await?)
    }
}
