//! The eval file's top level.

use evalq_core::plan::{
    Agent, Budget, Expression, InspectTask, Limits, Monitor, PythonFunction, PythonSpec, Recipe, Reductions, Require,
    SandboxSpec, ScorerSpec, SolverEntry, Step, Submit, Template, ToolEntry, User,
};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use smart_default::SmartDefault;

use super::{Choices, Dataset, Fewshot, Shuffle};

pub const MAX_EPOCHS: u32 = 10_000;
/// Often written outside `generate`, where they would do nothing.
pub(crate) const GENERATE_KEYS: [&str; 4] = ["temperature", "top_p", "max_tokens", "reasoning_effort"];

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, SmartDefault, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Eval {
    /// Defaults to the file's name.
    pub name: String,
    /// `provider/model`.
    pub model: Option<String>,
    /// Sent to the provider. Nothing else is.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub generate: Map<String, Value>,
    /// A path, a list of rows, or a map. A stored eval has none, since its samples are stored.
    pub dataset: Option<Dataset>,
    /// A folder of Harbor tasks beside the eval, or a git URL. They take the place of `dataset`.
    pub harbor: Option<String>,
    pub id: Option<Template>,
    /// A template, or a list of chat messages whose texts are templates.
    pub input: Option<Value>,
    /// A template, or a list of them.
    pub target: Option<Value>,
    /// The options of a multiple-choice question.
    pub choices: Option<Choices>,
    /// Shuffles the choices: `true`, or a seed.
    pub shuffle: Option<Shuffle>,
    /// Worked examples to put first.
    pub fewshot: Option<Fewshot>,
    pub system: Option<Template>,
    #[schemars(range(min = 1, max = MAX_EPOCHS))]
    #[default(1)]
    pub epochs: u32,
    pub reduce: Reductions,
    pub group_by: Option<Expression>,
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
    pub agent: Option<Agent>,
    /// How to install and start named agents, by name. The others are the user's or built in.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub recipes: IndexMap<String, Recipe>,
    pub solver: Option<SolverEntry>,
    pub python: Option<PythonSpec>,
    pub inspect: Option<InspectTask>,
    pub user: Option<User>,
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

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Override {
    pub sandbox: Option<SandboxSpec>,
    pub limits: Option<Limits>,
    pub agent: Option<Agent>,
    pub scorers: Option<IndexMap<String, ScorerSpec>>,
    /// evalq writes these for a Harbor task.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Value>")]
    pub steps: Vec<Step>,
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

    /// Puts a named agent in place of each that the eval has, keeping what is not the old one's own.
    pub(crate) fn use_agent(&mut self, name: &str) {
        let own = self.overrides.values_mut().filter_map(|own| own.agent.as_mut());
        let new = Agent::named(name);
        for agent in own.chain([self.agent.get_or_insert_default()]) {
            if agent.recipe().map(|(name, _)| name) != new.recipe().map(|(name, _)| name) {
                (agent.run, agent.install, agent.args) = Default::default();
            }
            agent.name.clone_from(&new.name);
        }
    }

    /// Whether Harbor tasks' own solutions do all the work.
    pub(crate) fn is_oracle(&self) -> bool {
        let is_solved = |own: &Override| own.steps.first().is_some_and(|step| step.solution.is_some());
        !self.overrides.is_empty() && self.overrides.values().all(is_solved)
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
