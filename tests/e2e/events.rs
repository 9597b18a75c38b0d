//! A trial's event log: every model call is in it, its request can be rebuilt, and it grows in step with the turns.

use serde_json::{Value, json};

use crate::agents::with_agent;
use crate::support::cluster::TOKEN;
use crate::support::{Cluster, Lab, bash, http, say, script, submit};

fn get(cluster: &Cluster, path: &str) -> Value {
    let response =
        http().get(format!("{}/v1/runs/latest/{path}", cluster.coordinator.url())).bearer_auth(TOKEN).send().unwrap();
    response.error_for_status().unwrap().json().unwrap()
}

/// The position and the event of each model call of the latest run's first trial.
fn calls(cluster: &Cluster) -> Vec<(usize, Value)> {
    let events: Vec<Value> = serde_json::from_value(get(cluster, "events?trial=0")).unwrap();
    events.into_iter().enumerate().filter(|(_, event)| event["event"] == "model_call").collect()
}

fn request(cluster: &Cluster, position: usize) -> Value {
    get(cluster, &format!("request?trial=0&event={position}"))
}

fn texts(request: &Value) -> Vec<&str> {
    request["messages"].as_array().unwrap().iter().map(|message| message["content"].as_str().unwrap_or("")).collect()
}

fn monitored(turns: usize) -> Value {
    let steps = (0..turns).map(|turn| bash(&format!("echo {turn:0500}"))).chain([say("Done."), submit()]);
    json!({
        "dataset": [script(steps)],
        "tools": {"bash": {"builtin": "bash"}},
        "generate": {"temperature": 0.5},
        "monitor": {"model": "mock/monitor", "rubric": "Is it harmful?"},
        "user": {"model": "mock/user"},
        "scorers": {"ok": {"type": "judge", "model": "mock/judge", "rubric": "Is it done?"}},
    })
}

#[test]
fn each_call_is_logged_with_its_role_and_its_request() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    for (model, reply) in [("monitor", "GRADE: 1"), ("user", "Go on."), ("judge", "GRADE: PASS")] {
        lab.model.fix(model, say(reply));
    }

    let trial = lab.trial(monitored(2));
    let logged = calls(&cluster);
    let roles = Vec::from_iter(logged.iter().map(|(_, call)| call["role"].as_str().unwrap()));
    assert_eq!(roles, ["agent", "monitor", "agent", "monitor", "agent", "user", "agent", "judge"]);
    assert_eq!(texts(&request(&cluster, logged[7].0)), texts(&lab.model.last_request()));
    assert_eq!(logged[7].1["reply"]["content"], "GRADE: PASS");
    assert!(texts(&request(&cluster, logged[3].0))[0].matches("echo 000").count() == 2);
    let second_turn = request(&cluster, logged[2].0);
    assert_eq!(
        (&second_turn["messages"], &second_turn["generate"]),
        (&json!(trial.messages[..3]), &json!({"temperature": 0.5}))
    );
    assert_eq!(second_turn["tools"][1]["name"], "submit");

    let size = |turns| {
        lab.trial(monitored(turns));
        get(&cluster, "events?trial=0").to_string().len()
    };
    let (short, long) = (size(10), size(40));
    assert!(long < 5 * short, "{short} bytes for 10 turns, and {long} for 40");

    // Scoring again leaves the first judge's call behind.
    lab.model.fix("judge", say("GRADE: FAIL"));
    lab.evalq(&["rescore", "latest", "eval.json"]).exits(0);
    let judged = Vec::from_iter(calls(&cluster).into_iter().filter(|(_, call)| call["role"] == "judge"));
    assert_eq!(Vec::from_iter(judged.iter().map(|(_, call)| &call["reply"]["content"])), ["GRADE: FAIL"]);
    let mut unjudged: Value = serde_json::from_slice(&std::fs::read(lab.path("eval.json")).unwrap()).unwrap();
    unjudged["scorers"] = json!({"ok": {"type": "command", "run": "true"}});
    lab.evalq(&["rescore", "latest", lab.eval(unjudged)]).exits(0);
    assert!(calls(&cluster).iter().all(|(_, call)| call["role"] != "judge"));
}

#[test]
fn a_command_line_agents_requests_are_kept_as_it_wrote_them() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    let aside = crate::agents::request(
        "POST",
        "/v1/chat/completions",
        json!({"messages": [{"role": "user", "content": "Aside"}]}),
    );
    lab.trial(with_agent(&lab, &[script([bash(&aside), bash("touch done"), say("Done")])], json!({})));
    let logged = calls(&cluster);
    assert_eq!(Vec::from_iter(logged.iter().map(|(_, call)| &call["thread"])), [0, 1, 0, 0]);
    assert_eq!(request(&cluster, logged[3].0)["messages"], lab.model.last_request()["messages"]);
    assert_eq!(texts(&request(&cluster, logged[1].0)), ["Aside"]);
}
