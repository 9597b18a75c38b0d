//! A command-line agent in place of the built-in loop. It keeps its state in its own processes, so it is never
//! checkpointed: an attempt that stops short starts again.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::pin;
use std::time::Duration;

use evalq_shared::providers::split_model;
use evalq_shared::spec::Agent;
use evalq_shared::template::Context;
use evalq_shared::transcript::{Message, Reply, ToolResult};
use evalq_shared::trial::EndedBy;
use tokio::time::timeout;

use super::provision::prepare_with;
use super::proxy::{Proxy, ProxyRequest};
use super::{Trial, duration};
use crate::Setback;
use crate::engine::Signal;
use crate::models::ModelError;
use crate::sandboxes::{Command, Exit, Output, Program};
use crate::tools::output;

const MAX_OUTPUT: usize = 64 * 1024;
/// How long an agent that was stopped gets to hand over what it printed.
const LAST_WORDS: Duration = Duration::from_secs(3);

impl Trial {
    pub(super) async fn run_agent(&mut self, agent: &Agent) -> Result<EndedBy, Setback> {
        let sandbox = self.sandbox().await?.clone();
        let mut proxy = Proxy::open(&sandbox).await?;
        let command = self.agent_command(agent, proxy.port)?;
        if let Some(install) = &agent.install {
            let install = Command { env: command.env.clone(), ..Command::new(Program::Shell(install.clone())) };
            let installed = self.clock.excusing(prepare_with(&sandbox, "install", install)).await;
            installed.map_err(|error| error.not_the_models("installing the agent"))?;
        }

        let mut running = pin!(sandbox.exec(command));
        let mut seen = HashSet::new();
        let (ended_by, done) = loop {
            let served = tokio::select! {
                done = &mut running => break (EndedBy::Exit, Some(done?)),
                Some(request) = proxy.next() => self.serve(request, &mut seen).await,
                () = self.clock.run_out() => Err(Setback::Ended(EndedBy::Time, String::new())),
                () = self.run.signalled(&self.host, Signal::DropTurn) => Err(Setback::Halted),
            };
            match served {
                Ok(()) => {}
                Err(Setback::Ended(ended_by, _)) => {
                    sandbox.interrupt().await;
                    break (ended_by, timeout(LAST_WORDS, running).await.ok().and_then(Result::ok));
                }
                Err(setback) => return Err(setback),
            }
        };
        done.map_or(Ok(()), |done| self.record_exit(&done, ended_by))?;
        Ok(ended_by)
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
    async fn serve(&mut self, request: ProxyRequest, seen: &mut HashSet<u64>) -> Result<(), Setback> {
        if let Some(limit) = self.limit_reached() {
            return Err(Setback::Ended(limit, String::new()));
        }
        let Some(model) = &self.run.plan.eval.model else {
            request.answer.refuse("invalid_request_error", "this run has no model");
            return Ok(());
        };
        let ProxyRequest { path, headers, mut body, answer } = request;
        if let Some(fields) = body.as_object_mut() {
            fields.extend(self.run.plan.eval.generate.clone());
        }
        let forward = async { Ok(self.host.models.forward(model, &path, &headers, body, self).await) };
        let forwarded = match self.within_time(forward).await? {
            Ok(forwarded) => forwarded,
            // These are the agent's to handle, perhaps by shortening its history.
            Err(ModelError::ContextFull(why)) => {
                answer.refuse("context_length_exceeded", &why);
                return Ok(());
            }
            Err(ModelError::Rejected(why)) => {
                answer.refuse("invalid_request_error", &why);
                return Ok(());
            }
            Err(error) => return Err(error.into()),
        };
        // An agent sends its whole history each time. The transcript gets each message of it once.
        let position = forwarded.messages.len();
        for (position, message) in forwarded.messages.into_iter().enumerate() {
            if seen.insert(identity(position, &message)) {
                self.state.messages.push(message);
            }
        }
        self.append_reply(forwarded.reply);
        seen.extend(self.state.messages.last().map(|reply| identity(position, reply)));
        answer.send(&forwarded.content_type, forwarded.body);
        Ok(())
    }

    fn record_exit(&mut self, done: &Output, ended_by: EndedBy) -> Result<(), Setback> {
        let error = output::failure(done).filter(|_| ended_by == EndedBy::Exit);
        let content = output::shortened(done, MAX_OUTPUT);
        let has_model = self.run.plan.eval.model.is_some();
        self.state.messages.push(Message::Tool(ToolResult {
            name: "agent".into(),
            content,
            error: error.clone(),
            ..ToolResult::default()
        }));
        match error {
            // It never got a word from the model, so there is nothing of the model's to score.
            Some(error) if self.turns == 0 && (has_model || matches!(done.exit, Exit::NotStarted(_))) => Err(
                Setback::Fatal(format!("the agent failed before its first turn ({error}): {}", output::ending(done))),
            ),
            // An agent that uses no model answers on its standard output.
            _ if !has_model => {
                self.append_reply(Reply { content: output::text(&done.stdout), ..Reply::default() });
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

fn identity(position: usize, message: &Message) -> u64 {
    let mut hasher = DefaultHasher::new();
    (position, std::mem::discriminant(message), message.content().trim()).hash(&mut hasher);
    hasher.finish()
}
