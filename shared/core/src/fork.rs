//! A fork: a run whose trials play another trial's first turns again, tools and all, and go on from there.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::trial::RunId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ForkPoint {
    pub run: RunId,
    pub sample_id: String,
    pub epoch: u32,
    /// How many replies of the model under test are kept.
    pub turn: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fork {
    pub from: ForkPoint,
    /// The one that the solver was set up for when it took those turns.
    pub model: String,
    /// What the user says, by the number of turns before it. A fork of a fork inherits the earlier ones.
    pub said: BTreeMap<u32, String>,
    /// It only rebuilds the files, and calls no model and no scorer.
    pub stops: bool,
}

/// A turn whose tools gave other output when a fork ran them again. Long texts are shortened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Divergence {
    pub turn: u32,
    pub recorded: String,
    pub rebuilt: String,
}

/// A request for a fork.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewFork {
    pub sample: String,
    /// Of the trial to fork. The default is 1.
    pub epoch: Option<u32>,
    pub turn: u32,
    /// For the turns that follow.
    pub model: Option<String>,
    /// How many continuations. The default is 1.
    pub epochs: Option<u32>,
    /// A message from the user, after that turn.
    pub say: Option<String>,
    #[serde(default)]
    pub limits: LimitChange,
    /// Ends after that turn with no score, so as to have its files.
    #[serde(default)]
    pub stop: bool,
}

/// Those of a trial's limits to replace. They count the turns that are kept.
#[serde_with::skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitChange {
    pub turns: Option<u32>,
    pub time: Option<f64>,
    pub tokens: Option<u64>,
    pub cost: Option<f64>,
}
