//! What a plan needs of a worker: models, sandboxes, Python packages, and code that is compiled in.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use serde_json::json;

use super::{Custom, FunctionKind, Plan, SandboxKind, SandboxSpec, ScorerSpec, SolverSpec, Task, ToolSource, User};
use crate::flow::Dependencies;
use crate::hash::short_hash;
use crate::lane::{self, Lane};
use crate::providers::split_model;

impl Plan {
    /// The models that the run will call, the one under test first.
    pub fn models(&self) -> Vec<&str> {
        if self.only_rebuilds() {
            return Vec::new();
        }
        let user = if let Some(User::Model { model, .. }) = &self.user { Some(model) } else { None };
        let monitor = self.monitor.as_ref().map(|monitor| &monitor.model);
        let solving = self.model.iter().chain(user).chain(monitor).map(String::as_str);
        let solving = solving.chain(self.custom_solvers().filter_map(Custom::model)).filter(|_| self.solves());
        let judges = self.tasks().flat_map(|task| task.scorers.values()).filter_map(ScorerSpec::model);
        let of_python = self.python.iter().flat_map(|python| &python.models).map(String::as_str);
        IndexSet::<_>::from_iter(solving.chain(judges).chain(of_python)).into_iter().collect()
    }

    /// Whether the model works in a sandbox in this task.
    pub fn gives_sandbox(&self, task: Task) -> bool {
        matches!(task.solver, SolverSpec::Agent(_))
            || !task.steps.is_empty()
            || self.inspect.as_ref().is_some_and(|inspect| inspect.has_sandbox)
            || self.tools.values().any(|tool| matches!(tool.source, ToolSource::Command(_)))
    }

    /// Every sandbox that a trial is known to start.
    pub fn sandboxes(&self) -> Vec<&SandboxSpec> {
        let (mut sandboxes, has_functions) =
            (Vec::new(), self.functions().iter().any(|it| it.kind != FunctionKind::Metric));
        for task in self.tasks().skip(self.all_overridden.into()) {
            // Custom code may ask for one, which is known only where the eval describes it.
            let has_code = has_functions || (self.solves() && matches!(task.solver, SolverSpec::Custom(_)));
            let is_used = self.solves() || self.inspect.is_some();
            if (is_used && self.gives_sandbox(task)) || (has_code && task.sandbox.kind() == SandboxKind::Image) {
                sandboxes.push(task.sandbox);
            }
            sandboxes.extend(task.scorers.values().filter_map(|scorer| match scorer {
                ScorerSpec::Command(command) => Some(command.sandbox.as_ref().unwrap_or(task.sandbox)),
                _ => None,
            }));
            let verifiers = task.steps.iter().flat_map(|step| &step.verifier).filter(|_| self.solves());
            sandboxes.extend(verifiers.flat_map(|verifier| &verifier.sandbox));
        }
        sandboxes
    }

    pub fn lane(&self) -> Lane {
        let providers = self.models().into_iter().filter_map(split_model).map(|(provider, _)| lane::provider(provider));
        let mut needs: BTreeSet<_> = providers.collect();
        needs.extend(self.sandboxes().into_iter().map(|sandbox| sandbox.kind().name().into()));
        needs.extend(self.tasks().flat_map(|task| task.scorers.values()).filter_map(|scorer| match scorer {
            ScorerSpec::Custom(custom) => Some(lane::scorer(&custom.name)),
            _ => None,
        }));
        needs.extend(self.python.as_ref().map(|python| lane::python(&python.packages)));
        needs.extend(self.inspect.as_ref().map(|inspect| match inspect.image {
            Some(_) => SandboxKind::Image.name().into(),
            None => lane::HOST_PYTHON.into(),
        }));
        if !self.functions().is_empty() {
            needs.insert(SandboxKind::NoImage.name().into());
        }
        if self.solves() {
            needs.extend(self.custom_solvers().map(|custom| lane::solver(&custom.name)));
            needs.extend(self.tools.values().filter_map(|tool| match &tool.source {
                ToolSource::Custom(name) => Some(lane::tool(name)),
                _ => None,
            }));
        }
        Lane::new(needs, self.solves() && self.tasks().any(|task| self.gives_sandbox(task)))
    }

    pub fn dependencies(&self) -> Dependencies {
        // What goes into a sandbox comes with the run, and needs nothing of the host.
        let from_host = |spec: &SandboxSpec| {
            let (files, setup, env, healthcheck) = Default::default();
            short_hash(json!(SandboxSpec { files, setup, env, healthcheck, ..spec.clone() }).to_string())
        };
        let sandboxes = BTreeSet::from_iter(self.sandboxes().into_iter().map(from_host));
        Dependencies {
            models: self.models().into_iter().map(String::from).collect(),
            sandboxes: short_hash(json!([sandboxes, self.recipes]).to_string()),
        }
    }

    pub(super) fn solves(&self) -> bool {
        self.rescores.is_none()
    }

    fn custom_solvers(&self) -> impl Iterator<Item = &Custom> {
        self.tasks().filter_map(|task| if let SolverSpec::Custom(custom) = task.solver { Some(custom) } else { None })
    }
}
