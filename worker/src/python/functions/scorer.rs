//! A scorer of `type: python`.

use std::sync::Arc;

use async_trait::async_trait;
use evalq_core::plan::PythonFunction;
use evalq_core::sample::TaskState;
use evalq_core::trial::{Cause, Score, Scores};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Functions, request};
use crate::context::{Disposition, Scorer, TrialContext, TrialError, single};
use crate::models::ModelError;
use crate::python::{Access, CallbackError, Callbacks, Failure, Request};
use crate::scorers::values;

pub struct FunctionScorer {
    pub functions: Arc<Functions>,
    pub spec: PythonFunction,
}

#[async_trait]
impl Scorer for FunctionScorer {
    async fn score(&self, name: &str, state: &TaskState, trial: &TrialContext) -> Result<Scores, TrialError> {
        let pool = &self.functions.pools_for(trial).await?.calls;
        let score = match pool.request(request("score", &self.spec, (state, trial), ()), trial).await {
            Ok(Value::Object(fields)) => match values::of_map(name, fields) {
                Ok(scores) => return Ok(scores),
                Err(why) => Score::unscored(why),
            },
            Ok(value) => match value.as_f64() {
                Some(value) => Score::of(value).with_answer(values::short_answer(state.output.trim())),
                None => Score::unscored("the function returned None, or a number that is not finite"),
            },
            Err(Failure::Raised { kind, message }) if kind == "unreadable" => Score::unread(message),
            Err(timeout @ Failure::TimedOut(_)) if state.interim => Score::unscored(timeout.to_string()),
            Err(timeout @ Failure::TimedOut(_)) => Box::pin(self.after_timeout(&timeout, state, trial)).await?,
            // As for a command: an agent that broke its sandbox must not drop out of the mean by that.
            Err(Failure::Trial(error)) if error.ends_trial() => Score::of(0.0).because(error.to_string()),
            Err(Failure::Trial(error)) if !is_about_this_trial(&error) => return Err(error),
            // The agent may be shown the explanation, and a traceback quotes the scorer.
            Err(_) if state.interim => Score::unscored("the scorer failed"),
            Err(failure) => Score::unscored(failure.to_string()),
        };
        Ok(single(name, score))
    }
}

/// Whether the error leaves one score open, and is no reason to give up the trial's others.
fn is_about_this_trial(error: &TrialError) -> bool {
    let is_the_models = matches!(error, TrialError::Model(ModelError::ContextFull(_) | ModelError::Refusal(_)));
    is_the_models || (error.disposition() == Disposition::Error && !matches!(error, TrialError::Model(_)))
}

impl FunctionScorer {
    /// The timeout is the model's doing only if the function ends in time when the target is the output.
    async fn after_timeout(
        &self,
        timeout: &Failure,
        state: &TaskState,
        trial: &TrialContext,
    ) -> Result<Score, TrialError> {
        let output = state.target.all().first().cloned().unwrap_or_default();
        let unscored = Score::unscored(format!("{timeout}, and does not work with the target as the output either"));
        if output == state.output {
            return Ok(unscored);
        }
        let control = request("score", &self.spec, (&TaskState { output, ..state.clone() }, trial), ());
        let control = Request { callbacks: Some(&KeepsNothing), ..control };
        match self.functions.pools_for(trial).await?.calls.request::<Value>(control, trial).await {
            Ok(_) => {}
            Err(Failure::Raised { kind, .. }) if kind == "unreadable" => {}
            Err(Failure::Trial(error)) if !error.ends_trial() && !is_about_this_trial(&error) => return Err(error),
            Err(_) => return Ok(unscored),
        }
        Ok(Score { cause: Some(Cause::TimedOut), ..Score::of(0.0) }.because(timeout.to_string()))
    }
}

struct KeepsNothing;

#[async_trait]
impl Callbacks for KeepsNothing {
    async fn call(&self, method: &str, _: &RawValue, _: &Access<'_>) -> Result<Option<Value>, CallbackError> {
        Ok((method == "store").then_some(Value::Null))
    }
}
