//! The sandbox for evals with an image: a container, and one more for each service.

mod build;
mod container;
mod guest_volume;
mod images;
mod network;
mod owner;
mod programs_volume;
mod save;
mod sweep;
mod volumes;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bollard::errors::Error;
use smart_default::SmartDefault;
use tokio::sync::{OnceCell, Semaphore, oneshot};

use super::container::{Connection, ContainerPlan, Member};
use super::teardown::Teardown;
use super::{Backend, ImageBackend, Started};
use crate::error::SandboxError;
use crate::resources::host::{self, Resources};
use container::Plan;
use evalq_core::plan::{BuildOptions, SandboxSpec};
use evalq_core::policy::Policy;
use evalq_core::trial::RunId;
use guest_volume::GuestVolume;
use images::Images;
use programs_volume::ProgramsVolumes;

const RUN_LABEL: &str = "evalq.run";
const DEPLOYMENT_LABEL: &str = "evalq.deployment";
const OWNER_LABEL: &str = "evalq.owner";
/// The time, in Unix seconds, after which the owner has no claim on a container or network that is not in use.
const START_BY_LABEL: &str = "evalq.start_by";
const START_SECONDS: i64 = 600;
/// More at once makes the daemon no faster, and its answers late.
const STARTS_AT_ONCE: usize = 16;

type Labels = HashMap<String, String>;

#[derive(SmartDefault)]
pub struct Docker {
    deployment: String,
    policy: Policy,
    client: OnceCell<bollard::Docker>,
    resources: OnceCell<Resources>,
    images: Images,
    guest_volume: GuestVolume,
    programs_volumes: ProgramsVolumes,
    #[default(Semaphore::new(STARTS_AT_ONCE))]
    starts: Semaphore,
}

impl Docker {
    pub fn new(deployment: &str, policy: Policy) -> Self {
        Self { deployment: deployment.into(), policy, ..Self::default() }
    }

    async fn client(&self) -> Result<&bollard::Docker, SandboxError> {
        let connect = || async { bollard::Docker::connect_with_defaults()?.negotiate_version().await };
        self.client.get_or_try_init(connect).await.map_err(unreachable)
    }

    pub fn has_answered(&self) -> bool {
        self.client.initialized()
    }

    /// How its operator has made this Docker keep sandboxes further from the worker than runc does.
    pub async fn extra_isolation(&self) -> Option<String> {
        if std::env::var("DOCKER_HOST").is_ok_and(|host| !host.is_empty() && !host.starts_with("unix://")) {
            return Some("DOCKER_HOST names a daemon on the network".into());
        }
        let info = self.client().await.ok()?.info().await.ok()?;
        let has_user_namespace = |option: &String| ["name=userns", "name=rootless"].contains(&option.as_str());
        match info.default_runtime.filter(|name| !name.contains("runc")) {
            _ if info.mem_total.map(i64::cast_unsigned) != host::total_memory() => {
                Some("Docker has its own machine".into())
            }
            Some(runtime) => Some(format!("Docker runs containers with {runtime}")),
            None => info.security_options?.iter().any(has_user_namespace).then(|| "Docker has user namespaces".into()),
        }
    }

    async fn create(&self, mut plans: Vec<Plan>, run: &RunId, mut teardown: Teardown) -> Result<Started, SandboxError> {
        let _permit = self.starts.acquire().await;
        let labels = self.labels(run);
        volumes::create(self.client().await?, &mut plans, &labels, &mut teardown).await?;
        if plans.len() > 1 {
            let (name, addresses) = network::create(self.client().await?, &self.policy, &labels, &mut teardown).await?;
            for (plan, address) in plans.iter_mut().zip(addresses) {
                (plan.connection, plan.network) = (Connection::Neighbours(address), Some(name.clone()));
            }
        }
        let (mut containers, mut warnings) = (Vec::new(), Vec::new());
        for plan in plans {
            let (guest, more) = self.run_container(&plan, &labels, &mut teardown).await?;
            warnings.extend(more);
            containers.push((plan.container, guest));
        }
        Started::of(containers, warnings, teardown)
    }

    fn labels(&self, run: &RunId) -> Labels {
        let start_by = (jiff::Timestamp::now().as_second() + START_SECONDS).to_string();
        let labels = [
            (RUN_LABEL, run.0.as_str()),
            (DEPLOYMENT_LABEL, &self.deployment),
            (OWNER_LABEL, owner::this_process()),
            (START_BY_LABEL, &start_by),
        ];
        labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
    }
}

#[async_trait]
impl Backend for Docker {
    async fn resources(&self) -> Result<Resources, SandboxError> {
        let ask = async || {
            let info = self.client().await?.info().await.map_err(unreachable)?;
            let memory = info.mem_total.filter(|&bytes| bytes > 0).map_or(u64::MAX, |bytes| bytes as u64);
            let cores = info.ncpu.map_or(host::resources().cores, |cores| cores as f64);
            Ok(Resources { cores, memory, is_local: host::total_memory() == Some(memory) })
        };
        self.resources.get_or_try_init(ask).await.copied()
    }

    async fn start(
        self: Arc<Self>,
        run: &RunId,
        spec: &SandboxSpec,
        teardown: Teardown,
    ) -> Result<Started, SandboxError> {
        let connection = if spec.has_network() { Connection::Filter } else { Connection::None };
        let mut plans = Vec::new();
        for member in Member::all(spec)? {
            let image = self.image(&member.image).await?;
            let container = ContainerPlan::new(member, &image.config, spec, &self.policy, self.resources().await?);
            plans.push(Plan { container, image: image.id.clone(), mounts: Vec::new(), connection, network: None });
        }

        // In a task of its own: a caller that gave up between a request and its answer would leave a container behind.
        let (docker, run) = (self, run.clone());
        let (sender, created) = oneshot::channel();
        teardown.tasks().spawn(async move { drop(sender.send(docker.create(plans, &run, teardown).await)) });
        created.await.map_err(|error| SandboxError::cannot("start a container", error))?
    }
}

#[async_trait]
impl ImageBackend for Docker {
    async fn check(&self) -> Result<String, SandboxError> {
        self.client().await?.ping().await.map(|_| "Docker".into()).map_err(unreachable)
    }

    async fn pin(&self, image: &str) -> Result<String, SandboxError> {
        Ok(self.image(image).await?.pinned_name(image))
    }

    async fn build(
        &self,
        hash: &str,
        context: &Path,
        options: &BuildOptions,
        timeout: Option<Duration>,
    ) -> Result<String, SandboxError> {
        self.built_image(hash, context, options, timeout).await
    }

    async fn sweep(&self) -> Result<(), SandboxError> {
        // Every run sweeps, and to agree on a version the daemon starts several programs.
        sweep::sweep(&bollard::Docker::connect_with_defaults().map_err(unreachable)?).await
    }
}

fn status(error: &Error) -> Option<u16> {
    match error {
        Error::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

fn unreachable(error: Error) -> SandboxError {
    let advice = "Install it (`sudo apt install docker.io`), start it (`sudo systemctl start docker`) and let this user \
        use it (`sudo usermod -aG docker $USER`), or set DOCKER_HOST";
    SandboxError::cannot("reach Docker", error).with_advice(advice)
}
