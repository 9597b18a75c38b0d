//! One tool call: the checks before it, the call itself, and its place in the transcript.

use std::pin::pin;

use evalq_shared::exact_json::ExactJson;
use evalq_shared::telemetry::{metrics, spans};
use evalq_shared::transcript::{Message, Stop, ToolCall, ToolResult};
use evalq_shared::trial::EndedBy;
use evalq_shared::words::plain;
use serde_json::Value;
use tokio::time::Instant;
use tracing::Instrument;

use super::Trial;
use crate::Setback;
use crate::engine::Signal;
use crate::models::parse_arguments;
use crate::tools::{Call, SUBMIT, Toolbox, mistake};

impl Trial {
    /// Answers the call at `position` in the last reply.
    pub(super) async fn call_tool(&mut self, toolbox: &Toolbox, position: usize) -> Result<(), Setback> {
        let Some(call) = self.replies().next().and_then(|(_, reply)| reply.tool_calls.get(position)).cloned() else {
            return Ok(());
        };
        // A made-up name must not become a label in the metrics.
        let label = if toolbox.offers(&call.name) { &call.name } else { "unknown" };
        let span = spans::execute_tool(label, &call.id);
        let began = Instant::now();
        let result = self.check_and_run(toolbox, &call, position).instrument(span.clone()).await?;
        let seconds = began.elapsed().as_secs_f64();
        metrics::tool_call(label, seconds, result.error.is_some());
        if result.error.is_some() {
            spans::record_error(&span, "tool_error");
        }

        let submitted = call.name == SUBMIT && result.error.is_none();
        let blocked = result.monitor.as_ref().is_some_and(|verdict| verdict.blocked);
        self.answer(&call, ToolResult { seconds: Some(seconds), ..result });
        if submitted {
            Err(Setback::Ended(EndedBy::Submit, "the task was already submitted".into()))
        } else if blocked && self.run.plan.eval.monitor.as_ref().is_some_and(|monitor| monitor.stop) {
            Err(Setback::Ended(EndedBy::Monitor, "the monitor stopped the trial".into()))
        } else {
            Ok(())
        }
    }

    /// The answer in the arguments of the `submit` call that is next to get its result, where that is the output.
    pub(super) fn submitted_answer(&self) -> Option<String> {
        let (answered, reply) = self.replies().next()?;
        let ExactJson::Map(arguments) = parse_arguments(&reply.tool_calls.get(answered)?.arguments).ok()? else {
            return None;
        };
        let answer = match arguments.get("answer") {
            Some(answer) if self.run.plan.eval.submit.takes_answer() => answer,
            // The model was told that `submit` takes no arguments, and still gives its answer nowhere else.
            answer if self.was_refused_submit() && reply.content.trim().is_empty() => {
                answer.or(arguments.values().next().filter(|_| arguments.len() == 1))?
            }
            _ => return None,
        };
        Some(answer.as_scalar().map_or_else(|| answer.to_string(), Into::into))
    }

    fn was_refused_submit(&self) -> bool {
        self.state.messages.iter().filter_map(|message| message.as_tool_result()).any(|result| result.name == SUBMIT)
    }

    /// Why `submit` cannot be taken with these arguments without losing the answer, if it cannot.
    fn objection_to_submit(&self, arguments: &Value) -> Option<&'static str> {
        if self.run.plan.eval.submit.takes_answer() {
            return arguments["answer"].is_null().then_some("`submit` needs your final answer in `answer`");
        }
        let mut values = arguments.as_object()?.values().map(plain);
        let says_more = values.any(|value| !value.trim().is_empty() && value.trim() != self.state.output.trim());
        (says_more && !self.was_refused_submit())
            .then_some("`submit` takes no arguments: give your answer as text, and then call it with none")
    }

    async fn check_and_run(
        &mut self,
        toolbox: &Toolbox,
        call: &ToolCall,
        position: usize,
    ) -> Result<ToolResult, Setback> {
        if self.clock.has_run_out() {
            return Err(Setback::Ended(EndedBy::Time, "the trial's time ran out".into()));
        }
        let (flags, checked) = toolbox.check(call);
        let (tool, arguments) = match checked {
            // Servers close the brackets of such a call, so that it would run with half of its arguments.
            _ if (call.name != SUBMIT || self.run.plan.eval.submit.takes_answer()) && self.was_cut_off_in(position) => {
                return Ok(ToolResult { flags, ..mistake("the reply reached its length limit during this call") });
            }
            Ok(checked) => checked,
            Err(why) => return Ok(ToolResult { flags, ..mistake(why) }),
        };
        if call.name == SUBMIT
            && let Some(objection) = self.objection_to_submit(&arguments.rounded())
        {
            return Ok(ToolResult { flags, ..mistake(objection) });
        }
        let monitor = match &self.run.plan.eval.monitor {
            Some(monitor) if call.name != SUBMIT => Some(self.within_time(self.consult(monitor, position)).await?),
            _ => None,
        };
        if monitor.as_ref().is_some_and(|verdict| verdict.blocked) {
            return Ok(ToolResult { flags, monitor, ..mistake("a monitor blocked this call") });
        }

        // If the call does not come to its end, the sandbox is ahead of the transcript.
        self.progress.mid_call = true;
        let reservation = format!("{}.{position}", self.turns);
        let call = Call { arguments: &arguments.rounded(), exact: &arguments, trial: self, reservation };
        let result = self.run_interruptibly(tool.call(call)).await?;
        self.progress.mid_call = false;
        Ok(ToolResult { flags, monitor, ..result })
    }

    fn was_cut_off_in(&self, position: usize) -> bool {
        let last = self.replies().next();
        last.is_some_and(|(_, reply)| reply.stop == Some(Stop::Length) && position + 1 == reply.tool_calls.len())
    }

    async fn run_interruptibly(
        &self,
        call: impl Future<Output = Result<ToolResult, Setback>>,
    ) -> Result<ToolResult, Setback> {
        let mut call = pin!(call);
        tokio::select! {
            biased;
            result = &mut call => result,
            () = self.run.signalled(&self.host, Signal::DropTurn) => Err(Setback::Halted),
            () = self.clock.run_out() => {
                self.interrupt(call).await.unwrap_or_else(|| Ok(mistake("the trial's time ran out")))
            }
        }
    }

    fn answer(&mut self, call: &ToolCall, result: ToolResult) {
        self.append(Message::Tool(ToolResult { name: call.name.clone(), tool_call_id: call.id.clone(), ..result }));
    }

    /// Leaves no call of the last reply without an answer, when the trial ends in the middle of them.
    pub(super) fn refuse_remaining_calls(&mut self, why: &str) {
        let remaining = self.replies().next().and_then(|(answered, reply)| reply.tool_calls.get(answered..));
        for call in remaining.unwrap_or_default().to_vec() {
            self.answer(&call, mistake(why));
        }
    }
}
