//! `evalq run` with no cluster: questions, an agent, a judge, and input that is refused.

use std::net::TcpListener;

use evalq_core::report::RunStatus;
use evalq_core::trial::{EndedBy, RunState};
use serde_json::{Value, json};

use crate::support::{
    GENERIC_ANSWER, Lab, OUTPUT_TOKENS, Service, bash, call, say, script, submit, test_image, tool_results, until,
};

#[test]
fn each_sample_is_asked_once_and_scored() {
    let lab = Lab::new();
    let rows: Vec<_> = (40..44).map(|target| json!({"input": format!("Is it {target}?"), "target": target})).collect();
    let run = lab.run(json!({"dataset": rows, "scorers": {"right": {"type": "numeric"}}}), &[]);

    assert_eq!((run.state, run.trials.completed, run.scores["right"].mean), (RunState::Completed, 4, Some(0.25)));
    assert_eq!((lab.model.requests(), run.usage.output_tokens), (4, 4 * OUTPUT_TOKENS));
    let results = lab.results(&run);
    let values: Vec<_> = results.iter().map(|trial| trial.outcome.scores["right"].value).collect();
    assert_eq!(values, [0., 0., 1., 0.].map(Some));
    assert_eq!(results[0].outcome.output, GENERIC_ANSWER);
    assert_eq!(lab.json::<Vec<RunStatus>>(&["runs"])[0].id, run.id);
}

#[test]
fn each_epoch_is_asked_its_own_input() {
    let lab = Lab::new();
    let run = lab.run(json!({"dataset": [{"target": "42"}], "input": "Try {{ epoch }}"}), &["--epochs", "2"]);
    let asked = lab.results(&run).into_iter().map(|trial| json!([trial.input, trial.messages[0].content()]));
    assert_eq!(Vec::from_iter(asked), [json!(["Try 1", "Try 1"]), json!(["Try 2", "Try 2"])]);
}

#[test]
fn an_agent_runs_bash_and_submits_in_both_sandboxes() {
    for sandbox in [json!({}), json!({"image": test_image()})] {
        let row = script([
            bash("echo out; echo err >&2; echo kept > note"),
            say("Let me think."),
            bash("cat note; exit 42").and(call("bash", "{broken")),
            submit(),
        ]);
        let trial = Lab::new().trial(json!({
            "dataset": [row],
            "sandbox": sandbox,
            "tools": {"bash": {"builtin": "bash"}},
            "scorers": {"note": {"type": "command", "run": "grep -q kept note"}},
        }));

        let [both, failed, broken, submitted] = tool_results(&trial)[..] else { panic!("{trial:?}") };
        assert_eq!(both.content, "err\n\nout\n");
        assert!(failed.content.starts_with("kept\n") && failed.content.contains("42"), "{failed:?}");
        assert!(broken.error.is_some());
        assert_eq!(submitted.content, "[TASK SUBMITTED]");
        assert_eq!((trial.outcome.ended_by, trial.outcome.scores["note"].value), (Some(EndedBy::Submit), Some(1.)));
    }
}

#[test]
fn a_slow_reply_ends_the_trial_at_its_time_limit() {
    let row = script([say("too late").endless()]);
    let trial = Lab::new().trial(json!({"dataset": [row], "limits": {"time": 1}}));
    assert_eq!((trial.outcome.ended_by, &*trial.outcome.output), (Some(EndedBy::Time), ""));
}

#[test]
fn a_verdict_that_cannot_be_read_is_unscored() {
    let lab = Lab::new();
    lab.model.fix("judge", say("Who can say?"));
    let scorers = json!({"kind": {"type": "judge", "model": "mock/judge", "rubric": "Is it kind?"}});
    let run: RunStatus =
        lab.start_run(json!({"dataset": [{"input": "Hello"}], "scorers": scorers}), &[]).exits(1).json();

    assert_eq!((run.scores["kind"].mean, run.scores["kind"].unscored), (None, 1));
    assert!(lab.model.last_request()["messages"].to_string().contains("Is it kind?"));
}

#[test]
fn an_errored_trial_is_counted_apart_and_can_be_retried() {
    let lab = Lab::new();
    let rows = [script([say("fine")]), script([say("fine").failing(400, "invalid_request_error")])];
    let run: RunStatus = lab.start_run(json!({"dataset": rows}), &[]).exits(1).json();
    let ok = &run.scores["ok"];
    assert_eq!((run.trials.errored, ok.mean, ok.worst_case), (1, Some(1.), Some(0.5)));

    lab.model.heal();
    let run: RunStatus = lab.json(&["retry", &run.id.0]);
    assert_eq!((run.trials.completed, lab.model.requests()), (2, 3));
}

#[test]
fn a_killed_run_is_finished_by_resume() {
    let lab = Lab::new();
    let mut running = lab.start_run(json!({"dataset": [script([say("done").behind("reply")])]}), &[]);
    until("the trial asks the model", || lab.model.arrivals("reply") == 1);
    running.kill();

    lab.model.open("reply");
    let killed: Vec<RunStatus> = lab.json(&["runs"]);
    assert_eq!(lab.json::<RunStatus>(&["resume", &killed[0].id.0]).trials.completed, 1);
}

#[test]
fn bad_input_is_named_and_stops_before_any_model_call() {
    let lab = Lab::new();
    lab.write("broken.jsonl", "{\"input\": \"fine\"}\n{\"input\": \n");
    let rows = json!([{"input": "fine", "question": "fine"}]);
    let cases = [
        (json!({"dataset": "absent.jsonl"}), "absent.jsonl"),
        (json!({"dataset": "broken.jsonl"}), "broken.jsonl:2"),
        (json!({"dataset": rows, "epoch": 2}), "epochs"),
        (json!({"dataset": rows, "input": "{{ row.questoin }}"}), "questoin"),
        (json!({"dataset": rows, "model": "nowhere/small"}), "nowhere"),
    ];
    for (spec, named) in cases {
        let stderr = lab.start_run(spec, &[]).exits(2).stderr;
        assert!(stderr.contains(named), "`{named}` is not in: {stderr}");
    }
    let mut keyless = lab.command(&["run", lab.eval(json!({"dataset": rows}))]);
    assert!(lab.start(keyless.env_remove("MOCK_API_KEY")).exits(2).stderr.contains("MOCK_API_KEY"));

    assert_eq!((lab.model.requests(), lab.json::<Value>(&["runs"])), (0, json!([])));
}

#[test]
fn a_fault_in_the_settings_is_placed_and_not_quoted() {
    let lab = Lab::new();
    for line in ["token = PRIVATE", "keep_files_days = 0.4", "keep_files_days = false", "api_key = 'PRIVATE'"] {
        lab.write("evalq.toml", format!("# Mine\n{line}\n"));
        let said = lab.evalq(&["runs"]).exits(2).stderr;
        assert!(said.contains("evalq.toml:2:") && !said.contains("PRIVATE"), "{said}");
    }
}

#[test]
fn a_mistake_is_reported_where_it_was_made_with_what_would_be_right() {
    let lab = Lab::new();
    let is_refused = |arguments: &[&str], words: &str| {
        let said = lab.evalq(arguments).exits(2).stderr;
        assert!(said.contains(words), "`{words}` is not in: {said}");
    };
    let eval = lab.eval(json!({"dataset": [{"id": "first", "input": "Hi"}, {"id": "second", "input": "Hi"}]}));
    is_refused(&["run", eval, "--model", "opnai/x"], "--model: ");
    lab.evalq(&["run", eval]).exits(0);
    is_refused(&["show", "latest", "7"], "choose from `first`, `second`");
    is_refused(&["show", "latest", "secnod"], "did you mean `second`?");
    is_refused(&["runs", "--limit", "0"], "at least 1");
    lab.write("evalq.toml", "concurency = 1");
    is_refused(&["runs"], "did you mean `concurrency`?");
    assert!(lab.evalq(&["doctor"]).exits(2).stdout.contains("did you mean"));
}

#[test]
fn doctor_checks_docker_apart_from_the_runtime_for_images() {
    let lab = Lab::new();
    lab.set_env("DOCKER_HOST", format!("unix://{}", lab.path("absent.sock").display()));
    let checks: Vec<Value> = lab.json(&["doctor"]);
    let is_ok = |name: &str| checks.iter().find(|check| check["check"] == name).map(|check| check["ok"] == true);
    assert!(is_ok("images").is_some() && is_ok("docker") == Some(false), "{checks:#?}");
}

#[test]
fn doctor_tells_a_wrong_password_from_a_redis_that_is_down() {
    let lab = Lab::new();
    for service in [Service::Postgres, Service::RabbitMq, Service::Redis] {
        let mut url = service.shared_url();
        url.set_password(Some("wrong")).unwrap();
        lab.set_env(&format!("EVALQ_{}", service.setting()), url);
    }
    let report = String::from_utf8(lab.command(&["doctor"]).output().unwrap().stdout).unwrap();
    assert!(report.lines().any(|line| line.contains("redis") && line.contains("password")), "{report}");
}

#[test]
fn settings_beside_an_eval_are_not_passed_over() {
    let lab = Lab::new();
    lab.evalq(&["init", "mine"]).exits(0);
    std::fs::rename(lab.path("evalq.toml"), lab.path("mine/evalq.toml")).unwrap();
    assert!(lab.evalq(&["run", "mine"]).exits(2).stderr.contains("EVALQ_CONFIG=mine/evalq.toml"));
    lab.start(lab.command(&["validate", "mine"]).env("EVALQ_CONFIG", "mine/evalq.toml")).exits(0);
}

#[test]
fn a_reader_that_leaves_early_does_not_hide_a_missed_gate() {
    let lab = Lab::new();
    let eval = lab.eval(json!({"dataset": [script([say("fine")])], "require": {"ok": {"min": 2}}}));
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(lab.command(&["run", eval]).stdout(writer).status().unwrap().code(), Some(4));
}

#[test]
fn a_coordinator_on_this_machine_is_not_sought_through_a_proxy() {
    let (lab, proxy) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    lab.set_env("HTTP_PROXY", format!("http://{}", proxy.local_addr().unwrap()));
    lab.set_env("EVALQ_SERVER", lab.model.base_url());
    assert!(lab.evalq(&["runs"]).exits(3).stderr.contains("is EVALQ_SERVER a coordinator?"));
}
