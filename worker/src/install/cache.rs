//! The folder of installed agents. An entry appears whole, by a rename, and then never changes.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context as _;
use evalq_core::blocking::blocking;
use evalq_core::plan::Programs;
use evalq_evalfile::settings::user_folder;

use super::InstallError;

/// In each entry: a hash of what was installed.
const DIGEST_FILE: &str = ".evalq-digest";
const LOCK_POLL: Duration = Duration::from_millis(100);

pub struct Cache(PathBuf);

impl Cache {
    pub fn of_user() -> Result<Self, InstallError> {
        let folder = user_folder("XDG_CACHE_HOME", ".cache").context("there is no home folder; set XDG_CACHE_HOME")?;
        Ok(Self(folder.join("agents")))
    }

    pub fn get(&self, name: &str) -> Option<Programs> {
        let folder = self.0.join(name);
        Some(Programs { digest: fs::read_to_string(folder.join(DIGEST_FILE)).ok()?, folder })
    }

    /// `fill` gets an empty folder, and gives a hash of what it put there. One process at a time calls it.
    pub async fn get_or_fill<F: Future<Output = Result<String, InstallError>>>(
        &self,
        name: &str,
        fill: impl FnOnce(PathBuf) -> F,
    ) -> Result<Programs, InstallError> {
        let folder = self.0.join(name);
        if let Some(found) = self.get(name) {
            return Ok(found);
        }
        let work = self.0.join(".partial").join(name);
        let unwritable = || format!("cannot write in {}; XDG_CACHE_HOME can name another place", self.0.display());
        let _lock = lock(&self.0.join(".locks"), name).await.with_context(unwritable)?;
        if let Some(found) = self.get(name) {
            return Ok(found);
        }
        // What a killed process left. Its children may still write there, so each attempt has a new name.
        let _ = tokio::fs::remove_dir_all(&work).await;
        let _ = tokio::fs::remove_dir_all(&folder).await;
        let partial = fs::create_dir_all(&work).and_then(|()| tempfile::tempdir_in(&work)).with_context(unwritable)?;
        tracing::info!("installing {name} in {}", self.0.display());
        let digest = fill(partial.path().into()).await?;
        fs::write(partial.path().join(DIGEST_FILE), &digest)?;
        let programs = Programs { folder: folder.clone(), digest };
        blocking(move || {
            make_readable(partial.path())?;
            // Or a power cut could leave the entry with empty files.
            #[cfg(target_os = "linux")]
            rustix::fs::syncfs(File::open(partial.path())?)?;
            fs::rename(partial.path(), folder)
        })
        .await?;
        Ok(programs)
    }
}

/// The kernel frees it when its holder dies.
async fn lock(folder: &Path, name: &str) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let file = File::create(folder.join(name))?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL).await,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

/// By every user of a sandbox, whatever the umask.
pub fn make_readable(path: &Path) -> io::Result<()> {
    let about = fs::symlink_metadata(path)?;
    if !about.is_symlink() {
        let is_executable = about.is_dir() || about.permissions().mode() & 0o111 != 0;
        fs::set_permissions(path, Permissions::from_mode(if is_executable { 0o755 } else { 0o644 }))?;
    }
    if about.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| make_readable(&entry?.path()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[tokio::test]
    async fn an_entry_is_filled_once_and_never_seen_half_done() {
        let home = tempfile::tempdir().unwrap();
        let (cache, fills) = (Cache(home.path().into()), &AtomicU32::new(0));
        let broken = cache.get_or_fill("a", |folder: PathBuf| async move {
            fs::write(folder.join("half"), "")?;
            Err(InstallError::Refused("no".into()))
        });
        assert!(broken.await.is_err() && !home.path().join("a").exists());

        let get = || {
            cache.get_or_fill("a", |folder: PathBuf| async move {
                fills.fetch_add(1, Ordering::Relaxed);
                tokio::fs::write(folder.join("whole"), "").await?;
                Ok("digest".into())
            })
        };
        for programs in futures::future::try_join_all([get(), get(), get()]).await.unwrap() {
            assert!(programs.folder.join("whole").exists() && !programs.folder.join("half").exists());
            assert_eq!(programs.digest, "digest");
        }
        assert_eq!(fills.load(Ordering::Relaxed), 1);
    }
}
