//! A trial's log of events. Its transcript, its output and the request of each model call all follow from it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::files::ScorerLogs;
use crate::fork::Divergence;
use crate::inspect::InspectRecord;
use crate::threads::{Caller, ThreadKind};
use crate::transcript::{Message, Reply, ToolDefinition};
use crate::trial::{Score, Scores};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The tools that the model under test is offered from here on.
    Tools {
        tools: Vec<ToolDefinition>,
    },
    ModelCall(Box<ModelCall>),
    /// The messages from here on are this thread's. Before the first such event they are those of the agent's thread 0.
    Thread {
        thread: u32,
        /// The last that is given holds.
        kind: ThreadKind,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        caller: Option<Caller>,
    },
    /// The agent has shortened the current thread's history. The next messages stand for what it left out.
    Compaction,
    /// The answer that scorers read, where it is not the model's last text.
    Output {
        text: String,
    },
    Store(StoreChange),
    /// What Inspect recorded of a trial of an Inspect task.
    Inspect(Box<InspectRecord>),
    /// Time that is not charged, other than in a model call.
    Wait {
        on: String,
        seconds: f64,
    },
    ScorerLogs(ScorerLogs),
    Refused(Refusal),
    Diverged(Divergence),
    FailedAttempt {
        error: String,
    },
    Score {
        name: String,
        score: Score,
    },
    /// One of a Harbor task's steps begins, with a conversation of its own.
    Step {
        name: String,
        /// The time that was charged before it.
        seconds: f64,
    },
    /// That step has ended.
    Verified {
        #[schema(value_type = HashMap<String, Score>)]
        scores: Scores,
    },
    /// The next message of the transcript. A tool's message is also the record of its call.
    #[serde(untagged)]
    Message(Message),
}

/// The most refusals that a trial keeps.
pub const MAX_REFUSALS: usize = 100;

/// A connection that the network's filter did not let a sandbox make.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Refusal {
    pub host: String,
    /// Absent where the lookup of the name was refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    pub why: String,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        write!(out, "{}{port}: {}", self.host, self.why)
    }
}

/// A change to the JSON that a trial's code keeps. It holds only the keys that changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct StoreChange {
    #[serde(skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = Object)]
    pub set: Map<String, Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub removed: Vec<String>,
}

impl StoreChange {
    pub fn apply(&self, store: &mut Map<String, Value>) {
        store.retain(|key, _| !self.removed.contains(key));
        store.extend(self.set.clone());
    }
}

/// For whom a model is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The model under test.
    Agent,
    Judge,
    Monitor,
    User,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ModelCall {
    pub role: Role,
    /// One conversation in that role.
    pub thread: u32,
    pub model: String,
    /// Absent where the request is the transcript so far, with the last `tools` and the eval's `generate`.
    pub request: Option<Edit>,
    /// Absent where the call failed, or where its reply is the next one in the transcript.
    pub reply: Option<Reply>,
    pub error: Option<String>,
    /// The seconds of a call by the agent that were not charged.
    pub waited: f64,
    /// The seconds that the trial had been charged when a call by the agent ended.
    #[serde(default)]
    pub elapsed: Option<f64>,
    #[serde(default)]
    pub proxied: Option<Proxied>,
}

/// How many of the model's turns a request holds, and whether it offers tools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Shape {
    pub turns: usize,
    pub has_tools: bool,
}

impl Shape {
    pub fn of(messages: &[Message], has_tools: bool) -> Self {
        Self { turns: messages.iter().filter_map(Message::as_reply).count(), has_tools }
    }
}

/// What it takes to answer a command-line agent's request again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Proxied {
    /// The same for requests that ask the same.
    pub digest: String,
    /// The same for requests that stand at one place in one kind of conversation.
    pub shape: Shape,
    /// In the agent's own API. Null if it got an error in place of the turn.
    pub response: Value,
}

impl ModelCall {
    pub fn new(role: Role, thread: u32, model: &str) -> Self {
        let (request, reply, error, waited, elapsed, proxied) = Default::default();
        Self { role, thread, model: model.into(), request, reply, error, waited, elapsed, proxied }
    }
}

/// A request's JSON as a change to the last one in its thread, so that a history which is sent again is stored once.
/// Since it edits text, it serves judges, monitors, users and agents alike, whatever their format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Edit {
    /// The bytes that stay at the start.
    pub head: usize,
    pub text: String,
    /// The bytes that stay at the end.
    pub tail: usize,
}

impl Edit {
    pub fn between(old: &str, new: &str) -> Self {
        let head = new.floor_char_boundary(old.bytes().zip(new.bytes()).take_while(|(a, b)| a == b).count());
        let tail = old[head..].bytes().rev().zip(new[head..].bytes().rev()).take_while(|(a, b)| a == b).count();
        let end = new.ceil_char_boundary(new.len() - tail);
        Self { head, text: new[head..end].into(), tail: new.len() - end }
    }

    /// `None` if the edit was made from another text.
    pub fn apply(&self, old: &str) -> Option<String> {
        Some([old.get(..self.head)?, &self.text, old.get(old.len().checked_sub(self.tail)?..)?].concat())
    }
}

/// A request in the form that belongs to no provider.
pub fn request_of(messages: &[Message], tools: &[ToolDefinition], generate: &Map<String, Value>) -> Value {
    json!({"generate": generate, "tools": tools, "messages": messages})
}

/// The request of the model call at `position` in the log. A command-line agent's is in the API that it wrote.
pub fn request_at(events: &[Event], position: usize, generate: &Map<String, Value>) -> Option<Value> {
    let Event::ModelCall(call) = events.get(position)? else { return None };
    if call.request.is_none() {
        let tools = events[..position].iter().rev().find_map(|event| match event {
            Event::Tools { tools } => Some(tools.as_slice()),
            _ => None,
        });
        let start =
            events[..position].iter().rposition(|event| matches!(event, Event::Step { .. })).unwrap_or_default();
        return Some(request_of(
            &transcript(events[start..position].iter().cloned()),
            tools.unwrap_or_default(),
            generate,
        ));
    }
    let mut edits = events[..=position].iter().filter_map(|event| match event {
        Event::ModelCall(earlier) if (earlier.role, earlier.thread) == (call.role, call.thread) => {
            earlier.request.as_ref()
        }
        _ => None,
    });
    serde_json::from_str(&edits.try_fold(String::new(), |text, edit| edit.apply(&text))?).ok()
}

pub fn transcript(events: impl IntoIterator<Item = Event>) -> Vec<Message> {
    let messages = events.into_iter().filter_map(|event| match event {
        Event::Message(message) => Some(message),
        _ => None,
    });
    messages.collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_edit_gives_the_new_text_and_holds_only_what_was_put_in(
            head in "[aéè你]{0,9}", cut in "[aéè你]{0,4}", put in "[aéè你]{0,4}", tail in "[aéè你]{0,9}",
        ) {
            let (old, new) = (format!("{head}{cut}{tail}"), format!("{head}{put}{tail}"));
            let edit = Edit::between(&old, &new);
            prop_assert!(edit.text.chars().count() <= put.chars().count());
            prop_assert_eq!(edit.apply(&old), Some(new));
        }
    }

    #[test]
    fn a_message_is_stored_as_itself() {
        let events = [Event::Message(Message::user("Hello")), Event::Output { text: "42".into() }];
        let stored = json!([{"role": "user", "content": "Hello"}, {"event": "output", "text": "42"}]);
        assert_eq!(json!(events), stored);
        assert_eq!(serde_json::from_value::<Vec<Event>>(stored).unwrap(), events);
    }
}
