//! A sandbox's volumes. Each is a copy in the sandbox's folder, so nothing that an eval names is mounted.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use evalq_core::files::AssetKind;
use evalq_core::plan::VolumeContent;
use evalq_guest::shim::Archive;
use evalq_guest::wire::WirePath;

use super::config::Bind;
use super::shim::Shim;
use crate::backends::container::{ContainerPlan, VolumeIdentity};
use crate::backends::{blocking, make_folder};
use crate::error::SandboxError;

#[derive(Default)]
pub struct Volumes(HashMap<VolumeIdentity, PathBuf>);

#[derive(Default)]
pub struct Mounts {
    pub binds: Vec<Bind>,
    /// The places in the image that volumes start as copies of.
    pub copies: Vec<(WirePath, WirePath)>,
}

impl Volumes {
    /// Makes those of the container's volumes that no earlier container has.
    pub async fn of(&mut self, plan: &ContainerPlan, shim: &Shim, sandbox: &Path) -> Result<Mounts, SandboxError> {
        let mut mounts = Mounts::default();
        for (target, volume) in &plan.volumes {
            let new = sandbox.join(format!("volume-{}", self.0.len()));
            let source = self.0.entry(plan.volume_identity(target, volume)).or_insert(new.clone()).clone();
            if source == new {
                let (shim, content) = (shim.clone(), volume.content.clone());
                blocking(move || fill(&shim, content, &new)).await?;
            }
            // As in Docker, a volume that is still empty takes what the image has at its place.
            if volume.content.is_none() && fs::read_dir(&source).is_ok_and(|mut names| names.next().is_none()) {
                mounts.copies.push((target.into(), source.clone().into()));
            }
            mounts.binds.push(Bind { source, target: target.clone(), read_only: volume.read_only });
        }
        // A volume inside another is mounted after it.
        mounts.binds.sort_by_key(|bind| Path::new(&bind.target).components().count());
        Ok(mounts)
    }
}

fn fill(shim: &Shim, content: Option<VolumeContent>, volume: &Path) -> Result<(), SandboxError> {
    let failed = |error| SandboxError::cannot("make a volume", error);
    match content {
        None => make_folder(volume).map_err(failed),
        Some(VolumeContent { file, kind: AssetKind::Folder }) => {
            shim.unpack(File::open(file).map_err(failed)?, volume, Archive::Volume).map(drop)
        }
        Some(VolumeContent { file, kind: AssetKind::File { executable } }) => {
            let mode = Permissions::from_mode(if executable { 0o755 } else { 0o644 });
            fs::copy(file, volume).and_then(|_| fs::set_permissions(volume, mode)).map_err(failed)
        }
    }
}
