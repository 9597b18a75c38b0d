//! The eval file's `limits` and `budget`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Seconds, rules};

/// For each trial.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[schemars(range(min = 1))]
    pub turns: u32,
    #[schemars(transform = rules::seconds)]
    pub time: Seconds,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules::positive)]
    pub cost: Option<f64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { turns: 250, time: 3600.0, tokens: None, cost: None }
    }
}

/// For the run, over all workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = rules::positive)]
    pub cost: Option<f64>,
}
