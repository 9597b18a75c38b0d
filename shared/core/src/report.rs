//! What evalq reports of runs and workers: the JSON of `status`, of `workers`, and of every summary.

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::fork::ForkPoint;
use crate::transcript::Usage;
use crate::trial::{EndedBy, RunId, RunState};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RunStatus {
    pub id: RunId,
    pub name: String,
    pub model: Option<String>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = Object)]
    pub params: Map<String, Value>,
    /// The name of the token that submitted it. The operator's runs have none.
    #[serde(default)]
    pub owner: Option<String>,
    /// Among its owner's runs, the trials of a higher priority start first.
    #[serde(default)]
    pub priority: i64,
    pub state: RunState,
    /// Why the run is paused, or why nothing is working on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What holds up a run that is running, such as a model's rate limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    /// RFC 3339.
    pub created_at: String,
    /// From submission until the end, or until now.
    pub seconds: f64,
    pub epochs: u32,
    pub trials: TrialCounts,
    /// True while the scores cover only a part of the run.
    pub partial: bool,
    #[schema(value_type = HashMap<String, ScoreSummary>)]
    pub scores: IndexMap<String, ScoreSummary>,
    /// The values of the eval's `metrics`, once the run is completed.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = HashMap<String, Metric>)]
    pub metrics: Metrics,
    /// What this run has paid for, in any role.
    pub usage: Usage,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forked_from: Option<ForkPoint>,
    /// The runs that it takes replies from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reuses: Vec<RunId>,
    /// The calls of its finished trials that were answered so, and are not in `usage`. It is as fresh as the scores.
    #[serde(default)]
    pub reused_calls: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per_trial: Option<PerTrial>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<ToolRecord>,
    /// The named agents, with the versions that the run pinned.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub agents: Vec<AgentRecord>,
    /// Each image that the eval names, and what it was pinned to.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = Object)]
    pub images: IndexMap<String, String>,
    /// What a reader of the scores should know, such as a limit that a host could not enforce.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The Harbor tasks that were left out, since evalq cannot run them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skipped>,
    /// The repositories that its Harbor tasks were fetched from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<TaskSource>,
    /// How many completed trials ended in each way. It is as fresh as the scores.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = HashMap<String, u64>)]
    pub ended_by: IndexMap<EndedBy, u64>,
    /// Why the first few errored or unscored trials are so.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
    /// The eval's `require.max_errored`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_errored: Option<u64>,
    /// Each part of the eval's `require` that the finished run missed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missed: Vec<String>,
}

/// What the model under test used in a completed trial on average, whichever run paid for it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PerTrial {
    pub tokens: f64,
    pub cost: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Skipped {
    pub id: String,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TaskSource {
    /// With no password.
    pub url: String,
    pub commit: String,
}

impl RunStatus {
    pub fn is_at_rest(&self) -> bool {
        self.trials.are_at_rest(self.state)
    }

    /// What lowered the scores other than wrong answers, and what to change.
    pub fn advice(&self) -> Vec<String> {
        let endings = self.ended_by.iter().filter_map(|(ended_by, count)| {
            let (what, key) = match ended_by {
                EndedBy::Length => ("ended in a reply that was cut off", "generate.max_tokens".into()),
                EndedBy::Turns | EndedBy::Time | EndedBy::Tokens | EndedBy::Cost => {
                    ("reached a limit", format!("limits.{ended_by}"))
                }
                _ => return None,
            };
            Some(format!("{count} of the trials {what}. To allow more, raise `{key}`."))
        });
        let scores = self.scores.iter().flat_map(|(name, score)| {
            let causes = [
                (score.unread, "as it could read no answer. Check that the prompt asks for the form that it reads."),
                (score.timed_out, "as it timed out on their work. To allow more, raise its `timeout`."),
            ];
            let causes = causes.into_iter().filter(|(count, _)| *count > 0);
            causes.map(move |(count, why)| format!("`{name}` gave 0 to {count} of the trials, {why}"))
        });
        endings.chain(scores).collect()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct TrialCounts {
    pub total: u64,
    pub pending: u64,
    pub running: u64,
    pub completed: u64,
    pub errored: u64,
    pub cancelled: u64,
}

impl TrialCounts {
    pub fn finished(&self) -> u64 {
        self.completed + self.errored
    }

    pub fn are_all_finished(&self) -> bool {
        self.finished() == self.total
    }

    /// Whether nothing more will happen to a run in `state` unless a user resumes or retries it.
    pub fn are_at_rest(&self, state: RunState) -> bool {
        state != RunState::Running && self.running == 0
    }
}

/// `mean`, `stderr` and `ci95` are over samples, after their epochs are reduced. The counts are of completed trials.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ScoreSummary {
    pub mean: Option<f64>,
    pub stderr: Option<f64>,
    #[schema(value_type = Option<Vec<f64>>)]
    pub ci95: Option<[f64; 2]>,
    pub scored: u64,
    pub unscored: u64,
    /// Scored trials that got 0 because no answer could be read in the output.
    #[serde(default)]
    pub unread: u64,
    /// Scored trials that got 0 because the scorer ran past its timeout on their work.
    #[serde(default)]
    pub timed_out: u64,
    /// The mean with errored and unscored trials as 0. Present only when there are some.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worst_case: Option<f64>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = Object)]
    pub groups: IndexMap<String, ScoreSummary>,
    /// The mean of the groups' means, in which each group counts alike.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub macro_average: Option<MacroAverage>,
    /// Where `reduce` is a list, the score by each of them.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = Object)]
    pub reductions: IndexMap<String, ScoreSummary>,
    /// The values of single trials, from low to high. Groups have none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub histogram: Vec<Bin>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MacroAverage {
    /// `None` if a group has no value, since the others' mean would be another quantity.
    pub mean: Option<f64>,
    /// `None` if a group has none, or a cluster spans groups.
    pub stderr: Option<f64>,
    #[schema(value_type = Option<Vec<f64>>)]
    pub ci95: Option<[f64; 2]>,
}

/// A number about the whole run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Metric {
    /// Finite, if there is one.
    pub value: Option<f64>,
    /// Why it could not be computed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// How many errored and unscored trials it did not see. Present only when there are some.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_out: Option<u64>,
}

/// By name.
pub type Metrics = IndexMap<String, Metric>;

impl Metric {
    pub fn failed(why: impl Into<String>) -> Self {
        Self { error: Some(why.into()), ..Self::default() }
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }
}

/// `low` and `high` are the least and the greatest value in the bin, or its edges if it is empty.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Bin {
    pub low: f64,
    pub high: f64,
    pub count: u64,
}

/// A named agent, as a run pinned it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AgentRecord {
    pub name: String,
    pub version: String,
    /// What is installed from PyPI, as `NAME==VERSION`.
    pub package: String,
}

/// Where one of a run's tools came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "source", rename_all = "lowercase")]
pub enum ToolRecord {
    Inline { key: String, schema: Value, description: String },
    Library { key: String, version: u32 },
    Builtin { key: String },
    Function { key: String, function: String },
}

/// A worker as it last described itself.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct WorkerStatus {
    pub id: String,
    pub host: String,
    pub version: String,
    pub concurrency: usize,
    pub sandboxes: usize,
    /// The providers that it has keys for, and the kinds of sandbox that it can start.
    #[serde(rename = "means")]
    pub capabilities: Vec<String>,
    /// How many trials of each run it holds.
    #[schema(value_type = Object)]
    pub holding: IndexMap<RunId, usize>,
    /// How many flows have trials that wait for room on it.
    #[serde(default)]
    pub queues: usize,
    /// What its trials are waiting for, by the id of their flow.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = Object)]
    pub waiting: IndexMap<String, String>,
    /// The flows that it leaves to other workers, with the error that it met.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = Object)]
    pub stands_aside: IndexMap<String, String>,
    /// The runs whose latest samples here have all errored for one cause, with that cause.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    #[schema(value_type = Object)]
    pub failing: IndexMap<RunId, String>,
}

impl WorkerStatus {
    pub fn trials(&self) -> usize {
        self.holding.values().sum()
    }

    /// Sentences on what it stands aside from and waits for, each once.
    pub fn troubles(&self) -> IndexSet<String> {
        let aside = self.stands_aside.values().map(|why| format!("leaves some runs to other workers: {why}"));
        aside.chain(self.waiting.values().cloned()).collect()
    }
}
