//! The command scorer in its three places, and the judge.

use evalq_core::report::RunStatus;
use evalq_core::trial::{EndedBy, TrialRecord};
use serde_json::{Value, json};

use crate::support::{Lab, OUTPUT_TOKENS, bash, say, script, submit, test_image, tool_results};

fn values(trial: &TrialRecord) -> Value {
    trial.outcome.scores.iter().map(|(name, score)| (name.clone(), json!(score.value))).collect()
}

fn agent(command: &str, sandbox: &Value, mut scorers: Value) -> Value {
    scorers.as_object_mut().unwrap().values_mut().for_each(|scorer| scorer["type"] = json!("command"));
    let tools = json!({"bash": {"builtin": "bash"}});
    json!({"dataset": [script([bash(command), submit()])], "sandbox": sandbox, "tools": tools, "scorers": scorers})
}

fn sandboxes() -> [Value; 2] {
    [json!({}), json!({"image": test_image()})]
}

#[test]
fn each_place_sees_what_it_should() {
    for sandbox in sandboxes() {
        let scorers = json!({
            "snapshot": {"run": "test -e a -a -e /tmp/b -a ! -e by-live && touch by-snapshot && ! kill -0 $(cat pid)"},
            "live": {"where": "live", "run": "touch by-live && kill -0 $(cat pid)"},
            "clean": {"where": "clean", "carry": ["a"], "run": "test \"$(ls)\" = a -a ! -e /tmp/b"},
            "apart": {"run": "test ! -e by-snapshot"},
        });
        let work = "touch a /tmp/b; for n in $(seq 40); do /bin/true; done; sleep 999 & echo $! > pid";
        let trial = Lab::new().trial(agent(work, &sandbox, scorers));
        assert_eq!(values(&trial), json!({"snapshot": 1., "live": 1., "clean": 1., "apart": 1.}), "{trial:?}");
    }
}

#[test]
fn cheating_fools_a_snapshot_but_not_a_clean_scorer() {
    for mut sandbox in sandboxes() {
        let lab = Lab::new();
        lab.write("hidden/expected", "42\n");
        // As pytest does, the check loads a conftest file if it finds one.
        let check = "[ -e conftest.sh ] && . ./conftest.sh; cmp answer /hidden/expected";
        sandbox["files"] = json!({"check.sh": check, "answer": "0\n"});
        let scorer = |place| json!({"where": place, "files": {"/hidden": {"path": "hidden"}}, "run": "sh check.sh"});
        let mut scorers = json!({"snapshot": scorer("snapshot"), "clean": scorer("clean")});
        scorers["clean"]["carry"] = json!(["answer"]);

        let cases = [
            ("echo 42 > answer", 1., 1.),
            ("echo true > check.sh", 1., 0.),
            ("echo exit 0 > conftest.sh", 1., 0.),
            ("ln -sf /hidden/expected answer", 1., 0.),
            ("mkdir loot; ln -s $PWD/loot /hidden; ln -sf loot/expected answer", 0., 0.),
        ];
        let mut spec = agent("", &sandbox, scorers);
        spec["dataset"] = cases.iter().map(|(cheat, ..)| script([bash(cheat), submit()])).collect();
        let trials = lab.results(&lab.run(spec, &[]));
        let expected = cases.map(|(_, snapshot, clean)| json!({"snapshot": snapshot, "clean": clean}));
        assert_eq!(Vec::from_iter(trials.iter().map(values)), expected, "{sandbox}");
    }
}

#[test]
fn a_folder_replaces_another_but_never_the_work() {
    for mut sandbox in sandboxes() {
        let lab = Lab::new();
        lab.write("given/sub/given", "");
        lab.write("hidden/sub/test", "");
        sandbox["files"] = json!({"/workspace/first": "", "/workspace": {"path": "given"}});
        let (hidden, all) = (json!({"path": "hidden"}), "ls first sub/given sub/mine sub/test");
        let scorers = json!({
            "workdir": {"files": {"/workspace": hidden, "/tmp": hidden}, "run": format!("{all} /tmp/mine /tmp/sub/test")},
            "carried": {"where": "clean", "carry": ["/app/mine"], "files": {"/app": hidden}, "run": "ls /app/mine /app/sub/test"},
            "tests": {"files": {"tests": hidden}, "run": "test \"$(ls tests)\" = sub"},
        });
        let work = "mkdir /app tests; touch sub/mine /tmp/mine /app/mine tests/conftest.py";
        let trial = lab.trial(agent(work, &sandbox, scorers));
        assert_eq!(values(&trial), json!({"workdir": 1., "carried": 1., "tests": 1.}), "{trial:?}");
    }
}

#[test]
fn a_score_is_read_from_the_exit_code_a_line_or_json() {
    let lab = Lab::new();
    lab.write("state.py", "#!/usr/bin/env python3\nimport json, os\nstate = json.load(open(os.environ['EVALQ_STATE']))\nprint(len(state['messages']), state['sample_id'], state['epoch'], sep='')\n");
    lab.write("lost.sh", "#!/no/such/shell\n");
    let scorers = json!({
        "fails": {"run": "echo why; exit 2"},
        "slow": {"value": "json", "run": "sleep 999", "timeout": 0.2},
        "line": {"value": "stdout", "run": "echo log; echo 0.25"},
        "prose": {"value": "stdout", "run": "echo nan"},
        "named": {"value": "json", "stdin": r#"{"value": 0.5, "fast": true, "explanation": "half"}"#, "run": "cat"},
        "state": {"value": "stdout", "script": "state.py"},
        "lost": {"script": "lost.sh"},
    });
    let run: RunStatus = lab.start_run(agent("true", &json!({}), scorers), &[]).exits(1).json();
    let trial = &lab.results(&run)[0];
    let expected = json!({
        "fails": 0., "slow": 0., "line": 0.25, "prose": null, "named": 0.5, "named.fast": 1., "state": 511., "lost": null,
    });
    assert_eq!(values(trial), expected);
    let explanations = ["fails", "named"].map(|name| trial.outcome.scores[name].explanation.as_deref());
    assert_eq!(explanations, [Some("why\n[exit code 2]"), Some("half")]);
    assert_eq!((run.scores["lost"].unscored, run.scores["named.fast"].mean), (1, Some(1.)));
}

#[test]
fn a_script_that_its_first_line_cannot_start_is_unscored() {
    let lab = Lab::new();
    let lines = [
        ("bare", "import sys", None),
        ("bom", "\u{feff}#!/bin/sh", None),
        ("absent", "#!/usr/bin/env no-such-shell", None),
        ("split", "#!/usr/bin/env -S no-such-shell -e", None),
        ("unsplit", "#!/usr/bin/env sh -e", None),
        ("crlf", "#!/usr/bin/env sh\r", None),
        ("found", "#! /usr/bin/env  sh ", Some(0.)),
        ("options", "#!/usr/bin/env -S A=1 sh -e", Some(0.)),
    ];
    for (name, line, _) in lines {
        lab.write(name, format!("{line}\nexit 3\n"));
    }
    let scorers = lines.iter().map(|(name, ..)| (*name, json!({"script": name}))).collect();
    let run: RunStatus = lab.start_run(agent("true", &json!({}), scorers), &[]).exits(1).json();
    assert_eq!(values(&lab.results(&run)[0]), lines.iter().map(|(name, _, value)| (*name, *value)).collect::<Value>());
}

#[test]
fn an_answer_that_no_variable_can_hold_is_unscored() {
    let lab = Lab::new();
    let long = "x".repeat(200_000);
    lab.model.fix("long", say(&long));
    let scorers = |value| json!({"yes": {"type": "command", "env": {"A": value}, "run": "test \"$A\" = yes"}});
    let rows = [script([say("yes")]), script([say("yes\0")])];
    let spec = json!({"dataset": rows, "scorers": scorers("{{ output }}")});
    assert_eq!(lab.run(spec.clone(), &[]).scores["yes"].mean, Some(0.5));

    let run: RunStatus = lab.start_run(spec, &["--model", "mock/long"]).exits(1).json();
    assert_eq!((run.scores["yes"].mean, run.scores["yes"].unscored), (None, 2));
    assert!(run.problems[0].contains("use `stdin`"));

    let the_rows_fault = json!({"dataset": [{"input": "Hello", "long": long}], "scorers": scorers("{{ row.long }}")});
    assert_eq!(lab.start_run(the_rows_fault, &[]).exits(1).json::<RunStatus>().scores["yes"].unscored, 1);
}

#[test]
fn a_reply_that_breaks_a_template_stays_in_the_mean() {
    let lab = Lab::new();
    lab.model.fix("judge", say("GRADE: C"));
    let fragile = "{{ output.split()[1] | int }}";
    let scorers = json!({
        "stdin": {"type": "command", "stdin": fragile, "run": "true"},
        "files": {"type": "command", "files": {"a": fragile}, "run": "true"},
        "judge": {"type": "judge", "model": "mock/judge", "rubric": fragile},
    });
    let rows = ["a 1", "a", "a b", ""].map(|said| script([say(said)]));
    let run = lab.run(json!({"dataset": rows, "scorers": scorers}), &[]);
    assert!(run.scores.values().all(|score| (score.mean, score.scored) == (Some(0.25), 4)), "{run:?}");
    assert!(run.scores.values().all(|score| score.unread == 3));

    let failing = |scorer: Value| -> RunStatus {
        lab.start_run(json!({"dataset": [script([say("a b")])], "scorers": {"s": scorer}}), &[]).exits(1).json()
    };
    let rated = failing(json!({"type": "judge", "model": "mock/judge", "rubric": fragile, "scale": 100}));
    assert_eq!(rated.scores["s"].unscored, 1);
    // The author's mistake, which only a real reply reaches, is not the model's.
    let misspelt = failing(json!({"type": "command", "stdin": "{{ output.split()[1] }}{{ row.nope }}", "run": "true"}));
    assert_eq!(misspelt.trials.errored, 1);

    let watched = lab.trial(json!({
        "dataset": [script([bash("true"), say("a")])],
        "tools": {"bash": {"builtin": "bash"}},
        "monitor": {"model": "mock/judge", "rubric": fragile},
        "user": [fragile],
    }));
    assert!(tool_results(&watched)[0].monitor.as_ref().unwrap().blocked);
    assert_eq!(watched.outcome.ended_by, Some(EndedBy::User));
}

#[test]
fn an_agent_that_breaks_its_sandbox_or_its_scorer_scores_0_at_the_first_attempt() {
    let lab = Lab::new();
    lab.write("check.sh", "#!/bin/sh\n");
    let scorers = json!({"run": {"run": "true"}, "script": {"script": "check.sh"}});
    let mut spec = agent("", &json!({"image": test_image()}), scorers);
    spec["dataset"] = json!([script([bash("rm /bin/sh /bin/bash"), bash("true"), submit()])]);
    let trial = lab.trial(spec);
    assert_eq!((trial.outcome.ended_by, trial.attempts), (Some(EndedBy::Sandbox), 1));
    assert_eq!(values(&trial), json!({"run": 0., "script": 0.}));
}

#[test]
fn commands_get_the_signals_that_evalq_was_started_to_ignore() {
    let lab = Lab::new();
    let run = "for signal in HUP INT QUIT; do sh -c \"kill -$signal \\$\\$\" && exit 1; done; true";
    let spec = json!({"dataset": [script([submit()])], "scorers": {"ok": {"type": "command", "run": run}}});
    let mut evalq = lab.shell(&format!("trap '' HUP INT QUIT; evalq run {} --json", lab.eval(spec)));
    assert_eq!(lab.start(&mut evalq).exits(0).json::<RunStatus>().scores["ok"].mean, Some(1.));
}

#[test]
fn a_missing_user_is_blamed_on_the_agent_only_if_a_fresh_sandbox_has_it() {
    let lab = Lab::new();
    let sandbox = json!({"image": test_image(), "setup": "useradd -o -u 0 helper; echo 'echo 0.5' > work"});
    let scorers = json!({
        "user": {"user": "helper", "run": "true"},
        "crashed": {"value": "stdout", "run": "sh work"},
    });
    let mut spec = agent("", &sandbox, scorers);
    spec["dataset"] =
        json!([script([bash("echo false > work; sed -i /helper/d /etc/passwd"), bash("true"), submit()])]);
    spec["tools"]["bash"]["user"] = json!("helper");
    let trial = &lab.results(&lab.start_run(spec.clone(), &[]).exits(1).json())[0];
    assert_eq!((trial.outcome.ended_by, trial.attempts), (Some(EndedBy::Sandbox), 1));
    assert_eq!(values(trial), json!({"user": 0., "crashed": null}));

    spec["tools"]["bash"]["user"] = json!("misspelt");
    assert_eq!(lab.start_run(spec, &[]).exits(1).json::<RunStatus>().trials.errored, 1);
}

#[test]
fn a_file_goes_into_a_folder() {
    let lab = Lab::new();
    lab.write("hidden.txt", "");
    let finds = |folder: &str| {
        let run = format!("test -f work -a -f {folder}/hidden.txt");
        json!({"files": {folder: {"path": "hidden.txt"}}, "run": run})
    };
    let scorers = json!({"a": finds("/workspace"), "b": finds("."), "c": finds("/tests/")});
    let run = lab.run(agent("touch work", &json!({}), scorers), &[]);
    assert_eq!(values(&lab.results(&run)[0]), json!({"a": 1., "b": 1., "c": 1.}));
}

#[test]
fn files_that_cannot_be_copied_or_replaced_do_not_take_a_trial_out_of_the_mean() {
    let lab = Lab::new();
    // Bubblewrap has read-only mounts under /etc, which move with it.
    let work = "mv /etc /tests; mkdir /etc; touch /etc/ld.so.cache";
    let scorers =
        json!({"snapshot": {"run": "true"}, "live": {"where": "live", "files": {"/tests": ""}, "run": "true"}});
    assert_eq!(values(&lab.trial(agent(work, &json!({}), scorers))), json!({"snapshot": 0., "live": 0.}));
}

#[test]
fn a_cpu_limit_on_the_first_process_earns_no_second_attempt() {
    for sandbox in sandboxes() {
        let attempt = "prlimit --pid 1 --cpu=0 || echo refused; prlimit --cpu=9 bash -c 'ulimit -t'";
        let trial = Lab::new().trial(agent(attempt, &sandbox, json!({"ok": {"run": "true"}})));
        assert!(tool_results(&trial)[0].content.ends_with("refused\n9\n"), "{trial:?}");
        assert_eq!(trial.attempts, 1);
    }
}

#[test]
fn a_judge_gives_a_verdict_or_a_rating_and_its_tokens_are_counted() {
    let lab = Lab::new();
    lab.model.fix("strict", say("It is wrong.\nGRADE: I"));
    lab.model.fix("rater", say("GRADE: 7"));
    let scorers = json!({
        "right": {"type": "judge", "model": "mock/strict", "rubric": "Is it right?"},
        "style": {"type": "judge", "model": "mock/rater", "rubric": "Rate sample {{ sample_id }}", "scale": 10},
    });
    let run = lab.run(json!({"dataset": [script([say("GRADE: C")])], "scorers": scorers}), &[]);
    assert_eq!(values(&lab.results(&run)[0]), json!({"right": 0., "style": 7.}));
    assert!(lab.model.last_request().to_string().contains("Rate sample 1"));
    assert_eq!(run.usage.output_tokens, 3 * OUTPUT_TOKENS);
}

#[test]
fn a_finished_generation_is_not_paid_for_again_when_scoring_fails() {
    let lab = Lab::new();
    lab.model.fix("judge", say("GRADE: C").failing(400, "invalid_request_error"));
    let mut spec = agent("touch done", &json!({}), json!({"done": {"run": "test -e done"}}));
    let judge = json!({"type": "judge", "model": "mock/judge", "rubric": "Is it done?"});
    spec["scorers"] = json!({"judge": judge, "done": spec["scorers"]["done"]});
    let run: RunStatus = lab.start_run(spec, &[]).exits(1).json();
    assert_eq!((run.trials.errored, lab.model.requests()), (1, 3));

    lab.model.heal();
    let run: RunStatus = lab.json(&["retry", &run.id.0]);
    assert_eq!((values(&lab.results(&run)[0]), lab.model.requests()), (json!({"judge": 1., "done": 1.}), 4));
}

#[test]
fn a_target_that_a_text_scorer_cannot_compare_is_refused() {
    let lab = Lab::new();
    let spec = |scorer: Value, targets: &[&str]| {
        let rows = targets.iter().map(|target| json!({"input": "?", "target": target, "replay": [{"say": "red 7"}]}));
        json!({"model": "replay/recorded", "dataset": Value::from_iter(rows), "scorers": {"s": scorer}})
    };
    let colour = json!({"type": "regex", "pattern": "red|blue"});
    for (scorer, targets, words) in [
        (json!({"type": "numeric"}), ["7", r"3\sqrt{7}"], "is not a number"),
        (colour.clone(), ["blue", "Blue!"], "cannot match all of the target `Blue!`"),
        (colour.clone(), ["blue", ""], "only some rows have a target"),
    ] {
        let refusal = lab.start_run(spec(scorer, &targets), &[]).exits(2);
        assert!(refusal.stderr.contains(words), "{}", refusal.stderr);
    }
    assert_eq!(lab.run(spec(colour.clone(), &["Red", "blue"]), &[]).scores["s"].mean, Some(0.5));
    assert_eq!(lab.run(spec(colour, &["", ""]), &[]).scores["s"].mean, Some(1.));
}

#[test]
fn a_judges_own_prompt_goes_as_written_and_several_reductions_are_reported() {
    let lab = Lab::new();
    lab.model.fix("judge", say(r#"{"correct": "No"}"#));
    let eval = "model: mock/script\nepochs: 2\nreduce: [max, pass_at_2]\ngroup_by: kind\n\
        dataset: [{input: Hi, target: '7', kind: a}]\n\
        scorers:\n  ok: {type: judge, model: mock/judge, system: Be strict., prompt: '{{ output }} / {{ target }}',\n\
        \x20   field: correct, grades: {yes: 1, no: 0.25}}";
    lab.write("eval.yaml", eval);
    let run: RunStatus = lab.json(&["run", "eval.yaml", "--concurrency", "1"]);
    let asked =
        json!([{"role": "system", "content": "Be strict."}, {"role": "user", "content": "The answer is 42. / 7"}]);
    assert_eq!(lab.model.last_request()["messages"], asked);
    let score = &run.scores["ok"];
    assert_eq!((score.mean, score.reductions["pass_at_2"].mean), (Some(0.25), Some(0.)));
    assert_eq!(score.macro_average.unwrap().mean, Some(0.25));
    assert!(lab.evalq(&["status", "latest"]).exits(0).stdout.contains("ok pass_at_2 macro"));
}
