//! The agent's sandbox, started on first use, and the copies of its files that scorers and checkpoints take.

use std::sync::Arc;

use evalq_shared::store::{Files, Owner};
use evalq_shared::trial::EndedBy;
use tempfile::TempPath;
use tokio::sync::{OnceCell, OwnedSemaphorePermit};

use super::Trial;
use crate::Setback;
use crate::sandboxes::{Command, MemoryAccount, Output, Program, Sandbox, SandboxError, Snapshot};

/// The most that is stored of one trial's files, after compression.
const MOST_KEPT_BYTES: u64 = 256 << 20;

pub struct Workspace {
    /// What a new sandbox for the agent starts from.
    origin: Files,
    downloaded: OnceCell<Arc<TempPath>>,
    live: OnceCell<Arc<Sandbox>>,
    /// The files as the agent left them, once it has finished.
    frozen: Option<AgentFiles>,
    /// The agent has finished without starting a sandbox, so one that is started now is a scorer's.
    left_at_origin: bool,
    seat: OnceCell<OwnedSemaphorePermit>,
    pub(super) memory: MemoryAccount,
}

/// The agent's files at one moment.
#[derive(Clone)]
pub enum AgentFiles {
    Untouched,
    Changed {
        snapshot: Arc<TempPath>,
        size: u64,
        whole: bool,
    },
    /// By the agent's own doing, for this reason.
    Wrecked(String),
    /// By nobody's fault, for this reason.
    Unavailable(String),
}

impl Workspace {
    pub fn new(origin: Files, seat: Option<OwnedSemaphorePermit>) -> Self {
        Self {
            origin,
            downloaded: OnceCell::new(),
            live: OnceCell::new(),
            frozen: None,
            left_at_origin: false,
            seat: OnceCell::new_with(seat),
            memory: MemoryAccount::default(),
        }
    }

    pub fn started(&self) -> Option<&Sandbox> {
        self.live.get().map(Arc::as_ref)
    }
}

impl Trial {
    /// The agent's own sandbox, which this starts if need be. Starting it is not charged to the trial's time.
    pub async fn sandbox(&self) -> Result<&Arc<Sandbox>, Setback> {
        let start = || Box::pin(async { self.copy_of(&self.files_at_origin().await?).await.map(Arc::new) });
        self.workspace.live.get_or_try_init(|| self.clock.excusing(start())).await
    }

    /// Runs a tool's command in the agent's sandbox.
    pub async fn exec(&self, command: Command) -> Result<Output, Setback> {
        let (user, service) = (command.user.clone(), command.service.clone());
        let why = match self.sandbox().await?.exec(command).await {
            Err(SandboxError::Refused(why)) => why,
            done => return Ok(done?),
        };
        // The command's user is missing. If a fresh sandbox has it, the agent removed it.
        let fresh = self.clock.excusing(Box::pin(self.start_fresh(self.task().sandbox))).await?;
        fresh.exec(Command { user, service, ..Command::new(Program::Shell("true".into())) }).await?;
        Err(Setback::Ended(EndedBy::Sandbox, why))
    }

    pub(super) async fn take_sandbox_seat(&self) {
        self.workspace.seat.get_or_init(|| self.host.seats.sandbox()).await;
    }

    /// A new sandbox with these files, and none of the agent's processes.
    pub(crate) async fn copy_of(&self, files: &AgentFiles) -> Result<Sandbox, Setback> {
        let spec = self.task().sandbox;
        match files {
            AgentFiles::Untouched => self.start_fresh(spec).await,
            AgentFiles::Changed { snapshot, .. } => {
                let sandbox = self.start_bare(spec).await?;
                sandbox.restore(snapshot, None).await?;
                Ok(sandbox)
            }
            AgentFiles::Wrecked(why) => Err(Setback::Ended(EndedBy::Sandbox, why.clone())),
            AgentFiles::Unavailable(why) => Err(Setback::Fatal(why.clone())),
        }
    }

    pub(crate) async fn agent_files(&self) -> Result<AgentFiles, Setback> {
        let started = self.workspace.started().filter(|_| !self.workspace.left_at_origin);
        let sandbox = match (&self.workspace.frozen, started) {
            (Some(frozen), _) => return Ok(frozen.clone()),
            (None, None) => return self.files_at_origin().await,
            (None, Some(sandbox)) => sandbox,
        };
        match sandbox.snapshot().await {
            Ok(Snapshot { file, size, exact }) => {
                let whole = exact && self.task().sandbox.services.is_empty();
                Ok(AgentFiles::Changed { snapshot: Arc::new(file), size, whole })
            }
            Err(SandboxError::Broken(why)) => Ok(AgentFiles::Wrecked(why)),
            Err(fault) => Err(fault.into()),
        }
    }

    async fn files_at_origin(&self) -> Result<AgentFiles, Setback> {
        Ok(match &self.workspace.origin {
            Files::Untouched => AgentFiles::Untouched,
            Files::Saved { blob, whole } => {
                let download = || async {
                    self.host
                        .services
                        .store
                        .get_blob(&self.run.id, Owner::Trial(self.lease.trial), blob)
                        .await
                        .map(Arc::new)
                };
                let snapshot = self.workspace.downloaded.get_or_try_init(download).await?.clone();
                AgentFiles::Changed { snapshot, size: blob.size, whole: *whole }
            }
            Files::Wrecked(why) => AgentFiles::Wrecked(why.clone()),
            Files::Dropped(why) => AgentFiles::Unavailable(why.clone()),
        })
    }

    /// Why the agent's sandbox cannot be had as the agent left it, processes and all, if it cannot.
    pub(crate) fn live_sandbox_is_gone(&self) -> Option<&str> {
        match (self.workspace.started(), &self.workspace.origin) {
            (None, Files::Saved { whole: false, .. }) => {
                Some("the agent's processes and services are no longer running")
            }
            (None, Files::Dropped(why)) => Some(why),
            _ => None,
        }
    }

    /// Fixes the agent's final files, so that nothing a `live` scorer does gets into them.
    pub(super) async fn freeze(&mut self) -> Result<(), Setback> {
        if self.workspace.started().is_some() {
            self.workspace.frozen = Some(Box::pin(self.agent_files()).await?);
        } else {
            self.workspace.left_at_origin = true;
        }
        Ok(())
    }

    /// Stores the agent's files, for a checkpoint to name.
    pub(super) async fn store_files(&self) -> Result<Files, Setback> {
        if self.workspace.frozen.is_none() && self.workspace.started().is_none() {
            return Ok(self.workspace.origin.clone());
        }
        Ok(match self.agent_files().await? {
            AgentFiles::Untouched => Files::Untouched,
            AgentFiles::Changed { size, .. } if size > MOST_KEPT_BYTES => {
                Files::Dropped(format!("the agent's files were not kept, being over {} MiB", MOST_KEPT_BYTES >> 20))
            }
            AgentFiles::Changed { snapshot, whole, .. } => {
                let blob =
                    self.host.services.store.put_blob(&self.run.id, Owner::Trial(self.lease.trial), &snapshot).await?;
                Files::Saved { blob, whole }
            }
            AgentFiles::Wrecked(why) => Files::Wrecked(why),
            AgentFiles::Unavailable(why) => Files::Dropped(why),
        })
    }

    pub(super) async fn interrupt_commands(&self) {
        if let Some(sandbox) = self.workspace.started() {
            sandbox.interrupt().await;
        }
    }

    pub(crate) fn end_sandbox(&mut self) {
        self.workspace.live.take();
    }
}
