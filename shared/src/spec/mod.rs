//! The eval file. These types have the file's own shape, so an eval is stored and sent as it was written.

mod checks;
mod conform;
mod dataset;
mod document;
mod findings;
mod places;
mod plain;
mod rules;
mod sandbox;
mod scalars;
mod scorers;
mod shape;
mod shorthand;
mod source;
#[cfg(test)]
mod tests;
mod tools;
mod uses;
mod validation;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::dataset::*;
pub use self::document::{Format, MAX_NESTING};
pub use self::places::Places;
pub(crate) use self::plain::read_document;
pub use self::sandbox::*;
pub use self::scorers::*;
pub use self::source::MAX_FILE_BYTES;
pub use self::tools::*;
pub use self::uses::{TemplateSource, TemplateUse};
pub use self::validation::*;

/// Jinja over the TaskState.
pub type Template = String;
/// A Jinja expression over the TaskState, without braces.
pub type Expression = String;
pub type Seconds = f64;

pub const MAX_EPOCHS: u32 = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Eval {
    /// Defaults to the file's name.
    pub name: String,
    /// `provider/model`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Sent to the provider. Nothing else is.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub generate: Map<String, Value>,
    /// A path, a list of rows, or a map. A stored eval has none, since its samples are stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dataset: Option<Dataset>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<Template>,
    /// A template, or a list of chat messages whose texts are templates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Value>,
    /// A template, or a list of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Value>,
    /// The options of a multiple-choice question.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub choices: Option<Choices>,
    /// Shuffles the choices: `true`, or a seed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shuffle: Option<Shuffle>,
    /// Worked examples to put first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fewshot: Option<Fewshot>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<Template>,
    #[schemars(range(min = 1, max = MAX_EPOCHS))]
    pub epochs: u32,
    pub reduce: Reduce,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group_by: Option<Expression>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_by: Option<Expression>,
    /// Values for templates. A list makes one run for each item.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub params: Map<String, Value>,
    pub limits: Limits,
    pub budget: Budget,
    pub sandbox: SandboxSpec,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub tools: IndexMap<String, ToolEntry>,
    pub submit: Submit,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<Agent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<User>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub monitor: Option<Monitor>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub scorers: IndexMap<String, ScorerSpec>,
    pub require: Require,
    /// Settings that replace the eval's for single samples, by id.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub overrides: IndexMap<String, Override>,
}

impl Default for Eval {
    fn default() -> Self {
        Self {
            name: String::new(),
            model: None,
            generate: Map::new(),
            dataset: None,
            id: None,
            input: None,
            target: None,
            choices: None,
            shuffle: None,
            fewshot: None,
            system: None,
            epochs: 1,
            reduce: Reduce::Mean,
            group_by: None,
            cluster_by: None,
            params: Map::new(),
            limits: Limits::default(),
            budget: Budget::default(),
            sandbox: SandboxSpec::default(),
            tools: IndexMap::new(),
            submit: Submit::default(),
            agent: None,
            user: None,
            monitor: None,
            scorers: IndexMap::new(),
            require: Require::default(),
            overrides: IndexMap::new(),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Override {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<SandboxSpec>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<Agent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scorers: Option<IndexMap<String, ScorerSpec>>,
}

/// The parts of an eval that may differ between samples, as they hold for one.
#[derive(Clone, Copy, Debug)]
pub struct Task<'a> {
    pub sandbox: &'a SandboxSpec,
    pub limits: &'a Limits,
    pub agent: Option<&'a Agent>,
    pub scorers: &'a IndexMap<String, ScorerSpec>,
}

impl Eval {
    pub fn task(&self, sample_id: &str) -> Task<'_> {
        self.task_with(self.overrides.get(sample_id))
    }

    /// The eval's own task, then one for each override.
    pub fn tasks(&self) -> impl Iterator<Item = Task<'_>> {
        [None].into_iter().chain(self.overrides.values().map(Some)).map(|own| self.task_with(own))
    }

    fn task_with<'a>(&'a self, own: Option<&'a Override>) -> Task<'a> {
        Task {
            sandbox: own.and_then(|own| own.sandbox.as_ref()).unwrap_or(&self.sandbox),
            limits: own.and_then(|own| own.limits.as_ref()).unwrap_or(&self.limits),
            agent: own.and_then(|own| own.agent.as_ref()).or(self.agent.as_ref()),
            scorers: own.and_then(|own| own.scorers.as_ref()).unwrap_or(&self.scorers),
        }
    }
}

/// How a sample's epochs become one value: `mean`, `max` or `pass_at_K`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(transform = rules::reduce)]
pub enum Reduce {
    Mean,
    Max,
    PassAt(u32),
}

impl TryFrom<String> for Reduce {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match (text.as_str(), text.strip_prefix("pass_at_").map(str::parse)) {
            ("mean", _) => Ok(Self::Mean),
            ("max", _) => Ok(Self::Max),
            (_, Some(Ok(k @ 1..))) => Ok(Self::PassAt(k)),
            _ => Err(format!("`{text}` is not `mean`, `max` or `pass_at_K`, such as `pass_at_3`")),
        }
    }
}

impl From<Reduce> for String {
    fn from(reduce: Reduce) -> Self {
        match reduce {
            Reduce::Mean => "mean".into(),
            Reduce::Max => "max".into(),
            Reduce::PassAt(k) => format!("pass_at_{k}"),
        }
    }
}

/// For each trial.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[schemars(range(min = 1))]
    pub turns: u32,
    #[schemars(transform = rules::seconds)]
    pub time: Seconds,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules::positive)]
    pub cost: Option<f64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { turns: 250, time: 3600.0, tokens: None, cost: None }
    }
}

/// For the run, over all workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules::positive)]
    pub cost: Option<f64>,
}

/// `false` leaves the `submit` tool out, so that a reply with no tool call ends the trial.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
pub enum Submit {
    Offered(bool),
    Custom { message: String },
}

impl Default for Submit {
    fn default() -> Self {
        Self::Offered(true)
    }
}

impl Submit {
    /// What the tool answers, or `None` when there is no such tool.
    pub fn message(&self) -> Option<&str> {
        match self {
            Self::Offered(offered) => offered.then_some("[TASK SUBMITTED]"),
            Self::Custom { message } => Some(message),
        }
    }
}

/// A command-line agent that replaces the built-in loop.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    pub run: String,
    /// Runs first, off the clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub install: Option<String>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub env: IndexMap<String, Template>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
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
    #[serde(default = "middle_of_the_scale")]
    #[schemars(range(min = 0, max = 100))]
    pub threshold: f64,
    /// Whether a blocked call also ends the trial.
    #[serde(default)]
    pub stop: bool,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub generate: Map<String, Value>,
}

fn middle_of_the_scale() -> f64 {
    50.0
}

/// A gate for CI: the run exits with 4 when it is missed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Require {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_errored: Option<u64>,
    #[serde(flatten)]
    pub scores: IndexMap<String, Requirement>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Requirement {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    /// A run that this one must not be significantly worse than.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_worse_than: Option<String>,
}
