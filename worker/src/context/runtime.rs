//! What a trial needs from whatever runs it. The engine is one implementation, and [`super::TestTrial`] has the other.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_backends::store::LogPiece;
use evalq_core::checkpoint::Checkpoint;
use evalq_core::events::{Event, Role};
use evalq_core::files::{AssetKind, Blob};
use evalq_core::plan::BuildOptions;
use evalq_core::plan::SandboxSpec;
use evalq_core::plan::{Package, Programs};
use evalq_core::providers::Api;
use evalq_core::transcript::Reply;
use serde_json::{Map, Value};
use tempfile::TempPath;

use super::{Clock, TrialError};
use crate::models::{AgentRequest, Forwarded, ModelError, Request, Sink};
use crate::sandboxes::Sandbox;

/// What is asked of a trial, from mildest to harshest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Go,
    /// Finish the current turn, then save and hand back.
    Halt,
    /// Give up the current turn, then save and hand back.
    DropTurn,
    /// Hand back now, saving nothing.
    Abort,
}

/// A file or folder that came with the eval, on this worker's disk.
pub struct Asset {
    pub kind: AssetKind,
    pub hash: String,
    pub file: TempPath,
}

/// Serves one attempt at one trial.
#[async_trait]
pub trait Runtime: SandboxHost {
    /// Calls a model within the run's budget. `clock` is paused while the call waits.
    async fn generate(&self, role: Role, request: Request<'_>, clock: &Clock) -> Result<Reply, ModelError>;

    /// The same for a request that a command-line agent wrote. `live` may get the start of the reply as it comes.
    async fn forward(
        &self,
        (model, generate): (&str, &Map<String, Value>),
        request: &AgentRequest,
        live: Sink<'_>,
        clock: &Clock,
    ) -> Result<Forwarded, ModelError>;

    /// The same for all runs in one database, and known to no model.
    fn secret(&self) -> &str;

    /// A named agent's programs, which this installs if the host lacks them and the policy allows.
    async fn install(&self, package: &Package) -> Result<Programs, TrialError>;

    /// Of this model's provider.
    fn api(&self, model: &str) -> Option<Api>;

    async fn store_snapshot(&self, file: &Path) -> Result<Blob, TrialError>;

    /// A scorer's logs, which outlast the trial's checkpoints.
    async fn store_logs(&self, file: &Path) -> Result<Blob, TrialError>;

    /// `Interrupted` if the trial has passed to another worker.
    async fn save(&self, checkpoint: &Checkpoint, log: LogPiece) -> Result<(), TrialError>;

    /// Lets readers see these events, from this position in the log on, before a checkpoint has them.
    fn show(&self, start: usize, events: Vec<Event>);

    /// Adds a note for the run's readers, once however many trials do.
    async fn note(&self, text: &str) -> Result<(), TrialError>;

    /// Takes one of `limit` calls to a scorer, beside the `earlier` ones. Gives how many are taken, or `None`.
    async fn reserve_call(&self, scorer: &str, reservation: &str, limit: u32, earlier: &[&str]) -> Option<u32>;

    /// Records the evidence that pending scores with this key wait for.
    async fn record_supplied(&self, key: &str) -> Result<(), TrialError>;

    /// Whether this worker has recorded it.
    fn is_supplied(&self, key: &str) -> bool;

    fn signal(&self) -> Signal;

    /// Resolves once `signal`, or a harsher one, is given.
    async fn signalled(&self, signal: Signal);
}

/// All that it takes to start a trial's sandbox.
#[async_trait]
pub trait SandboxHost: Send + Sync {
    /// One of the worker's variables, if the policy offers it. `None` if it is not set.
    fn variable(&self, name: &str) -> Result<Option<String>, TrialError>;

    /// Refuses a spec that the policy forbids, or that asks for more memory than there is.
    async fn check_sandbox(&self, spec: &SandboxSpec) -> Result<(), TrialError>;

    /// Waits for room, and starts a spec whose templates and images are resolved.
    async fn start_sandbox(&self, spec: &SandboxSpec) -> Result<Sandbox, TrialError>;

    /// What this name means for the whole run.
    async fn image(&self, name: &str) -> Result<String, TrialError>;

    async fn built_image(
        &self,
        folder: &str,
        options: &BuildOptions,
        timeout: Option<Duration>,
    ) -> Result<String, TrialError>;

    async fn asset(&self, path: &str) -> Result<Arc<Asset>, TrialError>;

    async fn load_snapshot(&self, blob: &Blob) -> Result<TempPath, TrialError>;
}
