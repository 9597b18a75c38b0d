//! Final scoring, arranged so that a failure in it does not cost the generation.

use std::ops::Range;
use std::pin::pin;
use std::time::Duration;

use evalq_core::checkpoint::{Checkpoint, Files};
use evalq_core::events::Event;
use evalq_core::plan::{Place, ScorerSpec};
use evalq_core::trial::{EndedBy, Scores};
use indexmap::IndexMap;
use tokio::time::timeout;

use crate::context::{TrialContext, TrialError};

/// Scoring that takes longer than this is worth a checkpoint of its own, in case the worker dies meanwhile.
const QUICK: Duration = Duration::from_secs(1);

fn place(scorer: &ScorerSpec) -> Option<Place> {
    match scorer {
        ScorerSpec::Command(command) => Some(command.place),
        _ => None,
    }
}

pub async fn score(trial: &mut TrialContext, ended_by: EndedBy) -> Result<Scores, TrialError> {
    let (run, runtime) = (trial.run.clone(), trial.runtime.clone());
    trial.workspace.freeze(&*runtime).await?;
    trial.log.note_refusals();
    let files = trial.workspace.store_files(&*runtime).await?;
    let solved = Checkpoint { ended_by: Some(ended_by), ..trial.checkpoint(files) };
    let scorers = run.plan.task(&trial.state().sample_id).scorers;
    let (mut scored, stored) = (IndexMap::new(), &trial.checkpoints.stored);
    if stored.rescores == run.plan.rescores {
        scored.clone_from(&stored.scored);
        trial.restore(stored.scoring_events.clone());
    }
    let with_scores = |scored, scoring_events| Checkpoint {
        scored,
        scoring_events,
        rescores: run.plan.rescores.clone(),
        ..solved.clone()
    };
    // The scorers that `retry` would run again, each with its part of the log.
    let mut unscored = Vec::new();

    // `live` scorers come first, since the sandbox may then go. Next come the others that a checkpoint must wait for.
    let mut in_order = Vec::from_iter(scorers);
    in_order.sort_by_key(|(_, scorer)| (place(scorer) != Some(Place::Live), can_run_later(scorer, &solved.files)));
    for (name, scorer) in in_order {
        if scored.contains_key(name) {
            continue;
        }
        if place(scorer) != Some(Place::Live) && !scorers.values().any(ScorerSpec::is_code) {
            trial.workspace.end_sandbox();
        }
        if scorers.iter().all(|(name, scorer)| scored.contains_key(name) || can_run_later(scorer, &solved.files)) {
            let (done, events) = finished(&scored, trial.log.events_from(solved.events), &unscored);
            trial.checkpoints.staged = Some(with_scores(done, events));
        }
        // The events of one scorer must be readable without those of another.
        trial.log.forget_requests();
        let start = trial.log.len() - solved.events;
        let scores = score_with_checkpoint(trial, name).await?;
        if scores.values().any(|it| it.value.is_none()) && can_run_later(scorer, &solved.files) {
            unscored.push((name.as_str(), start..trial.log.len() - solved.events));
        }
        scored.insert(name.clone(), scores);
    }

    let lacks_value = scored.values().flat_map(Scores::values).any(|score| score.value.is_none());
    trial.checkpoints.staged = Some(if lacks_value {
        let (done, events) = finished(&scored, trial.log.events_from(solved.events), &unscored);
        with_scores(done, events)
    } else {
        solved.clone()
    });
    Ok(scorers.keys().filter_map(|name| scored.swap_remove(name)).flatten().collect())
}

/// Whether a scorer can do without the agent's own sandbox, given what was kept of it.
fn can_run_later(scorer: &ScorerSpec, files: &Files) -> bool {
    match files {
        Files::Untouched | Files::Broken(_) | Files::Saved { whole: true, .. } => true,
        // It may look into that sandbox.
        _ if scorer.is_code() => false,
        Files::Saved { .. } => place(scorer) != Some(Place::Live),
        Files::Dropped(_) => place(scorer).is_none(),
    }
}

/// The scores and the events, less those of the `unscored` scorers.
fn finished(
    scored: &IndexMap<String, Scores>,
    mut events: Vec<Event>,
    unscored: &[(&str, Range<usize>)],
) -> (IndexMap<String, Scores>, Vec<Event>) {
    let mut scored = scored.clone();
    for (name, part) in unscored.iter().rev() {
        scored.shift_remove(*name);
        events.drain(part.clone());
    }
    (scored, events)
}

async fn score_with_checkpoint(trial: &TrialContext, name: &str) -> Result<Scores, TrialError> {
    let mut scoring = pin!(trial.run.scorers.score(name, trial.state(), trial));
    if let Ok(scores) = timeout(QUICK, &mut scoring).await {
        return scores;
    }
    tokio::join!(scoring, Box::pin(trial.save_staged())).0
}
