//! One trial of an Inspect task. Its solver and its scorers share objects, so one request runs both.

use std::time::Duration;

use evalq_core::checkpoint::Checkpoint;
use evalq_core::events::Event;
use evalq_core::inspect::InspectRecord;
use evalq_core::plan::{InspectSource, InspectTask, Plan};
use evalq_core::transcript::Message;
use evalq_core::trial::{EndedBy, Outcome, RunId, Scores};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Hosts;
use super::callbacks::SampleCallbacks;
use crate::context::{TrialContext, TrialError};
use crate::python::{Failure, Request};

/// How long a task's own code may run for one sample, not counting its calls to models and sandboxes.
pub(super) const OWN_TIME: Duration = Duration::from_secs(3600);

pub struct Runner {
    pub(super) hosts: Hosts,
    pub(super) task: Task,
}

/// What every request says.
#[derive(Serialize)]
pub(super) struct Task {
    source: InspectSource,
    model: Option<String>,
    run: RunId,
}

#[derive(Deserialize)]
struct Finished {
    messages: Vec<Message>,
    output: String,
    /// `None` if the solver failed.
    ended_by: Option<EndedBy>,
    error: Option<String>,
    scores: Scores,
    record: Box<InspectRecord>,
}

impl Runner {
    pub fn new(hosts: Hosts, run: &RunId, plan: &Plan, task: &InspectTask) -> Self {
        Self { hosts, task: Task { source: task.source.clone(), model: plan.model.clone(), run: run.clone() } }
    }

    /// A trial has a checkpoint only once it is solved, and is then scored from Inspect's record of it.
    pub async fn run(&self, trial: &mut TrialContext, history: Vec<Event>) -> Result<Outcome, TrialError> {
        let solved = trial.checkpoints.stored.ended_by;
        let earlier = InspectRecord::last_in(&history).filter(|_| solved.is_some()).cloned();
        trial.restore(history);
        if let (Some(original), None) = (&trial.plan().rescores, &earlier) {
            return Err(TrialError::permanent(format!("the model did not finish this trial in run {original}")));
        }
        if solved.is_none() && trial.state().row["services"].as_array().is_some_and(|names| !names.is_empty()) {
            trial.provisioner().check().await?;
        }

        let (state, callbacks) = (trial.state(), SampleCallbacks::default());
        let (stored, rescores) = (&trial.checkpoints.stored, trial.plan().rescores.clone());
        let kept = Vec::from_iter(stored.scored.keys().filter(|_| stored.rescores == rescores));
        let params = json!({
            "task": self.task, "row": state.row, "epoch": state.epoch, "record": earlier, "kept": kept,
            "scores": !trial.plan().only_rebuilds(),
        });
        let request = Request { callbacks: Some(&callbacks), timeout: Some(OWN_TIME), ..Request::new("run", &params) };
        let finished = self.hosts.0.request(request, &mut *trial).await;
        trial.clock.stop();
        let Finished { messages, output, ended_by, error, scores, record } = finished.map_err(|it| self.failed(it))?;

        if solved.is_none() {
            messages.into_iter().for_each(|message| trial.record(message));
            trial.set_output(output);
            if ended_by.is_some() {
                trial.check_recorded_turns().await?;
            }
        }
        trial.log.note(Event::Inspect(record));
        let ended_by = solved.or(ended_by);
        if ended_by.is_some() {
            callbacks.begin_scoring(trial).await?;
            let files = trial.workspace.store_files(&*trial.runtime).await?;
            let scored = kept_by_retry(&scores, error.is_some());
            trial.checkpoints.staged = Some(Checkpoint { ended_by, scored, rescores, ..trial.checkpoint(files) });
        }
        match error {
            Some(traceback) => Err(TrialError::permanent(traceback)),
            None => Ok(Outcome { ended_by, scores, ..trial.outcome_so_far() }),
        }
    }

    pub(super) fn failed(&self, failure: Failure) -> TrialError {
        let task = &self.task.source.task;
        match failure {
            Failure::Raised { kind, message } if kind == "not_built" => {
                TrialError::Pause(format!("a worker cannot build `{task}`: {message}"))
            }
            failure => failure.of(task),
        }
    }
}

/// The scorers that gave all their values, if the trial has reason to be retried. Their scores are in Inspect's record.
fn kept_by_retry(scores: &Scores, has_failed: bool) -> IndexMap<String, Scores> {
    let scorer = |name: &String| name.split('.').next().unwrap_or_default().to_owned();
    let unscored = Vec::from_iter(scores.iter().filter(|(_, it)| it.value.is_none()).map(|(name, _)| scorer(name)));
    let kept =
        scores.keys().map(scorer).filter(|name| (has_failed || !unscored.is_empty()) && !unscored.contains(name));
    kept.map(|name| (name, Scores::new())).collect()
}
