//! How a run's stored files are named and described.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Blob {
    /// Names the content, in hex.
    pub hash: String,
    pub size: u64,
}

/// What was in `/logs` after a Harbor verifier had run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ScorerLogs {
    pub scorer: String,
    pub blob: Blob,
    /// False if some files were left out, for their size or number.
    pub whole: bool,
}

/// What the agent added or changed in its sandbox, and its scorers' logs.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TrialFiles {
    pub files: Vec<TrialFile>,
    /// Why these are not all of them, if they are not.
    pub missing: Vec<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct TrialFile {
    /// In the sandbox.
    pub path: String,
    pub kind: FileKind,
    pub size: Option<u64>,
    /// Where a link leads.
    pub target: Option<String>,
    /// All the names in a folder. Any other that it had at the start was deleted.
    pub holds: Option<Vec<String>>,
    /// The scorer after which it was read. Absent if it is as the agent left it.
    pub scorer: Option<String>,
    /// Why it is only listed.
    pub left_out: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    #[default]
    File,
    Folder,
    Link,
    Pipe,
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

/// A file or folder that came with the eval.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredAsset {
    pub kind: AssetKind,
    pub blob: Blob,
}

/// One name for every spelling of a path: `./repo/` is `repo`.
pub fn asset_name(path: &str) -> String {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let root = if path.starts_with('/') { "/" } else { "" };
    if parts.is_empty() && path.starts_with('.') { ".".into() } else { format!("{root}{}", parts.join("/")) }
}
