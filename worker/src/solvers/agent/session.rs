//! Serves the requests of one run of an agent, side by side.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::http::StatusCode;
use evalq_core::events::{ModelCall, Role};
use evalq_core::threads::ThreadKind;
use evalq_core::transcript::Reply;
use evalq_core::trial::EndedBy;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::answer::{Answer, Delivery, error, refusal};
use super::dialogue::Dialogue;
use super::proxy::{Proxy, ProxyRequest};
use crate::context::{TrialContext, TrialError, UncountedCall};
use crate::models::{AgentRequest, Forwarded, ModelError};

/// So many calls run at once, so many more requests are kept waiting, and so many replies wait to be asked for again.
const MOST_CALLS: usize = 16;
/// An agent may fix a request that failed, or shorten its history. One that fails this often in a row will not.
const MOST_FAILURES: u32 = 8;
/// Word that the agent has dropped a request may come so long after its repeat.
const DROP_DELAY: Duration = Duration::from_secs(1);
/// Equal requests that come closer together than this are separate samples.
const SIBLING_GAP: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(500);

pub struct Session {
    dialogue: Dialogue,
    queue: VecDeque<(AgentRequest, Answer)>,
    /// Requests that equal one in flight which still seems wanted, and when each came.
    repeats: Vec<(AgentRequest, Answer, Instant)>,
    calls: FuturesUnordered<BoxFuture<'static, (u64, UncountedCall<Forwarded>)>>,
    /// Those whose call runs, or whose reply the agent has not taken. They are numbered from 1 as they start.
    exchanges: BTreeMap<u64, Exchange>,
    started: u64,
    /// The latest exchange that gave a turn in the agent's own thread.
    last_turn: u64,
    /// Why the agent's last request for a turn failed, if it did. Should the agent stop there, this is the cause.
    last_failure: Option<TrialError>,
    /// The thread of the latest request that failed.
    failed_in: Option<u32>,
    failures: u32,
    /// After a stream had to be cut, replies are sent whole.
    was_cut: bool,
}

struct Exchange {
    request: Arc<AgentRequest>,
    thread: u32,
    began: Instant,
    answer: Arc<Mutex<Answer>>,
    /// What the call gave, and the call itself until it is logged.
    reply: Option<(Forwarded, Option<ModelCall>)>,
    /// Its stream was broken off, and the agent has not asked again.
    was_cut: bool,
}

impl Session {
    pub fn new(trial: &TrialContext) -> Self {
        let (queue, repeats, calls, exchanges) = Default::default();
        let dialogue = Dialogue::new(trial.log.next_thread());
        let (started, last_turn, last_failure, failed_in, failures, was_cut) = Default::default();
        Self {
            dialogue,
            queue,
            repeats,
            calls,
            exchanges,
            started,
            last_turn,
            last_failure,
            failed_in,
            failures,
            was_cut,
        }
    }

    pub fn has_had_no_request(&self) -> bool {
        self.started == 0
    }

    /// Gives the error that ends the agent's run. It may be dropped at any point.
    pub async fn serve(&mut self, proxy: &mut Proxy, trial: &mut TrialContext) -> TrialError {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_busy = !self.calls.is_empty() || !self.repeats.is_empty();
            let step = tokio::select! {
                Some((number, uncounted)) = self.calls.next() => self.settle(number, uncounted, trial),
                request = trial.within_time(proxy.next()), if self.queue.len() + self.repeats.len() < MOST_CALLS => {
                    request.and_then(|request| self.receive(request, trial))
                }
                _ = ticks.tick(), if is_busy => {
                    for (request, answer, came) in std::mem::take(&mut self.repeats) {
                        self.admit(request, answer, came, trial);
                    }
                    let model = trial.model().unwrap_or_default();
                    self.queue.iter_mut().for_each(|(_, answer)| answer.keep_alive(model));
                    self.exchanges.values().for_each(|exchange| exchange.answer.lock().keep_alive(model));
                    Ok(())
                }
            };
            if let Err(error) = step.and_then(|()| self.start_calls(trial)) {
                return error;
            }
        }
    }

    /// For when the agent is gone. Lets the calls end that are being paid for, and gives the failure that the agent
    /// stopped at, if any. `gave_up` says that it exited with an error of its own.
    pub async fn close(&mut self, trial: &mut TrialContext, gave_up: bool) -> Option<TrialError> {
        let mut failure = self.last_failure.take();
        self.exchanges.values().for_each(|exchange| exchange.answer.lock().end(None));
        while let Some((number, uncounted)) = self.calls.next().await {
            let is_awaited = gave_up && self.is_awaited(number);
            let ended = self.settle(number, uncounted, trial).err().or(self.last_failure.take());
            failure = failure.or(ended.filter(|_| is_awaited));
        }
        while let Some(number) = self.exchanges.keys().next().copied() {
            let exchange = &self.exchanges[&number];
            let is_untaken = matches!(exchange.reply, Some((_, Some(_))));
            if exchange.was_cut || (is_untaken && gave_up && self.is_awaited(number)) {
                // The next attempt has the reply at once, and whole.
                failure
                    .get_or_insert_with(|| TrialError::transient("the agent stopped before it had the model's reply"));
            }
            self.forget(number, trial);
        }
        self.dialogue.close(trial);
        failure
    }

    /// Whether the agent's own thread has got no further than this exchange.
    fn is_awaited(&self, number: u64) -> bool {
        let is_own = |Exchange { thread, request, .. }: &Exchange| {
            self.dialogue.kind(*thread) == ThreadKind::Agent && self.is_agents(*thread, request)
        };
        number > self.last_turn && self.exchanges.get(&number).is_some_and(is_own)
    }

    fn is_agents(&self, thread: u32, request: &AgentRequest) -> bool {
        self.last_turn == 0 || self.dialogue.is_agents(thread, &request.messages)
    }

    fn receive(&mut self, received: ProxyRequest, trial: &mut TrialContext) -> Result<(), TrialError> {
        let ProxyRequest { request, respond } = received;
        let request =
            match request.and_then(|request| trial.model().map(|_| request).ok_or("this run has no model".into())) {
                Ok(request) => request,
                Err(why) => {
                    let failure = TrialError::from(ModelError::Rejected(why.into()));
                    let _ = respond
                        .send(refusal(StatusCode::BAD_REQUEST, error("invalid_request_error", &failure.to_string())));
                    return if self.last_turn == 0 && trial.model().is_some() {
                        self.count_failure(failure)
                    } else {
                        Ok(())
                    };
                }
            };
        let answer = Answer::new(request.writer(), respond);
        self.admit(request, answer, Instant::now(), trial);
        Ok(())
    }

    /// Joins a request to the call that it repeats, or queues it. Equal requests that both stay wanted are two samples.
    fn admit(&mut self, request: AgentRequest, answer: Answer, came: Instant, trial: &mut TrialContext) {
        // The count first, since a digest takes time.
        let is_equal = |other: &Exchange| {
            other.request.messages.len().abs_diff(request.messages.len()) <= 1
                && other.request.origin.conversation == request.origin.conversation
                && other.request.digest() == request.digest()
        };
        let is_repeated =
            |other: &Exchange| (request.origin.is_retry || !other.answer.lock().is_wanted()) && is_equal(other);
        let may_be_repeated = came.elapsed() < DROP_DELAY
            && self.exchanges.values().any(|other| other.began + SIBLING_GAP < came && is_equal(other));
        let repeated = self.exchanges.iter_mut().filter(|(_, exchange)| is_repeated(exchange));
        match repeated.min_by_key(|(_, exchange)| exchange.answer.lock().is_wanted()) {
            Some((&number, exchange)) => {
                (exchange.answer, exchange.was_cut) = (Arc::new(Mutex::new(answer)), false);
                self.deliver(number, trial);
            }
            None if may_be_repeated => self.repeats.push((request, answer, came)),
            None => self.queue.push_back((request, answer)),
        }
    }

    /// A request that meets a limit waits for the calls before it, and then ends the trial.
    fn start_calls(&mut self, trial: &mut TrialContext) -> Result<(), TrialError> {
        self.queue.retain(|(_, answer)| answer.is_wanted());
        while (self.calls.is_empty() || (self.calls.len() < MOST_CALLS && trial.has_room_beside(self.calls.len())))
            && let Some((mut request, answer)) = self.queue.pop_front()
        {
            let is_busy =
                |thread| self.exchanges.values().any(|other| other.thread == thread && other.answer.lock().is_wanted());
            let thread = self.dialogue.place(&mut request, &trial.state().messages, is_busy);
            // Claude Code asks again in other words if it had been sent reasoning.
            for cut in self.exchanges.values_mut().filter(|other| other.was_cut && other.thread == thread) {
                if texts(&request) > texts(&cut.request) {
                    return Err(TrialError::transient("the provider's stream broke, and the agent kept a part of it"));
                }
                cut.was_cut = false;
            }
            let (request, answer) = (Arc::new(request), Arc::new(Mutex::new(answer)));
            let listener = if self.was_cut { Weak::new() } else { Arc::downgrade(&answer) };
            let live = move |event| listener.upgrade().is_some_and(|answer| answer.lock().live(event));
            self.started += 1;
            let number = self.started;
            self.calls.push(trial.forward(request.clone(), live).map(move |uncounted| (number, uncounted)).boxed());
            let began = Instant::now();
            self.exchanges.insert(number, Exchange { request, thread, began, answer, reply: None, was_cut: false });
        }
        Ok(())
    }

    fn settle(
        &mut self,
        number: u64,
        uncounted: UncountedCall<Forwarded>,
        trial: &mut TrialContext,
    ) -> Result<(), TrialError> {
        let Some(mut exchange) = self.exchanges.remove(&number) else { return Ok(()) };
        let mut call = ModelCall::new(Role::Agent, exchange.thread, trial.model().unwrap_or_default());
        let failure = match trial.count_forwarded(&mut call, &exchange.request, uncounted) {
            Ok(forwarded) => {
                self.failures = 0;
                self.last_failure.take_if(|failure| match self.dialogue.kind(exchange.thread) {
                    ThreadKind::SubAgent => false,
                    // A summary may make room in the context, but a title does nothing for a rejected turn.
                    ThreadKind::Side => {
                        self.failed_in == Some(exchange.thread)
                            || !matches!(failure, TrialError::Model(ModelError::Rejected(_)))
                    }
                    ThreadKind::Agent => true,
                });
                exchange.reply = Some((forwarded, Some(call)));
                self.exchanges.insert(number, exchange);
                self.deliver(number, trial);
                let untaken = Vec::from_iter(
                    self.exchanges.iter().filter(|(_, other)| other.reply.is_some()).map(|(number, _)| *number),
                );
                untaken.iter().rev().skip(MOST_CALLS).for_each(|number| self.forget(*number, trial));
                return Ok(());
            }
            Err(failure) => failure,
        };
        let Exchange { request, thread, answer, .. } = exchange;
        let is_agents = self.is_agents(thread, &request);
        if is_agents {
            self.dialogue.record(thread, &request, call, None, trial);
        } else {
            trial.log.note_call(call, Some(request.body()));
        }
        // The agent may fix its request, or shorten its history.
        answer.lock().refuse(match &failure {
            // Claude Code goes by the words, and Codex by the code.
            TrialError::Ended(EndedBy::Context, _) | TrialError::Outside { .. } => {
                error("context_length_exceeded", &format!("prompt is too long: {failure}"))
            }
            TrialError::Model(ModelError::Rejected(_)) => error("invalid_request_error", &failure.to_string()),
            _ => return Err(failure),
        });
        // A sub-agent's failure is for its caller to deal with.
        if is_agents && self.dialogue.kind(thread) != ThreadKind::SubAgent {
            self.failed_in = Some(thread);
            self.count_failure(failure)
        } else {
            Ok(())
        }
    }

    fn count_failure(&mut self, failure: TrialError) -> Result<(), TrialError> {
        self.failures += 1;
        if self.failures >= MOST_FAILURES {
            return Err(failure);
        }
        self.last_failure = Some(failure);
        Ok(())
    }

    /// Hands over the reply, if there is one yet. The transcript gets only what the agent was given.
    fn deliver(&mut self, number: u64, trial: &mut TrialContext) {
        let Some(Exchange { request, thread, answer, reply: Some((forwarded, call)), was_cut, .. }) =
            self.exchanges.get_mut(&number)
        else {
            return;
        };
        let mut answer = answer.lock();
        let delivery = if forwarded.response.is_null() {
            answer.refuse(error("tool_use_failed", "the model's reply could not be read"));
            Delivery::Sent
        } else {
            answer.finish(&forwarded.response)
        };
        *was_cut = delivery == Delivery::Cut;
        self.was_cut |= *was_cut;
        // An agent may stop reading once it has what it needs.
        let is_taken = delivery == Delivery::Sent || (delivery == Delivery::Dropped && answer.has_text());
        drop(answer);
        if let Some(call) = call.take_if(|_| is_taken) {
            self.dialogue.record(*thread, request, call, Some(std::mem::take(&mut forwarded.reply)), trial);
            if self.dialogue.kind(*thread) == ThreadKind::Agent {
                self.last_turn = self.last_turn.max(number);
            }
        }
        if delivery == Delivery::Sent {
            self.exchanges.remove(&number);
        }
    }

    /// Logs a reply that the agent never took, outside the transcript.
    fn forget(&mut self, number: u64, trial: &mut TrialContext) {
        if let Some(Exchange { request, thread, reply: Some((forwarded, Some(call))), .. }) =
            self.exchanges.remove(&number)
        {
            self.dialogue.record(thread, &request, ModelCall { reply: Some(forwarded.reply), ..call }, None, trial);
        }
    }
}

/// How many of the model's turns in a request have text.
fn texts(request: &AgentRequest) -> usize {
    let has_text = |turn: &&Reply| !turn.content.trim().is_empty();
    request.messages.iter().filter_map(|message| message.as_reply()).filter(has_text).count()
}
