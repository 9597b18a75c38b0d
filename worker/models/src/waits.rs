//! What the calls to one provider are waiting for, so that a run can say why it is held up.

use std::collections::BTreeMap;

use parking_lot::Mutex;

/// In the order in which they are reported.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Outage,
    Throttled,
    RateLimit,
}

type Key = (String, Reason);

/// For each model and reason, how many calls are waiting, and the latest detail.
#[derive(Default)]
pub struct Waits(Mutex<BTreeMap<Key, (usize, String)>>);

/// Counts as waiting until it is dropped.
pub struct Wait<'a>(&'a Waits, Key);

impl Waits {
    pub fn begin(&self, model: &str, reason: Reason, detail: String) -> Wait<'_> {
        let (mut waits, key) = (self.0.lock(), (model.to_owned(), reason));
        let entry = waits.entry(key.clone()).or_default();
        *entry = (entry.0 + 1, detail);
        Wait(self, key)
    }

    pub fn describe(&self, model: &str) -> Option<String> {
        let waits = self.0.lock();
        let ((_, reason), (_, detail)) = waits.iter().find(|((name, _), _)| name == model)?;
        let what = match reason {
            Reason::Outage => "an outage to end",
            Reason::Throttled => "the provider's rate limit",
            Reason::RateLimit => "the rate limit in the settings",
        };
        Some(format!("calls to {model} are waiting for {what} ({detail})"))
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let mut waits = self.0.0.lock();
        match waits.get_mut(&self.1) {
            Some((count, _)) if *count > 1 => *count -= 1,
            _ => drop(waits.remove(&self.1)),
        }
    }
}
