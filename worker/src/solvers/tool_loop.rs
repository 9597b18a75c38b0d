//! The built-in loop. The next step follows from the transcript alone, so it can be taken up again after any step.

use async_trait::async_trait;
use evalq_core::plan::SUBMIT;
use evalq_core::transcript::{Message, Reply, Stop};
use evalq_core::trial::EndedBy;

use super::{Solver, user};
use crate::context::{Signal, TrialContext, TrialError};
use crate::tools::Toolbox;

const MOST_STALLS: usize = 3;
const REMINDER: &str =
    "Go on with the task, using the tools. When you are done, give your final answer as text and call `submit`.";
const REMINDER_TO_PASS_ANSWER: &str = "Go on with the task. When you are done, call `submit` with your final answer.";
pub(super) const MALFORMED: &str =
    "Error: your last reply could not be read. Check the form of any tool call, and try again.";

pub struct ToolLoop;

enum Step {
    Generate,
    AnswerCalls,
    /// The last reply had no tool call, and somebody has to answer it.
    Respond,
    /// The user of a fork has something to say.
    Say(String),
    End(EndedBy),
}

#[async_trait]
impl Solver for ToolLoop {
    async fn solve(&self, trial: &mut TrialContext, tools: &Toolbox) -> Result<EndedBy, TrialError> {
        loop {
            let stepped = match next_step(trial, tools) {
                Step::End(ended_by) => return Ok(ended_by),
                _ if trial.runtime.signal() >= Signal::DropTurn => Err(TrialError::Interrupted),
                Step::Generate => generate(trial, tools).await,
                Step::AnswerCalls => match tools.answer_calls(trial).await {
                    Err(TrialError::Ended(EndedBy::Submit | EndedBy::Monitor, _))
                        if trial.pending_user_message().is_some() =>
                    {
                        Ok(())
                    }
                    answered => answered,
                },
                Step::Say(text) => {
                    trial.record(Message::user(text));
                    Ok(())
                }
                Step::Respond => Box::pin(respond(trial)).await,
            };
            if let Err(error) = stepped {
                if !error.ends_trial() {
                    Box::pin(trial.stage_progress()).await;
                }
                return Err(error);
            }
        }
    }
}

fn next_step(trial: &TrialContext, tools: &Toolbox) -> Step {
    let plan = trial.plan();
    let unless_at_limit = |step| trial.limit_reached().map_or(step, Step::End);
    let has_open_calls = trial.log.replies().next().is_some_and(|(later, reply)| later < reply.tool_calls.len());
    if let Some(text) = trial.pending_user_message().filter(|_| !has_open_calls) {
        return Step::Say(text.into());
    }
    if let Some(Message::User { .. }) = trial.log.own_messages().last() {
        return unless_at_limit(Step::Generate);
    }
    let Some((answered, reply)) = trial.log.replies().next() else { return unless_at_limit(Step::Generate) };
    match reply.stop {
        Some(Stop::Refusal) => return Step::End(EndedBy::Refusal),
        Some(Stop::Context) => return Step::End(EndedBy::Context),
        Some(Stop::Paused) if reply.tool_calls.is_empty() => return unless_at_limit(Step::Generate),
        _ => {}
    }
    if plan.tools.is_empty() && plan.user.is_none() {
        return Step::End(EndedBy::Reply);
    }
    if answered < reply.tool_calls.len() {
        return Step::AnswerCalls;
    }
    if answered > 0 {
        return unless_at_limit(Step::Generate);
    }
    if plan.user.is_none() && !tools.offers(SUBMIT) && reply.stop != Some(Stop::Malformed) {
        return Step::End(EndedBy::Reply);
    }
    let is_idle = |(_, reply): &(usize, &Reply)| match plan.user {
        Some(_) => reply.stop == Some(Stop::Malformed),
        None => reply.tool_calls.is_empty() && reply.stop != Some(Stop::Paused),
    };
    if trial.log.replies().take_while(is_idle).count() >= MOST_STALLS {
        return Step::End(EndedBy::Stalled);
    }
    unless_at_limit(Step::Respond)
}

async fn generate(trial: &mut TrialContext, tools: &Toolbox) -> Result<(), TrialError> {
    if trial.turns() > 0 {
        Box::pin(trial.checkpoint_if_due()).await?;
    }
    trial.generate(tools.definitions()).await.map(drop)
}

async fn respond(trial: &mut TrialContext) -> Result<(), TrialError> {
    let was_malformed = trial.log.replies().next().is_some_and(|(_, reply)| reply.stop == Some(Stop::Malformed));
    let text = match &trial.plan().user {
        _ if was_malformed => MALFORMED.into(),
        Some(spec) => match trial.within_time(user::next_message(spec, trial)).await? {
            Err(error) if error.is_due_to_reply() => return Err(TrialError::Ended(EndedBy::User, error.to_string())),
            said => said?,
        },
        None if trial.plan().submit_takes_answer() => REMINDER_TO_PASS_ANSWER.into(),
        None => REMINDER.into(),
    };
    trial.record(Message::user(text));
    Ok(())
}
