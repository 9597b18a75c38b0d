//! Starts the containers of one sandbox, each through a shim of its own, and says why one ended.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::awake::timeout;
use evalq_core::trial::RunId;
use evalq_guest::protocol::{GUEST_THREADS, Setup};
use evalq_guest::shim::{Container, Job, Neighbour, OUT_OF_MEMORY, UPPER};
use evalq_guest::wire::frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

use super::config::Config;
use super::shim::Shim;
use super::volumes::{Mounts, Volumes};
use super::work::WorkFolder;
use crate::backends::container::{Connection, ContainerPlan, NEIGHBOURS_INTERFACE, PREFIX_LENGTH};
use crate::backends::teardown::Teardown;
use crate::backends::{make_folder, random_name};
use crate::error::SandboxError;
use crate::guest::channel::{Channel, Disconnect, GuestProcess};
use crate::guest::{self, Guest};

/// It may have large volumes to fill.
const START_TIMEOUT: Duration = Duration::from_secs(600);
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
const KEPT_OUTPUT: u64 = 2000;

pub struct Containers<'a> {
    shim: &'a Shim,
    has_cgroups: bool,
    folder: PathBuf,
    volumes: Volumes,
    /// The pids of the main container's shim and guest, once it runs.
    main: Option<(u32, u32)>,
}

impl<'a> Containers<'a> {
    pub fn new(shim: &'a Shim, has_cgroups: bool, run: &RunId, teardown: &mut Teardown) -> Result<Self, SandboxError> {
        let work = WorkFolder::new(shim, &run.0)?;
        let folder = work.path.clone();
        teardown.finally(work.remove());
        Ok(Self { shim, has_cgroups, folder, volumes: Volumes::default(), main: None })
    }

    /// `layers` has the top one first.
    pub async fn start(
        &mut self,
        plan: &ContainerPlan,
        layers: Vec<PathBuf>,
        connection: Connection,
        teardown: &mut Teardown,
    ) -> Result<Guest, SandboxError> {
        let (setup, [guest, program]) = (self.setup(plan, connection)?, self.shim.programs()?);
        let failed = |error| SandboxError::cannot("start a container", error);
        let id = random_name("evalq");
        let Mounts { binds: volumes, copies } = self.volumes.of(plan, self.shim, &self.folder).await?;
        let (cgroup, has_one_user) = (self.has_cgroups.then_some(id.as_str()), self.shim.has_one_user);
        let config = Config { plan, connection, guest: &guest, volumes, cgroup, has_one_user };
        let bundle = self.folder.join(&id);
        write_bundle(&bundle, &config).map_err(failed)?;

        let (shim_of_main, bridge) = self.main.unzip();
        let neighbour = if let Connection::Neighbours(address) = connection {
            Some(Neighbour { interface: NEIGHBOURS_INTERFACE.into(), address, prefix_length: PREFIX_LENGTH, bridge })
        } else {
            None
        };
        let (sandbox, bundle, layers) =
            (self.folder.clone().into(), bundle.into(), layers.into_iter().map(Into::into).collect());
        let job = Job::Run(Container { id, sandbox, bundle, layers, copies, has_cgroup: self.has_cgroups, neighbour });

        let spawned = spawn(self.shim.command(&program, shim_of_main));
        let (mut socket, mut child) =
            spawned.map_err(|error| SandboxError::cannot(&format!("run {}", program.display()), error))?;
        let (shim, mut input) = (child.id().unwrap_or_default(), child.stdin.take());
        let process = Process(Arc::new(Mutex::new(child)));
        if let Some(input) = &mut input {
            // A shim that has failed says why below.
            let _ = input.write_all(&frame(&job)).await;
        }
        let ending = process.clone();
        teardown.add(async move {
            drop(input);
            let _ = timeout(EXIT_TIMEOUT, ending.0.lock().await.wait()).await;
        });
        match timeout(START_TIMEOUT, socket.read_u32_le()).await {
            Some(Ok(pid)) => self.main = self.main.or(Some((shim, pid))),
            Some(Err(_)) => return Err(failed(io::Error::other(process.ending().await.1))),
            None => return Err(failed(io::ErrorKind::TimedOut.into())),
        }
        let (input, output) = socket.into_split();
        Guest::start(Channel::open(input, output, process), setup, plan.cores).await
    }

    fn setup(&self, plan: &ContainerPlan, connection: Connection) -> Result<Setup, SandboxError> {
        let (setup, limits) = (plan.setup(connection), Some(plan.limits).filter(|_| !self.has_cgroups));
        if self.shim.has_one_user && !setup.user.split(':').all(|id| ["0", "root"].contains(&id)) {
            return Err(SandboxError::Refused(format!(
                "`{}` runs as `{}`, and root is a sandbox's only user on this host; the operator can install \
                 `newuidmap`, and give evalq's user a range in /etc/subuid and /etc/subgid",
                plan.name, setup.user
            )));
        }
        // The kernel's limit does not hold for the host's root, and counts all of a sandbox's containers together.
        let is_shared = matches!(connection, Connection::Neighbours(_));
        let watched = limits.filter(|_| is_shared || rustix::process::geteuid().is_root());
        Ok(Setup {
            single_user: self.shim.has_one_user,
            memory: limits.map(|limits| limits.memory),
            processes: limits.map(|limits| limits.processes << if is_shared { 32 - PREFIX_LENGTH } else { 0 }),
            watched_processes: watched.map(|limits| limits.processes - GUEST_THREADS),
            ..setup
        })
    }
}

/// With the files that Docker puts in place of the image's own, which may be links to nowhere.
fn write_bundle(bundle: &Path, config: &Config) -> io::Result<()> {
    let (hostname, etc) = (config.plan.hostname(config.connection), bundle.join(UPPER).join("etc"));
    make_folder(&bundle.join(UPPER)).and_then(|()| make_folder(&etc))?;
    let address = if let Connection::Neighbours(address) = config.connection { Some(address) } else { None };
    let hosts = address.map(|address| guest::hosts_with_services(address, hostname)).unwrap_or_default();
    let (hostname, nothing) = (format!("{hostname}\n"), String::new);
    // Scripts look for the last one to tell that they are in a container.
    for (name, text) in
        [("hosts", hosts), ("hostname", hostname), ("resolv.conf", nothing()), ("../.dockerenv", nothing())]
    {
        fs::write(etc.join(name), text)?;
        fs::set_permissions(etc.join(name), Permissions::from_mode(0o644))?;
    }
    symlink("/proc/mounts", etc.join("mtab"))?;
    fs::write(bundle.join("config.json"), config.to_json().to_string())
}

fn spawn(command: std::process::Command) -> io::Result<(tokio::net::UnixStream, Child)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut command = Command::from(command);
    command.stdin(Stdio::piped()).stdout(OwnedFd::from(theirs)).stderr(Stdio::piped());
    Ok((tokio::net::UnixStream::from_std(ours)?, command.spawn()?))
}

/// A container's shim, which exits after the guest.
#[derive(Clone)]
struct Process(Arc<Mutex<Child>>);

impl Process {
    /// Its exit code, and what it, runc and the guest have printed.
    async fn ending(&self) -> (Option<i32>, String) {
        let mut child = self.0.lock().await;
        let status = timeout(EXIT_TIMEOUT, child.wait()).await.and_then(Result::ok);
        let mut printed = Vec::new();
        if let Some(stderr) = child.stderr.take().filter(|_| status.is_some()) {
            let _ = timeout(EXIT_TIMEOUT, stderr.take(KEPT_OUTPUT).read_to_end(&mut printed)).await;
        }
        let printed = Vec::from_iter(String::from_utf8_lossy(&printed).lines().map(String::from)).join("; ");
        (status.and_then(|status| status.code()), if printed.is_empty() { "it gave no reason".into() } else { printed })
    }
}

#[async_trait]
impl GuestProcess for Process {
    async fn diagnose(&self, disconnect: Disconnect) -> SandboxError {
        if disconnect == Disconnect::TimedOut {
            return SandboxError::infrastructure("the sandbox stopped answering");
        }
        match self.ending().await {
            (code, _) if code == Some(OUT_OF_MEMORY.into()) => {
                SandboxError::Broken("the sandbox ran out of memory".into())
            }
            (_, why) => SandboxError::infrastructure(format!("the sandbox's container was lost: {why}")),
        }
    }
}
