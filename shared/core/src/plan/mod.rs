//! A compiled eval, which is what a run stores and workers read. All that could change while it runs is pinned.

mod agent;
mod container;
mod conversation;
mod inspect;
mod limits;
mod needs;
mod network;
mod python;
mod reduce;
pub mod rules;
mod sandbox;
mod scorers;
mod steps;
mod tool_entry;
mod tools;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::agent::*;
pub use self::container::*;
pub use self::conversation::*;
pub use self::inspect::*;
pub use self::limits::*;
pub use self::network::*;
pub use self::python::*;
pub use self::reduce::*;
pub use self::sandbox::*;
pub use self::scorers::*;
pub use self::steps::*;
pub use self::tool_entry::*;
pub use self::tools::{CommandTool, SUBMIT, ScorerOffer, Source, ToolSource, ToolSpec, compile_tools};
use crate::fork::Fork;
use crate::providers::Price;
use crate::trial::RunId;

/// Jinja over the TaskState.
pub type Template = String;
/// A Jinja expression over the TaskState, without braces.
pub type Expression = String;
pub type Seconds = f64;

/// A change to this format takes a new version, and a migration of the stored plans.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum PlanVersion {
    #[default]
    V1,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub version: PlanVersion,
    pub name: String,
    /// The model under test, as `provider/model`.
    pub model: Option<String>,
    pub generate: Map<String, Value>,
    pub system: Option<Template>,
    pub params: Map<String, Value>,
    pub epochs: u32,
    pub reduce: Reductions,
    /// Whether standard errors are by cluster.
    pub clustered: bool,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub metrics: IndexMap<String, PythonFunction>,
    pub budget: Budget,
    pub require: Require,
    /// With `submit`, where it is offered.
    pub tools: IndexMap<String, ToolSpec>,
    /// Of the named agents, by name.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub recipes: IndexMap<String, Recipe>,
    pub user: Option<User>,
    pub monitor: Option<Monitor>,
    /// Set where the run needs Python.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub python: Option<PythonSpec>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inspect: Option<InspectTask>,
    pub default_task: DefaultTask,
    /// By sample id.
    pub overrides: IndexMap<String, TaskOverride>,
    /// Each sample has an override, as Harbor tasks do, so none runs the default task as it is.
    pub all_overridden: bool,
    /// By `provider/model`.
    pub prices: IndexMap<String, Price>,
    /// The run whose generations this one scores, making none of its own.
    pub rescores: Option<RunId>,
    /// The runs whose replies answer this one's calls where they can, each with its `generate`.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub reuses: IndexMap<RunId, Map<String, Value>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fork: Option<Fork>,
    /// In a fork and its rescores, the epoch that templates read: that of the trial which took the first turns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen_epoch: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "there is one for each task, beside a far larger sandbox")]
pub enum SolverSpec {
    /// The built-in loop.
    #[default]
    Loop,
    Agent(Agent),
    Custom(Custom),
    Function(PythonFunction),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DefaultTask {
    pub sandbox: SandboxSpec,
    pub limits: Limits,
    pub solver: SolverSpec,
    pub scorers: IndexMap<String, ScorerSpec>,
}

/// Only what differs is stored, since there may be one for each of many samples.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskOverride {
    pub sandbox: Option<SandboxSpec>,
    pub limits: Option<Limits>,
    pub solver: Option<SolverSpec>,
    pub scorers: Option<IndexMap<String, ScorerSpec>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
}

/// The settings that may differ between samples, as they hold for one.
#[derive(Clone, Copy, Debug)]
pub struct Task<'a> {
    pub sandbox: &'a SandboxSpec,
    pub limits: &'a Limits,
    pub solver: &'a SolverSpec,
    pub scorers: &'a IndexMap<String, ScorerSpec>,
    /// Only a Harbor task has any.
    pub steps: &'a [Step],
}

impl Plan {
    pub fn task(&self, sample_id: &str) -> Task<'_> {
        self.task_with(self.overrides.get(sample_id))
    }

    /// The default task, then one for each override.
    pub fn tasks(&self) -> impl Iterator<Item = Task<'_>> {
        [None].into_iter().chain(self.overrides.values().map(Some)).map(|own| self.task_with(own))
    }

    /// The scorer whose 0 stands for this named value in a trial that has no named values.
    pub fn scorer_whose_zero_counts_for<'a>(&self, name: &'a str) -> Option<&'a str> {
        let (scorer, _) = name.split_once('.')?;
        let counts = |task: Task| task.scorers.get(scorer).is_some_and(ScorerSpec::zero_counts_for_named_values);
        self.tasks().any(counts).then_some(scorer)
    }

    fn task_with<'a>(&'a self, own: Option<&'a TaskOverride>) -> Task<'a> {
        let DefaultTask { sandbox, limits, solver, scorers } = &self.default_task;
        Task {
            sandbox: own.and_then(|own| own.sandbox.as_ref()).unwrap_or(sandbox),
            limits: own.and_then(|own| own.limits.as_ref()).unwrap_or(limits),
            solver: own.and_then(|own| own.solver.as_ref()).unwrap_or(solver),
            scorers: own.and_then(|own| own.scorers.as_ref()).unwrap_or(scorers),
            steps: own.map_or(&[], |own| &own.steps),
        }
    }

    /// Whether the run completes only when a worker has computed metrics from its finished trials.
    pub fn has_metrics(&self) -> bool {
        self.fork.is_none() && (!self.metrics.is_empty() || self.inspect.is_some())
    }

    /// Whether the built-in loop solves this sample. Any other solver keeps a state of its own.
    pub fn has_loop_for(&self, sample_id: &str) -> bool {
        self.inspect.is_none() && matches!(self.task(sample_id).solver, SolverSpec::Loop)
    }

    /// Whether it is a fork that ends once it has rebuilt its files.
    pub fn only_rebuilds(&self) -> bool {
        self.fork.as_ref().is_some_and(|fork| fork.stops)
    }

    /// Whether calls to this model may cost something that the run cannot count.
    pub fn lacks_price_for(&self, model: &str) -> bool {
        !self.prices.contains_key(model) && !crate::words::is_replay(Some(model))
    }

    pub fn submit_takes_answer(&self) -> bool {
        self.tools.get(SUBMIT).is_some_and(|tool| matches!(tool.source, ToolSource::Submit { takes_answer: true, .. }))
    }
}
