//! A command-line agent in place of the built-in loop. It keeps its state in its own processes, so it is never
//! checkpointed: an attempt that stops short starts again.

mod dialogue;
mod proxy;

use std::collections::HashSet;
use std::pin::pin;

use async_trait::async_trait;
use evalq_core::plan::Agent;
use evalq_core::providers::split_model;
use evalq_core::transcript::{Message, Reply, ToolResult};
use evalq_core::trial::EndedBy;
use evalq_evalfile::template::Context;

use self::dialogue::Dialogue;
use self::proxy::{Proxy, ProxyRequest};
use super::Solver;
use crate::context::{Disposition, TrialContext, TrialError, duration, prepare_with};
use crate::models::ModelError;
use crate::output;
use crate::sandboxes::{Command, Exit, Output, Program};
use crate::tools::Toolbox;

const MAX_OUTPUT: usize = 64 * 1024;
/// An agent may mend a request that failed, or shorten its history. One that fails this often in a row will not.
const MOST_FAILURES: u32 = 8;

#[derive(Default)]
struct Session {
    dialogue: Dialogue,
    /// Where there are any, a request in another thread is on the side, such as for a title, and gives no output.
    threads_with_tools: HashSet<u32>,
    /// Why the agent's last request for a turn failed, if it did. Should the agent stop there, this is the cause.
    last_failure: Option<TrialError>,
    failures: u32,
}

#[async_trait]
impl Solver for Agent {
    async fn solve(&self, trial: &mut TrialContext, _: &Toolbox) -> Result<EndedBy, TrialError> {
        let sandbox = trial.sandbox().await?.clone();
        let mut proxy = Proxy::open(&sandbox, trial.model().unwrap_or_default()).await?;
        let command = command(self, trial, proxy.port)?;
        if let Some(install) = &self.install {
            let install = Command { env: command.env.clone(), ..Command::new(Program::Shell(install.clone())) };
            let installed = trial.wait_for("`install`", prepare_with(&sandbox, "install", install)).await;
            installed.map_err(|error| error.outside("installing the agent"))?;
        }

        let mut running = pin!(sandbox.exec(command));
        let mut session = Session::default();
        let (ended_by, done) = loop {
            let request = tokio::select! {
                done = &mut running => match done.map_err(TrialError::from) {
                    Ok(done) => break (EndedBy::Exit, Some(done)),
                    Err(error) if awaits_first_turn(trial) => return Err(error.outside("the agent")),
                    Err(error) => return Err(error),
                },
                request = trial.within_time(proxy.next()) => request,
            };
            let served = match request {
                Ok(request) => session.serve(request, trial).await,
                Err(error) => Err(error),
            };
            if let Err(error) = served {
                let Disposition::Score(ended_by) = error.disposition() else { return Err(error) };
                break (ended_by, trial.interrupt(running).await.and_then(Result::ok));
            }
        };
        let failure = done.as_ref().filter(|_| ended_by == EndedBy::Exit).and_then(output::failure);
        done.iter().for_each(|done| record_output(trial, done, failure.clone()));
        let printed = done.as_ref().map(output::ending).unwrap_or_default();
        match (session.last_failure, failure.zip(done)) {
            (Some(error), _) if matches!(ended_by, EndedBy::Exit | EndedBy::Time) => Err(error),
            // There is nothing of the model's to score.
            (_, Some((failure, done))) if awaits_first_turn(trial) || matches!(done.exit, Exit::NotStarted(_)) => Err(
                TrialError::permanent(format!("the agent failed before the model's first turn ({failure}): {printed}")),
            ),
            // Unless its first turn is what took too long.
            _ if awaits_first_turn(trial) && (ended_by == EndedBy::Exit || session.dialogue.is_empty()) => {
                let how = if ended_by == EndedBy::Exit { "exited" } else { "was stopped" };
                Err(TrialError::permanent(format!("the agent {how} with no turn from the model: {printed}")))
            }
            _ => Ok(ended_by),
        }
    }
}

impl Session {
    /// Requests are served one at a time, so that limits are exact and the transcript has one order.
    async fn serve(&mut self, request: ProxyRequest, trial: &mut TrialContext) -> Result<(), TrialError> {
        let ProxyRequest { request, answer } = request;
        let Some(model) = trial.model() else {
            answer.refuse("invalid_request_error", "this run has no model");
            return Ok(());
        };
        if answer.is_unwanted() {
            return Ok(());
        }
        let is_first = trial.turns() == 0;
        let (result, messages, is_side_request) = match request {
            Err(why) => (Err(ModelError::Rejected(why.into()).into()), Vec::new(), false),
            Ok(request) => {
                let thread = self.dialogue.thread_of(&request.messages);
                self.threads_with_tools.extend(request.offers_tools().then_some(thread));
                let is_side_request = !self.threads_with_tools.is_empty() && !self.threads_with_tools.contains(&thread);
                (trial.forward(model, &request, thread).await, request.messages, is_side_request)
            }
        };
        let is_agents = is_first || self.dialogue.goes_on_in(&messages);
        if is_agents || result.is_ok() {
            let unrecorded = self.dialogue.unrecorded(messages, &trial.state().messages);
            if trial.state().messages.is_empty() {
                trial.log.set_opening(unrecorded.len());
            }
            unrecorded.into_iter().for_each(|message| trial.record(message));
        }
        let error = match result {
            Ok(forwarded) => {
                (self.last_failure, self.failures) = (None, 0);
                if forwarded.is_error {
                    answer.refuse("tool_use_failed", "the model's reply could not be read");
                } else {
                    answer.send(&forwarded.content_type, forwarded.body);
                }
                let output = is_side_request.then(|| trial.state().output.clone());
                trial.record(Message::Assistant(forwarded.reply));
                output.into_iter().for_each(|output| trial.set_output(output));
                return Ok(());
            }
            Err(error) => error,
        };
        // The agent may mend its request, or shorten its history.
        let code = match &error {
            TrialError::Ended(EndedBy::Context, _) | TrialError::Outside { .. } => "context_length_exceeded",
            TrialError::Model(ModelError::Rejected(_)) => "invalid_request_error",
            _ => return Err(error),
        };
        answer.refuse(code, &error.to_string());
        if is_agents {
            self.failures += 1;
            if self.failures >= MOST_FAILURES {
                return Err(error);
            }
            self.last_failure = Some(error);
        }
        Ok(())
    }
}

fn awaits_first_turn(trial: &TrialContext) -> bool {
    trial.turns() == 0 && trial.model().is_some()
}

fn command(agent: &Agent, trial: &TrialContext, port: u16) -> Result<Command, TrialError> {
    let plan = trial.plan();
    let context = Context::new(trial.state());
    let prompt = Vec::from_iter(trial.state().input.messages().iter().map(Message::content)).join("\n\n");
    let (origin, model) = (format!("http://127.0.0.1:{port}"), plan.model.as_deref().and_then(split_model));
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
    if let Some(system) = &plan.system {
        env.push(("EVALQ_SYSTEM".into(), trial.render(system, &context)?));
    }
    env.extend(trial.provisioner().render_env(&agent.env, &context)?);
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

fn record_output(trial: &mut TrialContext, done: &Output, error: Option<String>) {
    let content = output::shortened(done, MAX_OUTPUT);
    trial.record(Message::Tool(ToolResult { name: "agent".into(), content, error, ..ToolResult::default() }));
    // An agent that uses no model answers on its standard output.
    if trial.model().is_none() {
        trial.record(Message::Assistant(Reply::from(output::text(&done.stdout))));
    }
}
