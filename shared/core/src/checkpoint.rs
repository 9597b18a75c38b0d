//! What is stored of a trial under way, so that another worker can go on with it.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::events::Event;
use crate::files::Blob;
use crate::transcript::Usage;
use crate::trial::{EndedBy, RunId, Scores};

/// A point from which any worker can go on. The default is the beginning.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoint {
    /// How many events of the log it covers. Schema 2 logged only messages, and named this after them.
    #[serde(alias = "messages")]
    pub events: usize,
    pub usage: Usage,
    pub seconds: f64,
    pub waited: f64,
    pub files: Files,
    /// Set once the model has finished, after which only scoring is left.
    pub ended_by: Option<EndedBy>,
    /// By scorer, for those that need not run again, whether after a failure or for `retry`.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub scored: IndexMap<String, Scores>,
    /// What those scorers logged. It is apart from `events`, so that `rescore` does not copy it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scoring_events: Vec<Event>,
    /// The plan's `rescores` when they ran. It tells a run's own scores from those that it was copied with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rescores: Option<RunId>,
}

/// The sandbox's files at a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Files {
    /// The sandbox was never started.
    #[default]
    Untouched,
    /// `whole` is false when processes or services held more of the sandbox's state.
    Saved { blob: Blob, whole: bool },
    /// The agent left nothing that could be saved, for this reason.
    #[serde(rename = "wrecked")]
    Broken(String),
    /// They were not kept, for this reason. Schema 2 kept none of over 256 MiB.
    Dropped(String),
}
