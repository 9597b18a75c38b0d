//! Scripts that tell the stand-in model what to do at each turn. A script travels as a sample's prompt.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Serialize, Deserialize)]
pub struct Script {
    /// The last one repeats.
    pub steps: Vec<Step>,
    /// Makes equal scripts distinct, so that a repeated prompt means a repeated turn.
    pub number: u64,
}

/// One reply.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub text: Option<String>,
    /// Each call's tool, and its arguments as the model writes them.
    pub calls: Vec<(String, String)>,
    pub delay: Duration,
    pub gate: Option<String>,
    pub failure: Option<(u16, String)>,
    pub is_cut_off: bool,
    #[serde(default)]
    pub never_ends: bool,
}

/// A dataset row that makes the model take these steps. Add to it with `row["target"] = json!(…)`.
pub fn script(steps: impl IntoIterator<Item = Step>) -> Value {
    static MADE: AtomicU64 = AtomicU64::new(0);
    let script = Script { steps: steps.into_iter().collect(), number: MADE.fetch_add(1, Ordering::Relaxed) };
    json!({"input": serde_json::to_string(&script).unwrap()})
}

pub fn say(text: &str) -> Step {
    Step { text: Some(text.into()), ..Step::default() }
}

/// `arguments` is a `json!` value, or text for a model that writes broken JSON.
pub fn call(tool: &str, arguments: impl ToString) -> Step {
    Step { calls: vec![(tool.into(), arguments.to_string())], ..Step::default() }
}

pub fn bash(command: &str) -> Step {
    call("bash", json!({"cmd": command}))
}

pub fn submit() -> Step {
    call("submit", "{}")
}

impl Step {
    /// Makes the other step's calls in the same reply.
    pub fn and(mut self, other: Self) -> Self {
        self.calls.extend(other.calls);
        self
    }

    /// Ends the reply as `max_tokens` would.
    pub fn cut_off(self) -> Self {
        Self { is_cut_off: true, ..self }
    }

    /// Streams the reply, and then keeps the stream open.
    pub fn endless(self) -> Self {
        Self { never_ends: true, ..self }
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Holds the reply until [`Model::open`](super::model::Model::open) is called for this gate.
    pub fn behind(self, gate: &str) -> Self {
        Self { gate: Some(gate.into()), ..self }
    }

    /// Answers with this status and error code until [`Model::heal`](super::model::Model::heal).
    pub fn failing(self, status: u16, code: &str) -> Self {
        Self { failure: Some((status, code.into())), ..self }
    }
}
