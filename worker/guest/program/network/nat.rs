//! Turns each TCP connection to the outside into one to the guest's own port, so that the kernel does all of TCP.
//!
//! The guest sees the connection come from an address and port that spell its number.
//!
//! A connection's first packet is held until the worker has connected, so that `connect` gives the true result.

use std::collections::{HashMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};

use evalq_guest::network::{Ends, FlowId, MAX_FLOWS};
use smoltcp::wire::TcpSeqNumber;

const FIRST_ALIAS: u32 = Ipv4Addr::new(198, 19, 128, 0).to_bits();
/// Of a number, this many bits are in the address, and as many in the port.
const BITS: u32 = 15;
const FIRST_PORT: u16 = 1 << BITS;

#[derive(Default)]
pub struct Nat {
    next: FlowId,
    /// With the sequence number of the first packet.
    flows: HashMap<FlowId, (Ends, TcpSeqNumber)>,
    numbers: HashMap<Ends, FlowId>,
    /// The kernel may still have their last packets to send.
    closed: VecDeque<FlowId>,
}

pub fn alias(flow: FlowId) -> SocketAddrV4 {
    SocketAddrV4::new((FIRST_ALIAS + (flow >> BITS)).into(), flow as u16 | FIRST_PORT)
}

pub fn flow_of(alias: SocketAddrV4) -> Option<FlowId> {
    let high = alias.ip().to_bits().checked_sub(FIRST_ALIAS).filter(|high| high >> BITS == 0)?;
    Some(high << BITS | u32::from(alias.port().checked_sub(FIRST_PORT)?))
}

impl Nat {
    pub fn open(&mut self, ends: Ends, first: TcpSeqNumber) -> FlowId {
        self.next = (self.next + 1) % (1 << (2 * BITS));
        self.flows.insert(self.next, (ends, first));
        self.numbers.insert(ends, self.next);
        self.next
    }

    pub fn number(&self, ends: Ends) -> Option<FlowId> {
        self.numbers.get(&ends).copied()
    }

    pub fn get(&self, flow: FlowId) -> Option<(Ends, TcpSeqNumber)> {
        self.flows.get(&flow).copied()
    }

    pub fn close(&mut self, flow: FlowId) {
        self.closed.push_back(flow);
        if self.closed.len() > 8 * MAX_FLOWS
            && let Some(oldest) = self.closed.pop_front()
        {
            self.forget(oldest);
        }
    }

    pub fn forget(&mut self, flow: FlowId) {
        if let Some((ends, _)) = self.flows.remove(&flow).filter(|(ends, _)| self.number(*ends) == Some(flow)) {
            self.numbers.remove(&ends);
        }
    }
}
