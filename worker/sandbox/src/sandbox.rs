//! A running sandbox: what a trial can do with it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use evalq_guest::protocol::{Exit, HOST_OUT_OF_MEMORY, Output, Request, SCRATCH};
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::backends::teardown::Teardown;
use crate::backends::{MAIN, Probe, Started, StartedService};
use crate::command::Command;
use crate::error::SandboxError;
use crate::guest::archive::{Content, Snapshot, replay_snapshot};
use crate::guest::{Guest, proxy};
use crate::network::Filtered;
use crate::resources::cpu::{CpuMonitor, CpuWait, Expiry, MAX_SLOWDOWN};
use crate::resources::host;
use crate::resources::limits::Limits;
use crate::secrets::Secrets;
use crate::setuid;

/// A service's program, which runs for as long as this is held.
pub type Daemon = AbortOnDropHandle<Result<Output, SandboxError>>;

/// Dropping it ends it, in the background. Its methods may run at the same time.
pub struct Sandbox {
    main: Guest,
    pub(crate) image_check: Option<Probe>,
    pub(crate) services: HashMap<String, StartedService>,
    pub(crate) daemons: Vec<Daemon>,
    /// Set once the infrastructure has ended a service's program.
    pub(crate) lost_service: Arc<OnceLock<SandboxError>>,
    pub(crate) network: Option<Filtered>,
    warnings: Vec<String>,
    /// A setuid program that a Harbor task may count on, and that the policy keeps from working.
    pub(crate) withheld_setuid: Option<String>,
    pub secrets: Secrets,
    /// The count at the start, if the sandbox is in the worker's own cgroup.
    worker_oom_kills: Option<u64>,
    pub(crate) cpu: CpuMonitor,
    limits: Limits,
    interruption: Mutex<CancellationToken>,
    acting_user: Mutex<Option<String>>,
    /// Last, so that the channels close before it runs. The lock only makes it `Sync`.
    _teardown: Mutex<Teardown>,
}

impl Sandbox {
    pub(crate) fn new(started: Started, limits: Limits, cpu: CpuMonitor, secrets: Secrets) -> Self {
        let Started { main, image_check, services, warnings, in_worker_cgroup, teardown } = started;
        Self {
            main,
            image_check,
            services,
            daemons: Vec::new(),
            lost_service: Arc::default(),
            network: None,
            warnings,
            withheld_setuid: None,
            secrets,
            worker_oom_kills: in_worker_cgroup.then(host::oom_kills),
            cpu,
            limits,
            interruption: Mutex::default(),
            acting_user: Mutex::default(),
            _teardown: Mutex::new(teardown),
        }
    }

    /// The limits that this host cannot enforce.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn cpu_wait(&self) -> CpuWait {
        self.cpu.wait.clone()
    }

    /// From now on, what names no user in the main container is this one's. `None` is the sandbox's own again.
    pub fn act_as(&self, user: Option<String>) {
        *self.acting_user.lock() = user;
    }

    fn user_in(&self, service: Option<&str>, named: Option<String>) -> Option<String> {
        named.or_else(|| self.acting_user.lock().clone().filter(|_| service.is_none_or(|name| name == MAIN)))
    }

    /// Dropping the future kills the command's process group. The timeout leaves out [`Sandbox::cpu_wait`], and time in
    /// which evalq was stopped.
    pub async fn exec(&self, mut command: Command) -> Result<Output, SandboxError> {
        command.user = self.user_in(command.service.as_deref(), command.user);
        setuid::check(self, command.user.as_deref())?;
        let guest = self.guest(command.service.as_deref())?;
        let (timeout, interruption) = (command.timeout, self.interruption.lock().clone());
        let Some(timer) = interruption.run_until_cancelled(self.cpu.timer(timeout)).await else {
            return Ok(Output::silent(Exit::TimedOut));
        };
        let mut expiry = None;
        let stop = async { expiry = interruption.run_until_cancelled(timer.expired(&self.guests())).await };
        let output = guest.run(command.into(), stop).await?;
        if let Some(error) = self.lost_service.get() {
            return Err(error.clone());
        }
        if self.worker_oom_kills.is_some_and(|at_start| host::oom_kills() > at_start) {
            return Err(SandboxError::infrastructure(HOST_OUT_OF_MEMORY));
        }
        if expiry == Some(Expiry::Starved) && output.exit == Exit::TimedOut {
            let why = format!("a command was waiting for CPU after {MAX_SLOWDOWN} times its timeout of {timeout:?}");
            return Err(SandboxError::infrastructure(format!("the host is overloaded: {why}")));
        }
        Ok(self.secrets.hide_in(output))
    }

    /// Makes every running [`Sandbox::exec`] time out now. Later ones run as usual.
    pub async fn interrupt(&self) {
        std::mem::take(&mut *self.interruption.lock()).cancel();
    }

    /// Replaces whatever is at `path`, which is under the working folder if it is relative.
    /// Follows the image's own links on the way there, and replaces any other.
    pub async fn put(&self, service: Option<&str>, path: &str, content: Content) -> Result<(), SandboxError> {
        self.put_as(None, service, path, content).await
    }

    /// The same, for an owner other than the sandbox's user.
    pub async fn put_as(
        &self,
        user: Option<&str>,
        service: Option<&str>,
        path: &str,
        content: Content,
    ) -> Result<(), SandboxError> {
        let guest = self.guest(service)?;
        // Additions replace no folder, so they may go to `/` too.
        let adds = matches!(content, Content::Additions(_));
        let destination = if adds { guest.absolute(path) } else { guest.destination(path)? };
        let request = Request::Unpack(None, self.user_in(service, user.map(String::from)));
        guest.unpack(request, SandboxError::Refused, move |out| content.write(&destination, out)).await
    }

    pub fn workdir(&self) -> String {
        self.main.absolute(".").to_string_lossy().into()
    }

    /// Whether `inner` is `folder` or lies in it. Relative paths start at the working folder.
    pub fn is_within(&self, inner: &str, folder: &str) -> bool {
        self.main.absolute(inner).starts_with(self.main.absolute(folder))
    }

    /// Gives a command an empty folder at `path`, and says where to read what it leaves there.
    ///
    /// If other processes are alive, the folder is elsewhere, under a random name, and `path` is a link that only the
    /// command can follow, with those of its children that keep its user. A command that had such a folder before gets
    /// one in any case.
    pub async fn make_output_folder(&self, command: &mut Command, path: &str) -> Result<String, SandboxError> {
        let (service, mut folder) = (command.service.as_deref(), path.to_owned());
        let guest = self.guest(service)?;
        if command.private_folder.is_some() || guest.has_background().await? {
            folder = format!("{SCRATCH}/{:x}", rand::random::<u128>());
            command.private_folder = Some((guest.destination(path)?, folder.clone().into()));
        }
        self.put(service, &folder, Content::WorldWritableFolder).await?;
        Ok(folder)
    }

    /// The first `max` bytes of a regular file. `None` if it is missing, is anything else, or is behind a new link.
    pub async fn read(&self, service: Option<&str>, path: &str, max: usize) -> Result<Option<Vec<u8>>, SandboxError> {
        self.guest(service)?.read(path, max).await
    }

    /// Whether any process is alive, which is always so with services.
    pub async fn has_background(&self) -> Result<bool, SandboxError> {
        Ok(!self.services.is_empty() || self.main.has_background().await?)
    }

    /// Covers the main container only.
    pub async fn snapshot(&self) -> Result<Snapshot, SandboxError> {
        let snapshot = self.main.snapshot(self.limits.snapshot()).await?;
        Ok(Snapshot { exact: snapshot.exact && self.services.is_empty(), ..snapshot })
    }

    /// Applies a snapshot to a fresh sandbox of the same spec. With `only`, just those paths become as the snapshot
    /// has them, less any link that leads somewhere else than into them or to one of the image's programs.
    pub async fn restore(&self, snapshot: &Path, only: Option<&[String]>) -> Result<(), SandboxError> {
        let only = only.map(|paths| paths.iter().map(|path| self.main.absolute(path).into()).collect());
        let snapshot = snapshot.to_owned();
        self.main
            .unpack(Request::Unpack(only, None), SandboxError::Broken, move |out| replay_snapshot(&snapshot, out))
            .await
    }

    /// Opens a localhost port inside, whose connections come out here. It needs no network.
    pub async fn listen(&self) -> Result<(u16, mpsc::Receiver<DuplexStream>), SandboxError> {
        let port = self.main.listen().await?;
        let (sender, connections) = mpsc::channel(1);
        tokio::spawn(proxy::accept(self.main.caller(), port, sender));
        Ok((port as u16, connections))
    }

    pub(crate) fn guests(&self) -> Vec<&Guest> {
        self.services.values().map(|service| &*service.guest).chain([&self.main]).collect()
    }

    pub(crate) fn guest(&self, service: Option<&str>) -> Result<&Guest, SandboxError> {
        let name = service.unwrap_or(MAIN);
        match self.services.get(name) {
            Some(service) => Ok(&service.guest),
            None if name == MAIN => Ok(&self.main),
            None => Err(SandboxError::Refused(format!("the sandbox has no service `{name}`"))),
        }
    }
}
