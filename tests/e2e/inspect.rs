//! Inspect tasks, through the real library.

use std::process::Command;

use evalq_core::report::RunStatus;
use evalq_core::trial::{EndedBy, RunState, TrialState};
use serde_json::{Value, json};

use crate::support::script::Step;
use crate::support::{Cluster, Lab, Process, call, say, script, test_image, test_python, tool_results, until};

fn lab(settings: &str) -> Lab {
    let lab = Lab::with_settings(settings);
    lab.set_env("EVALQ_PYTHON", test_python());
    lab.write("tasks.py", include_str!("../../python/tests/inspect_tasks/tasks.py"));
    lab
}

fn write_rows<const N: usize>(lab: &Lab, rows: [(&str, Vec<Step>); N]) {
    let lines = rows.map(|(target, steps)| json!({"input": script(steps)["input"], "target": target}).to_string());
    lab.write("rows.jsonl", lines.join("\n"));
}

fn start(lab: &Lab, task: &str, flags: &[&str]) -> Process {
    lab.evalq(&[&["run", &format!("tasks.py@{task}"), "--model", "mock/script", "--json"], flags].concat())
}

fn submit(answer: &str) -> Step {
    call("submit", json!({"answer": answer}))
}

fn means(run: &RunStatus) -> Vec<(&str, f64)> {
    run.scores.iter().map(|(name, score)| (name.as_str(), score.mean.unwrap())).collect()
}

#[test]
fn a_quiz_is_scored_by_its_own_code_exported_as_inspect_would_and_rescored() {
    let (lab, role) = (lab(""), "--model-role=grader=mock/grader");
    lab.model.fix("script", say("ANSWER: A"));
    lab.model.fix("grader", say("C"));
    let run: RunStatus = start(&lab, "quiz", &[role, "--set", "least=3"]).exits(0).json();
    assert_eq!(means(&run), [("choice", 0.5), ("graded.agreed", 1.0), ("graded.sees_key", 0.0), ("weighed", 0.5)]);
    assert_eq!((run.metrics["weighed/max/grams"].value, run.usage.input_tokens), (Some(7.0), 1600));
    let trial = &lab.results(&run)[0];
    assert_eq!((trial.messages.len(), &*trial.outcome.output, trial.outcome.usage.input_tokens), (2, "ANSWER: A", 100));

    lab.evalq(&["export", &run.id.0, "--format", "inspect", "--output", "run.eval"]).exits(0);
    let mut read = Command::new(test_python());
    read.args(["-c", include_str!("../../python/tests/inspect_tasks/read_log.py")]).arg(lab.path("run.eval"));
    let log: Value = lab.start(&mut read).exits(0).json();
    assert_eq!(log["choices"], json!([[1, "I"], [2, "C"], [3, "I"], [4, "C"]]));
    assert_eq!((&log["task_args"], &log["steps"]), (&json!({"least": 3}), &json!(["multiple_choice"])));
    assert_eq!((&log["metrics"]["choice/max/accuracy"], &log["reductions"]), (&json!(0.5), &json!(6)));
    assert_eq!(log["tokens"], json!({"openai-api/mock/script": 800, "openai-api/mock/grader": 800}));
    assert_eq!(log["calls"], json!([null, "grader"]));

    // A scorer's exception errors the trial, and loses no answer.
    let rescore = |least| lab.evalq(&["rescore", &run.id.0, "tasks.py@quiz", role, "--set", least, "--json"]);
    let broken: RunStatus = rescore("least=0").exits(1).json();
    assert!(lab.results(&broken).iter().all(|it| it.outcome.error.as_ref().unwrap().contains("ZeroDivisionError")));
    lab.model.fix("grader", say("I"));
    let again: RunStatus = rescore("least=4").exits(0).json();
    assert_eq!(means(&again), [("choice", 0.5), ("graded.agreed", 0.0), ("graded.sees_key", 0.0), ("weighed", 0.25)]);
    assert_eq!((again.metrics["weighed/mean/grams"].value, again.usage.input_tokens), (Some(4.0), 800));
    assert!(lab.evalq(&["compare", &run.id.0, &again.id.0]).exits(0).stdout.contains("graded.agreed"));
}

#[test]
fn an_agent_has_its_files_services_store_and_inspects_own_tools() {
    let lab = lab("");
    let service = |command| json!({"image": test_image(), "command": command, "working_dir": "/srv"});
    let services = json!({"default": service("touch /tmp/started"), "other": service("python3 -m http.server 80")});
    let networks = json!({"default": {"internal": true}});
    lab.write("compose.yaml", json!({"services": services, "networks": networks}).to_string());
    let fetch = "import urllib.request as r; print(r.urlopen('http://other').status)";
    let steps = vec![
        bash("cat grown; ls /tmp/started"),
        call("tally", "{}").and(call("tally", "{}")),
        bash("sleep 60"),
        call("text_editor", json!({"command": "create", "path": "/srv/result", "file_text": "fig"})),
        call("bash_session", json!({"action": "type_submit", "input": format!("python3 -c \"{fetch}\"")})),
        submit("done"),
    ];
    write_rows(&lab, [("fig", steps)]);
    let run: RunStatus = start(&lab, "agent", &[]).exits(0).json();
    let trial = &lab.results(&run)[0];
    let shown = Vec::from_iter(tool_results(trial).iter().map(|result| result.content.as_str()));
    assert_eq!(shown[..3], ["pear/tmp/started\n", "1 plum", "2 plum"]);
    assert!(shown[3].contains("timed out") && shown[5].contains("200"), "{shown:?}");
    assert_eq!((means(&run), trial.outcome.ended_by), (vec![("left_behind", 1.0)], Some(EndedBy::Submit)));
}

/// Inspect's `bash` has another name for the parameter.
fn bash(command: &str) -> Step {
    call("bash", json!({"command": command}))
}

#[test]
fn a_dockerfile_is_built_without_the_users_keys_and_rescore_sees_the_files_as_the_agent_left_them() {
    let lab = lab("");
    lab.write("task/tasks.py", include_str!("../../python/tests/inspect_tasks/tasks.py"));
    let steps = "WORKDIR /app\nCOPY . .\nRUN test ! -e .env && cp site/.env built";
    lab.write("task/Dockerfile", format!("FROM {}\n{steps}\n", test_image()));
    lab.write("task/.env", "OPENAI_API_KEY=sk-of-the-user");
    lab.write("task/site/.env", "fig\n");
    write_rows(&lab, [("fig", vec![bash("cp built result"), submit("")]), ("fig", vec![submit("")])]);
    std::fs::rename(lab.path("rows.jsonl"), lab.path("task/rows.jsonl")).unwrap();
    let run: RunStatus = lab.json(&["run", "task/tasks.py@builder", "--model", "mock/script"]);
    let again: RunStatus = lab.json(&["rescore", &run.id.0, "task/tasks.py@builder"]);
    assert_eq!([means(&run), means(&again)], [[("left_behind", 0.5)]; 2]);
}

#[test]
fn a_fault_of_the_task_errors_its_own_trial_and_a_bad_key_pauses_the_run() {
    let lab = lab("");
    let fine = || vec![say("42").failing(401, "invalid_api_key")];
    write_rows(&lab, [("42", fine()), ("raise", fine()), ("exit", fine()), ("43", fine())]);
    let paused: RunStatus = start(&lab, "outcomes", &[]).exits(1).json();
    assert_eq!((paused.state, paused.trials.completed), (RunState::Paused, 0));
    lab.model.heal();
    let run: RunStatus = lab.evalq(&["resume", &paused.id.0, "--json"]).exits(1).json();
    let trials = lab.results(&run);
    let errors = Vec::from_iter(trials.iter().map(|trial| trial.outcome.error.as_deref().unwrap_or_default()));
    assert!(errors[1].contains("no such shelf") && errors[1].contains("tasks.py\", line"), "{errors:?}");
    assert!(errors[2].contains("exit status: 3"), "{errors:?}");
    assert_eq!([0, 3].map(|n| (trials[n].state, trials[n].attempts)), [(TrialState::Completed, 1); 2]);
    assert_eq!((means(&run), run.metrics["includes/accuracy"].value), (vec![("includes", 0.5)], Some(0.5)));
}

#[test]
fn a_scorer_that_calls_sys_exit_leaves_the_trials_output() {
    let lab = lab("");
    write_rows(&lab, [("42", vec![say("42")])]);
    for nested in ["nested=false", "nested=true"] {
        let run: RunStatus = start(&lab, "quitting", &["--set", nested]).exits(1).json();
        let trial = serde_json::to_value(&lab.results(&run)[0]).unwrap();
        assert!(trial["output"] == "42" && trial.to_string().contains("SystemExit(7)"), "{trial}");
    }
}

#[test]
fn limits_end_a_trial_which_is_then_scored() {
    let lab = lab("");
    let ending = |limit, step| {
        write_rows(&lab, [("42", vec![say("42").and(step)])]);
        let run: RunStatus = start(&lab, "limited", &["--set", limit]).exits(0).json();
        assert_eq!(means(&run), [("includes", 1.0)]);
        lab.results(&run)[0].outcome.ended_by
    };
    assert_eq!(ending("messages=6", bash("true")), Some(EndedBy::Turns));
    assert_eq!(ending("seconds=3", bash("sleep 600")), Some(EndedBy::Time));
}

#[test]
fn what_cannot_be_hosted_is_refused_before_any_call() {
    let lab = lab("");
    let refusal = |task, flags: &[&str]| start(&lab, task, flags).exits(2).stderr;
    assert!(refusal("unhosted", &["--set", "part=sandbox"]).contains("sandbox type `k8s`"));
    assert!(refusal("unhosted", &["--set", "part=choices"]).contains("`num_choices`"));
    assert!(refusal("quiz", &["--set", "most=1"]).contains("no argument `most`"));
    let source = json!({"task": "tasks.py@quiz", "arguments": {}, "roles": {}, "seed": 0});
    let task = json!({"source": source, "scores": [], "has_sandbox": false, "header": ""});
    let smuggled = lab.start_run(json!({"dataset": [{"input": "Hi"}], "inspect": task}), &[]).exits(2).stderr;
    assert!(smuggled.contains("evalq run task.py"), "{smuggled}");
    assert_eq!(lab.model.requests(), 0);
}

#[test]
fn a_cluster_runs_a_task_where_the_policy_allows_and_pays_no_call_twice() {
    let closed = lab("");
    write_rows(&closed, [("42", vec![say("42")])]);
    let _cluster = Cluster::new(&closed);
    assert!(start(&closed, "outcomes", &[]).exits(2).stderr.contains("python = \"host\""));

    let lab = lab("[policy]\npython = 'host'");
    write_rows(&lab, [("42", vec![bash("true"), submit("42").behind("end")])]);
    let cluster = Cluster::new(&lab);
    let (first, running) = (cluster.worker(&[]), start(&lab, "limited", &[]));
    until("the last turn is asked for", || lab.model.arrivals("end") == 1);
    first.signal(rustix::process::Signal::TERM);
    first.exits(0);
    lab.model.open("end");
    let _second = cluster.worker(&[]);
    let run: RunStatus = running.exits(0).json();
    assert_eq!((run.metrics["includes/accuracy"].value, lab.model.requests()), (Some(1.0), 3));
}

#[test]
fn samples_are_chosen_by_id_before_the_limit() {
    let (lab, role) = (lab(""), "--model-role=grader=mock/grader");
    lab.model.fix("grader", say("C"));
    let run = start(&lab, "quiz", &[role, "--sample", "[23]", "--skip", "2", "--limit", "1", "--epochs", "1"]);
    assert!(lab.results(&run.exits(0).json()).iter().map(|trial| &trial.sample_id).eq(["3"]));
    let refusal = start(&lab, "quiz", &[role, "--sample", "9"]).exits(2).stderr;
    assert!(refusal.contains("--sample `9` matches no sample; the ids are `"), "{refusal}");
}

#[test]
fn a_task_reuses_its_models_and_its_graders_replies() {
    let (lab, role) = (lab(""), "--model-role=grader=mock/grader");
    lab.model.fix("script", say("ANSWER: A"));
    lab.model.fix("grader", say("C"));
    let first: RunStatus = start(&lab, "quiz", &[role]).exits(0).json();
    let again: RunStatus = start(&lab, "quiz", &[role, "--reuse", &first.id.0]).exits(0).json();
    assert_eq!((again.reused_calls, lab.model.requests(), means(&again)), (16, 16, means(&first)));
}

#[test]
fn retry_runs_only_the_scorer_that_gave_no_value() {
    let (lab, role) = (lab(""), "--model-role=grader=mock/grader");
    lab.model.fix("script", say("C"));
    lab.model.fix("grader", say("Unsure"));
    let run: RunStatus = start(&lab, "twice_graded", &[role]).exits(1).json();
    lab.model.fix("script", say("I"));
    lab.model.fix("grader", say("I"));
    let run: RunStatus = lab.json(&["retry", &run.id.0]);
    assert_eq!((means(&run), lab.model.requests()), (vec![("asks", 1.0), ("asks1", 0.0)], 4));
}

#[test]
fn a_task_is_forked_and_opened_at_a_turn() {
    let lab = lab("");
    let write = |word: &str| call("bash", json!({"command": format!("echo {word} >>/tmp/log")}));
    write_rows(&lab, [("new", vec![write("one"), write("two"), submit("old")])]);
    let run: RunStatus = start(&lab, "writer", &[]).exits(0).json();
    lab.model.fix("other", submit("new"));
    let forked: RunStatus =
        lab.json(&["fork", &run.id.0, "1", "--turn", "2", "--model", "mock/other", "--epochs", "2"]);
    assert_eq!((means(&run), means(&forked)), (vec![("includes", 0.0)], vec![("includes", 1.0)]));
    assert_eq!((forked.reused_calls, &forked.notes), (4, &run.notes));
    let shell = lab.evalq(&["shell", &run.id.0, "1", "--turn", "1", "--", "cat /tmp/log"]).exits(0);
    assert_eq!((&*shell.stdout, lab.model.requests()), ("one\n", 5));
}
