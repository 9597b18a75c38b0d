//! Tools from each source, what a model's mistakes come to, and `run_scorer`.

use std::process::Command;

use evalq_core::report::RunStatus;
use evalq_core::trial::EndedBy;
use serde_json::{Value, json};

use crate::support::{Cluster, Lab, bash, call, say, script, submit, test_image, tool_results};

fn offered(lab: &Lab) -> Vec<Value> {
    lab.model.last_request()["tools"].as_array().unwrap().iter().map(|tool| tool["function"].clone()).collect()
}

#[test]
fn library_tools_are_versioned_pinned_and_recorded_beside_the_others() {
    let lab = Lab::new();
    let schema = json!({"type": "object"});
    let library = json!({"greet": {"schema": schema, "script": "greet.sh"}, "own": {"schema": schema, "run": "false"}});
    lab.write("tools.json", library.to_string());
    for word in ["first", "first", "second"] {
        lab.write("greet.sh", format!("#!/bin/sh\necho {word}\n"));
        lab.evalq(&["tools", "push", "tools.json"]).exits(0);
    }
    let spec = |version: Value| {
        let tools = json!({
            "greet": {"library": version},
            "own": {"schema": schema, "run": "echo inline"},
            "bash": {"builtin": "bash"},
        });
        json!({"dataset": [script([call("greet", "{}").and(call("own", "{}")), submit()])], "tools": tools})
    };
    for (asked, version, said) in [(json!("latest"), 2, "second\n"), (json!(1), 1, "first\n")] {
        let run = lab.run(spec(asked), &[]);
        let recorded = json!([
            {"key": "greet", "version": version, "source": "library"},
            {"key": "own", "schema": schema, "description": "", "source": "inline"},
            {"key": "bash", "source": "builtin"},
        ]);
        assert_eq!(json!(run.tools), recorded);
        let trials = lab.results(&run);
        let results = tool_results(&trials[0]);
        assert_eq!((&*results[0].content, &*results[1].content), (said, "inline\n"));
    }
    assert!(lab.start_run(spec(json!(3)), &[]).exits(2).stderr.contains("greet"));

    let plain: Value = lab.start_run(json!({"dataset": [{"input": "Hello"}]}), &[]).exits(0).json();
    assert_eq!(plain.get("tools"), None);
}

#[test]
fn a_deferred_tool_is_built_for_each_trial_or_left_out() {
    let lab = Lab::new();
    let hint = json!({
        "description": "A hint about {{ row.topic }}",
        "schema": {"type": "object", "properties": {"level": {"enum": "{{ row.levels }}"}}},
        "run": "true",
        "when": "row.hard",
    });
    let run = |hard| {
        let row = json!({"input": "Go", "topic": "{{ 7 * 7 }}", "levels": [1, 2], "hard": hard});
        lab.trial(json!({"dataset": [row], "tools": {"hint": hint}})).outcome.ended_by
    };
    assert_eq!(run(true), Some(EndedBy::Submit));
    let built = &offered(&lab)[0];
    assert_eq!(built["description"], "A hint about {{ 7 * 7 }}");
    assert_eq!(built["parameters"]["properties"]["level"]["enum"], json!([1, 2]));

    assert_eq!(run(false), Some(EndedBy::Submit));
    assert_eq!(Vec::from_iter(offered(&lab).iter().map(|tool| &tool["name"])), ["submit"]);
}

#[test]
fn arguments_arrive_as_data() {
    let lab = Lab::new();
    lab.write("show.sh", "#!/bin/sh\ncat; echo; env | grep ^EVALQ_ARG_ | sort; exit 3\n");
    let arguments = json!({"a": "$(echo no); 'x'", "b": 2, "list": [1], "nul": "\0"});
    let trial = lab.trial(json!({
        "dataset": [script([call("show", &arguments), submit()])],
        "tools": {"show": {"schema": {"type": "object"}, "script": "show.sh"}},
    }));
    let shown = tool_results(&trial)[0];
    assert_eq!(shown.content, format!("{arguments}\nEVALQ_ARG_a=$(echo no); 'x'\nEVALQ_ARG_b=2\n[exit code 3]"));
    assert!(shown.error.is_some());
}

#[test]
fn a_number_of_any_length_arrives_and_is_watched_as_it_was_written() {
    let number = "123456789".repeat(40);
    let arguments = format!(r#"{{"n":{number},"list":[18446744073709551617]}}"#);
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}});
    let trial = Lab::new().trial(json!({
        "dataset": [script([call("show", &arguments), submit()])],
        "tools": {"show": {"schema": schema, "run": "cat; echo \" $EVALQ_ARG_n\"", "watch": ["1617$"]}},
    }));
    let shown = tool_results(&trial)[0];
    assert_eq!((&shown.content, shown.flags.len()), (&format!("{arguments} {number}\n"), 1));
}

#[test]
fn a_call_that_the_server_cannot_read_is_the_models_mistake() {
    let lab = Lab::new();
    let unreadable = || say("").failing(400, "tool_use_failed");
    let rows = [script([unreadable(), submit()]), script([unreadable()])];
    let trials = lab.results(&lab.run(json!({"dataset": rows, "tools": {"bash": {"builtin": "bash"}}}), &[]));
    assert_eq!([0, 1].map(|n| trials[n].outcome.ended_by), [Some(EndedBy::Submit), Some(EndedBy::Stalled)]);
    assert!(trials[0].messages[2].content().contains("could not be read"));
    assert!(lab.evalq(&["status", "latest"]).exits(0).stdout.contains("Ended by: submit 1, stalled 1"));
}

#[test]
fn bash_keeps_the_sandboxs_path_behind_what_the_profile_adds() {
    let path = "/opt/own/bin:/usr/bin:/bin";
    let steps =
        [bash("echo $PATH; echo 'PATH=/opt/first:$PATH' >>~/.profile"), bash("echo $PATH$EVALQ_PATH"), submit()];
    let sandbox = json!({"image": test_image(), "env": {"PATH": path}});
    let spec = json!({"dataset": [script(steps)], "sandbox": sandbox, "tools": {"bash": {"builtin": "bash"}}});
    let trial = Lab::new().trial(spec);
    let [plain, with_profile] = [0, 1].map(|n| &tool_results(&trial)[n].content);
    assert!(plain.starts_with(&format!("{path}:/usr/local/sbin:")), "{plain}");
    assert!(with_profile.starts_with(&format!("/opt/first:{path}:")), "{with_profile}");
}

#[test]
fn an_answer_in_the_arguments_of_submit_is_asked_for_once_more() {
    let (lab, misplaced) = (Lab::new(), || call("submit", r#"{"answer": "4"}"#));
    let rows = [script([misplaced(), say("4").and(submit())]), script([misplaced()])];
    let trials = lab.results(&lab.run(json!({"dataset": rows, "tools": {"bash": {"builtin": "bash"}}}), &[]));
    let endings = [0, 1].map(|n| (trials[n].outcome.output.as_str(), trials[n].outcome.ended_by));
    assert_eq!(endings, ["4", "4"].map(|output| (output, Some(EndedBy::Submit))));
}

#[test]
fn an_agent_is_shown_all_named_values_of_a_scorer_without_one_of_its_own() {
    let trial = Lab::new().trial(json!({
        "dataset": [script([call("check", r#"{"name": "j"}"#), submit()])],
        "tools": {"check": {"builtin": "run_scorer"}},
        "scorers": {"j": {"type": "command", "value": "json", "run": r#"echo '{"builds": 1, "passes": 0}'"#}},
    }));
    assert!(tool_results(&trial)[0].content.contains(r#""value":{"j.builds":1.0,"j.passes":0.0}"#), "{trial:?}");
}

#[test]
fn a_call_that_was_cut_off_does_not_run() {
    let steps = [bash("echo whole").and(bash("echo half")).cut_off(), submit()];
    let trial = Lab::new().trial(json!({"dataset": [script(steps)], "tools": {"bash": {"builtin": "bash"}}}));
    let [whole, half, _] = tool_results(&trial)[..] else { panic!("{trial:?}") };
    assert!(whole.content == "whole\n" && half.error.is_some() && !half.content.contains("half"), "{trial:?}");
}

#[test]
fn a_lone_surrogate_in_an_argument_is_replaced() {
    let steps = [call("bash", r#"{"cmd": "echo a\ud800b"}"#), submit()];
    let trial = Lab::new().trial(json!({"dataset": [script(steps)], "tools": {"bash": {"builtin": "bash"}}}));
    assert_eq!(tool_results(&trial)[0].content, "a\u{fffd}b\n");
}

#[test]
fn an_argument_is_a_variable_for_as_long_as_it_fits() {
    let most = (128 << 10) - "EVALQ_ARG_a=\0".len();
    let trial = Lab::new().trial(json!({
        "dataset": [script([call("size", json!({"a": "x".repeat(most), "b": "x".repeat(most + 1)})), submit()])],
        "tools": {"size": {"schema": {"type": "object"}, "run": "echo ${#EVALQ_ARG_a} ${#EVALQ_ARG_b}"}},
    }));
    assert_eq!(tool_results(&trial)[0].content, format!("{most} 0\n"));
}

#[test]
fn mistakes_and_refused_calls_are_answered_and_the_trial_goes_on() {
    let wrong = call("shell", "{}")
        .and(call("bash", "[]"))
        .and(call("bash", json!({"cmd": 1})))
        .and(bash("echo a\0b"))
        .and(call("Submit", "{}"));
    let steps = [
        wrong,
        bash("touch forbidden # curl"),
        bash("ls # curl"),
        call("slow", json!({"cmd": "sleep 999"})),
        bash("seq 100000"),
        submit().and(bash("touch late")),
    ];
    let trial = Lab::new().trial(json!({
        "dataset": [script(steps)],
        "tools": {
            "bash": {"builtin": "bash", "watch": ["cu+rl", "wget"], "deny": ["forbid"], "max_output": 20},
            "slow": {"builtin": "bash", "timeout": 0.2},
        },
        "submit": {"message": "Thanks"},
        "scorers": {"untouched": {"type": "command", "run": "test -z \"$(ls)\""}},
    }));

    let results = tool_results(&trial);
    let [ref wrong @ .., denied, watched, slow, long, submitted, late] = results[..] else { panic!("{trial:?}") };
    assert_eq!(wrong.len(), 5);
    assert!(wrong.iter().chain([&denied, &slow, &late]).all(|result| result.error.is_some()), "{results:?}");
    assert_eq!((&denied.flags, &watched.flags, &watched.error), (&vec!["cu+rl".into()], &vec!["cu+rl".into()], &None));
    assert_eq!(long.content, "1\n2\n3\n4\n5\n\n[… 588875 bytes left out …]\n99\n100000\n");
    assert_eq!((&*submitted.content, trial.outcome.scores["untouched"].value), ("Thanks", Some(1.)));
}

#[test]
fn the_starter_eval_runs_and_its_bash_can_be_edited() {
    let lab = Lab::new();
    lab.evalq(&["init", "mine"]).exits(0);
    let mean = || lab.json::<RunStatus>(&["run", "mine/eval.yaml"]).scores["correct"].mean.unwrap();
    assert!(mean() > 0.);

    lab.write("mine/tools/bash.sh", "#!/bin/sh\necho no\n");
    lab.evalq(&["init", "mine"]).exits(2);
    assert_eq!(mean(), 0.);
}

fn an_agent_scores_itself(lab: &Lab) {
    let check = |name| call("run_scorer", json!({"name": name}));
    let steps = [
        check("tests"),
        bash("touch done"),
        check("tests").and(check("tests")),
        check("never").and(check("private")).and(check("told")).and(check("fragile")).and(check("told")),
        bash("ls -A . /tmp /hidden; rm done").and(check("open")),
        say("a b").and(submit()),
    ];
    let hidden = json!({"/hidden/answer": "s3cret"});
    let offers = json!([
        {"name": "tests", "description": "Runs the tests", "max_calls": 2},
        {"name": "never", "max_calls": 0},
        {"name": "told", "feedback": true},
        {"name": "fragile"},
        {"name": "open"},
    ]);
    let spec = json!({
        "dataset": [script(steps)],
        "tools": {"bash": {"builtin": "bash"}, "run_scorer": {"builtin": "run_scorer", "default_max_calls": 1, "scorers": offers}},
        "scorers": {
            "tests": {"type": "command", "files": hidden, "run": "cat /hidden/* | tee s3cret /tmp/s3cret; test -e done"},
            "never": {"type": "command", "run": "true"},
            "private": {"type": "command", "run": "true"},
            "told": {"type": "command", "env": {"I": "{{ interim | int }}"}, "run": "echo $I$EVALQ_INTERIM"},
            "fragile": {"type": "command", "stdin": "{{ output.split()[1] }}", "run": "true"},
            "open": {"type": "command", "where": "live", "run": "test -z \"$EVALQ_STATE\""},
        },
    });
    let run = lab.run(spec, &[]);
    let trial = &lab.results(&run)[0];
    let [before, _, after, past, never, private, told, fragile, again, looked, open, _] = tool_results(trial)[..]
    else {
        panic!("{trial:?}")
    };
    let shown = [before, after, told, fragile, open].map(|result| serde_json::from_str::<Value>(&result.content).ok());
    let expected = [
        json!({"name": "tests", "value": 0.0, "calls_left": 1}),
        json!({"name": "tests", "value": 1.0, "calls_left": 0}),
        json!({"name": "told", "value": 1.0, "calls_left": 0, "feedback": "11\n"}),
        json!({"name": "fragile", "value": 0.0, "calls_left": 0}),
        json!({"name": "open", "value": 1.0, "calls_left": 0}),
    ];
    assert_eq!(shown, expected.map(Some));
    assert!([past, never, private, again].iter().all(|result| result.error.is_some() && result.interim.is_none()));
    assert!(looked.content.contains("done"), "{looked:?}");
    assert!(!lab.model.last_request().to_string().contains("s3cret"));
    assert!(offered(lab)[1]["description"].as_str().unwrap().contains("tests (at most 2 calls): Runs the tests"));

    let scores = &trial.outcome.scores;
    assert_eq!((scores["tests"].value, scores["told"].explanation.as_deref()), (Some(0.), Some("00\n")));
}

#[test]
fn run_scorer_keeps_its_limits_and_its_secrets() {
    an_agent_scores_itself(&Lab::new());
}

#[test]
fn run_scorer_does_the_same_on_a_cluster() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    an_agent_scores_itself(&lab);
}

/// Cargo builds examples for a whole `cargo test`, but not for `--test`.
fn build_example(name: &str) -> String {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--offline", "--profile=test", "--workspace", "--message-format=json", "--example", name]);
    // Some build scripts watch the variables that Cargo sets for a test, and would run again.
    for (variable, _) in
        std::env::vars().filter(|(v, _)| v.starts_with("CARGO_PKG_") || v.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(variable);
    }
    let built = cargo.output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let mut messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>();
    messages.find_map(|message| message.unwrap()["executable"].as_str().map(String::from)).unwrap()
}

#[test]
fn a_binary_of_ones_own_adds_a_tool_and_a_scorer() {
    let lab = Lab::new();
    let eval = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/custom-tool/eval.yaml");
    assert!(lab.evalq(&["validate", eval]).exits(2).stderr.contains("price_list"));

    let (binary, usual) = (build_example("custom_tool"), lab.command(&[]));
    let run_own = |eval| -> RunStatus {
        let mut own = Command::new(&binary);
        own.env_clear().envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
        lab.start(own.args(["run", eval, "--json"]).current_dir(lab.path(""))).exits(0).json()
    };
    let run = run_own(eval);

    let [listed, unlisted] = &lab.results(&run)[..] else { panic!("{run:?}") };
    assert_eq!((&*tool_results(listed)[0].content, listed.outcome.scores["close"].value), ("4", Some(1.)));
    assert!(tool_results(unlisted)[0].content.contains("there is no tool `price`"));
    assert_eq!(unlisted.outcome.scores["close"].value, Some(0.5));

    lab.model.fix("reader", say("2"));
    let close = |options| json!({"close": {"type": "custom", "name": "closeness", "options": options}});
    let spec = |options| {
        let solver = json!({"name": "double_check", "options": {"question": "Sure?"}});
        json!({"dataset": [script([say("one"), say("two")])], "target": "4", "solver": solver, "scorers": close(options)})
    };
    let [checked] = &lab.results(&run_own(lab.eval(spec(json!({"model": "mock/reader"})))))[..] else { panic!() };
    assert_eq!((checked.messages.len(), checked.outcome.scores["close"].value), (6, Some(0.5)));
    let mut validate = Command::new(&binary);
    validate.args(["validate", lab.eval(spec(json!({"modle": "x"})))]).current_dir(lab.path(""));
    assert!(lab.start(&mut validate).exits(2).stderr.contains("unknown field `modle`"));

    // A custom scorer keeps the sandbox alive, which here the `live` scorer is the first to use.
    let scorers = json!({
        "close": {"type": "custom", "name": "closeness"},
        "live": {"type": "command", "where": "live", "run": "touch trace"},
        "snapshot": {"type": "command", "run": "test ! -e trace"},
    });
    let run = run_own(lab.eval(json!({"dataset": [script([say("4")])], "target": "4", "scorers": scorers})));
    assert_eq!(run.scores["snapshot"].mean, Some(1.));
}
