//! Where a worker runs the sandboxes that have an image. An eval never has a say in it.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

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
    Kubernetes,
}

#[derive(Clone, Debug, Default)]
pub struct RuntimeSettings {
    pub runtime: SandboxRuntime,
    /// Where the native runtime keeps images and running sandboxes.
    pub folder: Option<PathBuf>,
    /// What its unpacked images may take together.
    pub image_cache: Option<Size>,
    pub kubernetes: KubernetesSettings,
}

/// The operator's `[kubernetes]`: what every sandbox's pod gets.
#[derive(Clone, Debug, SmartDefault, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesSettings {
    /// By default that of the kubeconfig's context, or of the worker's own pod.
    pub namespace: Option<String>,
    pub runtime_class: Option<String>,
    pub priority_class: Option<String>,
    pub node_selector: IndexMap<String, String>,
    pub tolerations: Vec<Toleration>,
    /// The names of secrets in the namespace.
    pub pull_secrets: Vec<String>,
    pub labels: IndexMap<String, String>,
    pub annotations: IndexMap<String, String>,
    /// Makes root in a pod an ordinary user of the node.
    pub user_namespaces: bool,
    /// What the scheduler sets aside for a container whose eval does not say.
    #[default(0.1)]
    pub cpu_request: f64,
    #[default(Size(256 << 20))]
    pub memory_request: Size,
}

/// As in a pod's spec.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Toleration {
    pub key: Option<String>,
    pub operator: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
    pub toleration_seconds: Option<i64>,
}
