//! Every way in which the built-in loop ends, the operator's policy, and what becomes of containers.

use std::process::Command;

use evalq_core::report::RunStatus;
use evalq_core::trial::{EndedBy, TrialState};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Lab, RUNTIMES, bash, call, containers, say, script, submit, test_image, tool_results, until};

fn docker(args: &[&str]) -> String {
    let done = Command::new("docker").args(args).output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    String::from_utf8(done.stdout).unwrap().trim().into()
}

fn only_run(lab: &Lab) -> RunStatus {
    lab.json::<Vec<RunStatus>>(&["runs"]).remove(0)
}

/// An agent that starts its container, and then waits for the gate `go`.
fn waiting_agent() -> Value {
    json!({
        "dataset": [script([bash("touch a"), bash("touch b").behind("go"), submit()])],
        "sandbox": {"image": test_image()},
        "tools": {"bash": {"builtin": "bash"}},
        "scorers": {"both": {"type": "command", "run": "ls a b"}},
    })
}

#[test]
fn however_a_trial_ends_it_is_completed_and_scored_as_it_stands() {
    let lab = Lab::with_settings("[prices.'mock/script']\ninput = 10000.0\noutput = 0.0");
    let work = || say(" so far \n").and(bash("touch work"));
    let failing = |code| vec![work(), submit().failing(400, code)];
    // Each reply is 110 tokens, and costs 1.
    let cases = [
        (EndedBy::Submit, 2, json!({"turns": 2}), vec![work(), submit()]),
        (EndedBy::Stalled, 7, json!({}), vec![work(), say(""), say(""), bash("true"), say(" ")]),
        (EndedBy::Turns, 3, json!({"turns": 3}), vec![work()]),
        (EndedBy::Tokens, 2, json!({"tokens": 200}), vec![work()]),
        (EndedBy::Cost, 4, json!({"cost": 3.5}), vec![work()]),
        (EndedBy::Context, 1, json!({}), failing("context_length_exceeded")),
        (EndedBy::Refusal, 1, json!({}), failing("content_filter")),
    ];
    let overrides: Value = cases.iter().map(|(id, _, limits, _)| (id.as_str(), json!({"limits": limits}))).collect();
    let rows = cases.iter().map(|(id, .., steps)| json!({"id": id, "input": script(steps.clone())["input"]}));
    let spec = json!({
        "dataset": Vec::from_iter(rows),
        "overrides": overrides,
        "tools": {"bash": {"builtin": "bash"}},
        "scorers": {"work": {"type": "command", "run": "test -e work"}},
    });
    let run = lab.run(spec, &[]);

    assert_eq!((run.scores["work"].mean, run.scores["work"].scored), (Some(1.), 7));
    for (trial, (ended_by, replies, ..)) in lab.results(&run).iter().zip(cases) {
        let outcome = &trial.outcome;
        assert_eq!((outcome.ended_by, outcome.usage.output_tokens / 10), (Some(ended_by), replies));
        assert_eq!((&*outcome.output, trial.attempts), (" so far \n", 1));
    }
}

#[test]
fn the_time_limit_interrupts_a_command_or_an_interim_scorer() {
    let lab = Lab::new();
    let check = |name| call("run_scorer", json!({"name": name}));
    let scorer = |place| json!({"type": "command", "where": place, "run": "[ $EVALQ_INTERIM = 0 ] || sleep 999"});
    let rows = [bash("sleep 999"), check("live"), check("snapshot")].map(|slow| script([slow.and(submit())]));
    let spec = json!({
        "dataset": rows,
        "limits": {"time": 4},
        "tools": {"bash": {"builtin": "bash"}, "run_scorer": {"builtin": "run_scorer"}},
        "scorers": {"live": scorer("live"), "snapshot": scorer("snapshot")},
    });
    let run = lab.run(spec, &[]);

    assert_eq!((run.scores["live"].mean, run.scores["snapshot"].mean), (Some(1.), Some(1.)));
    for trial in lab.results(&run) {
        assert_eq!(trial.outcome.ended_by, Some(EndedBy::Time));
        assert!(tool_results(&trial).iter().all(|result| result.error.is_some() && result.interim.is_none()));
    }
}

#[test]
fn a_cost_limit_needs_a_price() {
    let spec = json!({"dataset": [{"input": "Hello"}], "limits": {"cost": 1}});
    assert!(Lab::new().start_run(spec, &[]).exits(2).stderr.contains("price"));
}

#[test]
fn a_setup_that_keeps_failing_errors_the_trial_after_three_attempts() {
    let lab = Lab::new();
    let spec = json!({"dataset": [{"input": "Hello"}], "sandbox": {"setup": "echo no disk; false"}});
    let run: RunStatus = lab.start_run(spec, &[]).exits(1).json();
    let trial = &lab.results(&run)[0];
    assert_eq!((trial.state, trial.attempts, lab.model.requests()), (TrialState::Errored, 3, 1));
    assert!(trial.outcome.error.as_ref().unwrap().contains("no disk"));
}

#[test]
fn the_policy_refuses_before_any_model_call() {
    let lab = Lab::with_settings("[policy]\nnetworks = []\nbuilds = false\nmax_memory = '1G'");
    lab.write("image/Dockerfile", "FROM scratch");
    let cases = [
        (json!({"image": test_image(), "network": "public"}), "network"),
        (json!({"build": "image"}), "build"),
        (json!({"memory": "2G"}), "memory"),
    ];
    for (sandbox, named) in cases {
        let stderr = lab.start_run(json!({"dataset": [{"input": "Hello"}], "sandbox": sandbox}), &[]).exits(2).stderr;
        assert!(stderr.contains(named) && stderr.contains("policy"), "{stderr}");
    }
    assert_eq!(lab.model.requests(), 0);
}

#[test]
fn a_container_removed_from_outside_costs_an_attempt_and_no_score() {
    let lab = Lab::new().on("docker");
    let running = lab.start_run(waiting_agent(), &[]);
    until("the agent has a container", || lab.model.arrivals("go") == 1);
    docker(&["rm", "--force", &containers(&only_run(&lab))[0]]);
    lab.model.open("go");

    let run: RunStatus = running.exits(0).json();
    assert_eq!((lab.results(&run)[0].attempts, run.scores["both"].mean), (2, Some(1.)));
    assert_eq!(containers(&run), [""; 0]);
}

#[test]
fn containers_go_after_ctrl_c_or_a_kill_and_another_evalqs_stay() {
    RUNTIMES.into_iter().for_each(end_two_of_three_evalqs);
}

fn end_two_of_three_evalqs(runtime: &str) {
    let labs = [(); 3].map(|()| Lab::new().on(runtime));
    let [interrupted, mut killed, spared] = labs.each_ref().map(|lab| lab.start_run(waiting_agent(), &[]));
    until("each agent has a container", || labs.iter().all(|lab| lab.model.arrivals("go") == 1));
    let runs = labs.each_ref().map(only_run);
    assert!(runs.iter().all(|run| !containers(run).is_empty()));

    interrupted.signal(Signal::INT);
    interrupted.answers();
    assert_eq!(containers(&runs[0]), [""; 0]);
    killed.kill();
    until("the killed evalq's container is gone", || containers(&runs[1]).is_empty());

    // This one sweeps the host as it starts.
    labs[0].model.open("go");
    assert_eq!(labs[0].json::<RunStatus>(&["resume", "latest"]).scores["both"].mean, Some(1.));
    labs[2].model.open("go");
    assert_eq!(labs[2].results(&spared.exits(0).json())[0].attempts, 1);
}

#[test]
fn even_the_shortest_run_removes_a_dead_owners_container() {
    let lab = Lab::new();
    let spec = json!({"dataset": [{"input": "Hello", "target": "x"}], "scorers": {"ok": {"type": "exact"}}});
    let run = lab.run(spec.clone(), &[]);
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap();
    // This process's id with another start time: an owner that died, and whose id was used again.
    let owner = format!("evalq.owner={}/{}/{}/0", boot.trim(), namespace.display(), std::process::id());
    docker(&["create", "--label", &owner, "--label", &format!("evalq.run={}", run.id), &test_image(), "true"]);

    lab.run(spec, &[]);
    until("the container is gone", || containers(&run).is_empty());
}
