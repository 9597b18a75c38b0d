//! What Inspect records of a task's trials.
//!
//! Inspect's own JSON is kept as text. It may hold `NaN`, and only Inspect and the export read it.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::events::Event;

/// One finished trial.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct InspectRecord {
    /// The sample's id, which may be a number.
    pub id: Value,
    /// The `EvalSample`, and its line in `summaries.json`.
    pub sample: String,
    pub summary: String,
    /// What metrics read of it.
    pub scores: String,
    /// What scorers need that an `EvalSample` lacks.
    pub scoring: Value,
    /// Tokens and cost, by `model_usage` or `role_usage`, then by model or role, then by kind.
    #[schema(value_type = Object)]
    pub usage: InspectUsage,
}

impl InspectRecord {
    /// A trial that was scored again has several.
    pub fn last_in(events: &[Event]) -> Option<&Self> {
        events.iter().rev().find_map(|event| if let Event::Inspect(record) = event { Some(&**record) } else { None })
    }
}

pub type InspectUsage = IndexMap<String, IndexMap<String, IndexMap<String, f64>>>;

/// What the task's reducers and metrics gave.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InspectResults {
    pub results: String,
    pub reductions: String,
}
