//! A sample, as made from a dataset row, and the state that a trial of it has reached.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::transcript::Message;

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Sample {
    pub id: String,
    /// What the model is asked, with any examples and lettered choices in place.
    pub input: Input,
    /// For the epochs from 2 on, where the eval's `input` reads `epoch`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_inputs: Vec<Input>,
    pub target: Target,
    pub row: Value,
    /// The options in the order shown. The target is then their letters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub choices: Vec<String>,
    pub group: Option<String>,
    pub cluster: Option<String>,
}

impl Sample {
    /// Epochs count from 1.
    pub fn input_in(&self, epoch: u32) -> &Input {
        (epoch as usize).checked_sub(2).and_then(|later| self.later_inputs.get(later)).unwrap_or(&self.input)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Input {
    Text(String),
    Messages(Vec<Message>),
}

impl Input {
    /// How many messages it makes.
    pub fn count(&self) -> usize {
        if let Self::Messages(messages) = self { messages.len() } else { 1 }
    }

    pub fn messages(&self) -> Vec<Message> {
        match self {
            Self::Text(text) => vec![Message::user(text)],
            Self::Messages(messages) => messages.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Target {
    /// Empty where the row has no target.
    One(String),
    Any(Vec<String>),
}

impl Target {
    pub fn all(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Any(texts) => texts,
        }
    }
}

/// The fields of [`TaskState`].
pub const STATE_NAMES: [&str; 10] =
    ["row", "sample_id", "epoch", "input", "target", "choices", "params", "messages", "output", "interim"];

/// What a trial knows so far. Templates, deferred tools and scorers all read this.
#[derive(Clone, Debug, Serialize)]
pub struct TaskState {
    pub row: Value,
    pub sample_id: String,
    /// Counted from 1.
    pub epoch: u32,
    pub input: Input,
    pub target: Target,
    pub choices: Vec<String>,
    /// The value that each of the eval's `params` has in this run.
    pub params: Map<String, Value>,
    pub messages: Vec<Message>,
    /// The last text of the model's that is not empty, untrimmed.
    pub output: String,
    /// True while a scorer runs for `run_scorer`.
    pub interim: bool,
}

impl TaskState {
    pub fn new(sample: Sample, epoch: u32, params: Map<String, Value>) -> Self {
        let input = sample.input_in(epoch).clone();
        let Sample { id: sample_id, target, row, choices, .. } = sample;
        let (messages, output) = Default::default();
        Self { row, sample_id, epoch, input, target, choices, params, messages, output, interim: false }
    }

    /// The same trial before anything was said.
    pub fn at_start(&self) -> Self {
        // Field by field, so that the transcript is not copied.
        Self {
            row: self.row.clone(),
            sample_id: self.sample_id.clone(),
            input: self.input.clone(),
            target: self.target.clone(),
            choices: self.choices.clone(),
            params: self.params.clone(),
            messages: Vec::new(),
            output: String::new(),
            interim: false,
            epoch: self.epoch,
        }
    }
}

/// A sample as the store keeps it: the columns that queries need, and the whole as JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredSample {
    pub id: String,
    pub group: Option<String>,
    pub cluster: Option<String>,
    /// A stable hash of the input and the target.
    pub fingerprint: i64,
    /// A `Sample`.
    pub json: String,
}
