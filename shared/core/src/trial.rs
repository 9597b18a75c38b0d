//! Runs and trials: how they are named, the states they pass through, and a trial's results.

use std::fmt;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::calls::agent_calls;
use crate::events::{Event, Refusal, transcript};
use crate::fork::Divergence;
use crate::sample::{Input, Target};
use crate::threads::{Thread, threads};
use crate::transcript::{Message, Reply, Usage};

/// Twelve random hex digits, so that a short prefix names a run.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct RunId(pub String);

impl RunId {
    pub fn random() -> Self {
        Self(hex::encode(rand::random::<[u8; 6]>()))
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// A trial's place in its run, from 0: the epochs of the first sample, then those of the second, and so on.
pub type TrialNumber = i64;

/// The right to write one trial. `fence` rises with every claim, so a replaced worker's writes match no row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lease {
    pub trial: TrialNumber,
    pub fence: i64,
}

/// Declares an enum whose variants have one spelling in JSON, in the database and on screen.
macro_rules! named {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
        pub enum $name { $($(#[$doc])* #[serde(rename = $text)] $variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(format!("`{text}` is none of: {}", [$($text),*].join(", "))),
                }
            }
        }
    };
}

named!(RunState { Running = "running", Paused = "paused", Completed = "completed", Cancelled = "cancelled", });

named!(TrialState {
    Pending = "pending",
    Running = "running",
    Completed = "completed",
    Errored = "errored",
    Cancelled = "cancelled",
});

named!(
    /// Why a completed trial stopped. Whatever the reason, it is scored as it stands.
    EndedBy {
        Reply = "reply",
        Submit = "submit",
        Stalled = "stalled",
        Turns = "turns",
        Time = "time",
        Tokens = "tokens",
        Cost = "cost",
        /// The model's last reply was cut off by `max_tokens`.
        Length = "length",
        Context = "context",
        Refusal = "refusal",
        Sandbox = "sandbox",
        /// A command-line agent exited.
        Exit = "exit",
        /// The simulated user had no more to say.
        User = "user",
        /// The monitor stopped the trial.
        Monitor = "monitor",
    }
);

named!(
    /// Why a score is 0 though no answer was judged.
    Cause {
        /// The output holds no answer that the scorer can read.
        Unread = "unread",
        /// The scorer's command ran past its timeout on the model's work.
        TimedOut = "timed_out",
    }
);

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Score {
    /// Finite, or `None` for unscored.
    #[serialize_always]
    pub value: Option<f64>,
    /// What the scorer read as the model's answer.
    pub answer: Option<String>,
    pub cause: Option<Cause>,
    pub explanation: Option<String>,
    pub pending: Option<Box<Pending>>,
}

/// On an unscored trial whose scorer lacked a program or module. If another trial shows that the model could have
/// supplied it, this trial gets `value`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Pending {
    /// Names the evidence that it takes.
    pub key: String,
    pub value: Option<f64>,
    pub explanation: Option<String>,
}

impl Pending {
    /// Evidence about one name. Evidence about `scope` as a whole settles it too.
    pub fn key_for(scope: &str, name: &str) -> String {
        format!("{scope}:{}", name.escape_debug())
    }

    /// The keys of the evidence that settles a score which waits for `key`.
    pub fn settled_by(key: &str) -> [&str; 2] {
        [key, key.split_once(':').map_or(key, |(scope, _)| scope)]
    }
}

impl Score {
    /// NaN and the infinities are unscored.
    pub fn of(value: f64) -> Self {
        Self { value: value.is_finite().then_some(value), ..Self::default() }
    }

    pub fn passed(passed: bool) -> Self {
        Self::of(f64::from(passed))
    }

    pub fn unscored(why: impl Into<String>) -> Self {
        Self::default().because(why)
    }

    /// The model gave no answer that the scorer can read, which scores 0.
    pub fn unread(why: impl Into<String>) -> Self {
        Self { cause: Some(Cause::Unread), ..Self::of(0.0) }.because(why)
    }

    /// Takes the pending value, if it waits for `key`.
    pub fn settle(&mut self, key: &str) {
        if let Some(pending) = self.pending.take_if(|pending| pending.key == key) {
            (self.value, self.explanation) = (pending.value, pending.explanation);
        }
    }

    #[must_use]
    pub fn with_answer(self, answer: impl Into<String>) -> Self {
        Self { answer: Some(answer.into()), ..self }
    }

    #[must_use]
    pub fn because(self, explanation: impl Into<String>) -> Self {
        Self { explanation: Some(explanation.into()), ..self }
    }
}

/// By name. A scorer gives one under its own name, or several named values.
pub type Scores = IndexMap<String, Score>;

/// How a trial came out. It is errored when `error` is set, and completed otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Outcome {
    pub ended_by: Option<EndedBy>,
    pub error: Option<String>,
    pub output: String,
    #[schema(value_type = HashMap<String, Score>)]
    pub scores: Scores,
    /// Of the model under test, in this transcript.
    pub usage: Usage,
    /// The time charged to `limits.time`.
    pub seconds: f64,
    /// The seconds of the model's part that were not charged, such as those in a server's queue.
    pub waited: f64,
    /// The model calls, in any role, that were answered from another run.
    #[serde(skip_serializing_if = "crate::transcript::is_zero")]
    pub reused_calls: u32,
}

/// The part of an outcome that a summary adds up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Used {
    /// `None` for a trial that an earlier release finished.
    pub tokens: Option<u64>,
    pub cost: Option<f64>,
    pub reused_calls: u64,
}

impl From<&Outcome> for Used {
    fn from(Outcome { usage, reused_calls, .. }: &Outcome) -> Self {
        Self { tokens: Some(usage.tokens()), cost: usage.cost, reused_calls: (*reused_calls).into() }
    }
}

/// Equal for errors that differ only in their numbers and ids, or after their first sentences.
pub fn error_key(error: &str) -> String {
    let words = error.split(|character: char| !character.is_alphanumeric());
    let (mut kept, mut last) = (Vec::new(), "");
    for word in words.filter(|word| !word.is_empty()) {
        let is_random = word.contains(char::is_numeric)
            || word.chars().skip(1).any(char::is_uppercase) && word.contains(char::is_lowercase);
        if !is_random && !last.eq_ignore_ascii_case("id") && kept.len() < 20 {
            kept.push(word);
        }
        last = word;
    }
    kept.join(" ")
}

/// One line of `evalq results`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TrialRecord {
    pub sample_id: String,
    pub epoch: u32,
    pub state: TrialState,
    pub attempts: u32,
    /// Why each attempt failed that did, oldest first.
    #[serde(default)]
    pub failed_attempts: Vec<String>,
    #[serde(flatten)]
    pub outcome: Outcome,
    pub input: Input,
    pub target: Target,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    pub messages: Vec<Message>,
    /// Which messages belong together. Empty where they are one conversation that was never compacted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub threads: Vec<Thread>,
    /// The model's replies that have token ids or log probabilities, and are not among `messages`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_replies: Vec<Reply>,
    /// The connections that the network's filter refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused: Vec<Refusal>,
    /// In a fork, the turns whose tools gave other output than was recorded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub diverged: Vec<Divergence>,
    #[serde(default)]
    pub run: RunId,
    #[serde(default)]
    pub model: Option<String>,
    #[serde(default)]
    #[schema(value_type = Object)]
    pub params: Map<String, Value>,
    /// The dataset's row.
    #[serde(default)]
    pub row: Value,
}

/// A trial with the events of its log that are not messages.
#[derive(Clone, Debug)]
pub struct LoggedTrial {
    pub record: TrialRecord,
    pub events: Vec<Event>,
}

impl LoggedTrial {
    /// Fills in the parts of `record` that follow from the log.
    pub fn new(record: TrialRecord, mut log: Vec<Event>) -> Self {
        let threads = threads(&log);
        let refused = Vec::from_iter(log.iter().filter_map(|event| match event {
            Event::Refused(refusal) => Some(refusal.clone()),
            _ => None,
        }));
        let diverged = Vec::from_iter(log.iter().filter_map(|event| match event {
            Event::Diverged(divergence) => Some(divergence.clone()),
            _ => None,
        }));
        let messages = transcript(log.extract_if(.., |event| matches!(event, Event::Message(_))));
        let other_replies = agent_calls(&messages, &log).filter_map(|(_, reply)| reply);
        let other_replies = other_replies.filter(|reply| reply.has_tokens()).cloned();
        Self {
            record: TrialRecord {
                other_replies: other_replies.collect(),
                threads,
                messages,
                refused,
                diverged,
                ..record
            },
            events: log,
        }
    }
}

impl TrialRecord {
    /// The failed attempts but for the one that gave `error`.
    pub fn earlier_failures(&self) -> &[String] {
        &self.failed_attempts[..self.failed_attempts.len().saturating_sub(self.outcome.error.iter().len())]
    }
}

/// One line of `results` for a reader who follows a run.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct FinishedTrial {
    /// Rises with each line. Give it as `after` to go on from here.
    pub cursor: i64,
    #[serde(flatten)]
    pub trial: TrialRecord,
}

/// The parts of a trial that statistics need.
#[derive(Clone, Debug, PartialEq)]
pub struct ScoreRow {
    pub trial: TrialNumber,
    pub sample_id: String,
    pub state: TrialState,
    pub ended_by: Option<EndedBy>,
    pub group: Option<String>,
    pub cluster: Option<String>,
    /// A hash of the sample's input and target, to tell whether two runs asked the same thing.
    pub fingerprint: i64,
    pub values: IndexMap<String, Option<f64>>,
    /// By name, for the scores that have one.
    pub causes: Vec<(String, Cause)>,
    pub used: Used,
}

impl ScoreRow {
    pub fn add_score(&mut self, name: String, value: Option<f64>, cause: Option<Cause>) {
        self.causes.extend(cause.map(|cause| (name.clone(), cause)));
        self.values.insert(name, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_that_differ_in_ids_have_one_key() {
        let key = error_key("Blocked (request id: qwxzrtpl) after 12 ms, ref kQwRtZ");
        assert_eq!(key, error_key("Blocked (request id: a8f3) after 7 ms, ref 9Zt"));
        assert_ne!(key, error_key("Too long (request id: qwxzrtpl)"));
    }
}
