//! A task's or a step's `healthcheck`.

use evalq_core::plan::rules::MAX_SECONDS;
use evalq_core::plan::{Healthcheck, Hook};

use super::section::Section;
use crate::text::shell_word;

/// Times are in seconds.
pub(super) struct HealthSettings {
    command: String,
    interval: f64,
    timeout: f64,
    start_period: f64,
    start_interval: f64,
    retries: f64,
}

impl HealthSettings {
    pub fn read(mut check: Section) -> Option<Self> {
        if check.fields.is_empty() {
            return None;
        }
        let command = check.text("command").ok_or("a healthcheck needs a `command`".to_owned());
        let read = Self {
            command: check.checked("", command)?,
            interval: check.number("interval_sec").unwrap_or(5.0),
            timeout: check.number("timeout_sec").unwrap_or(30.0),
            start_period: check.number("start_period_sec").unwrap_or(0.0),
            start_interval: check.number("start_interval_sec").unwrap_or(5.0),
            retries: check.number("retries").unwrap_or(3.0).max(1.0),
        };
        check.note_rest();
        Some(read)
    }

    /// As long as all of Harbor's tries could take.
    fn seconds(&self) -> f64 {
        Healthcheck::longest_wait(self.start_period, self.retries, self.interval + self.timeout)
            .clamp(1.0, MAX_SECONDS.into())
    }

    /// For the sandbox's start, where Harbor has no reward if it gives up. So this may try more often.
    pub fn at_start(self) -> Healthcheck {
        Healthcheck { timeout: Some(self.seconds()), run: self.command }
    }

    /// For a step, where giving up changes the reward. So this counts its tries as Harbor does.
    pub fn in_step(self, user: Option<String>) -> Hook {
        let Self { command, interval, start_interval, .. } = &self;
        let (start, retries) = (self.start_period.ceil(), self.retries.floor());
        let run = format!(
            "failures=0; while began=${{SECONDS:-{start}}}; ! (eval {}); do \
             if [ $began -lt {start} ]; then sleep {start_interval}; \
             elif [ $((failures += 1)) -lt {retries} ]; then sleep {interval}; else exit 1; fi; done",
            shell_word(command)
        );
        Hook {
            name: "the healthcheck".into(),
            run,
            user,
            timeout: Some(self.seconds() + start_interval),
            service: None,
        }
    }
}

/// Compose's check of the main service, then the task's own.
pub(super) fn both(first: Option<Healthcheck>, second: Healthcheck) -> Healthcheck {
    let Some(first) = first else { return second };
    let timeout = first.timeout.zip(second.timeout).map(|(first, second)| first + second);
    Healthcheck { run: format!("({}\n) && ({}\n)", first.run, second.run), timeout }
}
