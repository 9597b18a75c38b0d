//! A network of its own for each sandbox that needs one.
//!
//! Docker's default pools hold about 30 networks in all, so these are small subnets from a range of ours.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use bollard::Docker;
use bollard::models::{Ipam, IpamConfig, NetworkCreateRequest};
use evalq_shared::spec::Network;

use super::{Labels, status};
use crate::sandboxes::SandboxError;
use crate::sandboxes::teardown::Teardown;

const DEFAULT_POOL: Ipv4Addr = Ipv4Addr::new(10, 213, 0, 0);
const PREFIX_LENGTH: u32 = 27;
/// Subnets are picked at random, so that workers on one host need not agree. The daemon refuses one that is taken.
const PICKS: usize = 40;

pub struct PrivateNetwork {
    pub name: String,
    pub is_closed: bool,
}

pub async fn create(
    client: &Docker,
    mode: Network,
    pool: Option<Ipv4Addr>,
    labels: &Labels,
    teardown: &mut Teardown,
) -> Result<PrivateNetwork, SandboxError> {
    let network =
        PrivateNetwork { name: format!("evalq-{:016x}", rand::random::<u64>()), is_closed: mode == Network::None };
    // The host would otherwise have an address on a closed network, and be in reach through it.
    let no_host_address = ("com.docker.network.bridge.inhibit_ipv4".to_string(), "true".to_string());
    let mut picks = 0;
    loop {
        picks += 1;
        let offset = u32::from(rand::random::<u16>()) & (u32::MAX << (32 - PREFIX_LENGTH));
        let start = Ipv4Addr::from_bits(pool.unwrap_or(DEFAULT_POOL).to_bits() & 0xffff_0000 | offset);
        let subnet = IpamConfig { subnet: Some(format!("{start}/{PREFIX_LENGTH}")), ..Default::default() };
        let request = NetworkCreateRequest {
            name: network.name.clone(),
            internal: Some(network.is_closed),
            ipam: Some(Ipam { driver: Some("default".into()), config: Some(vec![subnet]), options: None }),
            options: network.is_closed.then(|| HashMap::from([no_host_address.clone()])),
            labels: Some(labels.clone()),
            ..Default::default()
        };
        match client.create_network(request).await {
            Ok(created) => {
                teardown.finally(remove(client.clone(), created.id));
                return Ok(network);
            }
            Err(error) if picks < PICKS && error.to_string().contains("overlap") => {}
            Err(error) => return Err(SandboxError::fault("create the sandbox's network", error)),
        }
    }
}

pub async fn remove(client: Docker, id: String) {
    match client.remove_network(&id).await {
        Err(error) if status(&error) != Some(404) => tracing::warn!(%error, network = id, "cannot remove a network"),
        _ => {}
    }
}
