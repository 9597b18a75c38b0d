//! A trial's calls to models. Each is held to the trial's limits, if they apply to it, and is logged.

use evalq_core::events::{ModelCall, Role, request_of};
use evalq_core::transcript::{Message, Reply, Stop, ToolDefinition};
use evalq_core::trial::EndedBy;
use serde_json::{Map, Value};

use super::{TrialContext, TrialError};
use crate::models::{AgentRequest, Forwarded, ModelError, Request};

/// A request that is apart from the transcript.
#[derive(Clone, Copy, Debug)]
pub struct Prompt<'a> {
    /// Only a call as [`Role::Agent`] counts towards the trial's limits. All count towards the run's budget.
    pub role: Role,
    /// `provider/model`. Any that the worker has, though under a cost budget it needs a price.
    pub model: &'a str,
    pub messages: &'a [Message],
    /// Sent to the provider as it is.
    pub generate: &'a Map<String, Value>,
}

impl TrialContext {
    /// The model under test.
    pub fn model(&self) -> Option<&str> {
        self.plan().model.as_deref()
    }

    /// The limit, if any, that forbids another turn.
    pub fn limit_reached(&self) -> Option<EndedBy> {
        let (limits, (turns, usage)) = (self.task().limits, *self.used.lock());
        let reached = [
            (EndedBy::Time, self.clock.has_run_out()),
            (EndedBy::Turns, turns >= limits.turns),
            (EndedBy::Tokens, limits.tokens.is_some_and(|limit| usage.tokens() >= limit)),
            (EndedBy::Cost, limits.cost.zip(usage.cost).is_some_and(|(limit, cost)| cost >= limit)),
        ];
        reached.into_iter().find_map(|(limit, reached)| reached.then_some(limit))
    }

    /// Sends the transcript to the model under test, and adds its reply. At a limit, the error ends the trial.
    pub async fn generate(&mut self, tools: &[ToolDefinition]) -> Result<&Reply, TrialError> {
        self.log.offer(tools);
        let (plan, state) = (self.plan(), self.state());
        let model = self.model().unwrap_or_default();
        let request = Request { model, messages: &state.messages, tools, generate: &plan.generate, row: &state.row };
        let mut call = ModelCall::new(Role::Agent, 0, model);
        let reply = self.take_turn(&mut call, self.runtime.generate(request, &self.clock), |reply| reply).await;
        self.log.note_call(call, None);
        self.record(Message::Assistant(reply?));
        self.log.replies().next().map(|(_, reply)| reply).ok_or_else(|| TrialError::permanent("the trial has no input"))
    }

    /// Calls a model with messages of your own. The call is logged, and the transcript stays as it is.
    pub async fn ask(&self, prompt: Prompt<'_>) -> Result<Reply, TrialError> {
        self.ask_with_tools(prompt, &[]).await
    }

    /// The same, offering tools. The caller answers their calls.
    pub async fn ask_with_tools(
        &self,
        Prompt { role, model, messages, generate }: Prompt<'_>,
        tools: &[ToolDefinition],
    ) -> Result<Reply, TrialError> {
        let row = if role == Role::Agent { &self.state().row } else { &Value::Null };
        let request = Request { model, messages, tools, generate, row };
        // The transcript is the agent's thread 0.
        let mut call = ModelCall::new(role, u32::from(role == Role::Agent), model);
        let response = self.runtime.generate(request, &self.clock);
        let reply = match role {
            Role::Agent => self.take_turn(&mut call, response, |reply| reply).await,
            _ => self.clock.pause_for(response).await.map_err(TrialError::from),
        };
        (call.reply, call.error) = (reply.as_ref().ok().cloned(), reply.as_ref().err().map(ToString::to_string));
        self.log.note_call(call, Some(request_of(messages, tools, generate).to_string()));
        reply
    }

    /// Passes on a command-line agent's request. The caller adds the reply to the transcript.
    pub(crate) async fn forward(
        &self,
        model: &str,
        request: &AgentRequest,
        thread: u32,
    ) -> Result<Forwarded, TrialError> {
        let mut call = ModelCall::new(Role::Agent, thread, model);
        let response = self.runtime.forward((model, &self.plan().generate), request, &self.clock);
        let forwarded = self.take_turn(&mut call, response, |forwarded| &forwarded.reply).await;
        self.log.note_call(call, Some(request.body()));
        forwarded
    }

    /// Makes one call to the model under test, and notes in `call` how it went.
    async fn take_turn<T>(
        &self,
        call: &mut ModelCall,
        response: impl Future<Output = Result<T, ModelError>>,
        reply_of: impl Fn(&T) -> &Reply,
    ) -> Result<T, TrialError> {
        let before = self.clock.waited();
        let response = match self.limit_reached() {
            Some(limit) => Err(TrialError::Ended(limit, format!("the trial reached its limit of {limit}"))),
            None => self.within_time(response).await,
        };
        let had_no_room = |reply: &Reply| {
            reply.stop == Some(Stop::Context)
                && reply.content.is_empty()
                && reply.tool_calls.is_empty()
                && reply.reasoning.is_none()
        };
        let result = response.and_then(|result| match result {
            Ok(first) if self.turns() == 0 && had_no_room(reply_of(&first)) => {
                Err(TrialError::of_turn(ModelError::ContextFull("the reply ended before its first token".into()), 0))
            }
            result => result.map_err(|error| TrialError::of_turn(error, self.turns())),
        });
        match &result {
            Ok(response) => {
                let (turns, usage) = &mut *self.used.lock();
                *turns += 1;
                *usage += reply_of(response).usage.unwrap_or_default();
            }
            Err(error) => call.error = Some(error.to_string()),
        }
        call.waited = self.clock.waited().saturating_sub(before).as_secs_f64();
        result
    }
}
