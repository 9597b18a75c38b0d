//! Sandboxes that compete for a host's CPU and memory.

use std::sync::Mutex;

use evalq_core::trial::TrialState;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Lab, bash, call, script, submit, test_image, until};

fn cores() -> usize {
    std::thread::available_parallelism().unwrap().into()
}

fn host_memory() -> u64 {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap();
    info.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

fn both_kinds() -> [Value; 2] {
    [json!({}), json!({"image": test_image(), "cpus": 1})]
}

/// The scorer's value in each trial. An errored trial fails the test.
fn scored_by(run: &str, timeout: f64, sandbox: Value, trials: usize) -> Vec<f64> {
    // One evalq holds back only its own commands. Two that fill the host can starve a third, which errors its trial.
    static HOST: Mutex<()> = Mutex::new(());
    let _turn = HOST.lock();
    let spec = json!({
        "dataset": vec![script([submit()]); trials],
        "sandbox": sandbox,
        "tools": {"bash": {"builtin": "bash"}},
        "scorers": {"ok": {"type": "command", "run": run, "timeout": timeout}},
    });
    let lab = Lab::new();
    let trials = lab.results(&lab.run(spec, &[]));
    trials.iter().for_each(|trial| assert_eq!(trial.state, TrialState::Completed, "{trial:?}"));
    trials.iter().map(|trial| trial.outcome.scores["ok"].value.unwrap()).collect()
}

#[test]
fn neighbours_do_not_use_up_a_timeout() {
    let burn = |seconds| format!("python3 -Sc 'import time\nwhile time.process_time() < {seconds}: pass'");
    let short_lived = format!("for n in $(seq 25); do {}; done", burn(0.04));
    let threaded = "python3 -Sc 'import _thread, time, zlib
def work():
    while True: zlib.crc32(bytes(1 << 20))
for _ in range(3): _thread.start_new_thread(work, ())
while time.process_time() < 1: time.sleep(0.02)'";
    let trials = (6 * cores()).min(32);
    for (sandbox, run) in both_kinds().into_iter().cycle().zip([&short_lived, &burn(1.0), threaded]) {
        assert_eq!(scored_by(run, 3.0, sandbox, trials), vec![1.0; trials], "{run}");
    }
}

#[test]
fn a_command_is_not_charged_while_evalq_is_stopped() {
    let lab = Lab::with_settings("[policy]\nshare_host_network = true");
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let port = server.local_addr().unwrap().port();
    // The first connection says that the command has begun, and the second that its timeout is over in wall time.
    let run = format!("exec 3<> /dev/tcp/127.0.0.1/{port}; sleep 4; exec 4<> /dev/tcp/127.0.0.1/{port}; sleep 0.5");
    let spec = json!({
        "dataset": [script([submit()])],
        "sandbox": {"network": "public"},
        "scorers": {"ok": {"type": "command", "run": run, "timeout": 3}},
    });
    let evalq = lab.start_run(spec, &[]);
    for signal in [Signal::STOP, Signal::CONT] {
        until("the command connects", || server.accept().is_ok());
        evalq.signal(signal);
    }
    assert_eq!(lab.results(&evalq.exits(0).json())[0].outcome.scores["ok"].value, Some(1.0));
}

#[test]
fn endless_loops_time_out_however_many_run_at_once() {
    let trials = (6 * cores()).min(32);
    for sandbox in both_kinds() {
        assert_eq!(scored_by("while :; do :; done", 0.5, sandbox, trials), vec![0.0; trials]);
    }
}

#[test]
fn a_sandbox_is_charged_for_its_own_threads_and_for_standing_still() {
    for sandbox in [json!({}), json!({"image": test_image(), "cpus": 0.25})] {
        for run in ["for n in $(seq 50); do while :; do :; done & done; wait", "kill -STOP $$"] {
            assert_eq!(scored_by(run, 2.0, sandbox.clone(), 1), [0.0]);
        }
    }
}

#[test]
fn trials_that_each_need_most_of_the_memory_take_turns_and_can_score_themselves() {
    let lab = Lab::new();
    let steps =
        [bash("date +%s.%N > span"), call("run_scorer", json!({"name": "ok"})), bash("date +%s.%N >> span"), submit()];
    let spec = json!({
        "dataset": vec![script(steps); 3],
        "sandbox": {"image": test_image(), "memory": host_memory() / 5 * 3},
        "tools": {"bash": {"builtin": "bash"}, "run_scorer": {"builtin": "run_scorer"}},
        "scorers": {"ok": {"type": "command", "run": "cat span"}},
    });
    let trials = lab.results(&lab.run(spec, &[]));
    let span = |text: &str| text.split_whitespace().map(|time| time.parse().unwrap()).collect::<Vec<f64>>();
    let mut spans: Vec<_> =
        trials.iter().map(|trial| span(trial.outcome.scores["ok"].explanation.as_ref().unwrap())).collect();
    spans.sort_by(|a, b| a[0].total_cmp(&b[0]));
    assert!(spans.concat().len() == 6 && spans.concat().is_sorted(), "{spans:?}");
}

#[test]
fn more_memory_than_the_host_has_is_refused_before_any_model_call() {
    let service = json!({"image": test_image(), "command": ["sleep", "987"], "memory": host_memory()});
    let with_service = json!({"image": test_image(), "memory": "64m", "services": {"db": service}});
    for sandbox in [json!({"memory": host_memory() * 2}), with_service] {
        let lab = Lab::new();
        let spec = json!({"dataset": [script([submit()])], "sandbox": sandbox, "tools": {"bash": {"builtin": "bash"}}});
        let trial = lab.results(&lab.start_run(spec, &[]).answers().json()).remove(0);
        assert!(trial.outcome.error.as_ref().unwrap().contains("of `memory`, and the host has"), "{trial:?}");
        assert_eq!(lab.model.requests(), 0);
    }
}
