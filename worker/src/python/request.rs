//! One request to a pool, from its place in the queue to its answer, over as many hosts as that takes.
//!
//! When a host is lost, its requests run again. Those that may have caused the loss run alone, and only what happens to
//! a request that is alone is held against it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use evalq_core::awake::Instant;
use evalq_core::trial::EndedBy;
use futures::StreamExt;
use futures::future::abortable;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};
use tokio::time::sleep;

use super::callbacks::{self, Access, CallbackError, Callbacks};
use super::host::{Event, Exchange, Host, Raised};
use super::journal::{self, Journal};
use super::pool::Pool;
use crate::context::{Clock, Disposition, TrialError};
use crate::models::ModelError;

/// How often a request that is slow is checked against its timeout.
const TICK: Duration = Duration::from_millis(50);
/// A request that has waited for CPU until this many times its timeout shows that the machine is overloaded.
const MOST_SLOWDOWN: u32 = 10;
/// A request that was open in this many hosts that died while idle runs alone.
const SUSPICIOUS_LOSSES: u32 = 3;

pub struct Request<'a> {
    pub method: &'static str,
    pub params: serde_json::Result<Box<RawValue>>,
    /// Names the code that is run. A host may grow freely during the first request of each name.
    pub name: &'a str,
    /// Of the code's own time, which leaves out its callbacks, and its waits for the host and for CPU.
    pub timeout: Option<Duration>,
    /// Asked before the callbacks that every request has.
    pub callbacks: Option<&'a dyn Callbacks>,
    /// Whether the answers to its callbacks are kept, to be given again if its host is lost. Plain reads need not be.
    pub is_journaled: bool,
}

impl Request<'_> {
    pub fn new(method: &'static str, params: &impl Serialize) -> Self {
        let params = to_raw_value(params);
        Self { method, params, name: method, timeout: None, callbacks: None, is_journaled: true }
    }
}

/// Why a request has no result.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// By the code. The message of the kind `exception` has the traceback.
    #[error("{message}")]
    Raised { kind: String, message: String },
    #[error("timed out after {} s", .0.as_secs_f64())]
    TimedOut(Duration),
    /// It took down a host in which it ran alone.
    #[error("{0}")]
    Died(String),
    /// A callback failed, or no host could be started.
    #[error(transparent)]
    Trial(#[from] TrialError),
}

impl Failure {
    /// For a caller that treats all of the code's own faults alike: as the end of the trial, which is errored.
    pub fn of(self, name: &str) -> TrialError {
        match self {
            Self::Trial(error) => error,
            fault => TrialError::permanent(format!("`{name}` failed: {fault}")),
        }
    }
}

/// How one host's attempt at a request ended.
enum Ending {
    Done(Result<Box<RawValue>, Failure>),
    /// Another request is to blame.
    Innocent,
    /// The host died while nothing in it was known to be running.
    Unexplained(String),
    Suspect(Failure),
}

/// What lasts from one host to the next.
struct Session<'a> {
    request: &'a Request<'a>,
    trial: &'a Access<'a>,
    clock: Option<Arc<Clock>>,
    journal: Mutex<Journal>,
    /// The first error of a callback that holds whatever the code does about it.
    kept: Mutex<Option<TrialError>>,
    /// The last that the code may handle.
    recoverable: Mutex<Option<TrialError>>,
}

impl Pool {
    /// `trial` is a `&TrialContext`, a `&mut TrialContext` or [`Access::None`]. Its clock is paused while the request
    /// waits for a host. Dropping the future cancels the request.
    pub async fn request<'a, T: DeserializeOwned>(
        &self,
        request: Request<'_>,
        trial: impl Into<Access<'a>>,
    ) -> Result<T, Failure> {
        let trial = trial.into();
        let about =
            trial.read().await.ok().map(|it| (it.clock.clone(), (it.state().sample_id.clone(), it.state().epoch)));
        let (clock, key) = about.unzip();
        let (journal, kept, recoverable) = Default::default();
        let trial = trial.shorten();
        let session = Session { request: &request, trial: &trial, clock, journal, kept, recoverable };
        let mut is_alone = key.as_ref().is_some_and(|key| self.suspects.lock().remove(key));
        let result = Box::pin(session.run(self, &mut is_alone)).await;
        let result = session.kept.into_inner().map_or(result, |error| Err(error.into()));
        if is_alone && matches!(result, Err(Failure::Trial(TrialError::Interrupted))) {
            self.suspects.lock().extend(key);
        }
        serde_json::from_str(result?.get())
            .map_err(|error| Failure::Died(format!("Python's answer cannot be read: {error}")))
    }
}

impl Session<'_> {
    async fn run(&self, pool: &Pool, is_alone: &mut bool) -> Result<Box<RawValue>, Failure> {
        let Request { method, params, .. } = self.request;
        let params = params.as_ref().map_err(|error| TrialError::permanent(error.to_string()))?;
        let mut losses = 0;
        while self.kept.lock().is_none() {
            let (host, turn, _place) = match *is_alone {
                true => {
                    self.wait(pool.admit_alone(method)).await.map(|(host, turn, place)| (host, turn, Some(place)))?
                }
                false => self.wait(pool.admit()).await.map(|(host, turn)| (host, turn, None))?,
            };
            match self.exchange(host.open(turn, method, params)).await {
                Ending::Done(result) => return result,
                Ending::Suspect(failure) if *is_alone => return Err(failure),
                Ending::Unexplained(why) if *is_alone => return Err(Failure::Died(why)),
                Ending::Suspect(_) => *is_alone = true,
                Ending::Unexplained(_) => (losses, *is_alone) = (losses + 1, losses + 1 >= SUSPICIOUS_LOSSES),
                Ending::Innocent => {}
            }
            self.journal.lock().rewind();
        }
        Err(TrialError::Interrupted.into())
    }

    async fn wait<T>(&self, wait: impl Future<Output = T>) -> T {
        match &self.clock {
            Some(clock) => clock.pause_for(wait).await,
            None => wait.await,
        }
    }

    async fn exchange(&self, mut exchange: Exchange) -> Ending {
        let (host, id) = (exchange.host.clone(), exchange.id);
        let (mut calls, mut aborts, mut own_time) = (FuturesUnordered::new(), HashMap::new(), Duration::ZERO);
        let (mut starved, mut last_cpu_wait) = (Duration::ZERO, None);
        let ending = loop {
            let (since, is_waiting) = (Instant::now(), !calls.is_empty());
            let may_be_running = !is_waiting || host.holder() == Some(id);
            let event = tokio::select! {
                biased;
                event = exchange.events.recv() => event,
                Some(done) = calls.next() => {
                    if let Ok(call) = done {
                        aborts.remove(&call);
                    }
                    if self.kept.lock().as_ref().is_some_and(|error| !error.ends_trial()) {
                        break Ending::Innocent;
                    }
                    continue;
                }
                () = sleep(TICK), if may_be_running && self.request.timeout.is_some() => None,
            };
            let holder = host.holder();
            let was_running = may_be_running && holder.map_or(!is_waiting, |holder| holder == id);
            if was_running {
                own_time += since.elapsed();
            }
            // Read only between ticks, so that a quick request costs no system call for it.
            let cpu_wait = (was_running && event.is_none()).then(|| host.cpu_wait.total());
            if let (Some(before), Some(now)) = (std::mem::replace(&mut last_cpu_wait, cpu_wait), cpu_wait) {
                starved += now.saturating_sub(before);
                self.clock.iter().for_each(|clock| clock.refund(now.saturating_sub(before)));
            }
            match event {
                Some(Event::Answered(answer)) => {
                    host.warm(self.request.name);
                    if self.kept.lock().is_none() {
                        calls.clear();
                    }
                    break Ending::Done(self.conclude(answer));
                }
                Some(Event::Call { call, method, params }) => {
                    let (serving, abort) = abortable(self.serve(&host, id, call, method, params));
                    calls.push(serving);
                    aborts.insert(call, abort);
                }
                Some(Event::CallDropped(call)) => aborts.remove(&call).iter().for_each(|call| call.abort()),
                Some(Event::Lost(exit)) => match exit.holder {
                    _ if exit.is_explained => break Ending::Innocent,
                    holder if !is_waiting || holder == Some(id) => break Ending::Suspect(Failure::Died(exit.why)),
                    Some(_) => break Ending::Innocent,
                    None => break Ending::Unexplained(exit.why),
                },
                None => {}
            }
            let Some(timeout) = self.request.timeout else { continue };
            if own_time >= timeout + starved {
                // A host that is stuck may be stuck in another request's code, which a timer woke.
                let is_shown = holder.is_none() || host.open_requests() == 1;
                host.kill("a function timed out".into(), is_shown);
                let failure = Failure::TimedOut(timeout);
                break if is_shown { Ending::Done(Err(failure)) } else { Ending::Suspect(failure) };
            }
            if own_time >= timeout * MOST_SLOWDOWN {
                let why =
                    format!("the machine is overloaded: `{}` waited for CPU for most of its time", self.request.name);
                break Ending::Done(Err(TrialError::transient(why).into()));
            }
        };
        drop(exchange);
        // What is under way is paid for, and belongs in the log and the journal.
        while calls.next().await.is_some() {}
        ending
    }

    fn conclude(&self, answer: Result<Box<RawValue>, Raised>) -> Result<Box<RawValue>, Failure> {
        self.check_not_diverged()?;
        answer.map_err(|Raised { kind, message }| match self.recoverable.lock().take() {
            Some(error) if kind == "trial" => error.into(),
            _ => Failure::Raised { kind, message },
        })
    }

    /// Code that takes another course after its host was lost cannot go on with the transcript of its first one.
    fn check_not_diverged(&self) -> Result<(), TrialError> {
        let has_diverged = matches!(self.trial, Access::Exclusive(_)) && self.journal.lock().is_ahead();
        if has_diverged { Err(TrialError::Interrupted) } else { Ok(()) }
    }

    async fn serve(&self, host: &Host, id: u64, call: u64, method: String, params: Box<RawValue>) -> u64 {
        let key = journal::key(&method, &params);
        let stored = self.journal.lock().take(&key);
        let outcome = match stored {
            Some(outcome) => outcome,
            None => {
                let outcome: Arc<str> = match self.perform(&method, params).await {
                    Ok(result) => format!(r#""result":{result}"#).into(),
                    Err(error) => format!(r#""error":{}"#, self.note(error)).into(),
                };
                if self.request.is_journaled {
                    self.journal.lock().add(key, outcome.clone());
                }
                outcome
            }
        };
        let turn = match host.turn_if_free() {
            None => self.wait(host.turn()).await,
            free => free,
        };
        turn.into_iter().for_each(|turn| host.reply(turn, id, call, &outcome));
        call
    }

    async fn perform(&self, method: &str, params: Box<RawValue>) -> Result<serde_json::Value, CallbackError> {
        self.check_not_diverged()?;
        // What scorers will read can still be set.
        if let Some(TrialError::Ended(ended_by, why)) = &*self.kept.lock()
            && !matches!(method, "store" | "set_output")
        {
            return Err(TrialError::Ended(*ended_by, why.clone()).into());
        }
        if let Some(own) = self.request.callbacks
            && let Some(result) = own.call(method, &params, self.trial).await?
        {
            return Ok(result);
        }
        callbacks::call(method, &params, self.trial).await
    }

    /// Remembers a callback's error, and gives what the code is told of it.
    fn note(&self, error: CallbackError) -> serde_json::Value {
        let error = match error {
            CallbackError::Invalid(message) => return json!({"kind": "invalid", "message": message}),
            CallbackError::Trial(error) => error,
        };
        let ended_by: Option<EndedBy> = match error.disposition() {
            Disposition::Score(ended_by) => Some(ended_by),
            _ => None,
        };
        let recoverable = matches!(error, TrialError::Model(ModelError::ContextFull(_) | ModelError::Refusal(_)));
        let told =
            json!({"kind": "trial", "message": error.to_string(), "ended_by": ended_by, "recoverable": recoverable});
        if recoverable {
            *self.recoverable.lock() = Some(error);
        } else {
            self.kept.lock().get_or_insert(error);
        }
        told
    }
}
