//! The built-in loop. The next step follows from the transcript alone, so it can be taken up again after any step.

use std::pin::pin;

use evalq_shared::template::Context;
use evalq_shared::transcript::{Message, Reply, Stop};
use evalq_shared::trial::EndedBy;

use super::Trial;
use crate::Setback;
use crate::engine::Signal;
use crate::models::Request;
use crate::tools::Toolbox;

const MOST_STALLS: usize = 3;
const REMINDER: &str =
    "Go on with the task, using the tools. When you are done, give your final answer as text and call `submit`.";
const REMINDER_TO_PASS_ANSWER: &str = "Go on with the task. When you are done, call `submit` with your final answer.";
const MALFORMED: &str = "Error: your last reply could not be read. Check the form of any tool call, and try again.";

enum Step {
    Generate,
    /// The call at this position in the last reply.
    Call(usize),
    /// The last reply had no tool call, and somebody has to answer it.
    Respond,
    End(EndedBy),
}

impl Trial {
    pub(super) async fn take_turns(&mut self) -> Result<EndedBy, Setback> {
        let toolbox = self.open()?;
        loop {
            let step = self.next_step(&toolbox);
            let stepped = match step {
                Step::End(ended_by) => return Ok(ended_by),
                _ if self.run.signal(&self.host) >= Signal::DropTurn => Err(Setback::Halted),
                Step::Generate => self.ask_model(&toolbox).await,
                Step::Call(position) => Box::pin(self.call_tool(&toolbox, position)).await,
                Step::Respond => Box::pin(self.respond()).await,
            };
            match stepped {
                Ok(()) => {}
                Err(Setback::Ended(ended_by, why)) => {
                    self.refuse_remaining_calls(&why);
                    return Err(Setback::Ended(ended_by, why));
                }
                Err(setback) => {
                    Box::pin(self.salvage()).await;
                    return Err(setback);
                }
            }
        }
    }

    /// Builds the trial's tools, and its first messages unless a checkpoint had them.
    fn open(&mut self) -> Result<Toolbox, Setback> {
        // Tools are built from the state at the start, so that they are the same on every attempt.
        let (history, output) = (std::mem::take(&mut self.state.messages), std::mem::take(&mut self.state.output));
        let eval = &self.run.plan.eval;
        let system = eval.system.as_ref().map(|system| self.render(system, &Context::new(&self.state))).transpose()?;
        let opening = system.map(|content| Message::System { content }).into_iter().chain(self.state.input.messages());
        self.state.messages = opening.collect();
        self.opening = self.state.messages.len();
        let blueprints = self.run.tools.as_ref().map_err(|why| Setback::Fatal(why.clone()));
        let toolbox = blueprints.and_then(|blueprints| blueprints.build(&self.state).map_err(Setback::Fatal));
        if !history.is_empty() {
            (self.state.messages, self.state.output) = (history, output);
        }
        toolbox
    }

    /// The model's own replies, latest first, each with the number of messages after it.
    pub(super) fn replies(&self) -> impl Iterator<Item = (usize, &Reply)> {
        let own = self.state.messages.get(self.opening..).unwrap_or_default();
        own.iter().rev().enumerate().filter_map(|(later, message)| match message {
            Message::Assistant(reply) => Some((later, reply)),
            _ => None,
        })
    }

    fn last_reply_was_malformed(&self) -> bool {
        self.replies().next().is_some_and(|(_, reply)| reply.stop == Some(Stop::Malformed))
    }

    fn next_step(&self, toolbox: &Toolbox) -> Step {
        let eval = &self.run.plan.eval;
        let generate = || self.limit_reached().map_or(Step::Generate, Step::End);
        let Some((answered, reply)) = self.replies().next() else { return generate() };
        match reply.stop {
            Some(Stop::Refusal) => return Step::End(EndedBy::Refusal),
            Some(Stop::Context) => return Step::End(EndedBy::Context),
            Some(Stop::Paused) if reply.tool_calls.is_empty() => return generate(),
            _ => {}
        }
        if eval.tools.is_empty() && eval.user.is_none() && !eval.submit.takes_answer() {
            return Step::End(EndedBy::Reply);
        }
        if answered < reply.tool_calls.len() {
            return Step::Call(answered);
        }
        if answered > 0 {
            return generate();
        }
        if eval.user.is_none() {
            if !toolbox.offers_submit() && !self.last_reply_was_malformed() {
                return Step::End(EndedBy::Reply);
            }
            let idle = |(_, reply): &(usize, &Reply)| reply.tool_calls.is_empty() && reply.stop != Some(Stop::Paused);
            if self.replies().take_while(idle).count() >= MOST_STALLS {
                return Step::End(EndedBy::Stalled);
            }
        }
        self.limit_reached().map_or(Step::Respond, Step::End)
    }

    async fn ask_model(&mut self, toolbox: &Toolbox) -> Result<(), Setback> {
        if self.turns > 0 {
            Box::pin(self.checkpoint_if_due()).await?;
        }
        let eval = &self.run.plan.eval;
        let request = Request {
            model: eval.model.as_deref().unwrap_or_default(),
            messages: &self.state.messages,
            tools: toolbox.definitions(),
            generate: &eval.generate,
            row: &self.state.row,
        };
        let reply = self.within_time(pin!(async { Ok(self.host.models.generate(request, self).await?) })).await?;
        self.append_reply(reply);
        Ok(())
    }

    async fn respond(&mut self) -> Result<(), Setback> {
        let text = match &self.run.plan.eval.user {
            Some(user) => match self.within_time(self.clock.excusing(self.simulate(user))).await {
                Err(Setback::Unfit(why)) => {
                    self.run
                        .note(&self.host, "`user` ended some trials, whose replies did not fit its template")
                        .await?;
                    return Err(Setback::Ended(EndedBy::User, why));
                }
                said => said?,
            },
            None if self.last_reply_was_malformed() => MALFORMED.into(),
            None if self.run.plan.eval.submit.takes_answer() => REMINDER_TO_PASS_ANSWER.into(),
            None => REMINDER.into(),
        };
        self.append(Message::user(text));
        Ok(())
    }
}
