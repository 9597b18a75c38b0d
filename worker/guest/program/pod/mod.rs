//! Makes a container of a Kubernetes pod into what Docker would have started. See [`evalq_guest::pod`].

#![expect(unsafe_code, reason = "`unshare` has no safe form")]

mod cgroup;
pub mod helpers;
mod seed;
mod syscalls;

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use evalq_guest::netlink::{Interface, Netlink};
use evalq_guest::pod::{Host, PodSetup};
use evalq_guest::protocol::{SCRATCH, Setup};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use rustix::thread::{CapabilitySet, UnshareFlags, unshare_unsafe};

use crate::confine::drop_capability;
use crate::folder::about;

/// Its name is also the start of its ports' names, and their indices follow its own.
const BRIDGE: Interface = Interface { name: "evalq-pod", index: 1 << 29, hardware_address: [2, 0, 0, 0, 0, 3] };
/// The kubelet mounts one file of each of these into all containers of a pod.
const SHARED_FILES: [&str; 3] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];

/// Then gives up the rights that this took. Call it before starting a thread, since each has its own.
pub fn prepare(setup: &Setup) -> io::Result<()> {
    let Some(PodSetup { host, seeds, .. }) = &setup.pod else { return Ok(()) };
    let cannot = |action: &'static str| move |error| io::Error::other(format!("cannot {action}: {error}"));
    disconnect().map_err(cannot("cut the pod off from the cluster's network"))?;
    if let Some(host) = host {
        separate(host).map_err(cannot("give a container namespaces of its own"))?;
    }
    if setup.network.is_none() {
        drop_capability(CapabilitySet::NET_ADMIN)?;
    }
    // Nobody may list the private folders.
    fs::set_permissions(SCRATCH, Permissions::from_mode(0o711))?;
    seeds.iter().try_for_each(|it| seed::seed(it).map_err(about(&it.place)))
}

/// Takes down every interface that the cluster gave the pod.
fn disconnect() -> io::Result<()> {
    let mut kernel = Netlink::open()?;
    let table = fs::read_to_string("/proc/net/dev")?;
    let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    for name in names.filter(|name| *name != "lo" && !name.starts_with(BRIDGE.name)) {
        let index = kernel.index_of(name)?;
        // Some runtimes restart a pod whose interface is gone, and others cannot take one down.
        if kernel.set_down(index).is_err() || kernel.is_up(index)? {
            kernel.remove(index)?;
        }
    }
    Ok(())
}

/// The pod's own network namespace then holds only the bridge between its containers.
fn separate(Host { name, interface: (interface, address, prefix_length) }: &Host) -> io::Result<()> {
    let mut pod = Netlink::open()?;
    // This changes nothing if another container has made it.
    pod.add_bridge(&BRIDGE)?;
    pod.set_up(BRIDGE.index)?;
    // SAFETY: this leaves the table of descriptors shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS) }?;
    let [a, b, c, d] = address.octets();
    let (port_name, index) = (format!("{}{d}", BRIDGE.name), BRIDGE.index + u32::from(d));
    let port = Interface { name: &port_name, index, hardware_address: [2, 0x43, a, b, c, d] };
    let own = Interface { name: interface, index, hardware_address: [2, 0x42, a, b, c, d] };
    pod.add_pair_across(&port, &own, std::process::id())?;
    pod.add_to_bridge(index, BRIDGE.index)?;
    let mut kernel = Netlink::open()?;
    kernel.add_address(index, *address, *prefix_length)?;
    kernel.set_up(index)?;

    rustix::system::sethostname(name.as_bytes())?;
    for file in SHARED_FILES {
        match unmount(file, UnmountFlags::DETACH) {
            // It is no mount point.
            Ok(()) | Err(Errno::INVAL) => {}
            Err(error) => return Err(about(file.as_ref())(error.into())),
        }
    }
    syscalls::deny_what_sys_admin_opened()?;
    drop_capability(CapabilitySet::SYS_ADMIN)
}
