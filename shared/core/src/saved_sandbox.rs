//! What it takes to start a trial's sandbox again on another machine, but for the content of the blobs.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::checkpoint::Files;
use crate::files::StoredAsset;
use crate::plan::SandboxSpec;
use crate::sample::Sample;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedSandbox {
    pub spec: SandboxSpec,
    /// The agent's, if not the sandbox's own.
    pub user: Option<String>,
    pub sample: Sample,
    /// As the templates read it.
    pub epoch: u32,
    pub params: Map<String, Value>,
    pub files: Files,
    /// The files are those of the agent's end, and not of a checkpoint on the way.
    pub is_final: bool,
    /// What each image's name was pinned to.
    pub images: IndexMap<String, String>,
    pub assets: IndexMap<String, StoredAsset>,
}
