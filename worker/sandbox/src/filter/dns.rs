//! The sandbox's name server. Only a name that its network allows is looked up.
//!
//! Under an allowlist each name gets an address of its own, which stands in for it. So the worker knows which name a
//! connection is for, and allowing a name does not allow the others that share its real address.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use evalq_core::plan::Host;
use evalq_guest::network::RESOLVER;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use super::Filter;
use super::closed::Reach;

pub const SERVER: SocketAddrV4 = SocketAddrV4::new(RESOLVER, 53);
/// The start of a /16.
const FIRST_SYNTHETIC_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
/// Beyond this many names, the oldest is forgotten.
const MAX_NAMES: usize = 8192;
/// Short, since the network may change with the phase.
const TTL_SECONDS: u32 = 5;
/// These fit in a reply of 512 bytes, whatever the name.
const MAX_ANSWERS: usize = 8;
const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Default)]
pub struct SyntheticAddresses {
    /// Oldest first.
    names: VecDeque<String>,
    numbers: HashMap<String, u16>,
    forgotten: u16,
}

impl SyntheticAddresses {
    fn address_for(&mut self, name: &str) -> Ipv4Addr {
        if !self.numbers.contains_key(name) {
            if self.names.len() == MAX_NAMES {
                self.names.pop_front().map(|oldest| self.numbers.remove(&oldest));
                self.forgotten = self.forgotten.wrapping_add(1);
            }
            self.numbers.insert(name.into(), self.forgotten.wrapping_add(self.names.len() as u16));
            self.names.push_back(name.into());
        }
        (FIRST_SYNTHETIC_ADDRESS.to_bits() | u32::from(self.numbers[name].wrapping_add(1))).into()
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<String> {
        let number = u16::try_from(address.to_bits() ^ FIRST_SYNTHETIC_ADDRESS.to_bits()).ok()?.wrapping_sub(1);
        self.names.get(usize::from(number.wrapping_sub(self.forgotten))).cloned()
    }
}

/// Such as MX or TXT. Under `public`, the host's own name server answers those.
pub fn asks_for_other_records(query: &[u8]) -> bool {
    let is_address = |kind| matches!(kind, QTYPE::TYPE(TYPE::A | TYPE::AAAA));
    !Packet::parse(query).is_ok_and(|query| query.questions.iter().all(|question| is_address(question.qtype)))
}

pub async fn hosts_server() -> io::Result<SocketAddr> {
    let settings = tokio::fs::read_to_string("/etc/resolv.conf").await?;
    let first = settings.lines().find_map(|line| line.strip_prefix("nameserver")?.trim().parse::<IpAddr>().ok());
    Ok((first.ok_or(io::ErrorKind::NotFound)?, SERVER.port()).into())
}

impl Filter {
    /// `None` for what is no query.
    pub(super) async fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let [question] = &query.questions[..] else { return None };
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        match self.look_up(&question.qname.to_string(), question.qtype == QTYPE::TYPE(TYPE::A)).await {
            Ok(addresses) => reply.answers.extend(addresses.into_iter().take(MAX_ANSWERS).map(|address| {
                ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, RData::A(address.into()))
            })),
            Err(code) => *reply.rcode_mut() = code,
        }
        reply.build_bytes_vec_compressed().ok()
    }

    async fn look_up(&self, asked: &str, wants_address: bool) -> Result<Vec<Ipv4Addr>, RCODE> {
        let Ok(host @ Host::Name(_)) = asked.parse() else { return Err(RCODE::NameError) };
        let name = host.to_string();
        if let Some(&address) = self.neighbours.get(&name) {
            return Ok(Vec::from_iter(wants_address.then_some(address)));
        }
        if let Err(why) = self.check(&host, None) {
            // Programs look up the name of an address, such as their own, with no wish to connect.
            if !name.ends_with(".arpa") {
                self.refusals.add(&name, None, why);
            }
            return Err(RCODE::NameError);
        }
        if !wants_address {
            return Ok(Vec::new());
        }
        // `NO_PROXY` and the proxy itself go by the name, so a connection has to keep it.
        let is_direct = |host: &Host| WEB_PORTS.iter().all(|&port| self.proxy_for(host, port).is_none());
        if is_direct(&host) {
            let addresses = self.addresses(&host).await.map_err(code_for)?;
            let public = self.among(&addresses, Reach::Public).map_err(code_for)?.into_iter();
            let real = Vec::from_iter(public.filter(|&address| is_direct(&Host::Address(address))).filter_map(ipv4));
            if self.is_public() && !real.is_empty() {
                return Ok(real);
            }
        }
        Ok(vec![self.synthetic.lock().address_for(&name)])
    }
}

fn ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    if let IpAddr::V4(address) = address { Some(address) } else { None }
}

/// Programs try again after a server's failure. The C library's own code reaches Rust only as text.
fn code_for(error: io::Error) -> RCODE {
    let text = error.to_string();
    let is_passing = error.raw_os_error().is_some() || text.contains("Temporary") || text.contains("Try again");
    if is_passing { RCODE::ServerFailure } else { RCODE::NameError }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_stands_for_one_name_until_that_is_forgotten() {
        let mut synthetic = SyntheticAddresses::default();
        let addresses = Vec::from_iter((0..70_000).map(|n| synthetic.address_for(&format!("n{n}"))));
        assert_eq!(synthetic.address_for("n69000"), addresses[69_000]);
        for n in [65_535, 65_536, 69_999, 70_000 - MAX_NAMES] {
            assert_eq!(synthetic.name_at(addresses[n]), Some(format!("n{n}")));
        }
        assert_eq!([addresses[69_999 - MAX_NAMES], RESOLVER].map(|address| synthetic.name_at(address)), [None, None]);
        assert_eq!(synthetic.numbers.len(), MAX_NAMES);
    }
}
