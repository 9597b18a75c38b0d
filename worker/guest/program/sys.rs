//! The calls on files and processes that `std` lacks.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, SeekFrom, StatxFlags, Timespec, Timestamps};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, wait};

/// A child or orphan that has exited, with its code as a shell reports it.
pub fn reap() -> Option<(i32, i32)> {
    let (pid, status) = wait(WaitOptions::NOHANG).ok()??;
    let status = ExitStatus::from_raw(status.as_raw());
    Some((pid.as_raw_pid(), status.code().unwrap_or(128 + status.signal().unwrap_or(0))))
}

/// A negative id is a process group, and -1 is everything in the sandbox but the guest.
pub fn kill_now(id: i32) {
    let kill = if id < 0 { kill_process_group } else { kill_process };
    // It may have ended already.
    let _ = Pid::from_raw(id.abs()).map(|pid| kill(pid, Signal::KILL));
}

/// Waits until one of `fds` can be read, a signal arrives or the time is up.
pub fn wait_readable<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>, timeout: Option<Duration>) {
    let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let _ = poll(&mut fds, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref());
}

/// Seconds and nanoseconds.
pub type Time = (i64, u32);

pub struct Stat {
    pub kind: FileType,
    pub permissions: u32,
    pub owner: (u32, u32),
    pub links: u32,
    pub device: (u32, u32),
    pub inode: u64,
    pub size: u64,
    pub bytes_on_disk: u64,
    pub changed: Time,
    pub modified: Time,
}

impl Stat {
    /// Does not follow a link, and bypasses FUSE's cache, which does not notice a folder being copied up.
    pub fn of(path: &Path) -> io::Result<Self> {
        let stat =
            fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS)?;
        Ok(Self {
            kind: FileType::from_raw_mode(stat.stx_mode.into()),
            permissions: u32::from(stat.stx_mode) & 0o7777,
            owner: (stat.stx_uid, stat.stx_gid),
            links: stat.stx_nlink,
            device: (stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
            size: stat.stx_size,
            bytes_on_disk: stat.stx_blocks * 512,
            changed: (stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec),
            modified: (stat.stx_mtime.tv_sec, stat.stx_mtime.tv_nsec),
        })
    }
}

/// Does not follow a link.
pub fn set_modified(path: &Path, (seconds, nanoseconds): Time) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
    Ok(fs::utimensat(CWD, path, &Timestamps { last_access: time, last_modification: time }, AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn make_fifo(path: &Path) -> io::Result<File> {
    fs::mkfifoat(CWD, path, Mode::RUSR | Mode::WUSR)?;
    Ok(fs::open(path, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// The free bytes of the file system that holds `/`.
pub fn free_space() -> u64 {
    fs::statvfs("/").map_or(0, |stat| stat.f_frsize.saturating_mul(stat.f_bfree))
}

/// Under bubblewrap, `/` is the sandbox's own tmpfs, and so never the host's disk.
pub fn host_disk_is_full() -> bool {
    fs::statfs("/").is_ok_and(|stat| {
        stat.f_type != libc::TMPFS_MAGIC as fs::FsWord
            && stat.f_blocks > 0
            && stat.f_bfree * (stat.f_bsize as u64) < 1 << 20
    })
}

/// The next stretch of a sparse file that is not a hole.
pub fn next_data(file: &File, from: u64) -> Option<(u64, u64)> {
    match fs::seek(file, SeekFrom::Data(from)) {
        Ok(start) => Some((start, fs::seek(file, SeekFrom::Hole(start)).unwrap_or(u64::MAX))),
        Err(Errno::NXIO) => None,
        Err(_) => Some((from, u64::MAX)),
    }
}
