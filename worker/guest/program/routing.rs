//! Installs routing rules, as `ip rule add` would, and then gives up the right to change them.

use std::fs::File;
use std::io::{self, Read, Write};

use evalq_guest::protocol::RoutingRule;
use linux_raw_sys::netlink::{
    FR_ACT_PROHIBIT, FR_ACT_TO_TBL, FRA_DPORT_RANGE, FRA_DST, FRA_IP_PROTO, FRA_PRIORITY, NLM_F_ACK, NLM_F_CREATE,
    NLM_F_REQUEST, RTM_NEWRULE, nlmsghdr,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::CapabilitySet;

use crate::confine::drop_capability;

const HEADER_LENGTH: usize = size_of::<nlmsghdr>();

/// Call this before starting a thread, since each has capabilities of its own.
pub fn restrict(rules: &[RoutingRule]) -> io::Result<()> {
    let mut kernel = File::from(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?);
    for (priority, rule) in (1..).zip(rules) {
        kernel.write_all(&request(rule, priority))?;
        let mut answer = [0; HEADER_LENGTH + 4];
        kernel.read_exact(&mut answer)?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => {}
            code => return Err(io::Error::from_raw_os_error(-code)),
        }
    }
    drop_capability(CapabilitySet::NET_ADMIN)
}

/// A netlink header, a `fib_rule_hdr` and its attributes.
fn request(rule: &RoutingRule, priority: u32) -> Vec<u8> {
    let (table, action) = if rule.is_allowed { (libc::RT_TABLE_MAIN, FR_ACT_TO_TBL) } else { (0, FR_ACT_PROHIBIT) };
    let mut body = vec![libc::AF_INET as u8, rule.prefix_length as u8, 0, 0, table, 0, 0, action as u8, 0, 0, 0, 0];
    let mut add = |attribute: u16, value: &[u8]| {
        body.extend([4 + value.len() as u16, attribute].map(u16::to_ne_bytes).concat());
        body.extend(value);
        body.resize(body.len().next_multiple_of(4), 0);
    };
    add(FRA_PRIORITY as u16, &priority.to_ne_bytes());
    add(FRA_DST as u16, &rule.address.to_be_bytes());
    add(FRA_IP_PROTO as u16, &[rule.protocol as u8]);
    if rule.port != 0 {
        add(FRA_DPORT_RANGE as u16, &(rule.port as u16).to_ne_bytes().repeat(2));
    }
    let flags = (NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE) as u16;
    let length = ((HEADER_LENGTH + body.len()) as u32).to_ne_bytes();
    [&length[..], &(RTM_NEWRULE as u16).to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}
