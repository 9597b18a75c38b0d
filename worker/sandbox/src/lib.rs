//! Sandboxes, on Docker or bubblewrap. Both run the same guest program as their first process, and everything
//! after the start goes through it, so a backend only has to start it, explain its death and clear up.

mod archive;
mod bubblewrap;
mod channel;
mod command;
mod cpu;
mod docker;
mod guest;
mod host;
mod limits;
mod memory;
#[path = "../guest/protocol.rs"]
mod protocol;
mod proxy;
mod sandbox;
mod secrets;
mod services;
mod teardown;
#[cfg(test)]
mod tests;
#[path = "../guest/wire.rs"]
mod wire;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use evalq_shared::policy::Policy;
use evalq_shared::spec::SandboxSpec;
use evalq_shared::trial::RunId;

pub use archive::{Content, Snapshot};
pub use command::fits_in_a_variable;
pub use command::{Command, DEFAULT_MAX_OUTPUT, DEFAULT_TIMEOUT, Program};
pub use cpu::CpuWait;
pub use memory::MemoryAccount;
pub use protocol::{Captured, Exit, Output};
pub use sandbox::Sandbox;

use cpu::{CpuLoad, CpuMonitor};
use docker::Docker;
use host::Resources;
use memory::MemoryPool;
pub use secrets::Secrets;
use teardown::Janitor;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SandboxError {
    /// The agent's own commands wrecked the sandbox, or passed one of its limits.
    #[error("{0}")]
    Broken(String),
    /// The infrastructure failed, so another attempt may work.
    #[error("{0}")]
    Fault(String),
    /// The policy or the eval is in the way, so another attempt cannot help.
    #[error("{0}")]
    Refused(String),
}

impl SandboxError {
    fn fault(doing: &str, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Fault(format!("cannot {doing}: {:#}", anyhow::Error::new(cause)))
    }
}

/// Starts a worker's sandboxes.
pub struct Sandboxes {
    policy: Policy,
    docker: Arc<Docker>,
    janitor: Janitor,
    cpu: Arc<CpuLoad>,
    memory: MemoryPool,
}

impl Sandboxes {
    /// Touches nothing until it is used.
    pub fn new(deployment: &str, policy: Policy) -> Self {
        Self {
            docker: Arc::new(Docker::new(deployment, policy.clone())),
            policy,
            janitor: Janitor::new(),
            cpu: Arc::default(),
            memory: MemoryPool::default(),
        }
    }

    /// Whether this host can start that kind of sandbox. The error says what is missing, and how to get it.
    pub async fn check(&self, docker: bool) -> Result<(), String> {
        let checked = match guest::program() {
            Err(missing) => Err(missing),
            Ok(_) if docker => self.docker.check().await,
            Ok(_) => self.start(&RunId::random(), &SandboxSpec::default()).await.map(drop),
        };
        checked.map_err(|error| error.to_string())
    }

    /// Removes what other evalqs have left on this host.
    pub async fn sweep(&self) {
        if let Err(error) = self.docker.sweep().await {
            tracing::debug!(%error, "left-over containers were not swept");
        }
    }

    /// A name for the image that cannot come to mean another: its digest, else its id. Pulls it if need be.
    pub async fn pin(&self, image: &str) -> Result<String, SandboxError> {
        self.docker.pin(image).await
    }

    /// The image for a build context whose content has this hash. Each host builds it once.
    pub async fn build(
        &self,
        hash: &str,
        context_tar: &Path,
        timeout: Option<Duration>,
    ) -> Result<String, SandboxError> {
        self.policy.may_build().map_err(SandboxError::Refused)?;
        self.docker.build(hash, context_tar, timeout).await
    }

    /// Starts a rendered spec in which every `build` has become an `image`, and waits until its services are
    /// healthy. `files`, `setup` and the main `healthcheck` are left to the caller.
    pub async fn start(&self, run: &RunId, spec: &SandboxSpec) -> Result<Sandbox, SandboxError> {
        self.start_for(&MemoryAccount::default(), run, spec).await
    }

    /// The same, for a trial that may hold other sandboxes. Waits until the host has the memory that `spec` asks for.
    pub async fn start_for(
        &self,
        account: &MemoryAccount,
        run: &RunId,
        spec: &SandboxSpec,
    ) -> Result<Sandbox, SandboxError> {
        let refusals = self.policy.refusals(spec);
        if !refusals.is_empty() {
            return Err(SandboxError::Refused(refusals.join("; ")));
        }
        let host = self.host_for(spec).await?;
        let free = || host.is_local.then(host::available_memory).flatten();
        let memory = match limits::requested_memory(spec) {
            0 => None,
            bytes => Some(self.memory.reserve(account, bytes, host.memory, free).await),
        };
        let (cpu, teardown) = (CpuMonitor::new(self.cpu.clone(), host.cores), self.janitor.admit(memory).await);
        let started = if spec.needs_docker() {
            self.docker.start(run, spec, cpu, teardown).await
        } else {
            bubblewrap::start(spec, &self.policy, cpu, teardown).await
        };
        let secrets = Secrets::named(&spec.pass_env);
        let mut sandbox = started.map_err(|error| secrets.hide_in_error(error))?;
        sandbox.secrets = secrets;
        Ok(sandbox)
    }

    /// Refuses a spec that asks for more memory than there is.
    pub async fn check_memory(&self, spec: &SandboxSpec) -> Result<(), SandboxError> {
        if limits::requested_memory(spec) > 0 {
            self.host_for(spec).await?;
        }
        Ok(())
    }

    async fn host_for(&self, spec: &SandboxSpec) -> Result<Resources, SandboxError> {
        let host = if spec.needs_docker() { self.docker.resources().await? } else { host::resources() };
        let (asked, total) = (limits::requested_memory(spec), host.memory);
        if asked > total {
            let who = if spec.services.is_empty() { "the sandbox asks" } else { "the sandbox and its services ask" };
            let (asked, total) = (asked.div_ceil(1 << 20), total >> 20);
            return Err(SandboxError::Refused(format!(
                "{who} for {asked} MiB of `memory`, and the host has {total} MiB"
            )));
        }
        Ok(host)
    }

    /// One of this worker's variables, if the policy offers it to evals. `None` if it is not set.
    pub fn variable(&self, name: &str) -> Result<Option<String>, SandboxError> {
        self.policy.may_pass(name).map_err(SandboxError::Refused)?;
        Ok(std::env::var(name).ok())
    }

    /// Waits until every sandbox that was dropped is really gone.
    pub async fn drain(&self) {
        self.janitor.drain().await;
    }
}
