//! Where a worker runs the sandboxes that have an image. An eval never has a say in it.

use std::path::PathBuf;

use serde::Deserialize;

use crate::plan::Size;

/// Only root can write here.
pub const SYSTEM_CACHE: &str = "/var/cache/evalq";

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SandboxRuntime {
    #[default]
    Auto,
    Docker,
    Native,
}

#[derive(Clone, Debug, Default)]
pub struct RuntimeSettings {
    pub runtime: SandboxRuntime,
    /// Where the native runtime keeps images and running sandboxes.
    pub folder: Option<PathBuf>,
    /// What its unpacked images may take together.
    pub image_cache: Option<Size>,
}
