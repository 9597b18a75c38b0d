//! The eval file's `tools`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Expression, Seconds, Template, rules};

/// Validation makes sure that it has exactly one source: `builtin`, `library`, `native`, `function`, or `schema` with `run` or
/// `script`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ToolEntry {
    /// `bash`, `run_scorer`, or a tool that is compiled into the worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub builtin: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub library: Option<LibraryVersion>,
    /// A tool that the provider runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub native: Option<String>,
    /// A Python function, as `file.py:name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    /// The function is given the trial, and returns the tool's own function for it, or None.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub deferred: bool,
    /// Added to the provider's definition of a native tool.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub options: Map<String, Value>,
    /// JSON Schema of the arguments. Its strings are templates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules::prose)]
    pub description: Option<Template>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// A file beside the eval, run by its shebang.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
    /// The tool is offered only where this is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when: Option<Expression>,
    /// Regular expressions over the argument values that flag a call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub watch: Vec<String>,
    /// Regular expressions over the argument values that refuse a call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<String>,
    /// The default is 180.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules::seconds)]
    pub timeout: Option<Seconds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Bytes of output that the model sees. The default is 16384.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_output: Option<usize>,
    /// The service to run in.
    #[serde(rename = "in", skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// For `run_scorer`: the scorers on offer. The default is all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scorers: Option<Vec<OfferedScorer>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_max_calls: Option<u32>,
    /// For `run_scorer`: whether the agent sees explanations.
    #[serde(skip_serializing_if = "Option::is_none")]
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OfferedScorer {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules::prose)]
    pub description: Option<Template>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_calls: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub feedback: Option<bool>,
}

/// A tool as the library keeps it: an inline or native entry, and the text of its `script`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LibraryTool {
    pub entry: ToolEntry,
    pub script: Option<String>,
}
