//! A coordinator and workers, when nothing goes wrong.

use std::time::{Duration, Instant};

use evalq_core::report::WorkerStatus;
use serde_json::{Value, json};

use crate::support::{API_KEY, Cluster, Lab, say, script, until, until_some};

#[test]
fn two_workers_share_a_run() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let rows: Vec<_> = (0..40).map(|_| script([say("yes").behind("both are full")])).collect();
    let run = lab.submit(json!({"dataset": rows, "target": "yes", "scorers": {"right": {"type": "exact"}}}));
    assert_eq!(lab.status(&run).trials.pending, 40);

    let _first = cluster.worker(&["--concurrency", "2"]);
    let _second = cluster.worker_with(&["--concurrency", "2"], &[("MOCK_API_KEY", "sk-second")]);
    until("each worker holds two trials", || lab.model.arrivals("both are full") == 4);
    lab.model.open("both are full");

    let run = lab.wait(&run);
    assert_eq!((run.trials.completed, run.scores["right"].mean), (40, Some(1.)));
    assert_eq!((lab.model.requests(), lab.model.repeats()), (40, 0));
    assert_eq!(lab.model.keys(), [API_KEY, "sk-second"].map(String::from).into());
}

#[test]
fn any_coordinator_answers_for_a_run_but_only_to_the_token() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let run = lab.submit(json!({"dataset": [{"input": "Hello"}]}));

    let second = cluster.another_coordinator();
    lab.set_env("EVALQ_SERVER", second.url());
    assert_eq!(lab.status(&run).trials.total, 1);

    lab.set_env("EVALQ_TOKEN", "not-the-token-00112233445566778899aabb");
    assert_eq!(lab.evalq(&["status", &run.id.0]).exits(3).stdout, "");
}

#[test]
fn status_says_when_no_worker_can_take_a_run_and_workers_says_who_holds_what() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let workers = || lab.json::<Vec<WorkerStatus>>(&["workers"]);
    let row = script([say("yes").behind("listed")]);
    let run =
        lab.submit(json!({"dataset": [row], "epochs": 3, "target": "yes", "scorers": {"right": {"type": "exact"}}}));

    let keyless = cluster.worker_with(&[], &[("MOCK_API_KEY", "")]);
    until("the worker without a key is listed", || workers().len() == 1);
    assert_eq!(lab.status(&run).reason.unwrap(), "no live worker can take this run, which needs provider:mock");

    let _able = cluster.worker(&["--concurrency", "2"]);
    let holder = until_some("a worker holds two trials", || {
        workers().into_iter().find(|worker| worker.holding.get(&run.id) == Some(&2))
    });
    assert_eq!((holder.concurrency, lab.status(&run).reason), (2, None));
    let log = keyless.terminate().stderr;
    assert!(["is starting", "stopping on SIGTERM", "has stopped"].iter().all(|line| log.contains(line)), "{log}");
    assert!(workers().iter().map(|worker| &worker.id).eq([&holder.id]));
    lab.model.open("listed");
    assert_eq!(lab.wait(&run).trials.completed, 3);
}

#[test]
fn a_small_run_does_not_wait_for_a_large_one() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let submit = |epochs: u32, scorer: Value| {
        let row = script([say("yes").after(Duration::from_millis(100))]);
        let scorers = json!({"right": {"type": "exact"}, "other": scorer});
        lab.submit(json!({"dataset": [row], "epochs": epochs, "target": "yes", "scorers": scorers}))
    };
    let large = submit(10_000, json!({"type": "exact"}));
    let _worker = cluster.worker(&["--concurrency", "4"]);
    until("the large run is under way", || lab.model.requests() > 8);

    // The first shares the large run's queue. The second needs a sandbox, and so has a queue of its own.
    for scorer in [json!({"type": "exact"}), json!({"type": "command", "run": "true"})] {
        assert_eq!(lab.wait(&submit(6, scorer)).trials.completed, 6);
    }
    assert!(lab.status(&large).trials.completed < 1000, "the small runs waited out a queue's length");
}

#[test]
fn workers_share_one_rate_limit() {
    let lab = Lab::with_settings("requests_per_minute = 600");
    let cluster = Cluster::new(&lab);
    let _workers =
        ["sk-one", "sk-two"].map(|key| cluster.worker_with(&["--concurrency", "4"], &[("MOCK_API_KEY", key)]));
    until("both are ready", || lab.json::<Vec<WorkerStatus>>(&["workers"]).len() == 2);

    let began = Instant::now();
    lab.run(
        json!({"dataset": [{"input": "Hi"}], "epochs": 50, "target": "42", "scorers": {"has": {"type": "includes"}}}),
        &[],
    );
    // Ten may go at once, and then ten a second. A limit for each worker would take 1.5 s.
    assert!(began.elapsed() >= Duration::from_secs(4), "{:?}", began.elapsed());
    assert_eq!((lab.model.requests(), lab.model.keys().len()), (50, 2));
}
