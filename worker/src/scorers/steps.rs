//! Makes a trial's rewards from those that its steps' verifiers gave, by Harbor's rules.

use async_trait::async_trait;
use evalq_core::events::Event;
use evalq_core::plan::StepStrategy;
use evalq_core::sample::TaskState;
use evalq_core::trial::{Pending, Score, Scores};
use indexmap::IndexMap;

use crate::context::{Scorer, TrialContext, TrialError, single};
use crate::output::with_line;

#[async_trait]
impl Scorer for StepStrategy {
    async fn score(&self, name: &str, _: &TaskState, trial: &TrialContext) -> Result<Scores, TrialError> {
        if trial.plan().rescores.is_some() {
            return Ok(single(name, Score::unscored("a step can be verified only while its trial runs")));
        }
        let (mut steps, mut current) = (Vec::new(), String::new());
        for event in trial.events() {
            match event {
                Event::Step { name, .. } => current = name,
                Event::Verified { scores } => steps.push((std::mem::take(&mut current), scores)),
                _ => {}
            }
        }
        Ok(combine(*self, name, &steps))
    }
}

/// What Harbor would have read from a step's verifier, if anything.
pub fn rewards(scores: &Scores) -> Option<IndexMap<&str, f64>> {
    let value = |score: &Score| score.value.or_else(|| score.pending.as_ref()?.value);
    scores.iter().map(|(name, score)| Some((name.as_str(), value(score)?))).collect()
}

fn combine(strategy: StepStrategy, name: &str, steps: &[(String, Scores)]) -> Scores {
    let counted = match strategy {
        StepStrategy::Mean => steps,
        StepStrategy::Final => &steps[steps.len().saturating_sub(1)..],
    };
    let given: Vec<_> = counted.iter().filter_map(|(_, scores)| rewards(scores)).collect();
    let mut sums = IndexMap::<&str, f64>::new();
    given.iter().flatten().for_each(|(key, value)| *sums.entry(key).or_default() += value);
    let mean = |sum: f64| sum / given.len() as f64;
    let explanation = explain(steps);

    let mut scores: Scores = sums.into_iter().map(|(key, sum)| (key.to_owned(), Score::of(mean(sum)))).collect();
    match scores.first_mut() {
        Some((_, first)) => first.explanation = Some(explanation.clone()),
        None => return single(name, Score::unscored(explanation)),
    }

    // A step whose verifier may be broken holds up the whole trial, until another trial clears that verifier.
    let pending = counted.iter().flat_map(|(_, scores)| scores.values()).find_map(|score| score.pending.as_ref());
    if let Some(Pending { key, .. }) = pending.map(Box::as_ref).filter(|pending| pending.value.is_some()) {
        for score in scores.values_mut() {
            let pending = Pending { key: key.clone(), value: score.value, explanation: score.explanation.take() };
            *score = Score { pending: Some(Box::new(pending)), ..Score::unscored(&explanation) };
        }
    }
    scores
}

/// A line for each step, and then what the last verifier printed.
fn explain(steps: &[(String, Scores)]) -> String {
    let lines = steps.iter().map(|(step, scores)| match rewards(scores) {
        Some(rewards) => {
            format!(
                "{step}: {}",
                Vec::from_iter(rewards.iter().map(|(key, value)| format!("{key} {value}"))).join(", ")
            )
        }
        None => format!("{step}: no reward"),
    });
    let printed = steps.last().and_then(|(_, scores)| scores.first()?.1.explanation.clone());
    lines.chain(printed).fold(String::new(), with_line)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn combined(strategy: StepStrategy, steps: Value) -> Value {
        let score = |value: &Value| value.as_f64().map_or_else(|| Score::unscored("none"), Score::of);
        let scores = |step: &Value| step.as_object().unwrap().iter().map(|(k, v)| (k.clone(), score(v))).collect();
        let steps: Vec<_> = steps.as_array().unwrap().iter().map(|step| ("s".to_owned(), scores(step))).collect();
        combine(strategy, "reward", &steps).into_iter().map(|(name, score)| (name, json!(score.value))).collect()
    }

    #[test]
    fn a_missing_name_counts_as_0_and_a_step_with_no_reward_does_not_count() {
        let steps = json!([{"reward": 1, "style": 1}, {"reward": 0.5}, {"reward": null}]);
        assert_eq!(combined(StepStrategy::Mean, steps.clone()), json!({"reward": 0.75, "style": 0.5}));
        assert_eq!(combined(StepStrategy::Final, steps), json!({"reward": null}));
        assert_eq!(combined(StepStrategy::Final, json!([{"a": 1}, {"b": 0.5}])), json!({"b": 0.5}));
        assert_eq!(combined(StepStrategy::Mean, json!([{"reward": null}])), json!({"reward": null}));
    }

    #[test]
    fn a_verifier_that_may_be_broken_leaves_the_trial_pending_at_harbors_reward() {
        let pending = Some(Box::new(Pending { key: "k".into(), value: Some(0.0), explanation: None }));
        let steps = [Score::of(1.0), Score { pending, ..Score::unscored("lacks pytest") }];
        let scores = combine(StepStrategy::Mean, "reward", &steps.map(|it| ("s".into(), single("tests", it))));
        assert_eq!((scores["tests"].value, scores["tests"].pending.as_ref().unwrap().value), (None, Some(0.5)));
    }
}
