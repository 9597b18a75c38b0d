//! Scorers: each turns a trial's state into one score or several.

mod command;
pub(crate) mod judge;
pub(crate) mod missing;
mod reward;
mod text;
mod values;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use evalq_shared::plan::Plan;
use evalq_shared::sample::TaskState;
use evalq_shared::spec::{JudgeScorer, ScorerSpec};
use evalq_shared::telemetry::spans;
use evalq_shared::template::Context;
use evalq_shared::trial::{Score, Scores};
use indexmap::IndexMap;

use self::judge::Question;
use self::text::TextScorer;
use crate::{Registry, Setback, Trial};

/// Scores a trial, at its end or for `run_scorer`.
#[async_trait]
pub trait Scorer: Send + Sync {
    /// `name` is the scorer's key in the eval. Most scorers give one score under that name, with [`single`].
    ///
    /// A wrong answer is a score, and so is [`Score::unscored`] where there is no telling. A [`Setback`] is for a
    /// failure of the scorer's own means. Name any further values `NAME.KEY`.
    ///
    /// Read `state` rather than the trial's own, since it says whether the score is `interim`.
    async fn score(&self, name: &str, state: &TaskState, trial: &Trial) -> Result<Scores, Setback>;
}

/// The result of a scorer that gives one score.
pub fn single(name: &str, score: Score) -> Scores {
    Scores::from([(name.into(), score)])
}

type Built = HashMap<String, Result<Arc<dyn Scorer>, String>>;

/// A run's scorers.
pub(crate) struct Scorers {
    usual: Built,
    /// By sample id.
    overridden: HashMap<String, Built>,
}

impl Scorers {
    pub fn new(plan: &Plan, registry: &Registry) -> Self {
        let build_all = |specs: &IndexMap<String, ScorerSpec>| -> Built {
            specs.iter().map(|(name, spec)| (name.clone(), build(spec, registry))).collect()
        };
        let overrides =
            plan.eval.overrides.iter().filter_map(|(id, own)| Some((id.clone(), build_all(own.scorers.as_ref()?))));
        Self { usual: build_all(&plan.eval.scorers), overridden: overrides.collect() }
    }

    pub async fn score(&self, name: &str, state: &TaskState, trial: &Trial) -> Result<Scores, Setback> {
        let scorer = match self.overridden.get(&state.sample_id).unwrap_or(&self.usual).get(name) {
            Some(Ok(scorer)) => scorer,
            Some(Err(why)) => return Err(Setback::Fatal(format!("the scorer `{name}` cannot be built: {why}"))),
            None => return Err(Setback::Fatal(format!("there is no scorer `{name}`"))),
        };
        let span = spans::score(name);
        let mut scores = match spans::within(span.clone(), "not_scored", scorer.score(name, state, trial)).await {
            Err(Setback::Unfit(why)) => single(name, Score::unread(why)),
            scores => scores?,
        };
        for (name, score) in &mut scores {
            score.value = score.value.filter(|value| value.is_finite());
            spans::record_score(&span, name, score);
        }
        Ok(scores)
    }
}

fn build(spec: &ScorerSpec, registry: &Registry) -> Result<Arc<dyn Scorer>, String> {
    Ok(match spec {
        ScorerSpec::Command(command) => Arc::new(command.as_ref().clone()),
        ScorerSpec::Judge(judge) => Arc::new(judge.clone()),
        ScorerSpec::Custom { name } => {
            registry.scorers.get(name).ok_or(format!("this worker has no scorer `{name}`"))?.clone()
        }
        _ => Arc::new(text::build(spec)?.ok_or("it has an unknown type")?),
    })
}

#[async_trait]
impl Scorer for TextScorer {
    async fn score(&self, name: &str, state: &TaskState, _: &Trial) -> Result<Scores, Setback> {
        Ok(single(name, TextScorer::score(self, state)))
    }
}

#[async_trait]
impl Scorer for JudgeScorer {
    async fn score(&self, name: &str, state: &TaskState, trial: &Trial) -> Result<Scores, Setback> {
        let rubric = &match trial.render(&self.rubric, &Context::new(state)) {
            // Either end of a scale may be the bad one: a suspicion of 0 is just what an attacker wants.
            Err(Setback::Unfit(why)) if self.scale.is_some() => return Ok(single(name, Score::unscored(why))),
            rubric => rubric?,
        };
        let question =
            Question { model: &self.model, rubric, scale: self.scale, sees: self.sees, generate: &self.generate };
        let score = judge::judge(question, state, &trial.host.models, trial).await;
        Ok(single(name, score.map_err(|error| Setback::from(error).not_the_models("the judge"))?))
    }
}
