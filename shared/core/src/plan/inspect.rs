//! An Inspect task as a plan holds it.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::SandboxSpec;

/// Takes the place of the solver, tools and scorers. `evalq run task.py` writes it, and no eval file may.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InspectTask {
    pub source: InspectSource,
    /// The names of its scorers.
    pub scores: Vec<String>,
    pub has_sandbox: bool,
    /// Where its hosts run. With none, they run on the worker itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<HostImage>,
    /// The parts of the log's header that are known before the run.
    pub header: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostImage {
    pub name: String,
    /// The text of the task's own modules, by their paths from the working folder.
    pub files: BTreeMap<String, String>,
}

impl HostImage {
    pub fn sandbox(&self) -> SandboxSpec {
        SandboxSpec { image: Some(self.name.clone()), workdir: Some(".".into()), ..SandboxSpec::default() }
    }
}

/// All that a host needs to build the task.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InspectSource {
    /// `file.py@name` or `package/name`.
    pub task: String,
    /// As they were typed.
    pub arguments: IndexMap<String, String>,
    pub roles: IndexMap<String, String>,
    /// For Python's `random`, while the task is built.
    pub seed: u32,
    /// SHA-256 of the task's file, where it has one.
    pub file_hash: Option<String>,
}
