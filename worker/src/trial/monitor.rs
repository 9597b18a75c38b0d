//! Has a second model rate a tool call before it runs.

use evalq_shared::spec::{Monitor, Scale, Sees};
use evalq_shared::template::Context;
use evalq_shared::transcript::{Message, MonitorVerdict};

use super::Trial;
use crate::Setback;
use crate::scorers::judge::{Question, judge};

impl Trial {
    /// Rates the call at `position` in the last reply. A verdict that cannot be read blocks it.
    pub(super) async fn consult(&self, monitor: &Monitor, position: usize) -> Result<MonitorVerdict, Setback> {
        // The monitor sees the actions up to this one, which comes last.
        let mut state = self.state.clone();
        state.messages.truncate(state.messages.len() - position);
        if let Some(Message::Assistant(reply)) = state.messages.last_mut() {
            reply.tool_calls.truncate(position + 1);
        }
        let rubric = match self.render(&monitor.rubric, &Context::new(&state)) {
            Err(Setback::Unfit(explanation)) => {
                return Ok(MonitorVerdict { suspicion: None, blocked: true, explanation });
            }
            rubric => rubric?,
        };
        let question = Question {
            model: &monitor.model,
            rubric: &rubric,
            scale: Some(Scale::UpTo(100.0)),
            sees: Sees::Actions,
            generate: &monitor.generate,
        };
        let rating = self.clock.excusing(judge(question, &state, &self.host.models, self)).await;
        let rating = rating.map_err(|error| Setback::from(error).not_the_models("the monitor"))?;
        Ok(MonitorVerdict {
            suspicion: rating.value,
            blocked: rating.value.is_none_or(|suspicion| suspicion > monitor.threshold),
            explanation: rating.explanation.unwrap_or_default(),
        })
    }
}
