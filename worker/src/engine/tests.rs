//! The engine on a paused clock, over a real SQLite store. A test moves the clock itself.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_backends::queue::Pointer;
use evalq_backends::services::Services;
use evalq_backends::store::{NewRun, RunHeader, Store};
use evalq_core::plan::{Plan, ToolSource, ToolSpec};
use evalq_core::providers::Catalogue;
use evalq_core::sample::StoredSample;
use evalq_core::sample::TaskState;
use evalq_core::transcript::{ToolKind, ToolResult};
use evalq_core::trial::{EndedBy, RunId, RunState, TrialRecord, TrialState};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio::time::{Instant, advance, sleep};
use tokio_util::sync::CancellationToken;

use super::{Worker, WorkerOptions};
use crate::{Call, DeferredTool, Registry, Tool, TrialError, answer};

const SECOND: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_secs(100);
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(25);

/// A tool that does as its arguments say, and notes each call as it begins and as it ends or is dropped.
#[derive(Clone, Default)]
struct Probe(Arc<Mutex<(usize, usize)>>);

impl Probe {
    fn calls(&self) -> (usize, usize) {
        *self.0.lock()
    }
}

impl DeferredTool for Probe {
    fn build(&self, _: &TaskState) -> Result<Option<Box<dyn Tool>>, String> {
        Ok(Some(Box::new(self.clone())))
    }
}

#[async_trait]
impl Tool for Probe {
    fn definition(&self) -> ToolKind {
        ToolKind::Function { description: String::new(), schema: json!({"type": "object"}) }
    }

    async fn call(&self, call: Call<'_>) -> Result<ToolResult, TrialError> {
        struct Ending<'a>(&'a Probe);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.0.lock().1 += 1;
            }
        }
        self.0.lock().0 += 1;
        let _ending = Ending(self);
        sleep(SECOND * call.arguments["sleep"].as_u64().unwrap_or(0) as u32).await;
        match call.arguments["fail"].as_str() {
            Some("transient") => Err(TrialError::transient("the disk is full")),
            Some("pause") => Err(TrialError::Pause("the account is empty".into())),
            Some(other) => Err(TrialError::permanent(other)),
            None => Ok(answer("done")),
        }
    }
}

/// A worker and a run of one trial, whose model calls the probe with each of the arguments and then answers.
struct Engine {
    services: Services,
    run: RunId,
    probe: Probe,
    stop: CancellationToken,
    worker: JoinHandle<()>,
    _resources: (tempfile::TempDir, std::sync::mpsc::Sender<()>),
}

impl Engine {
    async fn start(calls: &[Value]) -> Self {
        // While a blocking task lives, Tokio does not skip ahead to the next timer whenever SQLite's thread is at work.
        let (hold, held) = std::sync::mpsc::channel();
        tokio::task::spawn_blocking(move || held.recv());
        let folder = tempfile::tempdir().unwrap();
        let store = Store::sqlite(&folder.path().join("db")).await.unwrap().with_lease(LEASE);

        let mut plan = Plan { model: Some("replay/test".into()), epochs: 1, ..Plan::default() };
        let (description, when, watch, deny) = Default::default();
        let source = ToolSource::Custom("probe".into());
        plan.tools.insert("probe".into(), ToolSpec { source, description, when, watch, deny });
        let turns = calls.iter().map(|args| json!({"tool": "probe", "args": args})).chain([json!({"say": "Done."})]);
        let json =
            json!({"id": "1", "input": "Go", "target": "", "row": {"replay": Vec::from_iter(turns)}}).to_string();
        let (run, header) = (RunId::random(), RunHeader::default());
        store
            .begin_run(NewRun {
                eval: "{}",
                id: &run,
                plan: &plan,
                header: &header,
                samples: 1,
                traceparent: None,
                owner: "",
                priority: 0,
            })
            .await
            .unwrap();
        let sample = StoredSample { id: "1".into(), group: None, cluster: None, fingerprint: 0, json };
        store.add_samples(&run, &[(0, sample)]).await.unwrap();
        store.open_run(&run, None).await.unwrap();

        let (services, probe) = (Services::embedded(store, vec![run.clone()]), Probe::default());
        let stop = CancellationToken::new();
        let worker = spawn_worker(&services, &probe, &stop);
        let engine = Self { services, run, probe, stop, worker, _resources: (folder, hold) };
        engine.dispatch().await;
        engine
    }

    async fn dispatch(&self) {
        let pointer = Pointer { run: self.run.clone(), trial: 0, traceparent: None };
        let flow = self.services.store.run(&self.run).await.unwrap().unwrap().flow;
        self.services.queue.publish(&flow, &[pointer]).await.unwrap();
    }

    async fn trial(&self) -> TrialRecord {
        let store = &self.services.store;
        store.records(&store.run(&self.run).await.unwrap().unwrap(), 0..1).await.unwrap().remove(0)
    }

    /// Moves the clock by `step` after each look at the trial.
    async fn until(&self, step: Duration, holds: impl Fn(&TrialRecord) -> bool) -> TrialRecord {
        for _ in 0..20_000 {
            let trial = self.trial().await;
            if holds(&trial) {
                return trial;
            }
            advance(step).await;
        }
        panic!("it never came to that: {:?}", self.trial().await)
    }

    async fn until_called(&self, times: usize) -> TrialRecord {
        self.until(STEP, |_| self.probe.calls().0 >= times).await
    }
}

/// Small enough that the store's real work takes little of the clock's time.
const STEP: Duration = Duration::from_millis(20);

fn spawn_worker(services: &Services, probe: &Probe, stop: &CancellationToken) -> JoinHandle<()> {
    let options = WorkerOptions {
        runtime: Default::default(),
        concurrency: None,
        sandboxes: None,
        memory: None,
        grace: 4 * SECOND,
        catalogue: Catalogue::new(&Default::default()).unwrap(),
        policy: Default::default(),
        registry: Registry::default().tool("probe", probe.clone()),
        inspect_hosts: None,
        checkpoint_interval: CHECKPOINT_INTERVAL,
    };
    tokio::spawn(Worker::new(services.clone(), options).run(stop.clone()))
}

#[tokio::test(start_paused = true)]
async fn a_trial_is_saved_at_the_first_turn_after_the_interval() {
    let engine = Engine::start(&[json!({"sleep": 5}), json!({"sleep": 30}), json!({"sleep": 1000})]).await;
    assert_eq!(engine.until_called(2).await.messages.len(), 0);
    engine.until_called(3).await;
    assert_eq!(engine.trial().await.messages.len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_leaves_hands_its_trial_back_and_another_goes_on_from_the_checkpoint() {
    let mut engine = Engine::start(&[json!({"sleep": 30}), json!({"sleep": 20})]).await;
    engine.until_called(2).await;
    engine.stop.cancel();
    let trial = engine.until(STEP, |trial| trial.state == TrialState::Pending && engine.worker.is_finished()).await;
    assert_eq!((trial.attempts, trial.messages.len()), (0, 3));

    engine.worker = spawn_worker(&engine.services, &engine.probe, &CancellationToken::new());
    engine.dispatch().await;
    let trial = engine.until(STEP, |trial| trial.state == TrialState::Completed).await;
    assert_eq!((trial.attempts, engine.probe.calls().0, trial.outcome.output.as_str()), (1, 3, "Done."));
    assert!((50.0..51.0).contains(&trial.outcome.seconds), "{}", trial.outcome.seconds);
}

#[tokio::test(start_paused = true)]
async fn a_trial_whose_lease_is_lost_stops_at_the_next_renewal_and_writes_nothing() {
    let began = Instant::now();
    let engine = Engine::start(&[json!({"sleep": 1000})]).await;
    engine.until_called(1).await;
    engine.services.store.release_all(&engine.run).await.unwrap();
    engine.until(STEP, |_| engine.probe.calls() == (1, 1)).await;
    assert!((LEASE / 5..1000 * SECOND).contains(&began.elapsed()));
    let trial = engine.trial().await;
    assert_eq!((trial.state, trial.messages.len(), trial.failed_attempts.len()), (TrialState::Pending, 0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_transient_error_gets_three_attempts_and_a_permanent_one_gets_one() {
    let engine = Engine::start(&[json!({"fail": "transient"})]).await;
    for failed in 1..3 {
        engine.until(STEP, |trial| trial.state == TrialState::Pending && trial.failed_attempts.len() == failed).await;
        engine.dispatch().await;
    }
    let trial = engine.until(STEP, |trial| trial.state == TrialState::Errored).await;
    assert_eq!(trial.failed_attempts, ["the disk is full"; 3]);

    let engine = Engine::start(&[json!({"fail": "no such table"})]).await;
    let trial = engine.until(STEP, |trial| trial.state == TrialState::Errored).await;
    assert_eq!((trial.attempts, trial.outcome.error.as_deref()), (1, Some("no such table")));
}

#[tokio::test(start_paused = true)]
async fn an_error_that_needs_a_person_pauses_the_run_and_costs_no_attempt() {
    let engine = Engine::start(&[json!({"fail": "pause"})]).await;
    engine.until_called(1).await;
    let trial = engine.until(STEP, |trial| trial.state == TrialState::Pending).await;
    let run = engine.services.store.run(&engine.run).await.unwrap().unwrap();
    assert_eq!((run.state, run.reason.as_deref(), trial.attempts), (RunState::Paused, Some("the account is empty"), 0));
}

#[tokio::test(start_paused = true)]
async fn the_default_time_limit_ends_a_call_that_never_returns() {
    let engine = Engine::start(&[json!({"sleep": 1_000_000})]).await;
    engine.until_called(1).await;
    let trial = engine.until(SECOND / 2, |trial| trial.state == TrialState::Completed).await;
    assert_eq!(trial.outcome.ended_by, Some(EndedBy::Time));
    assert!((3600.0..3610.0).contains(&trial.outcome.seconds), "{}", trial.outcome.seconds);
}
