//! What the worker asks of the shim, the small program that stays outside a native sandbox.
//!
//! The shim reads the frame of one `Job` from its stdin. It says on its stderr why it failed.

use std::net::Ipv4Addr;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::wire::WirePath;

pub const MAX_JOB: usize = 1 << 20;
/// The shim's exit code when the archive itself is at fault.
pub const BAD_ARCHIVE: u8 = 3;
/// The shim's exit code when the guest was killed because the container had reached its own memory limit.
pub const OUT_OF_MEMORY: u8 = 4;
/// In a sandbox's folder: runc's notes on its containers, each in a folder that has the container's id.
pub const STATE: &str = "state";
/// In a bundle: what the container has changed, and where its files are mounted.
pub const UPPER: &str = "upper";
pub const ROOTFS: &str = "rootfs";

#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub enum Job {
    /// Unpacks the tar that follows on stdin into an empty folder, and prints how many bytes of disk that took.
    Unpack(WirePath, Archive),
    /// Runs the guest on the shim's stdout, which is a socket, and first writes there the guest's pid as a `u32`.
    /// The guest is killed when stdin closes.
    Run(Container),
}

#[derive(Clone, Copy, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub enum Archive {
    /// It may record deletions.
    Layer,
    Volume,
}

#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct Container {
    pub id: String,
    /// Whoever uses it holds a shared lock on it, and the last one removes it.
    pub sandbox: WirePath,
    /// A folder in that one, with the container's `config.json`.
    pub bundle: WirePath,
    /// The top one first.
    pub layers: Vec<WirePath>,
    /// Places in the image, each with the volume that starts as a copy of it.
    pub copies: Vec<(WirePath, WirePath)>,
    pub has_cgroup: bool,
    pub neighbour: Option<Neighbour>,
}

/// A container's place on the bridge between a sandbox's containers.
#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct Neighbour {
    pub interface: String,
    pub address: Ipv4Addr,
    pub prefix_length: u8,
    /// The pid of the guest whose container has the bridge. With none, this container gets it.
    pub bridge: Option<u32>,
}
