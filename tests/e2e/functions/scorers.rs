//! What a function's result, exception, hang or crash does to a score.

use evalq_core::report::RunStatus;
use evalq_core::trial::Cause;
use serde_json::json;

use super::{cases, lab, lab_with, scorer, scores, values};
use crate::support::{bash, call, say, script, submit, tool_results};

#[test]
fn each_kind_of_result_has_its_score_and_an_exception_has_none() {
    let lab = lab(r#"
def refuse(): raise evalq.Unreadable("no box")
def score(trial):
    print("noise")
    return eval(trial.row["case"])
"#);
    let named = "{'value': 1, 'speed': 2, 'answer': 'x', 'explanation': 'why'}";
    let rows = cases(&["True", "0.25", named, "refuse()", "None", "float('nan')", "'1'", "1 / 0", "exit(0)"]);
    let run: RunStatus =
        lab.start_run(json!({"model": "replay/a", "dataset": rows, "scorers": scorer("score")}), &[]).exits(1).json();
    assert_eq!(values(&lab, &run), [Some(1.), Some(0.25), Some(1.), Some(0.), None, None, None, None, None]);
    let scores = scores(&lab, &run);
    assert_eq!((scores[0].answer.as_deref(), scores[2].answer.as_deref()), (Some("42"), Some("x")));
    assert_eq!((scores[3].cause, run.scores["ok"].unread), (Some(Cause::Unread), 1));
    assert_eq!(lab.results(&run)[2].outcome.scores["ok.speed"].value, Some(2.));
    let traceback = scores[7].explanation.as_deref().unwrap();
    assert!(traceback.starts_with("ZeroDivisionError") && traceback.contains("own.py\", line 7"), "{traceback}");
    assert!(!traceback.contains("_host"), "{traceback}");
}

#[test]
fn an_unreadable_answer_is_0_in_each_named_value_and_for_a_metric() {
    let lab = lab(r#"
def score(trial):
    if trial.row["case"] == "unreadable": raise evalq.Unreadable("no box")
    return {"value": 1, "recall": 1}
def recall(trials): return sum(trial.scores["ok.recall"] for trial in trials) / len(trials)
"#);
    let mut eval = json!({"model": "replay/a", "dataset": cases(&["unreadable", "fine"]), "scorers": scorer("score")});
    eval["metrics"] = json!({"recall": {"function": "own.py:recall"}});
    let run = lab.run(eval, &[]);
    assert_eq!((run.scores["ok.recall"].mean, run.metrics["recall"].value), (Some(0.5), Some(0.5)));
    lab.evalq(&["export", &run.id.0, "--output", "run.csv"]).exits(0);
    let table = std::fs::read_to_string(lab.path("run.csv")).unwrap();
    assert!(table.contains("completed\",0.0,0.0,") && table.contains("completed\",1.0,1.0,"), "{table}");
}

#[test]
fn a_plain_scorer_can_ask_judges_from_its_own_threads() {
    let lab = lab(r#"
from concurrent.futures import ThreadPoolExecutor
def score(trial):
    with ThreadPoolExecutor() as pool:
        return sum(pool.map(lambda question: trial.generate(question, model="mock/judge").text == "yes", "abc"))
"#);
    lab.model.fix("judge", say("yes"));
    let run = lab.run(json!({"model": "replay/a", "dataset": cases(&[""; 4]), "scorers": scorer("score")}), &[]);
    assert_eq!((values(&lab, &run), lab.model.requests()), (vec![Some(3.); 4], 12));
}

#[test]
fn a_hang_or_a_crash_costs_only_its_own_trial() {
    let lab = lab(r#"
def score(trial):
    case = trial.row["case"]
    if case == "crash": os._exit(9)
    while case == "hang" or (case == "hang on the answer" and trial.output == "42"): pass
    return True
"#);
    let mut rows = vec!["crash", "hang", "hang on the answer"];
    rows.extend(["fine"; 20]);
    let mut eval = json!({"model": "replay/a", "dataset": cases(&rows), "scorers": scorer("score")});
    eval["scorers"]["ok"]["timeout"] = json!(2);
    let run: RunStatus = lab.start_run(eval, &[]).exits(1).json();
    assert_eq!(values(&lab, &run), [[None, None, Some(0.)].as_slice(), &[Some(1.); 20]].concat());
    assert_eq!((run.scores["ok"].timed_out, run.trials.errored), (1, 0));
    assert!(lab.results(&run).iter().all(|trial| trial.attempts == 1));
}

#[test]
fn a_wait_for_a_host_or_a_model_is_not_charged_and_plain_code_can_use_signals() {
    let lab = lab(r#"
import signal
def slow(trial):
    signal.signal(signal.SIGALRM, lambda *_: None)
    time.sleep(0.2)
    return True
def judged(trial):
    return trial.generate("Well?", model="mock/judge").text == "yes"
def nested(trial):
    async def ask(): return await trial.generate("Well?", model="mock/judge")
    return asyncio.run(ask()).text == "yes"
"#);
    lab.model.fix("judge", say("yes").after(std::time::Duration::from_secs(3)));
    let function = |name| json!({"type": "python", "function": format!("own.py:{name}"), "timeout": 2});
    let scorers = json!({"slow": function("slow"), "judged": function("judged"), "nested": function("nested")});
    let run = lab.run(json!({"model": "replay/a", "dataset": cases(&[""; 30]), "scorers": scorers}), &[]);
    assert!(run.scores.values().all(|score| (score.mean, score.scored) == (Some(1.), 30)), "{run:#?}");
    assert_eq!(lab.model.requests(), 60);
}

#[test]
fn a_wait_for_cpu_is_not_charged() {
    // A second of work, on a quarter of a core.
    let lab = lab(r#"
import subprocess
def score(trial):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    others = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
    end = time.process_time() + 1
    while time.process_time() < end: pass
    for other in others: other.kill()
    return True
"#);
    let mut eval = json!({"model": "replay/a", "dataset": cases(&[""]), "scorers": scorer("score")});
    eval["scorers"]["ok"]["timeout"] = json!(3);
    assert_eq!(lab.run(eval, &[]).scores["ok"].mean, Some(1.));
}

#[test]
fn a_model_that_the_eval_does_not_name_counts_towards_a_cost_budget_or_is_refused() {
    let code = "async def score(trial): return bool(await trial.generate('Well?', model=trial.row['case']))";
    let lab = lab_with(
        "[prices.'mock/script']\ninput = 0.0\noutput = 0.0\n[prices.'mock/priced']\ninput = 1e6\noutput = 0.0",
        code,
    );
    let rows = ["mock/priced", "mock/other"].map(|model| json!({"input": script([say("42")])["input"], "case": model}));
    let eval = json!({"dataset": rows, "scorers": scorer("score"), "budget": {"cost": 1e6}});
    let run: RunStatus = lab.start_run(eval, &[]).exits(1).json();
    assert_eq!(values(&lab, &run), [Some(1.), None]);
    assert!(run.usage.cost.unwrap() >= 1. && run.problems[0].contains("no price for `mock/other`"), "{run:#?}");
}

#[test]
fn the_agent_is_not_shown_a_scorers_traceback() {
    let lab = lab("def score(trial): return {}['the secret'] if trial.interim else 1");
    let tools = json!({"check": {"builtin": "run_scorer", "feedback": true}});
    let rows = [script([call("check", json!({"name": "ok"})), submit()])];
    let trial = lab.trial(json!({"dataset": rows, "tools": tools, "scorers": scorer("score")}));
    assert!(tool_results(&trial)[0].content.contains(r#""feedback":"the scorer failed""#), "{trial:#?}");
}

#[test]
fn it_reads_the_agents_files_for_run_scorer_at_the_end_and_for_rescore() {
    let lab = lab(r#"
def score(trial):
    trial.store["calls"] = trial.store.get("calls", 0) + 1
    return {"value": int(trial.sandbox.read("count")), "calls": trial.store["calls"], "interim": trial.interim}
"#);
    let check = || call("check", json!({"name": "ok"}));
    let eval = json!({
        "dataset": [script([bash("echo 1 > count"), check(), check(), bash("echo 5 > count"), submit()])],
        "tools": {"bash": {"builtin": "bash"}, "check": {"builtin": "run_scorer", "default_max_calls": 1}},
        "scorers": scorer("score"),
    });
    let run = lab.run(eval, &[]);
    let trial = &lab.results(&run)[0];
    assert!(tool_results(trial)[1].content.contains(r#""value":1.0"#) && tool_results(trial)[2].error.is_some());
    let rescored: RunStatus = lab.json(&["rescore", &run.id.0, "eval.json"]);
    for run in [run, rescored] {
        assert_eq!(["ok", "ok.calls", "ok.interim"].map(|name| run.scores[name].mean), [Some(5.), Some(2.), Some(0.)]);
    }
}

#[test]
fn a_pause_in_scoring_does_not_lose_the_score_of_a_sandbox_with_processes() {
    let lab = lab("def score(trial): return int(trial.sandbox.read('count'))");
    let mut scorers = json!({"kind": {"type": "judge", "model": "mock/judge", "rubric": "Is it kind?"}});
    scorers["ok"] = scorer("score")["ok"].take();
    lab.model.fix("judge", say("GRADE: PASS").failing(401, "invalid_api_key"));
    let rows = [script([bash("echo 3 > count; sleep 1000 > /dev/null 2>&1 &"), submit()])];
    let eval = json!({"dataset": rows, "tools": {"bash": {"builtin": "bash"}}, "scorers": scorers});
    let paused: RunStatus = lab.start_run(eval, &[]).exits(1).json();
    lab.model.heal();
    assert_eq!(values(&lab, &lab.json(&["resume", &paused.id.0])), [Some(3.)]);
}
