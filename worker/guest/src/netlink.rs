//! Makes interfaces, addresses and routes, as `ip` would.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;

use linux_raw_sys::netlink::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE, NLM_F_REQUEST, RTM_DELLINK, RTM_GETLINK, RTM_NEWADDR, RTM_NEWLINK,
    RTM_NEWROUTE, RTM_SETLINK, nlmsghdr,
};
use rustix::net::netdevice::name_to_index;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

const HEADER_LENGTH: usize = size_of::<nlmsghdr>();
const VETH_INFO_PEER: u16 = 1;
const RTAX_RTO_MIN: u16 = 13;
/// Behind every other default route.
const LAST_RESORT: u32 = u32::MAX;

pub struct Netlink(File);

pub struct Interface<'a> {
    /// The kernel puts the first free number in place of `%d`.
    pub name: &'a str,
    pub index: u32,
    pub hardware_address: [u8; 6],
}

impl Interface<'_> {
    fn describe(&self, flags: i32) -> Vec<u8> {
        let name = attribute(libc::IFLA_IFNAME, &[self.name.as_bytes(), &[0]].concat());
        [link_header(self.index, flags), name, attribute(libc::IFLA_ADDRESS, &self.hardware_address)].concat()
    }
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?.into()))
    }

    /// Two interfaces, of which each receives what the other sends.
    pub fn add_pair(&mut self, [first, second]: [&Interface; 2], mtu: u32) -> io::Result<()> {
        let mtu = attribute(libc::IFLA_MTU, &mtu.to_ne_bytes());
        let [first, second] = [first, second].map(|end| [end.describe(libc::IFF_NOARP), mtu.clone()].concat());
        self.add_veth(first, &second)
    }

    /// The same, with the far end in the network namespace of the process `pid`.
    pub fn add_pair_across(&mut self, near: &Interface, far: &Interface, pid: u32) -> io::Result<()> {
        self.add_veth(
            near.describe(0),
            &[far.describe(0), attribute(libc::IFLA_NET_NS_PID, &pid.to_ne_bytes())].concat(),
        )
    }

    fn add_veth(&mut self, first: Vec<u8>, second: &[u8]) -> io::Result<()> {
        let peer = attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, second));
        let kind = [attribute(libc::IFLA_INFO_KIND, b"veth"), peer].concat();
        self.request(RTM_NEWLINK as u16, NLM_F_CREATE, &[first, attribute(libc::IFLA_LINKINFO, &kind)])
    }

    pub fn add_bridge(&mut self, bridge: &Interface) -> io::Result<()> {
        let kind = attribute(libc::IFLA_LINKINFO, &attribute(libc::IFLA_INFO_KIND, b"bridge"));
        self.request(RTM_NEWLINK as u16, NLM_F_CREATE, &[bridge.describe(0), kind])
    }

    /// Makes an interface a port of a bridge, and sets it up.
    pub fn add_to_bridge(&mut self, index: u32, bridge: u32) -> io::Result<()> {
        let parts = [link_header(index, libc::IFF_UP), attribute(libc::IFLA_MASTER, &bridge.to_ne_bytes())];
        self.request(RTM_SETLINK as u16, 0, &parts)
    }

    pub fn set_up(&mut self, index: u32) -> io::Result<()> {
        self.request(RTM_SETLINK as u16, 0, &[link_header(index, libc::IFF_UP)])
    }

    pub fn set_down(&mut self, index: u32) -> io::Result<()> {
        let header = [[0; 4], index.to_ne_bytes(), [0; 4], libc::IFF_UP.to_ne_bytes()].concat();
        self.request(RTM_SETLINK as u16, 0, &[header])
    }

    pub fn is_up(&mut self, index: u32) -> io::Result<bool> {
        let [_, _, flags] = self.exchange(RTM_GETLINK as u16, 0, &[link_header(index, 0)])?;
        Ok(flags & libc::IFF_UP != 0)
    }

    pub fn remove(&mut self, index: u32) -> io::Result<()> {
        self.request(RTM_DELLINK as u16, 0, &[link_header(index, 0)])
    }

    pub fn index_of(&self, name: &str) -> io::Result<u32> {
        Ok(name_to_index(&self.0, name)?)
    }

    pub fn add_address(&mut self, index: u32, address: Ipv4Addr, prefix_length: u8) -> io::Result<()> {
        let header = [[libc::AF_INET as u8, prefix_length, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()].concat();
        self.request(RTM_NEWADDR as u16, NLM_F_CREATE, &[header, attribute(libc::IFA_LOCAL, &address.octets())])
    }

    /// `resend_after` is the least that TCP waits for a lost packet, in milliseconds.
    pub fn set_gateway(&mut self, index: u32, gateway: Ipv4Addr, resend_after: u32) -> io::Result<()> {
        let locked = attribute(1, &(1_u32 << RTAX_RTO_MIN).to_ne_bytes());
        let metrics = [locked, attribute(RTAX_RTO_MIN, &resend_after.to_ne_bytes())].concat();
        let details = [attribute(libc::RTA_GATEWAY, &gateway.octets()), attribute(libc::RTA_METRICS, &metrics)];
        self.default_route(index, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST, details.concat())
    }

    /// Where a socket is bound to an interface that has no route for a packet, the kernel sends it there anyway. This
    /// gives the interface a route for everything, which leads back into the sandbox.
    pub fn add_fallback_route(&mut self, index: u32) -> io::Result<()> {
        let details = attribute(libc::RTA_PRIORITY, &LAST_RESORT.to_ne_bytes());
        self.default_route(index, libc::RT_SCOPE_HOST, libc::RTN_LOCAL, details)
    }

    fn default_route(&mut self, index: u32, scope: u8, kind: u8, details: Vec<u8>) -> io::Result<()> {
        let (table, origin) = (libc::RT_TABLE_MAIN, libc::RTPROT_BOOT);
        let header = vec![libc::AF_INET as u8, 0, 0, 0, table, origin, scope, kind, 0, 0, 0, 0];
        let parts = [header, attribute(libc::RTA_OIF, &index.to_ne_bytes()), details];
        self.request(RTM_NEWROUTE as u16, NLM_F_CREATE | NLM_F_REPLACE, &parts)
    }

    fn request(&mut self, kind: u16, flags: u32, parts: &[Vec<u8>]) -> io::Result<()> {
        self.exchange(kind, NLM_F_ACK | flags, parts).map(drop)
    }

    /// Gives the first words of the answer. Only in an error is the first of them negative.
    fn exchange(&mut self, kind: u16, flags: u32, parts: &[Vec<u8>]) -> io::Result<[i32; 3]> {
        let (body, flags) = (parts.concat(), (NLM_F_REQUEST | flags) as u16);
        let length = ((HEADER_LENGTH + body.len()) as u32).to_ne_bytes();
        self.0.write_all(&[&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat())?;
        let mut answer = [0; HEADER_LENGTH + 12];
        self.0.read_exact(&mut answer)?;
        let (words, _) = answer[HEADER_LENGTH..].as_chunks();
        match [0, 1, 2].map(|index| i32::from_ne_bytes(words[index])) {
            [code @ ..0, ..] => Err(io::Error::from_raw_os_error(-code)),
            words => Ok(words),
        }
    }
}

/// An `ifinfomsg` that sets these flags and leaves the others.
fn link_header(index: u32, flags: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut out = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    out.resize(out.len().next_multiple_of(4), 0);
    out
}
