//! The eval file's `sandbox`.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Seconds, Template};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSpec {
    /// A Docker image. With neither this nor `build`, the sandbox is bubblewrap.
    pub image: Option<Template>,
    /// A folder beside the eval that holds a Dockerfile.
    pub build: Option<Template>,
    pub build_timeout: Option<Seconds>,
    /// Where each goes in the sandbox, and what it holds.
    pub files: Files,
    /// Runs once, after the files are in place.
    pub setup: Option<String>,
    pub env: IndexMap<String, Template>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub cpus: Option<f64>,
    pub memory: Option<Size>,
    /// How much the sandbox may write.
    pub disk: Option<Size>,
    pub processes: Option<u32>,
    pub network: Network,
    /// Must pass before the sandbox is used.
    pub healthcheck: Option<Healthcheck>,
    /// More containers on a private network, each reached by its name.
    pub services: IndexMap<String, Service>,
}

impl SandboxSpec {
    pub fn needs_docker(&self) -> bool {
        self.image.is_some() || self.build.is_some()
    }
}

pub type Files = IndexMap<String, FileSource>;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
pub enum FileSource {
    Text(Template),
    /// A file or folder beside the eval.
    Path { path: Template },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    #[default]
    None,
    Public,
}

/// Bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Size(pub u64);

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    pub image: Option<Template>,
    pub build: Option<Template>,
    /// Replaces the image's entrypoint.
    pub entrypoint: Option<Vec<String>>,
    /// Replaces the image's command.
    pub command: Option<Vec<String>>,
    pub env: IndexMap<String, Template>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub cpus: Option<f64>,
    pub memory: Option<Size>,
    pub healthcheck: Option<Healthcheck>,
    /// Services that must be healthy before this one starts.
    pub depends_on: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Healthcheck {
    /// Tried again and again until it exits with 0.
    pub run: String,
    /// How long to go on trying. The default is 60.
    pub timeout: Option<Seconds>,
}
