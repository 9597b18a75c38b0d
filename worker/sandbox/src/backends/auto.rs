//! The `auto` runtime: native where that gives a sandbox all that Docker would, and else Docker.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::plan::{BuildOptions, SandboxSpec};
use evalq_core::trial::RunId;
use tokio::sync::OnceCell;

use super::docker::Docker;
use super::native::Native;
use super::teardown::Teardown;
use super::{Backend, ImageBackend, Started};
use crate::error::SandboxError;
use crate::resources::host::Resources;

pub struct Auto {
    native: Arc<Native>,
    docker: Arc<Docker>,
    /// Why Docker is chosen, if it is.
    choice: OnceCell<Option<String>>,
}

impl Auto {
    pub fn new(native: Arc<Native>, docker: Arc<Docker>) -> Self {
        Self { native, docker, choice: OnceCell::new() }
    }

    async fn why_docker(&self) -> Option<&String> {
        let choose = async || match tokio::join!(self.native.shortfalls(), self.docker.extra_isolation()) {
            (_, Some(isolation)) => Some(isolation),
            (Ok(shortfalls), _) => (!shortfalls.is_empty()).then(|| shortfalls.join("; ")),
            (Err(error), _) => Some(error.to_string()),
        };
        self.choice.get_or_init(choose).await.as_ref()
    }

    async fn chosen(&self) -> Arc<dyn ImageBackend> {
        if self.why_docker().await.is_some() { self.docker.clone() } else { self.native.clone() }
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
        self.chosen().await.start(run, spec, teardown).await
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
        self.chosen().await.pin(image).await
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
