//! The network between the containers of a sandbox with services. It leads nowhere else.
//!
//! Docker's default pools hold about 30 networks in all, so these are small subnets from a range of ours.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use bollard::Docker;
use bollard::models::{Ipam, IpamConfig, NetworkCreateRequest};
use evalq_core::policy::Policy;
use ipnet::Ipv4Net;

use super::{Labels, status};
use crate::backends::container::{PREFIX_LENGTH, address_pool};
use crate::backends::random_name;
use crate::backends::teardown::Teardown;
use crate::error::SandboxError;

/// Subnets are picked at random, so that workers on one host need not agree. The daemon refuses one that is taken.
const PICKS: usize = 40;

/// Gives its name, and more addresses than a sandbox may have containers.
pub async fn create(
    client: &Docker,
    policy: &Policy,
    labels: &Labels,
    teardown: &mut Teardown,
) -> Result<(String, Vec<Ipv4Addr>), SandboxError> {
    let name = random_name("evalq");
    // The host would otherwise have an address on it, and be in reach through it.
    let no_host_address = ("com.docker.network.bridge.inhibit_ipv4".to_string(), "true".to_string());
    let pool = address_pool(policy);
    let mut picks = 0;
    loop {
        picks += 1;
        let subnet = Ipv4Net::new_assert((pool | u32::from(rand::random::<u16>())).into(), PREFIX_LENGTH).trunc();
        let addresses = IpamConfig { subnet: Some(subnet.to_string()), ..Default::default() };
        let request = NetworkCreateRequest {
            name: name.clone(),
            internal: Some(true),
            enable_ipv6: Some(false),
            ipam: Some(Ipam { driver: Some("default".into()), config: Some(vec![addresses]), options: None }),
            options: Some(HashMap::from([no_host_address.clone()])),
            labels: Some(labels.clone()),
            ..Default::default()
        };
        match client.create_network(request).await {
            Ok(created) => {
                teardown.finally(remove(client.clone(), created.id));
                // Docker keeps the first address for a gateway.
                return Ok((name, subnet.hosts().skip(1).collect()));
            }
            Err(error) if picks < PICKS && error.to_string().contains("overlap") => {}
            Err(error) => return Err(SandboxError::cannot("create the sandbox's network", error)),
        }
    }
}

pub async fn remove(client: Docker, id: String) {
    match client.remove_network(&id).await {
        Err(error) if status(&error) != Some(404) => tracing::warn!(%error, network = id, "cannot remove a network"),
        _ => {}
    }
}
