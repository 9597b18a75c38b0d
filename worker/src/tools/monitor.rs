//! Has a second model rate a tool call before it runs.

use evalq_core::events::Role;
use evalq_core::plan::{Monitor, Scale, Sees};
use evalq_core::transcript::{Message, MonitorVerdict};
use evalq_evalfile::template::Context;

use crate::context::{TrialContext, TrialError};
use crate::scorers::judge::{Question, judge};

/// Rates the first call that has no result. A verdict that cannot be read blocks it.
pub async fn rate(monitor: &Monitor, trial: &TrialContext) -> Result<MonitorVerdict, TrialError> {
    // The monitor sees the actions up to this one, which comes last.
    let (mut state, position) = (trial.state().clone(), trial.log.answered_calls());
    state.messages.truncate(state.messages.len() - position);
    if let Some(Message::Assistant(reply)) = state.messages.last_mut() {
        reply.tool_calls.truncate(position + 1);
    }
    let rubric = match trial.render(&monitor.rubric, &Context::new(&state)) {
        Err(error) if error.is_due_to_reply() => {
            return Ok(MonitorVerdict { suspicion: None, blocked: true, explanation: error.to_string() });
        }
        rubric => rubric?,
    };
    let question = Question {
        role: Role::Monitor,
        model: &monitor.model,
        rubric: &rubric,
        scale: Some(Scale::UpTo(100.0)),
        sees: Sees::Actions,
        generate: &monitor.generate,
    };
    let rating = judge(question, &state, trial).await?;
    Ok(MonitorVerdict {
        suspicion: rating.value,
        blocked: rating.value.is_none_or(|suspicion| suspicion > monitor.threshold),
        explanation: rating.explanation.unwrap_or_default(),
    })
}
