//! Puts the guest's program in a named volume, which every container mounts read-only.
//! A bind mount would not do: the worker may itself be in a container, whose paths the daemon cannot see.

use std::sync::LazyLock;

use bollard::Docker;
use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType, MountVolumeOptions};
use bollard::query_parameters::UploadToContainerOptions;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use super::{Labels, container};
use crate::error::SandboxError;
use crate::guest;

const INSTALLER_FOLDER: &str = "/evalq-guest";

static NAME: LazyLock<String> = LazyLock::new(|| {
    format!("evalq-guest-{}", hex::encode(&Sha256::digest(guest::program().unwrap_or_default())[..8]))
});

pub fn mount(target: &str, read_only: bool) -> Mount {
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(NAME.clone()),
        target: Some(target.into()),
        read_only: Some(read_only),
        volume_options: Some(MountVolumeOptions { no_copy: Some(true), ..Default::default() }),
        ..Default::default()
    }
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

/// Docker copies files only into containers, so this goes through one that never starts.
async fn install(client: &Docker, image: &str, labels: &Labels) -> Result<(), SandboxError> {
    let archive = archive(guest::program()?).map_err(|error| SandboxError::cannot("pack the guest", error))?;
    let body = ContainerCreateBody {
        image: Some(image.into()),
        entrypoint: Some(vec!["unused".into()]),
        labels: Some(labels.clone()),
        network_disabled: Some(true),
        host_config: Some(HostConfig { mounts: Some(vec![mount(INSTALLER_FOLDER, false)]), ..Default::default() }),
        ..Default::default()
    };
    let failed = |error| SandboxError::cannot("copy the guest into its volume", error);
    let id = client.create_container(None, body).await.map_err(failed)?.id;
    let options = UploadToContainerOptions { path: INSTALLER_FOLDER.into(), ..Default::default() };
    let uploaded = client.upload_to_container(&id, Some(options), bollard::body_full(archive.into())).await;
    container::remove(client.clone(), id).await;
    uploaded.map_err(failed)
}

fn archive(program: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut header = tar::Header::new_gnu();
    header.set_size(program.len() as u64);
    header.set_mode(0o555);
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_data(&mut header, "guest", program)?;
    builder.into_inner()
}
