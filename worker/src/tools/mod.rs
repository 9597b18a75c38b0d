//! Tools. Whatever its source, each entry of an eval becomes a [`DeferredTool`], which builds a [`Tool`] for each trial.

mod calls;
mod command;
mod guard;
mod monitor;
mod run_scorer;
mod submit;
mod toolbox;

use async_trait::async_trait;
use evalq_core::exact_json::ExactJson;
use evalq_core::sample::TaskState;
use evalq_core::transcript::{ToolKind, ToolResult};
use serde_json::Value;

pub use self::toolbox::Toolbox;
pub(crate) use self::toolbox::{Blueprints, BuildTool};
use crate::context::{TrialContext, TrialError};

/// Something that a model can call.
#[async_trait]
pub trait Tool: Send + Sync {
    /// What the model is told about the tool. Its name is its key in the eval.
    fn definition(&self) -> ToolKind;

    /// Runs one call, whose arguments fit the schema. Answer with [`answer`], or with [`mistake`] if the model should
    /// try something else. A [`TrialError`] is for what the model cannot fix.
    ///
    /// The future is dropped when the trial's time runs out. Calls since the last checkpoint are made again if the
    /// trial moves to another worker, and only the transcript and the sandbox's files move with it.
    async fn call(&self, call: Call<'_>) -> Result<ToolResult, TrialError>;
}

/// Builds a tool at the start of each trial.
pub trait DeferredTool: Send + Sync {
    /// `None` leaves the tool out of this trial, and an error makes the trial errored. The same state must give the
    /// same tool, since a trial that moves to another worker has its tools built again.
    fn build(&self, state: &TaskState) -> Result<Option<Box<dyn Tool>>, String>;
}

/// One call by the model.
pub struct Call<'a> {
    /// A JSON object that fits the tool's schema and has passed `deny`.
    pub arguments: &'a Value,
    /// The same with each number as the model wrote it, where `arguments` rounds one that is beyond 64 bits.
    pub exact: &'a ExactJson,
    /// Gives the [state](TrialContext::state) so far, and the agent's [sandbox](TrialContext::sandbox).
    pub trial: &'a TrialContext,
}

impl Call<'_> {
    /// The turn and the position in it. Unlike a provider's call id, this never repeats.
    pub(crate) fn place(&self) -> String {
        format!("{}.{}", self.trial.turns(), self.trial.log.answered_calls())
    }
}

/// The text that the model gets back. It is not shortened. To show an image too, fill in the result's `images`.
pub fn answer(content: impl Into<String>) -> ToolResult {
    ToolResult { content: content.into(), ..ToolResult::default() }
}

/// Tells the model what it did wrong.
pub fn mistake(why: impl Into<String>) -> ToolResult {
    let why = why.into();
    ToolResult { content: format!("Error: {why}"), error: Some(why), ..ToolResult::default() }
}
