//! Admission and the dispatcher on a paused clock, over a real SQLite store.

use std::time::Duration;

use evalq_backends::services::{Scope, Services};
use evalq_backends::store::{Request, Store};
use evalq_core::flow::Flow;
use evalq_core::plan::{Source, ToolSource};
use evalq_core::providers::Catalogue;
use evalq_core::trial::{RunId, TrialNumber};
use evalq_evalfile::submission::Submission;
use serde_json::{Value, json};
use tokio::time::advance;

use crate::dispatcher::{Dispatcher, GRACE, WINDOW};
use crate::error::Result;
use crate::{Coordinator, Error, Rules};

pub struct Fixture {
    pub coordinator: Coordinator,
    services: Services,
    dispatcher: Dispatcher,
    _resources: (tempfile::TempDir, std::sync::mpsc::Sender<()>),
}

impl Fixture {
    pub async fn new() -> Self {
        // While a blocking task lives, Tokio does not skip ahead to the next timer whenever SQLite's thread is at work.
        let (hold, held) = std::sync::mpsc::channel();
        tokio::task::spawn_blocking(move || held.recv());
        let folder = tempfile::tempdir().unwrap();
        let store = Store::sqlite(&folder.path().join("db")).await.unwrap();
        let (prices, policy, extensions, keep_files) = Default::default();
        let rules =
            Rules { catalogue: Catalogue::new(&Default::default()).unwrap(), prices, policy, extensions, keep_files };
        let services = Services { scope: Scope::Fleet, ..Services::embedded(store.clone(), Vec::new()) };
        let coordinator = Coordinator::new(store, rules, None);
        Self { coordinator, services, dispatcher: Dispatcher::default(), _resources: (folder, hold) }
    }

    /// An eval of one sample, with `extra` laid over it.
    async fn admit(&self, extra: Value, request: Option<Request>) -> Result<RunId> {
        let rows = json!([{"input": "Go", "target": "a", "replay": [{"say": "a"}]}]);
        let mut eval =
            json!({"name": "a", "model": "replay/test", "dataset": rows, "scorers": {"ok": {"type": "exact"}}});
        eval.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        let submission = Submission::from_upload(eval.to_string().as_bytes(), "application/json", &Default::default());
        self.coordinator
            .admit(RunId::random(), submission.unwrap(), crate::Submitter { request, ..Default::default() })
            .await
    }

    pub async fn run_of(&self, trials: usize) -> RunId {
        self.admit(json!({"epochs": trials}), None).await.unwrap()
    }

    async fn pass(&mut self) -> usize {
        self.dispatcher.refresh(&self.services).await.unwrap();
        self.dispatcher.pass(&self.services).await.unwrap();
        self.services.queue.depth(&self.flow().await).await.unwrap()
    }

    async fn flow(&self) -> Flow {
        self.services.store.runs(None, 1).await.unwrap().remove(0).flow
    }

    /// Takes pointers off the queue, as a worker does before it claims their trials.
    async fn take(&self, most: usize) -> Vec<(RunId, TrialNumber)> {
        let pointers = self.services.queue.subscribe(&self.flow().await, 1).await.unwrap().take(most).await.unwrap();
        pointers.into_iter().map(|pointer| (pointer.run, pointer.trial)).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_holds_one_window_and_is_topped_up_when_half_has_gone() {
    let mut fixture = Fixture::new().await;
    fixture.run_of(5000).await;
    assert_eq!(fixture.pass().await, WINDOW);
    fixture.take(WINDOW / 2 - 1).await;
    assert_eq!(fixture.pass().await, WINDOW / 2 + 1);
    fixture.take(1).await;
    assert_eq!(fixture.pass().await, WINDOW);
    assert!(fixture.take(WINDOW).await.iter().map(|(_, trial)| *trial as usize).eq(WINDOW / 2..WINDOW * 3 / 2));
}

#[tokio::test(start_paused = true)]
async fn a_new_run_takes_turns_at_once_and_a_paused_one_leaves_the_queue() {
    let mut fixture = Fixture::new().await;
    let large = fixture.run_of(5000).await;
    fixture.pass().await;
    let small = fixture.run_of(3).await;
    fixture.pass().await;
    assert_eq!(fixture.take(6).await.iter().filter(|(run, _)| *run == small).count(), 3);
    fixture.services.store.pause(&large, "on request").await.unwrap();
    advance(GRACE).await;
    assert_eq!(fixture.pass().await, 3);
}

#[tokio::test(start_paused = true)]
async fn every_run_has_its_turn_though_new_ones_keep_coming() {
    let (mut fixture, mut unserved) = (Fixture::new().await, std::collections::HashSet::new());
    for _ in 0..30 {
        unserved.insert(fixture.run_of(50).await);
    }
    for _ in 0..3 {
        let small = fixture.run_of(2).await;
        advance(GRACE).await;
        fixture.pass().await;
        let taken = fixture.take(12).await;
        assert_eq!(taken[..2], [(small.clone(), 0), (small, 1)]);
        fixture.services.store.claim(&Vec::from_iter(taken.iter().map(|(run, n)| (run, *n)))).await.unwrap();
        unserved.retain(|run| taken.iter().all(|(served, _)| served != run));
    }
    assert_eq!(unserved.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn only_a_pointer_that_stays_unclaimed_is_published_again() {
    let mut fixture = Fixture::new().await;
    let run = fixture.run_of(2).await;
    fixture.pass().await;
    fixture.take(2).await;
    fixture.services.store.claim(&[(&run, 0)]).await.unwrap();
    let mut depths = Vec::new();
    for wait in [Duration::ZERO, GRACE, GRACE, GRACE] {
        advance(wait).await;
        depths.push(fixture.pass().await);
    }
    assert_eq!((depths, fixture.take(9).await), (vec![0, 0, 0, 1], vec![(run, 1)]));
}

#[tokio::test(start_paused = true)]
async fn a_repeated_request_gives_the_same_run_unless_its_content_differs() {
    let fixture = Fixture::new().await;
    let admit = |digest: &str| fixture.admit(json!({}), Some(Request { key: "once".into(), digest: digest.into() }));
    assert_eq!(admit("a").await.unwrap(), admit("a").await.unwrap());
    assert!(matches!(admit("b").await, Err(Error::Conflict(_))));
    assert_eq!(fixture.services.store.runs(None, 9).await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_refused_eval_names_its_cause_and_stores_nothing() {
    let fixture = Fixture::new().await;
    for (extra, cause) in [
        (json!({"budget": {"cost": 1}}), "needs a price"),
        (json!({"model": "nobody/model"}), "nobody"),
        (json!({"tools": {"absent": {"library": "latest"}}}), "the library has no `absent`"),
        (json!({"tools": {"bash": {"builtin": "bash"}}, "sandbox": {"image": "a", "network": "public"}}), "policy"),
        (json!({"require": {"ok": {"no_worse_than": "abc"}}}), "there is no run"),
    ] {
        let error = fixture.admit(extra, None).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let store = &fixture.services.store;
    assert!(
        store.runs(None, 9).await.unwrap().is_empty() && store.leftover_runs(Duration::ZERO).await.unwrap().is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn a_plan_pins_the_librarys_tool_under_the_evals_own_settings() {
    let fixture = Fixture::new().await;
    let store = &fixture.services.store;
    let push = async |run: &str| {
        let entry = json!({"schema": {"type": "object"}, "run": run, "timeout": 5, "deny": ["a"]});
        let tools = serde_json::from_value(json!({"look": {"entry": entry, "script": null}})).unwrap();
        store.push_tools(&tools).await.unwrap();
    };
    push("echo old").await;
    let run = fixture.admit(json!({"tools": {"look": {"library": "latest", "timeout": 9, "deny": ["b"]}}}), None).await;
    push("echo new").await;
    let plan = store.plan(&run.unwrap()).await.unwrap();
    let ToolSource::Command(command) = &plan.tools["look"].source else { panic!("{plan:?}") };
    assert!(matches!(&command.program, Some((_, Source::Shell(text))) if text == "echo old"));
    assert_eq!((command.timeout, &plan.tools["look"].deny), (Some(9.0), &vec!["a".into(), "b".into()]));
    assert_eq!(plan.lane().as_str(), "agent+bubblewrap+provider:replay");
}
