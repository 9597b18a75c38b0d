//! The addresses that no eval can open, only the operator's policy.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::{Ipv4Net, Ipv6Net};
use parking_lot::Mutex;

const fn range(address: [u8; 4], prefix_length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_bits(u32::from_be_bytes(address)), prefix_length)
}

const fn range6(first: u16, second: u16, prefix_length: u8) -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0), prefix_length)
}

const LOOPBACK: Ipv4Net = range([127, 0, 0, 0], 8);
/// No host has these. Connecting to the first means the loopback, and the second is multicast and broadcast.
const NO_HOST: [Ipv4Net; 2] = [range([0, 0, 0, 0], 8), range([224, 0, 0, 0], 3)];
/// Local networks, and where clouds keep their metadata services.
const PRIVATE: [Ipv4Net; 9] = [
    range([10, 0, 0, 0], 8),
    // The Services of a cluster on Google Kubernetes Engine, by default.
    range([34, 118, 224, 0], 20),
    range([100, 64, 0, 0], 10),
    range([168, 63, 129, 16], 32),
    range([169, 254, 0, 0], 16),
    range([172, 16, 0, 0], 12),
    range([192, 0, 0, 0], 24),
    range([192, 168, 0, 0], 16),
    range([198, 18, 0, 0], 15),
];
const GLOBAL: Ipv6Net = range6(0x2000, 0, 3);
/// Teredo and 6to4, which can lead to any IPv4 address.
const TUNNELS: [Ipv6Net; 2] = [range6(0x2001, 0, 32), range6(0x2002, 0, 16)];
/// Listing them takes long on a host with many containers.
const OWN_ADDRESSES_KEPT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    Public,
    /// By the policy.
    Opened,
    Closed,
}

/// `own` are the worker's addresses, and `opened` the policy's.
pub fn reach(address: IpAddr, own: &[IpAddr], opened: &[Ipv4Net]) -> Reach {
    let is_own = own.contains(&address.to_canonical());
    match address.to_canonical() {
        IpAddr::V6(address) => {
            let is_global = GLOBAL.contains(&address) && !TUNNELS.iter().any(|range| range.contains(&address));
            if is_global && !is_own { Reach::Public } else { Reach::Closed }
        }
        IpAddr::V4(address) => {
            let is_among = |ranges: &[Ipv4Net]| ranges.iter().any(|range| range.contains(&address));
            // `0.0.0.0/0` is for local networks. The loopback has services that trust whoever can reach them.
            let opens =
                |range: &Ipv4Net| range.contains(&address) && (!address.is_loopback() || LOOPBACK.contains(range));
            if is_among(&NO_HOST) {
                Reach::Closed
            } else if !(is_own || address.is_loopback() || is_among(&PRIVATE)) {
                Reach::Public
            } else if opened.iter().any(opens) {
                Reach::Opened
            } else {
                Reach::Closed
            }
        }
    }
}

pub fn own_addresses() -> std::io::Result<Arc<[IpAddr]>> {
    static LISTED: Mutex<Option<(Instant, Arc<[IpAddr]>)>> = Mutex::new(None);
    let mut listed = LISTED.lock();
    if let Some((_, addresses)) = listed.as_ref().filter(|(at, _)| at.elapsed() < OWN_ADDRESSES_KEPT) {
        return Ok(addresses.clone());
    }
    let addresses: Arc<[_]> = if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect();
    *listed = Some((Instant::now(), addresses.clone()));
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reach_of(address: &str, opened: &[&str]) -> Reach {
        let own = ["203.0.113.9", "2001:db8::9"].map(|own| own.parse().unwrap());
        reach(address.parse().unwrap(), &own, &Vec::from_iter(opened.iter().map(|range| range.parse().unwrap())))
    }

    #[test]
    fn only_other_hosts_public_addresses_are_open() {
        let closed = "0.0.0.0 10.255.0.1 100.100.100.200 127.8.0.1 168.63.129.16 169.254.169.254 172.31.0.1 192.0.0.192 \
            192.168.1.1 198.19.0.1 224.0.0.1 255.255.255.255 203.0.113.9 :: ::1 ::ffff:127.0.0.1 ::ffff:203.0.113.9 \
            34.118.224.1 fd00:ec2::254 fe80::1 ff02::1 64:ff9b::a00:1 2002:a00:1::1 2001::1 2001:db8::9";
        for address in closed.split_whitespace() {
            assert_eq!(reach_of(address, &[]), Reach::Closed, "{address}");
        }
        for address in ["203.0.113.10", "172.32.0.1", "100.128.0.1", "::ffff:192.0.2.1", "2001:db8::10"] {
            assert_eq!(reach_of(address, &[]), Reach::Public, "{address}");
        }
    }

    #[test]
    fn the_policy_opens_what_it_lists_and_the_loopback_only_by_itself() {
        let addresses = ["10.1.2.3", "10.2.0.1", "203.0.113.9", "127.0.0.1", "0.0.0.0"];
        let opened = |ranges: &[&str]| addresses.map(|address| reach_of(address, ranges) == Reach::Opened);
        assert_eq!(opened(&["10.1.0.0/16", "127.0.0.1/32"]), [true, false, false, true, false]);
        assert_eq!(opened(&["0.0.0.0/0"]), [true, true, true, false, false]);
    }
}
