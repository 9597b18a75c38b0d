//! The one way to a model. Whoever calls gets retries, rate limits, accounting and telemetry, and never sees a key.

mod complaint;
mod failure;
mod forward;
mod gate;
mod gateway;
mod http;
mod providers;
mod rates;
mod replay;
mod scrub;
#[cfg(test)]
pub(crate) mod tests;
mod waiting;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use evalq_shared::counters::RateLimiter;
use evalq_shared::providers::{Api, Catalogue, Price, REPLAY, split_model};
use evalq_shared::transcript::{Message, Reply, Usage};
use serde_json::{Map, Value};

pub(crate) use self::forward::{AgentRequest, local_answer};
use self::gateway::Gateway;
pub(crate) use self::scrub::parse_arguments;

/// A tool as the model is told of it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ToolDefinition {
    pub name: String,
    pub kind: ToolKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ToolKind {
    Function {
        description: String,
        schema: Value,
    },
    /// Run by the provider.
    Native {
        name: String,
        options: Map<String, Value>,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request<'a> {
    /// `provider/model`.
    pub model: &'a str,
    pub messages: &'a [Message],
    pub tools: &'a [ToolDefinition],
    pub generate: &'a Map<String, Value>,
    /// Only `replay` reads it.
    pub row: &'a Value,
}

/// The trial on whose behalf a model is called: its budget and its clock.
#[async_trait]
pub trait Caller: Send + Sync {
    /// Asked just before each request. `Halted` when the budget is spent, the run paused or the worker draining.
    async fn admit(&self) -> Result<(), ModelError>;

    /// Resolves when waits should be abandoned with `Halted`.
    async fn halted(&self);

    fn price(&self, model: &str) -> Option<Price>;

    /// Told after every request that used tokens, failed ones too.
    async fn spent(&self, usage: Usage);

    /// True when a wait that is off the trial's clock starts, and false when it ends.
    fn excuse(&self, waiting: bool);

    /// Gives back time that has already run on the trial's clock: that of a request which was throttled or failed.
    fn refund(&self, lost: Duration);
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ModelError {
    #[error("the context is full: {0}")]
    ContextFull(String),
    #[error("the provider declined the content: {0}")]
    Refusal(String),
    /// No request can succeed as the provider is set up: a bad key, a wrong address or no such model.
    #[error("the key, the address or the model is wrong: {0}")]
    BadKey(String),
    #[error("the account cannot pay: {0}")]
    Billing(String),
    /// This request is at fault, and would be again.
    #[error("the request was rejected: {0}")]
    Rejected(String),
    /// The retries are used up.
    #[error("the provider is unavailable: {0}")]
    Unavailable(String),
    #[error("the trial was told to stop")]
    Halted,
}

impl ModelError {
    /// For `error.type` in spans and metrics.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::ContextFull(_) => "context_full",
            Self::Refusal(_) => "refusal",
            Self::BadKey(_) => "bad_key",
            Self::Billing(_) => "billing",
            Self::Rejected(_) => "rejected",
            Self::Unavailable(_) => "unavailable",
            Self::Halted => "halted",
        }
    }
}

/// One exchange between a command-line agent and the model.
#[derive(Clone, Debug)]
pub(crate) struct Forwarded {
    pub reply: Reply,
    pub content_type: String,
    /// What the agent gets: JSON, or a whole event stream if it asked for one.
    pub body: Bytes,
}

pub(crate) struct Models {
    catalogue: Catalogue,
    gateways: HashMap<String, Gateway>,
}

impl Models {
    /// Cheap: HTTP clients and TLS roots wait for the first call.
    pub fn new(catalogue: Catalogue, limiter: Arc<dyn RateLimiter>) -> Self {
        let gateways = catalogue
            .endpoints()
            .filter_map(|(name, endpoint)| Some((name.to_owned(), Gateway::new(name, endpoint, limiter.clone())?)))
            .collect();
        Self { catalogue, gateways }
    }

    fn api(&self, model: &str) -> Option<Api> {
        match split_model(model)?.0 {
            REPLAY => Some(Api::Replay),
            provider => self.gateways.get(provider).map(|gateway| gateway.endpoint.api),
        }
    }

    /// The model's next turn, with its usage, cost and duration.
    pub async fn generate(&self, request: Request<'_>, caller: &dyn Caller) -> Result<Reply, ModelError> {
        if self.api(request.model) == Some(Api::Replay) {
            caller.admit().await?;
            return replay::next_turn(&request);
        }
        self.gateway(request.model)?.generate(&request, caller).await
    }

    /// Serves a request that an agent wrote, with `model` in place of the one it named and `generate` laid over it.
    pub async fn forward(
        &self,
        model: &str,
        generate: &Map<String, Value>,
        request: &AgentRequest,
        caller: &dyn Caller,
    ) -> Result<Forwarded, ModelError> {
        if self.api(model) == Some(Api::Replay) {
            return Err(ModelError::Rejected("`replay` is no model, and has no API for an agent to call".into()));
        }
        request.send(self.gateway(model)?, model, generate, caller).await
    }

    fn gateway(&self, model: &str) -> Result<&Gateway, ModelError> {
        let provider = split_model(model).map(|(provider, _)| provider);
        provider.and_then(|provider| self.gateways.get(provider)).ok_or_else(|| {
            let fault = provider.and_then(|provider| self.catalogue.has_key(provider).err());
            ModelError::BadKey(fault.unwrap_or_else(|| format!("`{model}` is not written as provider/model")))
        })
    }
}
