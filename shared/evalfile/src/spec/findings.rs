//! The faults found in one file so far.

use std::collections::HashSet;
use std::fmt::Display;

use evalq_core::diagnostics::{Fault, Faults};
use indexmap::IndexSet;

use super::Places;

pub(super) const MAX_FAULTS: usize = 200;
pub(super) const GIVEN_TWICE: &str = "this key is given twice";

/// The way from the top of the file to a key.
#[derive(Clone, Debug, Default)]
pub(super) struct Key(pub Vec<String>);

impl Key {
    pub fn top(key: &str) -> Self {
        Self(vec![key.to_owned()])
    }

    pub fn join(&self, step: impl Display) -> Self {
        Self(self.0.iter().cloned().chain([step.to_string()]).collect())
    }

    pub fn extend(&self, steps: &[&str]) -> Self {
        steps.iter().fold(self.clone(), |key, step| key.join(step))
    }
}

#[derive(Default)]
pub(super) struct Findings {
    pub places: Places,
    faults: IndexSet<Fault>,
    /// Keys whose values were left out or replaced after a fault, so that the rest could still be checked.
    spoiled: HashSet<Vec<String>>,
    /// Keys that may only seem to be missing: an unknown key probably meant them.
    excused: HashSet<Vec<String>>,
}

impl Findings {
    /// A fault is built only if there is room for it.
    pub fn add(&mut self, fault: impl FnOnce() -> Fault) {
        if !self.is_full() {
            self.faults.insert(fault());
        }
    }

    pub fn spoil(&mut self, path: &[String]) {
        if !self.is_full() {
            self.spoiled.insert(path.to_vec());
        }
    }

    pub fn excuse(&mut self, path: Vec<String>) {
        if !self.is_full() {
            self.excused.insert(path);
        }
    }

    fn is_spoiled(&self, path: &[String]) -> bool {
        (0..=path.len()).any(|length| self.spoiled.contains(&path[..length]))
    }

    /// Whether a fault that is already reported may be why nothing stands at `path`.
    pub fn is_excused(&self, path: &[String]) -> bool {
        self.is_spoiled(path) || (0..=path.len()).any(|length| self.excused.contains(&path[..length]))
    }

    /// Whether a key directly under `path` was left out for a fault.
    pub fn has_lost_keys(&self, path: &[String]) -> bool {
        self.is_excused(path) || self.spoiled.iter().any(|lost| lost.split_last().is_some_and(|(_, up)| up == path))
    }

    /// Says nothing about a spoiled key: its first fault is the one to fix.
    pub fn refuse(&mut self, key: &Key, message: impl Display) {
        if !self.is_spoiled(&key.0) {
            let places = self.places.clone();
            self.add(|| places.fault(&key.0, message));
        }
    }

    /// Refuses `key` for having none of `wanted` under it, unless an earlier fault is the reason.
    pub fn refuse_lack(&mut self, key: &Key, wanted: &[&str], message: impl Display) {
        if !wanted.iter().any(|step| self.is_excused(&key.join(step).0)) {
            self.refuse(key, message);
        }
    }

    pub fn is_full(&self) -> bool {
        self.faults.len() > MAX_FAULTS
    }

    pub fn finish(self) -> Result<Places, Faults> {
        if self.faults.is_empty() { Ok(self.places) } else { Err(self.into_faults()) }
    }

    /// In the order of the file.
    pub fn into_faults(self) -> Faults {
        let mut faults: Vec<_> = self.faults.into_iter().collect();
        faults.sort_by_key(|fault| (fault.line, fault.column));
        if faults.len() > MAX_FAULTS {
            faults.truncate(MAX_FAULTS);
            faults.push(Fault::new(format!("only the first {MAX_FAULTS} faults are shown")));
        }
        Faults(faults)
    }
}
