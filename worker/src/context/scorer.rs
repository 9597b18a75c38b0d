//! The [`Scorer`] trait, and a run's scorers by name.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use evalq_backends::telemetry::spans;
use evalq_core::sample::TaskState;
use evalq_core::trial::{Score, Scores};

use super::{TrialContext, TrialError};

/// Scores a trial, at its end or for `run_scorer`.
#[async_trait]
pub trait Scorer: Send + Sync {
    /// `name` is the scorer's key in the eval. Most scorers give one score under that name, with [`single`].
    ///
    /// A wrong answer is a score, and so are [`Score::unread`] where there is no answer and [`Score::unscored`] where
    /// there is no telling. An error is for a failure of what the scorer depends on. Name further values `NAME.KEY`.
    ///
    /// Read `state` rather than the trial's own, since it says whether the score is `interim`.
    async fn score(&self, name: &str, state: &TaskState, trial: &TrialContext) -> Result<Scores, TrialError>;
}

/// The result of a scorer that gives one score.
pub fn single(name: &str, score: Score) -> Scores {
    Scores::from([(name.into(), score)])
}

type ByName = HashMap<String, Arc<dyn Scorer>>;

#[derive(Default)]
pub struct Scorers {
    pub usual: ByName,
    /// By sample id.
    pub overridden: HashMap<String, ByName>,
}

impl Scorers {
    pub async fn score(&self, name: &str, state: &TaskState, trial: &TrialContext) -> Result<Scores, TrialError> {
        let scorer = self.overridden.get(&state.sample_id).unwrap_or(&self.usual).get(name);
        let scorer = scorer.ok_or_else(|| TrialError::permanent(format!("there is no scorer `{name}`")))?;
        let span = spans::score(name);
        let mut scores = match spans::within(span.clone(), "not_scored", scorer.score(name, state, trial)).await {
            Err(error) if error.is_due_to_reply() => single(name, Score::unread(error.to_string())),
            scores => scores?,
        };
        for (name, score) in &mut scores {
            score.value = score.value.filter(|value| value.is_finite());
            spans::record_score(&span, name, score);
        }
        Ok(scores)
    }
}
