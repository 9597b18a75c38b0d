//! A network of its own for each sandbox that needs one.
//!
//! Docker's default pools hold about 30 networks in all, so these are small subnets from a range of ours.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use bollard::Docker;
use bollard::models::{Ipam, IpamConfig, NetworkCreateRequest};
use evalq_core::plan::Network;
use evalq_core::policy::Policy;
use evalq_guest::protocol::RoutingRule;
use ipnet::Ipv4Net;

use super::{Labels, status};
use crate::backends::teardown::Teardown;
use crate::error::SandboxError;

const DEFAULT_POOL: Ipv4Addr = Ipv4Addr::new(10, 213, 0, 0);
const PREFIX_LENGTH: u8 = 27;
/// Subnets are picked at random, so that workers on one host need not agree. The daemon refuses one that is taken.
const PICKS: usize = 40;
const EVERYWHERE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0);
/// Local networks, and where clouds keep their metadata services.
const PRIVATE: [Ipv4Net; 7] = [
    Ipv4Net::new_assert(Ipv4Addr::new(10, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10),
    Ipv4Net::new_assert(Ipv4Addr::new(168, 63, 129, 16), 32),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(172, 16, 0, 0), 12),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 0, 0), 24),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 168, 0, 0), 16),
];
const TCP: u32 = 6;
const UDP: u32 = 17;
const DNS_PORT: u32 = 53;

pub struct PrivateNetwork {
    pub name: String,
    pub is_closed: bool,
    /// For each container on it.
    pub rules: Vec<RoutingRule>,
}

pub async fn create(
    client: &Docker,
    mode: Network,
    policy: &Policy,
    labels: &Labels,
    teardown: &mut Teardown,
) -> Result<PrivateNetwork, SandboxError> {
    let (name, is_closed) = (format!("evalq-{:016x}", rand::random::<u64>()), mode == Network::None);
    // The host would otherwise have an address on a closed network, and be in reach through it.
    let no_host_address = ("com.docker.network.bridge.inhibit_ipv4".to_string(), "true".to_string());
    let pool = policy.address_pool.unwrap_or(DEFAULT_POOL).to_bits() & 0xffff_0000;
    let mut picks = 0;
    loop {
        picks += 1;
        let subnet = Ipv4Net::new_assert((pool | u32::from(rand::random::<u16>())).into(), PREFIX_LENGTH).trunc();
        let addresses = IpamConfig { subnet: Some(subnet.to_string()), ..Default::default() };
        let request = NetworkCreateRequest {
            name: name.clone(),
            internal: Some(is_closed),
            // The rules cover IPv4 alone.
            enable_ipv6: Some(false),
            ipam: Some(Ipam { driver: Some("default".into()), config: Some(vec![addresses]), options: None }),
            options: is_closed.then(|| HashMap::from([no_host_address.clone()])),
            labels: Some(labels.clone()),
            ..Default::default()
        };
        match client.create_network(request).await {
            Ok(created) => {
                teardown.finally(remove(client.clone(), created.id));
                let needs_rules = !is_closed && !policy.private_addresses.contains(&EVERYWHERE);
                let rules = if needs_rules { public_only(subnet, &policy.private_addresses) } else { Vec::new() };
                return Ok(PrivateNetwork { name, is_closed, rules });
            }
            Err(error) if picks < PICKS && error.to_string().contains("overlap") => {}
            Err(error) => return Err(SandboxError::cannot("create the sandbox's network", error)),
        }
    }
}

/// Leaves a container its neighbours on `subnet`, the `allowed` addresses and all that is public.
fn public_only(subnet: Ipv4Net, allowed: &[Ipv4Net]) -> Vec<RoutingRule> {
    let rule = |is_allowed, to: Ipv4Net| {
        let (address, prefix_length) = (to.network().to_bits(), to.prefix_len().into());
        RoutingRule { is_allowed, address, prefix_length, protocol: 0, port: 0 }
    };
    // Older daemons ask the host's name servers from inside the container's network.
    let mut rules = vec![RoutingRule { port: DNS_PORT, ..rule(true, EVERYWHERE) }];
    rules.extend(allowed.iter().map(|&to| rule(true, to)));
    // The first address is the host's. A rule for every protocol would stop its ARP requests too, under `rp_filter`.
    let host = Ipv4Addr::from_bits(subnet.network().to_bits() + 1);
    rules.extend([TCP, UDP].map(|protocol| RoutingRule { protocol, ..rule(false, host.into()) }));
    rules.push(rule(true, subnet));
    rules.extend(PRIVATE.map(|to| rule(false, to)));
    rules
}

pub async fn remove(client: Docker, id: String) {
    match client.remove_network(&id).await {
        Err(error) if status(&error) != Some(404) => tracing::warn!(%error, network = id, "cannot remove a network"),
        _ => {}
    }
}
