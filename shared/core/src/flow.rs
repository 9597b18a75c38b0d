//! A flow is the runs that wait for the same things: one owner's, of one priority, with the same models and sandboxes.
//!
//! Each flow has its own queue. So a worker can take from one flow while another's model is throttled or its image is
//! missing, and can share its places among owners.

use std::hash::{Hash, Hasher};
use std::ops::{Add, Sub};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::hash::short_hash;
use crate::lane::Lane;

/// What a run's trials may have to wait for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dependencies {
    pub models: Vec<String>,
    /// A hash of all that a host must supply for the sandboxes.
    pub sandboxes: String,
}

#[derive(Clone, Debug)]
pub struct Flow(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    id: String,
    lane: Lane,
    owner: String,
    priority: i64,
    models: Vec<String>,
}

impl Flow {
    pub fn new(lane: Lane, owner: String, priority: i64, Dependencies { models, sandboxes }: Dependencies) -> Self {
        let id = short_hash(serde_json::json!([lane.as_str(), owner, priority, models, sandboxes]).to_string());
        Self(Arc::new(Parts { id, lane, owner, priority, models }))
    }

    pub fn id(&self) -> &str {
        &self.0.id
    }

    pub fn lane(&self) -> &Lane {
        &self.0.lane
    }

    pub fn owner(&self) -> &str {
        &self.0.owner
    }

    pub fn priority(&self) -> i64 {
        self.0.priority
    }

    pub fn models(&self) -> &[String] {
        &self.0.models
    }
}

impl PartialEq for Flow {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Flow {}

impl Hash for Flow {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

/// What trials take of a worker, or the room that it has for them. Bytes are an estimate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub trials: usize,
    pub sandboxes: usize,
    pub bytes: usize,
}

impl Add for Load {
    type Output = Self;

    fn add(self, Self { trials, sandboxes, bytes }: Self) -> Self {
        Self { trials: self.trials + trials, sandboxes: self.sandboxes + sandboxes, bytes: self.bytes + bytes }
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, Self { trials, sandboxes, bytes }: Self) -> Self {
        Self { trials: self.trials - trials, sandboxes: self.sandboxes - sandboxes, bytes: self.bytes - bytes }
    }
}
