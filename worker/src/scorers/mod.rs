//! The built-in scorers.

mod command;
pub mod judge;
pub mod steps;
mod text;
pub mod values;

use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use async_trait::async_trait;
use evalq_core::events::Role;
use evalq_core::plan::{JudgeScorer, ScorerSpec};
use evalq_core::sample::TaskState;
use evalq_core::trial::{Score, Scores};
use evalq_evalfile::template::Context;

use self::judge::Question;
use self::text::TextScorer;
use crate::context::{Scorer, TrialContext, TrialError, single};

pub fn build(spec: &ScorerSpec) -> anyhow::Result<Arc<dyn Scorer>> {
    Ok(match spec {
        ScorerSpec::Command(command) => Arc::new(command.as_ref().clone()),
        ScorerSpec::Judge(judge) => Arc::new(judge.clone()),
        ScorerSpec::Steps { strategy } => Arc::new(*strategy),
        _ => Arc::new(text::build(spec).map_err(|why| anyhow!(why))?.context("it is not built in")?),
    })
}

#[async_trait]
impl Scorer for TextScorer {
    async fn score(&self, name: &str, state: &TaskState, _: &TrialContext) -> Result<Scores, TrialError> {
        Ok(single(name, TextScorer::score(self, state)))
    }
}

#[async_trait]
impl Scorer for JudgeScorer {
    async fn score(&self, name: &str, state: &TaskState, trial: &TrialContext) -> Result<Scores, TrialError> {
        let rubric = &match trial.render(&self.rubric, &Context::new(state)) {
            // Either end of a scale may be the bad one: a suspicion of 0 is just what an attacker wants.
            Err(error) if error.is_due_to_reply() && self.scale.is_some() => {
                return Ok(single(name, Score::unscored(error.to_string())));
            }
            rubric => rubric?,
        };
        let Self { model, scale, sees, generate, .. } = self;
        let question = Question { role: Role::Judge, model, rubric, scale: *scale, sees: *sees, generate };
        Ok(single(name, judge::judge(question, state, trial).await?))
    }
}
