//! The ways to start a sandbox's guests. A new one is a module here, and a line in `Sandboxes::new`.

pub mod auto;
pub mod bubblewrap;
pub mod container;
mod credentials;
pub mod docker;
mod image;
pub mod kubernetes;
pub mod native;
pub mod programs;
mod registry;
pub mod teardown;

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::plan::{BuildOptions, SandboxSpec};
use evalq_core::trial::RunId;
use evalq_guest::protocol::Launch;

use self::teardown::Teardown;
use crate::error::SandboxError;
use crate::guest::Guest;
use crate::resources::host::Resources;

/// The main container's name among its services.
pub const MAIN: &str = "main";

#[async_trait]
pub trait Backend: Send + Sync {
    /// Of the machine that its sandboxes run on.
    async fn resources(&self) -> Result<Resources, SandboxError>;

    /// Starts a guest in the main container and in each service, and runs nothing in them. Whatever it creates must be
    /// in `teardown`, even if the future is dropped.
    async fn start(
        self: Arc<Self>,
        run: &RunId,
        spec: &SandboxSpec,
        teardown: Teardown,
    ) -> Result<Started, SandboxError>;
}

/// A backend for sandboxes that have an image.
#[async_trait]
pub trait ImageBackend: Backend {
    /// Whether it can be reached. Gives its name, with what the operator should know.
    async fn check(&self) -> Result<String, SandboxError>;

    /// Refuses a spec that it could never start. That may still hold templates.
    async fn check_spec(&self, _: &SandboxSpec) -> Result<(), SandboxError> {
        Ok(())
    }

    async fn pin(&self, image: &str) -> Result<String, SandboxError>;

    async fn build(
        &self,
        hash: &str,
        context: &Path,
        options: &BuildOptions,
        timeout: Option<Duration>,
    ) -> Result<String, SandboxError>;

    /// Removes what dead workers have left.
    async fn sweep(&self) -> Result<(), SandboxError>;

    /// Waits until what it has started for its own use is gone.
    async fn drain(&self) {}
}

pub struct Started {
    pub main: Guest,
    /// The main image's, if the spec asks for it.
    pub image_check: Option<Probe>,
    pub services: HashMap<String, StartedService>,
    /// The limits that this host cannot enforce.
    pub warnings: Vec<String>,
    /// If so, the guest has no cgroup of its own in which to see that the host has killed a process.
    pub in_worker_cgroup: bool,
    /// Last, so that the channels close before it runs.
    pub teardown: Teardown,
}

pub struct StartedService {
    pub guest: Arc<Guest>,
    /// What the service runs, with the gaps filled from its image.
    pub program: Vec<String>,
    /// Its image's, if the spec asks for it.
    pub image_check: Option<Probe>,
}

/// A health check.
#[derive(Clone)]
pub struct Probe {
    pub launch: Launch,
    /// How long to go on trying.
    pub seconds: Option<f64>,
}

/// Makes a folder that a sandbox sees, with the usual mode whatever the worker's umask is.
fn make_folder(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o755))
}

fn random_name(prefix: &str) -> String {
    format!("{prefix}-{:016x}", rand::random::<u64>())
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, SandboxError> + Send + 'static,
) -> Result<T, SandboxError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| SandboxError::cannot("work on files", error))?
}
