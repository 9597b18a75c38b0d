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

use self::judge::{Labels, Question};
use self::text::TextScorer;
use crate::context::{Scorer, TrialContext, TrialError, single};

pub fn build(spec: &ScorerSpec) -> anyhow::Result<Arc<dyn Scorer>> {
    Ok(match spec {
        ScorerSpec::Command(command) => Arc::new(command.as_ref().clone()),
        ScorerSpec::Judge(judge) => Arc::new(Judge { labels: Labels::new(judge)?, spec: judge.as_ref().clone() }),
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

struct Judge {
    spec: JudgeScorer,
    labels: Labels,
}

#[async_trait]
impl Scorer for Judge {
    async fn score(&self, name: &str, state: &TaskState, trial: &TrialContext) -> Result<Scores, TrialError> {
        let JudgeScorer { model, rubric, scale, sees, generate, .. } = &self.spec;
        let judged = async {
            let Some(rubric) = rubric else {
                return judge::judge_as_written(&self.spec, &self.labels, state, trial).await;
            };
            let rubric = &trial.render(rubric, &Context::new(state))?;
            let question = Question { role: Role::Judge, model, rubric, scale: *scale, sees: *sees, generate };
            judge::judge(question, state, trial).await
        };
        match judged.await {
            // 0 need not be the bad end: a suspicion of 0 is just what an attacker wants.
            Err(error) if error.is_due_to_reply() && (scale.is_some() || rubric.is_none()) => {
                Ok(single(name, Score::unscored(error.to_string())))
            }
            score => Ok(single(name, score?)),
        }
    }
}
