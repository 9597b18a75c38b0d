//! The eval file's `python`, and the Python functions that a plan calls.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Plan, ScorerSpec, Seconds, SolverSpec, ToolSource, rules};

/// What users' Python needs of a worker. Submission fills in what it can find out.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PythonSpec {
    /// More files and folders for the functions to see.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<String>,
    /// Models that the functions call. Only a worker that has these takes the run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<String>,
    /// Versions, by package. Only a worker whose Python has these takes the run.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub packages: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PythonFunction {
    /// `file.py:name`.
    pub function: String,
    /// Of its own time, which leaves out its calls to evalq. The default is 180.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules::seconds)]
    pub timeout: Option<Seconds>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FunctionTool {
    #[serde(flatten)]
    pub function: PythonFunction,
    /// In place of the one from its annotations.
    pub schema: Option<Value>,
    /// The function makes the tool for each trial.
    pub deferred: bool,
    pub max_output: Option<usize>,
}

/// What a function is called as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FunctionKind {
    Tool,
    DeferredTool,
    Scorer,
    Solver,
    Metric,
}

/// One place where a plan names a function.
#[derive(Clone, Debug, Serialize)]
pub struct FunctionUse<'a> {
    /// Its key in the eval file.
    pub key: Vec<&'a str>,
    pub function: &'a str,
    pub kind: FunctionKind,
    pub has_schema: bool,
}

impl<'a> FunctionUse<'a> {
    fn new(holder: &[&'a str], function: &'a str, kind: FunctionKind) -> Self {
        Self { key: [holder, &["function"]].concat(), function, kind, has_schema: false }
    }
}

/// The file and the name in `file.py:name`.
pub fn split_function(function: &str) -> Option<(&str, &str)> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
    function.rsplit_once(':').filter(|(file, name)| file.ends_with(".py") && is_name(name))
}

/// As Python's packaging tools compare names.
pub fn package_name(name: &str) -> String {
    Vec::from_iter(name.split(['-', '_', '.']).filter(|part| !part.is_empty())).join("-").to_lowercase()
}

impl Plan {
    /// The functions that the run will call.
    pub fn functions(&self) -> Vec<FunctionUse<'_>> {
        let mut uses = Vec::new();
        for (key, tool) in self.tools.iter().filter(|_| self.solves()) {
            if let ToolSource::Function(FunctionTool { function, schema, deferred, .. }) = &tool.source {
                let kind = if *deferred { FunctionKind::DeferredTool } else { FunctionKind::Tool };
                let named = FunctionUse::new(&["tools", key], &function.function, kind);
                uses.push(FunctionUse { has_schema: schema.is_some(), ..named });
            }
        }
        if let (SolverSpec::Function(solver), true) = (&self.default_task.solver, self.solves()) {
            uses.push(FunctionUse::new(&["solver"], &solver.function, FunctionKind::Solver));
        }
        let own = self.overrides.iter().filter_map(|(id, own)| Some((vec!["overrides", id], own.scorers.as_ref()?)));
        for (holder, scorers) in [(Vec::new(), &self.default_task.scorers)].into_iter().chain(own) {
            for (name, scorer) in scorers {
                if let ScorerSpec::Python(scorer) = scorer {
                    let key = [&holder[..], &["scorers", name]].concat();
                    uses.push(FunctionUse::new(&key, &scorer.function, FunctionKind::Scorer));
                }
            }
        }
        for (name, metric) in &self.metrics {
            uses.push(FunctionUse::new(&["metrics", name], &metric.function, FunctionKind::Metric));
        }
        uses
    }
}
