//! The interface that the sandbox's default route leads to, with the guest at its other end.
//!
//! It is a veth pair and a packet socket. A TUN device would do the same, but needs a file of the host's.

#![expect(unsafe_code, reason = "`unshare`, and binding a packet socket, have no safe form")]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use evalq_guest::netlink::{Interface, Netlink};
use evalq_guest::network::{NetworkSetup, OWN_ADDRESS, RESOLVER};
use rustix::io::{IoSlice, IoSliceMut, readv, writev};
use rustix::net::netdevice::name_to_index;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use rustix::thread::{CapabilitySet, UnshareFlags, unshare_unsafe};

use crate::confine::drop_capability;

/// The longest IPv4 packet, so that nothing is ever fragmented.
pub const MTU: usize = u16::MAX as usize;
const LOOPBACK_INDEX: u32 = 1;
/// The host numbers the interfaces that it moves into a container, from 2 upwards.
const INNER: Interface = Interface { name: "eth%d", index: 1 << 30, hardware_address: [2, 0, 0, 0, 0, 2] };
const OUTER: Interface = Interface { name: "evalq", index: INNER.index + 1, hardware_address: [2, 0, 0, 0, 0, 1] };
const PREFIX_LENGTH: u8 = 30;
const ETHERNET_HEADER: usize = 14;
const IPV4: u16 = libc::ETH_P_IP as u16;
/// Packets that wait for the guest. More are dropped.
const QUEUE_BYTES: usize = 4 << 20;
const RESEND_MILLISECONDS: u32 = 20;

pub struct Link(pub OwnedFd);

impl Link {
    /// Then gives up the rights that this took. Call it before starting a thread, since each has its own.
    pub fn create(setup: &NetworkSetup) -> io::Result<Self> {
        if setup.unshare {
            // SAFETY: this leaves the table of descriptors shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            drop_capability(CapabilitySet::SYS_ADMIN)?;
        }
        let mut kernel = Netlink::open()?;
        kernel.add_pair([&INNER, &OUTER], MTU as u32)?;
        [LOOPBACK_INDEX, INNER.index, OUTER.index].into_iter().try_for_each(|index| kernel.set_up(index))?;
        kernel.add_address(INNER.index, OWN_ADDRESS, PREFIX_LENGTH)?;
        kernel.set_gateway(INNER.index, RESOLVER, RESEND_MILLISECONDS)?;
        let socket = packet_socket()?;
        if let Some((name, _)) = &setup.neighbours {
            kernel.add_fallback_route(name_to_index(&socket, name)?)?;
        }
        drop_capability(CapabilitySet::NET_ADMIN)?;
        drop_capability(CapabilitySet::NET_RAW)?;
        Ok(Self(socket))
    }

    /// The next packet that the sandbox has sent, if there is one.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let length = readv(&self.0, &mut [IoSliceMut::new(&mut [0; ETHERNET_HEADER]), IoSliceMut::new(buffer)]).ok()?;
        buffer.get_mut(..length.saturating_sub(ETHERNET_HEADER))
    }

    /// A packet may be lost here, as on any network.
    pub fn send(&self, packet: &[u8]) {
        let parts = [&INNER.hardware_address[..], &OUTER.hardware_address, &IPV4.to_be_bytes(), packet];
        let _ = writev(&self.0, &parts.map(IoSlice::new));
    }
}

fn packet_socket() -> io::Result<OwnedFd> {
    let socket =
        socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    // In a user namespace, the host's own limit on this holds.
    sockopt::set_socket_recv_buffer_size_force(&socket, QUEUE_BYTES)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, QUEUE_BYTES))?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: IPV4.to_be(),
        sll_ifindex: OUTER.index as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the pointer and the length are those of `address`.
    match unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) } {
        0 => Ok(socket),
        _ => Err(io::Error::last_os_error()),
    }
}
