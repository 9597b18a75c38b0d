//! Sees one call through to one provider: waits its turn, sends it, accounts for it, and tries again where that helps.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use evalq_shared::counters::RateLimiter;
use evalq_shared::providers::{Endpoint, Key, split_model};
use evalq_shared::telemetry::{metrics, spans};
use evalq_shared::transcript::{Message, Reply, Stop, Usage};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::failure::{Failure, Remedy};
use super::gate::{Gate, Slot};
use super::http::{Exchange, Http};
use super::providers::{self, Provider};
use super::rates::Rates;
use super::scrub::Redactor;
use super::waiting::off_the_clock;
use super::{Caller, ModelError, Request};

/// Throttled requests do not count.
pub const MAX_TRIES: u32 = 5;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// Bounds on a wait that the server asks for.
const ASKED_WAIT: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(600));

/// For servers that report no usage, and for reserving tokens before a request.
pub const BYTES_PER_TOKEN: usize = 4;
const TOKENS_PER_IMAGE: usize = 1000;

pub struct Gateway {
    name: String,
    pub endpoint: Endpoint,
    provider: &'static dyn Provider,
    http: OnceLock<Result<Http, String>>,
    gate: Gate,
    rates: Option<Rates>,
}

/// A request that is ready to send.
pub struct Call<'a> {
    /// `provider/model`.
    pub model: &'a str,
    pub asked: &'a [Message],
    /// The API that `body` is written in. An agent's may be another than the provider's usual one.
    pub api: &'static dyn Provider,
    pub headers: HeaderMap,
    pub body: Bytes,
}

pub struct Answer {
    pub reply: Reply,
    /// In the provider's own API.
    pub response: Value,
}

/// The provider's own name for `provider/model`.
pub fn model_name(model: &str) -> &str {
    split_model(model).map_or(model, |(_, name)| name)
}

impl Gateway {
    /// `None` for an API that has no server.
    pub fn new(name: &str, endpoint: &Endpoint, limiter: Arc<dyn RateLimiter>) -> Option<Self> {
        Some(Self {
            name: name.to_owned(),
            endpoint: endpoint.clone(),
            provider: providers::of(endpoint.api)?,
            http: OnceLock::new(),
            gate: Gate::default(),
            rates: Rates::new(name, endpoint, limiter),
        })
    }

    pub async fn generate(&self, request: &Request<'_>, caller: &dyn Caller) -> Result<Reply, ModelError> {
        let body = providers::encode(self.provider, &self.endpoint, model_name(request.model), request)?;
        let call =
            Call { model: request.model, asked: request.messages, api: self.provider, headers: HeaderMap::new(), body };
        Ok(self.call(&call, caller).await?.reply)
    }

    pub async fn call(&self, call: &Call<'_>, caller: &dyn Caller) -> Result<Answer, ModelError> {
        let span = spans::chat(&self.name, model_name(call.model));
        let outcome = self.persist(call, caller).instrument(span.clone()).await;
        match &outcome {
            Ok(answer) => spans::record_reply(&span, call.asked, &answer.reply),
            Err(error) => spans::record_error(&span, error.kind()),
        }
        outcome
    }

    async fn persist(&self, call: &Call<'_>, caller: &dyn Caller) -> Result<Answer, ModelError> {
        let http = self.http.get_or_init(|| Http::new(&self.endpoint, self.provider));
        let http = http.as_ref().map_err(|fault| ModelError::BadKey(fault.clone()))?;
        let (mut faults, mut throttles) = (0, 0);
        loop {
            let slot = self.wait_for_turn(call, caller).await?;
            caller.admit().await?;
            let failure = match self.try_once(http, call, caller).await {
                Ok(answer) => {
                    slot.succeeded();
                    return Ok(answer);
                }
                Err(failure) => failure,
            };
            let (wait, _held) = match failure.remedy {
                // The provider is set up rightly, so this must not pause the run.
                _ if failure.no_route && call.api.path("") != self.provider.path("") => {
                    return Err(ModelError::Rejected(format!(
                        "the agent asked for {}, which this provider does not serve for this model. Make the agent \
                         use {}, or choose a provider with the agent's API ({})",
                        call.api.path("/v1"),
                        self.provider.path("/v1"),
                        failure.message
                    )));
                }
                Remedy::GiveUp(error) => return Err(error(failure.message)),
                Remedy::Retry if faults + 1 == MAX_TRIES => {
                    return Err(ModelError::Unavailable(format!("{} (tried {MAX_TRIES} times)", failure.message)));
                }
                Remedy::Retry => {
                    drop(slot);
                    tracing::debug!(error = failure.message, "trying the model again");
                    faults += 1;
                    (failure.wait.map_or_else(|| backoff(faults), as_asked), None)
                }
                Remedy::Wait => {
                    throttles += 1;
                    let wait = failure.wait.map_or_else(|| backoff(throttles), as_asked);
                    if slot.throttled(wait) {
                        tracing::info!(error = failure.message, "throttled: waiting, and sending fewer calls at once");
                    }
                    (wait, Some(slot))
                }
            };
            off_the_clock(caller, sleep(wait)).await?;
        }
    }

    /// The waits are boxed because most calls have none, and thousands of calls may be in flight.
    async fn wait_for_turn(&self, call: &Call<'_>, caller: &dyn Caller) -> Result<Slot<'_>, ModelError> {
        let slot = match self.gate.enter_if_open() {
            Some(slot) => slot,
            None => Box::pin(off_the_clock(caller, self.gate.enter())).await?,
        };
        if let Some(rates) = &self.rates {
            Box::pin(off_the_clock(caller, rates.reserve(call.estimated_tokens()))).await?;
        }
        Ok(slot)
    }

    async fn try_once(&self, http: &Http, call: &Call<'_>, caller: &dyn Caller) -> Result<Answer, Failure> {
        let started = Instant::now();
        let exchange = http.post(&call.headers, call.body.clone(), call.api).await;
        let took = started.elapsed();
        let (outcome, usage) = self.read(exchange, call);
        let usage =
            usage.map(|usage| Usage { cost: caller.price(call.model).map(|price| price.cost(&usage)), ..usage });

        let error = outcome.as_ref().err().map(Failure::kind);
        metrics::model_call(&self.name, model_name(call.model), took.as_secs_f64(), error);
        if error.is_some() {
            caller.refund(took);
        }
        Box::pin(self.account(call, usage, caller)).await;
        outcome.map(|mut answer| {
            (answer.reply.usage, answer.reply.seconds) = (usage, Some(took.as_secs_f64()));
            answer
        })
    }

    /// The outcome of an exchange with the key taken out, and the tokens that it used.
    fn read(&self, exchange: Exchange, call: &Call<'_>) -> (Result<Answer, Failure>, Option<Usage>) {
        let Exchange { mut response, events, failure } = exchange;
        // Only now, because a stream may have sent the key in pieces.
        let key = self.endpoint.key.as_ref().ok().and_then(Option::as_ref).map(Key::reveal);
        let redactor = Redactor::for_replies(key);
        redactor.value(&mut response);
        let reply = failure.map_or_else(|| call.api.reply(&mut response), Err).or_else(|failure| {
            match failure.scrubbed(&self.name, key) {
                Failure { is_malformed_turn: true, message, .. } => {
                    Ok(Reply { stop: Some(Stop::Malformed), raw: Some(json!({"error": message})), ..Reply::default() })
                }
                failure => Err(failure),
            }
        });

        let mut usage = call.api.usage(&response["usage"]);
        let generated = match &reply {
            Ok(Reply { stop: Some(Stop::Malformed), .. }) => Some(usage.output_tokens.max(events)),
            Ok(reply) => Some(if usage.output_tokens == 0 { estimated_tokens(reply) } else { usage.output_tokens }),
            // A stream that broke off was paid for, at about a token for each event.
            Err(failure) => (events > 0 && failure.may_be_billed()).then(|| usage.output_tokens.max(events)),
        };
        usage.output_tokens = generated.unwrap_or(usage.output_tokens);
        if usage.input_tokens == 0 && generated.is_some() {
            usage.input_tokens = call.estimated_tokens();
        }
        let outcome = reply.map(|mut reply| {
            redactor.text(&mut reply.content);
            Answer { reply, response }
        });
        (outcome, (usage.tokens() > 0).then_some(usage))
    }

    async fn account(&self, call: &Call<'_>, usage: Option<Usage>, caller: &dyn Caller) {
        if let Some(usage) = usage {
            metrics::model_usage(&self.name, model_name(call.model), &usage);
            caller.spent(usage).await;
        }
        if let Some(rates) = &self.rates {
            // A halt may cut this short, but must not lose a reply that is paid for.
            let used = usage.map_or(0, |usage| usage.tokens());
            let _ = off_the_clock(caller, rates.settle(call.estimated_tokens(), used)).await;
        }
    }
}

impl Call<'_> {
    fn estimated_tokens(&self) -> u64 {
        let images = self.asked.iter().flat_map(|message| match message {
            Message::User { images, .. } => images.as_slice(),
            _ => &[],
        });
        let (count, bytes) = images.fold((0, 0), |(count, bytes), image| (count + 1, bytes + image.data.len()));
        (self.body.len().saturating_sub(bytes).div_ceil(BYTES_PER_TOKEN) + count * TOKENS_PER_IMAGE) as u64
    }
}

fn estimated_tokens(reply: &Reply) -> u64 {
    let calls: usize = reply.tool_calls.iter().map(|call| call.name.len() + call.arguments.len()).sum();
    (reply.content.len() + reply.reasoning.as_ref().map_or(0, String::len) + calls).div_ceil(BYTES_PER_TOKEN) as u64
}

/// After the given number of failures. The jitter keeps calls that failed together from returning together.
fn backoff(failures: u32) -> Duration {
    let doubled = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(failures - 1));
    doubled.min(LONGEST_BACKOFF).mul_f64(rand::random_range(0.75..1.25))
}

fn as_asked(wait: Duration) -> Duration {
    wait.clamp(ASKED_WAIT.0, ASKED_WAIT.1).mul_f64(rand::random_range(1.0..1.05))
}
