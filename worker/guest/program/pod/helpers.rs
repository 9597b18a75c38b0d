//! The guest's other jobs in a pod: carrying a channel from an `exec` to process 1, and describing an image.
//!
//! A container's own stdout would be copied to the node's logs, and a relay beside the agent could be killed by it. So
//! the relay runs in a container of its own, and reaches each guest through a socket in the pod's network namespace.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use evalq_guest::pod::{CONNECT_FLAG, DESCRIBE_FLAG, Description, IDLE_FLAG, LISTEN_FLAG};
use evalq_guest::protocol::{CHUNK, HOST_OUT_OF_MEMORY};
use evalq_guest::wire::frame;
use rustix::process::{getgid, getuid};

use super::cgroup;
use crate::processes;
use crate::usage::memory_cgroup;
use crate::users::Accounts;

/// How long a guest may take to listen once its container runs.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_PAUSE: Duration = Duration::from_millis(10);
/// A relay connects here to say that it has come. In an init container nothing listens.
const IDLE_SOCKET: &str = "idle";
const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// `None` if the arguments ask for none of these jobs.
pub fn run(arguments: &[&str]) -> Option<io::Result<()>> {
    match arguments {
        [CONNECT_FLAG, name] => Some(relay(name)),
        [DESCRIBE_FLAG] => Some(describe()),
        [IDLE_FLAG] => Some(idle()),
        _ => None,
    }
}

/// Makes the first connection this process's stdin and stdout, if the arguments ask for that. There is no second.
pub fn listen(arguments: &[&str]) -> io::Result<()> {
    let [LISTEN_FLAG, name] = arguments else { return Ok(()) };
    let (channel, _) = UnixListener::bind_addr(&address(name)?)?.accept()?;
    // If the relay has gone, the first read ends the guest as usual.
    let _ = cgroup::send(&channel, memory_cgroup());
    rustix::stdio::dup2_stdin(&channel)?;
    Ok(rustix::stdio::dup2_stdout(&channel)?)
}

fn address(name: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("evalq/{name}"))
}

/// Ends as soon as either side does. It says on stderr if the node has killed a process of the guest's container.
fn relay(name: &str) -> io::Result<()> {
    let _ = UnixStream::connect_addr(&address(IDLE_SOCKET)?);
    let (address, began) = (address(name)?, Instant::now());
    let guest = loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if began.elapsed() < CONNECT_TIMEOUT => thread::sleep(CONNECT_PAUSE),
            connected => break connected?,
        }
    };
    let (input, output) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    let cgroup = cgroup::receive(&guest)?;
    let exit = |_: io::Result<()>| {
        if cgroup.as_ref().is_some_and(cgroup::has_kill_by_node) {
            let _ = io::stderr().write_all(HOST_OUT_OF_MEMORY.as_bytes());
        }
        std::process::exit(0)
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || exit(pass(File::from(input), &guest)))?;
        exit(pass(&guest, File::from(output)))
    })
}

/// `io::copy` would splice, which holds a pipe's lock while it waits for the socket.
fn pass(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}

/// The pod completes when this and every guest have ended.
fn idle() -> io::Result<()> {
    signal_hook::flag::register_conditional_shutdown(libc::SIGTERM, 0, Arc::new(true.into()))?;
    UnixListener::bind_addr(&address(IDLE_SOCKET)?)?.accept()?;
    while processes::any() {
        thread::sleep(IDLE_PAUSE);
    }
    Ok(())
}

fn describe() -> io::Result<()> {
    let text = |bytes: std::ffi::OsString| bytes.to_string_lossy().into_owned();
    let (uid, gid) = (getuid().as_raw(), getgid().as_raw());
    let account = Accounts::read().find(&uid.to_string()).ok_or(io::ErrorKind::NotFound)?;
    let system = rustix::system::sysinfo();
    let description = Description {
        env: std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect(),
        workdir: text(std::env::current_dir()?.into()),
        user: if account.gid == gid { uid.to_string() } else { format!("{uid}:{gid}") },
        home: account.home,
        cores: thread::available_parallelism()?.get() as u32,
        memory: system.totalram * u64::from(system.mem_unit),
    };
    io::stdout().write_all(&frame(&description)).and_then(|()| io::stdout().flush())
}
