//! Calls to models, with retries, rate limits, accounting and telemetry. The caller never sees a key.

mod caller;
mod error;
mod error_body;
mod gateway;
mod http;
mod json;
mod logprobs;
mod outage;
mod output_limit;
mod providers;
mod proxy;
mod rates;
mod reader;
mod redact;
mod replay;
mod request;
mod server_queue;
#[cfg(test)]
mod tests;
mod throttle;
mod waits;

use std::collections::HashMap;
use std::sync::Arc;

use evalq_backends::counters::RateLimiter;
use evalq_core::providers::{Api, Catalogue, REPLAY, split_model};
use evalq_core::transcript::Reply;
use serde_json::{Map, Value};

pub use self::caller::{Caller, Hold};
pub use self::error::{Cause, ModelError};
use self::gateway::Gateway;
pub use self::json::{parse_arguments, parse_json};
pub use self::proxy::{AgentRequest, Forwarded, Origin, ResponseWriter, Sink, local_answer, without_stamps};
pub use self::request::Request;

pub struct Models {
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
        self.gateway(request.model)?.generate(&request, None, None, caller).await
    }

    /// Serves a request that an agent wrote, with `model` in place of the one it named and `generate` laid over it.
    /// `live` gets the start of the reply as it comes.
    pub async fn forward(
        &self,
        model: &str,
        generate: &Map<String, Value>,
        request: &AgentRequest,
        live: Option<Sink<'_>>,
        caller: &dyn Caller,
    ) -> Result<Forwarded, ModelError> {
        if self.api(model) == Some(Api::Replay) {
            return Err(ModelError::Rejected("`replay` is no model, and has no API for an agent to call".into()));
        }
        proxy::forward(request, self.gateway(model)?, (model, generate), live, caller).await
    }

    /// A sentence on what this process's calls to `model` are waiting for right now, if anything.
    pub fn waiting(&self, model: &str) -> Option<String> {
        self.gateways.get(split_model(model)?.0)?.waits.describe(model)
    }

    fn gateway(&self, model: &str) -> Result<&Gateway, ModelError> {
        let provider = split_model(model).map(|(provider, _)| provider);
        provider.and_then(|provider| self.gateways.get(provider)).ok_or_else(|| {
            let why = provider.and_then(|provider| self.catalogue.has_key(provider).err());
            ModelError::BadKey(why.unwrap_or_else(|| format!("`{model}` is not written as provider/model")).into())
        })
    }
}
