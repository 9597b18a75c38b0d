//! Keeps the guest's program in ConfigMaps, which every pod mounts as one folder. So no image of evalq's is needed.
//!
//! The guest is too large for one. The folder has it in parts, and a loader under its name that joins them.

use std::sync::LazyLock;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evalq_core::hash::short_hash;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::api::{Api, ApiError, Kind};
use super::manifest::NAME_LABEL;
use crate::error::SandboxError;
use crate::guest;

static LOADER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/loader"));
/// A ConfigMap holds 1 MiB.
const PART_BYTES: usize = 1_000_000;
/// For how long the ConfigMaps are taken to be still there.
const RECHECK_PERIOD: Duration = Duration::from_secs(30);

struct File {
    config_map: String,
    name: String,
    content: &'static [u8],
}

static FILES: LazyLock<Vec<File>> = LazyLock::new(|| {
    let parts = guest::program().unwrap_or_default().chunks(PART_BYTES).enumerate();
    let file = |(name, content): (String, &'static [u8])| {
        let hash = short_hash(content);
        File { config_map: format!("evalq-guest-{name}-{hash}"), name, content }
    };
    parts.map(|(index, part)| (index.to_string(), part)).chain([("guest".into(), LOADER)]).map(file).collect()
});

/// The source of a volume.
pub fn projection() -> Value {
    let sources = FILES.iter().map(|file| json!({"configMap": {"name": file.config_map}}));
    json!({"sources": Vec::from_iter(sources), "defaultMode": 0o555})
}

/// When they were last seen.
#[derive(Default)]
pub struct GuestFiles(Mutex<Option<Instant>>);

impl GuestFiles {
    pub async fn ensure(&self, api: &Api) -> Result<(), SandboxError> {
        guest::program()?;
        let mut seen = self.0.lock().await;
        if seen.is_none_or(|at| at.elapsed() > RECHECK_PERIOD) {
            for file in FILES.iter() {
                let action = format!("put the guest in a ConfigMap of the namespace {}", api.namespace);
                store(api, file).await.map_err(|error| SandboxError::cannot(&action, error))?;
            }
            *seen = Some(Instant::now());
        }
        Ok(())
    }
}

async fn store(api: &Api, File { config_map, name, content }: &File) -> Result<(), ApiError> {
    if api.exists(Kind::ConfigMap, config_map).await? {
        return Ok(());
    }
    let object = json!({
        "metadata": {"name": config_map, "labels": {NAME_LABEL: "evalq-guest"}},
        "immutable": true,
        "binaryData": {name: BASE64_STANDARD.encode(content)},
    });
    match api.create(Kind::ConfigMap, &object, false).await {
        Ok(_) | Err(ApiError { status: Some(409), .. }) => Ok(()),
        Err(error) => Err(error),
    }
}
