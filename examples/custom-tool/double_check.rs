//! A solver that has the model check its answer.

use evalq::{EndedBy, Message, Solver, Toolbox, TrialContext, TrialError, async_trait};
use serde::Deserialize;

/// Asks again until the model gives the same answer twice.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DoubleCheck {
    question: String,
}

#[async_trait]
impl Solver for DoubleCheck {
    async fn solve(&self, trial: &mut TrialContext, tools: &Toolbox) -> Result<EndedBy, TrialError> {
        let mut last_answer = None;
        loop {
            // The eval's limits end this loop, through the `?`.
            let reply = trial.generate(tools.definitions()).await?;
            if !reply.tool_calls.is_empty() {
                tools.answer_calls(trial).await?;
            } else if last_answer.replace(reply.content.clone()).as_ref() == Some(&reply.content) {
                return Ok(EndedBy::Reply);
            } else {
                trial.record(Message::user(&self.question));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use evalq::{Limits, TestTrial};

    use super::*;

    #[tokio::test]
    async fn it_stops_at_the_same_answer_twice_or_at_a_limit() {
        let (solver, tools) = (DoubleCheck { question: "Sure?".into() }, Toolbox::default());
        let wavering = || TestTrial::new("6 times 7?", "42").reply("41").reply("42").reply("42");

        let mut trial = wavering().start();
        assert_eq!(solver.solve(&mut trial, &tools).await.unwrap(), EndedBy::Reply);
        assert_eq!((trial.state().output.as_str(), trial.state().messages.len()), ("42", 6));

        let mut trial = wavering().limits(Limits { turns: 1, ..Limits::default() }).start();
        assert!(matches!(solver.solve(&mut trial, &tools).await, Err(TrialError::Ended(EndedBy::Turns, _))));
    }
}
