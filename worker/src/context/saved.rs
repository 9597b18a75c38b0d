//! Starts a trial's sandbox again from its saved files, with no engine, for a person to look into.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_core::files::{Blob, asset_name};
use evalq_core::plan::{BuildOptions, SandboxSpec};
use evalq_core::sample::TaskState;
use evalq_core::saved_sandbox::SavedSandbox;
use evalq_core::trial::RunId;
use evalq_evalfile::template::Templates;
use parking_lot::Mutex;
use tempfile::TempPath;

use super::log::EventLog;
use super::workspace::Workspace;
use super::{Asset, Clock, Provisioner, SandboxHost, TrialError};
use crate::sandboxes::{Sandbox, Sandboxes};

/// Fetches what a [`SavedSandbox`] only names.
#[async_trait]
pub trait Blobs: Send + Sync {
    async fn asset(&self, blob: &Blob) -> anyhow::Result<TempPath>;
    async fn snapshot(&self, blob: &Blob) -> anyhow::Result<TempPath>;
}

struct Local<'a> {
    saved: &'a SavedSandbox,
    sandboxes: &'a Sandboxes,
    blobs: &'a dyn Blobs,
    passed: &'a [String],
    /// A volume's content is read after its asset has been let go.
    fetched: Mutex<Vec<Arc<Asset>>>,
}

/// Of the variables that the eval reads, only the `passed` ones get this process's values. The others are empty.
pub async fn reopen(
    saved: &SavedSandbox,
    sandboxes: &Sandboxes,
    blobs: &dyn Blobs,
    passed: &[String],
) -> Result<Sandbox, TrialError> {
    let state = TaskState::new(saved.sample.clone(), saved.epoch, saved.params.clone());
    let provisioner = Provisioner {
        runtime: &Local { saved, sandboxes, blobs, passed, fetched: Mutex::default() },
        templates: &Templates::default(),
        clock: &Clock::new(0.0, 0.0, 0.0),
        log: &EventLog::new(state.clone(), 0),
        spec: &saved.spec,
        state: &state,
    };
    let sandbox =
        Workspace::new(saved.files.clone()).at_origin(provisioner.runtime).await?.restore(&provisioner).await?;
    sandbox.act_as(saved.user.clone());
    Ok(sandbox)
}

#[async_trait]
impl SandboxHost for Local<'_> {
    fn variable(&self, name: &str) -> Result<Option<String>, TrialError> {
        match self.passed.iter().any(|passed| passed == name) {
            true => Ok(self.sandboxes.variable(name)?),
            false => Ok(Some(String::new())),
        }
    }

    async fn check_sandbox(&self, spec: &SandboxSpec) -> Result<(), TrialError> {
        Ok(self.sandboxes.check_spec(spec).await?)
    }

    async fn start_sandbox(&self, spec: &SandboxSpec) -> Result<Sandbox, TrialError> {
        Ok(self.sandboxes.start(&RunId::random(), spec).await?)
    }

    async fn image(&self, name: &str) -> Result<String, TrialError> {
        Ok(self.sandboxes.pin(self.saved.images.get(name).map_or(name, String::as_str)).await?)
    }

    async fn built_image(
        &self,
        folder: &str,
        options: &BuildOptions,
        timeout: Option<Duration>,
    ) -> Result<String, TrialError> {
        let context = self.asset(folder).await?;
        Ok(self.sandboxes.build(&context.hash, &context.file, options, timeout).await?)
    }

    async fn asset(&self, path: &str) -> Result<Arc<Asset>, TrialError> {
        let stored = self.saved.assets.get(&asset_name(path));
        let stored = stored.ok_or_else(|| TrialError::permanent(format!("`{path}` was not sent with the eval")))?;
        let file = self.blobs.asset(&stored.blob).await.map_err(TrialError::Transient)?;
        let asset = Arc::new(Asset { kind: stored.kind, hash: stored.blob.hash.clone(), file });
        self.fetched.lock().push(asset.clone());
        Ok(asset)
    }

    async fn load_snapshot(&self, blob: &Blob) -> Result<TempPath, TrialError> {
        self.blobs.snapshot(blob).await.map_err(TrialError::Transient)
    }
}
