//! The sandbox for evals with no image: the host's `/usr`, read-only, under a tmpfs root.

use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::plan::{Network, Programs, SandboxSpec};
use evalq_core::policy::Policy;
use evalq_core::trial::RunId;
use evalq_guest::network::NetworkSetup;
use evalq_guest::protocol::{DUPLEX_FLAG, PRIVATE_FOLDER_CAPABILITY, SCRATCH, Setup};
use evalq_guest::wire::WirePath;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::programs::reachable_by_anyone;
use super::teardown::Teardown;
use super::{Backend, Started};
use crate::error::SandboxError;
use crate::guest::channel::{Channel, Disconnect, GuestProcess};
use crate::guest::{self, DEFAULT_WORKDIR, GUEST_FOLDER, Guest, HOSTNAME, SCRATCH_SIZE, SHARED_MEMORY};
use crate::resources::host::{self, Resources};
use crate::resources::limits::Limits;

/// Who runs the sandbox when the worker is root, so that root inside is nobody outside.
pub const NOBODY: u32 = 65534;
const ORDINARY_USER: u32 = 1000;
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// Links into `/usr` on most systems, and folders of their own on older ones.
const SYSTEM_FOLDERS: [&str; 6] = ["/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
/// `/usr` has links that go through the first, and finds some libraries through the second.
const SYSTEM_INDEXES: [&str; 2] = ["/etc/alternatives", "/etc/ld.so.cache"];
const CERTIFICATES: [&str; 2] = ["/etc/ssl/certs", "/etc/pki/ca-trust"];
const ADVICE: &str = "A sandbox with no image needs Linux, bubblewrap 0.8 or later (`sudo apt install bubblewrap`) \
    and unprivileged user namespaces, which a container forbids, as does Ubuntu until \
    `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. Or name a Docker `image`";

pub struct Bubblewrap {
    pub policy: Policy,
}

#[async_trait]
impl Backend for Bubblewrap {
    async fn resources(&self) -> Result<Resources, SandboxError> {
        Ok(host::resources())
    }

    async fn start(
        self: Arc<Self>,
        _: &RunId,
        spec: &SandboxSpec,
        mut teardown: Teardown,
    ) -> Result<Started, SandboxError> {
        if !spec.services.is_empty() {
            return Err(SandboxError::Refused("a sandbox with `services` needs an `image` or a `build`".into()));
        }
        let limits = Limits::new(spec, &self.policy);
        let user = User::named(spec.user.as_deref().unwrap_or("root"));
        let programs = programs_folder(spec).await.map_err(|error| SandboxError::cannot("mount the agent", error))?;
        let shares_network = self.policy.share_host_network && spec.networks() == [&Network::Public; 3];
        let network =
            (spec.has_network() && !shares_network).then_some(NetworkSetup { unshare: true, neighbours: None });
        let (socket, child) =
            spawn(guest::program()?, arguments(spec, limits, &user, programs.as_deref(), shares_network))
                .map_err(|error| SandboxError::cannot("start bwrap", error).with_advice(ADVICE))?;
        let process = Process(Arc::new(Mutex::new(child)));
        teardown.add(process.clone().end());

        let setup = Setup {
            files: [user.etc(), network.as_ref().map(|_| guest::network_files(HOSTNAME)).unwrap_or_default()].concat(),
            network,
            env: [("LANG".into(), "C.UTF-8".into())].into_iter().chain(spec.env.clone()).collect(),
            workdir: Path::new("/").join(spec.workdir.as_deref().unwrap_or(DEFAULT_WORKDIR)).into(),
            user: user.id.to_string(),
            single_user: true,
            needs_shell: true,
            memory: Some(limits.memory),
            processes: Some(limits.processes),
            ..Setup::default()
        };
        let (input, output) = socket.into_split();
        let started = Guest::start(Channel::open(input, output, process), setup, host::resources().cores).await;
        let main = started.map_err(|error| error.with_advice(ADVICE))?;
        let warnings = Vec::from_iter(limits.cpus.map(|_| "`cpus` is not enforced in a sandbox with no image".into()));
        Ok(Started {
            main,
            image_check: None,
            services: Default::default(),
            warnings,
            in_worker_cgroup: true,
            teardown,
        })
    }
}

async fn programs_folder(spec: &SandboxSpec) -> io::Result<Option<PathBuf>> {
    match spec.programs.clone() {
        Some(programs) if rustix::process::geteuid().is_root() => {
            tokio::task::spawn_blocking(move || reachable_by_anyone(&programs)).await?.map(Some)
        }
        programs => Ok(programs.map(|programs| programs.folder)),
    }
}

/// Bubblewrap copies the guest from its stdin, so the channel is a socket on its stdout.
fn spawn(program: &[u8], arguments: Vec<String>) -> io::Result<(tokio::net::UnixStream, Child)> {
    let mut copy = tempfile::tempfile()?;
    copy.write_all(program)?;
    copy.rewind()?;
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;

    let mut command = Command::new("bwrap");
    command.args(arguments).env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir("/");
    command.stdin(copy).stdout(OwnedFd::from(theirs)).stderr(Stdio::piped());
    // Ctrl-C must reach only the worker, which decides what becomes of its sandboxes.
    command.process_group(0);
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    Ok((tokio::net::UnixStream::from_std(ours)?, command.spawn()?))
}

/// Bubblewrap's arguments for `/proc`, and for the host's programs and libraries, read-only.
pub fn system_mounts() -> Vec<String> {
    let mut arguments = Vec::new();
    let mut add = |words: &[&str]| arguments.extend(words.iter().map(|word| word.to_string()));
    add(&["--ro-bind", "/usr", "/usr", "--proc", "/proc", "--dir", "/etc"]);
    for folder in SYSTEM_FOLDERS {
        match std::fs::read_link(folder) {
            Ok(target) => add(&["--symlink", &target.to_string_lossy(), folder]),
            Err(_) => add(&["--ro-bind-try", folder, folder]),
        }
    }
    SYSTEM_INDEXES.iter().for_each(|path| add(&["--ro-bind-try", path, path]));
    arguments
}

fn arguments(
    spec: &SandboxSpec,
    limits: Limits,
    user: &User,
    programs: Option<&Path>,
    shares_network: bool,
) -> Vec<String> {
    let mut arguments = Vec::new();
    let mut add = |words: &[&str]| arguments.extend(words.iter().map(|word| word.to_string()));
    let (id, guest) = (user.id.to_string(), format!("{GUEST_FOLDER}/guest"));

    add(&["--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1", "--new-session", "--clearenv"]);
    add(&["--hostname", HOSTNAME, "--uid", &id, "--gid", &id]);
    // Lets the guest read what a command has made unreadable. It reaches no further than the sandbox's own files.
    add(&["--cap-add", "CAP_DAC_OVERRIDE"]);
    // The second lets the guest take the first from a command.
    add(&["--cap-add", PRIVATE_FOLDER_CAPABILITY, "--cap-add", "CAP_SETPCAP"]);
    add(&["--size", &limits.disk.to_string(), "--tmpfs", "/"]);
    add(&Vec::from_iter(system_mounts().iter().map(String::as_str)));
    add(&["--dir", &user.home, "--perms", "1777", "--dir", "/tmp"]);
    add(&["--dir", "/var", "--perms", "1777", "--dir", "/var/tmp"]);
    if shares_network {
        add(&["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]);
    } else if spec.has_network() {
        // The guest gives these up before it runs anything.
        ["CAP_SYS_ADMIN", "CAP_NET_ADMIN", "CAP_NET_RAW"].iter().for_each(|capability| add(&["--cap-add", capability]));
    }
    if spec.has_network() {
        CERTIFICATES.iter().for_each(|path| add(&["--ro-bind-try", path, path]));
    }
    add(&["--dev", "/dev", "--size", &SHARED_MEMORY.to_string(), "--tmpfs", "/dev/shm"]);
    add(&["--size", &SCRATCH_SIZE.to_string(), "--tmpfs", SCRATCH]);
    if let Some(folder) = programs {
        add(&["--ro-bind", &folder.to_string_lossy(), Programs::FOLDER]);
        add(&["--size", &Programs::STATE_SIZE.to_string(), "--tmpfs", Programs::STATE]);
    }
    add(&["--perms", "0555", "--ro-bind-data", "0", &guest, "--remount-ro", "/dev"]);
    add(&["--chdir", "/", &guest, DUPLEX_FLAG]);
    arguments
}

/// The sandbox's only user.
struct User {
    name: String,
    id: u32,
    home: String,
}

impl User {
    fn named(user: &str) -> Self {
        let (name, id) = match user.split(':').next().unwrap_or(user) {
            "root" | "0" => return Self { name: "root".into(), id: 0, home: "/root".into() },
            name => name.parse().map_or((name, ORDINARY_USER), |id| ("user", id)),
        };
        Self { name: name.into(), id, home: format!("/home/{name}") }
    }

    fn etc(&self) -> Vec<(WirePath, String)> {
        let Self { name, id, home } = self;
        vec![
            guest::hosts_file(),
            ("/etc/passwd".into(), format!("{name}:x:{id}:{id}::{home}:/bin/sh\n")),
            ("/etc/group".into(), format!("{name}:x:{id}:\n")),
            ("/etc/nsswitch.conf".into(), "passwd: files\ngroup: files\nhosts: files dns\n".into()),
        ]
    }
}

/// The `bwrap` outside the sandbox, which exits as the guest does.
#[derive(Clone)]
struct Process(Arc<Mutex<Child>>);

impl Process {
    async fn end(self) {
        let mut child = self.0.lock().await;
        if timeout(EXIT_TIMEOUT, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }
}

#[async_trait]
impl GuestProcess for Process {
    async fn diagnose(&self, disconnect: Disconnect) -> SandboxError {
        let mut child = self.0.lock().await;
        let (Disconnect::Closed, Ok(Ok(status))) = (disconnect, timeout(EXIT_TIMEOUT, child.wait()).await) else {
            return SandboxError::infrastructure("the sandbox stopped answering");
        };
        let mut printed = Vec::new();
        if let Some(stderr) = child.stderr.take() {
            let _ = timeout(EXIT_TIMEOUT, stderr.take(2000).read_to_end(&mut printed)).await;
        }
        SandboxError::infrastructure(
            format!("the sandbox ended ({status}) {}", String::from_utf8_lossy(&printed)).trim_end().to_owned(),
        )
    }
}
