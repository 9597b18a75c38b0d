//! What an eval asks of one container, with the gaps filled from its image. It is the same on every runtime.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use bollard::models::{HealthConfig, ImageConfig};
use evalq_core::plan::{Healthcheck, Programs, SandboxSpec, Service, Volume, Volumes};
use evalq_core::policy::Policy;
use evalq_guest::network::NetworkSetup;
use evalq_guest::protocol::{Launch, Setup};

use super::{MAIN, Probe};
use crate::error::SandboxError;
use crate::guest::{self, DEFAULT_WORKDIR, HOSTNAME};
use crate::resources::host::Resources;
use crate::resources::limits::Limits;

/// The main container's entrypoint and command are not run. These hold them, quoted for a shell, for `setup` to run.
pub const ENTRYPOINT_VARIABLE: &str = "EVALQ_ENTRYPOINT";
pub const COMMAND_VARIABLE: &str = "EVALQ_COMMAND";
/// The interface that a sandbox's containers reach each other on.
pub const NEIGHBOURS_INTERFACE: &str = "eth0";
/// Of the subnet that they are on.
pub const PREFIX_LENGTH: u8 = 27;
const DEFAULT_POOL: Ipv4Addr = Ipv4Addr::new(10, 213, 0, 0);

/// The first address of the /16 that those subnets come from.
pub fn address_pool(policy: &Policy) -> u32 {
    policy.address_pool.unwrap_or(DEFAULT_POOL).to_bits() & 0xffff_0000
}

/// One of a sandbox's containers, as its spec has it.
pub struct Member {
    pub name: String,
    pub image: String,
    service: Service,
}

impl Member {
    /// The main container comes first.
    pub fn all(spec: &SandboxSpec) -> Result<Vec<Self>, SandboxError> {
        let main = Service {
            image: spec.image.clone(),
            env: spec.env.clone(),
            workdir: spec.workdir.clone(),
            user: spec.user.clone(),
            cpus: spec.cpus,
            memory: spec.memory,
            volumes: spec.volumes.clone(),
            image_healthcheck: spec.image_healthcheck,
            ..Service::default()
        };
        let services = spec.services.iter().map(|(name, service)| Self::of(name, service.clone()));
        [Self::of(MAIN, main)].into_iter().chain(services).collect()
    }

    pub fn of(name: &str, service: Service) -> Result<Self, SandboxError> {
        let image = service.image.clone().ok_or_else(|| SandboxError::Refused(format!("`{name}` has no image")))?;
        Ok(Self { name: name.into(), image, service })
    }
}

/// What a container is connected to.
#[derive(Clone, Copy, PartialEq)]
pub enum Connection {
    None,
    /// Only the worker's filter.
    Filter,
    /// The filter, and the sandbox's other containers, among which it has this address.
    Neighbours(Ipv4Addr),
}

impl Connection {
    /// For the container at this index of [`Member::all`]. Sandboxes that share no bridge can use the same addresses.
    pub fn with_own_bridge(spec: &SandboxSpec, policy: &Policy, index: u32) -> Self {
        match (spec.services.is_empty(), spec.has_network()) {
            (true, false) => Self::None,
            (true, true) => Self::Filter,
            (false, _) => Self::Neighbours((address_pool(policy) + 2 + index).into()),
        }
    }
}

/// The containers of one sandbox share the volumes that have the same identity.
#[derive(PartialEq, Eq, Hash)]
pub enum VolumeIdentity {
    Path(String),
    Name(String),
    /// A container's name, and the place in it.
    Own(String, String),
}

pub struct ContainerPlan {
    pub name: String,
    /// What a service runs.
    pub program: Vec<String>,
    pub image_check: Option<Probe>,
    pub limits: Limits,
    /// The most CPU that it can use.
    pub cores: f64,
    pub programs: Option<Programs>,
    pub volumes: Volumes,
    /// Whether its processes may gain what Docker lets them by default.
    pub has_setuid: bool,
    setup: Setup,
}

impl ContainerPlan {
    pub fn new(member: Member, config: &ImageConfig, spec: &SandboxSpec, policy: &Policy, host: Resources) -> Self {
        let Member { name, service, .. } = member;
        let mut limits =
            Limits::new(&SandboxSpec { cpus: service.cpus, memory: service.memory, ..spec.clone() }, policy);
        if spec.docker_defaults && service.memory.is_none() {
            // So that the sandbox runs out before its host does.
            limits.memory = limits.memory.min(host.memory / 4 * 3);
        }
        // As in Compose, a new entrypoint also drops the image's command.
        let image_command = config.cmd.as_ref().filter(|_| service.entrypoint.is_none());
        let words =
            [service.entrypoint.as_ref().or(config.entrypoint.as_ref()), service.command.as_ref().or(image_command)];
        Self {
            program: words.into_iter().flatten().flatten().cloned().collect(),
            image_check: config.healthcheck.as_ref().filter(|_| service.image_healthcheck).and_then(probe),
            limits,
            cores: host.cores.min(limits.cpus.unwrap_or(f64::INFINITY)),
            programs: spec.programs.clone().filter(|_| name == MAIN),
            has_setuid: spec.docker_defaults && policy.allows_setuid(),
            setup: Setup { disk: Some(limits.disk), ..setup(name == MAIN, &service, config) },
            volumes: service.volumes,
            name,
        }
    }

    pub fn setup(&self, connection: Connection) -> Setup {
        let network = |neighbours| Some(NetworkSetup { unshare: false, neighbours });
        let (files, network) = match connection {
            Connection::None => (vec![guest::hosts_file()], None),
            Connection::Filter => (guest::network_files(&self.name), network(None)),
            Connection::Neighbours(address) => {
                (vec![guest::resolver_file()], network(Some((NEIGHBOURS_INTERFACE.into(), address))))
            }
        };
        // As Docker sets it, unless the image or the eval does.
        let hostname = ("HOSTNAME".into(), self.hostname(connection).into());
        let env = [hostname].into_iter().chain(self.setup.env.clone()).collect();
        Setup { files, network, env, ..self.setup.clone() }
    }

    pub fn hostname(&self, connection: Connection) -> &str {
        if connection == Connection::None { HOSTNAME } else { &self.name }
    }

    pub fn volume_identity(&self, target: &str, Volume { name, path, .. }: &Volume) -> VolumeIdentity {
        let shared = path.clone().map(VolumeIdentity::Path).or(name.clone().map(VolumeIdentity::Name));
        shared.unwrap_or_else(|| VolumeIdentity::Own(self.name.clone(), target.into()))
    }
}

fn setup(is_main: bool, service: &Service, config: &ImageConfig) -> Setup {
    let image_env = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
    let usual_workdir = if is_main && service.workdir.is_none() { DEFAULT_WORKDIR } else { "/" };
    let image_workdir = config.working_dir.as_deref().filter(|path| !path.is_empty()).unwrap_or(usual_workdir);
    let workdir = Path::new("/").join(image_workdir).join(service.workdir.as_deref().unwrap_or("."));
    let lines = [(ENTRYPOINT_VARIABLE, &config.entrypoint), (COMMAND_VARIABLE, &config.cmd)].map(|(key, words)| {
        let words = words.as_ref().filter(|words| is_main && !words.concat().is_empty())?;
        Some((key, shlex::try_join(words.iter().map(String::as_str)).ok()?))
    });
    let image_env = image_env.chain(lines.iter().flatten().map(|(key, line)| (*key, line.as_str())));
    Setup {
        env: image_env.map(|(name, value)| (name.into(), value.into())).chain(service.env.clone()).collect(),
        workdir: workdir.iter().collect::<PathBuf>().into(),
        user: service.user.iter().chain(&config.user).find(|user| !user.is_empty()).map_or("0", |user| user).into(),
        needs_shell: is_main,
        ..Setup::default()
    }
}

/// An image's `HEALTHCHECK`, in which 0 stands for Docker's default.
fn probe(check: &HealthConfig) -> Option<Probe> {
    let launch = match check.test.as_ref()?.split_first()? {
        (form, words) if form == "CMD" => Launch::Words(words.to_vec()),
        (form, words) if form == "CMD-SHELL" => Launch::Shell(words.join(" "), false),
        _ => return None,
    };
    let set = |number: Option<i64>| number.filter(|number| *number > 0).map(|number| number as f64);
    let seconds = |nanoseconds, usual| set(nanoseconds).map_or(usual, |nanoseconds| nanoseconds / 1e9);
    let (start, each) =
        (seconds(check.start_period, 0.0), seconds(check.interval, 30.0) + seconds(check.timeout, 30.0));
    Some(Probe { launch, seconds: Some(Healthcheck::longest_wait(start, set(check.retries).unwrap_or(3.0), each)) })
}

impl super::Started {
    /// From each container's plan and guest, in the order of [`Member::all`].
    pub fn of(
        containers: Vec<(ContainerPlan, guest::Guest)>,
        mut warnings: Vec<String>,
        teardown: super::Teardown,
    ) -> Result<Self, SandboxError> {
        let mut containers = containers.into_iter();
        let (plan, main) = containers.next().ok_or_else(|| SandboxError::infrastructure("no container was started"))?;
        let services = containers.map(|(ContainerPlan { name, program, image_check, .. }, guest)| {
            (name, super::StartedService { guest: guest.into(), program, image_check })
        });
        warnings.sort();
        warnings.dedup();
        let (image_check, services) = (plan.image_check, services.collect());
        Ok(Self { main, image_check, services, warnings, in_worker_cgroup: false, teardown })
    }
}
