//! A scorer that takes options, and may call a model.

use evalq::{Message, Prompt, Role, Score, Scorer, Scores, TaskState, TrialContext, TrialError, async_trait, single};
use serde::Deserialize;
use serde_json::Map;

/// 1 for the right number, falling to 0 for one that is off by as much as the target itself.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Closeness {
    /// Finds the number in an answer that is more than one.
    model: Option<String>,
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

#[async_trait]
impl Scorer for Closeness {
    async fn score(&self, name: &str, state: &TaskState, trial: &TrialContext) -> Result<Scores, TrialError> {
        let Some(target) = state.target.all().first().and_then(|target| number(target)).filter(|it| *it > 0.0) else {
            // The dataset's fault, so it must not count against the model.
            return Ok(single(name, Score::unscored("the target is not a positive number")));
        };
        let mut given = number(&state.output);
        if let (None, Some(model)) = (given, &self.model) {
            let messages =
                [Message::user(format!("Write only the number that this gives, in digits: {}", state.output))];
            given = number(
                &trial
                    .ask(Prompt { role: Role::Judge, model, messages: &messages, generate: &Map::new() })
                    .await?
                    .content,
            );
        }
        let score = match given {
            Some(given) => Score::of((1.0 - (given - target).abs() / target).max(0.0)).with_answer(given.to_string()),
            None => Score::unread("the answer is not a number"),
        };
        Ok(single(name, score))
    }
}

#[cfg(test)]
mod tests {
    use evalq::TestTrial;

    use super::*;

    #[tokio::test]
    async fn a_model_reads_an_answer_in_words() {
        let scorer = Closeness { model: Some(TestTrial::MODEL.into()) };
        let mut trial = TestTrial::new("How many?", "12").reply("6").scorer("close", scorer).start();
        trial.set_output("Half a dozen.");
        assert_eq!(trial.score("close").await.unwrap()["close"], Score::of(0.5).with_answer("6"));
    }
}
