//! Keeps commands away from the guest, and gives each its user, capabilities and limits.

#![expect(unsafe_code, reason = "closing inherited descriptors, resetting signals and `pre_exec` have no safe form")]

use std::ffi::CString;
use std::io::{self, Write};
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use evalq_guest::protocol::Setup;
use rustix::fs::{Mode, OFlags};
use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::folder::Folder;
use crate::users::User;

/// See [`evalq_guest::protocol::PRIVATE_FOLDER_CAPABILITY`].
const PRIVATE_FOLDER: CapabilitySet = CapabilitySet::LEASE;

/// Bubblewrap passes on whatever the worker inherited, which may be any file or socket of the host.
/// Call this before opening anything.
pub fn close_inherited() -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let fds: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for fd in fds.into_iter().filter(|&fd| fd > libc::STDERR_FILENO) {
        // SAFETY: nothing in this process owns these.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

/// Hides the guest's memory and its channel from `ptrace` and `/proc`, even for root in the sandbox.
pub fn protect_guest() -> io::Result<()> {
    process::umask(Mode::WGRP | Mode::WOTH);
    // With ids that differ among themselves, nobody may lower the guest's limits. Bubblewrap has no second id.
    let _ = thread::set_thread_res_gid(None, None, Gid::from_raw(1));
    // Process 1 gets only the signals that it has handlers for, and Rust installs two.
    // `nohup` and `&` ignore the other three, which commands would inherit.
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: the default action runs no code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Covers this process and everything that it starts.
pub fn limit(resource: Resource, limit: u64) {
    // This fails only where the limit is lower already.
    let _ = process::setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) });
}

fn change_capabilities(change: impl FnOnce(&mut CapabilitySets)) -> io::Result<()> {
    let mut sets = thread::capabilities(None)?;
    change(&mut sets);
    Ok(thread::set_capabilities(None, sets)?)
}

/// Permanently takes a capability from this thread and all that it starts.
pub fn drop_capability(capability: CapabilitySet) -> io::Result<()> {
    change_capabilities(|sets| {
        for set in [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable] {
            set.remove(capability);
        }
    })?;
    // Where this is not allowed, "no new privileges" has the same effect.
    let _ = thread::remove_capability_from_bounding_set(capability);
    Ok(())
}

/// Makes `name` a link that leads to `folder` through the `/proc` entry of the command's first process.
pub fn link_through_process(command: &mut Command, parent: Folder, name: &Path, folder: Folder) -> io::Result<()> {
    /// Above those that scripts pick by number.
    const LOWEST_FD: RawFd = 210;
    let name = CString::new(name.as_os_str().to_owned().into_vec())?;
    let prepare = move || {
        let fd = rustix::io::fcntl_dupfd_cloexec(&folder.0, LOWEST_FD)?;
        rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::empty())?;
        let fd = fd.into_raw_fd();
        let mut target = io::Cursor::new([0; 40]);
        write!(target, "/proc/{}/fd/{fd}", std::process::id())?;
        Ok(rustix::fs::symlinkat(&target.get_ref()[..target.position() as usize], &parent.0, &name)?)
    };
    // SAFETY: the closure neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    Ok(())
}

/// Gives the command a session of its own, its user and its limits, and has it killed first when memory runs out.
pub fn confine(command: &mut Command, user: User, setup: &Setup, has_private_folder: bool) {
    let (memory, mut kept) = (setup.memory, CapabilitySet::empty());
    kept.set(PRIVATE_FOLDER, has_private_folder);
    // Docker lets any user have a low port. A pod cannot set that for a network namespace that it has made itself.
    kept.set(CapabilitySet::NET_BIND_SERVICE, setup.pod.as_ref().is_some_and(|pod| pod.host.is_some()));
    let groups: Vec<_> = user.groups.iter().map(|&gid| Gid::from_raw_unchecked(gid)).collect();
    let (uid, gid) = (Uid::from_raw_unchecked(user.uid), Gid::from_raw_unchecked(user.gid));
    let prepare = move || {
        process::setsid()?;
        // No other capability of the guest's is inherited, except that root gets what root has.
        change_capabilities(|sets| sets.inheritable = kept)?;
        if !has_private_folder {
            drop_capability(PRIVATE_FOLDER)?;
        }
        let score = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
        let _ = score.and_then(|score| rustix::io::write(score, b"1000"));
        thread::set_keep_capabilities(!kept.is_empty())?;
        limit(Resource::Core, 0);
        memory.inspect(|&bytes| limit(Resource::Data, bytes));
        // Bubblewrap forbids this call, and has only one user anyway.
        let joined = thread::set_thread_groups(&groups);
        if uid != process::getuid() {
            joined?;
        }
        thread::set_thread_gid(gid)?;
        thread::set_thread_uid(uid)?;
        kept.iter().try_for_each(|capability| Ok(thread::configure_capability_in_ambient_set(capability, true)?))
    };
    // SAFETY: the closure makes system calls only, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}
