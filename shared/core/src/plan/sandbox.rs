//! The eval file's `sandbox`.

use std::str::FromStr;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BuildOptions, Network, Programs, Seconds, Template, Volumes, rules};
use crate::diagnostics::excerpt;

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSpec {
    /// A Docker image. With neither this nor `build`, the sandbox is bubblewrap.
    pub image: Option<Template>,
    /// A folder beside the eval that holds a Dockerfile.
    pub build: Option<Template>,
    #[schemars(transform = rules::seconds)]
    pub build_timeout: Option<Seconds>,
    #[serde(skip_serializing_if = "BuildOptions::is_empty")]
    pub build_options: BuildOptions,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub volumes: Volumes,
    /// Where each goes in the sandbox, and what it holds.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub files: Files,
    /// Runs once, after the files are in place.
    pub setup: Option<String>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub env: IndexMap<String, Template>,
    /// The worker's variables that `${NAME}` stands for, in any `env` value of the task that is not a template.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pass_env: Vec<String>,
    /// An absolute path, or `.` for Docker's own choice: the image's, else `/`.
    pub workdir: Option<String>,
    pub user: Option<String>,
    #[schemars(transform = rules::positive)]
    pub cpus: Option<f64>,
    pub memory: Option<Size>,
    /// How much the sandbox may write.
    pub disk: Option<Size>,
    #[schemars(range(min = 1))]
    pub processes: Option<u32>,
    pub network: Network,
    /// Replaces `network` while services start, and `setup` and an agent's `install` run.
    pub setup_network: Option<Network>,
    /// Replaces `network` for command scorers.
    pub scoring_network: Option<Network>,
    /// Must pass before the sandbox is used.
    pub healthcheck: Option<Healthcheck>,
    /// The image's own `HEALTHCHECK`, if it has one, must pass first.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub image_healthcheck: bool,
    /// More containers on a private network, each reached by its name.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub services: IndexMap<String, Service>,
    /// Mounted read-only in the main container. Only the worker sets it, for a named agent.
    #[serde(skip)]
    pub programs: Option<Programs>,
    /// Set for Harbor tasks, and refused in an eval file: setuid programs work, and limits that are unset are wide.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub docker_defaults: bool,
}

/// What a sandbox needs of a worker. The worker chooses the backend for each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SandboxKind {
    /// It has an `image` or a `build`.
    Image,
    /// It sees the worker's own programs, and has one user and no services.
    NoImage,
}

impl SandboxKind {
    /// As lanes, metrics and `evalq workers` have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Image => "docker",
            Self::NoImage => "bubblewrap",
        }
    }
}

impl SandboxSpec {
    /// The main container runs no program of its own, and starts after all services.
    pub fn with_main_container(main: Service) -> Self {
        let Service { image, build, build_options, volumes, env, workdir, user, cpus, memory, .. } = main;
        let rest = Self { healthcheck: main.healthcheck, image_healthcheck: main.image_healthcheck, ..Self::default() };
        Self { image, build, build_options, volumes, env, workdir, user, cpus, memory, ..rest }
    }

    /// In any of its containers.
    pub fn has_build(&self) -> bool {
        self.build.is_some() || self.services.values().any(|service| service.build.is_some())
    }

    pub fn kind(&self) -> SandboxKind {
        if self.image.is_some() || self.build.is_some() { SandboxKind::Image } else { SandboxKind::NoImage }
    }
}

pub type Files = IndexMap<String, FileSource>;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
pub enum FileSource {
    Text(Template),
    /// A file or folder beside the eval.
    Path {
        path: Template,
    },
}

/// Bytes, or text such as `512m`, `2G` or `1.5GiB`. As in Docker, every unit is a power of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenSize")]
#[schemars(transform = rules::size)]
pub struct Size(pub u64);

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum WrittenSize {
    Bytes(u64),
    Text(String),
}

impl TryFrom<WrittenSize> for Size {
    type Error = String;

    fn try_from(written: WrittenSize) -> Result<Self, String> {
        match written {
            WrittenSize::Bytes(bytes) => Ok(Self(bytes)),
            WrittenSize::Text(text) => text.parse(),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let number = lower.trim_end_matches(char::is_alphabetic);
        let power = match &lower.as_bytes()[number.len()..] {
            [] | [b'b'] => Some(0),
            [unit] | [unit, b'b' | b'i'] | [unit, b'i', b'b'] => b"kmgt".iter().position(|u| u == unit).map(|n| n + 1),
            _ => None,
        };
        let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(n, power)| n * 1024_f64.powi(power as i32));
        match bytes {
            Some(bytes) if (0.0..i64::MAX as f64).contains(&bytes) => Ok(Self(bytes as u64)),
            _ => Err(format!("`{}` is not a size, such as `512m`, `2G` or `1.5GiB`", excerpt(text))),
        }
    }
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    pub image: Option<Template>,
    pub build: Option<Template>,
    #[serde(skip_serializing_if = "BuildOptions::is_empty")]
    pub build_options: BuildOptions,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub volumes: Volumes,
    /// Replaces the image's entrypoint.
    pub entrypoint: Option<Vec<String>>,
    /// Replaces the image's command.
    pub command: Option<Vec<String>>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub env: IndexMap<String, Template>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    #[schemars(transform = rules::positive)]
    pub cpus: Option<f64>,
    pub memory: Option<Size>,
    pub healthcheck: Option<Healthcheck>,
    /// The image's own `HEALTHCHECK`, if it has one, must pass first.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub image_healthcheck: bool,
    /// Services that must be healthy before this one starts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Healthcheck {
    /// Tried again and again until it exits with 0.
    pub run: String,
    /// How long to go on trying. The default is 60.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules::seconds)]
    pub timeout: Option<Seconds>,
}

impl Healthcheck {
    /// How long Docker or Harbor could go on trying. `each` is a try's timeout with the pause after it.
    pub fn longest_wait(start_period: Seconds, retries: f64, each: Seconds) -> Seconds {
        start_period + retries * each
    }
}
