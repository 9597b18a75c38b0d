//! A trial's calls to models. Each is held to the trial's limits, if they apply to it, and is logged.

use std::sync::Arc;
use std::time::Duration;

use evalq_core::events::{ModelCall, Proxied, Role, request_of};
use evalq_core::transcript::{Message, Reply, Stop, ToolDefinition};
use evalq_core::trial::EndedBy;
use serde_json::{Map, Value};

use super::{Clock, Runtime, TrialContext, TrialError, within_time};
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
            (EndedBy::Turns, turns >= limits.turns || self.has_rebuilt()),
            (EndedBy::Tokens, limits.tokens.is_some_and(|limit| usage.tokens() >= limit)),
            (EndedBy::Cost, limits.cost.zip(usage.cost).is_some_and(|(limit, cost)| cost >= limit)),
        ];
        reached.into_iter().find_map(|(limit, reached)| reached.then_some(limit))
    }

    /// Sends the transcript to the model under test, and adds its reply. At a limit, the error ends the trial.
    pub async fn generate(&mut self, tools: &[ToolDefinition]) -> Result<&Reply, TrialError> {
        if self.turns() > 0 {
            self.show_progress();
        }
        self.log.offer(tools);
        let (plan, state) = (self.plan(), self.state());
        let model = self.model().unwrap_or_default();
        let request = Request { model, messages: &state.messages, tools, generate: &plan.generate, row: &state.row };
        let mut call = ModelCall::new(Role::Agent, 0, model);
        let reply = self.take_turn(&mut call, self.runtime.generate(Role::Agent, request, &self.clock)).await;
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
        let response = self.runtime.generate(role, request, &self.clock);
        let reply = match role {
            Role::Agent => self.take_turn(&mut call, response).await,
            _ => self.clock.pause_for(response).await.map_err(TrialError::from),
        };
        (call.reply, call.error) = (reply.as_ref().ok().cloned(), reply.as_ref().err().map(ToString::to_string));
        self.log.note_call(call, Some(request_of(messages, tools, generate).to_string()));
        if role == Role::Agent {
            self.show_progress();
        }
        reply
    }

    /// Whether a call may start beside so many others, each of which will be a turn.
    pub(crate) fn has_room_beside(&self, calls: usize) -> bool {
        self.limit_reached().is_none() && self.turns() as usize + calls < self.task().limits.turns as usize
    }

    /// Passes on a command-line agent's request, beside any others. The result goes to [`Self::count_forwarded`].
    pub(crate) fn forward<Live: Fn(Value) -> bool + Send + Sync>(
        &self,
        request: Arc<AgentRequest>,
        live: Live,
    ) -> impl Future<Output = UncountedCall<Forwarded>> + Send + use<Live> {
        let (run, runtime, clock) = (self.run.clone(), self.runtime.clone(), self.clock.clone());
        let limit = self.limit_reached();
        async move {
            let _share = clock.share();
            let settings = (run.plan.model.as_deref().unwrap_or_default(), &run.plan.generate);
            call_within_limits(limit, &*runtime, &clock, runtime.forward(settings, &request, &live, &clock)).await
        }
    }

    /// Counts the turn, and notes in `call` how it went. The caller logs that, and adds the reply to the transcript.
    pub(crate) fn count_forwarded(
        &self,
        call: &mut ModelCall,
        request: &AgentRequest,
        uncounted: UncountedCall<Forwarded>,
    ) -> Result<Forwarded, TrialError> {
        let forwarded = self.count_turn(call, uncounted, |forwarded| &forwarded.reply)?;
        call.proxied = Some(Proxied {
            digest: request.digest().into(),
            shape: request.shape(),
            response: forwarded.response.clone(),
        });
        Ok(forwarded)
    }

    /// Makes one call to the model under test, and notes in `call` how it went.
    async fn take_turn(
        &self,
        call: &mut ModelCall,
        response: impl Future<Output = Result<Reply, ModelError>>,
    ) -> Result<Reply, TrialError> {
        let uncounted = call_within_limits(self.limit_reached(), &*self.runtime, &self.clock, response).await;
        self.count_turn(call, uncounted, |reply| reply)
    }

    fn count_turn<T>(
        &self,
        call: &mut ModelCall,
        UncountedCall { response, waited }: UncountedCall<T>,
        reply_of: impl Fn(&T) -> &Reply,
    ) -> Result<T, TrialError> {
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
                if let Some(model) = self.recorded_model(reply_of(response)) {
                    call.model = model.into();
                }
            }
            Err(error) => call.error = Some(error.to_string()),
        }
        (call.waited, call.elapsed) = (waited.as_secs_f64(), Some(self.clock.elapsed().as_millis() as f64 / 1000.0));
        result
    }
}

/// A call to the model under test that has not been counted yet.
pub(crate) struct UncountedCall<T> {
    response: Result<Result<T, ModelError>, TrialError>,
    waited: Duration,
}

/// `limit` is the one that forbids the call, if any does.
async fn call_within_limits<T>(
    limit: Option<EndedBy>,
    runtime: &dyn Runtime,
    clock: &Clock,
    response: impl Future<Output = Result<T, ModelError>>,
) -> UncountedCall<T> {
    let before = clock.waited();
    let response = match limit {
        Some(limit) => Err(TrialError::Ended(limit, format!("the trial reached its limit of {limit}"))),
        None => within_time(runtime, clock, response).await,
    };
    UncountedCall { response, waited: clock.waited().saturating_sub(before) }
}
