//! A new run that scores another run's transcripts and final files.
//!
//! It takes its scorers, metrics, targets and groups from the new eval, so a corrected answer key counts. All that shaped the
//! generation stays as it was.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use evalq_backends::store::RunRow;
use evalq_backends::telemetry::spans;
use evalq_core::diagnostics::excerpt;
use evalq_core::plan::{DefaultTask, Plan, ScorerSpec, TaskOverride};
use evalq_core::sample::{Sample, StoredSample};
use evalq_core::trial::RunId;
use evalq_evalfile::submission::Submission;
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use crate::Coordinator;
use crate::admission::Draft;
use crate::error::{Error, Result};
use crate::people::Submitter;

/// The original's samples by id, each with its position and a hash of its input.
struct Originals {
    by_id: HashMap<String, (i64, u64)>,
    hasher: RandomState,
}

impl Coordinator {
    pub async fn rescore(
        &self,
        id: RunId,
        original: &RunRow,
        submission: Submission,
        submitter: Submitter,
    ) -> Result<RunId> {
        if let Some(earlier) = self.earlier_answer(submitter.request.as_ref()).await? {
            return Ok(earlier);
        }
        if !original.is_at_rest() {
            return Err(Error::Conflict(format!("run {} is still running; wait for it, or pause it", original.id)));
        }
        let old = self.store.plan(&original.id).await?;
        // Only the checkpoints show whether a solver or tool of the user's own started one.
        let used_sandbox =
            old.tasks().any(|task| old.gives_sandbox(task)) || self.store.has_saved_files(original).await?;
        let new = submission.compile(&IndexMap::new());
        if new.inspect.is_some() && old.inspect.is_none() {
            return Err(Error::invalid(format!("run {} is not of an Inspect task, so none can score it", original.id)));
        }
        let plan = Plan { rescores: Some(original.id.clone()), ..with_new_scoring(old, new, used_sandbox) };
        let runs_commands = plan.tasks().any(|task| task.scorers.values().any(|s| matches!(s, ScorerSpec::Command(_))));
        if used_sandbox && (runs_commands || plan.inspect.is_some()) && !original.keeps_files {
            return Err(Error::Conflict(format!(
                "the files of run {} have passed `keep_files_days` and are gone",
                original.id
            )));
        }
        if plan.reduce.least_epochs() > plan.epochs {
            return Err(Error::invalid(format!(
                "`reduce` needs more epochs than the {} of run {}",
                plan.epochs, original.id
            )));
        }

        let mut originals = self.originals(original).await?;
        let eval = with_scoring_keys(self.store.eval(&original.id).await?, json!(submission.eval));
        let draft = Draft {
            forked_from: original.header.forked_from.clone(),
            generated_in: Some(original.header.generated_in.as_ref().unwrap_or(&original.id).clone()),
            ..Draft::new(plan, eval, original.header.tools.clone(), originals.by_id.len() as u64)
        };
        let mut new = submission.samples();
        let matched = std::iter::from_fn(move || originals.next_match(&mut new).transpose());
        let span = spans::submit(&id, &draft.plan.name);
        spans::within(span, "not_admitted", self.store_run(id, draft, Some(&submission), matched, submitter)).await
    }

    async fn originals(&self, run: &RunRow) -> Result<Originals> {
        let mut originals = Originals { by_id: HashMap::new(), hasher: RandomState::new() };
        let mut left = 0..run.trials.total as i64 / run.epochs;
        while !left.is_empty() {
            let page = self.store.page_of_samples(run, left.clone()).await?;
            left.start = page.end;
            for (n, sample) in page.clone().zip(self.store.samples(&run.id, page).await?) {
                let hash = originals.hash(&sample);
                originals.by_id.insert(sample.id, (n, hash));
            }
        }
        Ok(originals)
    }
}

impl Originals {
    fn hash(&self, sample: &Sample) -> u64 {
        self.hasher.hash_one(serde_json::to_string(&(&sample.input, &sample.later_inputs)).unwrap_or_default())
    }

    /// The next new sample that the original run has, with its position there.
    fn next_match(
        &mut self,
        new: &mut impl Iterator<Item = std::io::Result<StoredSample>>,
    ) -> Result<Option<(i64, StoredSample)>> {
        while !self.by_id.is_empty() {
            let Some(stored) = new.next().transpose()? else {
                let missing =
                    self.by_id.iter().min_by_key(|(_, (n, _))| n).map(|(id, _)| excerpt(id)).unwrap_or_default();
                return Err(Error::invalid(format!("the eval lacks the run's sample `{missing}`")));
            };
            let Some((n, hash)) = self.by_id.remove(&stored.id) else { continue };
            let sample: Sample = serde_json::from_str(&stored.json).map_err(std::io::Error::from)?;
            if self.hash(&sample) != hash {
                let id = excerpt(&stored.id);
                return Err(Error::invalid(format!(
                    "sample `{id}` has another input than in the run, so its answer is to another question"
                )));
            }
            return Ok(Some((n, stored)));
        }
        Ok(None)
    }
}

/// The eval that readers are shown: the one that generated, with the keys of the one that scores.
fn with_scoring_keys(mut old: Value, mut new: Value) -> Value {
    let keys = "name target group_by cluster_by scorers reduce metrics require budget python inspect";
    if let (Some(old), Some(new)) = (old.as_object_mut(), new.as_object_mut()) {
        for key in keys.split(' ') {
            match new.remove(key) {
                Some(value) => old.insert(key.into(), value),
                None => old.shift_remove(key),
            };
        }
    }
    for (id, own) in old.get_mut("overrides").and_then(Value::as_object_mut).into_iter().flatten() {
        own["scorers"] = new["overrides"][id]["scorers"].take();
    }
    old
}

/// Saved files are changes to the sandbox that the agent had, so that sandbox stays if the agent used one.
fn with_new_scoring(mut old: Plan, new: Plan, keep_sandbox: bool) -> Plan {
    // The new scorers may read variables that the old ones did not.
    let passed: Vec<_> = new.tasks().flat_map(|task| task.sandbox.pass_env.clone()).collect();
    for sandbox in old.overrides.values_mut().flat_map(|own| &mut own.sandbox).chain([&mut old.default_task.sandbox]) {
        sandbox.pass_env =
            IndexSet::<String>::from_iter(sandbox.pass_env.iter().chain(&passed).cloned()).into_iter().collect();
    }
    for own in old.overrides.values_mut() {
        *own = TaskOverride { scorers: None, sandbox: own.sandbox.take().filter(|_| keep_sandbox), ..own.clone() };
    }
    for (id, TaskOverride { scorers, sandbox, .. }) in new.overrides {
        let own = old.overrides.entry(id).or_default();
        own.scorers = scorers;
        if !keep_sandbox {
            own.sandbox = sandbox;
        }
    }
    old.params.extend(new.params);
    let sandbox = if keep_sandbox { old.default_task.sandbox } else { new.default_task.sandbox };
    Plan {
        name: new.name,
        default_task: DefaultTask { sandbox, scorers: new.default_task.scorers, ..old.default_task },
        all_overridden: old.all_overridden && new.all_overridden,
        python: new.python,
        inspect: new.inspect,
        reduce: new.reduce,
        clustered: new.clustered,
        metrics: new.metrics,
        require: new.require,
        budget: new.budget,
        // It has the fork's turns already, and plays none again.
        fork: None,
        ..old
    }
}
