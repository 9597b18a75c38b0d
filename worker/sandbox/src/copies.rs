//! Copies folders out of a sandbox, as an archive in the form of a snapshot.

use std::path::{Path, PathBuf};

use evalq_core::blocking::blocking;
use indexmap::IndexMap;

use crate::error::SandboxError;
use crate::guest::archive::{Snapshot, pack_files};
use crate::sandbox::Sandbox;

const MOST_BYTES: u64 = 64 << 20;
/// In one folder, counting those that are no regular files.
const MOST_NAMES: u32 = 5000;

impl Sandbox {
    /// The regular files under each folder, with secrets hidden. A folder comes with the path that it has in the archive,
    /// and the first ones get the room first. The archive is `exact` if nothing was left out, and `None` if it is empty.
    pub async fn copy_out(
        &self,
        service: Option<&str>,
        folders: &[(&Path, &Path)],
    ) -> Result<Option<Snapshot>, SandboxError> {
        let guest = self.guest(service)?;
        let (mut files, mut room, mut exact) = (IndexMap::<PathBuf, Vec<u8>>::new(), MOST_BYTES, true);
        for (folder, place) in folders {
            let listing = guest.list(folder, MOST_NAMES).await?;
            exact &= listing.is_complete;
            for (name, size) in listing.files {
                let (path, copy) = (folder.join(&*name), place.join(&*name));
                if files.contains_key(&copy) {
                    continue;
                }
                let content = match path.to_str().filter(|_| size <= room) {
                    Some(path) => guest.read(path, size as usize).await?,
                    None => None,
                };
                exact &= content.is_some();
                if let Some(content) = content {
                    room -= size;
                    files.insert(copy, self.secrets.hide(&content).into_owned());
                }
            }
        }
        if files.is_empty() && exact {
            return Ok(None);
        }
        let packed = blocking(move || pack_files(files)).await;
        Ok(Some(Snapshot { exact, ..packed.map_err(|error| SandboxError::cannot("save files", error))? }))
    }
}
