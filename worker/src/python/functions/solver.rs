//! A function in place of the built-in loop.

use std::sync::Arc;

use async_trait::async_trait;
use evalq_core::plan::PythonFunction;
use evalq_core::transcript::Stop;
use evalq_core::trial::EndedBy;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Functions, request};
use crate::context::{TrialContext, TrialError};
use crate::python::{Access, CallbackError, Callbacks, Request, parse};
use crate::solvers::Solver;
use crate::tools::Toolbox;

pub struct FunctionSolver {
    pub functions: Arc<Functions>,
    pub spec: PythonFunction,
}

#[async_trait]
impl Solver for FunctionSolver {
    async fn solve(&self, trial: &mut TrialContext, tools: &Toolbox) -> Result<EndedBy, TrialError> {
        let pool = &self.functions.pools_for(trial).await?.solvers;
        let call = Request { callbacks: Some(tools), ..request("solve", &self.spec, (trial.state(), trial), ()) };
        pool.request::<()>(call, &mut *trial).await.map_err(|failure| failure.of(&self.spec.function))?;
        Ok(match trial.log.replies().next().and_then(|(_, reply)| reply.stop) {
            Some(Stop::Refusal) => EndedBy::Refusal,
            Some(Stop::Context) => EndedBy::Context,
            _ => EndedBy::Reply,
        })
    }
}

/// The callbacks that need the trial's tools.
#[async_trait]
impl Callbacks for Toolbox {
    async fn call(&self, method: &str, params: &RawValue, trial: &Access<'_>) -> Result<Option<Value>, CallbackError> {
        Ok(Some(match method {
            "turn" => json!(trial.write().await?.generate(self.definitions()).await?),
            "answer_calls" => self.answer_calls(&mut *trial.write().await?).await.map(|()| Value::Null)?,
            // The parameter is how many messages the host has.
            "state" => {
                let trial = trial.read().await?;
                let messages = trial.state().messages.get(parse::<usize>(params)?..).unwrap_or_default();
                json!({"messages": messages, "output": trial.state().output, "store": trial.store()})
            }
            _ => return Ok(None),
        }))
    }
}
