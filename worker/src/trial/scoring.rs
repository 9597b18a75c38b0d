//! Final scoring, arranged so that a failure in it does not cost the generation.

use std::pin::pin;
use std::time::Duration;

use evalq_shared::spec::{Place, ScorerSpec};
use evalq_shared::store::Files;
use evalq_shared::trial::{EndedBy, Scores};
use indexmap::IndexMap;
use tokio::time::timeout;

use super::Trial;
use crate::Setback;

/// Scoring that takes longer than this is worth a checkpoint of its own, in case the worker dies meanwhile.
const QUICK: Duration = Duration::from_secs(1);

type Scored = IndexMap<String, Scores>;

fn place(scorer: &ScorerSpec) -> Option<Place> {
    match scorer {
        ScorerSpec::Command(command) => Some(command.place),
        _ => None,
    }
}

impl Trial {
    /// Whether the agent has had a sandbox to work in.
    pub(crate) fn has_agent_files(&self) -> bool {
        self.progress.has_files()
    }

    pub(super) async fn score_finally(&mut self, ended_by: EndedBy) -> Result<Scores, Setback> {
        self.freeze().await?;
        let files = Box::pin(self.store_files()).await?;
        let plan = self.run.plan.clone();
        let scorers = plan.eval.task(&self.state.sample_id).scorers;
        // A rescored trial's checkpoint may hold scores by the other run's scorers.
        let mut scored = if plan.rescores.is_some() { Scored::new() } else { self.progress.scored().clone() };

        // `live` scorers come first: after them the sandbox can go, and nothing else needs the agent's processes.
        let (live, others): (Vec<_>, Vec<_>) =
            scorers.iter().partition(|(_, scorer)| place(scorer) == Some(Place::Live));
        for (name, scorer) in live.into_iter().chain(others) {
            if scored.contains_key(name) {
                continue;
            }
            // A custom scorer may look into the agent's sandbox.
            if place(scorer) != Some(Place::Live) && !scorers.values().any(|s| matches!(s, ScorerSpec::Custom { .. })) {
                self.end_sandbox();
            }
            let left = || {
                scorers.iter().filter(|(name, _)| !scored.contains_key(*name)).filter_map(|(_, scorer)| place(scorer))
            };
            let can_resume = match &files {
                Files::Untouched | Files::Wrecked(_) | Files::Saved { whole: true, .. } => true,
                Files::Saved { .. } => left().all(|place| place != Place::Live),
                Files::Dropped(_) => left().next().is_none(),
            };
            if can_resume {
                self.stage(files.clone(), Some(ended_by), scored.clone());
            }
            let scores = self.score_with_checkpoint(name).await?;
            scored.insert(name.clone(), scores);
        }

        self.stage(files, Some(ended_by), Scored::new());
        Ok(scorers.keys().filter_map(|name| scored.swap_remove(name)).flatten().collect())
    }

    async fn score_with_checkpoint(&self, name: &str) -> Result<Scores, Setback> {
        let mut scoring = pin!(self.run.scorers.score(name, &self.state, self));
        if let Ok(scores) = timeout(QUICK, &mut scoring).await {
            return scores;
        }
        tokio::join!(scoring, self.write_staged_early()).0
    }
}
