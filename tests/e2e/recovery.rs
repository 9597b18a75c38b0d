//! A cluster finishes its runs when a process or a service dies under it.

use evalq_shared::report::RunStatus;
use serde_json::json;

use crate::support::{Cluster, Lab, Service, Services, say, script, until};

const TRIALS: usize = 8;

/// A run whose replies all wait at the gate.
fn submit_behind(lab: &Lab, gate: &str) -> RunStatus {
    let rows: Vec<_> = (0..TRIALS).map(|_| script([say("yes").behind(gate)])).collect();
    lab.submit(json!({"dataset": rows, "target": "yes", "scorers": {"right": {"type": "exact"}}}))
}

#[track_caller]
fn assert_finishes(lab: &Lab, run: &RunStatus) {
    let right = &lab.wait(run).scores["right"];
    assert_eq!((right.scored, right.mean), (TRIALS as u64, Some(1.)));
}

#[test]
fn a_drained_worker_hands_its_trials_back_at_no_cost() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let run = submit_behind(&lab, "drain");
    let worker = cluster.worker(&["--concurrency", "2"]);
    until("the worker is full", || lab.model.arrivals("drain") == 2);
    worker.terminate();

    lab.model.open("drain");
    let _next = cluster.worker(&[]);
    assert_finishes(&lab, &run);
    assert!(lab.results(&run).iter().all(|trial| trial.attempts == 1));
}

#[test]
fn a_run_outlasts_its_coordinator() {
    let lab = Lab::new();
    let mut cluster = Cluster::new(&lab);
    let run = submit_behind(&lab, "restart");
    let _worker = cluster.worker(&["--concurrency", "2"]);
    until("the worker is full", || lab.model.arrivals("restart") == 2);

    cluster.restart_coordinator();
    lab.model.open("restart");
    assert_finishes(&lab, &run);
    assert_eq!(lab.model.repeats(), 0);
}

#[test]
fn a_run_outlasts_each_service_being_cut_off_and_crashing() {
    let services = Services::start();
    let lab = Lab::new();
    let cluster = Cluster::on(&lab, &services);
    let _worker = cluster.worker(&["--concurrency", "2"]);
    for service in Service::ALL {
        let gate = service.setting();
        let run = submit_behind(&lab, gate);
        until("the worker is full", || lab.model.arrivals(gate) == 2);

        services.cut(service);
        lab.model.open(gate);
        services.restart(service);
        services.mend(service);
        assert_finishes(&lab, &run);
    }
}
