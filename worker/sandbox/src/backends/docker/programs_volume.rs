//! Copies a folder of programs into a volume, once for each daemon. As with the guest, a bind mount would not do.
//!
//! Workers that share a daemon may share no lock. So each fills a volume of its own, and marks it as whole with its
//! last file. No volume is written twice, and none is used before it has the mark.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use bollard::Docker;
use bollard::errors::Error;
use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType, MountVolumeOptions};
use bollard::query_parameters::{
    ContainerArchiveInfoOptions, ListVolumesOptions, RemoveVolumeOptions, UploadToContainerOptions,
};
use evalq_core::plan::Programs;
use futures::StreamExt;
use tokio::sync::Mutex;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{Labels, container, status};
use crate::backends::programs;
use crate::error::SandboxError;

/// Its value is the programs' digest.
const LABEL: &str = "evalq.programs";
const INSTALLER_FOLDER: &str = "/evalq-programs";
const MARK: &str = ".evalq-whole";
const BUFFER_BYTES: usize = 1 << 20;
const COPY_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1800);

/// The name of a whole volume, by digest.
#[derive(Default)]
pub struct ProgramsVolumes(parking_lot::Mutex<HashMap<String, Arc<Mutex<Option<String>>>>>);

/// Docker reaches a volume's files only through a container, so these are ones that never start.
pub struct Installer<'a> {
    pub client: &'a Docker,
    pub image: &'a str,
    pub labels: &'a Labels,
}

impl ProgramsVolumes {
    /// Adds the programs, and room for their state, to a container's settings.
    pub async fn mount(
        &self,
        programs: &Programs,
        installer: Installer<'_>,
        host: &mut HostConfig,
    ) -> Result<(), SandboxError> {
        let volume = self.volume(programs, installer).await?;
        host.mounts.get_or_insert_default().push(mount(&volume, Programs::FOLDER, None));
        host.tmpfs
            .get_or_insert_default()
            .insert(Programs::STATE.into(), format!("exec,mode=755,size={}", Programs::STATE_SIZE));
        Ok(())
    }

    async fn volume(&self, programs: &Programs, installer: Installer<'_>) -> Result<String, SandboxError> {
        let known = self.0.lock().entry(programs.digest.clone()).or_default().clone();
        let mut known = known.lock().await;
        // After a prune, Docker would make an empty volume of that name, which has no label.
        if let Some(name) = &*known
            && installer.client.inspect_volume(name).await.is_ok_and(|volume| volume.labels.contains_key(LABEL))
        {
            return Ok(name.clone());
        }
        let name = installer.find_or_fill(programs).await;
        let name = name.map_err(|error| SandboxError::cannot("copy the agent into a volume", error))?;
        Ok(known.insert(name).clone())
    }
}

/// With a digest, it makes the volume and may write to it.
fn mount(name: &str, target: &str, digest: Option<&str>) -> Mount {
    let labels = digest.map(|digest| HashMap::from([(LABEL.into(), digest.into())]));
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(name.into()),
        target: Some(target.into()),
        read_only: Some(digest.is_none()),
        volume_options: Some(MountVolumeOptions { no_copy: Some(true), labels, ..Default::default() }),
        ..Default::default()
    }
}

impl Installer<'_> {
    async fn find_or_fill(&self, programs: &Programs) -> Result<String, Error> {
        let filters = Some(HashMap::from([("label".into(), vec![format!("{LABEL}={}", programs.digest)])]));
        for volume in self.client.list_volumes(Some(ListVolumesOptions { filters })).await?.volumes.unwrap_or_default()
        {
            if self.is_whole(&volume.name).await? {
                return Ok(volume.name);
            }
            // Docker refuses while its maker's container is there.
            let _ = self.client.remove_volume(&volume.name, None::<RemoveVolumeOptions>).await;
        }
        let name = format!("evalq-agent-{:.12}-{:08x}", programs.digest, rand::random::<u32>());
        let id = self.create(mount(&name, INSTALLER_FOLDER, Some(&programs.digest))).await?;
        let uploaded = self.upload(&id, &programs.folder).await;
        container::remove(self.client.clone(), id).await;
        uploaded.map(|()| name)
    }

    async fn is_whole(&self, volume: &str) -> Result<bool, Error> {
        let id = self.create(mount(volume, INSTALLER_FOLDER, None)).await?;
        let options = ContainerArchiveInfoOptions { path: format!("{INSTALLER_FOLDER}/{MARK}") };
        let found = self.client.get_container_archive_info(&id, Some(options)).await;
        container::remove(self.client.clone(), id).await;
        match found {
            Err(error) if status(&error) == Some(404) => Ok(false),
            found => found.map(|_| true),
        }
    }

    async fn create(&self, mount: Mount) -> Result<String, Error> {
        let body = ContainerCreateBody {
            image: Some(self.image.into()),
            entrypoint: Some(vec!["unused".into()]),
            labels: Some(self.labels.clone()),
            network_disabled: Some(true),
            host_config: Some(HostConfig { mounts: Some(vec![mount]), ..Default::default() }),
            ..Default::default()
        };
        Ok(self.client.create_container(None, body).await?.id)
    }

    async fn upload(&self, id: &str, folder: &Path) -> Result<(), Error> {
        let (reader, writer) = tokio::io::duplex(BUFFER_BYTES);
        let (out, folder) = (BufWriter::with_capacity(BUFFER_BYTES, SyncIoBridge::new(writer)), folder.to_owned());
        let packing = tokio::task::spawn_blocking(move || pack(&folder, out));
        let body = ReaderStream::with_capacity(reader, BUFFER_BYTES).map(Result::unwrap_or_default);
        let options = UploadToContainerOptions { path: INSTALLER_FOLDER.into(), ..Default::default() };
        let client = self.client.clone().with_timeout(COPY_TIMEOUT);
        client.upload_to_container(id, Some(options), bollard::body_stream(body)).await?;
        Ok(packing.await.map_err(io::Error::from)??)
    }
}

fn pack(folder: &Path, out: impl Write) -> io::Result<()> {
    let mut builder = programs::archive(folder, out)?;
    let mut mark = tar::Header::new_gnu();
    mark.set_size(0);
    mark.set_mode(0o444);
    builder.append_data(&mut mark, MARK, io::empty())?;
    builder.into_inner()?.flush()
}
