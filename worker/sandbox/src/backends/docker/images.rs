//! Finds, pulls and builds images.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bollard::errors::Error;
use bollard::query_parameters::{CreateImageOptions, InspectImageOptions};
use evalq_core::awake::timeout;
use evalq_core::plan::BuildOptions;
use evalq_core::policy::registry_of;
use futures::TryStreamExt;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{Docker, status, unreachable};
use crate::backends::credentials;
use crate::backends::image::{self, BUILD_REPOSITORY, Fetches, Image, PULL_IDLE_TIMEOUT, repository};
use crate::error::SandboxError;

const DEFAULT_BUILD_TIMEOUT: Duration = Duration::from_secs(1800);
const PROGRESS_PERIOD: Duration = Duration::from_secs(5);
/// Docker passes on these answers of a registry as its own 500.
const REFUSED_PULLS: [&str; 4] = ["manifest unknown", "no basic auth credentials", "unauthorized", "denied: "];

#[derive(Default)]
pub struct Images {
    /// Only by names that cannot come to mean another image.
    known: Mutex<HashMap<String, Arc<Image>>>,
    fetches: Fetches,
}

impl Images {
    /// For an image that may have been removed from the host.
    pub fn forget(&self, id: &str) {
        self.known.lock().retain(|_, image| image.id != id);
    }
}

impl Docker {
    /// `None` also on a host that has no Docker.
    pub async fn find_if_running(&self, name: &str) -> Result<Option<Arc<Image>>, SandboxError> {
        if self.client().await.is_ok() { self.find(name).await } else { Ok(None) }
    }

    pub async fn image(&self, name: &str) -> Result<Arc<Image>, SandboxError> {
        self.find_or(name, self.pull(name, false)).await
    }

    /// One that a build reads, which may come from any registry.
    pub(super) async fn base_image(&self, name: &str) -> Result<Arc<Image>, SandboxError> {
        self.find_or(name, self.pull(name, true)).await
    }

    pub(super) async fn built_image(
        &self,
        hash: &str,
        context: &Path,
        options: &BuildOptions,
        limit: Option<Duration>,
    ) -> Result<String, SandboxError> {
        // Never the context's own hash, under which an earlier evalq kept what the classic builder had made.
        let hash = hex::encode(Sha256::digest(serde_json::json!([hash, options]).to_string()));
        let (name, limit) = (format!("{BUILD_REPOSITORY}:{hash}"), limit.unwrap_or(DEFAULT_BUILD_TIMEOUT));
        let too_slow = || SandboxError::Refused(format!("the build took more than {} s", limit.as_secs_f64()));
        let build = async { timeout(limit, self.run_build(&name, context, options)).await.ok_or_else(too_slow)? };
        self.find_or(&name, Box::pin(build)).await?;
        Ok(name)
    }

    async fn find_or(
        &self,
        name: &str,
        fetch: impl Future<Output = Result<(), SandboxError>>,
    ) -> Result<Arc<Image>, SandboxError> {
        let vanished = || SandboxError::infrastructure(format!("the image {name} vanished as it arrived"));
        let fetch = async {
            fetch.await?;
            self.find(name).await?.ok_or_else(vanished)
        };
        self.images.fetches.find_or(name, || self.find(name), fetch).await
    }

    async fn find(&self, name: &str) -> Result<Option<Arc<Image>>, SandboxError> {
        if let Some(image) = self.images.known.lock().get(name) {
            return Ok(Some(image.clone()));
        }
        image::check_name(name)?;
        let found = match self.client().await?.inspect_image(name, None::<InspectImageOptions>).await {
            Ok(found) => found,
            Err(error) if status(&error) == Some(404) => return Ok(None),
            Err(error) if status(&error) == Some(400) => {
                return Err(SandboxError::Refused(format!("image {name}: {error}")));
            }
            Err(error) => return Err(unreachable(error)),
        };
        let (id, config) = (found.id.unwrap_or_else(|| name.into()), found.config.unwrap_or_default());
        let layers = found.root_fs.and_then(|root| root.layers).unwrap_or_default();
        let (digests, bytes) = (found.repo_digests.unwrap_or_default(), found.size.and_then(|it| it.try_into().ok()));
        let image = Arc::new(Image { id, config, digests, layers, bytes });
        if image::is_fixed(name) || repository(name) == BUILD_REPOSITORY {
            self.images.known.lock().insert(name.into(), image.clone());
        }
        Ok(Some(image))
    }

    async fn pull(&self, name: &str, is_for_build: bool) -> Result<(), SandboxError> {
        let missing = |why: &str| image::missing(name, why);
        image::check_has_registry(name)?;
        let (login, no_login) = match self.policy.may_pull(name) {
            Ok(()) => credentials::find_login(registry_of(name)).await,
            // The worker's logins are only for the registries that the policy lists.
            Err(_) if is_for_build => Default::default(),
            Err(why) => return Err(missing(&why)),
        };
        // With no tag, Docker would pull every tag.
        let tag = (repository(name) == name).then(|| "latest".into());
        let options = CreateImageOptions { from_image: Some(name.into()), tag, ..Default::default() };
        let mut updates = self.client().await?.create_image(Some(options), None, login);
        let failed = |error: Error| {
            let is_final = REFUSED_PULLS.iter().any(|words| error.to_string().contains(words));
            if is_final || matches!(status(&error), Some(400 | 401 | 403 | 404)) {
                missing(&format!("cannot be pulled{no_login}: {error}"))
            } else {
                SandboxError::cannot(&format!("pull {name}, which is not on this host"), error)
            }
        };

        tracing::info!("pulling {name}");
        let (mut layers, mut reported) = (HashMap::new(), Instant::now());
        let stalled = || SandboxError::infrastructure(format!("the pull of {name} has stalled"));
        while let Some(update) =
            timeout(PULL_IDLE_TIMEOUT, updates.try_next()).await.ok_or_else(stalled)?.map_err(failed)?
        {
            if let (Some("Downloading"), Some(progress)) = (update.status.as_deref(), update.progress_detail) {
                layers.insert(update.id, (progress.current.unwrap_or(0), progress.total.unwrap_or(0)));
            }
            if reported.elapsed() > PROGRESS_PERIOD {
                let (done, total) = layers.values().fold((0, 0), |sum, layer| (sum.0 + layer.0, sum.1 + layer.1));
                tracing::info!("pulling {name}: {} of {} MB", done / 1_000_000, total / 1_000_000);
                reported = Instant::now();
            }
        }
        Ok(())
    }
}
