//! A command-line agent in place of the built-in loop. It keeps its state in its own processes, so it is never
//! checkpointed: an attempt that stops short starts again.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::pin;

use evalq_shared::providers::split_model;
use evalq_shared::spec::Agent;
use evalq_shared::template::Context;
use evalq_shared::transcript::{Message, Reply, Stop, ToolResult};
use evalq_shared::trial::EndedBy;

use super::provision::prepare_with;
use super::proxy::{Proxy, ProxyRequest};
use super::{Trial, duration};
use crate::Setback;
use crate::engine::Signal;
use crate::models::ModelError;
use crate::sandboxes::{Command, Exit, Output, Program};
use crate::tools::output;

const MAX_OUTPUT: usize = 64 * 1024;
/// An agent may mend a request that failed, or shorten its history. One that fails this often in a row will not.
const MOST_FAILURES: u32 = 8;

/// What has passed between the agent and the model.
#[derive(Default)]
struct Dialogue {
    /// The identity of each message that the agent has sent.
    seen: HashSet<u64>,
    /// Why the agent's last request for a turn failed, if it did. Should the agent stop there, this is the cause.
    obstacle: Option<Setback>,
    failures: u32,
}

impl Dialogue {
    /// An agent sends its whole history each time, perhaps cut or abridged. This gives the part of it that
    /// `transcript` lacks. The model's turns are recorded as they arrive, and not as the agent repeats them.
    fn news(&mut self, mut messages: Vec<Message>, transcript: &[Message]) -> Vec<Message> {
        let is_turn = |message: &Message| matches!(message, Message::Assistant(_));
        // What follows a new turn is new, even if the same was said before.
        let last_turn = messages.iter().rposition(is_turn).filter(|_| transcript.last().is_some_and(is_turn));
        let answers = messages.split_off(last_turn.map_or(messages.len(), |position| position + 1));
        if !transcript.is_empty() {
            messages.retain(|message| !is_turn(message) && !self.seen.contains(&identity(message)));
        }
        messages.extend(answers);
        self.seen.extend(messages.iter().map(identity));
        messages
    }

    /// Tells the agent's own requests from those on the side, such as one that the model's command makes.
    fn goes_on_in(&self, messages: &[Message]) -> bool {
        messages.iter().any(|message| self.seen.contains(&identity(message)))
    }
}

impl Trial {
    pub(super) async fn run_agent(&mut self, agent: &Agent) -> Result<EndedBy, Setback> {
        let sandbox = self.sandbox().await?.clone();
        let mut proxy = Proxy::open(&sandbox, self.run.plan.eval.model.as_deref().unwrap_or_default()).await?;
        let command = self.agent_command(agent, proxy.port)?;
        if let Some(install) = &agent.install {
            let install = Command { env: command.env.clone(), ..Command::new(Program::Shell(install.clone())) };
            let installed = self.clock.excusing(prepare_with(&sandbox, "install", install)).await;
            installed.map_err(|error| error.not_the_models("installing the agent"))?;
        }

        let mut running = pin!(sandbox.exec(command));
        let mut dialogue = Dialogue::default();
        let (ended_by, done) = loop {
            let served = tokio::select! {
                done = &mut running => match done.map_err(Setback::from) {
                    Ok(done) => break (EndedBy::Exit, Some(done)),
                    Err(setback) if self.awaits_first_turn() => return Err(setback.not_the_models("the agent")),
                    Err(setback) => return Err(setback),
                },
                Some(request) = proxy.next() => self.serve(request, &mut dialogue).await,
                () = self.clock.run_out() => Err(Setback::Ended(EndedBy::Time, String::new())),
                () = self.run.signalled(&self.host, Signal::DropTurn) => Err(Setback::Halted),
            };
            match served {
                Ok(()) => {}
                Err(Setback::Ended(ended_by, _)) => {
                    break (ended_by, self.interrupt(running).await.and_then(Result::ok));
                }
                Err(setback) => return Err(setback),
            }
        };
        let failure = done.as_ref().filter(|_| ended_by == EndedBy::Exit).and_then(output::failure);
        done.iter().for_each(|done| self.record_output(done, failure.clone()));
        let printed = done.as_ref().map(output::ending).unwrap_or_default();
        match (dialogue.obstacle, failure.zip(done)) {
            (Some(obstacle), _) if matches!(ended_by, EndedBy::Exit | EndedBy::Time) => Err(obstacle),
            // There is nothing of the model's to score.
            (_, Some((failure, done))) if self.awaits_first_turn() || matches!(done.exit, Exit::NotStarted(_)) => {
                Err(Setback::Fatal(format!("the agent failed before the model's first turn ({failure}): {printed}")))
            }
            // Unless its first turn is what took too long.
            _ if self.awaits_first_turn() && (ended_by == EndedBy::Exit || dialogue.seen.is_empty()) => {
                let how = if ended_by == EndedBy::Exit { "exited" } else { "was stopped" };
                Err(Setback::Fatal(format!("the agent {how} with no turn from the model: {printed}")))
            }
            _ => Ok(ended_by),
        }
    }

    fn awaits_first_turn(&self) -> bool {
        self.turns == 0 && self.run.plan.eval.model.is_some()
    }

    fn agent_command(&self, agent: &Agent, port: u16) -> Result<Command, Setback> {
        let eval = &self.run.plan.eval;
        let context = Context::new(&self.state);
        let prompt = Vec::from_iter(self.state.input.messages().iter().map(Message::content)).join("\n\n");
        let (origin, model) = (format!("http://127.0.0.1:{port}"), eval.model.as_deref().and_then(split_model));
        let base = format!("{origin}/v1");
        let mut env = Vec::from(
            [
                ("EVALQ_MODEL", model.map_or("", |(_, name)| name)),
                ("EVALQ_BASE_URL", &base),
                ("OPENAI_BASE_URL", &base),
                ("OPENAI_API_BASE", &base),
                ("ANTHROPIC_BASE_URL", &origin),
                // Clients insist on a key. The proxy drops this one and adds the real one outside the sandbox.
                ("OPENAI_API_KEY", "evalq-proxy"),
                ("ANTHROPIC_API_KEY", "evalq-proxy"),
            ]
            .map(|(name, value)| (name.to_string(), value.to_string())),
        );
        if let Some(system) = &eval.system {
            env.push(("EVALQ_SYSTEM".into(), self.render(system, &context)?));
        }
        env.extend(self.render_env(&agent.env, &context)?);
        Ok(Command {
            env,
            stdin: prompt.into(),
            user: agent.user.clone(),
            // The trial's own clock stops it.
            timeout: duration(1e7),
            max_output: MAX_OUTPUT,
            ..Command::new(Program::Shell(agent.run.clone()))
        })
    }

    /// Requests are served one at a time, so that limits are exact and the transcript has one order.
    async fn serve(&mut self, request: ProxyRequest, dialogue: &mut Dialogue) -> Result<(), Setback> {
        let (ProxyRequest { request, answer }, plan) = (request, self.run.plan.clone());
        let Some(model) = &plan.eval.model else {
            answer.refuse("invalid_request_error", "this run has no model");
            return Ok(());
        };
        if answer.is_unwanted() {
            return Ok(());
        }
        let (result, messages) = match (request, self.limit_reached()) {
            (Err(why), _) => (Ok(Err(ModelError::Rejected(why))), Vec::new()),
            (Ok(request), Some(limit)) => (Err(Setback::Ended(limit, String::new())), request.messages),
            (Ok(request), None) => {
                let forward = async { Ok(self.host.models.forward(model, &plan.eval.generate, &request, self).await) };
                (self.within_time(forward).await, request.messages)
            }
        };
        let is_agents = self.turns == 0 || dialogue.goes_on_in(&messages);
        if is_agents || matches!(result, Ok(Ok(_))) {
            let news = dialogue.news(messages, &self.state.messages);
            self.state.messages.extend(news);
        }
        let (code, why, obstacle) = match result? {
            Ok(forwarded) => {
                (dialogue.obstacle, dialogue.failures) = (None, 0);
                match forwarded.reply.stop {
                    Some(Stop::Malformed) => answer.refuse("tool_use_failed", "the model's reply could not be read"),
                    _ => answer.send(&forwarded.content_type, forwarded.body),
                }
                self.append_reply(forwarded.reply);
                return Ok(());
            }
            Err(ModelError::ContextFull(why)) => {
                ("context_length_exceeded", why.clone(), Setback::Ended(EndedBy::Context, why))
            }
            Err(ModelError::Rejected(why)) => {
                let obstacle = Setback::Fatal(format!("the agent's request was rejected: {why}"));
                ("invalid_request_error", why, obstacle)
            }
            Err(error) => return Err(error.into()),
        };
        answer.refuse(code, &why);
        if is_agents {
            dialogue.failures += 1;
            if dialogue.failures >= MOST_FAILURES {
                return Err(obstacle);
            }
            dialogue.obstacle = Some(obstacle);
        }
        Ok(())
    }

    fn record_output(&mut self, done: &Output, error: Option<String>) {
        let content = output::shortened(done, MAX_OUTPUT);
        let result = ToolResult { name: "agent".into(), content, error, ..ToolResult::default() };
        self.state.messages.push(Message::Tool(result));
        // An agent that uses no model answers on its standard output.
        if self.run.plan.eval.model.is_none() {
            self.append_reply(Reply { content: output::text(&done.stdout), ..Reply::default() });
        }
    }
}

fn identity(message: &Message) -> u64 {
    let mut hasher = DefaultHasher::new();
    let call = message.as_tool_result().map(|result| &result.tool_call_id);
    (std::mem::discriminant(message), call, message.content()).hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_that_is_sent_again_or_cut_is_recorded_once() {
        let message = |word: &str| match word.strip_prefix('>') {
            Some(_) => Message::Assistant(Reply { content: word.into(), ..Reply::default() }),
            None => Message::user(word),
        };
        let (mut dialogue, mut transcript) = (Dialogue::default(), Vec::new());
        for (request, reply) in [
            ("example >shown task", Some(">a")),
            ("example >shown task >a ok", None),
            ("example >shown task >a ok", Some(">b")),
            ("task >reworded ok", Some(">c")),
            ("task summary", Some(">d")),
        ] {
            let news = dialogue.news(request.split(' ').map(message).collect(), &transcript);
            transcript.extend(news.into_iter().chain(reply.map(message)));
        }
        let words: Vec<_> = transcript.iter().map(Message::content).collect();
        assert_eq!(words.join(" "), "example >shown task >a ok >b ok >c summary >d");
    }
}
