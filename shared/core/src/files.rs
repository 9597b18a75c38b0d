//! How a run's stored files are named and described.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    /// SHA-256, in hex.
    pub hash: String,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AssetKind {
    File {
        executable: bool,
    },
    /// A tar of its contents, with links kept as links.
    Folder,
}

/// One name for every spelling of a path: `./repo/` is `repo`.
pub fn asset_name(path: &str) -> String {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let root = if path.starts_with('/') { "/" } else { "" };
    if parts.is_empty() && path.starts_with('.') { ".".into() } else { format!("{root}{}", parts.join("/")) }
}
