//! A trial with no engine behind it, for unit tests of solvers, tools and scorers.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_backends::store::LogPiece;
use evalq_core::checkpoint::Checkpoint;
use evalq_core::events::{Event, Role};
use evalq_core::files::Blob;
use evalq_core::plan::BuildOptions;
use evalq_core::plan::{Limits, Plan, SandboxSpec};
use evalq_core::plan::{Package, Programs};
use evalq_core::policy::Policy;
use evalq_core::providers::Api;
use evalq_core::sample::{Input, Sample, Target, TaskState};
use evalq_core::transcript::{Message, Reply};
use evalq_core::trial::RunId;
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tempfile::TempPath;

use super::{Asset, Clock, RunContext, Runtime, SandboxHost, Scorer, Scorers, Signal, TrialContext, TrialError};
use crate::models::{AgentRequest, Forwarded, ModelError, Request, Sink};
use crate::sandboxes::{Sandbox, Sandboxes};

/// Builds a [`TrialContext`] whose model calls get scripted replies. Its sandbox is a real one, and nothing is stored.
#[derive(Default)]
pub struct TestTrial {
    input: String,
    target: String,
    row: Value,
    replies: VecDeque<Result<Reply, ModelError>>,
    plan: Plan,
    scorers: Scorers,
}

impl TestTrial {
    /// The one model that such a trial can call, in any role.
    pub const MODEL: &str = "test/scripted";

    pub fn new(input: &str, target: &str) -> Self {
        Self { input: input.into(), target: target.into(), ..Self::default() }
    }

    #[must_use]
    pub fn row(self, row: Value) -> Self {
        Self { row, ..self }
    }

    /// The reply to the next call that has none yet. A call with none fails.
    #[must_use]
    pub fn reply(mut self, reply: impl Into<Reply>) -> Self {
        self.replies.push_back(Ok(reply.into()));
        self
    }

    /// The same for a call that fails.
    #[must_use]
    pub fn failure(mut self, error: ModelError) -> Self {
        self.replies.push_back(Err(error));
        self
    }

    #[must_use]
    pub fn limits(mut self, limits: Limits) -> Self {
        self.plan.default_task.limits = limits;
        self
    }

    /// For [`TrialContext::score`].
    #[must_use]
    pub fn scorer(mut self, name: &str, scorer: impl Scorer + 'static) -> Self {
        self.scorers.usual.insert(name.into(), Arc::new(scorer));
        self
    }

    /// The trial as a solver finds it, with the input as its first message.
    pub fn start(self) -> TrialContext {
        let Self { input, target, row, replies, mut plan, scorers } = self;
        plan.model = Some(Self::MODEL.into());
        let (later_inputs, choices, group, cluster) = Default::default();
        let (asked, target) = (Input::Text(input.clone()), Target::One(target));
        let sample = Sample { id: "1".into(), input: asked, later_inputs, target, row, choices, group, cluster };
        let run = RunContext::new(Arc::new(plan), Arc::default(), scorers, Duration::from_secs(u32::MAX.into()));
        let runtime = Scripted {
            replies: Mutex::new(replies),
            sandboxes: Sandboxes::new("test", Policy::default(), Default::default()),
        };
        let state = TaskState::new(sample, 1, Map::new());
        let mut trial = TrialContext::new(Arc::new(run), Arc::new(runtime), state, Checkpoint::default());
        trial.record(Message::user(input));
        trial.clock.start();
        trial
    }
}

struct Scripted {
    replies: Mutex<VecDeque<Result<Reply, ModelError>>>,
    sandboxes: Sandboxes,
}

fn no_run<T>() -> Result<T, TrialError> {
    Err(TrialError::permanent("a test trial has no run to keep files and images in"))
}

#[async_trait]
impl Runtime for Scripted {
    async fn generate(&self, _: Role, _: Request<'_>, _: &Clock) -> Result<Reply, ModelError> {
        self.replies.lock().pop_front().unwrap_or_else(|| Err(ModelError::Rejected("no scripted reply is left".into())))
    }

    async fn forward(
        &self,
        _: (&str, &Map<String, Value>),
        _: &AgentRequest,
        _: Sink<'_>,
        _: &Clock,
    ) -> Result<Forwarded, ModelError> {
        Err(ModelError::Rejected("a test trial has no proxy".into()))
    }

    fn secret(&self) -> &str {
        ""
    }

    async fn install(&self, _: &Package) -> Result<Programs, TrialError> {
        no_run()
    }

    fn api(&self, _: &str) -> Option<Api> {
        None
    }

    async fn store_snapshot(&self, _: &Path) -> Result<Blob, TrialError> {
        no_run()
    }

    async fn store_logs(&self, _: &Path) -> Result<Blob, TrialError> {
        no_run()
    }

    async fn save(&self, _: &Checkpoint, _: LogPiece) -> Result<(), TrialError> {
        no_run()
    }

    fn show(&self, _: usize, _: Vec<Event>) {}

    async fn note(&self, _: &str) -> Result<(), TrialError> {
        Ok(())
    }

    async fn reserve_call(&self, _: &str, _: &str, limit: u32, earlier: &[&str]) -> Option<u32> {
        Some(earlier.len() as u32 + 1).filter(|taken| *taken <= limit)
    }

    async fn record_supplied(&self, _: &str) -> Result<(), TrialError> {
        Ok(())
    }

    fn is_supplied(&self, _: &str) -> bool {
        false
    }

    fn signal(&self) -> Signal {
        Signal::Go
    }

    async fn signalled(&self, _: Signal) {
        std::future::pending().await
    }
}

#[async_trait]
impl SandboxHost for Scripted {
    fn variable(&self, _: &str) -> Result<Option<String>, TrialError> {
        Ok(None)
    }

    async fn check_sandbox(&self, _: &SandboxSpec) -> Result<(), TrialError> {
        Ok(())
    }

    async fn start_sandbox(&self, spec: &SandboxSpec) -> Result<Sandbox, TrialError> {
        Ok(self.sandboxes.start(&RunId::random(), spec).await?)
    }

    async fn image(&self, _: &str) -> Result<String, TrialError> {
        no_run()
    }

    async fn built_image(&self, _: &str, _: &BuildOptions, _: Option<Duration>) -> Result<String, TrialError> {
        no_run()
    }

    async fn asset(&self, _: &str) -> Result<Arc<Asset>, TrialError> {
        no_run()
    }

    async fn load_snapshot(&self, _: &Blob) -> Result<TempPath, TrialError> {
        no_run()
    }
}
