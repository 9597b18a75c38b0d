//! The agent's sandbox, started on first use, and the copies of its files that scorers and checkpoints take.

use std::sync::Arc;

use evalq_core::checkpoint::Files;
use evalq_core::plan::Phase;
use evalq_core::trial::EndedBy;
use tempfile::TempPath;
use tokio::sync::OnceCell;

use super::{Provisioner, Runtime, SandboxHost, TrialError};
use crate::sandboxes::{Sandbox, SandboxError, Snapshot};

pub struct Workspace {
    /// What a new sandbox for the agent starts from.
    origin: Files,
    downloaded: OnceCell<Arc<TempPath>>,
    live: OnceCell<Arc<Sandbox>>,
    /// The files as the agent left them, once it has finished.
    frozen: Option<AgentFiles>,
    /// The agent has finished without starting a sandbox, so one that is started now is a scorer's.
    left_at_origin: bool,
}

/// The agent's files at one moment.
#[derive(Clone)]
pub enum AgentFiles {
    Untouched,
    Changed {
        snapshot: Arc<TempPath>,
        whole: bool,
    },
    /// By the agent's own doing, for this reason.
    Broken(String),
    /// By nobody's fault, for this reason.
    Unavailable(String),
}

impl AgentFiles {
    /// A new sandbox with these files, and none of the agent's processes.
    pub async fn restore(&self, provisioner: &Provisioner<'_>) -> Result<Sandbox, TrialError> {
        match self {
            Self::Untouched => provisioner.start_fresh(provisioner.spec).await,
            Self::Changed { snapshot, .. } => {
                let sandbox = provisioner.start_bare(provisioner.spec).await?;
                sandbox.restore(snapshot, None).await?;
                sandbox.enter(Phase::Agent);
                Ok(sandbox)
            }
            Self::Broken(why) => Err(TrialError::Ended(EndedBy::Sandbox, why.clone())),
            Self::Unavailable(why) => Err(TrialError::permanent(why)),
        }
    }
}

impl Workspace {
    pub fn new(origin: Files) -> Self {
        Self { origin, downloaded: OnceCell::new(), live: OnceCell::new(), frozen: None, left_at_origin: false }
    }

    pub fn started(&self) -> Option<&Arc<Sandbox>> {
        self.live.get()
    }

    pub async fn start(&self, provisioner: &Provisioner<'_>) -> Result<&Arc<Sandbox>, TrialError> {
        let start = || async { self.at_origin(provisioner.runtime).await?.restore(provisioner).await.map(Arc::new) };
        self.live.get_or_try_init(start).await
    }

    /// Whether the agent, which has finished, had a sandbox to work in.
    pub fn has_changes(&self) -> bool {
        self.frozen.is_some() || self.origin != Files::Untouched
    }

    pub fn end_sandbox(&mut self) {
        self.live.take();
    }

    pub async fn agent_files(&self, runtime: &dyn Runtime) -> Result<AgentFiles, TrialError> {
        let sandbox = match (&self.frozen, self.started().filter(|_| !self.left_at_origin)) {
            (Some(frozen), _) => return Ok(frozen.clone()),
            (None, None) => return self.at_origin(runtime).await,
            (None, Some(sandbox)) => sandbox,
        };
        match sandbox.snapshot().await {
            Ok(Snapshot { file, exact, .. }) => Ok(AgentFiles::Changed { snapshot: Arc::new(file), whole: exact }),
            Err(broken @ SandboxError::Broken(_)) => Ok(AgentFiles::Broken(broken.to_string())),
            Err(other) => Err(other.into()),
        }
    }

    pub async fn at_origin(&self, runtime: &dyn SandboxHost) -> Result<AgentFiles, TrialError> {
        Ok(match &self.origin {
            Files::Untouched => AgentFiles::Untouched,
            Files::Saved { blob, whole } => {
                let download = || async { runtime.load_snapshot(blob).await.map(Arc::new) };
                let snapshot = self.downloaded.get_or_try_init(download).await?.clone();
                AgentFiles::Changed { snapshot, whole: *whole }
            }
            Files::Broken(why) => AgentFiles::Broken(why.clone()),
            Files::Dropped(why) => AgentFiles::Unavailable(why.clone()),
        })
    }

    /// Why the agent's sandbox cannot be had as the agent left it, processes and all, if it cannot.
    pub fn why_gone(&self) -> Option<&str> {
        match (self.started(), &self.origin) {
            (None, Files::Saved { whole: false, .. }) => {
                Some("the agent's processes and services are no longer running")
            }
            (None, Files::Dropped(why)) => Some(why),
            _ => None,
        }
    }

    /// Fixes the agent's final files, so that nothing a `live` scorer does gets into them.
    pub async fn freeze(&mut self, runtime: &dyn Runtime) -> Result<(), TrialError> {
        if self.started().is_some() {
            self.frozen = Some(Box::pin(self.agent_files(runtime)).await?);
        } else {
            self.left_at_origin = true;
        }
        Ok(())
    }

    /// Stores the agent's files, for a checkpoint to name.
    pub async fn store_files(&self, runtime: &dyn Runtime) -> Result<Files, TrialError> {
        if self.frozen.is_none() && self.started().is_none() {
            return Ok(self.origin.clone());
        }
        Ok(match Box::pin(self.agent_files(runtime)).await? {
            AgentFiles::Untouched => Files::Untouched,
            AgentFiles::Changed { snapshot, whole } => {
                Files::Saved { blob: runtime.store_snapshot(&snapshot).await?, whole }
            }
            AgentFiles::Broken(why) => Files::Broken(why),
            AgentFiles::Unavailable(why) => Files::Dropped(why),
        })
    }
}
