//! Makes a run of one sample, whose trials have another trial's first turns and go on from there.

use std::collections::BTreeMap;

use evalq_backends::store::RunRow;
use evalq_backends::telemetry::spans;
use evalq_core::calls::turns;
use evalq_core::diagnostics::excerpt;
use evalq_core::fork::{Fork, ForkPoint, LimitChange, NewFork};
use evalq_core::plan::rules::MAX_SECONDS;
use evalq_core::plan::{Limits, Plan};
use evalq_core::providers::split_model;
use evalq_core::sample::StoredSample;
use evalq_core::trial::{EndedBy, RunId, TrialNumber};
use evalq_evalfile::spec::MAX_EPOCHS;
use serde_json::{Value, json};

use crate::Coordinator;
use crate::admission::Draft;
use crate::error::{Error, Result};
use crate::people::Submitter;

/// A fork that is checked, and not stored yet.
pub struct ForkDraft(Draft, StoredSample);

impl ForkDraft {
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }
}

impl Coordinator {
    pub async fn draft_fork(&self, source: &RunRow, new: &NewFork) -> Result<ForkDraft> {
        let (epoch, turn) = (new.epoch.unwrap_or(1), new.turn);
        let trial = self.trial_of(source, &new.sample, epoch).await?;
        let plan = self.store.plan(&source.id).await?;
        let model = check(source, &plan, new).map_err(Error::invalid)?;
        // With the turns that a running trial shows, which no checkpoint may cover yet.
        let (record, log) = self.store.latest(source, trial).await?.ok_or_else(Error::deleted)?;
        let taken = turns(&log).count() as u32;
        if turn > taken {
            let sample = excerpt(&new.sample);
            return Err(Error::invalid(format!("there is no turn {turn}: sample `{sample}` has {taken} on record")));
        }

        let earlier = plan.fork.as_ref();
        let mut said =
            BTreeMap::from_iter(earlier.iter().flat_map(|fork| fork.said.clone()).filter(|(at, _)| *at < turn));
        said.extend(new.say.clone().map(|text| (turn, text)));
        let from = ForkPoint { run: source.id.clone(), sample_id: new.sample.clone(), epoch, turn };
        let model = earlier.map_or(model, |fork| fork.model.clone());
        // With no turn to keep, nothing ties the solver to the old model.
        let model = new.model.clone().filter(|_| turn == 0).unwrap_or(model);
        let mut plan = narrowed(plan, new, Fork { from: from.clone(), model, said, stops: new.stop });

        let note = change_limits(&mut plan, new, record.outcome.ended_by.filter(|_| turn == taken));
        let eval = shown_eval(self.store.eval(&source.id).await?, &plan, &new.sample);
        let draft = Draft::new(plan, eval, source.header.tools.clone(), 1);
        let draft = Draft { forked: Some((trial, log)), forked_from: Some(from), notes: Vec::from_iter(note), ..draft };
        Ok(ForkDraft(draft, self.forked_sample(source, trial, epoch).await?))
    }

    /// Returns `id`, or the run that an earlier copy of the same request made.
    pub async fn fork(&self, id: RunId, ForkDraft(draft, sample): ForkDraft, submitter: Submitter) -> Result<RunId> {
        if let Some(earlier) = self.earlier_answer(submitter.request.as_ref()).await? {
            return Ok(earlier);
        }
        let (span, samples) = (spans::submit(&id, &draft.plan.name), std::iter::once(Ok((0, sample))));
        spans::within(span, "not_admitted", self.store_run(id, draft, None, samples, submitter)).await
    }

    /// With that epoch's input for all of the fork's.
    async fn forked_sample(&self, source: &RunRow, trial: TrialNumber, epoch: u32) -> Result<StoredSample> {
        let position = trial / source.epochs;
        let sample = self.store.samples(&source.id, position..position + 1).await?.pop();
        let row = self.store.score_rows(source, trial..trial + 1).await?.pop();
        let (mut sample, row) = sample.zip(row).ok_or_else(Error::deleted)?;
        (sample.input, sample.later_inputs) = (sample.input_in(epoch).clone(), Vec::new());
        let json = json!(sample).to_string();
        Ok(StoredSample { id: sample.id, group: row.group, cluster: row.cluster, fingerprint: row.fingerprint, json })
    }
}

/// Gives the source's model.
fn check(run: &RunRow, plan: &Plan, new: &NewFork) -> Result<String, String> {
    let source = &run.id;
    if let Some(original) = run.header.generated_in.as_ref().or(plan.rescores.as_ref()) {
        return Err(format!(
            "run {source} only scored again; its turns were taken in run {original}, so name that one"
        ));
    }
    if let Some(model) = new.model.as_ref().filter(|it| split_model(it).is_none() || it.contains(char::is_control)) {
        return Err(format!("`{}` is not `provider/model`", excerpt(model)));
    }
    let LimitChange { turns, time, tokens, cost } = new.limits;
    let limits = [turns.map(f64::from), time, tokens.map(|tokens| tokens as f64), cost];
    let refusals = [
        (
            new.epochs.is_some_and(|epochs| !(1..=MAX_EPOCHS).contains(&epochs)),
            format!("a fork has 1 to {MAX_EPOCHS} epochs"),
        ),
        (new.say.as_ref().is_some_and(|text| text.trim().is_empty()), "the text to say is blank".into()),
        (
            new.say.is_some() && !plan.has_loop_for(&new.sample),
            "only the built-in loop can be told something, and this trial's solver keeps its own conversation".into(),
        ),
        (
            limits.into_iter().flatten().any(|limit| !limit.is_finite() || limit <= 0.0),
            "a limit must be above 0".into(),
        ),
        (time.is_some_and(|time| time > MAX_SECONDS.into()), format!("a time limit is at most {MAX_SECONDS} seconds")),
    ];
    match refusals.into_iter().find(|(holds, _)| *holds) {
        Some((_, why)) => Err(why),
        None => plan.model.clone().ok_or_else(|| format!("run {source} has no model, and so no turns")),
    }
}

/// The plan for one sample, without what is about a whole dataset.
fn narrowed(mut plan: Plan, new: &NewFork, fork: Fork) -> Plan {
    plan.overrides.retain(|id, _| *id == new.sample);
    if fork.stops {
        plan.default_task.scorers.clear();
        plan.overrides.values_mut().for_each(|own| own.scorers = None);
    }
    if let Some((python, model)) = plan.python.as_mut().zip(new.model.as_ref()) {
        python
            .models
            .iter_mut()
            .filter(|old| Some(&**old) == plan.model.as_ref())
            .for_each(|old| old.clone_from(model));
    }
    let (reduce, metrics, require, reuses) = Default::default();
    Plan {
        name: if plan.fork.is_some() { plan.name } else { format!("{} (fork)", plan.name) },
        model: new.model.clone().or(plan.model),
        epochs: new.epochs.unwrap_or(1),
        all_overridden: !plan.overrides.is_empty(),
        seen_epoch: plan.seen_epoch.or(Some(fork.from.epoch)),
        fork: Some(fork),
        reduce,
        metrics,
        require,
        reuses,
        ..plan
    }
}

/// The source's eval, with what the fork's plan has changed or left out.
fn shown_eval(mut eval: Value, plan: &Plan, sample: &str) -> Value {
    if let Some(keys) = eval.as_object_mut() {
        keys.retain(|key, _| !["reduce", "metrics", "require"].contains(&key.as_str()));
        let limits = plan.task(sample).limits;
        let changed = [("model", json!(plan.model)), ("epochs", json!(plan.epochs)), ("limits", json!(limits))];
        keys.extend(changed.map(|(key, value)| (key.to_owned(), value)));
    }
    eval
}

/// `ended_by` is set where the fork is at the trial's last turn. A limit that ended it there would end the fork too, and
/// is doubled unless the request gives it. Returns a note that says so.
fn change_limits(plan: &mut Plan, new: &NewFork, ended_by: Option<EndedBy>) -> Option<String> {
    let (old, mut change) = (plan.task(&new.sample).limits.clone(), new.limits);
    let longest_step = plan.task(&new.sample).steps.iter().filter_map(|step| step.time).reduce(f64::max);
    // An Inspect task counts its own messages and tokens.
    let is_own = plan.inspect.is_none();
    let doubled = ended_by.and_then(|ended_by| match ended_by {
        _ if new.stop => None,
        EndedBy::Turns if is_own && change.turns.is_none() => {
            Some(change.turns.insert(old.turns.saturating_mul(2)).to_string())
        }
        EndedBy::Time if change.time.is_none() => {
            Some(change.time.insert(2.0 * longest_step.unwrap_or(old.time)).to_string())
        }
        EndedBy::Tokens if is_own && change.tokens.is_none() => {
            old.tokens.map(|it| change.tokens.insert(it.saturating_mul(2)).to_string())
        }
        EndedBy::Cost if change.cost.is_none() => old.cost.map(|it| change.cost.insert(2.0 * it).to_string()),
        _ => None,
    });
    plan.default_task.limits = Limits {
        turns: change.turns.unwrap_or(old.turns),
        time: change.time.unwrap_or(old.time),
        tokens: change.tokens.or(old.tokens),
        cost: change.cost.or(old.cost),
    };
    for own in plan.overrides.values_mut() {
        own.limits = None;
        own.steps.iter_mut().for_each(|step| step.time = change.time.or(step.time));
    }
    Some(format!("`limits.{}` ended the original here, so the fork has it doubled, to {}", ended_by?, doubled?))
}
