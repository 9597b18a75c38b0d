//! The eval file's `submit`, `solver`, `user` and `monitor`: who takes part in a trial, and how it ends.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use smart_default::SmartDefault;

use super::{Custom, Expression, PythonFunction, Seconds, SolverSpec, Template, rules};

/// `false` leaves the `submit` tool out, so that a reply with no tool call ends the trial.
#[derive(Clone, Debug, SmartDefault, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
pub enum Submit {
    #[default]
    Offered(#[default(true)] bool),
    Custom {
        /// What the tool answers.
        #[serde(skip_serializing_if = "Option::is_none")]
        message: Option<String>,
        /// The tool takes the answer as its argument `answer`, which becomes `output`.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        answer: bool,
    },
}

impl Submit {
    /// What the tool answers, or `None` when there is no such tool.
    pub fn message(&self) -> Option<&str> {
        match self {
            Self::Offered(false) => None,
            Self::Custom { message: Some(message), .. } => Some(message),
            _ => Some("[TASK SUBMITTED]"),
        }
    }

    pub fn takes_answer(&self) -> bool {
        matches!(self, Self::Custom { answer: true, .. })
    }
}

/// Code that replaces the built-in loop. Validation makes sure that it has either `function` or `name`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SolverEntry {
    /// A Python function, as `file.py:name`.
    pub function: Option<String>,
    /// Of the function's own time, which leaves out its calls to evalq. The default is 180.
    #[schemars(transform = rules::seconds)]
    pub timeout: Option<Seconds>,
    /// A solver that is compiled into the worker.
    pub name: Option<String>,
    /// That solver's own settings. One named `model` is a model that it calls.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub options: Map<String, Value>,
}

impl From<SolverEntry> for SolverSpec {
    fn from(SolverEntry { function, timeout, name, options }: SolverEntry) -> Self {
        match function {
            Some(function) => Self::Function(PythonFunction { function, timeout }),
            None => Self::Custom(Custom { name: name.unwrap_or_default(), options }),
        }
    }
}

/// Answers each reply that has no tool call: the next line of a list, or a second model.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
pub enum User {
    Lines(Vec<Template>),
    /// An expression that gives the list, such as `row.follow_ups`.
    From(Expression),
    Model {
        model: String,
        /// Who the user is, and what they want.
        #[serde(default)]
        system: Template,
        #[serde(default, skip_serializing_if = "Map::is_empty")]
        generate: Map<String, Value>,
    },
}

/// A second model that rates each tool call before it runs.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Monitor {
    pub model: String,
    pub rubric: Template,
    /// Suspicion runs from 0 to 100. A call above this is blocked.
    #[serde(default = "default_threshold")]
    #[schemars(range(min = 0, max = 100))]
    pub threshold: f64,
    /// Whether a blocked call also ends the trial.
    #[serde(default)]
    pub stop: bool,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub generate: Map<String, Value>,
}

fn default_threshold() -> f64 {
    50.0
}
