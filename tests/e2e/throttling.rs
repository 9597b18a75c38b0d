//! Providers that limit calls, queue them, or are away.

use std::time::Duration;

use evalq_core::report::RunStatus;
use evalq_core::trial::RunState;
use serde_json::{Value, json};

use crate::support::limited::{Limit, Limited};
use crate::support::{Cluster, Lab, free_address, say, script, until, until_some};

const REPLY: Duration = Duration::from_millis(100);

#[track_caller]
fn assert_each_took_one_attempt(lab: &Lab, run: &RunStatus) {
    assert_eq!(run.scores["ok"].mean, Some(1.0));
    assert!(lab.results(run).iter().all(|trial| trial.attempts == 1 && trial.failed_attempts.is_empty()));
}

fn until_waiting_for(lab: &Lab, words: &str) -> String {
    until("the run is listed", || !lab.json::<Vec<Value>>(&["runs"]).is_empty());
    until_some("the run says what it waits for", || {
        let run: RunStatus = lab.evalq(&["status", "latest", "--json"]).answers().json();
        run.waiting.filter(|waiting| waiting.contains(words))
    })
}

#[test]
fn a_limit_is_learnt_with_no_setting() {
    for limit in [Limit::Requests(60.0), Limit::Tokens(30_000.0), Limit::Slots(6, 429), Limit::Slots(6, 503)] {
        let lab = Lab::new();
        let provider = Limited::start(&lab, limit, REPLY, "");
        assert_each_took_one_attempt(&lab, &lab.run(Limited::questions(300), &["--concurrency", "64"]));
        let counts = provider.counts();
        assert!(counts.used > 0.0 && counts.refused < counts.accepted, "{} refusals", counts.refused);
    }
}

#[test]
fn a_fleet_learns_one_pace() {
    let lab = Lab::new();
    let provider = Limited::start(&lab, Limit::Requests(50.0), REPLY, "");
    let cluster = Cluster::new(&lab);
    let _workers = [(); 3].map(|()| cluster.worker(&["--concurrency", "32"]));
    assert_each_took_one_attempt(&lab, &lab.run(Limited::questions(400), &[]));
    let refused = provider.counts().refused;
    assert!(refused < 300, "{refused} refusals");
}

#[test]
fn a_request_in_a_queue_that_moves_does_not_time_out() {
    let lab = Lab::new();
    let provider = Limited::start(&lab, Limit::Queue(1), REPLY, "read_timeout = 4");
    assert_each_took_one_attempt(&lab, &lab.run(Limited::questions(80), &[]));
    assert_eq!(provider.counts().accepted, 80);
}

#[test]
fn nor_does_one_behind_another_workers_requests() {
    let lab = Lab::new();
    let provider = Limited::start(&lab, Limit::Queue(1), REPLY, "read_timeout = 4");
    let cluster = Cluster::new(&lab);
    let _first = cluster.worker(&["--concurrency", "100"]);
    let ahead = lab.submit(Limited::questions(100));
    until("the queue is long", || provider.counts().accepted == 100);
    let _second = cluster.worker(&[]);
    let behind = lab.submit(Limited::questions(20));
    [ahead, behind].iter().for_each(|run| assert_each_took_one_attempt(&lab, &lab.wait(run)));
    assert_eq!(provider.counts().accepted, 120);
}

#[test]
fn an_outage_is_waited_out_with_a_few_probes_and_off_the_clock() {
    for status in [500, 503] {
        let lab = Lab::new();
        let provider = Limited::start(&lab, Limit::None, REPLY, "");
        provider.counts().away = Some(status);
        let mut eval = Limited::questions(200);
        eval["limits"] = json!({"time": 2});
        let running = lab.start_run(eval, &["--concurrency", "32"]);
        assert!(until_waiting_for(&lab, "outage").contains("limited/m"));
        let first = provider.counts().refused;
        until("more probes have failed", || provider.counts().refused >= first + 4);
        provider.counts().away = None;
        assert_each_took_one_attempt(&lab, &running.exits(0).json());
        let refused = provider.counts().refused;
        assert!(refused < 150, "{refused} failed requests");
    }
}

#[test]
fn a_long_outage_pauses_the_run_until_it_is_resumed() {
    let lab = Lab::new();
    let provider = Limited::start(&lab, Limit::None, REPLY, "max_outage = 2");
    provider.counts().away = Some(529);
    let run: RunStatus = lab.start_run(Limited::questions(20), &[]).exits(1).json();
    assert_eq!((run.state, run.trials.pending), (RunState::Paused, 20));
    let reason = run.reason.unwrap();
    assert!(reason.contains("limited/m has not answered") && reason.contains("Starting up"), "{reason}");
    provider.counts().away = None;
    assert_each_took_one_attempt(&lab, &lab.json(&["resume", "latest"]));
}

#[test]
fn a_wrong_address_is_named_while_it_is_waited_for() {
    let (lab, address) = (Lab::new(), free_address().to_string());
    lab.write("evalq.toml", format!("[providers.limited]\nbase_url = 'http://{address}/v1'\nmax_outage = 10"));
    let running = lab.start_run(Limited::questions(1), &[]);
    until_waiting_for(&lab, &address);
    let ended = running.exits(1);
    assert!(ended.stderr.contains("does not answer"), "{}", ended.stderr);
    assert!(ended.json::<RunStatus>().reason.unwrap().contains(&address));
}

#[test]
fn requests_that_always_fail_are_errored_even_when_they_take_every_place() {
    let lab = Lab::new();
    let step = |n| if n < 4 { say("42").failing(500, "server_error") } else { say("42") };
    let rows = Vec::from_iter((0..10).map(|n| json!({"input": script([step(n)])["input"], "target": "42"})));
    let eval = json!({"dataset": rows, "scorers": {"ok": {"type": "exact"}}});
    let run: RunStatus = lab.start_run(eval, &["--concurrency", "4"]).exits(1).json();
    assert_eq!((run.state, run.trials.errored, run.scores["ok"].scored), (RunState::Completed, 4, 6));
}
