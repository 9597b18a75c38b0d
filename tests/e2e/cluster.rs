//! A coordinator and workers, when nothing goes wrong.

use serde_json::json;

use crate::support::{API_KEY, Cluster, Lab, say, script, until};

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
