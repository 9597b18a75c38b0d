//! Makes one call to one provider: encodes it, sends each of its requests, and accounts for them.

pub mod retries;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use evalq_backends::counters::RateLimiter;
use evalq_backends::telemetry::{metrics, spans};
use evalq_core::awake::Instant;
use evalq_core::providers::{Api, Endpoint, Vendor, split_model};
use evalq_core::transcript::{Reply, Usage};
use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use tracing::Instrument;

use self::retries::{ModelState, Sending};
use crate::caller::{Caller, Hold, pause_clock, with_clock_paused};
use crate::error::{Cause, ErrorKind, ModelError, RequestError};
use crate::http::{Call, Http};
use crate::output_limit::{OutputLimit, OutputLimits};
use crate::providers::{self, Asked, Listener, OUTPUT_LIMITS, Provider};
use crate::rates::Rates;
use crate::reader::Exchange;
use crate::redact::Redactor;
use crate::request::Request;
use crate::waits::{Held, Waits};

/// For servers that report no usage, and for reserving tokens before a request.
pub const BYTES_PER_TOKEN: usize = 4;
const TOKENS_PER_IMAGE: usize = 1000;

pub struct Gateway {
    name: String,
    pub endpoint: Endpoint,
    pub waits: Waits,
    pub provider: &'static dyn Provider,
    http: OnceLock<Result<Http, Cause>>,
    limiter: Arc<dyn RateLimiter>,
    states: Mutex<HashMap<String, Arc<ModelState>>>,
    rates: Option<Rates>,
    output_limits: OutputLimits,
    pub reply_redactor: Redactor,
    /// The models for which the server has shown that it serves no API but its usual one.
    single_api: Mutex<HashSet<String>>,
}

pub struct Answer {
    pub reply: Reply,
    /// In the provider's own API. Null if the server sent an error in place of the turn.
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
            waits: Waits::default(),
            provider: providers::of(endpoint.api)?,
            http: OnceLock::new(),
            limiter: limiter.clone(),
            states: Mutex::default(),
            rates: Rates::new(name, endpoint, limiter),
            output_limits: OutputLimits::default(),
            reply_redactor: Redactor::for_replies(endpoint.secrets()),
            single_api: Mutex::default(),
        })
    }

    /// Whether a request in this API can go as it is. A server of Responses mostly serves Chat Completions too.
    pub fn may_serve(&self, api: Api, model: &str) -> bool {
        match (api, self.endpoint.api) {
            (Api::OpenAiChat, Api::OpenAiResponses) => !self.single_api.lock().contains(model),
            (api, usual) => api == usual,
        }
    }

    /// `max_tokens` holds where `generate` sets no limit, and is lowered if the server rejects it.
    pub async fn generate(
        &self,
        request: &Request<'_>,
        max_tokens: Option<u64>,
        listener: Option<&dyn Listener>,
        caller: &dyn Caller,
    ) -> Result<Reply, ModelError> {
        let sets_limit = OUTPUT_LIMITS.iter().any(|name| request.generate.contains_key(*name));
        let default = max_tokens.or(self.endpoint.default_max_tokens).filter(|_| !sets_limit);
        let mut limit = default.map(|default| self.output_limits.first(request.model, default));
        loop {
            let mut call = self.encode(request, limit)?;
            call.asked.listener = listener;
            match (self.call(&call, caller).await, limit) {
                (outcome, None) => return Ok(outcome?.reply),
                (Ok(answer), Some(limit)) => return limit.explain(answer.reply),
                (Err(error), Some(tried)) => limit = Some(self.output_limits.next(request.model, tried, error)?),
            }
        }
    }

    fn encode<'a>(&self, request: &Request<'a>, limit: Option<OutputLimit>) -> Result<Call<'a>, ModelError> {
        providers::check_generate(request.generate)?;
        let mut settings = request.generate.clone();
        settings.extend(limit.map(|limit| ("max_tokens".into(), limit.tokens().into())));
        providers::set_own_fields(&mut settings, self.endpoint.api, model_name(request.model), &self.endpoint);
        let asked = Asked::new(request.messages, &settings);
        let body = self.provider.request(request, settings, &self.endpoint);
        let body = body.map_err(|error| RequestError::new(ErrorKind::Rejected, error))?.into();
        Ok(Call { model: request.model, asked, api: self.provider, headers: HeaderMap::new(), body })
    }

    pub async fn call(&self, call: &Call<'_>, caller: &dyn Caller) -> Result<Answer, ModelError> {
        let span = spans::chat(&self.name, model_name(call.model));
        let outcome = self.send_with_retries(call, caller).instrument(span.clone()).await;
        match &outcome {
            Ok(answer) => spans::record_reply(&span, call.asked.messages, &answer.reply),
            Err(error) => spans::record_error(&span, error.kind()),
        }
        outcome
    }

    async fn send_with_retries(&self, call: &Call<'_>, caller: &dyn Caller) -> Result<Answer, ModelError> {
        let http = self.http.get_or_init(|| Http::new(&self.endpoint, self.provider));
        let http = http.as_ref().map_err(|cause| RequestError::new(ErrorKind::BadKey, cause.clone()))?;
        let state = self.state(call.model);
        let held = Held::new(&self.waits, call.model, caller);
        Sending { gateway: self, http, state: &state, caller, held }.until_answered(call).await
    }

    fn state(&self, model: &str) -> Arc<ModelState> {
        let new = || Arc::new(ModelState::new(model, &self.endpoint, self.limiter.clone()));
        self.states.lock().entry(model.into()).or_insert_with(new).clone()
    }

    /// Sends one request. The first byte of the reply starts the caller's clock.
    async fn send(&self, call: &Call<'_>, sending: &Sending<'_>) -> Result<Answer, RequestError> {
        let &Sending { http, state, caller, ref held, .. } = sending;
        let sent = tokio::time::Instant::now();
        let time_left = || state.queue.time_left(sent);
        let (started, pause, first_byte) = (Instant::now(), pause_clock(caller), OnceLock::new());
        let silence = self.waits.begin(call.model, Hold::FirstByte, String::new());
        let on_first_byte = || {
            drop((pause, silence));
            held.release();
            state.queue.reply_began(sent);
            first_byte.get_or_init(Instant::now);
        };
        // Otherwise the time limit could end a reply that the provider has lost, and the trial would be scored.
        let stalled = Mutex::new(Duration::ZERO);
        let on_stall = || {
            scopeguard::guard((pause_clock(caller), Instant::now()), |(_, since)| *stalled.lock() += since.elapsed())
        };
        let exchange = tokio::select! {
            biased;
            exchange = http.post(call, &time_left, on_first_byte, on_stall) => exchange,
            never = Box::pin(held.after_silence(|| first_byte.get().is_some())) => match never {},
            never = Box::pin(state.queue.follow(sent, || first_byte.get().is_some())) => match never {},
        };
        held.release();
        call.asked.listener.inspect(|listener| listener.end());
        let (seconds, charged) = (started.elapsed().as_secs_f64(), first_byte.get().map(Instant::elapsed));
        let (outcome, usage) = self.read(exchange, call);
        let usage =
            usage.map(|usage| Usage { cost: caller.price(call.model).map(|price| price.cost(&usage)), ..usage });

        let error = outcome.as_ref().err().map(RequestError::label);
        metrics::model_call(&self.name, model_name(call.model), seconds, error);
        match (charged, stalled.into_inner()) {
            (Some(charged), stalled) if error.is_some() => caller.refund(charged.saturating_sub(stalled)),
            (_, Duration::ZERO) => {}
            (_, stalled) => caller.charge(stalled),
        }
        Box::pin(self.account(call, usage, caller)).await;
        outcome.map(|mut answer| {
            (answer.reply.usage, answer.reply.seconds) = (usage, Some(seconds));
            answer
        })
    }

    /// The outcome of an exchange with the secrets taken out, and the tokens that it used.
    fn read(&self, exchange: Exchange, call: &Call<'_>) -> (Result<Answer, RequestError>, Option<Usage>) {
        let Exchange { mut response, logprobs, events, error } = exchange;
        // Only now, because a stream may have sent a secret in pieces.
        let had_secret = self.reply_redactor.value(&mut response);
        let reply = error.map_or_else(|| call.api.reply(&mut response, &call.asked), Err);

        let reported = call.api.usage(&response["usage"]);
        let reply = reply.and_then(|reply| self.check_whole_prompt_was_read(call, &reported).map(|()| reply));
        let generated = match &reply {
            Ok(_) if reported.output_tokens > 0 => Some(0),
            Ok(reply) => Some(estimated_output(reply)),
            // A stream that broke off was paid for, at about a token for each event.
            Err(error) => {
                (matches!(error.kind, ErrorKind::Turn(_)) || (events > 0 && error.may_be_billed())).then_some(events)
            }
        };
        let mut usage = reported;
        if let Some(generated) = generated {
            usage.output_tokens = usage.output_tokens.max(generated);
            if usage.input_tokens == 0 {
                usage.input_tokens = estimated_input(call);
            }
            usage.estimated = usage != reported;
        }

        let reply =
            reply.or_else(|error| match error.sanitised(&self.name, &Redactor::for_errors(self.endpoint.secrets())) {
                RequestError { kind: ErrorKind::Turn(stop), cause, .. } => {
                    response = Value::Null;
                    Ok(Reply { stop: Some(stop), raw: Some(json!({"error": cause.to_string()})), ..Reply::default() })
                }
                error => Err(error),
            });
        let outcome = reply.map(|mut reply| {
            reply.logprobs = logprobs;
            // The tokens would spell the secret out.
            if self.reply_redactor.text(&mut reply.content) || had_secret {
                (reply.logprobs, reply.token_ids) = Default::default();
            }
            Answer { reply, response }
        });
        (outcome, (usage.tokens() > 0).then_some(usage))
    }

    /// Ollama drops what its context cannot hold and says nothing. A prompt has at least a token for each word.
    fn check_whole_prompt_was_read(&self, call: &Call, reported: &Usage) -> Result<(), RequestError> {
        let words = || call.asked.messages.iter().flat_map(|message| message.content().split_whitespace()).count();
        let read = reported.input_tokens;
        if self.endpoint.vendor != Some(Vendor::Ollama) || read == 0 || read >= words() as u64 {
            return Ok(());
        }
        let message =
            format!("the server read {read} tokens of a prompt of {} words; raise OLLAMA_CONTEXT_LENGTH", words());
        Err(RequestError::new(ErrorKind::Rejected, message))
    }

    async fn account(&self, call: &Call<'_>, usage: Option<Usage>, caller: &dyn Caller) {
        if let Some(usage) = usage {
            metrics::model_usage(&self.name, model_name(call.model), &usage);
            caller.spent(usage).await;
        }
        if let Some(rates) = &self.rates {
            // A halt may cut this short, but must not lose a reply that is paid for.
            let used = usage.map_or(0, |usage| usage.tokens());
            let _ = with_clock_paused(caller, rates.settle(estimated_input(call), used)).await;
        }
    }
}

fn estimated_input(call: &Call) -> u64 {
    let images = call.asked.messages.iter().flat_map(|message| message.images());
    let (count, bytes) = images.fold((0, 0), |(count, bytes), image| (count + 1, bytes + image.data.len()));
    (call.body.len().saturating_sub(bytes).div_ceil(BYTES_PER_TOKEN) + count * TOKENS_PER_IMAGE) as u64
}

fn estimated_output(reply: &Reply) -> u64 {
    let calls: usize = reply.tool_calls.iter().map(|call| call.name.len() + call.arguments.len()).sum();
    (reply.content.len() + reply.reasoning.as_ref().map_or(0, String::len) + calls).div_ceil(BYTES_PER_TOKEN) as u64
}
