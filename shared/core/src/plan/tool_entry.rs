//! The eval file's `tools`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Expression, Seconds, Template, rules};

/// Validation makes sure that it has exactly one source: `builtin`, `library`, `native`, `function`, or `schema` with `run` or
/// `script`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ToolEntry {
    /// `bash`, `run_scorer`, or a tool that is compiled into the worker.
    pub builtin: Option<String>,
    pub library: Option<LibraryVersion>,
    /// A tool that the provider runs.
    pub native: Option<String>,
    /// A Python function, as `file.py:name`.
    pub function: Option<String>,
    /// The function is given the trial, and returns the tool's own function for it, or None.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub deferred: bool,
    /// Added to the provider's definition of a native tool.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub options: Map<String, Value>,
    /// JSON Schema of the arguments. Its strings are templates.
    pub schema: Option<Value>,
    #[schemars(transform = rules::prose)]
    pub description: Option<Template>,
    pub run: Option<String>,
    /// A file beside the eval, run by its shebang.
    pub script: Option<String>,
    /// The tool is offered only where this is true.
    pub when: Option<Expression>,
    /// Regular expressions over the argument values that flag a call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub watch: Vec<String>,
    /// Regular expressions over the argument values that refuse a call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<String>,
    /// The default is 180.
    #[schemars(transform = rules::seconds)]
    pub timeout: Option<Seconds>,
    pub user: Option<String>,
    /// Bytes of output that the model sees. The default is 16384.
    #[schemars(range(min = 1))]
    pub max_output: Option<usize>,
    /// The service to run in.
    #[serde(rename = "in")]
    pub service: Option<String>,
    /// For `run_scorer`: the scorers on offer. The default is all of them.
    pub scorers: Option<Vec<OfferedScorer>>,
    pub default_max_calls: Option<u32>,
    /// For `run_scorer`: whether the agent sees explanations.
    pub feedback: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum LibraryVersion {
    Number(#[schemars(range(min = 1))] u32),
    Latest(Latest),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Latest {
    Latest,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OfferedScorer {
    pub name: String,
    #[schemars(transform = rules::prose)]
    pub description: Option<Template>,
    pub max_calls: Option<u32>,
    pub feedback: Option<bool>,
}

/// A tool as the library keeps it: an inline or native entry, and the text of its `script`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LibraryTool {
    pub entry: ToolEntry,
    pub script: Option<String>,
}
