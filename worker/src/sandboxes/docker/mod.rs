//! The sandbox for evals with an image: a container, and one more for each service.

mod container;
mod guest_volume;
mod images;
mod network;
mod owner;

use std::collections::HashMap;
use std::sync::Arc;

use bollard::errors::Error;
use bollard::query_parameters::{ListContainersOptions, ListNetworksOptions};
use evalq_shared::policy::Policy;
use evalq_shared::spec::{Network, SandboxSpec, Service};
use evalq_shared::trial::RunId;
use tokio::sync::{OnceCell, Semaphore, oneshot};

use super::limits::Limits;
use super::sandbox::MAIN;
use super::teardown::Teardown;
use super::{Sandbox, SandboxError, services};
use container::Plan;
use guest_volume::GuestVolume;
use images::Images;

const RUN_LABEL: &str = "evalq.run";
const DEPLOYMENT_LABEL: &str = "evalq.deployment";
const OWNER_LABEL: &str = "evalq.owner";
/// More at once makes the daemon no faster, and its answers late.
const STARTS_AT_ONCE: usize = 16;

type Labels = HashMap<String, String>;

pub struct Docker {
    deployment: String,
    policy: Policy,
    client: OnceCell<bollard::Docker>,
    host_cpus: OnceCell<Option<i64>>,
    images: Images,
    guest_volume: GuestVolume,
    starts: Semaphore,
}

impl Docker {
    pub fn new(deployment: &str, policy: Policy) -> Self {
        Self {
            deployment: deployment.into(),
            policy,
            client: OnceCell::new(),
            host_cpus: OnceCell::new(),
            images: Images::default(),
            guest_volume: GuestVolume::default(),
            starts: Semaphore::new(STARTS_AT_ONCE),
        }
    }

    async fn client(&self) -> Result<&bollard::Docker, SandboxError> {
        let connect = || async { bollard::Docker::connect_with_defaults()?.negotiate_version().await };
        self.client.get_or_try_init(connect).await.map_err(unreachable)
    }

    pub async fn check(&self) -> Result<(), SandboxError> {
        self.client().await?.ping().await.map(drop).map_err(unreachable)
    }

    pub async fn start(
        self: &Arc<Self>,
        run: &RunId,
        spec: &SandboxSpec,
        teardown: Teardown,
    ) -> Result<Sandbox, SandboxError> {
        let main = Service {
            image: spec.image.clone(),
            env: spec.env.clone(),
            workdir: spec.workdir.clone(),
            user: spec.user.clone(),
            cpus: spec.cpus,
            memory: spec.memory,
            ..Service::default()
        };
        let main = self.plan(MAIN, &main, spec).await?;
        let mut plans = Vec::new();
        for (name, service) in &spec.services {
            plans.push(self.plan(name, service, spec).await?);
        }
        let programs = plans.iter().map(|plan| (plan.name.clone(), plan.program.clone())).collect();

        // In a task of its own: a caller that gave up between a request and its answer would leave a container behind.
        let (docker, labels, network) = (self.clone(), self.labels(run), spec.network);
        let (sender, created) = oneshot::channel();
        teardown
            .tasks()
            .spawn(async move { drop(sender.send(docker.create(main, plans, labels, network, teardown).await)) });
        let mut sandbox = created.await.map_err(|error| SandboxError::fault("start a container", error))??;
        services::start(&mut sandbox, &spec.services, &programs).await?;
        Ok(sandbox)
    }

    async fn plan(&self, name: &str, service: &Service, spec: &SandboxSpec) -> Result<Plan, SandboxError> {
        let no_image = || SandboxError::Refused(format!("`{name}` has no image"));
        let image = self.image(service.image.as_deref().ok_or_else(no_image)?).await?;
        let mut limits =
            Limits::new(&SandboxSpec { cpus: service.cpus, memory: service.memory, ..spec.clone() }, &self.policy);
        if let Some(cpus) = &mut limits.cpus {
            // Docker refuses more than the host has.
            let client = self.client().await?;
            let host = self.host_cpus.get_or_try_init(|| async { client.info().await.map(|info| info.ncpu) });
            *cpus = host.await.map_err(unreachable)?.map_or(*cpus, |host| cpus.min(host as f64));
        }
        Ok(Plan::new(name, service, &image, limits))
    }

    async fn create(
        &self,
        main: Plan,
        services: Vec<Plan>,
        labels: Labels,
        mode: Network,
        mut teardown: Teardown,
    ) -> Result<Sandbox, SandboxError> {
        let _turn = self.starts.acquire().await;
        let network = if mode == Network::None && services.is_empty() {
            None
        } else {
            Some(network::create(self.client().await?, mode, self.policy.address_pool, &labels, &mut teardown).await?)
        };
        let (main_guest, mut warnings) = self.run_container(&main, &labels, network.as_ref(), &mut teardown).await?;
        let mut guests = HashMap::new();
        for plan in services {
            let (guest, more) = self.run_container(&plan, &labels, network.as_ref(), &mut teardown).await?;
            warnings.extend(more);
            guests.insert(plan.name, Arc::new(guest));
        }
        warnings.sort();
        warnings.dedup();
        let mut sandbox = Sandbox::new(main_guest, main.limits, teardown);
        (sandbox.services, sandbox.warnings) = (guests, warnings);
        Ok(sandbox)
    }

    fn labels(&self, run: &RunId) -> Labels {
        let labels =
            [(RUN_LABEL, run.0.as_str()), (DEPLOYMENT_LABEL, &self.deployment), (OWNER_LABEL, owner::this_process())];
        labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
    }

    pub async fn sweep(&self) -> Result<(), SandboxError> {
        let client = self.client().await?;
        let filters = Some(HashMap::from([("label".into(), vec![OWNER_LABEL.into()])]));
        let is_orphan = |labels: &Option<Labels>| {
            labels.as_ref().and_then(|it| it.get(OWNER_LABEL)).is_some_and(|it| owner::is_dead(it))
        };

        let options = ListContainersOptions { all: true, filters: filters.clone(), ..Default::default() };
        let containers = client.list_containers(Some(options)).await.map_err(unreachable)?;
        let orphans = containers.into_iter().filter(|it| is_orphan(&it.labels)).filter_map(|it| it.id);
        futures::future::join_all(orphans.map(|id| container::remove(client.clone(), id))).await;

        let networks = client.list_networks(Some(ListNetworksOptions { filters })).await.map_err(unreachable)?;
        for id in networks.into_iter().filter(|it| is_orphan(&it.labels)).filter_map(|it| it.id) {
            network::remove(client.clone(), id).await;
        }
        Ok(())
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
    SandboxError::Fault(format!("{}. {advice}", SandboxError::fault("reach Docker", error)))
}
