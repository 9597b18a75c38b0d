//! What the worker and the guest share. The guest itself, which is process 1 of every sandbox, is in `program/`.
//! The shim, which stays outside a native sandbox, is in `shim/`.

pub mod archive;
#[cfg(target_os = "linux")]
pub mod netlink;
pub mod network;
pub mod oom;
pub mod pod;
pub mod protocol;
pub mod shim;
pub mod snapshot;
pub mod wire;
