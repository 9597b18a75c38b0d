//! Answering a reply's tool calls: the checks before each, the call itself, and its place in the transcript.

use std::pin::pin;

use evalq_backends::telemetry::{metrics, spans};
use evalq_core::plan::SUBMIT;
use evalq_core::transcript::{Message, Stop, ToolCall, ToolResult};
use evalq_core::trial::EndedBy;
use tokio::time::Instant;
use tracing::Instrument;

use super::{Call, Toolbox, mistake, submit};
use crate::context::{Signal, TrialContext, TrialError};

/// The calls of the last reply that have no result yet.
fn unanswered(trial: &TrialContext) -> &[ToolCall] {
    trial.log.replies().next().and_then(|(answered, reply)| reply.tool_calls.get(answered..)).unwrap_or_default()
}

fn record(trial: &mut TrialContext, call: &ToolCall, result: ToolResult) {
    trial.record(Message::Tool(ToolResult { name: call.name.clone(), tool_call_id: call.id.clone(), ..result }));
}

impl Toolbox {
    /// Runs the last reply's calls in order, and adds their results to the transcript. An error ends the trial at
    /// `submit`, at the time limit, or where the monitor stops it. The calls after that are refused.
    pub async fn answer_calls(&self, trial: &mut TrialContext) -> Result<(), TrialError> {
        while let Some(call) = unanswered(trial).first().cloned() {
            if let Err(error) = Box::pin(self.answer(trial, &call)).await {
                if error.ends_trial() {
                    for call in unanswered(trial).to_vec() {
                        record(trial, &call, mistake(error.to_string()));
                    }
                }
                return Err(error);
            }
        }
        Ok(())
    }

    async fn answer(&self, trial: &mut TrialContext, call: &ToolCall) -> Result<(), TrialError> {
        if trial.runtime.signal() >= Signal::DropTurn {
            return Err(TrialError::Interrupted);
        }
        trial.show_progress();
        // A made-up name must not become a label in the metrics.
        let label = if self.offers(&call.name) { &call.name } else { "unknown" };
        let (span, began) = (spans::execute_tool(label, &call.id), Instant::now());
        let result = self.check_and_run(trial, call).instrument(span.clone()).await?;
        let seconds = began.elapsed().as_secs_f64();
        metrics::tool_call(label, seconds, result.error.is_some());
        if result.error.is_some() {
            spans::record_error(&span, "tool_error");
        }

        let result = Box::pin(trial.as_recorded(result)).await?;
        let submitted = call.name == SUBMIT && result.error.is_none();
        let blocked = result.monitor.as_ref().is_some_and(|verdict| verdict.blocked);
        record(trial, call, ToolResult { seconds: Some(seconds), ..result });
        if submitted {
            Err(TrialError::Ended(EndedBy::Submit, "the task was already submitted".into()))
        } else if blocked && trial.plan().monitor.as_ref().is_some_and(|monitor| monitor.stop) {
            Err(TrialError::Ended(EndedBy::Monitor, "the monitor stopped the trial".into()))
        } else {
            Ok(())
        }
    }

    async fn check_and_run(&self, trial: &mut TrialContext, call: &ToolCall) -> Result<ToolResult, TrialError> {
        if trial.clock.has_run_out() {
            return Err(TrialError::out_of_time());
        }
        let (flags, checked) = self.check(call);
        let is_submit = call.name == SUBMIT;
        let was_cut_off = unanswered(trial).len() == 1
            && trial.log.replies().next().is_some_and(|(_, reply)| reply.stop == Some(Stop::Length));
        let (tool, arguments) = match checked {
            // Servers close the brackets of such a call, so that it would run with half of its arguments.
            _ if was_cut_off && (!is_submit || trial.plan().submit_takes_answer()) => {
                return Ok(ToolResult { flags, ..mistake("the reply reached its length limit during this call") });
            }
            Ok(checked) => checked,
            Err(why) => return Ok(ToolResult { flags, ..mistake(why) }),
        };
        let mut monitor = None;
        if is_submit {
            match submit::answer_in(&arguments, trial) {
                Ok(answer) => answer.into_iter().for_each(|answer| trial.set_output(answer)),
                Err(objection) => return Ok(ToolResult { flags, ..mistake(objection) }),
            }
        } else if let Some(spec) = &trial.plan().monitor {
            monitor = Some(trial.within_time(Box::pin(super::monitor::rate(spec, trial))).await??);
        }
        if monitor.as_ref().is_some_and(|verdict| verdict.blocked) {
            return Ok(ToolResult { flags, monitor, ..mistake("a monitor blocked this call") });
        }

        trial.checkpoints.mid_call = true;
        let result =
            interruptibly(trial, tool.call(Call { arguments: &arguments.rounded(), exact: &arguments, trial })).await?;
        trial.checkpoints.mid_call = false;
        Ok(ToolResult { flags, monitor, ..result })
    }
}

async fn interruptibly(
    trial: &TrialContext,
    call: impl Future<Output = Result<ToolResult, TrialError>>,
) -> Result<ToolResult, TrialError> {
    let mut call = pin!(call);
    match trial.within_time(&mut call).await {
        Err(out_of_time @ TrialError::Ended(..)) => {
            trial.interrupt(call).await.unwrap_or_else(|| Ok(mistake(out_of_time.to_string())))
        }
        result => result?,
    }
}
