//! The eval file's top level.

use evalq_core::inspect::InspectTask;
use evalq_core::plan::{
    Agent, Budget, Expression, Limits, Monitor, PythonFunction, PythonSpec, Reduce, Require, SandboxSpec, ScorerSpec,
    SolverEntry, Submit, Template, ToolEntry, User,
};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Choices, Dataset, Fewshot, Shuffle};

pub const MAX_EPOCHS: u32 = 10_000;
/// Often written outside `generate`, where they would do nothing.
pub(crate) const GENERATE_KEYS: [&str; 4] = ["temperature", "top_p", "max_tokens", "reasoning_effort"];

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
    pub solver: Option<SolverEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub python: Option<PythonSpec>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inspect: Option<InspectTask>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<User>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub monitor: Option<Monitor>,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub scorers: IndexMap<String, ScorerSpec>,
    /// Numbers about the whole run, which Python functions compute from its trials.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub metrics: IndexMap<String, PythonFunction>,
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
            solver: None,
            python: None,
            inspect: None,
            user: None,
            monitor: None,
            scorers: IndexMap::new(),
            metrics: IndexMap::new(),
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

/// The same parts as they are written, at the top of the eval or in one override.
pub(crate) struct Parts<'a> {
    /// Of the map that holds them.
    pub key: Vec<&'a str>,
    pub sandbox: Option<&'a SandboxSpec>,
    pub agent: Option<&'a Agent>,
    pub scorers: Option<&'a IndexMap<String, ScorerSpec>>,
}

impl<'a> Parts<'a> {
    pub fn key_of(&self, steps: &[&'a str]) -> Vec<&'a str> {
        [&self.key, steps].concat()
    }
}

impl Eval {
    /// The eval's own, then those of each override.
    pub(crate) fn parts(&self) -> impl Iterator<Item = Parts<'_>> {
        let Self { sandbox, agent, scorers, .. } = self;
        let top = Parts { key: Vec::new(), sandbox: Some(sandbox), agent: agent.as_ref(), scorers: Some(scorers) };
        [top].into_iter().chain(self.overrides.iter().map(|(id, Override { sandbox, agent, scorers, .. })| Parts {
            key: vec!["overrides", id],
            sandbox: sandbox.as_ref(),
            agent: agent.as_ref(),
            scorers: scorers.as_ref(),
        }))
    }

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
