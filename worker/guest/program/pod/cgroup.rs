//! Passes a guest's memory cgroup to its relay, which outlives it and can then tell whose shortage killed it.
//!
//! Kubernetes reports `OOMKilled` both for a container that has reached its limit and for a node that has run out.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use evalq_guest::oom::{OomCause, OomCounters};
use rustix::cmsg_space;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

use crate::folder::Folder;

/// Sends one byte, and with it the open folder if there is one.
pub fn send(relay: &UnixStream, cgroup: &Path) -> io::Result<()> {
    let folder = Folder::open(cgroup);
    let fds = folder.as_ref().map(|folder| [folder.0.as_fd()]);
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if let Ok(fds) = &fds {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    Ok(sendmsg(relay, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).map(drop)?)
}

pub fn receive(guest: &UnixStream) -> io::Result<Option<Folder>> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(guest, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Ok(fd.map(|fd| Folder(fd.into())))
}

/// Whether a process was killed though the container never reached its limit.
pub fn has_kill_by_node(cgroup: &Folder) -> bool {
    OomCounters::default().update(&cgroup.at(".")) == Some(OomCause::Host)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_relay_tells_a_kill_by_the_node_and_leaves_the_channel_whole() {
        let folder = tempfile::tempdir().unwrap();
        let (mut guest, relay) = UnixStream::pair().unwrap();
        send(&guest, &folder.path().join("missing")).unwrap();
        send(&guest, folder.path()).unwrap();
        guest.write_all(b"reply").unwrap();
        drop(guest);

        assert!(receive(&relay).unwrap().is_none());
        let cgroup = receive(&relay).unwrap().unwrap();
        assert_eq!(io::read_to_string(relay).unwrap(), "reply");
        for (limit_hits, kills, by_node) in [(0, 0, false), (1, 3, false), (0, 3, true)] {
            let events = format!("oom {limit_hits}\noom_kill {kills}\n");
            std::fs::write(folder.path().join("memory.events"), events).unwrap();
            assert_eq!(has_kill_by_node(&cgroup), by_node);
        }
    }
}
