//! Functions in place of the built-in loop, and the store across hosts and restarts.

use evalq_core::report::RunStatus;
use evalq_core::trial::EndedBy;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{cases, lab, scorer, values};
use crate::support::{Cluster, Lab, call, say, script, submit, until};

const CODE: &str = r#"
def note(trial, word: str): trial.store.setdefault("words", []).append(word)
def words(trial): return len(trial.store.get("words", [])) + 10 * trial.store.get("seen", 0)

def loop(trial):
    while True:
        reply = trial.generate()
        if not reply.tool_calls: trial.say("Go on.")
        trial.run_tools()
        trial.store["seen"] = len(trial.store.get("words", []))

async def vote(trial):
    replies = await asyncio.gather(*[trial.generate(trial.input, temperature=1) for _ in range(3)])
    await trial.generate("And you?", model="mock/other")
    if trial.row["case"] == "crash": os._exit(3)
    return "+".join(reply.text for reply in replies)
async def abstain(trial):
    case = trial.row["case"]
    if case == "edits":
        trial.messages.append({"role": "user", "content": "Be brief."})
        await trial.generate()
    await trial.generate("Go")
    assert await trial.score("ok") == {"ok": 1}
    if case == "sets": trial.output = ""
    if case == "returns": return ""
def answered(trial): return trial.output == "42"
def three(trial): return trial.output.count("+") == 2
"#;

#[test]
fn a_plain_solver_takes_turns_and_shares_the_store_until_submit_or_a_limit() {
    let lab = lab(CODE);
    let note = || call("note", json!({"word": "a"}));
    let eval = json!({
        "dataset": [script([say("Hm."), note(), say("Done.").and(submit())]), script([note()])],
        "solver": {"function": "own.py:loop"},
        "tools": {"note": {"function": "own.py:note"}},
        "limits": {"turns": 4},
        "scorers": scorer("words"),
    });
    let run = lab.run(eval, &[]);
    let trials = lab.results(&run);
    assert_eq!(values(&lab, &run), [Some(11.), Some(44.)]);
    assert_eq!([0, 1].map(|n| trials[n].outcome.ended_by), [Some(EndedBy::Submit), Some(EndedBy::Turns)]);
    assert_eq!((trials[0].messages[2].content(), trials[0].outcome.output.as_str()), ("Go on.", "Done."));
}

#[test]
fn a_solvers_empty_output_stands_and_an_edit_of_its_messages_is_an_error() {
    let lab = lab(CODE);
    let eval = json!({
        "model": "replay/recorded",
        "dataset": cases(&["silent", "sets", "returns", "edits"]),
        "solver": {"function": "own.py:abstain"},
        "scorers": scorer("answered"),
    });
    let run: RunStatus = lab.start_run(eval, &[]).exits(1).json();
    assert_eq!(values(&lab, &run), [Some(1.), Some(0.), Some(0.), None]);
    assert!(run.problems[0].contains("`trial.messages` was changed"), "{run:#?}");
}

#[test]
fn a_solver_that_kills_its_host_is_errored_and_no_call_is_paid_twice() {
    let lab = lab(CODE);
    let mut rows = vec!["fine"; 30];
    rows[5] = "crash";
    let solver = json!({"function": "own.py:vote"});
    // The other model's call is no turn.
    let eval = json!({"dataset": cases(&rows), "solver": solver, "scorers": scorer("three"), "limits": {"turns": 3}});
    let run: RunStatus = lab.start_run(eval, &[]).exits(1).json();
    assert_eq!((run.trials.errored, run.scores["ok"].scored, run.scores["ok"].mean), (1, 29, Some(1.)));
    assert!(run.problems[0].contains("own.py:vote"), "{run:#?}");
    assert!(lab.results(&run).iter().all(|trial| trial.attempts == 1));
    assert_eq!(lab.model.requests(), 30 * 4);
}

fn stopped_at_the_third_turn_and_resumed(lab: &Lab, eval: Value) -> RunStatus {
    let process = lab.start_run(eval, &[]);
    until("the third turn", || lab.model.arrivals("third") == 1);
    process.signal(Signal::TERM);
    process.exits(1);
    lab.model.open("third");
    lab.json(&["resume", "latest"])
}

#[test]
fn a_solver_that_starts_again_is_answered_from_its_log() {
    let lab = lab(CODE);
    let note = || call("note", json!({"word": "a"}));
    let eval = json!({
        "dataset": [script([note(), note(), submit().behind("third")])],
        "solver": {"function": "own.py:loop"},
        "tools": {"note": {"function": "own.py:note"}},
        "scorers": scorer("words"),
    });
    let run = stopped_at_the_third_turn_and_resumed(&lab, eval);
    assert_eq!((run.scores["ok"].mean, lab.model.repeats()), (Some(22.), 1));
}

#[test]
fn the_store_outlasts_the_process() {
    let lab = lab(CODE);
    let note = || call("note", json!({"word": "a"}));
    let rows = [script([note(), note(), note().behind("third"), submit()])];
    let eval = json!({"dataset": rows, "tools": {"note": {"function": "own.py:note"}}, "scorers": scorer("words")});
    let run = stopped_at_the_third_turn_and_resumed(&lab, eval);
    assert_eq!((run.scores["ok"].mean, lab.model.repeats()), (Some(3.), 1));
}

#[test]
fn rescore_keeps_the_sandbox_that_a_solver_worked_in_until_its_files_expire() {
    let lab = lab("def solve(trial): trial.sandbox.write('answer', '1')\ndef idle(trial): pass");
    let mut cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    let mut eval = json!({"dataset": cases(&["a"]), "solver": {"function": "own.py:solve"}});
    eval["sandbox"] = json!({"env": {"SCALE": "7"}});
    let run = lab.run(eval.clone(), &[]);
    eval["solver"]["function"] = json!("own.py:idle");
    let without_sandbox = lab.run(eval.clone(), &[]);
    eval["sandbox"] = json!({"env": {"SCALE": "2"}, "files": {"answer": "1"}});
    eval["scorers"] = json!({"ok": {"type": "command", "run": "echo $((SCALE * $(cat answer)))", "value": "stdout"}});
    let rescore = ["rescore", &run.id.0, lab.eval(eval)];
    assert_eq!(values(&lab, &lab.json(&rescore)), [Some(7.)]);

    lab.set_env("EVALQ_KEEP_FILES_DAYS", 1);
    cluster.sql("UPDATE runs SET finished_at = 1");
    cluster.restart_coordinator();
    until("the files expire", || cluster.sql("SELECT sum(keeps_files) FROM runs") == "0");
    assert!(lab.evalq(&rescore).exits(2).stderr.contains("keep_files_days"));
    assert_eq!(values(&lab, &lab.json(&["rescore", &without_sandbox.id.0, rescore[2]])), [Some(2.)]);
}
