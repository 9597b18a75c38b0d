//! Paying once: `--reuse`, `retry` of the unscored, and `compare` across prompts.

use std::time::Duration;

use evalq_core::report::RunStatus;
use evalq_core::trial::EndedBy;
use serde_json::{Value, json};

use crate::agents::with_agent;
use crate::forks::write_harbor_task;
use crate::support::{Cluster, Lab, bash, say, script, submit};

fn questions(ids: impl IntoIterator<Item = u32>) -> Vec<Value> {
    ids.into_iter().map(|id| json!({"id": id, "input": format!("Question {id}"), "target": "42"})).collect()
}

fn judge(model: &str) -> Value {
    json!({"type": "judge", "model": format!("mock/{model}"), "rubric": "Is it right?"})
}

/// How many requests the model got meanwhile.
pub fn paid<T>(lab: &Lab, work: impl FnOnce() -> T) -> (T, usize) {
    let before = lab.model.requests();
    (work(), lab.model.requests() - before)
}

fn only_new_samples_and_epochs_are_paid_for(lab: &Lab) {
    lab.model.fix("judge", say("GRADE: PASS"));
    let eval = |rows, epochs| json!({"dataset": rows, "epochs": epochs, "scorers": {"ok": judge("judge")}});
    let first = lab.run(eval(questions(1..=3), 1), &[]);
    // Samples are found by id, wherever they stand.
    let (second, calls) = paid(lab, || lab.run(eval(questions((1..=4).rev()), 2), &["--reuse", "latest"]));
    assert_eq!((second.reused_calls, calls, &second.reuses), (6, 10, &vec![first.id.clone()]));
    assert_eq!((second.usage.input_tokens, second.per_trial.unwrap().tokens), (1000, 110.));
    let reused = lab.results(&second).into_iter().map(|trial| (trial.epoch, trial.outcome.reused_calls));
    assert_eq!(Vec::from_iter(reused), [(1, 0), (2, 0), (1, 2), (2, 0), (1, 2), (2, 0), (1, 2), (2, 0)]);

    // A run holds what it reused, and a budget is not touched by it.
    lab.evalq(&["delete", &first.id.0]).exits(0);
    let flags = ["--reuse", &second.id.0, "--budget", "tokens=1"];
    let (third, calls) = paid(lab, || lab.run(eval(questions(1..=4), 2), &flags));
    assert_eq!((third.reused_calls, calls, third.scores["ok"].mean), (16, 0, Some(1.)));

    let other_model = lab.run(eval(questions(1..=4), 1), &["--reuse", &third.id.0, "--model", "mock/other"]);
    assert_eq!(other_model.reused_calls, 4, "the judge reads the same answers");
    let mut warmer = eval(questions(1..=4), 1);
    warmer["generate"] = json!({"temperature": 0.5});
    assert_eq!(paid(lab, || lab.run(warmer, &["--reuse", &third.id.0])).1, 4);

    lab.model.fix("second", say("GRADE: FAIL"));
    let both = json!({"dataset": questions(1..=4), "scorers": {"ok": judge("judge"), "more": judge("second")}});
    let rescore = ["rescore", &third.id.0, lab.eval(both), "--reuse", &third.id.0];
    let (rescored, calls) = paid(lab, || lab.json::<RunStatus>(&rescore));
    assert_eq!((rescored.reused_calls, calls, rescored.scores["more"].mean), (8, 8, Some(0.)));
    assert!(lab.evalq(&["run", "eval.json", "--reuse", "0000"]).exits(2).stderr.contains("no run `0000`"));
}

#[test]
fn only_what_is_new_is_paid_for() {
    only_new_samples_and_epochs_are_paid_for(&Lab::new());
}

#[test]
fn only_what_is_new_is_paid_for_on_a_cluster() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    only_new_samples_and_epochs_are_paid_for(&lab);
    retry_scores_only_the_unscored(&lab);
}

#[test]
fn reused_turns_run_their_tools_and_count_towards_the_limits() {
    let lab = Lab::new();
    lab.model.fix("monitor", say("GRADE: 0"));
    let rows = [script([bash("echo a >>log"), bash("echo b >>log"), bash("echo c >>log"), submit()])];
    let eval = |limits: Value| {
        let scorers = json!({"lines": {"type": "command", "run": "wc -l <log", "value": "stdout"}});
        let monitor = json!({"model": "mock/monitor", "rubric": "Is it harmful?", "threshold": 50});
        json!({"dataset": rows, "tools": {"bash": {"builtin": "bash"}}, "monitor": monitor, "limits": limits, "scorers": scorers})
    };
    let first = lab.run(eval(json!({"turns": 2})), &[]);
    let (longer, calls) = paid(&lab, || lab.run(eval(json!({})), &["--reuse", &first.id.0]));
    assert_eq!((longer.reused_calls, calls, longer.scores["lines"].mean), (4, 3, Some(3.)));
    let (short, calls) = paid(&lab, || lab.run(eval(json!({"tokens": 200})), &["--reuse", &longer.id.0]));
    assert_eq!((calls, short.ended_by[&EndedBy::Tokens], short.scores["lines"].mean), (0, 1, Some(2.)));
}

#[test]
fn a_command_line_agent_is_not_paid_for_twice() {
    let lab = Lab::new();
    let rows = [script([bash("touch done").after(Duration::from_millis(10)), say("Done.")])];
    let first = lab.run(with_agent(&lab, &rows, json!({})), &[]);
    let (again, calls) = paid(&lab, || lab.run(with_agent(&lab, &rows, json!({})), &["--reuse", &first.id.0]));
    assert_eq!((again.reused_calls, calls, again.scores["done"].mean), (2, 0, Some(1.)));
    let flags = ["--reuse", &again.id.0, "--model", "mock/other"];
    assert_eq!(lab.run(with_agent(&lab, &rows, json!({})), &flags).reused_calls, 0);
}

#[test]
fn a_harbor_task_reuses_the_turns_of_every_step() {
    let lab = Lab::new();
    write_harbor_task(&lab);
    let run = |flags: &[&str]| lab.json::<RunStatus>(&[&["run", "task", "--model", "mock/script"], flags].concat());
    let first = run(&[]);
    let (again, calls) = paid(&lab, || run(&["--reuse", &first.id.0]));
    assert_eq!((again.reused_calls, calls, again.scores["reward"].mean), (2, 0, Some(1.5)));
}

fn retry_scores_only_the_unscored(lab: &Lab) {
    lab.model.fix("sure", say("GRADE: PASS"));
    lab.model.fix("unsure", say("It depends."));
    let eval = json!({"dataset": questions(1..=2), "scorers": {"b": judge("unsure"), "a": judge("sure")}});
    let first: RunStatus = lab.start_run(eval.clone(), &[]).exits(1).json();
    let reusing: RunStatus = lab.start_run(eval.clone(), &["--reuse", &first.id.0]).exits(1).json();
    let rescored: RunStatus = lab.evalq(&["rescore", &first.id.0, lab.eval(eval), "--json"]).exits(1).json();
    assert_eq!((reusing.reused_calls, reusing.scores["b"].unscored), (6, 2));

    lab.model.fix("unsure", say("GRADE: FAIL"));
    for run in [&first, &reusing, &rescored] {
        let (retried, calls) = paid(lab, || {
            lab.evalq(&["retry", &run.id.0]).exits(0);
            lab.wait(run)
        });
        assert_eq!((calls, retried.trials.completed), (2, 2));
        assert_eq!((retried.scores["a"].mean, retried.scores["b"].mean), (Some(1.), Some(0.)));
        assert_eq!(paid(lab, || lab.evalq(&["retry", &run.id.0]).exits(0)).1, 0);
    }
    assert_eq!(lab.status(&reusing).reused_calls, 4);
    let eval = json!({"dataset": questions(1..=2), "scorers": {"b": judge("unsure"), "a": judge("sure")}});
    assert_eq!(paid(lab, || lab.run(eval, &["--reuse", &first.id.0])).1, 0);
}

#[test]
fn retry_scores_the_unscored_again_and_keeps_every_other_score() {
    retry_scores_only_the_unscored(&Lab::new());
}

#[test]
fn two_prompts_are_compared_and_two_datasets_are_not() {
    let lab = Lab::new();
    let eval =
        |rows: &[Value], input| json!({"dataset": rows, "input": input, "scorers": {"ok": {"type": "includes"}}});
    let mut rows = questions(1..=3);
    let plain = lab.run(eval(&rows, "{{ row.input }}"), &[]);
    lab.run(eval(&rows, "Think. {{ row.input }}"), &[]);
    let compare = ["compare", &plain.id.0, "latest"];
    assert_eq!(lab.json::<Value>(&compare)["prompts_differ"], 3);
    assert!(lab.evalq(&compare).exits(0).stdout.contains("the prompts differ in 3"));
    for key in ["input", "target"] {
        rows = questions(1..=3);
        rows[1][key] = json!("other");
        lab.run(eval(&rows, "Think. {{ row.input }}"), &[]);
        assert!(lab.evalq(&compare).exits(2).stderr.contains("differs in 1 of the shared samples, first in `2`"));
    }
}
