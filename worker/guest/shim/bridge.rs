//! Joins a sandbox's containers. The bridge is the main container's own interface, so the host has no part in it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use evalq_guest::netlink::{Interface, Netlink};
use evalq_guest::shim::Neighbour;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// Of the container's interface.
const INDEX: u32 = 1000;

pub fn join(guest: u32, Neighbour { interface, address, prefix_length, bridge }: &Neighbour) -> io::Result<()> {
    let [a, b, c, d] = address.octets();
    let own = Interface { name: interface, index: INDEX, hardware_address: [2, 0x42, a, b, c, d] };
    let mut kernel = enter(guest)?;
    match *bridge {
        None => kernel.add_bridge(&own)?,
        Some(main) => {
            let name = format!("service{d}");
            let port = Interface { name: &name, index: INDEX + u32::from(d), hardware_address: [2, 0x43, a, b, c, d] };
            kernel.add_pair_across(&own, &port, main)?;
            enter(main)?.add_to_bridge(port.index, INDEX)?;
        }
    }
    kernel.add_address(INDEX, *address, *prefix_length)?;
    kernel.set_up(INDEX)
}

/// The socket stays with the namespace that it was opened in.
fn enter(pid: u32) -> io::Result<Netlink> {
    move_into_link_name_space(File::open(format!("/proc/{pid}/ns/net"))?.as_fd(), Some(LinkNameSpaceType::Network))?;
    Netlink::open()
}
