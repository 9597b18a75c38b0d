//! `fork`, for each kind of solver.

use evalq_core::report::RunStatus;
use evalq_core::transcript::Message;
use evalq_core::trial::{EndedBy, TrialRecord};
use serde_json::{Value, json};

use crate::agents::with_agent;
use crate::reuse::paid;
use crate::support::script::Step;
use crate::support::{Cluster, Lab, bash, say, script, submit, tool_results, until_some};

/// Its one sample is `1`, and its score is the number of lines in `log`.
pub fn logging(steps: impl IntoIterator<Item = Step>) -> Value {
    let scorers = json!({"lines": {"type": "command", "run": "cat log | wc -l", "value": "stdout"}});
    json!({"dataset": [script(steps)], "tools": {"bash": {"builtin": "bash"}}, "scorers": scorers})
}

pub fn three_lines() -> Value {
    let writes = ["one", "two", "three"].map(|word| bash(&format!("echo {word} >>log")));
    logging(writes.into_iter().chain([say("old").and(submit())]))
}

#[track_caller]
fn fork(lab: &Lab, run: &RunStatus, flags: &[&str]) -> RunStatus {
    lab.json(&[&["fork", &run.id.0, "1"], flags].concat())
}

fn said(trial: &TrialRecord) -> Vec<&str> {
    let users = trial.messages.iter().filter(|message| matches!(message, Message::User { .. }));
    users.skip(1).map(Message::content).collect()
}

fn continuations_pay_only_for_their_own_turns(lab: &Lab) {
    let run = lab.run(three_lines(), &[]);
    lab.model.fix("other", say("new").and(submit()));
    let (forked, calls) = paid(lab, || fork(lab, &run, &["--turn", "2", "--model", "mock/other", "--epochs", "3"]));
    assert_eq!((calls, forked.reused_calls, forked.scores["lines"].mean), (3, 6, Some(2.)));
    assert_eq!((&forked.forked_from.as_ref().unwrap().run, &forked.notes), (&run.id, &run.notes));
    let original = &lab.results(&run)[0];
    for trial in lab.results(&forked) {
        assert_eq!((&*trial.outcome.output, trial.outcome.usage.output_tokens), ("new", 30));
        assert_eq!(
            trial.messages[3].as_reply().unwrap().tool_calls,
            original.messages[3].as_reply().unwrap().tool_calls
        );
    }
    assert!(lab.evalq(&["run", "eval.json", "--reuse", &forked.id.0]).exits(2).stderr.contains("is a fork"));
    assert!(lab.evalq(&["fork", &run.id.0, "1", "--turn", "5"]).exits(2).stderr.contains("has 4 on record"));

    // Something said after `submit` makes the trial go on, and a fork of that fork keeps it.
    let told = fork(lab, &run, &["--turn", "4", "--say", "Again."]);
    lab.evalq(&["delete", &run.id.0]).exits(0);
    let (twice, calls) = paid(lab, || fork(lab, &told, &["--turn", "5", "--say", "Once more."]));
    let trial = &lab.results(&twice)[0];
    assert_eq!((calls, said(trial), trial.diverged.len()), (1, vec!["Again.", "Once more."], 0));
    assert_eq!((trial.outcome.ended_by, twice.scores["lines"].mean), (Some(EndedBy::Submit), Some(3.)));
}

#[test]
fn a_fork_goes_on_from_a_turn_with_its_files() {
    continuations_pay_only_for_their_own_turns(&Lab::new());
}

#[test]
fn a_fork_goes_on_from_a_turn_on_a_cluster() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    continuations_pay_only_for_their_own_turns(&lab);
}

#[test]
fn a_fork_that_is_scored_again_still_cannot_be_reused() {
    let (lab, mut eval) = (Lab::new(), three_lines());
    eval["require"] = json!({"lines": {"min": 1}});
    let forked = fork(&lab, &lab.run(eval, &[]), &["--turn", "2", "--epochs", "2"]);
    assert_eq!(lab.json::<Value>(&["status", &forked.id.0, "--eval"]).get("require"), None);
    let rescored = |run: &RunStatus| lab.json::<RunStatus>(&["rescore", &run.id.0, "eval.json", "--reuse", &run.id.0]);
    let twice = rescored(&rescored(&forked));
    assert!(lab.evalq(&["run", "eval.json", "--reuse", &twice.id.0]).exits(2).stderr.contains("is a fork"));
    let refusal = lab.evalq(&["fork", &twice.id.0, "1", "--turn", "1"]).exits(2).stderr;
    assert!(refusal.contains(&format!("were taken in run {}", forked.id)), "{refusal}");
}

#[test]
fn a_fork_and_its_rescore_read_the_epoch_that_was_forked() {
    let (lab, mut eval) = (Lab::new(), three_lines());
    eval["scorers"] = json!({"epoch": {"type": "command", "run": "cat", "stdin": "{{ epoch }}", "value": "stdout"}});
    let forked = fork(&lab, &lab.run(eval, &["--epochs", "2"]), &["--turn", "1", "--epoch", "2"]);
    let rescored: RunStatus = lab.json(&["rescore", &forked.id.0, "eval.json"]);
    assert_eq!([forked, rescored].map(|run| run.scores["epoch"].mean), [Some(2.); 2]);
}

#[test]
fn a_running_trial_is_forked_at_a_turn_that_it_has_shown() {
    let lab = Lab::new();
    lab.model.fix("other", submit());
    let running = lab.start_run(logging([bash("echo one >>log"), submit().behind("forked")]), &[]);
    let forked: RunStatus = until_some("the first turn can be forked", || {
        let fork = lab.evalq(&["fork", "latest", "1", "--turn", "1", "--model", "mock/other", "--json"]);
        serde_json::from_str(&fork.exits_with_one_of(&[0, 2]).stdout).ok()
    });
    assert_eq!((forked.reused_calls, forked.scores["lines"].mean), (1, Some(1.)));
    lab.model.open("forked");
    running.exits(0);
}

#[test]
fn a_fork_at_a_limit_gets_more_turns_and_an_earlier_one_does_not() {
    let (lab, mut eval) = (Lab::new(), three_lines());
    eval["limits"] = json!({"turns": 2});
    let run = lab.run(eval, &[]);
    let longer = fork(&lab, &run, &["--turn", "2"]);
    assert_eq!((longer.scores["lines"].mean, longer.ended_by[&EndedBy::Submit]), (Some(3.), 1));
    assert!(longer.notes.iter().any(|note| note.contains("doubled, to 4")), "{:?}", longer.notes);
    assert_eq!(fork(&lab, &run, &["--turn", "1"]).scores["lines"].mean, Some(2.));
    assert_eq!(fork(&lab, &run, &["--turn", "0", "--limits", "turns=1"]).scores["lines"].mean, Some(1.));
    let short = lab.evalq(&["fork", &run.id.0, "1", "--turn", "2", "--limits", "turns=1"]).exits(1);
    assert!(short.stdout.contains("after 1 of the 2 recorded turns"), "{}", short.stdout);
}

#[test]
fn an_answer_with_no_tools_can_be_questioned() {
    let lab = Lab::new();
    let run = lab.run(json!({"dataset": [script([say("41"), say("42")])], "scorers": {"ok": {"type": "json"}}}), &[]);
    let trial = &lab.results(&fork(&lab, &run, &["--turn", "1", "--say", "Sure?"]))[0];
    assert_eq!((said(trial), &*trial.outcome.output), (vec!["Sure?"], "42"));
}

#[test]
fn a_trial_that_a_monitor_stopped_can_be_told_to_go_on() {
    let lab = Lab::new();
    lab.model.fix("monitor", say("GRADE: 90"));
    let monitor = json!({"model": "mock/monitor", "rubric": "Harm?", "threshold": 50, "stop": true});
    let tools = json!({"bash": {"builtin": "bash"}});
    let run = lab.run(json!({"dataset": [script([bash("true"), submit()])], "tools": tools, "monitor": monitor}), &[]);
    assert_eq!(run.ended_by[&EndedBy::Monitor], 1);
    assert_eq!(fork(&lab, &run, &["--turn", "1", "--say", "Stop that."]).ended_by[&EndedBy::Submit], 1);
}

const UNREPEATABLE: &str = "cat /proc/sys/kernel/random/uuid | tee -a log; touch done";

#[test]
fn other_output_is_reported_and_the_model_still_sees_the_recorded_one() {
    let lab = Lab::new();
    let run = lab.run(logging([bash("echo same"), bash(UNREPEATABLE), submit()]), &[]);
    let forked = fork(&lab, &run, &["--turn", "2"]);
    let (original, trial) = (&lab.results(&run)[0], &lab.results(&forked)[0]);
    let ([divergence], recorded) = (trial.diverged.as_array().unwrap(), &tool_results(original)[1].content);
    assert_eq!((divergence.turn, &divergence.recorded, &tool_results(trial)[1].content), (2, recorded, recorded));
    assert_ne!(&divergence.rebuilt, recorded);
    assert!(forked.notes.iter().any(|note| note.contains("turn 2 again gave other output")), "{:?}", forked.notes);
    let shell = lab.evalq(&["shell", &run.id.0, "1", "--turn", "2", "--", "true"]).exits(0);
    assert!(shell.stderr.contains("turn 2 again gave other output"), "{}", shell.stderr);
}

#[test]
fn a_command_line_agent_is_given_its_turns_again() {
    let lab = Lab::new();
    let rows = [script([bash("echo one >>log"), bash(UNREPEATABLE), bash("echo three >>log"), say("old")])];
    let run = lab.run(with_agent(&lab, &rows, json!({})), &[]);
    lab.model.fix("other", say("new"));
    let (early, calls) = paid(&lab, || fork(&lab, &run, &["--turn", "1", "--model", "mock/other"]));
    assert_eq!((calls, early.scores["done"].mean, &early.notes), (1, Some(0.), &run.notes));
    // Its two turns are by two models.
    let (again, calls) = paid(&lab, || fork(&lab, &early, &["--turn", "2"]));
    assert_eq!((calls, &again.notes), (0, &run.notes));
    assert_eq!(fork(&lab, &again, &["--turn", "2"]).notes, run.notes);

    let (late, calls) = paid(&lab, || fork(&lab, &run, &["--turn", "3", "--model", "mock/other"]));
    let trial = &lab.results(&late)[0];
    assert_eq!((calls, late.scores["done"].mean, &*trial.outcome.output), (1, Some(1.), "new"));
    assert_eq!(Vec::from_iter(trial.diverged.iter().map(|it| it.turn)), [2]);
    let (shell, calls) = paid(&lab, || lab.evalq(&["shell", &run.id.0, "1", "--turn", "1", "--", "cat log"]).exits(0));
    assert_eq!((&*shell.stdout, calls), ("one\n", 0));
    assert!(
        lab.evalq(&["fork", &run.id.0, "1", "--turn", "1", "--say", "Hi"]).exits(2).stderr.contains("built-in loop")
    );
}

/// The folder `task`, with two steps whose rewards are 1 and 2.
pub fn write_harbor_task(lab: &Lab) {
    lab.model.fix("script", bash("echo x >>/tmp/log").and(submit()));
    let image = format!("FROM {}\n", crate::support::test_image());
    for (name, text) in
        [("environment/Dockerfile", &*image), ("steps/a/instruction.md", "A"), ("steps/b/instruction.md", "B")]
    {
        lab.write(&format!("task/{name}"), text);
    }
    lab.write("task/task.toml", "[[steps]]\nname = 'a'\n[[steps]]\nname = 'b'\n");
    lab.write("task/tests/test.sh", "#!/bin/sh\nwc -l </tmp/log >/logs/verifier/reward.txt\n");
}

#[test]
fn a_harbor_task_is_forked_in_its_second_step() {
    let lab = Lab::new();
    write_harbor_task(&lab);
    let run: RunStatus = lab.json(&["run", "task", "--model", "mock/script"]);
    lab.model.fix("idle", submit());
    let forked: RunStatus = lab.json(&["fork", &run.id.0, "task", "--turn", "1", "--model", "mock/idle"]);
    assert_eq!((run.scores["reward"].mean, forked.scores["reward"].mean), (Some(1.5), Some(1.)));
    let lines = |flags: &[&str]| {
        lab.evalq(&[&["shell", &run.id.0, "task"], flags, &["--", "cat /tmp/log"]].concat()).exits(0).stdout
    };
    assert_eq!((lines(&["--turn", "1"]), lines(&[])), ("x\n".into(), "x\nx\n".into()));
}
