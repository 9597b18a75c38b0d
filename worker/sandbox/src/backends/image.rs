//! An image, its names, and the rule that however many trials ask for one at once, a host fetches it once.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bollard::models::ImageConfig;
use evalq_core::hash::short_hash;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::error::SandboxError;

pub const BUILD_REPOSITORY: &str = "evalq-build";
pub const PULL_IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// A failed pull or build stands for this long, so that the trials queued behind it do not each repeat it.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(60);
const LOCK_POLL: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub struct Image {
    pub id: String,
    pub config: ImageConfig,
    /// Its names by digest, each with a repository.
    pub digests: Vec<String>,
    /// The digest of each layer's tar, the lowest first.
    pub layers: Vec<String>,
    /// Of its files. A registry does not tell this.
    #[serde(skip)]
    pub bytes: Option<u64>,
}

impl Image {
    /// Its digest in the repository of `name`, else its id.
    pub fn pinned_name(&self, name: &str) -> String {
        let is_same_repository = |digest: &&String| short_name(repository(digest)) == short_name(repository(name));
        self.digests.iter().find(is_same_repository).unwrap_or(&self.id).clone()
    }
}

pub fn check_name(name: &str) -> Result<(), SandboxError> {
    let is_name_character = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    if name.split('/').any(|part| !part.starts_with(char::is_alphanumeric)) || !name.chars().all(is_name_character) {
        return Err(SandboxError::Refused(format!("`{name}` is not the name of an image")));
    }
    Ok(())
}

/// Whether the name is a digest or an id, and so cannot come to mean another image.
pub fn is_fixed(name: &str) -> bool {
    name.starts_with("sha256:") || name.contains('@')
}

pub fn missing(name: &str, why: &str) -> SandboxError {
    SandboxError::Refused(format!("the image {name} is not on this host, and {why}"))
}

pub fn check_has_registry(name: &str) -> Result<(), SandboxError> {
    let is_local = name.starts_with("sha256:") || repository(name) == BUILD_REPOSITORY;
    if is_local { Err(missing(name, "comes from no registry")) } else { Ok(()) }
}

/// An image's name without its tag or digest.
pub fn repository(name: &str) -> &str {
    let name = name.split('@').next().unwrap_or(name);
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(repository, _)| repository)
}

/// Docker reports its own hub's repositories in short: `docker.io/library/debian` is `debian`.
pub fn short_name(repository: &str) -> &str {
    let hubs = ["docker.io/", "index.docker.io/"];
    let name = hubs.iter().find_map(|hub| repository.strip_prefix(hub)).unwrap_or(repository);
    name.strip_prefix("library/").filter(|name| !name.contains('/')).unwrap_or(name)
}

/// Held while an image is fetched. It keeps the last refusal, and when that was.
type FetchLock = Arc<tokio::sync::Mutex<Option<(Instant, SandboxError)>>>;

#[derive(Default)]
pub struct Fetches(Mutex<HashMap<String, FetchLock>>);

impl Fetches {
    /// Runs `fetch` unless `find` has the thing that `key` names, or has it after another's fetch.
    pub async fn find_or<T, Found: Future<Output = Result<Option<T>, SandboxError>>>(
        &self,
        key: &str,
        find: impl Fn() -> Found,
        fetch: impl Future<Output = Result<T, SandboxError>>,
    ) -> Result<T, SandboxError> {
        if let Some(found) = find().await? {
            return Ok(found);
        }
        let lock = self.0.lock().entry(key.into()).or_default().clone();
        let mut last_refusal = lock.lock().await;
        let _host_lock = lock_on_host(&lock_file(key)).await;
        if let Some(found) = find().await? {
            return Ok(found);
        }
        if let Some((_, refusal)) = last_refusal.as_ref().filter(|(at, _)| at.elapsed() < REFUSAL_LIFETIME) {
            return Err(refusal.clone());
        }
        fetch.await.inspect_err(|error| {
            *last_refusal = matches!(error, SandboxError::Refused(_)).then(|| (Instant::now(), error.clone()));
        })
    }
}

fn lock_file(key: &str) -> PathBuf {
    let (user, key) = (rustix::process::geteuid().as_raw(), short_hash(key));
    std::env::temp_dir().join(format!("evalq-{user}-image-{key}.lock"))
}

/// Waits for this user's other evalqs on the host. With no lock to be had, the work is only done twice.
pub async fn lock_on_host(path: &Path) -> Option<File> {
    let file = File::options().create(true).append(true).open(path).ok()?;
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        sleep(LOCK_POLL).await;
    }
    Some(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_reduced_to_the_repository_that_its_digest_has() {
        for (name, reported) in [
            ("docker.io/library/debian:12", "debian"),
            ("library/debian@sha256:00", "debian"),
            ("index.docker.io/team/app", "team/app"),
            ("localhost:5000/library/app:1@sha256:00", "localhost:5000/library/app"),
        ] {
            assert_eq!(short_name(repository(name)), reported);
        }
    }
}
