//! Stores a valid submission as a run. The run stays hidden until all of it is there.

mod checks;

use evalq_backends::store::{Fact, NewRun, Owner, Request, RunHeader, StoredAsset, with_retry};
use evalq_backends::telemetry::{self, spans};
use evalq_core::blocking::blocking;
use evalq_core::events::Event;
use evalq_core::fork::ForkPoint;
use evalq_core::plan::{NamedAgent, Plan};
use evalq_core::report::ToolRecord;
use evalq_core::sample::StoredSample;
use evalq_core::trial::{RunId, TrialNumber};
use evalq_evalfile::spec::Places;
use evalq_evalfile::submission::Submission;
use serde_json::{Value, json};
use tokio::sync::mpsc;

pub use self::checks::check_locally;
pub(crate) use self::checks::unpriced;
use crate::Coordinator;
use crate::error::{Error, Result};
use crate::people::Submitter;

/// Beyond this many trials, an eval is probably a mistake.
const MOST_TRIALS: u64 = 100_000_000;
/// Of the samples that one transaction stores.
const BATCH_ROWS: usize = 2000;
const BATCH_BYTES: usize = 4 << 20;

/// A run that is ready to be stored.
pub(crate) struct Draft {
    pub plan: Plan,
    /// As readers are shown it.
    pub eval: Value,
    pub tools: Vec<ToolRecord>,
    pub samples: u64,
    /// Of a fork: the trial that it is made from, and that trial's log.
    pub forked: Option<(TrialNumber, Vec<Event>)>,
    /// Of a fork, and of a run that scores one again.
    pub forked_from: Option<ForkPoint>,
    /// Of a run that only scores: the one that took the turns, however many rescored runs lie between.
    pub generated_in: Option<RunId>,
    /// Beside the submission's.
    pub notes: Vec<String>,
}

impl Draft {
    pub fn new(plan: Plan, eval: Value, tools: Vec<ToolRecord>, samples: u64) -> Self {
        Self { plan, eval, tools, samples, forked: None, forked_from: None, generated_in: None, notes: Vec::new() }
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
        let numbered = (0..).zip(submission.samples()).map(|(n, sample)| Ok((n, sample?)));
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
        self.pin_reused_runs(&mut draft.plan, &submitter).await?;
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
        Draft { plan, eval, tools, samples: count, forked, forked_from, generated_in, notes }: Draft,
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
            forked_from,
            generated_in,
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
        let (batches, mut received) = mpsc::channel(1);
        let reading = blocking(move || send_in_batches(samples, &batches));
        store.begin_run(new).await?;

        let storing = async move {
            while let Some(batch) = received.recv().await {
                let batch: Vec<_> = batch;
                with_retry(|| store.add_samples(id, &batch)).await?;
            }
            Ok(())
        };
        tokio::try_join!(reading, storing)?;

        for asset in submission.iter().flat_map(|it| &it.assets) {
            let stored = StoredAsset { kind: asset.kind, blob: store.put_blob(id, Owner::Eval, &asset.file).await? };
            with_retry(|| store.get_or_insert_fact(id, Fact::Asset, &asset.name, &stored)).await?;
        }
        for note in submission.iter().flat_map(|it| &it.notes).chain(&notes) {
            with_retry(|| store.get_or_insert_fact(id, Fact::Note, note, &())).await?;
        }
        if let Some((fork, (trial, log))) = plan.fork.as_ref().zip(forked) {
            with_retry(|| store.get_or_insert_fact(id, Fact::ForkedLog, "", &log)).await?;
            store.link_fork((&fork.from.run, trial), id).await?;
        }
        let mut shared = 0;
        for source in plan.reuses.keys() {
            shared += store.link_source(id, (count as i64, plan.epochs.into()), &self.find(&source.0).await?).await?;
        }
        if shared == 0 && !plan.reuses.is_empty() {
            let note = "nothing can be reused, since no run that was named has any of this run's sample ids";
            with_retry(|| store.get_or_insert_fact(id, Fact::Note, note, &())).await?;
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
