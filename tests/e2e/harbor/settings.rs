//! What a run adds to its tasks: an eval file's settings, a model or an agent, and the leaving out of tasks.

use evalq_core::files::TrialFiles;
use evalq_core::report::RunStatus;
use evalq_core::transcript::Message;
use evalq_core::trial::EndedBy;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{FAIL, PASS, prebuilt, reward, task, trials};
use crate::atif::trajectories;
use crate::support::cluster::TOKEN;
use crate::support::script::Step;
use crate::support::{Cluster, Lab, bash, http, script, submit, until};

fn verdict(check: &str) -> String {
    format!("#!/bin/bash\nif {check}; then {PASS}; else {FAIL}; fi")
}

/// The stand-in plays the script that is its first user message.
fn instruction(steps: impl IntoIterator<Item = Step>) -> String {
    script(steps)["input"].as_str().unwrap().to_owned()
}

#[test]
fn an_eval_file_gives_the_tasks_its_settings() {
    let lab = Lab::new();
    task(&lab, "t", &(prebuilt() + "[metadata]\nkind = 'shell'"), "touch /tmp/x", &verdict("[ -e /tmp/x ]"));
    lab.model.fix("solver", bash("touch /tmp/$NAME"));
    let eval = json!({
        "harbor": "tasks/", "model": "mock/solver", "epochs": 2, "limits": {"turns": 1}, "group_by": "metadata.kind",
        "params": {"heat": 0.1}, "generate": {"temperature": "{{ params.heat }}"}, "sandbox": {"env": {"NAME": "x"}},
        "scorers": {"tidy": {"type": "command", "run": "[ ! -e /tests ]"}}, "require": {"reward": {"min": 1}},
    });
    lab.write("mine.json", eval.to_string());
    let run: RunStatus = lab.json(&["run", "mine.json", "--set", "heat=0.5"]);
    assert_eq!((run.name.as_str(), run.ended_by[&EndedBy::Turns]), ("mine", 2));
    assert_eq!([run.scores["reward"].mean, run.scores["tidy"].mean], [Some(1.); 2]);
    assert!(run.scores["reward"].groups.contains_key("shell"));
    assert_eq!(lab.model.last_request()["temperature"], 0.5);

    let oracle: RunStatus = lab.json(&["run", "mine.json", "--oracle", "--epochs", "1"]);
    assert_eq!((oracle.scores["reward"].mean, &oracle.model, lab.model.requests()), (Some(1.), &None, 2));
    lab.write("tasks/t/tests/test.sh", verdict("false"));
    lab.write("again.yaml", "harbor: tasks");
    assert_eq!(lab.json::<RunStatus>(&["rescore", &oracle.id.0, "again.yaml"]).scores["reward"].mean, Some(0.));
}

#[test]
fn skipped_tasks_are_listed_wherever_the_run_is_shown() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    task(&lab, "fine", &prebuilt(), "", PASS);
    task(&lab, "<large>", &(prebuilt() + "gpus = 1"), "", PASS);
    let refusal = lab.evalq(&["submit", "tasks", "--oracle"]).exits(2).stderr;
    assert!(refusal.contains("GPUs") && refusal.contains("--skip-unsupported"), "{refusal}");

    let run: RunStatus = lab.json(&["submit", "tasks", "--oracle", "--skip-unsupported"]);
    let reason = "<large>/task.toml:4:1: environment.gpus: evalq does not support GPUs";
    assert_eq!((json!(run.skipped), run.trials.total), (json!([{"id": "<large>", "reason": reason}]), 1));
    assert!(lab.evalq(&["status", "latest"]).exits(0).stdout.contains(&format!("Skipped <large>: {reason}")));
    let request = http().get(format!("{}/run?run={}", cluster.coordinator.url(), run.id)).bearer_auth(TOKEN);
    let page = request.send().unwrap().text().unwrap();
    assert!(page.contains("&lt;large&gt;/task.toml:4:1"), "{page}");
}

fn task_with_steps(lab: &Lab, first: &str, second: &str) {
    task(lab, "t", &(prebuilt() + "[[steps]]\nname = 'a'\n[[steps]]\nname = 'b'"), "", "");
    for (step, instruction, check) in [("a", first, "[ -e /tmp/a ]"), ("b", second, "[ $(cat /tmp/a | wc -l) = 2 ]")] {
        lab.write(&format!("tasks/t/steps/{step}/instruction.md"), instruction);
        lab.write(&format!("tasks/t/steps/{step}/tests/test.sh"), verdict(check));
    }
}

#[test]
fn each_step_is_a_new_conversation_and_a_paused_one_goes_on() {
    let lab = Lab::new();
    let second = instruction([bash("[ -e /tests/test.sh ] || echo >>/tmp/a"), submit().behind("last")]);
    task_with_steps(&lab, &instruction([bash("echo >>/tmp/a"), submit()]), &second);
    let running = lab.evalq(&["run", "tasks", "--model", "mock/scripted"]);
    until("the second step's last turn", || lab.model.arrivals("last") == 1);
    running.signal(Signal::INT);
    running.answers();
    lab.model.open("last");

    let trial = trials(&lab, &lab.json(&["resume", "latest"])).remove("t").unwrap();
    assert_eq!(reward(&trial), Some(1.), "{trial:?}");
    assert_eq!(trial.outcome.scores["reward"].explanation.as_deref(), Some("a: reward 1\nb: reward 1"));
    assert_eq!(trial.messages.iter().filter_map(Message::as_reply).count(), 4);
    assert_eq!((lab.model.requests(), &lab.model.last_request()["messages"][0]["content"]), (5, &json!(second)));
    assert_eq!(Vec::from_iter(trial.threads.iter().map(|it| it.step.as_deref())), [Some("a"), Some("b")]);
    let steps = trajectories(&lab, "latest")["t_epoch_1.json"]["steps"].clone();
    assert_eq!(
        (&steps[3]["extra"]["context_management"]["type"], &steps[4]["message"]),
        (&json!("reset"), &json!(second))
    );
    let rescored: RunStatus = lab.evalq(&["rescore", "latest", "tasks", "--json"]).exits(1).json();
    assert!(rescored.problems[0].contains("only while its trial runs"), "{rescored:?}");
}

#[test]
fn a_verifier_finds_the_models_trajectory_and_not_one_that_the_model_wrote() {
    let lab = Lab::new();
    let has = |word: &str| format!("grep -q '\"function_name\":\"bash\".*{word}' /logs/agent/trajectory.json");
    let plant = |word| instruction([bash(&format!("echo {word} >/logs/agent/trajectory.json")), submit()]);
    let apart = "[verifier]\nenvironment_mode = 'separate'";
    task_with_steps(&lab, &plant("first"), &plant("second"));
    lab.write("tasks/t/steps/a/tests/test.sh", verdict(&has("first")));
    lab.write("tasks/t/steps/b/tests/test.sh", verdict(&format!("{} && ! grep -r first /logs/agent", has("second"))));
    for (name, config, check) in [
        ("shared", "", has("only")),
        ("listed", apart, has("only")),
        ("unlisted", apart, "[ ! -e /logs/agent/trajectory.json ]".into()),
    ] {
        task(&lab, name, &(prebuilt() + config), "", &verdict(&check));
        lab.write(&format!("tasks/{name}/instruction.md"), plant("only"));
    }
    let config = std::fs::read_to_string(lab.path("tasks/listed/task.toml")).unwrap();
    lab.write("tasks/listed/task.toml", format!("artifacts = ['/logs/agent/trajectory.json']\n{config}"));
    let first = trials(&lab, &lab.json(&["run", "tasks", "--model", "mock/scripted"]));
    assert_eq!(Vec::from_iter(first.values().map(reward)), [Some(1.); 4], "{first:?}");
    let again = trials(&lab, &lab.evalq(&["rescore", "latest", "tasks", "--json"]).exits(1).json());
    assert_eq!(["listed", "shared"].map(|name| reward(&again[name])), [Some(1.); 2], "{again:?}");
}

#[test]
fn a_steps_verifier_leaves_its_output_neither_to_the_next_agent_nor_in_the_stored_files() {
    let lab = Lab::new();
    task_with_steps(&lab, "Do it.", "Do it.");
    // A process that is left running gives the first verifier a closed folder.
    lab.write("tasks/t/steps/a/solution/solve.sh", "sleep 999 >/dev/null 2>&1 &");
    lab.write("tasks/t/steps/a/tests/test.sh", format!("echo expected-$((6 * 7)); {PASS}"));
    let search = "pkill sleep; find /dev /logs -type f -exec grep -l expected-4[2] {} + >/tmp/found";
    lab.write("tasks/t/steps/b/solution/solve.sh", search);
    lab.write("tasks/t/steps/b/tests/test.sh", verdict("[ -e /tmp/found -a ! -s /tmp/found ]"));
    let run: RunStatus = lab.json(&["run", "tasks", "--oracle"]);
    assert_eq!(run.scores["reward"].mean, Some(1.));
    let listing: TrialFiles = lab.json(&["files", "latest", "t"]);
    let printed = listing.files.iter().filter(|file| file.path.ends_with("/verifier/test-stdout.txt"));
    assert_eq!(Vec::from_iter(printed.map(|file| file.scorer.is_some())), [true; 2], "{listing:?}");
    assert_eq!(trajectories(&lab, "latest")["t_epoch_1.json"]["agent"]["name"], "oracle");
}

#[test]
fn an_agent_is_started_for_each_step_with_its_instruction() {
    let lab = Lab::new();
    task_with_steps(&lab, "echo >/tmp/a", "echo >>/tmp/a");
    lab.write("eval.yaml", "harbor: tasks\nagent: {run: sh}");
    assert_eq!(lab.json::<RunStatus>(&["run", "eval.yaml"]).scores["reward"].mean, Some(1.));
}

#[test]
fn the_built_in_loop_is_told_of_servers_and_skills_and_goes_on_from_a_trajectory() {
    let lab = Lab::new();
    let offered = "skills_dir = '/skills'\nmcp_servers = [{name = 'notes', url = 'http://notes:8000/sse'}]";
    task(&lab, "t", &(prebuilt() + offered), "", PASS);
    let call = json!({"tool_call_id": "c", "function_name": "bash", "arguments": {"command": "ls"}});
    let observation = json!({"results": [{"source_call_id": "c", "content": "a.txt"}]});
    let steps = json!([
        {"step_id": 1, "source": "user", "message": "Look {{ around }}."},
        {"step_id": 2, "source": "agent", "message": "", "tool_calls": [call], "observation": observation},
    ]);
    lab.write("tasks/t/trajectory.json", json!({"schema_version": "ATIF-v1.8", "steps": steps}).to_string());
    lab.json::<RunStatus>(&["run", "tasks", "--model", "mock/any"]);
    let messages = lab.model.last_request()["messages"].as_array().unwrap().clone();
    assert_eq!(
        Value::from_iter(messages.iter().map(|it| it["role"].clone())),
        json!(["user", "assistant", "tool", "user"])
    );
    assert_eq!([&messages[0]["content"], &messages[2]["content"]], ["Look {{ around }}.", "a.txt"]);
    let asked = messages[3]["content"].as_str().unwrap();
    assert!(
        asked.starts_with("Do it.")
            && asked.contains("notes (sse): http://notes:8000/sse")
            && asked.contains("/skills")
    );
}

#[test]
fn each_step_and_its_verifier_may_have_a_network_of_their_own() {
    let lab = Lab::with_settings("[policy]\nprivate_addresses = ['127.0.0.1']");
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let probe =
        format!("for to in a b; do (: >/dev/tcp/$to.worker.evalq.internal/{port}) && echo $to; done 2>/dev/null");
    let only = |name| format!("{{network_mode = 'allowlist', allowed_hosts = ['{name}.worker.evalq.internal']}}");
    let steps =
        format!("[[steps]]\nname = 'x'\nagent = {}\n[[steps]]\nname = 'y'\nverifier = {}", only("a"), only("b"));
    task(&lab, "t", &(prebuilt() + &steps), &format!("{probe} >/tmp/agent"), "");
    for (step, expected) in [("x", "a/"), ("y", "/b")] {
        lab.write(&format!("tasks/t/steps/{step}/instruction.md"), "Do it.");
        let check = format!("[ $(cat /tmp/agent)/$({probe}) = {expected} ]");
        lab.write(&format!("tasks/t/steps/{step}/tests/test.sh"), verdict(&check));
    }
    let agent = json!({"install": "true", "run": format!("bash -c '{probe} >/tmp/agent'")});
    lab.write("agent.json", json!({"harbor": "tasks", "agent": agent}).to_string());
    for command in [&["run", "tasks", "--oracle"][..], &["run", "agent.json"]] {
        let trial = trials(&lab, &lab.json(command)).remove("t").unwrap();
        assert_eq!(reward(&trial), Some(1.), "{trial:?}");
    }
}
