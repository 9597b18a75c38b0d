//! Fills in `${VAR}`. A task that someone else wrote reads no host variable unless the user names it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;

use crate::faults::excerpt;

pub(super) struct Variables {
    /// Each name that the user passed, with its value if it is set.
    pub passed: HashMap<String, Option<String>>,
    used: RefCell<BTreeSet<String>>,
    /// How often a passed value has been filled in.
    pub reads: Cell<usize>,
}

impl Variables {
    pub fn of_host(names: &[String]) -> Self {
        let passed = names.iter().map(|name| (name.clone(), std::env::var(name).ok())).collect();
        Self { passed, used: RefCell::default(), reads: Cell::default() }
    }

    pub fn get(&self, name: &str) -> Option<String> {
        let value = self.passed.get(name)?.clone()?;
        self.used.borrow_mut().insert(name.to_owned());
        self.reads.set(self.reads.get() + 1);
        Some(value)
    }

    fn missing(&self, name: &str) -> String {
        match (self.passed.contains_key(name), excerpt(name)) {
            (true, name) => format!("the variable {name} is not set"),
            (false, name) => format!("this reads the host's variable {name}; allow that with --pass-env {name}"),
        }
    }

    /// In task.toml only a value that is wholly `${VAR}` or `${VAR:-default}` is filled in.
    pub fn whole(&self, text: &str) -> Result<String, String> {
        let Some(inside) = text.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')) else {
            return Ok(text.into());
        };
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        if name.is_empty() || name.contains(['}', ':']) {
            return Ok(text.into());
        }
        self.get(name).or(default.map(str::to_owned)).ok_or_else(|| self.missing(name))
    }

    /// In a Compose file any `$VAR` is. `own` are the variables that Harbor and the task give to Compose.
    pub fn interpolate(&self, mut text: &str, own: &IndexMap<String, String>) -> Result<String, String> {
        let name_length =
            |text: &str| text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
        let mut filled = String::new();
        while let Some((before, after)) = text.split_once('$') {
            filled.push_str(before);
            let (reference, rest) = match after.strip_prefix('{') {
                Some(inside) => inside.split_once('}').ok_or("a `${` is not closed")?,
                None if after.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') => {
                    after.split_at(name_length(after))
                }
                None => {
                    filled.push('$');
                    text = after.strip_prefix('$').unwrap_or(after);
                    continue;
                }
            };
            let (name, modifier) = reference.split_at(name_length(reference));
            let value = own.get(name).cloned().or_else(|| self.get(name));
            let value = value.filter(|value| !(modifier.starts_with(':') && value.is_empty()));
            filled.push_str(&match modifier.trim_start_matches(':').split_at_checked(1) {
                Some(("-", default)) if !default.contains('$') => value.unwrap_or_else(|| default.to_owned()),
                None | Some(("?", _)) => value.ok_or_else(|| self.missing(name))?,
                _ => return Err(format!("evalq does not support the form `${{{}}}`", excerpt(reference))),
            });
            text = rest;
        }
        Ok(filled + text)
    }

    pub fn note(&self) -> Option<String> {
        let used: Vec<_> = self.used.borrow().iter().cloned().collect();
        let note = format!("the value of {} is stored with the run, and the task can read it", used.join(", "));
        (!used.is_empty()).then_some(note)
    }
}
