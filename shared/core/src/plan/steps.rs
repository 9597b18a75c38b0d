//! What a Harbor task needs beyond an eval's own keys: its steps, its solution, and how its verifier runs.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CommandScorer, Files, Network, Seconds, Template};

/// The score that Harbor's `reward.txt` gives.
pub const REWARD: &str = "reward";

/// One run of the agent in the task's sandbox. A task without `[[steps]]` has one, with no name and no verifier: the
/// sample's input, limits and scorers apply to it.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    /// A step with a name starts a new conversation.
    pub name: Option<String>,
    /// It is no template. The first step's is in the sample's input.
    pub instruction: Option<String>,
    /// Replaces `limits.time`.
    pub time: Option<Seconds>,
    /// The agent's, where it is not the sandbox's.
    pub user: Option<String>,
    /// The agent's, where it is not the sandbox's.
    pub network: Option<Network>,
    /// Added to what is there, before `setup`.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub files: Files,
    /// Run before the agent. If one fails, no more steps are taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub setup: Vec<Hook>,
    /// Runs in the agent's place.
    pub solution: Option<Solution>,
    /// Run after the agent. They may fail.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub collect: Vec<Hook>,
    pub verifier: Option<CommandScorer>,
    /// No more steps are taken unless the verifier gives each of these.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub min_reward: IndexMap<String, f64>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hook {
    /// What messages call it.
    pub name: String,
    pub run: String,
    pub user: Option<String>,
    pub service: Option<String>,
    pub timeout: Option<Seconds>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Solution {
    /// They give `/solution/solve.sh`. With none, nothing is run.
    pub files: Files,
    pub env: IndexMap<String, Template>,
}

/// Makes a command scorer run as Harbor's verifier does. A folder in its `files` whose name ends in a slash is added to
/// the one that is there, and `/logs/verifier` keeps its files but for the rewards.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Verifier {
    /// Where it is not the sandbox's `scoring_network`.
    pub network: Option<Network>,
    /// Runs first, as root.
    pub prepare: Option<String>,
    /// It starts programs as other users, so its reward folder must be open to all.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub changes_user: bool,
}

/// How the rewards of a task's steps make the trial's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum StepStrategy {
    /// Over the steps that gave a reward.
    #[default]
    Mean,
    /// That of the last step that was begun.
    Final,
}
