//! The system calls that `std` lacks, for 64-bit Linux. All of the guest's `unsafe` is here.

#![expect(unsafe_code, reason = "the guest has no dependencies, so it declares its own system calls")]

use std::ffi::{CString, c_char, c_int, c_long, c_ulong};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use crate::folder::Folder;
use crate::protocol::BADGE;
use crate::users::User;

const ARM: bool = cfg!(any(target_arch = "aarch64", target_arch = "powerpc64"));
pub const O_DIRECTORY: c_int = if ARM { 0o40000 } else { 0o200000 };
pub const O_NOFOLLOW: c_int = if ARM { 0o100000 } else { 0o400000 };
pub const O_NONBLOCK: c_int = 0o4000;
const O_WRONLY: c_int = 1;
const O_CLOEXEC: c_int = 0o2000000;
const SYS_STATX: c_long = if cfg!(target_arch = "x86_64") { 332 } else { 291 };
const AT_FDCWD: c_int = -100;
const AT_SYMLINK_NOFOLLOW: c_int = 0x100;
const AT_STATX_FORCE_SYNC: c_int = 0x2000;
const STATX_BASIC_STATS: c_int = 0x7ff;
const PR_SET_DUMPABLE: c_int = 4;
const PR_SET_KEEPCAPS: c_int = 8;
const PR_SET_SECCOMP: c_int = 22;
const PR_CAPBSET_DROP: c_int = 24;
const SECCOMP_MODE_FILTER: c_ulong = 2;
const PR_CAP_AMBIENT: c_int = 47;
const PR_CAP_AMBIENT_RAISE: c_ulong = 2;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const AF_NETLINK: c_int = 16;
const SOCK_RAW: c_int = 3;
const RLIMIT_CPU: u32 = 0;
const RLIMIT_DATA: c_int = 2;
const RLIMIT_CORE: c_int = 4;
const RLIMIT_NPROC: c_int = 6;
const F_DUPFD: c_int = 0;
const F_SETFL: c_int = 4;
const POLLIN: i16 = 1;
const SEEK_DATA: c_int = 3;
const SEEK_HOLE: c_int = 4;
const ENXIO: c_int = 6;
const ENOEXEC: c_int = 8;
const ELOOP: c_int = 40;
const ELIBBAD: c_int = 80;
const SIGBUS: c_int = 7;
const SIGKILL: c_int = 9;
const SIGSEGV: c_int = 11;
const SIGCHLD: c_int = 17;
const WNOHANG: c_int = 1;
const NONE: c_ulong = 0;

#[repr(C)]
struct PollFd {
    fd: c_int,
    events: i16,
    returned: i16,
}

/// One bit for each of 32 capabilities.
#[repr(C)]
#[derive(Default)]
struct Capabilities {
    effective: u32,
    permitted: u32,
    inheritable: u32,
}

unsafe extern "C" {
    safe fn getuid() -> u32;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn lseek(fd: c_int, offset: i64, whence: c_int) -> i64;
    safe fn setgid(gid: u32) -> c_int;
    safe fn setresgid(real: u32, effective: u32, saved: u32) -> c_int;
    safe fn setsid() -> c_int;
    safe fn setuid(uid: u32) -> c_int;
    safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    safe fn umask(mask: u32) -> u32;
    fn __errno_location() -> *mut c_int;
    fn capget(header: *mut [u32; 2], sets: *mut [Capabilities; 2]) -> c_int;
    fn capset(header: *mut [u32; 2], sets: *const [Capabilities; 2]) -> c_int;
    fn close(fd: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn mkfifo(path: *const c_char, mode: u32) -> c_int;
    fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    fn poll(fds: *mut PollFd, count: c_ulong, milliseconds: c_int) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn setgroups(count: usize, groups: *const u32) -> c_int;
    fn setrlimit(resource: c_int, limits: *const [u64; 2]) -> c_int;
    fn signal(signal: c_int, handler: Option<extern "C" fn(c_int)>) -> usize;
    fn statvfs(path: *const c_char, out: *mut [u64; 16]) -> c_int;
    fn symlink(target: *const c_char, path: *const c_char) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    fn utimensat(folder: c_int, path: *const c_char, times: *const [[i64; 2]; 2], flags: c_int) -> c_int;
    fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    fn write(fd: c_int, bytes: *const u8, count: usize) -> isize;
}

fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// Puts the guest's memory and its channel out of reach of `ptrace` and `/proc`, even for root in the sandbox.
pub fn guard_self() -> io::Result<()> {
    umask(0o022);
    // With ids that differ among themselves, nobody may lower the guest's limits. Bubblewrap has no second id.
    setresgid(u32::MAX, u32::MAX, 1);
    // Process 1 gets only the signals that it has handlers for, and Rust installs two.
    for number in [SIGSEGV, SIGBUS] {
        // SAFETY: no handler means the default action.
        unsafe { signal(number, None) };
    }
    // SAFETY: takes only integers.
    check(unsafe { prctl(PR_SET_DUMPABLE, NONE, NONE, NONE, NONE) })
}

/// Forbids setting another process's CPU limit. Where commands have the guest's own ids, that would be a way to have
/// the kernel kill the guest, which looks like a fault outside and would earn the agent another attempt.
pub fn forbid_foreign_cpu_limits() -> io::Result<()> {
    /// The kernel's `sock_filter`: an operation, how many to skip if it holds and if not, and an operand.
    #[repr(C)]
    struct Instruction(u16, u8, u8, u32);
    #[repr(C)]
    struct Program(u16, *const Instruction);
    const LOAD: u16 = 0x20;
    const EQUALS: u16 = 0x15;
    const RETURN: u16 = 0x06;
    const ALLOW: u32 = 0x7fff_0000;
    const FAIL_WITH_EPERM: u32 = 0x0005_0001;
    /// `prlimit64`, in each ABI that a process can use.
    const CALLS: [u32; 3] = if cfg!(target_arch = "x86_64") { [302, 0x4000_0000 | 302, 340] } else { [261, 369, 369] };
    // Offsets into `seccomp_data`, on a little-endian machine.
    let (call, pid, resource, new_limit) = (0, 16, 24, 32);

    let filter = [
        Instruction(LOAD, 0, 0, call),
        Instruction(EQUALS, 2, 0, CALLS[0]),
        Instruction(EQUALS, 1, 0, CALLS[1]),
        Instruction(EQUALS, 0, 9, CALLS[2]),
        Instruction(LOAD, 0, 0, pid),
        Instruction(EQUALS, 7, 0, 0),
        Instruction(LOAD, 0, 0, resource),
        Instruction(EQUALS, 0, 5, RLIMIT_CPU),
        Instruction(LOAD, 0, 0, new_limit),
        Instruction(EQUALS, 0, 2, 0),
        Instruction(LOAD, 0, 0, new_limit + 4),
        Instruction(EQUALS, 1, 0, 0),
        Instruction(RETURN, 0, 0, FAIL_WITH_EPERM),
        Instruction(RETURN, 0, 0, ALLOW),
    ];
    let program = Program(filter.len() as u16, filter.as_ptr());
    // SAFETY: the program and its instructions are live, and the kernel copies them.
    check(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const program, NONE, NONE) })
}

/// Bubblewrap passes on whatever the worker inherited, which may be any file or socket of the host.
/// Call this before opening anything.
pub fn close_inherited() -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let fds: Vec<c_int> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for fd in fds.into_iter().filter(|&fd| fd > 2) {
        // SAFETY: nothing in this process owns these.
        unsafe { close(fd) };
    }
    Ok(())
}

/// Covers the guest and everything that it starts. In a user namespace, only that namespace's processes count.
pub fn limit_processes(limit: u64) {
    // SAFETY: the pointer is live. This fails only where the limit is lower already.
    unsafe { setrlimit(RLIMIT_NPROC, &[limit, limit]) };
}

fn change_capabilities(change: impl FnOnce(&mut Capabilities)) -> io::Result<()> {
    let (mut header, mut sets) = ([CAPABILITY_VERSION_3, 0], Default::default());
    // SAFETY: both pointers are live, and have the kernel's layout.
    check(unsafe { capget(&mut header, &mut sets) })?;
    change(&mut sets[0]);
    // SAFETY: as above.
    check(unsafe { capset(&mut header, &sets) })
}

/// Takes a capability from this thread and all that it starts, for good.
pub fn give_up(capability: u32) -> io::Result<()> {
    change_capabilities(|sets| {
        for set in [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable] {
            *set &= !(1 << capability);
        }
    })?;
    // SAFETY: takes only integers. Where this is not allowed, "no new privileges" keeps the capability away.
    unsafe { prctl(PR_CAPBSET_DROP, c_ulong::from(capability), NONE, NONE, NONE) };
    Ok(())
}

pub fn routing_socket() -> io::Result<File> {
    let fd = socket(AF_NETLINK, SOCK_RAW | O_CLOEXEC, 0);
    // SAFETY: the descriptor is new.
    check(fd).map(|()| unsafe { File::from_raw_fd(fd) })
}

/// Makes `name` a link that leads to `folder` through the `/proc` entry of the command's first process.
pub fn link_through_process(command: &mut Command, parent: Folder, name: &Path, folder: Folder) -> io::Result<()> {
    /// Above those that scripts pick by number.
    const LOWEST_FD: c_int = 210;
    let link = c_path(&parent.at(name))?;
    let prepare = move || {
        let (_still_open, mut target) = (&parent, [0; 40]);
        // SAFETY: takes only integers.
        let fd = unsafe { fcntl(folder.0.as_raw_fd(), F_DUPFD, LOWEST_FD) };
        check(fd)?;
        write!(&mut target[..], "/proc/{}/fd/{fd}", std::process::id())?;
        // SAFETY: both are live, and end in a NUL.
        check(unsafe { symlink(target.as_ptr().cast(), link.as_ptr()) })
    };
    // SAFETY: the closure neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    Ok(())
}

/// Gives the command a session of its own, its user and its limits, and puts it first in line when memory runs out.
pub fn confine(command: &mut Command, user: User, memory: Option<u64>, keeps_badge: bool) {
    let (_, badge) = BADGE;
    let prepare = move || {
        check(setsid())?;
        // Nothing else of the guest's is handed down, except that root gets what root has.
        change_capabilities(|sets| sets.inheritable = u32::from(keeps_badge) << badge)?;
        if !keeps_badge {
            give_up(badge)?;
        }
        // SAFETY: every pointer is to a live value of the stated length.
        unsafe {
            let score = open(c"/proc/self/oom_score_adj".as_ptr(), O_WRONLY | O_CLOEXEC);
            write(score, b"1000".as_ptr(), 4);
            prctl(PR_SET_KEEPCAPS, c_ulong::from(keeps_badge), NONE, NONE, NONE);
            for (resource, limit) in [(RLIMIT_CORE, Some(0)), (RLIMIT_DATA, memory)] {
                // This fails only where the limit is lower already.
                limit.map(|limit| setrlimit(resource, &[limit, limit]));
            }
            // Bubblewrap forbids this call, and has only one user anyway.
            let groups = check(setgroups(user.groups.len(), user.groups.as_ptr()));
            if user.uid != getuid() {
                groups?;
            }
        }
        check(setgid(user.gid))?;
        check(setuid(user.uid))?;
        if keeps_badge {
            // SAFETY: takes only integers.
            check(unsafe { prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, c_ulong::from(badge), NONE, NONE) })?;
        }
        Ok(())
    };
    // SAFETY: the closure makes system calls only, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Writes a byte to `bell` whenever a child exits.
pub fn ring_on_child_exit(bell: UnixStream) {
    static BELL: AtomicI32 = AtomicI32::new(-1);
    extern "C" fn ring(_: c_int) {
        // SAFETY: `write` may be called in a signal handler, and errno is left as it was.
        unsafe {
            let errno = *__errno_location();
            write(BELL.load(Ordering::Relaxed), &0, 1);
            *__errno_location() = errno;
        }
    }
    BELL.store(bell.into_raw_fd(), Ordering::Relaxed);
    // SAFETY: see the handler.
    unsafe { signal(SIGCHLD, Some(ring)) };
}

/// A child or orphan that has exited, with its code as a shell reports it.
pub fn reap() -> Option<(i32, i32)> {
    let mut status = 0;
    // SAFETY: `status` is live.
    let pid = unsafe { waitpid(-1, &mut status, WNOHANG) };
    let status = ExitStatus::from_raw(status);
    (pid > 0).then(|| (pid, status.code().unwrap_or(128 + status.signal().unwrap_or(0))))
}

/// A negative id is a process group, and -1 is everything in the sandbox but the guest.
pub fn kill_now(pid: i32) {
    kill(pid, SIGKILL);
}

pub fn set_nonblocking(fd: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: takes only integers.
    check(unsafe { fcntl(fd.as_raw_fd(), F_SETFL, O_NONBLOCK) })
}

/// Waits until one of `fds` can be read, a signal arrives or the time is up.
pub fn wait_readable(fds: impl Iterator<Item = RawFd>, timeout: Option<Duration>) {
    let mut fds: Vec<_> = fds.map(|fd| PollFd { fd, events: POLLIN, returned: 0 }).collect();
    let milliseconds = timeout.map_or(-1, |timeout| timeout.as_millis() as c_int + 1);
    // SAFETY: `fds` is live and has this length.
    unsafe { poll(fds.as_mut_ptr(), fds.len() as c_ulong, milliseconds) };
}

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
    _reserved: u32,
}

/// The kernel's `struct statx`.
#[repr(C)]
#[derive(Default)]
pub struct Stat {
    _mask_to_attributes: [u64; 2],
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    mode: u16,
    pub inode: u64,
    pub size: u64,
    blocks: u64,
    _attributes_mask_to_birth: [u64; 5],
    pub changed: Time,
    pub modified: Time,
    _special_device: u64,
    pub device: u64,
    _spare: [u64; 14],
}

#[derive(PartialEq)]
pub enum Type {
    Folder,
    File,
    Symlink,
    Fifo,
    Other,
}

impl Stat {
    /// Does not follow a link, and bypasses FUSE's cache, which does not notice a folder being copied up.
    pub fn of(path: &Path) -> io::Result<Self> {
        let (path, mut stat) = (c_path(path)?, Self::default());
        let flags = AT_SYMLINK_NOFOLLOW | AT_STATX_FORCE_SYNC;
        // SAFETY: both pointers are live, and `Stat` has the kernel's 256 bytes.
        check(unsafe { syscall(SYS_STATX, AT_FDCWD, path.as_ptr(), flags, STATX_BASIC_STATS, &raw mut stat) })?;
        Ok(stat)
    }

    pub fn kind(&self) -> Type {
        match self.mode >> 12 {
            0o01 => Type::Fifo,
            0o04 => Type::Folder,
            0o10 => Type::File,
            0o12 => Type::Symlink,
            _ => Type::Other,
        }
    }

    pub fn permissions(&self) -> u32 {
        u32::from(self.mode & 0o7777)
    }

    pub fn bytes_on_disk(&self) -> u64 {
        self.blocks * 512
    }
}

const _: () = assert!(size_of::<Stat>() == 256);

/// Does not follow a link.
pub fn set_modified(path: &Path, (seconds, nanoseconds): (i64, u32)) -> io::Result<()> {
    let times = [[seconds, nanoseconds.into()]; 2];
    // SAFETY: both pointers are live.
    check(unsafe { utimensat(AT_FDCWD, c_path(path)?.as_ptr(), &times, AT_SYMLINK_NOFOLLOW) })
}

pub fn make_fifo(path: &Path) -> io::Result<File> {
    // SAFETY: the pointer is live.
    check(unsafe { mkfifo(c_path(path)?.as_ptr(), 0o600) })?;
    File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)
}

/// The free bytes of the file system that holds `/`.
pub fn free_space() -> u64 {
    let mut fields = [0; 16];
    // SAFETY: `fields` is larger than `struct statvfs`.
    unsafe { statvfs(c"/".as_ptr(), &mut fields) };
    let [_, fragment_size, _, free_fragments, ..] = fields;
    fragment_size.saturating_mul(free_fragments)
}

/// Under bubblewrap, `/` is the sandbox's own tmpfs, and so never the host's disk.
pub fn host_disk_is_full() -> bool {
    let is_tmpfs = |line: &str| line.starts_with("tmpfs / ");
    free_space() < 1 << 20 && !std::fs::read_to_string("/proc/mounts").is_ok_and(|mounts| mounts.lines().any(is_tmpfs))
}

/// The errors about a file's content that have no `ErrorKind` of their own.
pub fn is_bad_program_or_link(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(ENOEXEC | ELIBBAD))
        || error.kind() == io::Error::from_raw_os_error(ELOOP).kind()
}

/// The next stretch of a sparse file that is not a hole.
pub fn next_data(file: &File, from: u64) -> Option<(u64, u64)> {
    match u64::try_from(lseek(file.as_raw_fd(), from as i64, SEEK_DATA)) {
        Ok(start) => Some((start, lseek(file.as_raw_fd(), start as i64, SEEK_HOLE) as u64)),
        Err(_) if io::Error::last_os_error().raw_os_error() == Some(ENXIO) => None,
        Err(_) => Some((from, u64::MAX)),
    }
}
