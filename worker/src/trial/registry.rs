//! Solvers, tools and scorers written in Rust, for a binary of your own.

use std::sync::Arc;

use anyhow::Context;
use evalq_core::lane;
use evalq_core::plan::{Custom, Plan, ScorerSpec, SolverSpec};
use evalq_evalfile::spec::Extensions;
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::context::Scorer;
use crate::python::{FunctionScorer, FunctionSolver, Functions};
use crate::scorers;
use crate::solvers::{Solver, ToolLoop};
use crate::tools::DeferredTool;

/// Makes a component from the eval's `options`.
type Factory<T> = Arc<dyn Fn(&Map<String, Value>) -> anyhow::Result<Arc<T>> + Send + Sync>;

/// What a binary adds to evalq. A trial goes only to a worker whose registry has all that its eval names.
#[derive(Clone, Default)]
pub struct Registry {
    pub(super) tools: IndexMap<String, Arc<dyn DeferredTool>>,
    scorers: IndexMap<String, Factory<dyn Scorer>>,
    solvers: IndexMap<String, Factory<dyn Solver>>,
}

fn from_options<T: DeserializeOwned>(options: &Map<String, Value>) -> anyhow::Result<Arc<T>> {
    Ok(Arc::new(serde_json::from_value(options.clone().into())?))
}

fn make<T: ?Sized>(kind: &str, factories: &IndexMap<String, Factory<T>>, custom: &Custom) -> anyhow::Result<Arc<T>> {
    let Custom { name, options } = custom;
    let factory = factories.get(name).with_context(|| format!("this evalq has no {kind} `{name}`"))?;
    factory(options).with_context(|| format!("the `options` of the {kind} `{name}`"))
}

impl Registry {
    /// Lets an eval say `builtin: NAME`.
    #[must_use]
    pub fn tool(mut self, name: &str, tool: impl DeferredTool + 'static) -> Self {
        self.tools.insert(name.into(), Arc::new(tool));
        self
    }

    /// Lets an eval say `{type: custom, name: NAME}`.
    #[must_use]
    pub fn scorer(mut self, name: &str, scorer: impl Scorer + 'static) -> Self {
        let scorer: Arc<dyn Scorer> = Arc::new(scorer);
        let factory = move |options: &Map<_, _>| options.is_empty().then(|| scorer.clone()).context("it takes none");
        self.scorers.insert(name.into(), Arc::new(factory));
        self
    }

    /// The same for a scorer that is read from the entry's `options`.
    #[must_use]
    pub fn scorer_with_options<T: Scorer + DeserializeOwned + 'static>(mut self, name: &str) -> Self {
        self.scorers.insert(name.into(), Arc::new(|options| Ok(from_options::<T>(options)? as Arc<dyn Scorer>)));
        self
    }

    /// Lets an eval say `solver: {name: NAME}`. The solver is read from the entry's `options`.
    #[must_use]
    pub fn solver<T: Solver + DeserializeOwned + 'static>(mut self, name: &str) -> Self {
        self.solvers.insert(name.into(), Arc::new(|options| Ok(from_options::<T>(options)? as Arc<dyn Solver>)));
        self
    }

    /// The names, for validation.
    pub fn extensions(&self) -> Extensions {
        Extensions {
            tools: self.tools.keys().cloned().collect(),
            scorers: self.scorers.keys().cloned().collect(),
            solvers: self.solvers.keys().cloned().collect(),
        }
    }

    /// Whether the plan's custom solver and scorers take the options that it gives them.
    pub fn check(&self, plan: &Plan) -> anyhow::Result<()> {
        for task in plan.tasks() {
            if let SolverSpec::Custom(custom) = task.solver {
                make("solver", &self.solvers, custom)?;
            }
            for scorer in task.scorers.values() {
                if let ScorerSpec::Custom(custom) = scorer {
                    make("scorer", &self.scorers, custom)?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn capabilities(&self) -> impl Iterator<Item = String> {
        let tools = self.tools.keys().map(|name| lane::tool(name));
        tools
            .chain(self.scorers.keys().map(|name| lane::scorer(name)))
            .chain(self.solvers.keys().map(|name| lane::solver(name)))
    }

    pub(super) fn make_scorer(&self, spec: &ScorerSpec, functions: &Arc<Functions>) -> anyhow::Result<Arc<dyn Scorer>> {
        match spec {
            ScorerSpec::Custom(custom) => make("scorer", &self.scorers, custom),
            ScorerSpec::Python(spec) => {
                Ok(Arc::new(FunctionScorer { functions: functions.clone(), spec: spec.clone() }))
            }
            built_in => scorers::build(built_in),
        }
    }

    pub(super) fn make_solver(&self, spec: &SolverSpec, functions: &Arc<Functions>) -> anyhow::Result<Arc<dyn Solver>> {
        match spec {
            SolverSpec::Function(spec) => {
                Ok(Arc::new(FunctionSolver { functions: functions.clone(), spec: spec.clone() }))
            }
            SolverSpec::Loop => Ok(Arc::new(ToolLoop)),
            SolverSpec::Agent(agent) => Ok(Arc::new(agent.clone())),
            SolverSpec::Custom(custom) => make("solver", &self.solvers, custom),
        }
    }
}
