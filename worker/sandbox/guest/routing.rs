//! Installs routing rules, as `ip rule add` would, and then gives up the right to change them.

use std::io::{self, Read, Write};

use crate::protocol::RoutingRule;
use crate::sys;

const CAP_NET_ADMIN: u32 = 12;
const RTM_NEWRULE: u16 = 32;
const REQUEST_ACK_CREATE: u16 = 0x405;
const HEADER_LENGTH: usize = 16;
const AF_INET: u8 = 2;
const MAIN_TABLE: u8 = 254;
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_PROHIBIT: u8 = 8;
const FRA_DST: u16 = 1;
const FRA_PRIORITY: u16 = 6;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;

/// Call this before starting a thread, since each has capabilities of its own.
pub fn restrict(rules: &[RoutingRule]) -> io::Result<()> {
    let mut kernel = sys::routing_socket()?;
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
    sys::give_up(CAP_NET_ADMIN)
}

/// A netlink header, a `fib_rule_hdr` and its attributes.
fn request(rule: &RoutingRule, priority: u32) -> Vec<u8> {
    let (table, action) = if rule.is_allowed { (MAIN_TABLE, FR_ACT_TO_TBL) } else { (0, FR_ACT_PROHIBIT) };
    let mut body = vec![AF_INET, rule.prefix_length as u8, 0, 0, table, 0, 0, action, 0, 0, 0, 0];
    let mut add = |attribute: u16, value: &[u8]| {
        body.extend([4 + value.len() as u16, attribute].map(u16::to_ne_bytes).concat());
        body.extend(value);
        body.resize(body.len().next_multiple_of(4), 0);
    };
    add(FRA_PRIORITY, &priority.to_ne_bytes());
    add(FRA_DST, &rule.address.to_be_bytes());
    add(FRA_IP_PROTO, &[rule.protocol as u8]);
    if rule.port != 0 {
        add(FRA_DPORT_RANGE, &(rule.port as u16).to_ne_bytes().repeat(2));
    }
    let length = ((HEADER_LENGTH + body.len()) as u32).to_ne_bytes();
    [&length[..], &RTM_NEWRULE.to_ne_bytes(), &REQUEST_ACK_CREATE.to_ne_bytes(), &[0; 8], &body].concat()
}
