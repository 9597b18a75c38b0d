//! Checks a plan against this installation, and pins what it names there: tools, prices and other runs.

use evalq_core::diagnostics::{Diagnostic, Diagnostics};
use evalq_core::lane;
use evalq_core::plan::{LibraryTool, LibraryVersion, NamedAgent, Plan};
use evalq_core::providers::split_model;
use evalq_core::report::ToolRecord;
use evalq_evalfile::agents::is_built_in;
use evalq_evalfile::spec::Places;
use evalq_evalfile::submission::Submission;
use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::people::{Caller, Submitter, check_prices};
use crate::{Coordinator, Rules};

const MOST_REUSED_RUNS: usize = 256;

/// The checks that need settings but no database. `offered` lists the capabilities of live workers.
pub fn check_locally(plan: &Plan, places: &Places, rules: &Rules, offered: &[String]) -> Result<(), Diagnostics> {
    let mut diagnostics = Vec::new();
    for model in plan.models() {
        let provider = split_model(model).map_or(model, |(provider, _)| provider);
        if let (Err(why), false) = (rules.catalogue.knows(provider), offered.contains(&lane::provider(provider))) {
            diagnostics.push(places.diagnostic_with_model(plan, model, why));
        }
        let limited = Some(model) == plan.model.as_deref() && plan.tasks().any(|task| task.limits.cost.is_some());
        if (limited || plan.budget.cost.is_some())
            && !rules.prices.contains_key(model)
            && !plan.prices.contains_key(model)
        {
            diagnostics.push(places.diagnostic_with_model(plan, model, unpriced(model)));
        }
    }
    let mut refusals: Vec<_> =
        plan.sandboxes().into_iter().flat_map(|sandbox| rules.policy.refusals(sandbox)).collect();
    match plan.inspect.as_ref().map(|task| &task.image) {
        Some(Some(image)) => refusals.extend(rules.policy.refusals(&image.sandbox())),
        Some(None) => diagnostics.extend(rules.policy.may_host_python().err().map(Diagnostic::new)),
        None => {}
    }
    for NamedAgent { package, .. } in plan.named_agents().iter().filter(|_| plan.rescores.is_none()) {
        let refusal = rules.policy.may_install(package, || is_built_in(package)).err();
        diagnostics.extend(refusal.map(|why| places.diagnostic(&["agent"], why)));
    }
    refusals.sort_unstable();
    refusals.dedup();
    diagnostics.extend(refusals.into_iter().map(|why| places.diagnostic(&["sandbox"], why)));
    if diagnostics.is_empty() { Ok(()) } else { Err(Diagnostics(diagnostics)) }
}

pub(crate) fn unpriced(model: &str) -> String {
    format!("a cost limit needs a price for `{model}`; give one under [prices.\"{model}\"] in evalq.toml")
}

impl Coordinator {
    /// Looks up the library and native entries, and only those.
    pub(super) async fn pin_tools(
        &self,
        submission: &Submission,
    ) -> Result<(Vec<ToolRecord>, IndexMap<String, LibraryTool>)> {
        let (mut records, mut library, mut diagnostics) = (Vec::new(), IndexMap::new(), Vec::<Diagnostic>::new());
        for (key, entry) in &submission.eval.tools {
            let key = key.clone();
            if let Some(function) = entry.function.clone() {
                records.push(ToolRecord::Function { key, function });
                continue;
            }
            if let Some(schema) = entry.schema.clone() {
                records.push(ToolRecord::Inline {
                    key,
                    schema,
                    description: entry.description.clone().unwrap_or_default(),
                });
                continue;
            }
            if entry.builtin.is_some() {
                records.push(ToolRecord::Builtin { key });
                continue;
            }
            let version = if let Some(LibraryVersion::Number(version)) = entry.library { Some(version) } else { None };
            let problem = match self.store.library_tool(&key, version).await? {
                Some(found) if entry.native.is_some() && found.tool.entry.native != entry.native => {
                    format!("the library's `{key}` is not that native tool")
                }
                Some(found) if found.tool.entry.native.is_some() && !entry.deny.is_empty() => {
                    format!("`{key}` is run by the provider, so `deny` cannot stop it")
                }
                Some(found) => {
                    records.push(ToolRecord::Library { key: key.clone(), version: found.version });
                    library.insert(key, found.tool);
                    continue;
                }
                None => {
                    let which = version.map(|version| format!("version {version} of ")).unwrap_or_default();
                    format!("the library has no {which}`{key}`; add it with `evalq tools push`")
                }
            };
            diagnostics.push(submission.places.diagnostic(&["tools", &key], problem));
        }
        if diagnostics.is_empty() { Ok((records, library)) } else { Err(Diagnostics(diagnostics).into()) }
    }

    /// Checks the plan, and pins its prices and the runs that it is held against.
    pub(super) async fn finish_plan(&self, plan: &mut Plan, places: &Places, caller: &Caller) -> Result<()> {
        let offered: Vec<_> = self.store.workers().await?.into_iter().flat_map(|worker| worker.capabilities).collect();
        check_locally(plan, places, &self.rules, &offered)?;
        let priced = plan
            .models()
            .into_iter()
            .filter_map(|model| Some((model.to_string(), *self.rules.prices.get(model).or(plan.prices.get(model))?)));
        plan.prices = priced.collect();
        if plan.python.is_some() {
            // Its code may call any model.
            plan.prices.extend(self.rules.prices.clone());
        }
        if let Some(token) = self.token_with_credit(caller.name()).await? {
            check_prices(&token, plan)?;
        }
        for (score, requirement) in &mut plan.require.scores {
            if let Some(baseline) = &mut requirement.no_worse_than {
                *baseline = match self.find_for(caller, baseline).await {
                    Ok(run) => run.id.0,
                    Err(Error::NotFound(why)) => {
                        return Err(
                            Diagnostics::from(places.diagnostic(&["require", score, "no_worse_than"], why)).into()
                        );
                    }
                    Err(other) => return Err(other),
                };
            }
        }
        Ok(())
    }

    pub(super) async fn pin_reused_runs(&self, plan: &mut Plan, submitter: &Submitter) -> Result<()> {
        if submitter.reuse.len() > MOST_REUSED_RUNS {
            return Err(Error::invalid(format!("a run may reuse at most {MOST_REUSED_RUNS} others")));
        }
        plan.reuses.clear();
        for name in &submitter.reuse {
            let source = self.find_for(&submitter.caller, name).await?;
            // A run that only scores asks for none of those turns.
            if let (Some(point), None) = (&source.header.forked_from, &plan.rescores) {
                return Err(Error::invalid(format!(
                    "run {} is a fork, and its epochs share their first turns; reuse run {} instead",
                    source.id, point.run
                )));
            }
            let generate = self.store.plan(&source.id).await?.generate;
            plan.reuses.insert(source.id, generate);
        }
        Ok(())
    }
}
