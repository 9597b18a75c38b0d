//! A trial's event log in memory, and the state that follows from it.

use std::collections::HashMap;

use evalq_backends::store::{LogPiece, StoreError};
use evalq_core::calls::reply_to;
use evalq_core::events::{Edit, Event, MAX_REFUSALS, ModelCall, Refusal, Role};
use evalq_core::sample::{Input, TaskState};
use evalq_core::transcript::{Message, Reply, ToolDefinition};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::sandboxes::Refusals;

/// Beyond this many threads, a request is stored whole.
const MOST_THREADS: usize = 64;

pub struct EventLog {
    /// Holds the log's messages, and its output.
    state: TaskState,
    /// How many messages the transcript begins with. Replies among them are examples, not the model's turns.
    opening: usize,
    /// Behind a lock, since tools and scorers share the trial and may call models.
    entries: Mutex<Vec<Entry>>,
    /// A place in `entries`.
    last_tools: Option<usize>,
    last_requests: Mutex<HashMap<(Role, u32), String>>,
    store: Mutex<Map<String, Value>>,
    /// Of the sandboxes that have a filter.
    watched: Mutex<Vec<Refusals>>,
    refused: Mutex<Vec<Refusal>>,
}

enum Entry {
    /// A place in `state.messages`.
    Message(usize),
    Other(Box<Event>),
}

impl Entry {
    fn as_call(&self) -> Option<&ModelCall> {
        let Self::Other(event) = self else { return None };
        if let Event::ModelCall(call) = &**event { Some(call) } else { None }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum EventRef<'a> {
    Message(&'a Message),
    Other(&'a Event),
}

impl EventLog {
    pub fn new(state: TaskState, opening: usize) -> Self {
        let (entries, last_requests, store, watched, refused) = Default::default();
        Self { state, opening, entries, last_tools: None, last_requests, store, watched, refused }
    }

    pub fn state(&self) -> &TaskState {
        &self.state
    }

    pub fn len(&self) -> usize {
        self.entries.lock().len()
    }

    pub fn append(&mut self, event: Event) {
        self.note_refusals();
        match event {
            Event::Message(message) => {
                if let Message::Assistant(reply) = &message
                    && self.state.messages.len() >= self.opening
                    && !reply.content.trim().is_empty()
                {
                    self.state.output.clone_from(&reply.content);
                }
                self.entries.get_mut().push(Entry::Message(self.state.messages.len()));
                // Many trials end with two, and a vector would make room for four.
                let messages = &mut self.state.messages;
                messages.reserve_exact(2_usize.saturating_sub(messages.len()));
                messages.push(message);
            }
            event => {
                match &event {
                    Event::Output { text } => self.state.output.clone_from(text),
                    Event::Step { .. } => self.start_afresh(),
                    Event::Tools { .. } => self.last_tools = Some(self.len()),
                    _ => {}
                }
                self.note(event);
            }
        }
    }

    /// The messages so far stay in the log, and leave the state.
    fn start_afresh(&mut self) {
        let mut messages = std::mem::take(&mut self.state.messages).into_iter();
        for entry in self.entries.get_mut().iter_mut().filter(|entry| matches!(entry, Entry::Message(_))) {
            if let Some(message) = messages.next() {
                *entry = Entry::Other(Box::new(Event::Message(message)));
            }
        }
        self.state.output.clear();
    }

    pub fn set_input(&mut self, input: Input) {
        self.state.input = input;
    }

    pub fn store(&self) -> Map<String, Value> {
        self.store.lock().clone()
    }

    /// For an event that changes nothing in the state.
    pub fn note(&self, event: Event) {
        match &event {
            Event::Store(change) => change.apply(&mut self.store.lock()),
            Event::Refused(refusal) => self.refused.lock().push(refusal.clone()),
            _ => {}
        }
        self.entries.lock().push(Entry::Other(Box::new(event)));
    }

    pub fn watch(&self, refusals: Option<Refusals>) {
        self.watched.lock().extend(refusals);
    }

    /// Logs the connections that were refused since the last call, each once and up to a limit.
    pub fn note_refusals(&self) {
        self.watched.lock().retain(|refusals| {
            let has_ended = refusals.is_last();
            for refusal in refusals.take() {
                let is_wanted = |refused: &[Refusal]| refused.len() < MAX_REFUSALS && !refused.contains(&refusal);
                if is_wanted(&self.refused.lock()) {
                    self.note(Event::Refused(refusal));
                }
            }
            !has_ended
        });
    }

    /// Logs a call with its request, as the difference from the last one in its thread. `None` is the transcript.
    pub fn note_call(&self, mut call: ModelCall, request: Option<String>) {
        let mut last_requests = self.last_requests.lock();
        if let Some(request) = request {
            let last = last_requests.remove(&(call.role, call.thread));
            call.request = Some(Edit::between(last.as_deref().unwrap_or_default(), &request));
            if last_requests.len() < MOST_THREADS {
                last_requests.insert((call.role, call.thread), request);
            }
        }
        self.note(Event::ModelCall(Box::new(call)));
    }

    /// The next request of each thread is then logged whole.
    pub fn forget_requests(&self) {
        self.last_requests.lock().clear();
    }

    /// The lowest number that no thread of the agent's has.
    pub fn next_thread(&self) -> u32 {
        let entries = self.entries.lock();
        let threads = entries.iter().filter_map(|entry| match entry {
            Entry::Other(event) => match &**event {
                Event::ModelCall(call) if call.role == Role::Agent => Some(call.thread + 1),
                _ => None,
            },
            Entry::Message(_) => None,
        });
        threads.max().unwrap_or(0)
    }

    /// Logs the tools, unless they are those of the last turn.
    pub fn offer(&mut self, tools: &[ToolDefinition]) {
        let last = self.last_tools.and_then(|place| match &self.entries.get_mut()[place] {
            Entry::Other(event) => {
                if let Event::Tools { tools } = &**event {
                    Some(tools.as_slice())
                } else {
                    None
                }
            }
            _ => None,
        });
        if last.unwrap_or_default() != tools {
            self.append(Event::Tools { tools: tools.to_vec() });
        }
    }

    pub fn opening(&self) -> usize {
        self.opening
    }

    /// For a solver that writes its own opening, before it does.
    pub fn set_opening(&mut self, count: usize) {
        self.opening = count;
    }

    /// The messages after the opening.
    pub fn own_messages(&self) -> &[Message] {
        self.state.messages.get(self.opening..).unwrap_or_default()
    }

    /// The model's own replies, latest first, each with the number of messages after it.
    pub fn replies(&self) -> impl Iterator<Item = (usize, &Reply)> {
        self.own_messages().iter().rev().enumerate().filter_map(|(later, message)| Some((later, message.as_reply()?)))
    }

    /// How many of the latest reply's tool calls have a result.
    pub fn answered_calls(&self) -> usize {
        self.replies().next().map_or(0, |(later, _)| later)
    }

    pub fn events_from(&self, start: usize) -> Vec<Event> {
        let event = |entry: &Entry| match entry {
            Entry::Message(place) => Event::Message(self.state.messages[*place].clone()),
            Entry::Other(event) => Event::clone(event),
        };
        self.entries.lock().iter().skip(start).map(event).collect()
    }

    /// Of the model under test, in all of a task's steps.
    pub fn turns(&self) -> u32 {
        let is_turn = |call: &&ModelCall| call.role == Role::Agent && call.error.is_none();
        self.entries.lock().iter().filter_map(Entry::as_call).filter(is_turn).count() as u32
    }

    pub fn reused_calls_from(&self, start: usize) -> u32 {
        let entries = self.entries.lock();
        let replies = entries.iter().enumerate().skip(start).filter_map(|(position, entry)| {
            let later = entries[position + 1..].iter().take_while(|entry| entry.as_call().is_none());
            let messages = later.filter_map(|entry| match entry {
                Entry::Message(place) => Some(&self.state.messages[*place]),
                Entry::Other(event) => match &**event {
                    Event::Message(message) => Some(message),
                    _ => None,
                },
            });
            reply_to(entry.as_call()?, messages)
        });
        replies.filter(|reply| reply.reused).count() as u32
    }

    pub fn piece(&self, start: usize, end: usize) -> Result<LogPiece, StoreError> {
        let entries = self.entries.lock();
        let events = entries.get(start..end).unwrap_or_default().iter().map(|entry| match entry {
            Entry::Message(place) => EventRef::Message(&self.state.messages[*place]),
            Entry::Other(event) => EventRef::Other(event),
        });
        LogPiece::new(start, &Vec::from_iter(events))
    }
}
