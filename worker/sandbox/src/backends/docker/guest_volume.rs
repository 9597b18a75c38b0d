//! Puts the guest's program in a named volume, which every container mounts read-only.
//! A bind mount would not do: the worker may itself be in a container, whose paths the daemon cannot see.

use std::sync::LazyLock;

use bollard::Docker;
use bollard::models::Mount;
use evalq_core::hash::short_hash;
use tokio::sync::Mutex;

use super::{Labels, volumes};
use crate::error::SandboxError;
use crate::guest;

static NAME: LazyLock<String> =
    LazyLock::new(|| format!("evalq-guest-{}", short_hash(guest::program().unwrap_or_default())));

pub fn mount() -> Mount {
    volumes::mount(&NAME, guest::GUEST_FOLDER, true)
}

/// Counts the times that the volume was found or filled, so that many failed starts lead to one repair.
#[derive(Default)]
pub struct GuestVolume(Mutex<u64>);

impl GuestVolume {
    /// Fills the volume if it is missing, or if `failed` is the generation that is still current.
    pub async fn ensure(
        &self,
        client: &Docker,
        image: &str,
        labels: &Labels,
        failed: Option<u64>,
    ) -> Result<u64, SandboxError> {
        let mut generation = self.0.lock().await;
        if *generation == 0 || failed == Some(*generation) {
            if failed.is_some() || client.inspect_volume(&NAME).await.is_err() {
                install(client, image, labels).await?;
            }
            *generation += 1;
        }
        Ok(*generation)
    }
}

async fn install(client: &Docker, image: &str, labels: &Labels) -> Result<(), SandboxError> {
    let program = guest::program()?;
    let tar = volumes::tar_of_one("guest", volumes::header(0o555, program.len() as u64), program);
    volumes::fill(client, &NAME, tar.map_err(|error| SandboxError::cannot("pack the guest", error))?, image, labels)
        .await
}
