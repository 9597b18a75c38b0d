//! What each container of a sandbox's pod is to be.

use std::sync::Arc;

use evalq_core::plan::{SandboxSpec, Service, Size};
use evalq_guest::pod::{Host, PodSetup};
use evalq_guest::protocol::{GUEST_THREADS, Setup};

use super::Kubernetes;
use super::images::Image;
use crate::backends::MAIN;
use crate::backends::container::{
    COMMAND_VARIABLE, Connection, ContainerPlan, ENTRYPOINT_VARIABLE, Member, NEIGHBOURS_INTERFACE, PREFIX_LENGTH,
};
use crate::error::SandboxError;
use crate::guest::hosts_with_services;

const UNKNOWN: &str = "its image comes from no registry that the worker may ask, and Kubernetes does not tell an \
    image's ENTRYPOINT, CMD or HEALTHCHECK";

pub struct Container {
    /// In the pod. A service's own name may not be valid there.
    pub name: String,
    pub image: Arc<Image>,
    pub plan: ContainerPlan,
    pub connection: Connection,
    pub requests: Requests,
}

/// What an eval has asked the scheduler to set aside for one container.
#[derive(Clone, Copy)]
pub struct Requests {
    pub cpus: Option<f64>,
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

impl Kubernetes {
    /// The main container comes first. Gives warnings too.
    pub(super) async fn plan(&self, spec: &SandboxSpec) -> Result<(Vec<Container>, Vec<String>), SandboxError> {
        let (mut containers, mut warnings) = (Vec::new(), Vec::new());
        for (index, member) in (0..).zip(Member::all(spec)?) {
            let (service, image) = (spec.services.get(&member.name), self.image(&member.image, false).await?);
            let mut config = Some(image.config.clone());
            if needs_whole_config(spec, service) {
                config = image.whole_config().await?;
            }
            let plan =
                ContainerPlan::new(member, config.as_ref().unwrap_or(&image.config), spec, &self.policy, image.node);
            match (service, config) {
                (Some(_), None) if plan.program.is_empty() => {
                    return Err(SandboxError::Refused(format!("service `{}` needs a `command`: {UNKNOWN}", plan.name)));
                }
                (_, None) => {
                    warnings.push(format!("`{}` has only the programs that the eval names: {UNKNOWN}", plan.name))
                }
                _ => {}
            }
            let connection = Connection::with_own_bridge(spec, &self.policy, index);
            let (cpus, memory) = service.map_or((spec.cpus, spec.memory), |service| (service.cpus, service.memory));
            let requests = Requests { cpus, memory, disk: spec.disk.filter(|_| service.is_none()) };
            let name = service.map_or(MAIN.into(), |_| format!("service-{index}"));
            containers.push(Container { name, image, plan, connection, requests });
        }
        Ok((containers, warnings))
    }
}

fn needs_whole_config(spec: &SandboxSpec, service: Option<&Service>) -> bool {
    let is_in_setup = |variable| spec.setup.as_ref().is_some_and(|setup| setup.contains(variable));
    match service {
        Some(service) => service.image_healthcheck || service.entrypoint.is_none(),
        None => spec.image_healthcheck || is_in_setup(ENTRYPOINT_VARIABLE) || is_in_setup(COMMAND_VARIABLE),
    }
}

impl Container {
    pub fn setup(&self) -> Setup {
        let (mut setup, name) = (self.plan.setup(self.connection), self.plan.name.clone());
        let mut host = None;
        if let Connection::Neighbours(address) = self.connection {
            let hosts = hosts_with_services(address, &name);
            setup.files.extend([("/etc/hosts".into(), hosts), ("/etc/hostname".into(), format!("{name}\n"))]);
            host = Some(Host { name, interface: (NEIGHBOURS_INTERFACE.into(), address, PREFIX_LENGTH) });
        }
        let watched_processes = Some(self.plan.limits.processes - GUEST_THREADS);
        Setup { pod: Some(PodSetup { host, seeds: Vec::new() }), watched_processes, ..setup }
    }
}
