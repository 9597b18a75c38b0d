//! From a valid submission to a run: the checks that depend on this installation, pinning, and storing.

use evalq_backends::store::{Fact, NewRun, Owner, Request, RunHeader, StoredAsset, with_retry};
use evalq_backends::telemetry::{self, spans};
use evalq_core::diagnostics::{Diagnostic, Diagnostics};
use evalq_core::events::Event;
use evalq_core::lane;
use evalq_core::plan::{LibraryTool, LibraryVersion, NamedAgent, Plan};
use evalq_core::providers::split_model;
use evalq_core::report::ToolRecord;
use evalq_core::sample::StoredSample;
use evalq_core::trial::{RunId, TrialNumber};
use evalq_evalfile::agents::is_built_in;
use evalq_evalfile::spec::Places;
use evalq_evalfile::submission::Submission;
use indexmap::IndexMap;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::error::{Error, Result, blocking};
use crate::people::{Caller, Submitter, check_prices};
use crate::{Coordinator, Rules};

/// Beyond this many trials, an eval is probably a mistake.
const MOST_TRIALS: u64 = 100_000_000;
const MOST_REUSED_RUNS: usize = 256;
/// Of the samples that one transaction stores.
const BATCH_ROWS: usize = 2000;
const BATCH_BYTES: usize = 4 << 20;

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

/// A run that is ready to be stored.
pub(crate) struct Draft {
    pub plan: Plan,
    /// As readers are shown it.
    pub eval: Value,
    pub tools: Vec<ToolRecord>,
    pub samples: u64,
    /// Of a fork: the trial that it is made from, and that trial's log.
    pub forked: Option<(TrialNumber, Vec<Event>)>,
    /// Beside the submission's.
    pub notes: Vec<String>,
}

impl Draft {
    pub fn new(plan: Plan, eval: Value, tools: Vec<ToolRecord>, samples: u64) -> Self {
        Self { plan, eval, tools, samples, forked: None, notes: Vec::new() }
    }
}

impl Coordinator {
    /// Returns `id`, or the run that an earlier copy of the same request made.
    pub async fn admit(&self, id: RunId, submission: Submission, submitter: Submitter) -> Result<RunId> {
        if let Some(earlier) = self.earlier_answer(submitter.request.as_ref()).await? {
            return Ok(earlier);
        }
        let span = spans::submit(&id, &submission.eval.name);
        spans::within(span, "not_admitted", self.admit_new(id, submission, submitter)).await
    }

    async fn admit_new(&self, id: RunId, submission: Submission, submitter: Submitter) -> Result<RunId> {
        let (tools, library) = self.pin_tools(&submission).await?;
        let (plan, eval) = (submission.compile(&library), json!(submission.eval));
        let draft = Draft::new(plan, eval, tools, submission.sample_count);
        let numbered = (0..).zip(submission.samples()?).map(|(n, sample)| Ok((n, sample?)));
        self.store_run(id, draft, Some(&submission), numbered, submitter).await
    }

    pub(crate) async fn earlier_answer(&self, request: Option<&Request>) -> Result<Option<RunId>> {
        let Some(request) = request else { return Ok(None) };
        match self.store.run_for_request(&request.key).await? {
            Some((_, digest)) if digest != request.digest => {
                Err(Error::Conflict("this idempotency key was used for a different submission".into()))
            }
            earlier => Ok(earlier.map(|(run, _)| run)),
        }
    }

    /// Looks up the library and native entries, and only those.
    async fn pin_tools(&self, submission: &Submission) -> Result<(Vec<ToolRecord>, IndexMap<String, LibraryTool>)> {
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
    async fn finish_plan(&self, plan: &mut Plan, places: &Places, caller: &Caller) -> Result<()> {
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

    pub(crate) async fn store_run(
        &self,
        id: RunId,
        mut draft: Draft,
        submission: Option<&Submission>,
        samples: impl Iterator<Item = Result<(i64, StoredSample)>> + Send + 'static,
        submitter: Submitter,
    ) -> Result<RunId> {
        if draft.samples * u64::from(draft.plan.epochs) > MOST_TRIALS {
            return Err(Error::invalid(format!(
                "a run may have at most {MOST_TRIALS} trials, which is samples times epochs"
            )));
        }
        let nowhere = Places::default();
        self.finish_plan(&mut draft.plan, submission.map_or(&nowhere, |it| &it.places), &submitter.caller).await?;
        if submitter.reuse.len() > MOST_REUSED_RUNS {
            return Err(Error::invalid(format!("a run may reuse at most {MOST_REUSED_RUNS} others")));
        }
        draft.plan.reuses.clear();
        for name in &submitter.reuse {
            let source = self.find_for(&submitter.caller, name).await?.id;
            let Plan { generate, fork, .. } = self.store.plan(&source).await?;
            if let Some(fork) = fork {
                let advice = format!("its epochs share their first turns; reuse run {} instead", fork.from.run);
                return Err(Error::invalid(format!("run {source} is a fork, and {advice}")));
            }
            draft.plan.reuses.insert(source, generate);
        }
        let opened = async {
            self.fill(&id, &submitter, draft, submission, samples).await?;
            Ok::<_, Error>(with_retry(|| self.store.open_run(&id, submitter.request.as_ref())).await?)
        };
        let opened = opened.await;
        if let Ok(true) = opened {
            self.new_work.notify_one();
            return Ok(id);
        }
        // If this fails too, the run stays hidden until upkeep removes it.
        let _ = self.store.delete_run(&id).await;
        opened?;
        self.earlier_answer(submitter.request.as_ref())
            .await?
            .ok_or_else(|| Error::Conflict("the run was deleted".into()))
    }

    async fn fill(
        &self,
        id: &RunId,
        submitter: &Submitter,
        Draft { plan, eval, tools, samples: count, forked, notes }: Draft,
        submission: Option<&Submission>,
        samples: impl Iterator<Item = Result<(i64, StoredSample)>> + Send + 'static,
    ) -> Result<()> {
        let store = &self.store;
        let traceparent = telemetry::traceparent(&tracing::Span::current());
        let (name, model, params) = (plan.name.clone(), plan.model.clone(), plan.params.clone());
        let agents = plan.named_agents().iter().map(NamedAgent::record).collect();
        let header = RunHeader {
            name,
            model,
            params,
            tools,
            agents,
            skipped: submission.map(|it| it.skipped.clone()).unwrap_or_default(),
            sources: submission.map(|it| it.sources.clone()).unwrap_or_default(),
            max_errored: plan.require.max_errored,
            forked_from: plan.fork.as_ref().map(|fork| fork.from.clone()),
            generated_in: plan.rescores.clone(),
            reduce: Some(plan.reduce.first()),
            reuses: plan.reuses.keys().cloned().collect(),
        };
        let new = NewRun {
            id,
            plan: &plan,
            eval: &eval.to_string(),
            header: &header,
            samples: count as i64,
            traceparent: traceparent.as_deref(),
            owner: submitter.caller.name(),
            priority: submitter.priority.into(),
        };
        store.begin_run(new).await?;

        let (batches, mut received) = mpsc::channel(1);
        let storing = async move {
            while let Some(batch) = received.recv().await {
                let batch: Vec<_> = batch;
                with_retry(|| store.add_samples(id, &batch)).await?;
            }
            Ok(())
        };
        tokio::try_join!(blocking(move || send_in_batches(samples, &batches)), storing)?;

        for asset in submission.iter().flat_map(|it| &it.assets) {
            let stored = StoredAsset { kind: asset.kind, blob: store.put_blob(id, Owner::Eval, &asset.file).await? };
            with_retry(|| store.settle_fact(id, Fact::Asset, &asset.name, &stored)).await?;
        }
        for note in submission.iter().flat_map(|it| &it.notes).chain(&notes) {
            with_retry(|| store.settle_fact(id, Fact::Note, note, &())).await?;
        }
        if let Some((fork, (trial, log))) = plan.fork.as_ref().zip(forked) {
            with_retry(|| store.settle_fact(id, Fact::ForkedLog, "", &log)).await?;
            store.link_fork((&fork.from.run, trial), id).await?;
        }
        let mut shared = 0;
        for source in plan.reuses.keys() {
            shared += store.link_source(id, (count as i64, plan.epochs.into()), &self.find(&source.0).await?).await?;
        }
        if shared == 0 && !plan.reuses.is_empty() {
            let note = "nothing can be reused, since no run that was named has any of this run's sample ids";
            with_retry(|| store.settle_fact(id, Fact::Note, note, &())).await?;
        }
        if let Some(original) = &plan.rescores {
            store.copy_generations(original, id, count as i64 * i64::from(plan.epochs)).await?;
        }
        Ok(())
    }
}

fn send_in_batches(
    samples: impl Iterator<Item = Result<(i64, StoredSample)>>,
    batches: &mpsc::Sender<Vec<(i64, StoredSample)>>,
) -> Result<()> {
    let mut samples = samples.peekable();
    while samples.peek().is_some() {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH_ROWS
            && bytes < BATCH_BYTES
            && let Some((n, sample)) = samples.next().transpose()?
        {
            bytes += sample.json.len();
            batch.push((n, sample));
        }
        if batches.blocking_send(batch).is_err() {
            break;
        }
    }
    Ok(())
}
