//! Keeps a worker away from a flow whose trials fail on it and may work elsewhere, and lets it try again now and then.

use std::collections::HashMap;
use std::time::Duration;

use evalq_core::flow::Flow;
use evalq_core::report::WorkerStatus;
use evalq_core::trial::error_key;
use evalq_core::words::shortened;
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::time::Instant;

/// Long enough for the trials that it hands back to be queued again.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A failure is shown for this long, unless a trial succeeds first.
const FAILURE_LIFETIME: Duration = Duration::from_secs(600);
const LONGEST_REASON: usize = 600;

/// So many failures with no success between them point to the worker, whatever they are.
const IN_A_ROW: u32 = 3;
/// An error that so many workers have met is the trial's own, unless it is of a kind that hosts cause.
const ENOUGH_WORKERS: usize = 3;
/// A worker on which other trials succeed passes on no trial that has failed this often for an unknown cause.
const MOST_FAILURES: usize = 8;

/// One failed attempt.
pub struct Failure<'a> {
    pub why: &'a str,
    /// Whether it is of a kind that a host's disk, images, policy or keys can cause.
    pub is_of_host: bool,
    /// Whether no trial can succeed where it occurs.
    pub is_certain: bool,
    /// Whether it has waited for a model for as long as is allowed.
    pub has_waited: bool,
    pub is_last_attempt: bool,
    /// The worker of each of the trial's earlier failures.
    pub failed_on: &'a [String],
}

impl Failure<'_> {
    /// Whether one of `others`, which suit the flow, should have the trial. `in_a_row` counts this failure.
    pub fn is_worth_passing_on(&self, in_a_row: u32, flow: &Flow, others: &[&WorkerStatus]) -> bool {
        let is_failing = self.is_certain || in_a_row >= IN_A_ROW;
        let workers_tried = std::collections::HashSet::<_>::from_iter(self.failed_on).len();
        let is_out_of_tries = self.is_last_attempt && self.failed_on.len() < MOST_FAILURES;
        let points_here = match self.has_waited {
            // Each further worker would wait as long again.
            true => !others.iter().any(|other| self.failed_on.contains(&other.id)),
            false => self.is_of_host || (workers_tried < ENOUGH_WORKERS && (is_failing || is_out_of_tries)),
        };
        let may_do_better = |other: &&WorkerStatus| {
            let has_tried = self.failed_on.contains(&other.id);
            match other.stands_aside.get(flow.id()) {
                Some(theirs) => !has_tried && error_key(theirs) != error_key(self.why),
                None => !has_tried || is_failing,
            }
        };
        points_here && others.iter().any(may_do_better)
    }
}

#[derive(Default)]
pub struct Health(Mutex<HashMap<Flow, Record>>);

struct Record {
    in_a_row: u32,
    last_failure: Instant,
    aside: Option<Aside>,
}

struct Aside {
    why: String,
    until: Instant,
    /// How often it has stepped aside since its last success.
    pauses: u32,
    /// How many trials it took on the last try since then.
    probes: usize,
}

impl Health {
    pub fn succeeded(&self, flow: &Flow) {
        self.0.lock().remove(flow);
    }

    /// Says how many have failed in a row.
    pub fn failed(&self, flow: &Flow) -> u32 {
        self.change(flow, |record| {
            record.in_a_row += 1;
            record.in_a_row
        })
    }

    fn change<T>(&self, flow: &Flow, change: impl FnOnce(&mut Record) -> T) -> T {
        let (mut records, last_failure) = (self.0.lock(), Instant::now());
        let record = records.entry(flow.clone()).or_insert(Record { in_a_row: 0, last_failure, aside: None });
        record.last_failure = last_failure;
        change(record)
    }

    /// Says whether that is new. Trials that were taken together and fail together cause one pause.
    pub fn stand_aside(&self, flow: &Flow, why: &str) -> bool {
        self.change(flow, |record| {
            let pauses = record.aside.as_ref().map_or(1, |aside| aside.pauses + u32::from(aside.probes > 0));
            let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(pauses - 1)).min(LONGEST_PAUSE);
            let why = shortened(why.into(), LONGEST_REASON, 0);
            record.aside.replace(Aside { why, until: Instant::now() + pause, pauses, probes: 0 }).is_none()
        })
    }

    /// For when no other worker would do better.
    pub fn stop_standing_aside(&self, flow: &Flow) {
        self.change(flow, |record| record.aside = None);
    }

    pub fn aside_until(&self, flow: &Flow) -> Option<Instant> {
        Some(self.0.lock().get(flow)?.aside.as_ref()?.until).filter(|until| *until > Instant::now())
    }

    /// How many of `wanted` trials it may take now. After a pause it takes one, and twice as many each time that none
    /// has failed.
    pub fn allow(&self, flow: &Flow, wanted: usize) -> usize {
        let mut records = self.0.lock();
        let Some(aside) = records.get_mut(flow).and_then(|record| record.aside.as_mut()) else { return wanted };
        if aside.until > Instant::now() {
            return 0;
        }
        aside.probes = aside.probes.saturating_mul(2).max(1);
        if aside.probes < wanted {
            aside.until = Instant::now() + FIRST_PAUSE;
        }
        aside.probes.min(wanted)
    }

    /// By the id of the flow.
    pub fn reasons(&self) -> IndexMap<String, String> {
        let mut records = self.0.lock();
        records.retain(|_, record| record.last_failure.elapsed() < FAILURE_LIFETIME);
        records
            .iter()
            .filter_map(|(flow, record)| Some((flow.id().into(), record.aside.as_ref()?.why.clone())))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use evalq_core::lane::Lane;
    use serde_json::json;
    use tokio::time::{advance, sleep_until};

    use super::*;

    fn flow() -> Flow {
        Flow::new(Lane(String::new()), String::new(), 0, Default::default())
    }

    fn worker(aside: Option<&str>) -> WorkerStatus {
        let status =
            json!({"id": "b", "host": "", "version": "", "concurrency": 1, "sandboxes": 1, "means": [], "holding": {}});
        let stands_aside = aside.map(|why| (flow().id().into(), why.into())).into_iter().collect();
        WorkerStatus { stands_aside, ..serde_json::from_value(status).unwrap() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_worker_that_keeps_failing_tries_one_trial_ever_more_seldom() {
        let (health, flow, mut pauses) = (Health::default(), flow(), Vec::new());
        for _ in 0..6 {
            health.stand_aside(&flow, "no space");
            assert!(!health.stand_aside(&flow, "no space"));
            let until = health.aside_until(&flow).unwrap();
            pauses.push(((until - Instant::now()).as_secs(), health.allow(&flow, 100)));
            sleep_until(until).await;
            assert_eq!(health.allow(&flow, 100), 1);
        }
        assert_eq!(pauses, [2, 4, 8, 16, 30, 30].map(|seconds| (seconds, 0)));
        advance(FIRST_PAUSE).await;
        assert_eq!((health.allow(&flow, 100), health.reasons().len()), (2, 1));
        health.succeeded(&flow);
        assert_eq!((health.allow(&flow, 100), health.reasons().len()), (100, 0));
    }

    #[test]
    fn a_trial_is_passed_on_only_where_another_worker_may_do_better() {
        let passes = |is_of_host, in_a_row, failed_on: &[&str], other: Option<&str>| {
            let failed_on = Vec::from_iter(failed_on.iter().map(|id| id.to_string()));
            let is_last_attempt = failed_on.len() >= 2;
            let (why, is_certain, has_waited) = ("no space", false, false);
            let failure = Failure { why, is_of_host, is_certain, has_waited, is_last_attempt, failed_on: &failed_on };
            failure.is_worth_passing_on(in_a_row, &flow(), &[&worker(other)])
        };
        assert!(passes(true, 1, &[], None) && passes(true, 1, &[], Some("a bad key")));
        assert!(!passes(true, 9, &[], Some("no space")) && !passes(true, 1, &["b"], None));
        assert!(passes(false, 3, &["b"], None) && !passes(false, 3, &["b"], Some("a bad key")));
        assert!(!passes(false, 1, &[], None) && passes(false, 1, &["a", "a"], None));
        assert!(!passes(false, 1, &["a"; MOST_FAILURES], None) && !passes(false, 9, &["a", "c", "d"], None));
        assert!(passes(true, 1, &["a"; MOST_FAILURES], None));
    }

    #[test]
    fn two_workers_that_have_waited_for_a_model_are_enough() {
        let passes = |failed_on: &[String]| {
            let (is_of_host, is_certain, has_waited) = (true, true, true);
            let failure = Failure { why: "", is_of_host, is_certain, has_waited, is_last_attempt: false, failed_on };
            failure.is_worth_passing_on(1, &flow(), &[&worker(None)])
        };
        assert!(passes(&[]) && !passes(&["b".into()]));
    }
}
