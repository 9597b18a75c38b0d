//! Takes an image's layers out of Docker, for another runtime.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::query_parameters::ExportImageOptions;
use futures::TryStreamExt;
use serde::Deserialize;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Docker;
use crate::backends::blocking;
use crate::backends::image::Image;
use crate::error::SandboxError;

/// Docker may write out the whole image before it answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Deserialize)]
struct Manifest {
    #[serde(rename = "Layers")]
    layers: Vec<PathBuf>,
}

impl Docker {
    /// Fills `folder` as `docker save` would, and gives the archive of each of the image's layers.
    pub async fn save(&self, image: &Image, folder: &Path) -> Result<Vec<PathBuf>, SandboxError> {
        let saved = self
            .client()
            .await?
            .clone()
            .with_timeout(ANSWER_TIMEOUT)
            .export_image(&image.id, None::<ExportImageOptions>);
        let saved = SyncIoBridge::new(StreamReader::new(Box::pin(saved.map_err(io::Error::other))));
        let (folder, count) = (folder.to_owned(), image.layers.len());
        let read = move || {
            tar::Archive::new(io::BufReader::with_capacity(1 << 20, saved)).unpack(&folder)?;
            let manifests: Vec<Manifest> = serde_json::from_slice(&std::fs::read(folder.join("manifest.json"))?)?;
            let manifest = manifests.into_iter().find(|manifest| manifest.layers.len() == count);
            let manifest = manifest.ok_or_else(|| io::Error::other("it has other layers than the image"))?;
            io::Result::Ok(manifest.layers.iter().map(|archive| folder.join(archive)).collect())
        };
        let archives =
            blocking(move || read().map_err(|error| SandboxError::cannot("copy an image from Docker", error)));
        archives.await.inspect_err(|_| self.images.forget(&image.id))
    }
}
