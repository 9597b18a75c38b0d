//! Admits and starts a worker's sandboxes, each on the backend for its kind.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use evalq_core::plan::{BuildOptions, SandboxKind, SandboxSpec};
use evalq_core::policy::Policy;
use evalq_core::runtime::{RuntimeSettings, SandboxRuntime};
use evalq_core::trial::RunId;

use crate::backends::auto::Auto;
use crate::backends::bubblewrap::Bubblewrap;
use crate::backends::docker::Docker;
use crate::backends::kubernetes::Kubernetes;
use crate::backends::native::Native;
use crate::backends::teardown::TeardownQueue;
use crate::backends::{Backend, ImageBackend};
use crate::error::SandboxError;
use crate::resources::cpu::{CpuLoad, CpuMonitor};
use crate::resources::host::{self, Resources};
use crate::resources::limits::{self, Limits};
use crate::resources::memory::{MemoryAccount, MemoryPool};
use crate::sandbox::Sandbox;
use crate::secrets::Secrets;
use crate::{guest, services, setuid};

pub struct Sandboxes {
    policy: Policy,
    with_image: Arc<dyn ImageBackend>,
    without_image: Arc<dyn Backend>,
    teardowns: TeardownQueue,
    cpu: Arc<CpuLoad>,
    memory: MemoryPool,
}

impl Sandboxes {
    /// Touches nothing until it is used.
    pub fn new(deployment: &str, policy: Policy, settings: RuntimeSettings) -> Self {
        let docker = Arc::new(Docker::new(deployment, policy.clone()));
        let native = Arc::new(Native::new(policy.clone(), settings.clone(), docker.clone()));
        let with_image: Arc<dyn ImageBackend> = match settings.runtime {
            SandboxRuntime::Auto => Arc::new(Auto::new(native, docker)),
            SandboxRuntime::Docker => docker,
            SandboxRuntime::Native => native,
            SandboxRuntime::Kubernetes => Arc::new(Kubernetes::new(deployment, policy.clone(), settings.kubernetes)),
        };
        Self {
            with_image,
            without_image: Arc::new(Bubblewrap { policy: policy.clone() }),
            policy,
            teardowns: TeardownQueue::new(),
            cpu: Arc::default(),
            memory: MemoryPool::default(),
        }
    }

    /// What this host starts that kind of sandbox with. The error says what is missing, and how to get it.
    pub async fn check(&self, kind: SandboxKind) -> Result<String, SandboxError> {
        guest::program()?;
        match kind {
            SandboxKind::Image => self.with_image.check().await,
            SandboxKind::NoImage => {
                self.start(&RunId::random(), &SandboxSpec::default()).await.map(|_| "bubblewrap".into())
            }
        }
    }

    /// Removes what other evalqs have left on this host.
    pub async fn sweep(&self) {
        if let Err(error) = self.with_image.sweep().await {
            tracing::debug!(%error, "left-over containers were not swept");
        }
    }

    /// A name for the image that cannot come to mean another: its digest, else its id. Pulls it if need be.
    pub async fn pin(&self, image: &str) -> Result<String, SandboxError> {
        self.with_image.pin(image).await
    }

    /// The image for a build context whose content has this hash. Each host builds it once.
    pub async fn build(
        &self,
        hash: &str,
        context_tar: &Path,
        options: &BuildOptions,
        timeout: Option<Duration>,
    ) -> Result<String, SandboxError> {
        self.policy.may_build().map_err(SandboxError::Refused)?;
        self.with_image.build(hash, context_tar, options, timeout).await
    }

    /// Starts a rendered spec in which every `build` has become an `image`, and waits until its services are
    /// healthy. `files`, `setup` and the main `healthcheck` are left to the caller, and the network is that for set-up.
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
        self.check_policy(spec)?;
        let host = self.host_for(spec).await?;
        let free = || host.is_local.then(host::available_memory).flatten();
        let memory = match limits::requested_memory(spec) {
            0 => None,
            bytes => Some(self.memory.reserve(account, bytes, host.memory, free).await),
        };
        let (mut teardown, secrets) = (self.teardowns.admit(memory).await, Secrets::named(&spec.pass_env));
        teardown.join_trial(&account.sandboxes);
        let start = async {
            let started = self.backend(spec).start(run, spec, teardown).await?;
            let cpu = CpuMonitor::new(self.cpu.clone(), host.cores);
            let mut sandbox = Sandbox::new(started, Limits::new(spec, &self.policy), cpu, secrets.clone());
            sandbox.filter_network(spec, &self.policy);
            if spec.docker_defaults && !self.policy.allows_setuid() {
                setuid::withhold(&mut sandbox).await?;
            }
            services::start(&mut sandbox, &spec.services).await.map(|()| sandbox)
        };
        start.await.map_err(|error| secrets.hide_in_error(error))
    }

    fn backend(&self, spec: &SandboxSpec) -> Arc<dyn Backend> {
        match spec.kind() {
            SandboxKind::Image => self.with_image.clone(),
            SandboxKind::NoImage => self.without_image.clone(),
        }
    }

    fn check_policy(&self, spec: &SandboxSpec) -> Result<(), SandboxError> {
        let refusals = self.policy.refusals(spec);
        if refusals.is_empty() { Ok(()) } else { Err(SandboxError::Refused(refusals.join("; "))) }
    }

    /// Refuses a spec that the policy forbids, that asks for more memory than there is, or that cannot run here.
    pub async fn check_spec(&self, spec: &SandboxSpec) -> Result<(), SandboxError> {
        self.check_policy(spec)?;
        if limits::requested_memory(spec) > 0 {
            self.host_for(spec).await?;
        }
        if spec.kind() == SandboxKind::Image { self.with_image.check_spec(spec).await } else { Ok(()) }
    }

    async fn host_for(&self, spec: &SandboxSpec) -> Result<Resources, SandboxError> {
        let host = self.backend(spec).resources().await?;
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
        tokio::join!(self.teardowns.drain(), self.with_image.drain());
    }
}
