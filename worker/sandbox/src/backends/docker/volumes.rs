//! A sandbox's volumes. Each is one of Docker's own, filled with a copy, so nothing that an eval names is mounted.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek};

use bollard::Docker;
use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType, MountVolumeOptions, VolumeCreateRequest};
use bollard::query_parameters::{RemoveVolumeOptions, UploadToContainerOptions};
use evalq_core::blocking::blocking;
use evalq_core::files::AssetKind;
use evalq_core::plan::{Volume, VolumeContent};
use tokio_util::io::ReaderStream;

use super::container::{self, Plan};
use super::{Labels, status};
use crate::backends::random_name;
use crate::backends::teardown::Teardown;
use crate::error::SandboxError;

const FILLER_FOLDER: &str = "/evalq-volume";
/// The name in its volume of a single file.
const FILE: &str = "file";

/// Makes the volumes that the plans ask for, and adds their mounts.
pub async fn create(
    client: &Docker,
    plans: &mut [Plan],
    labels: &Labels,
    teardown: &mut Teardown,
) -> Result<(), SandboxError> {
    let mut made = HashMap::<_, Mount>::new();
    for plan in plans {
        for (target, volume @ Volume { read_only, content, .. }) in &plan.container.volumes {
            let identity = plan.container.volume_identity(target, volume);
            let source = match made.get(&identity) {
                Some(source) => source.clone(),
                None => create_one(client, content.as_ref(), &plan.image, labels, teardown).await?,
            };
            made.insert(identity, source.clone());
            plan.mounts.push(Mount { target: Some(target.clone()), read_only: Some(*read_only), ..source });
        }
    }
    Ok(())
}

async fn create_one(
    client: &Docker,
    content: Option<&VolumeContent>,
    image: &str,
    labels: &Labels,
    teardown: &mut Teardown,
) -> Result<Mount, SandboxError> {
    let name = random_name("evalq");
    teardown.finally(remove(client.clone(), name.clone()));
    let request = VolumeCreateRequest { name: Some(name.clone()), labels: Some(labels.clone()), ..Default::default() };
    let volume = client.create_volume(request).await.map_err(|error| SandboxError::cannot("create a volume", error))?;
    let Some(content) = content.cloned() else {
        // Docker starts it with what the image has at its place.
        return Ok(Mount { volume_options: None, ..mount(&name, "", false) });
    };
    let kind = content.kind;
    let tar = blocking(move || as_tar(&content)).await;
    let tar = tar.map_err(|error| SandboxError::cannot("read a volume's files", error))?;
    fill(client, &name, tar, image, labels).await?;
    Ok(match kind {
        AssetKind::Folder => mount(&name, "", false),
        // Before Docker 26, the only way to mount one file of a volume is by the daemon's own path to it.
        AssetKind::File { .. } => Mount {
            typ: Some(MountType::BIND),
            source: Some(format!("{}/{FILE}", volume.mountpoint)),
            ..Mount::default()
        },
    })
}

fn as_tar(VolumeContent { file, kind }: &VolumeContent) -> io::Result<File> {
    let file = File::open(file)?;
    let AssetKind::File { executable } = *kind else { return Ok(file) };
    tar_of_one(FILE, header(if executable { 0o755 } else { 0o644 }, file.metadata()?.len()), file)
}

pub fn tar_of_one(name: &str, mut header: tar::Header, content: impl io::Read) -> io::Result<File> {
    let mut builder = tar::Builder::new(tempfile::tempfile()?);
    builder.append_data(&mut header, name, content)?;
    let mut tar = builder.into_inner()?;
    tar.rewind().map(|()| tar)
}

pub fn header(mode: u32, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(mode);
    header.set_mtime(tar::DETERMINISTIC_TIMESTAMP);
    header
}

/// With none of the image's files copied into it.
pub fn mount(volume: &str, target: &str, read_only: bool) -> Mount {
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(volume.into()),
        target: Some(target.into()),
        read_only: Some(read_only),
        volume_options: Some(MountVolumeOptions { no_copy: Some(true), ..Default::default() }),
        ..Default::default()
    }
}

/// Docker copies files only into containers, so this goes through one of `image` that never starts.
pub async fn fill(client: &Docker, volume: &str, tar: File, image: &str, labels: &Labels) -> Result<(), SandboxError> {
    let body = ContainerCreateBody {
        image: Some(image.into()),
        entrypoint: Some(vec!["unused".into()]),
        labels: Some(labels.clone()),
        network_disabled: Some(true),
        host_config: Some(HostConfig { mounts: Some(vec![mount(volume, FILLER_FOLDER, false)]), ..Default::default() }),
        ..Default::default()
    };
    let failed = |error| SandboxError::cannot("copy files into a volume", error);
    let id = client.create_container(None, body).await.map_err(failed)?.id;
    let options = UploadToContainerOptions { path: FILLER_FOLDER.into(), ..Default::default() };
    let tar = bollard::body_try_stream(ReaderStream::with_capacity(tokio::fs::File::from_std(tar), 128 << 10));
    let uploaded = client.upload_to_container(&id, Some(options), tar).await;
    container::remove(client.clone(), id).await;
    uploaded.map_err(failed)
}

/// Docker keeps one that a container has.
pub async fn remove(client: Docker, name: String) {
    match client.remove_volume(&name, None::<RemoveVolumeOptions>).await {
        Err(error) if !matches!(status(&error), Some(404 | 409)) => {
            tracing::warn!(%error, volume = name, "cannot remove a volume")
        }
        _ => {}
    }
}
