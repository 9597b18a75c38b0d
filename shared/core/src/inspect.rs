//! An Inspect task as a plan holds it, and what Inspect records of its trials.
//!
//! Inspect's own JSON is kept as text. It may hold `NaN`, and only Inspect and the export read it.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::events::Event;
use crate::plan::SandboxSpec;

/// Takes the place of the solver, tools and scorers. `evalq run task.py` writes it, and no eval file may.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InspectTask {
    pub source: TaskSource,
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
pub struct TaskSource {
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

/// One finished trial.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct InspectRecord {
    /// The sample's id, which may be a number.
    pub id: Value,
    /// The `EvalSample`, and its line in `summaries.json`.
    pub sample: String,
    pub summary: String,
    /// What metrics read of it.
    pub scores: String,
    /// What scorers need that an `EvalSample` lacks.
    pub scoring: Value,
    /// Tokens and cost, by `model_usage` or `role_usage`, then by model or role, then by kind.
    #[schema(value_type = Object)]
    pub usage: InspectUsage,
}

impl InspectRecord {
    /// A trial that was scored again has several.
    pub fn last_in(events: &[Event]) -> Option<&Self> {
        events.iter().rev().find_map(|event| if let Event::Inspect(record) = event { Some(&**record) } else { None })
    }
}

pub type InspectUsage = IndexMap<String, IndexMap<String, IndexMap<String, f64>>>;

/// What the task's reducers and metrics gave.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InspectResults {
    pub results: String,
    pub reductions: String,
}
