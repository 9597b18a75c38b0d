//! Sends a call's request until it is answered: waits for the model's limits, and decides what each failure means.

use std::sync::Arc;
use std::time::Duration;

use evalq_backends::counters::RateLimiter;
use evalq_core::providers::Endpoint;
use evalq_core::transcript::Message;
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::time::{Instant, sleep};

use super::{Answer, Gateway, estimated_input};
use crate::caller::{Caller, Hold, with_clock_paused};
use crate::error::{Cause, ErrorKind, ModelError, RequestError};
use crate::http::{Call, Http};
use crate::outage::{Availability, Failure, MAX_TRIES, Outage, Tries};
use crate::request::Request;
use crate::server_queue::ServerQueue;
use crate::throttle::{Permit, Throttle};
use crate::waits::Held;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// Bounds on a wait that the server asks for.
const ASKED_WAIT: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(600));

pub const PING: &str = "Say OK.";
/// The least that the Responses API allows.
const PING_TOKENS: u64 = 16;

/// What has been learnt about one model.
pub struct ModelState {
    pub queue: ServerQueue,
    throttle: Throttle,
    availability: Mutex<Availability>,
    /// The latest failure, which is what the calls that the throttle holds are waiting for.
    reason: Mutex<(Hold, String)>,
    pinging: tokio::sync::Mutex<()>,
}

impl ModelState {
    pub fn new(model: &str, endpoint: &Endpoint, limiter: Arc<dyn RateLimiter>) -> Self {
        Self {
            queue: ServerQueue::new(model, endpoint.read_timeout, limiter.clone()),
            throttle: Throttle::new(model, limiter),
            availability: Mutex::new(Availability::new(endpoint.max_outage)),
            reason: Mutex::new((Hold::Throttled, String::new())),
            pinging: Default::default(),
        }
    }

    fn answered(&self, sent: Instant) {
        if self.availability.lock().answered(sent) {
            self.throttle.open();
        }
        // Whatever still holds calls back is the limit that was learnt.
        self.reason.lock().0 = Hold::Throttled;
    }
}

/// One call, over all its requests.
pub struct Sending<'a> {
    pub gateway: &'a Gateway,
    pub http: &'a Http,
    pub state: &'a ModelState,
    pub caller: &'a dyn Caller,
    pub held: Held<'a>,
}

impl Sending<'_> {
    pub async fn until_answered(&self, call: &Call<'_>) -> Result<Answer, ModelError> {
        let (mut tries, mut retries) = (Tries::new(Instant::now()), 0);
        loop {
            let mut permit = self.acquire(call).await?;
            self.admit(call).await?;
            let sent = permit.send();
            match self.gateway.send(call, self).await {
                Ok(answer) => {
                    self.state.answered(sent);
                    return Ok(answer);
                }
                Err(mut error) => {
                    (retries, error.retry_after) = (retries + 1, error.retry_after.map(as_asked));
                    let delay = error.retry_after.unwrap_or_else(|| backoff(retries));
                    let recover = async {
                        self.after_failure(call, error, permit, &mut tries).await?;
                        sleep(delay).await;
                        Ok::<_, ModelError>(())
                    };
                    Box::pin(with_clock_paused(self.caller, recover)).await??;
                }
            }
        }
    }

    /// The waits are boxed because most calls have none, and thousands of calls may be in flight.
    async fn acquire(&self, call: &Call<'_>) -> Result<Permit<'_>, ModelError> {
        let (throttle, tokens) = (&self.state.throttle, estimated_input(call));
        match throttle.acquire_if_unlimited(tokens) {
            Some(permit) => Ok(permit),
            None => Box::pin(with_clock_paused(self.caller, throttle.acquire(tokens, || self.hold()))).await,
        }
    }

    /// Waits for the limits in the settings, and asks the caller.
    async fn admit(&self, call: &Call<'_>) -> Result<(), ModelError> {
        if let Some(rates) = &self.gateway.rates {
            let on_wait = || self.held.by(Hold::RateLimit, rates.describe());
            Box::pin(with_clock_paused(self.caller, rates.reserve(estimated_input(call), on_wait))).await?;
        }
        self.held.release();
        self.caller.admit().await
    }

    fn hold(&self) {
        let (hold, detail) = self.state.reason.lock().clone();
        self.held.by(hold, detail);
    }

    /// `Ok` if the request is to be sent again.
    async fn after_failure(
        &self,
        call: &Call<'_>,
        error: RequestError,
        permit: Permit<'_>,
        tries: &mut Tries,
    ) -> Result<(), ModelError> {
        let Self { gateway, state, .. } = self;
        let give_up = |error: RequestError, tries| Err(error.with_note(format!("tried {tries} times")).into());
        let hold = match error.kind {
            // The provider is set up rightly, so this must not pause the run.
            _ if error.no_route && call.api.path("") != gateway.provider.path("") => {
                gateway.single_api.lock().insert(call.model.into());
                return Err(RequestError::new(ErrorKind::Rejected, error.cause).into());
            }
            ErrorKind::RateLimited => Hold::Throttled,
            _ if !error.is_retryable => return Err(error.into()),
            ErrorKind::Unavailable => Hold::Outage,
            _ => {
                tries.failures += 1;
                return if tries.failures < MAX_TRIES { Ok(()) } else { give_up(error, tries.failures) };
            }
        };
        tracing::debug!(error = %error.cause, "trying the model again");
        *state.reason.lock() = (hold, error.cause.to_string());
        self.hold();
        let (refusal, sent) = (error.refusal(), permit.sent());
        if refusal.is_some_and(|refusal| permit.refused(&refusal)) {
            tracing::info!(model = call.model, error = %error.cause, "throttled: learning the limit");
        }
        if hold == Hold::Throttled {
            return Ok(());
        }

        let failure = Failure { sent, is_busy: refusal.is_some() && state.throttle.in_flight() > 0 };
        let verdict = state.availability.lock().failed(tries, failure, Instant::now());
        if verdict.is_final {
            return give_up(error, tries.failures);
        }
        if let Some((gap, probe_for)) = verdict.close {
            state.throttle.close(gap.max(error.retry_after.unwrap_or_default()), probe_for);
        }
        if verdict.needs_ping
            && let Ok(_only_one) = state.pinging.try_lock()
        {
            self.ping(call.model, error, tries).await?;
            self.hold();
        }
        Ok(())
    }

    /// Finds out with the smallest of requests whether `error` is the model's or its own request's.
    async fn ping(&self, model: &str, error: RequestError, tries: &Tries) -> Result<(), ModelError> {
        let (messages, generate) = ([Message::user(PING)], Map::from_iter([("max_tokens".into(), PING_TOKENS.into())]));
        let request = Request { model, messages: &messages, tools: &[], generate: &generate, row: &Value::Null };
        let ping = self.gateway.encode(&request, None)?;
        self.admit(&ping).await?;
        let sent = Instant::now();
        let is_up = match self.gateway.send(&ping, self).await.map_err(|error| error.kind) {
            Ok(_) | Err(ErrorKind::InvalidResponse) => true,
            Err(ErrorKind::Unavailable) => false,
            Err(ErrorKind::RateLimited) => return Ok(()),
            // It was turned away before the model saw it. Of the statuses, 500 is the one that a request often causes.
            Err(_) => error.status == Some(500) && self.state.availability.lock().has_answered(),
        };
        if is_up {
            self.state.answered(sent);
            return Ok(());
        }
        let outage = self.state.availability.lock().ping_failed(tries, error.status.is_none(), Instant::now());
        match outage {
            Outage::Begins => tracing::warn!("{model} does not answer, so its calls wait: {}", error.cause),
            Outage::GoesOn => {}
            Outage::TooLong(waited) => {
                let (model, seconds, last) = (model.into(), waited.as_secs(), error.cause.into());
                return Err(ModelError::Outage(Cause::Outage { model, seconds, last }));
            }
        }
        Ok(())
    }
}

/// After the given number of failures. The jitter keeps calls that failed together from returning together.
fn backoff(failures: u32) -> Duration {
    let doubled = FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(failures - 1));
    doubled.min(LONGEST_BACKOFF).mul_f64(rand::random_range(0.75..1.25))
}

fn as_asked(wait: Duration) -> Duration {
    wait.clamp(ASKED_WAIT.0, ASKED_WAIT.1).mul_f64(rand::random_range(1.0..1.05))
}
