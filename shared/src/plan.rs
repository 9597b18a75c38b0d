//! An eval as admitted, with everything pinned that could change while it runs.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::lane::{self, Lane};
use crate::providers::{Price, split_model};
use crate::spec::{Eval, LibraryTool, SandboxSpec, ScorerSpec, ToolEntry};
use crate::trial::RunId;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub eval: Eval,
    /// The definition behind each library and native entry.
    pub library: IndexMap<String, LibraryTool>,
    /// By `provider/model`.
    pub prices: IndexMap<String, Price>,
    /// The run whose generations this one scores, making none of its own.
    pub rescores: Option<RunId>,
    /// Whether each sample has an override, as Harbor tasks do, so that none has the eval's own task.
    #[serde(default)]
    pub all_overridden: bool,
}

impl Plan {
    /// The models that the run will call.
    pub fn models(&self) -> Vec<&str> {
        if self.rescores.is_none() {
            return self.eval.models();
        }
        let judges = self.scorers().filter_map(|scorer| match scorer {
            ScorerSpec::Judge(judge) => Some(judge.model.as_str()),
            _ => None,
        });
        judges.collect()
    }

    /// Every sandbox that a trial may start.
    pub fn sandboxes(&self) -> Vec<&SandboxSpec> {
        let mut sandboxes = Vec::new();
        for task in self.eval.tasks().skip(self.all_overridden.into()) {
            if self.rescores.is_none() && (task.agent.is_some() || self.tools_need_sandbox()) {
                sandboxes.push(task.sandbox);
            }
            sandboxes.extend(task.scorers.values().filter_map(|scorer| match scorer {
                ScorerSpec::Command(command) => Some(command.sandbox.as_ref().unwrap_or(task.sandbox)),
                _ => None,
            }));
        }
        sandboxes
    }

    pub fn lane(&self) -> Lane {
        let providers = self.models().into_iter().filter_map(split_model).map(|(provider, _)| lane::provider(provider));
        let mut needs: BTreeSet<_> = providers.collect();
        needs.extend(self.sandboxes().into_iter().map(|sandbox| sandbox.kind().name().into()));
        needs.extend(self.scorers().filter_map(|scorer| match scorer {
            ScorerSpec::Custom { name } => Some(lane::scorer(name)),
            _ => None,
        }));
        if self.rescores.is_some() {
            return Lane::new(needs, false);
        }
        let builtins = self.eval.tools.values().filter_map(|entry| entry.builtin.as_deref());
        needs.extend(builtins.filter(|name| !["bash", "run_scorer"].contains(name)).map(lane::tool));
        Lane::new(needs, self.tools_need_sandbox() || self.eval.tasks().any(|task| task.agent.is_some()))
    }

    /// A tool's definition, from the library if it is there, under whatever the eval's own entry adds.
    pub fn tool(&self, key: &str, own: &ToolEntry) -> ToolEntry {
        let Some(LibraryTool { entry: stored, .. }) = self.library.get(key).cloned() else { return own.clone() };
        let own = own.clone();
        ToolEntry {
            description: own.description.or(stored.description),
            when: own.when.or(stored.when),
            timeout: own.timeout.or(stored.timeout),
            user: own.user.or(stored.user),
            max_output: own.max_output.or(stored.max_output),
            service: own.service.or(stored.service),
            watch: [stored.watch, own.watch].concat(),
            deny: [stored.deny, own.deny].concat(),
            options: stored.options.into_iter().chain(own.options).collect(),
            ..stored
        }
    }

    fn scorers(&self) -> impl Iterator<Item = &ScorerSpec> {
        self.eval.tasks().flat_map(|task| task.scorers.values())
    }

    fn tools_need_sandbox(&self) -> bool {
        self.eval.tools.iter().any(|(key, entry)| {
            let entry = self.tool(key, entry);
            entry.schema.is_some() || entry.builtin.as_deref() == Some("bash")
        })
    }
}
