//! The three outcomes: what is judged, what is the model's failure, and what evalq cannot tell.

use std::time::Duration;

use evalq_core::report::RunStatus;
use evalq_core::trial::{Cause, EndedBy, RunState, TrialState};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::script::Step;
use crate::support::{Cluster, Lab, bash, call, say, script, submit, tool_results, until, until_some};

fn aiming_at(target: &str, steps: impl IntoIterator<Item = Step>) -> Value {
    let mut row = script(steps);
    row["target"] = json!(target);
    row
}

fn questions(rows: impl IntoIterator<Item = Step>) -> Value {
    let rows = Vec::from_iter(rows.into_iter().map(|step| aiming_at("42", [step])));
    json!({"dataset": rows, "scorers": {"ok": {"type": "numeric"}}})
}

/// One agent for each command, scored by `scorer`.
fn agents(commands: &[&str], scorer: Value) -> Value {
    let rows = Vec::from_iter(commands.iter().map(|command| script([bash(command), submit()])));
    json!({"dataset": rows, "tools": {"bash": {"builtin": "bash"}}, "scorers": {"ok": scorer}})
}

fn command(run: &str) -> Value {
    json!({"type": "command", "run": run})
}

fn values(lab: &Lab, spec: Value, flags: &[&str]) -> Vec<Option<f64>> {
    let run: RunStatus = lab.start_run(spec, flags).answers().json();
    let values = Vec::from_iter(lab.results(&run).iter().map(|trial| trial.outcome.scores["ok"].value));
    assert_eq!(run.scores["ok"].unscored as usize, values.iter().filter(|value| value.is_none()).count());
    values
}

fn printed(lab: &Lab) -> String {
    lab.evalq(&["status", "latest"]).answers().stdout
}

#[test]
fn the_models_failures_are_counted_by_cause_with_what_to_change() {
    let lab = Lab::new();
    let mut spec = questions([say("42"), say("No idea."), say("Six sevens are").cut_off()]);
    spec["scorers"]["slow"] =
        json!({"type": "command", "stdin": "{{ output }}", "run": "grep 42 || sleep 99", "timeout": 2});
    let run = lab.run(spec, &[]);
    assert_eq!((run.ended_by[&EndedBy::Length], run.ended_by[&EndedBy::Reply]), (1, 2));
    assert_eq!((run.scores["ok"].scored, run.scores["ok"].unread, run.scores["slow"].timed_out), (3, 2, 2));
    let scores = Vec::from_iter(lab.results(&run).into_iter().map(|trial| trial.outcome.scores["ok"].clone()));
    assert_eq!((scores[0].answer.as_deref(), scores[1].cause), (Some("42"), Some(Cause::Unread)));
    let tools = json!({"bash": {"builtin": "bash"}});
    let text = printed(&lab);
    let submitted =
        lab.trial(json!({"dataset": [script([say("Six sevens are").cut_off(), submit()])], "tools": tools}));
    assert_eq!(submitted.outcome.ended_by, Some(EndedBy::Length));
    assert!(["generate.max_tokens", "could read no answer", "`timeout`"].iter().all(|it| text.contains(it)), "{text}");
}

#[test]
fn a_request_that_never_fitted_is_errored() {
    let lab = Lab::new();
    let run: RunStatus =
        lab.start_run(questions([say("").failing(400, "context_length_exceeded")]), &[]).exits(1).json();
    assert_eq!((run.trials.errored, run.scores["ok"].mean), (1, None));
    assert!(printed(&lab).contains("context_length_exceeded"));
}

#[test]
fn a_scorer_that_lacks_a_program_or_module_gives_no_score() {
    let lab = Lab::new();
    for run in [
        "absent-grader",
        "python3 -c 'import absent_module'",
        "absent-grader | tail",
        "./absent.sh",
        "python3 -c 'if absent'",
        "absent 2>/dev/null",
    ] {
        assert_eq!(values(&lab, agents(&["touch a", "true"], command(run)), &[]), [None, None], "{run}");
        assert!(["absent", "127"].iter().any(|word| printed(&lab).contains(word)));
    }
    // It stops early in a fresh sandbox, and for the agent that did nothing.
    let late = command("test -e answer && absent-grader");
    assert_eq!(values(&lab, agents(&["touch answer", "true"], late), &[]), [None, Some(0.0)]);
}

#[test]
fn what_only_one_row_needs_is_not_cleared_by_the_others() {
    let rows = ["pass", "import absent_module"].map(|test| json!({"input": "Go", "test": test}));
    let scorer = json!({"type": "command", "run": "python3 -", "stdin": "{{ row.test }}"});
    assert_eq!(values(&Lab::new(), json!({"dataset": rows, "scorers": {"ok": scorer}}), &[]), [Some(1.0), None]);
}

#[test]
fn a_pass_that_never_needed_a_module_does_not_clear_it() {
    let scorer =
        json!({"type": "command", "stdin": "{{ output }}", "run": "grep -qx 42 || python3 -c 'import absent_module'"});
    let spec = json!({"dataset": [script([say("42")]), script([say("6 * 7")])], "scorers": {"ok": scorer}});
    assert_eq!(values(&Lab::new(), spec, &["--concurrency", "1"]), [Some(1.0), None]);
}

#[test]
fn what_the_agent_failed_to_supply_is_its_own_failure() {
    let lab = Lab::new();
    let import = || command("python3 -c 'import solution; solution.right'");
    let (idle, wrong, right) = ("true", "touch solution.py", "echo right = 1 > solution.py");
    let one_by_one = ["--concurrency", "1"];
    assert_eq!(values(&lab, agents(&[idle, right, idle], import()), &one_by_one), [0.0, 1.0, 0.0].map(Some));
    assert_eq!(values(&lab, agents(&[idle, wrong], import()), &one_by_one), [Some(0.0); 2]);
    assert_eq!(values(&lab, agents(&[idle], import()), &[]), [None]);
    let mut declared = import();
    declared["agent_supplies"] = json!(["solution"]);
    assert_eq!(values(&lab, agents(&[idle], declared), &[]), [Some(0.0)]);
    let other_function = "echo g = 1 > solution.py";
    let from = command("python3 -c 'from solution import f'");
    assert_eq!(values(&lab, agents(&[idle, other_function], from), &one_by_one), [Some(0.0); 2]);
    assert_eq!(values(&lab, agents(&["touch run.sh"], command("./run.sh")), &[]), [Some(0.0)]);
    // A fresh sandbox lacks another name.
    assert_eq!(values(&lab, agents(&["echo import absent > solution.py"], import()), &[]), [Some(0.0)]);
}

#[test]
fn a_pending_score_keeps_each_of_its_values() {
    let lab = Lab::new();
    let mut scorer = command(r#"python3 -c 'import solution' && s=1 || s=0; echo "{\"score\": $s, \"style\": 0.5}""#);
    scorer["value"] = json!("json");
    let run = lab.run(agents(&["true", "touch solution.py"], scorer), &["--concurrency", "1"]);
    assert_eq!([run.scores["ok"].mean, run.scores["ok.style"].mean], [Some(0.5); 2]);
}

#[test]
fn pending_scores_are_settled_on_a_cluster_too() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&["--concurrency", "1"]);
    let spec = agents(&["true", "touch solution.py"], command("python3 -c 'import solution'"));
    assert_eq!(values(&lab, spec, &[]), [Some(0.0), Some(1.0)]);
}

#[test]
fn a_tool_that_lacks_its_own_program_errors_the_trial() {
    let lab = Lab::new();
    let tool = |run: &str| json!({"look": {"schema": {"type": "object"}, "run": run}});
    let rows = [script([call("look", json!({"cmd": "absent-program"})), submit()])];
    for broken in ["absent-helper", "python3 -c 'import absent_helper'"] {
        let run: RunStatus = lab.start_run(json!({"dataset": rows, "tools": tool(broken)}), &[]).exits(1).json();
        assert!(run.problems[0].contains("helper"), "{:?}", run.problems);
    }
    let trial = lab.trial(json!({"dataset": rows, "tools": tool("$EVALQ_ARG_cmd # absent-program")}));
    assert!(tool_results(&trial)[0].error.is_some());
}

fn pauses_for_one_error_and_goes_past_it(lab: &Lab) {
    let blocked = || say("42").failing(400, "unheard_of");
    let run: RunStatus = lab.start_run(questions((0..1000).map(|_| blocked())), &[]).exits(1).json();
    assert_eq!((run.state, run.trials.errored, run.trials.pending), (RunState::Paused, 0, 1000));
    assert!(run.reason.as_ref().unwrap().contains("unheard_of") && lab.model.requests() < 1000);
    lab.evalq(&["resume", &run.id.0]).answers();
    let run: RunStatus = lab.evalq(&["wait", &run.id.0, "--json"]).exits(1).json();
    assert_eq!((run.state, run.trials.errored), (RunState::Completed, 1000));
}

#[test]
fn an_error_that_every_sample_meets_pauses_the_run() {
    pauses_for_one_error_and_goes_past_it(&Lab::new());
}

#[test]
fn it_pauses_a_cluster_once_every_worker_meets_it() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let [_one, _another, mut dead] = [(); 3].map(|()| cluster.worker(&["--concurrency", "32"]));
    until("all three are listed", || lab.json::<Vec<Value>>(&["workers"]).len() == 3);
    dead.kill();
    pauses_for_one_error_and_goes_past_it(&lab);
}

#[test]
fn quick_errors_among_slow_replies_pause_nothing() {
    let lab = Lab::new();
    let step = |n| if n % 2 == 0 { say("").failing(400, "unheard_of") } else { say("42").behind("go") };
    let running = lab.start_run(questions((0..100).map(step)), &[]);
    until("the good samples wait", || lab.model.arrivals("go") == 50 && lab.model.requests() == 100);
    lab.model.open("go");
    let run: RunStatus = running.exits(1).json();
    assert_eq!((run.state, run.trials.errored, run.scores["ok"].mean), (RunState::Completed, 50, Some(1.0)));
}

#[test]
fn each_failed_attempt_leaves_its_reason() {
    let lab = Lab::new();
    let spec = json!({"dataset": [{"input": "Go"}], "sandbox": {"setup": "echo out of space; false"}});
    let [trial] = lab.results(&lab.start_run(spec, &[]).exits(1).json()).try_into().unwrap();
    assert_eq!((trial.state, trial.attempts, trial.failed_attempts.len()), (TrialState::Errored, 3, 3));
    assert!(trial.failed_attempts.iter().all(|why| why.contains("out of space")));
}

#[test]
fn a_throttled_run_says_what_it_waits_for_and_is_not_charged() {
    let lab = Lab::new();
    let running = lab.start_run(questions([say("42").failing(429, "rate_limit_exceeded")]), &[]);
    until("the model is asked", || lab.model.requests() > 0);
    let waiting =
        until_some("a wait shows", || lab.evalq(&["status", "latest", "--json"]).answers().json::<RunStatus>().waiting);
    assert!(waiting.contains("mock/script"), "{waiting}");
    lab.model.heal();
    let run: RunStatus = running.exits(0).json();
    assert!(run.waiting.is_none() && lab.results(&run)[0].outcome.waited > 0.3);
}

#[test]
fn time_in_which_evalq_was_stopped_is_not_charged() {
    let lab = Lab::new();
    let rows = [aiming_at("42", [bash("sleep 2").behind("go"), say("42").and(submit())])];
    let tools = json!({"bash": {"builtin": "bash", "timeout": 5}});
    let spec = json!({"dataset": rows, "tools": tools, "limits": {"time": 5}, "scorers": {"ok": {"type": "exact"}}});
    let running = lab.start_run(spec, &[]);
    until("the model is asked", || lab.model.arrivals("go") == 1);
    lab.model.open("go");
    // These sleeps are the fault that is injected, not a wait for something.
    std::thread::sleep(Duration::from_secs(1));
    running.signal(Signal::STOP);
    std::thread::sleep(Duration::from_secs(6));
    running.signal(Signal::CONT);
    let [trial] = lab.results(&running.exits(0).json()).try_into().unwrap();
    assert_eq!((trial.outcome.ended_by, &tool_results(&trial)[0].error), (Some(EndedBy::Submit), &None));
}

#[test]
fn an_answer_that_is_passed_to_submit_is_not_lost() {
    let lab = Lab::new();
    let passing = |answer: Value| call("submit", json!({"answer": answer}));
    let output = |submit: Value, steps: Vec<Step>| {
        let scorers = json!({"ok": {"type": "exact"}});
        let tools = json!({"bash": {"builtin": "bash"}});
        let spec = json!({"dataset": [aiming_at("42", steps)], "tools": tools, "submit": submit, "scorers": scorers});
        lab.trial(spec).outcome.output
    };
    let thinking = || say("Let me see.").and(bash("true"));
    assert_eq!(output(json!(true), vec![thinking(), passing(json!("41")), say("42").and(submit())]), "42");
    assert_eq!(output(json!(true), vec![thinking(), passing(json!("42"))]), "42");
    assert_eq!(output(json!({"answer": true}), vec![submit(), say("Done.").and(passing(json!(42)))]), "42");
    let spec = json!({"dataset": [aiming_at("42", [passing(json!("42"))])], "submit": {"answer": true}});
    assert_eq!(lab.trial(spec).outcome.output, "42");
}

#[test]
fn a_live_scorer_that_the_agent_could_read_is_not_offered_to_it() {
    let lab = Lab::new();
    for (key, value) in [("env", json!({"WANT": "{{ target }}"})), ("stdin", json!("{{ target }}"))] {
        let scorer = json!({"type": "command", "where": "live", "run": "true", key: value});
        let tools = json!({"run_scorer": {"builtin": "run_scorer"}});
        let file =
            lab.eval(json!({"dataset": [aiming_at("42", [submit()])], "tools": tools, "scorers": {"ok": scorer}}));
        assert!(lab.evalq(&["validate", file]).exits(2).stderr.contains(&format!("has `{key}`")));
    }
}
