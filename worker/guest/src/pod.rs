//! What the guest does in a Kubernetes pod, where nothing outside it can prepare the container.
//!
//! The guest takes the pod's interface down, so isolation needs no NetworkPolicy.

use std::net::Ipv4Addr;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::wire::WirePath;

/// With a name: the guest takes its channel from the first connection to the pod's socket of that name.
pub const LISTEN_FLAG: &str = "--listen";
/// With a name: joins stdin and stdout to that socket.
pub const CONNECT_FLAG: &str = "--connect";
/// Keeps a container up until relays have come and gone.
pub const IDLE_FLAG: &str = "--idle";
/// Prints the frame of a `Description`.
pub const DESCRIBE_FLAG: &str = "--describe";

/// With this, the guest first cuts the pod off from the cluster's network.
#[derive(Clone, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct PodSetup {
    /// For a container that shares its pod with services, and so needs namespaces of its own.
    pub host: Option<Host>,
    pub seeds: Vec<Seed>,
}

/// A place in the image, which is copied into a volume if that is still empty.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Seed {
    pub place: WirePath,
    pub volume: WirePath,
    /// No earlier container has used the volume.
    pub is_new: bool,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Host {
    pub name: String,
    /// The interface that leads to the pod's other containers, and the address and prefix length on it.
    pub interface: (String, Ipv4Addr, u8),
}

/// What a process starts with in a container, which shows the settings of its image.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Description {
    pub env: Vec<(String, String)>,
    pub workdir: String,
    /// `uid`, or `uid:gid` if that is not the user's own group.
    pub user: String,
    pub home: String,
    /// Of the node.
    pub cores: u32,
    pub memory: u64,
}
