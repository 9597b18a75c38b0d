//! What the calls to one provider are waiting for, so that a run can say why it is held up.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// In the order in which they are reported.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Outage,
    Throttled,
    RateLimit,
    /// Every call waits for this, so it is reported only when no reply has begun for a while.
    FirstByte,
}

const NOTABLE_SILENCE: Duration = Duration::from_secs(5);

type Key = (String, Reason);

/// For each model and reason, how many calls are waiting, the latest detail, and since when none has got through.
#[derive(Default)]
pub struct Waits(Mutex<BTreeMap<Key, (usize, String, Instant)>>);

/// Counts as waiting until it is dropped.
pub struct Wait<'a>(&'a Waits, Key);

impl Waits {
    pub fn begin(&self, model: &str, reason: Reason, detail: String) -> Wait<'_> {
        let (mut waits, key) = (self.0.lock(), (model.to_owned(), reason));
        let entry = waits.entry(key.clone()).or_insert_with(|| (0, String::new(), Instant::now()));
        *entry = (entry.0 + 1, detail, entry.2);
        Wait(self, key)
    }

    pub fn describe(&self, model: &str) -> Option<String> {
        let waits = self.0.lock();
        let ((_, reason), (_, detail, since)) = waits.iter().find(|((name, _), _)| name == model)?;
        let what = match reason {
            Reason::Outage => "an outage to end",
            Reason::Throttled => "the provider's rate limit",
            Reason::RateLimit => "the rate limit in the settings",
            Reason::FirstByte => {
                let (silence, sentence) = (since.elapsed(), "are waiting for the server, which has begun no reply for");
                return (silence >= NOTABLE_SILENCE)
                    .then(|| format!("calls to {model} {sentence} {} s", silence.as_secs()));
            }
        };
        Some(format!("calls to {model} are waiting for {what} ({detail})"))
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let mut waits = self.0.0.lock();
        match waits.get_mut(&self.1) {
            Some((count, _, since)) if *count > 1 => (*count, *since) = (*count - 1, Instant::now()),
            _ => drop(waits.remove(&self.1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_server_is_silent_only_while_no_reply_begins() {
        let waits = Waits::default();
        let [first, _second] = [(); 2].map(|()| waits.begin("a/b", Reason::FirstByte, String::new()));
        assert_eq!(waits.describe("a/b"), None);
        tokio::time::advance(NOTABLE_SILENCE).await;
        assert!(waits.describe("a/b").unwrap().contains("a/b are waiting for the server"));
        drop(first);
        assert_eq!(waits.describe("a/b"), None);
    }
}
