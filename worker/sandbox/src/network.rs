//! The network of a running sandbox, which may change with its phase.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use evalq_core::plan::{Network, Phase, SandboxSpec};
use evalq_core::policy::Policy;
use tokio_util::task::AbortOnDropHandle;

use crate::backends::MAIN;
use crate::error::SandboxError;
use crate::filter::{Filter, Refusals};
use crate::sandbox::Sandbox;

pub struct Filtered {
    filter: Arc<Filter>,
    phases: [(Phase, Network); 3],
    policy: Policy,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

impl Sandbox {
    /// Begins with the network for set-up. Call it before anything runs.
    pub(crate) fn filter_network(&mut self, spec: &SandboxSpec, policy: &Policy) {
        let guests = self.guests();
        if guests.iter().any(|guest| guest.network.is_some()) {
            let (first, opened) = (spec.network_in(Phase::Setup).clone(), policy.private_addresses.clone());
            let filter = Arc::new(Filter::new(first, opened, self.neighbours(), Refusals::new(&self.secrets)));
            let tasks = guests.iter().map(|guest| filter.attach(guest)).collect();
            let phases = Phase::ALL.map(|phase| (phase, spec.network_in(phase).clone()));
            self.network = Some(Filtered { filter, phases, policy: policy.clone(), _tasks: tasks });
        }
    }

    fn neighbours(&self) -> HashMap<String, Ipv4Addr> {
        let names = self.services.keys().map(String::as_str).chain([MAIN]);
        let address = |name| Some(self.guest(Some(name)).ok()?.network.as_ref()?.neighbours.as_ref()?.1);
        names.filter_map(|name| Some((name.to_ascii_lowercase(), address(name)?))).collect()
    }

    /// Gives it the network that its spec has for that phase. Connections that this does not allow are cut.
    pub fn enter(&self, phase: Phase) {
        if let Some(Filtered { filter, phases, .. }) = &self.network {
            phases.iter().filter(|(own, _)| *own == phase).for_each(|(_, network)| filter.set(network.clone()));
        }
    }

    /// The same, for any network that the policy allows.
    pub fn set_network(&self, network: &Network) -> Result<(), SandboxError> {
        match &self.network {
            Some(Filtered { filter, policy, .. }) => {
                policy.may_use(network).map(|()| filter.set(network.clone())).map_err(SandboxError::Refused)
            }
            None if *network == Network::None => Ok(()),
            None => Err(SandboxError::Refused("the sandbox was started with no network that can change".into())),
        }
    }

    /// Does `work` with the network of that phase, and then goes back to the one that it had.
    pub async fn in_phase<T>(&self, phase: Phase, work: impl Future<Output = T>) -> T {
        let before = self.network.as_ref().map(|Filtered { filter, .. }| (filter, filter.network()));
        self.enter(phase);
        let done = work.await;
        before.into_iter().for_each(|(filter, network)| filter.set(network));
        done
    }

    /// `None` if it has no filter.
    pub fn refusals(&self) -> Option<Refusals> {
        self.network.as_ref().map(|network| network.filter.refusals.clone())
    }
}
