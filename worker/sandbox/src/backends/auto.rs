//! The `auto` runtime: native where that gives a sandbox all that Docker would, and else Docker.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::plan::{BuildOptions, SandboxSpec};
use evalq_core::trial::RunId;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::docker::Docker;
use super::native::{Native, TOO_LARGE};
use super::teardown::Teardown;
use super::{Backend, ImageBackend, Started};
use crate::error::SandboxError;
use crate::resources::host::Resources;

pub struct Auto {
    native: Arc<Native>,
    docker: Arc<Docker>,
    /// Why Docker is chosen, if it is.
    choice: OnceCell<Option<String>>,
    /// By an image's name: whether it is left to Docker, since the native runtime's cache cannot hold it.
    too_large: Mutex<HashMap<String, bool>>,
}

impl Auto {
    pub fn new(native: Arc<Native>, docker: Arc<Docker>) -> Self {
        Self { native, docker, choice: OnceCell::new(), too_large: Mutex::default() }
    }

    async fn why_docker(&self) -> Option<&String> {
        let choose = async || match tokio::join!(self.native.missing_features(), self.docker.extra_isolation()) {
            (_, Some(isolation)) => Some(isolation),
            (Ok(missing_features), _) => (!missing_features.is_empty()).then(|| missing_features.join("; ")),
            (Err(error), _) => Some(error.to_string()),
        };
        self.choice.get_or_init(choose).await.as_ref()
    }

    async fn chosen(&self) -> Arc<dyn ImageBackend> {
        if self.why_docker().await.is_some() { self.docker.clone() } else { self.native.clone() }
    }

    async fn needs_docker(&self, spec: &SandboxSpec) -> Result<bool, SandboxError> {
        if self.why_docker().await.is_some() {
            return Ok(true);
        }
        for image in spec.image.iter().chain(spec.services.values().flat_map(|service| &service.image)) {
            if !self.too_large.lock().contains_key(image) {
                self.pin(image).await?;
            }
            if self.is_too_large(image) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_too_large(&self, image: &str) -> bool {
        self.too_large.lock().get(image) == Some(&true)
    }
}

#[async_trait]
impl Backend for Auto {
    async fn resources(&self) -> Result<Resources, SandboxError> {
        self.chosen().await.resources().await
    }

    async fn start(
        self: Arc<Self>,
        run: &RunId,
        spec: &SandboxSpec,
        teardown: Teardown,
    ) -> Result<Started, SandboxError> {
        match self.needs_docker(spec).await? {
            true => self.docker.clone().start(run, spec, teardown).await,
            false => self.native.clone().start(run, spec, teardown).await,
        }
    }
}

#[async_trait]
impl ImageBackend for Auto {
    async fn check(&self) -> Result<String, SandboxError> {
        let checked = self.chosen().await.check().await;
        let Some(why) = self.why_docker().await else { return checked };
        let note = format!("`sandbox_runtime = \"native\"` needs no Docker, and was not chosen: {why}");
        match checked {
            Ok(runtime) => Ok(format!("{runtime}. {note}")),
            Err(error) => Err(SandboxError::infrastructure(format!("{error}. {note}"))),
        }
    }

    async fn pin(&self, image: &str) -> Result<String, SandboxError> {
        if self.why_docker().await.is_some() || self.is_too_large(image) {
            return self.docker.pin(image).await;
        }
        let (pinned, is_too_large) = match self.native.pin(image).await {
            Err(SandboxError::Refused(why)) if why.contains(TOO_LARGE) && self.docker.check().await.is_ok() => {
                tracing::info!("{image} runs in Docker, since {TOO_LARGE}");
                (self.docker.pin(image).await?, true)
            }
            pinned => (pinned?, false),
        };
        self.too_large.lock().extend([(image.into(), is_too_large), (pinned.clone(), is_too_large)]);
        Ok(pinned)
    }

    async fn build(
        &self,
        hash: &str,
        context: &Path,
        options: &BuildOptions,
        timeout: Option<Duration>,
    ) -> Result<String, SandboxError> {
        self.chosen().await.build(hash, context, options, timeout).await
    }

    /// Both, since an earlier evalq may have chosen otherwise. A run with no sandbox then makes no choice.
    async fn sweep(&self) -> Result<(), SandboxError> {
        let (native, docker) = tokio::join!(self.native.sweep(), self.docker.sweep());
        native.and(docker)
    }
}
