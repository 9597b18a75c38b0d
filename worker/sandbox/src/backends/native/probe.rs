//! Finds what this host allows, by starting a container with no image.

use std::collections::BTreeMap;
use std::path::PathBuf;

use evalq_core::plan::{SandboxSpec, Service};
use evalq_core::policy::Policy;
use evalq_core::trial::RunId;
use tokio::sync::Mutex;

use super::container::Containers;
use super::shim::Shim;
use crate::backends::container::{Connection, ContainerPlan, Member};
use crate::backends::make_folder;
use crate::backends::teardown::TeardownQueue;
use crate::error::SandboxError;
use crate::resources::host;

/// Fails if no container starts at all. A process asks once for each folder.
pub async fn has_cgroups(shim: &Shim) -> Result<bool, SandboxError> {
    static KNOWN: Mutex<BTreeMap<PathBuf, bool>> = Mutex::const_new(BTreeMap::new());
    let mut known = KNOWN.lock().await;
    if let Some(&answer) = known.get(&shim.folder) {
        return Ok(answer);
    }
    let limited = start(shim, true).await;
    if let Err(error) = &limited {
        tracing::debug!(%error, "a container with cgroups did not start");
        start(shim, false).await?;
    }
    Ok(*known.entry(shim.folder.clone()).or_insert(limited.is_ok()))
}

async fn start(shim: &Shim, has_cgroups: bool) -> Result<(), SandboxError> {
    let empty = shim.folder.join("empty");
    make_folder(&empty).map_err(|error| SandboxError::cannot("make a folder", error))?;
    // A service needs no shell. A cgroup's share of CPU may not be more than its parent's.
    let member = Member::of("probe", Service { image: Some(String::new()), cpus: Some(0.5), ..Service::default() })?;
    let plan =
        ContainerPlan::new(member, &Default::default(), &SandboxSpec::default(), &Policy::default(), host::resources());
    // Nothing waits for its removal, which the shim finishes if this process ends first.
    let mut teardown = TeardownQueue::new().admit(None).await;
    let mut containers = Containers::new(shim, has_cgroups, &RunId("probe".into()), &mut teardown)?;
    containers.start(&plan, vec![empty], Connection::None, &mut teardown).await.map(drop)
}
