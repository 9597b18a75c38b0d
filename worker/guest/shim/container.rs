//! Has runc start one container, says why it ended, and removes what is left, even if the worker has died.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};

use evalq_guest::oom::{OomCause, OomCounters};
use evalq_guest::shim::{Container, OUT_OF_MEMORY, ROOTFS, STATE};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};

use crate::cgroups::Cgroups;
use crate::{Failure, bridge, overlay, while_trying};

/// A kill for memory that the guest has outlived by three of these is not what ended it.
const PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// `worker` closes when the worker is done with the container, or dies.
pub fn run(container: &Container, worker: &File) -> Result<(), Failure> {
    let lock = File::open(&*container.sandbox)?;
    lock.lock_shared()?;
    let ending = start(container).map_err(Failure::from).and_then(|guest| guest.supervise(container, worker));
    let _ = unmount(container.bundle.join(ROOTFS), UnmountFlags::DETACH);
    lock.unlock()?;
    // While runc has notes on a container, it may have cgroups too. Those are left to the worker's sweep.
    let has_notes = || fs::read_dir(container.sandbox.join(STATE)).is_ok_and(|mut notes| notes.next().is_some());
    if lock.try_lock().is_ok() && !has_notes() {
        // It copes with folders of any depth.
        Command::new("rm").args(["-rf", "--"]).arg(&*container.sandbox).status()?;
    }
    ending
}

struct Guest {
    pid: Pid,
    handle: OwnedFd,
    cgroups: Cgroups,
}

fn start(container @ Container { id, sandbox, bundle, .. }: &Container) -> io::Result<Guest> {
    overlay::mount_layers(container)?;
    container.copies.iter().try_for_each(|(place, volume)| overlay::copy_out(bundle, place, volume))?;
    // Runc exits once the guest has started, which makes the guest this process's child.
    process::set_child_subreaper(Some(process::getpid()))?;
    let (mut runc, pid_file) = (Command::new("runc"), bundle.join("pid"));
    runc.arg("--root").arg(sandbox.join(STATE)).arg(format!("--rootless={}", !container.has_cgroup));
    // With a log elsewhere, it prints only the words of its error.
    // A user may have only 200 keyrings, and the container's filter lets it use none.
    runc.args(["--log=/dev/null", "run", "--detach", "--no-new-keyring", "--bundle"])
        .arg(&**bundle)
        .arg("--pid-file")
        .arg(&pid_file)
        .arg(id);
    // It lives for milliseconds, so more threads and a garbage collector only cost time.
    runc.envs([("GOMAXPROCS", "1"), ("GOGC", "off")]);
    if !runc.stdin(Stdio::null()).status().map_err(while_trying("run `runc`"))?.success() {
        return Err(io::Error::other("runc could not start the container"));
    }
    let pid = fs::read_to_string(pid_file)?.trim().parse().ok().and_then(Pid::from_raw);
    let pid = pid.ok_or_else(|| io::Error::other("runc gave no pid"))?;
    let handle = process::pidfd_open(pid, PidfdFlags::empty())?;
    Ok(Guest { pid, handle, cgroups: Cgroups::of(pid.as_raw_pid().cast_unsigned(), id)? })
}

impl Guest {
    fn supervise(&self, container: &Container, worker: &File) -> Result<(), Failure> {
        let oom_cause = self.hand_over(container).map(|()| self.watch(worker));
        let _ = process::pidfd_send_signal(&self.handle, Signal::KILL);
        let status = process::waitpid(Some(self.pid), WaitOptions::empty()).map_err(io::Error::from)?;
        if self.cgroups.remove().is_ok() {
            fs::remove_dir_all(container.sandbox.join(STATE).join(&container.id))?;
        }
        let (code, signal) = status.map_or((None, None), |(_, it)| (it.exit_status(), it.terminating_signal()));
        Err(match (code, signal, oom_cause?) {
            (Some(0), ..) => return Ok(()),
            (Some(code), ..) => Failure(1, format!("it crashed with exit code {code}")),
            (_, Some(libc::SIGKILL), Some(OomCause::Own)) => Failure(OUT_OF_MEMORY, "it ran out of memory".into()),
            (_, Some(libc::SIGKILL), Some(OomCause::Host)) => Failure(1, "the host ran out of memory".into()),
            (_, signal, _) => Failure(1, format!("it was stopped by signal {}", signal.unwrap_or_default())),
        })
    }

    /// Leaves the channel to the guest alone, so that the worker sees it close when the guest ends.
    fn hand_over(&self, container: &Container) -> io::Result<()> {
        let pid = self.pid.as_raw_pid().cast_unsigned();
        if let Some(neighbour) = &container.neighbour {
            bridge::join(pid, neighbour)
                .map_err(while_trying("join the containers, which takes `bridge` and `veth`"))?;
        }
        io::stdout().write_all(&pid.to_le_bytes()).and_then(|()| io::stdout().flush())?;
        Ok(rustix::stdio::dup2_stdout(File::open("/dev/null")?)?)
    }

    /// Waits until the guest or the worker has ended. Says why a process was killed for memory just before.
    fn watch(&self, worker: &File) -> Option<OomCause> {
        let (mut counters, mut recent) = (OomCounters::default(), [None; 2]);
        let mut ends = [self.handle.as_fd(), worker.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        loop {
            let has_ended = poll(&mut ends, Some(&PERIOD)).is_ok_and(|ready| ready > 0);
            let latest = self.cgroups.memory.as_ref().and_then(|cgroup| counters.update(cgroup));
            if has_ended {
                return latest.or(recent[0]).or(recent[1]);
            }
            recent = [latest, recent[0]];
        }
    }
}
