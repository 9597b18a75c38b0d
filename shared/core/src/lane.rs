//! A lane is what a run's trials need of a worker. A worker takes only from the flows of lanes that it suits.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use crate::hash::short_hash;

/// Not a capability that a worker may lack: it marks trials that keep a sandbox from start to end.
const AGENT: &str = "agent";

pub fn provider(name: &str) -> String {
    format!("provider:{name}")
}

pub fn solver(name: &str) -> String {
    format!("solver:{name}")
}

pub fn tool(name: &str) -> String {
    format!("tool:{name}")
}

pub fn scorer(name: &str) -> String {
    format!("scorer:{name}")
}

/// A worker has this if its policy lets Inspect tasks run outside any sandbox.
pub const HOST_PYTHON: &str = "python-on-host";

/// Starts the need for a Python with certain packages.
pub const PYTHON: &str = "python:";

/// A hash, since the name of a queue is short. A worker reads the packages from the plan of a run with this need.
pub fn python(packages: &BTreeMap<String, String>) -> String {
    let listed = String::from_iter(packages.iter().map(|(name, version)| format!("{name}=={version}\n")));
    format!("{PYTHON}{}", short_hash(listed))
}

/// The needs in order, joined by `+`, such as `agent+docker+provider:openai`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane(pub String);

impl Lane {
    pub fn new(mut needs: BTreeSet<String>, keeps_sandbox: bool) -> Self {
        needs.extend(keeps_sandbox.then(|| AGENT.into()));
        Self(Vec::from_iter(needs).join("+"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn keeps_sandbox(&self) -> bool {
        self.0.split('+').any(|need| need == AGENT)
    }

    pub fn needs(&self) -> impl Iterator<Item = &str> {
        self.0.split('+').filter(|need| !need.is_empty() && *need != AGENT)
    }

    pub fn suits(&self, capabilities: &[String]) -> bool {
        self.needs().all(|need| capabilities.iter().any(|have| have == need))
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// The trials that wait for a worker in one lane.
#[derive(Clone, Debug)]
pub struct Backlog {
    pub lane: Lane,
    pub trials: u64,
    /// Since that trial was admitted, resumed, retried or handed back.
    pub oldest_wait: Duration,
}
