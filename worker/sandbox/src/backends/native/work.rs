//! The folders of sandboxes, and of layers on their way in or out of the cache.
//!
//! Whoever uses one holds a shared lock on it. So one that can be locked alone is left over, whatever process died.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use evalq_guest::shim::STATE;
use tokio::task::spawn_blocking;

use super::shim::Shim;
use crate::backends::random_name;
use crate::error::SandboxError;

const WORK: &str = "work";

pub struct WorkFolder {
    pub path: PathBuf,
    lock: File,
    shim: Shim,
}

impl WorkFolder {
    /// Its name starts with `purpose`.
    pub fn new(shim: &Shim, purpose: &str) -> Result<Self, SandboxError> {
        shim.programs()?;
        let all = shim.folder.join(WORK);
        let path = all.join(random_name(purpose));
        let make = || {
            fs::create_dir_all(&all)?;
            // Keeps a sweep from finding the folder before it is locked.
            let _making = File::open(&all).and_then(|all| all.lock_shared().map(|()| all))?;
            fs::create_dir(&path)?;
            File::open(&path).and_then(|lock| lock.lock_shared().map(|()| lock))
        };
        let lock =
            make().map_err(|error| SandboxError::cannot(&format!("make a folder in {}", all.display()), error))?;
        Ok(Self { path, lock, shim: shim.clone() })
    }

    /// If a shim still uses it, that one removes it.
    pub async fn remove(self) {
        let _ = spawn_blocking(|| self.remove_now()).await;
    }

    /// The same, blocking.
    pub fn remove_now(self) {
        let _ = self.lock.unlock();
        if self.lock.try_lock().is_ok() && self.path.exists() {
            remove(&self.shim, &[self.path]);
        }
    }
}

/// Removes the folders that nobody uses. `shim` is awaited only if there are any.
pub async fn sweep(folder: &Path, shim: impl Future<Output = Result<Shim, SandboxError>>) -> Result<(), SandboxError> {
    let left = match left_over(&folder.join(WORK)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        left => left.map_err(|error| SandboxError::cannot("look for left-over sandboxes", error))?,
    };
    if !left.is_empty() {
        let shim = shim.await?;
        let (folders, locks): (Vec<_>, Vec<_>) = left.into_iter().unzip();
        let _ = spawn_blocking(move || (remove(&shim, &folders), locks)).await;
    }
    Ok(())
}

fn left_over(all: &Path) -> io::Result<Vec<(PathBuf, File)>> {
    let _looking = File::open(all).and_then(|all| all.lock().map(|()| all))?;
    let lock_alone = |path: PathBuf| File::open(&path).ok().filter(|lock| lock.try_lock().is_ok()).map(|it| (path, it));
    Ok(fs::read_dir(all)?.flatten().filter_map(|entry| lock_alone(entry.path())).collect())
}

/// With one `rm`, which finishes even if this process ends.
fn remove(shim: &Shim, folders: &[PathBuf]) {
    let mut steps = Vec::new();
    // Only a shim that was killed leaves a container.
    for state in folders.iter().map(|folder| folder.join(STATE)) {
        for container in fs::read_dir(&state).into_iter().flatten().flatten() {
            let mut delete = shim.command("runc", None);
            delete.arg("--root").arg(&state).args(["delete", "--force"]).arg(container.file_name());
            steps.push(delete);
        }
    }
    let mut files = shim.command("rm", None);
    files.args(["-rf", "--"]).args(folders);
    for mut step in steps.into_iter().chain([files]) {
        let why = match step.output() {
            Ok(output) if output.status.success() => continue,
            Ok(output) => format!("{:.500}", String::from_utf8_lossy(&output.stderr)),
            Err(error) => error.to_string(),
        };
        tracing::warn!("cannot remove what a sandbox left: {}", why.trim());
    }
}
