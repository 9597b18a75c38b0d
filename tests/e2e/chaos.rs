//! One run through a seeded series of faults must come out as it does with none.
//!
//! `EVALQ_CHAOS_TRIALS`, `EVALQ_CHAOS_FAULTS` and `EVALQ_CHAOS_SEED` set its size and its seed.

mod fleet;

use std::thread::sleep;
use std::time::{Duration, Instant};

use evalq_core::report::RunStatus;
use evalq_core::trial::{RunState, TrialRecord, TrialState};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use self::fleet::{Fault, Fleet};
use crate::support::{
    Cluster, Lab, Service, Services, bash, call, containers, say, script, submit, test_image, tool_results, until,
};

const SCORER_CALLS: usize = 2;
/// With a rate limit and a budget, every model call needs Redis.
const SETTINGS: &str = "requests_per_minute = 600000";
/// A run in which no model call is made and no trial finishes for this long is stuck.
const STUCK: Duration = Duration::from_secs(120);

fn setting(name: &str, default: usize) -> usize {
    std::env::var(format!("EVALQ_CHAOS_{name}")).map_or(default, |value| value.parse().unwrap())
}

/// The answers that are held until this fault, counted from 1, is dealt. Those behind gate 0 are never held.
fn gate(fault: usize) -> String {
    format!("fault {fault}")
}

/// One trial in a hundred works in a container, and it and nine more ask for more scores than they may have.
fn eval(trials: usize, faults: usize, random: &mut StdRng) -> Value {
    let row = |n: usize| {
        let answer = say(if random.random_bool(0.7) { "yes" } else { "no" });
        let answer = answer.after(Duration::from_millis(random.random_range(100..700)));
        // An equal share for each gate, and the last trial behind the last.
        let answer = answer.behind(&gate(((n + 1) * (faults + 1) - 1) / trials));
        let score = || call("run_scorer", json!({"name": "right"}));
        let work = || bash(&format!("echo {n} >> notes; cat notes")).and(score());
        match n % 100 {
            0 => script([work(), answer.clone().and(work()), answer.clone().and(work()), answer.and(submit())]),
            1..10 => script([score(), answer.clone().and(score()).and(score()), answer.and(score()).and(submit())]),
            _ => script([answer.and(submit())]),
        }
    };
    json!({
        "dataset": Vec::from_iter((0..trials).map(row)),
        "target": "yes",
        "budget": {"tokens": 1_u64 << 40},
        "sandbox": {"image": test_image()},
        "tools": {"bash": {"builtin": "bash"}, "run_scorer": {"builtin": "run_scorer", "default_max_calls": SCORER_CALLS}},
        "scorers": {"right": {"type": "exact"}},
    })
}

/// All of a trial that must not depend on who ran it, or how often.
fn essence(trial: &TrialRecord) -> Value {
    let said: Vec<_> = tool_results(trial).iter().map(|result| &result.content).collect();
    let outcome = &trial.outcome;
    json!([
        trial.sample_id,
        outcome.ended_by,
        outcome.output,
        outcome.scores,
        outcome.usage,
        trial.messages.len(),
        said
    ])
}

/// Keeps the fleet going until `done`, for as long as the run moves.
fn tend(lab: &Lab, fleet: &mut Fleet, mut done: impl FnMut(&Fleet) -> bool) {
    let (mut requests, mut moved) = (0, Instant::now());
    fleet.thaw_replaced();
    while !done(fleet) {
        if std::mem::replace(&mut requests, lab.model.requests()) != requests {
            moved = Instant::now();
        }
        let unfinished = "SELECT state, count(*) FROM trials GROUP BY state";
        assert!(moved.elapsed() < STUCK, "the run is stuck:\n{}", fleet.cluster.sql(unfinished));
        sleep(Duration::from_millis(300));
        fleet.thaw_replaced();
    }
}

fn finish(lab: &Lab, fleet: &mut Fleet, run: &RunStatus) -> RunStatus {
    tend(lab, fleet, |fleet| fleet.cluster.sql("SELECT state FROM runs") != "running");
    lab.status(run)
}

#[test]
fn faults_change_no_result() {
    let (trials, fault_count, seed) =
        (setting("TRIALS", 1000), setting("FAULTS", Fault::ALL.len()), setting("SEED", 1));
    let mut random = StdRng::seed_from_u64(seed as u64);
    let eval = eval(trials, fault_count, &mut random);
    let mut faults: Vec<_> = Fault::ALL.into_iter().cycle().take(fault_count).collect();
    faults.shuffle(&mut random);

    let calm_lab = Lab::with_settings(SETTINGS);
    (0..=fault_count).for_each(|fault| calm_lab.model.open(&gate(fault)));
    let mut calm = calm_lab.start_run(eval.clone(), &["--concurrency", "128", "--sandboxes", "128"]);

    let services = Services::start_only(&[Service::Postgres, Service::RabbitMq, Service::Redis, Service::S3]);
    let lab = Lab::with_settings(SETTINGS);
    services.keep_files_of(&lab);
    let cluster = Cluster::on(&lab, &services);
    cluster.sql(include_str!("chaos/audit.sql"));
    let (run, began) = (lab.submit(eval), Instant::now());
    let mut fleet = Fleet::new(cluster, &services, (trials / 200).max(16));
    lab.model.open(&gate(0));
    for (step, fault) in (1..).zip(faults) {
        // A fault is due when a trial has to wait for it, or for a later one. So the run neither ends before its last
        // fault nor waits for one that is not due, however long each takes.
        tend(&lab, &mut fleet, |_| (step..=fault_count).any(|later| lab.model.arrivals(&gate(later)) > 0));
        assert_eq!(fleet.cluster.sql("SELECT state FROM runs"), "running");
        println!("{:4} s: {fault:?}", began.elapsed().as_secs());
        lab.model.open(&gate(step));
        fleet.deal(fault, &lab.model, &mut random);
    }
    let mut run = finish(&lab, &mut fleet, &run);

    // Three faults can hit one trial, which is then errored by design, and a user would retry it.
    let unlucky = run.trials.errored;
    if unlucky > 0 {
        assert_eq!(fleet.cluster.sql("SELECT outcome FROM trials WHERE state = 'errored' AND attempts < 3"), "");
        lab.evalq(&["retry", &run.id.0]).answers();
        run = finish(&lab, &mut fleet, &run);
    }
    let crashes = fleet.settle();
    until("no container is left", || containers(&run).is_empty());

    while calm.is_running() {
        let requests = calm_lab.model.requests();
        sleep(Duration::from_millis(100));
        until("the run with no faults moves", || !calm.is_running() || calm_lab.model.requests() > requests);
    }
    let calm: RunStatus = calm.exits(0).json();
    let (results, expected) = (lab.results(&run), calm_lab.results(&calm));
    let count = |rows: &str| fleet.cluster.sql(&format!("SELECT count(*) FROM {rows}")).parse::<usize>().unwrap();
    let scorer_calls = |trial| tool_results(trial).iter().filter(|result| result.interim.is_some()).count();
    let wrongs = [
        ("lost", trials - results.iter().filter(|trial| trial.state == TrialState::Completed).count()),
        ("counted twice", count("(SELECT FROM audit WHERE event = 'completed' GROUP BY n HAVING count(*) > 1) twice")),
        ("stale writes", count("audit WHERE event = 'stale'")),
        ("over a scorer's limit", results.iter().filter(|trial| scorer_calls(trial) > SCORER_CALLS).count()),
        ("different", results.iter().zip(&expected).filter(|(got, calm)| essence(got) != essence(calm)).count()),
    ];
    println!(
        "seed {seed}: {trials} trials, {fault_count} faults, {} s; {} leases expired, {unlucky} trials retried, \
         {} calls repeated beyond {}; {wrongs:?}",
        began.elapsed().as_secs(),
        count("audit WHERE event = 'reaped'"),
        lab.model.repeats(),
        calm_lab.model.requests(),
    );
    assert!(wrongs.iter().all(|(_, count)| *count == 0), "{wrongs:?}");
    assert_eq!((run.state, run.trials, run.scores), (RunState::Completed, calm.trials, calm.scores));
    assert!(crashes.is_empty(), "{crashes:?}");
}
