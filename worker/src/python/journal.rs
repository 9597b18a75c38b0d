//! The callbacks that a request has made. If it runs again after its host was lost, the n-th identical callback gets the
//! n-th stored outcome, so that no command is run twice and no model is paid twice.
//!
//! One host can therefore hold thousands of trials, and none of them pays for another's crash.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

pub type Key = [u8; 32];

pub fn key(method: &str, params: &RawValue) -> Key {
    Sha256::new().chain_update(method).chain_update(params.get()).finalize().into()
}

#[derive(Default)]
pub struct Journal {
    /// The outcomes, and how many of them this run of the request has had.
    entries: HashMap<Key, (Vec<Arc<str>>, usize)>,
    unused: usize,
}

impl Journal {
    pub fn add(&mut self, key: Key, outcome: Arc<str>) {
        let (outcomes, used) = self.entries.entry(key).or_default();
        outcomes.push(outcome);
        *used += 1;
    }

    pub fn take(&mut self, key: &Key) -> Option<Arc<str>> {
        let (outcomes, used) = self.entries.get_mut(key)?;
        let outcome = outcomes.get(*used)?.clone();
        (*used, self.unused) = (*used + 1, self.unused - 1);
        Some(outcome)
    }

    pub fn rewind(&mut self) {
        self.entries.values_mut().for_each(|(_, used)| *used = 0);
        self.unused = self.entries.values().map(|(outcomes, _)| outcomes.len()).sum();
    }

    /// Whether an earlier run of the request did things that this one has not.
    pub fn is_ahead(&self) -> bool {
        self.unused > 0
    }
}
