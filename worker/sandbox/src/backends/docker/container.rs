//! One container: its settings, its start, why it ended, and its removal.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use bollard::container::LogOutput;
use bollard::models::{
    ContainerCreateBody, EndpointIpamConfig, EndpointSettings, HealthConfig, HostConfig, HostConfigLogConfig, Mount,
    NetworkingConfig,
};
use bollard::query_parameters::{AttachContainerOptions, EventsOptions, RemoveContainerOptions, WaitContainerOptions};
use evalq_guest::network::RESOLVER;
use evalq_guest::protocol::{PRIVATE_FOLDER_CAPABILITY, SCRATCH, Setup};
use futures::StreamExt;
use tokio::time::timeout;
use tokio_util::io::StreamReader;

use super::programs_volume::Installer;
use super::{Docker, Labels, guest_volume, status};
use crate::backends::container::{Connection, ContainerPlan};
use crate::backends::teardown::Teardown;
use crate::error::SandboxError;
use crate::guest::channel::{Channel, Disconnect, GuestProcess};
use crate::guest::{GUEST_FOLDER, Guest, SCRATCH_SIZE};

/// The guest's volume may have been pruned, or be half filled by another evalq.
const START_ATTEMPTS: usize = 3;
/// How long a container gets to go by itself once its channel has closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// The guest's exit code after SIGKILL.
const KILLED: i32 = 137;
/// An earlier shortage of memory does not explain a container's exit.
const OOM_SECONDS: i64 = 10;
const DAEMON_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Plan {
    pub container: ContainerPlan,
    pub image: String,
    /// Those of its volumes, once they are made.
    pub mounts: Vec<Mount>,
    pub connection: Connection,
    /// The Docker network that its neighbours are on.
    pub network: Option<String>,
}

impl Plan {
    fn body(&self, labels: &Labels) -> ContainerCreateBody {
        let (Self { container, connection, .. }, network) = (self, self.network.as_ref());
        let is_connected = *connection != Connection::None;
        let address = if let Connection::Neighbours(address) = connection { Some(address.to_string()) } else { None };
        let memory = i64::try_from(container.limits.memory).ok();
        // The guest gives these up before it runs anything.
        let for_network = ["CAP_NET_ADMIN", "CAP_NET_RAW"].into_iter().filter(|_| is_connected);
        let host_config = HostConfig {
            auto_remove: Some(true),
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            mounts: Some([&[guest_volume::mount()], &self.mounts[..]].concat()),
            tmpfs: Some(HashMap::from([(SCRATCH.into(), format!("exec,mode=711,size={SCRATCH_SIZE}"))])),
            security_opt: (!container.has_setuid).then(|| vec!["no-new-privileges".into()]),
            cap_add: Some(for_network.chain([PRIVATE_FOLDER_CAPABILITY]).map(String::from).collect()),
            cap_drop: Some(
                (!is_connected).then_some("NET_RAW").into_iter().chain(["MKNOD"]).map(String::from).collect(),
            ),
            // The guest is the init, and has to be process 1.
            init: Some(false),
            memory,
            memory_swap: memory,
            nano_cpus: container.limits.cpus.map(|_| (container.cores * 1e9) as i64),
            pids_limit: i64::try_from(container.limits.processes).ok(),
            network_mode: Some(network.map_or("none", String::as_str).into()),
            // Docker's own name server is still in reach, and older ones would ask the host's about any name.
            dns: network.map(|_| vec![RESOLVER.to_string()]),
            ..Default::default()
        };
        let endpoint = EndpointSettings {
            aliases: Some(vec![container.name.clone()]),
            ipam_config: Some(EndpointIpamConfig { ipv4_address: address, ..Default::default() }),
            ..Default::default()
        };
        ContainerCreateBody {
            image: Some(self.image.clone()),
            entrypoint: Some(vec![format!("{GUEST_FOLDER}/guest")]),
            user: Some("0:0".into()),
            working_dir: Some("/".into()),
            hostname: Some(container.hostname(*connection).into()),
            labels: Some(labels.clone()),
            healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
            // The daemon closes stdin when the worker's connection goes, however the worker died.
            open_stdin: Some(true),
            stdin_once: Some(true),
            // Twice as quick as the `none` network, but it leaves /etc/hosts to us.
            network_disabled: Some(network.is_none()),
            networking_config: network.map(|network| NetworkingConfig {
                endpoints_config: Some(HashMap::from([(network.clone(), endpoint)])),
            }),
            host_config: Some(host_config),
            ..Default::default()
        }
    }
}

impl Docker {
    /// Gives the guest, and the daemon's warnings about limits that it dropped.
    pub(super) async fn run_container(
        &self,
        plan: &Plan,
        labels: &Labels,
        teardown: &mut Teardown,
    ) -> Result<(Guest, Vec<String>), SandboxError> {
        let client = self.client().await?;
        let (mut attempts, mut failed) = (0, None);
        loop {
            attempts += 1;
            let generation = self.guest_volume.ensure(client, &plan.image, labels, failed).await;
            let generation = generation.inspect_err(|_| self.images.forget(&plan.image))?;
            let mut body = plan.body(labels);
            if let Some((programs, host)) = plan.container.programs.as_ref().zip(body.host_config.as_mut()) {
                self.programs_volumes.mount(programs, Installer { client, image: &plan.image, labels }, host).await?;
            }
            let created = client.create_container(None, body).await.map_err(|error| {
                self.images.forget(&plan.image);
                match status(&error) {
                    Some(400) => SandboxError::Refused(error.to_string()),
                    _ => SandboxError::cannot("create a container", error),
                }
            })?;
            let container = Container { client: client.clone(), id: created.id };
            match container.clone().start(plan.container.setup(plan.connection), plan.container.cores).await {
                Ok(guest) => {
                    teardown.add(container.end());
                    return Ok((guest, created.warnings));
                }
                Err(error) => {
                    remove(container.client, container.id).await;
                    if attempts == START_ATTEMPTS || !matches!(error, SandboxError::Infrastructure(_)) {
                        return Err(error);
                    }
                    failed = Some(generation);
                }
            }
        }
    }
}

#[derive(Clone)]
struct Container {
    client: bollard::Docker,
    id: String,
}

impl Container {
    async fn start(self, setup: Setup, cores: f64) -> Result<Guest, SandboxError> {
        let failed = |error| SandboxError::cannot("start a container", error);
        let options = AttachContainerOptions { stream: true, stdin: true, stdout: true, ..Default::default() };
        let attached = self.client.attach_container(&self.id, Some(options)).await.map_err(failed)?;
        self.client.start_container(&self.id, None).await.map_err(failed)?;
        let output = attached.output.map(|chunk| chunk.map(LogOutput::into_bytes).map_err(io::Error::other));
        Guest::start(Channel::open(StreamReader::new(output), attached.input, self), setup, cores).await
    }

    async fn end(self) {
        if timeout(EXIT_TIMEOUT, removed(&self.client, &self.id)).await != Ok(true) {
            remove(self.client, self.id).await;
        }
    }

    /// The container is removed as it dies, so only the daemon's recent events can say why.
    async fn exit_cause(&self) -> SandboxError {
        let filters = Some(HashMap::from([("container".into(), vec![self.id.clone()])]));
        let mut events = self.client.events(Some(EventsOptions { since: Some("1".into()), until: None, filters }));
        let (mut last_oom, mut died_at, mut code) = (None, None, None);
        while let Ok(Some(Ok(event))) = timeout(DAEMON_TIMEOUT / 3, events.next()).await {
            match event.action.as_deref() {
                Some("kill") => {
                    return SandboxError::infrastructure("the sandbox's container was stopped from outside");
                }
                Some("oom") => last_oom = event.time,
                Some("die") => {
                    died_at = event.time;
                    code = event.actor.and_then(|actor| actor.attributes?.get("exitCode")?.parse().ok());
                }
                Some("destroy") => break,
                _ => {}
            }
        }
        let out_of_memory = last_oom.zip(died_at).is_some_and(|(oom, died_at)| died_at - oom <= OOM_SECONDS);
        match code {
            Some(KILLED) if out_of_memory => SandboxError::Broken("the sandbox ran out of memory".into()),
            // The daemon records 255 for a container that it has lost track of.
            None | Some(0 | 255 | KILLED) => SandboxError::infrastructure("the sandbox's container was lost"),
            Some(code) => SandboxError::infrastructure(format!("the sandbox crashed with exit code {code}")),
        }
    }
}

#[async_trait]
impl GuestProcess for Container {
    async fn diagnose(&self, disconnect: Disconnect) -> SandboxError {
        if disconnect == Disconnect::Closed {
            return self.exit_cause().await;
        }
        let inspected = timeout(DAEMON_TIMEOUT, self.client.inspect_container(&self.id, None)).await;
        match inspected.ok().and_then(|inspected| inspected.ok()?.state) {
            Some(state) if state.running == Some(true) && state.paused != Some(true) => {
                SandboxError::infrastructure("the sandbox stopped answering")
            }
            _ => SandboxError::infrastructure("the sandbox's container is paused or gone, or Docker is not answering"),
        }
    }
}

pub async fn remove(client: bollard::Docker, id: String) {
    let options = RemoveContainerOptions { force: true, v: true, link: false };
    match client.remove_container(&id, Some(options)).await {
        // The daemon is at it already.
        Err(error) if status(&error) == Some(409) => drop(timeout(DAEMON_TIMEOUT, removed(&client, &id)).await),
        Err(error) if status(&error) != Some(404) => {
            tracing::warn!(%error, container = id, "cannot remove a container")
        }
        _ => {}
    }
}

async fn removed(client: &bollard::Docker, id: &str) -> bool {
    match client.wait_container(id, Some(WaitContainerOptions { condition: "removed".into() })).next().await {
        Some(Ok(_)) => true,
        Some(Err(error)) => status(&error) == Some(404),
        None => false,
    }
}
