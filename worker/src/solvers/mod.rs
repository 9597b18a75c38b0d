//! Solvers: each plays the model's part of a trial.

mod agent;
mod tool_loop;
mod user;

use async_trait::async_trait;
use evalq_core::trial::EndedBy;

pub(crate) use self::tool_loop::ToolLoop;
use crate::context::{TrialContext, TrialError};
use crate::tools::Toolbox;

/// Takes a trial from its input to the point where it is scored.
#[async_trait]
pub trait Solver: Send + Sync {
    /// The transcript starts with the eval's `system` and input, and `tools` are the eval's. Pass errors on with `?`:
    /// one that is a limit or `submit` ends the trial, which is then scored.
    ///
    /// If the trial is paused or moves to another worker, this starts again, and repeated calls get their old replies.
    async fn solve(&self, trial: &mut TrialContext, tools: &Toolbox) -> Result<EndedBy, TrialError>;
}
