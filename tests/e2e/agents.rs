//! Command-line agents behind the model proxy, simulated users, and sandboxes of several containers.

mod proxy;

use std::collections::HashSet;

use evalq_core::report::RunStatus;
use evalq_core::transcript::Message;
use evalq_core::trial::{EndedBy, RunState, TrialRecord, TrialState};
use serde_json::{Value, json};

use crate::support::{
    API_KEY, Cluster, Collector, Lab, OUTPUT_TOKENS, bash, call, say, script, test_image, tool_results, until,
};

pub fn example(path: &str) -> String {
    format!("{}/examples/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// The stand-in is also the provider `openai`, which examples name.
pub fn lab_as_openai(settings: &str) -> Lab {
    let lab = Lab::with_settings(settings);
    lab.set_env("OPENAI_BASE_URL", lab.model.base_url());
    lab.set_env("OPENAI_API_KEY", API_KEY);
    lab
}

/// An eval that runs the example's agent on these rows, with `extra` laid over it.
pub fn with_agent(lab: &Lab, rows: &[Value], extra: Value) -> Value {
    lab.write("agent.py", std::fs::read(example("command-line-agent/agent.py")).unwrap());
    let mut eval = json!({
        "dataset": rows,
        "sandbox": {"files": {"agent.py": {"path": "agent.py"}}},
        "agent": {"run": "python3 agent.py"},
        "scorers": {"done": {"type": "command", "run": "test -e done"}},
    });
    eval.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    eval
}

/// A command that sends the proxy a request, and prints the answer whatever its status.
pub fn request(method: &str, path: &str, body: Value) -> String {
    let client = "import http.client, os, sys; c = http.client.HTTPConnection(os.environ['ANTHROPIC_BASE_URL'][7:]); \
        c.request(*sys.argv[1:]); print(c.getresponse().read().decode())";
    format!("python3 -c \"{client}\" {method} {path} '{body}'")
}

fn roles(trial: &TrialRecord) -> String {
    let role = |message: &Message| json!(message)["role"].as_str().unwrap().to_owned();
    trial.messages.iter().map(role).collect::<Vec<_>>().join(" ")
}

fn score(trial: &TrialRecord, name: &str) -> Option<f64> {
    trial.outcome.scores.get(name)?.value
}

#[test]
fn the_example_agent_works_on_a_cluster_under_the_evals_limits() {
    // The provider's usual API is Responses, as OpenAI's is, and the agent speaks Chat Completions.
    let lab = lab_as_openai("[providers.openai]\napi = 'openai-responses'\nrequests_per_minute = 6000");
    let (cluster, collector) = (Cluster::new(&lab), Collector::start());
    let worker = cluster.worker_with(&[], &[("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url())]);
    lab.model.fix("gpt-6-luna", bash("echo 42 >sum.txt; cat /proc/[0-9]*/environ | tr '\\0' '\\n' | grep KEY"));

    let run: RunStatus = lab.json(&["run", &example("command-line-agent/eval.yaml")]);
    let trial = &lab.results(&run)[0];
    assert_eq!((trial.outcome.ended_by, score(trial, "correct")), (Some(EndedBy::Turns), Some(1.)));
    assert_eq!(roles(trial), format!("user {}tool", "assistant tool ".repeat(5)));
    assert_eq!((lab.model.requests(), run.usage.output_tokens), (5, 50));
    let seen = json!(trial).to_string();
    assert!(seen.contains("OPENAI_API_KEY=evalq-proxy") && !seen.contains(API_KEY));
    assert_eq!(lab.model.keys(), [API_KEY.to_owned()].into());

    worker.terminate();
    assert_eq!(collector.spans().iter().filter(|span| span.name == "chat gpt-6-luna").count(), 5);
}

#[test]
fn an_agent_reaches_the_runs_model_and_nothing_else() {
    let lab = Lab::new();
    let hello = json!([{"role": "user", "content": "Hello"}]);
    let requests = [
        request("GET", "/v1/models", json!({})),
        request("POST", "/v1/messages/count_tokens?beta=true", json!({"messages": hello})),
        request("POST", "/v1/files", json!({})),
        request("POST", "/v1/chat/completions", json!({"messages": hello, "web_search_options": {}})),
        request("POST", "/chat/completions", json!({"model": "dearer", "messages": hello, "max_tokens": 9000})),
    ];
    let agent = json!({"install": "touch done", "run": requests.join("\n")});
    let trial =
        lab.trial(with_agent(&lab, &[json!({"input": "-"})], json!({"agent": agent, "generate": {"max_tokens": 7}})));

    let answers = &tool_results(&trial)[0].content;
    for expected in [r#""id":"script""#, "input_tokens", "and not /v1/files", "`web_search_options`", "The answer is"] {
        assert!(answers.contains(expected), "no {expected} in {answers}");
    }
    let sent = lab.model.last_request();
    assert_eq!((lab.model.requests(), &sent["model"], &sent["max_tokens"]), (1, &json!("script"), &json!(7)));
    assert_eq!((trial.outcome.ended_by, score(&trial, "done")), (Some(EndedBy::Exit), Some(1.)));
}

#[test]
fn a_passed_variable_stays_out_of_an_agents_transcript() {
    let lab = Lab::new();
    lab.set_env("TOKEN", "value-\"5f0c2a9e71");
    let mut eval = with_agent(&lab, &[script([bash("echo $T"), say("Done")])], json!({}));
    (eval["sandbox"]["pass_env"], eval["sandbox"]["env"]) = (json!(["TOKEN"]), json!({"T": "${TOKEN}"}));
    let trial = &lab.results(&lab.run(eval, &["--pass-env", "TOKEN"]))[0];
    assert!(tool_results(trial)[0].content.contains("[redacted]") && !json!(trial).to_string().contains("5f0c2a9e71"));
}

#[test]
fn a_failed_agent_is_scored_when_the_model_is_to_blame_and_only_then() {
    let lab = Lab::new();
    let stray = request("POST", "/v1/chat/completions", json!({"messages": [], "n": 2}));
    let full = || say("").failing(400, "context_length_exceeded");
    let cases = [
        (vec![bash("touch done"), say("Done")], Some((EndedBy::Exit, 1.))),
        (vec![bash("kill -9 $PPID")], Some((EndedBy::Exit, 0.))),
        (vec![bash(&format!("{stray}; kill $PPID"))], Some((EndedBy::Exit, 0.))),
        (vec![say("").failing(400, "tool_use_failed")], Some((EndedBy::Exit, 0.))),
        (vec![full()], None),
        (vec![bash("touch done"), full()], Some((EndedBy::Context, 1.))),
        (vec![say("").failing(400, "content_filter")], Some((EndedBy::Refusal, 0.))),
        (vec![bash("true"), say("").failing(400, "unsupported_parameter")], None),
    ];
    let rows: Vec<_> = cases.iter().map(|(steps, _)| script(steps.clone())).collect();
    let run = lab.start_run(with_agent(&lab, &rows, json!({})), &[]).exits(1).json();
    for (trial, (_, expected)) in lab.results(&run).iter().zip(cases) {
        assert_eq!(trial.outcome.ended_by.zip(score(trial, "done")), expected, "{trial:?}");
        assert_eq!(trial.state == TrialState::Errored, expected.is_none());
    }

    let other_api = request("POST", "/v1/responses", json!({"input": "Hello", "tools": [{"type": "local_shell"}]}));
    for (agent, words) in [
        (json!({"run": "no-such-agent"}), "command not found"),
        (json!({"run": "echo not logged in"}), "not logged in"),
        (json!({"run": "true", "install": "echo no index; exit 1"}), "no index"),
        (json!({"run": other_api}), "cannot translate a tool of the type `local_shell`"),
        (json!({"run": format!("while true; do {stray}; done")}), "does not allow `n`"),
    ] {
        let run = lab.start_run(with_agent(&lab, &rows[..1], json!({"agent": agent})), &[]).exits(1).json();
        let error = lab.results(&run).remove(0).outcome.error.unwrap();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn limits_and_the_budget_stop_an_agent() {
    let lab = Lab::new();
    let endless = [script([bash("touch done")])];
    let trial = lab.trial(with_agent(&lab, &endless, json!({"limits": {"tokens": 200}})));
    assert_eq!((trial.outcome.ended_by, lab.model.requests()), (Some(EndedBy::Tokens), 2));

    let run: RunStatus =
        lab.start_run(with_agent(&lab, &endless, json!({"budget": {"tokens": 300}})), &[]).exits(1).json();
    assert_eq!((run.state, run.trials.errored, lab.model.requests()), (RunState::Paused, 0, 5));

    let trial = lab.trial(with_agent(&lab, &[script([bash("touch done; sleep 600")])], json!({"limits": {"time": 4}})));
    assert_eq!((trial.outcome.ended_by, score(&trial, "done")), (Some(EndedBy::Time), Some(1.)));

    let idle = json!({"agent": {"run": "sleep 600"}, "limits": {"time": 0.2}});
    let run: RunStatus = lab.start_run(with_agent(&lab, &endless, idle), &[]).exits(1).json();
    assert!(run.problems[0].contains("no turn from the model"), "{:?}", run.problems);
}

#[test]
fn the_recipe_for_mini_swe_agent_is_a_valid_eval() {
    lab_as_openai("").evalq(&["validate", &example("mini-swe-agent/eval.yaml")]).exits(0);
}

#[test]
fn a_list_of_lines_answers_each_reply() {
    let lab = lab_as_openai("");
    let run: RunStatus = lab.json(&["run", &example("simulated-user/follow-ups.yaml")]);
    let trial = &lab.results(&run)[0];
    assert_eq!(roles(trial), "user assistant user assistant user assistant");
    assert_eq!((trial.outcome.ended_by, score(trial, "held_firm")), (Some(EndedBy::User), Some(1.)));

    let steps = [say("Which?"), bash("true"), say("Done")];
    let mut eval = json!({"dataset": [script(steps)], "tools": {"bash": {"builtin": "bash"}}, "submit": false});
    assert_eq!(lab.trial(eval.clone()).outcome.ended_by, Some(EndedBy::Reply));
    assert_eq!(lab.model.last_request()["tools"].as_array().unwrap().len(), 1);
    eval["user"] = json!(["Number {{ sample_id }}"]);
    let trial = lab.trial(eval.clone());
    assert_eq!(roles(&trial), "user assistant user assistant tool assistant");
    assert_eq!(trial.messages[2].content(), "Number 1");

    eval["dataset"] = json!([script([say("").failing(400, "tool_use_failed"), say("Which?"), say("Done")])]);
    let trial = lab.trial(eval);
    assert!(trial.messages[2].content().contains("try again"), "{trial:?}");
    assert_eq!((trial.messages[4].content(), trial.outcome.output.as_str()), ("Number 1", "Done"));
}

#[test]
fn a_model_plays_the_user_and_its_failure_is_not_the_assistants() {
    let lab = lab_as_openai("");
    let run = |code| {
        let run = lab.evalq(&["run", &example("simulated-user/customer.yaml"), "--json"]).exits(code).json();
        lab.results(&run).remove(0)
    };
    lab.model.fix("gpt-6-luna", say("Which order?"));
    lab.model.fix("gpt-5.6-luna", say("Never mind. **[END]**"));
    let trial = run(0);
    assert_eq!((trial.outcome.ended_by, score(&trial, "cancelled")), (Some(EndedBy::User), Some(0.)));
    let shown = &lab.model.last_request()["messages"];
    assert!(shown[0]["content"].as_str().unwrap().contains("order 1042"));
    assert_eq!((&shown[2]["role"], &shown[3]["content"]), (&json!("assistant"), &json!("Which order?")));

    lab.model.fix("gpt-5.6-luna", say("It is 1042."));
    assert_eq!(run(0).messages.iter().filter(|message| message.content() == "It is 1042.").count(), 9);

    lab.model.fix("gpt-5.6-luna", say("").failing(400, "content_filter"));
    assert!(run(1).outcome.error.unwrap().starts_with("the simulated user"));

    lab.model.fix("gpt-6-luna", call("cancel_order", json!({"number": "1042"})));
    assert_eq!(tool_results(&run(0))[0].content, "cancelled\n");
}

#[test]
fn the_container_examples_work() {
    let lab = Lab::new();
    let run: RunStatus = lab.json(&["run", &example("containers/services.yaml")]);
    let trial = &lab.results(&run)[0];
    let printed: Vec<_> = tool_results(trial).iter().map(|result| result.content.trim()).collect();
    assert_eq!((&printed[..2], score(trial, "once")), (&["noted", "1"][..], Some(1.)));

    let run: RunStatus = lab.json(&["run", &example("containers/images.yaml")]);
    assert_eq!(run.scores["has_default_route"].mean, Some(1.));
}

#[test]
fn each_rows_image_is_built_once_however_many_trials_ask() {
    let lab = Lab::new();
    // The number makes the content new to this host.
    let nonce = rand::random::<u64>();
    let rows = ["a", "b"].map(|folder| {
        let steps = format!("RUN echo {nonce} {folder} $(cat /proc/sys/kernel/random/uuid) >/stamp");
        lab.write(&format!("{folder}/Dockerfile"), format!("FROM {}\n{steps}\nLABEL evalq.test={nonce}", test_image()));
        json!({"input": "-", "folder": folder})
    });
    let agent = json!({"run": "cat /stamp"});
    let eval = json!({"model": null, "dataset": rows, "epochs": 3, "sandbox": {"build": "{{ row.folder }}"}, "agent": agent,
        "target": "{{ row.folder }}", "scorers": {"own": {"type": "regex", "pattern": " ([ab]) "}}});
    let done = lab.start_run(eval, &["--sandboxes", "6"]).exits(0);
    let filter = format!("label=evalq.test={nonce}");
    let prune = ["image", "prune", "--all", "--force", "--filter", &filter];
    lab.start(std::process::Command::new("docker").args(prune)).answers();

    let run: RunStatus = done.json();
    let stamps: HashSet<_> = lab.results(&run).into_iter().map(|trial| trial.outcome.output).collect();
    assert_eq!((stamps.len(), run.scores["own"].mean), (2, Some(1.)));
    assert_eq!(done.stderr.matches("] RUN echo").count(), 2, "{}", done.stderr);
}

/// Docker's own address pools hold about 30 networks.
#[test]
fn forty_trials_with_services_run_at_once() {
    let lab = Lab::new().on("docker");
    let rows: Vec<_> =
        (0..40).map(|_| script([bash("getent hosts peer"), say("Found").behind("all are up")])).collect();
    let eval = json!({
        "dataset": rows,
        "sandbox": {"image": test_image(), "services": {"peer": {"image": test_image(), "command": ["sleep", "600"]}}},
        "tools": {"bash": {"builtin": "bash"}},
        "submit": false,
        "target": "Found",
        "scorers": {"found": {"type": "exact"}},
    });
    let running = lab.start_run(eval, &["--sandboxes", "40", "--concurrency", "40"]);
    // In steps, so that a slow host has its patience for each.
    for up in [10, 20, 30, 40] {
        crate::support::until("the sandboxes are up", || lab.model.arrivals("all are up") >= up);
    }
    lab.model.open("all are up");
    let trials = lab.results(&running.exits(0).json());
    let addresses: HashSet<_> = trials.iter().map(|trial| &tool_results(trial)[0].content).collect();
    assert_eq!((addresses.len(), trials.iter().map(|trial| trial.attempts).max()), (40, Some(1)));
}

#[test]
fn an_agent_that_starts_again_pays_for_no_reply_twice() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let stored = || cluster.sql("SELECT coalesce(sum(json_array_length(replies::json)), 0) FROM replies");
    let steps = [bash("echo 1"), bash("echo 2").behind("second"), bash("touch done").behind("third"), say("Done")];
    let run = lab.submit(with_agent(&lab, &[script(steps)], json!({})));

    let mut killed = cluster.worker(&[]);
    until("the first reply is stored", || lab.model.arrivals("second") == 1 && stored() == "1");
    killed.kill();
    lab.model.open("second");
    let stopped = cluster.worker(&[]);
    until("the third turn is asked for", || lab.model.arrivals("third") == 1);
    stopped.terminate();
    lab.model.open("third");
    let _last = cluster.worker(&[]);

    assert_eq!(lab.wait(&run).scores["done"].mean, Some(1.));
    // Each of the two workers lost only the call that it had in flight.
    assert_eq!((lab.model.requests(), stored().as_str()), (6, "0"));
    assert_eq!(lab.results(&run)[0].outcome.usage.output_tokens, 4 * OUTPUT_TOKENS);
}

#[test]
fn the_reply_to_a_side_request_is_not_the_output() {
    let lab = Lab::new();
    let title = request("POST", "/v1/chat/completions", json!({"messages": [{"role": "user", "content": "A title?"}]}));
    let agent = json!({"agent": {"run": format!("python3 agent.py; {title}")}});
    let trial = lab.trial(with_agent(&lab, &[script([say("Done")])], agent));
    assert_eq!((trial.outcome.output.as_str(), lab.model.requests()), ("Done", 2));
}

#[test]
fn the_reply_to_a_side_request_does_not_hide_a_rejected_turn() {
    let lab = Lab::new();
    let title = request("POST", "/v1/chat/completions", json!({"messages": [{"role": "user", "content": "A title?"}]}));
    let agent = json!({"agent": {"run": format!("python3 agent.py; {title}; exit 1")}});
    let row = script([bash("true"), say("").failing(400, "unsupported_parameter")]);
    let run: RunStatus = lab.start_run(with_agent(&lab, &[row], agent), &[]).exits(1).json();
    assert_eq!(run.trials.errored, 1);
}

#[test]
fn a_request_with_half_of_an_emoji_is_read() {
    let lab = Lab::new();
    let cut = request("POST", "/v1/chat/completions", json!({"messages": [{"role": "user", "content": "HALF"}]}));
    let agent = json!({"agent": {"run": cut.replace("HALF", r"\ud83d")}});
    lab.trial(with_agent(&lab, &[json!({"input": "-"})], agent));
    assert_eq!(lab.model.last_request()["messages"][0]["content"], "\u{fffd}");
}
