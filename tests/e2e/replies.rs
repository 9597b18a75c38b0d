//! From what a provider sends to what is scored and stored.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use evalq_core::report::RunStatus;
use evalq_core::trial::{EndedBy, TrialRecord, TrialState};
use serde_json::{Value, json};

use crate::support::server::Server;
use crate::support::{Lab, say, script};

/// Makes `own` the lab's only provider. `answer` gets each request's number, from 0, and its headers.
fn provider(
    lab: &Lab,
    settings: &str,
    answer: impl Fn(usize, HeaderMap) -> (u16, Value) + Clone + Send + Sync + 'static,
) -> Server {
    let count = Arc::new(AtomicUsize::new(0));
    let server = Server::http(axum::Router::new().fallback(async move |headers: HeaderMap, _: String| {
        let (status, body) = answer(count.fetch_add(1, Ordering::Relaxed), headers);
        (StatusCode::from_u16(status).unwrap(), body.to_string())
    }));
    lab.write("evalq.toml", format!("[providers.own]\nbase_url = '{}'\n{settings}", server.url()));
    server
}

fn completion(text: &str, ending: &str) -> (u16, Value) {
    (200, json!({"choices": [{"message": {"content": text}, "finish_reason": ending}]}))
}

fn question() -> Value {
    json!({"model": "own/m", "dataset": [{"input": "Capital?", "target": "Rome"}], "scorers": {"ok": {"type": "exact"}}})
}

fn score(trial: &TrialRecord) -> Value {
    json!(trial)["scores"]["ok"]["value"].clone()
}

#[test]
fn only_the_answer_of_a_finished_reply_is_scored() {
    let lab = Lab::new();
    let _server = provider(&lab, "", |number, _| match number {
        0 => completion("Paris", "connection_lost"),
        _ => completion("Perhaps Paris.\n</think>\nRome", "stop"),
    });
    let trial = lab.trial(question());
    assert_eq!((score(&trial), &json!(trial)["usage"]["estimated"]), (json!(1.0), &json!(true)));
}

#[test]
fn an_unknown_error_inside_a_success_is_no_score() {
    let lab = Lab::new();
    let error = json!({"message": "connection_lost", "details": [{"retryDelay": "0s"}]});
    let _server = provider(&lab, "", move |_, _| (200, json!({"error": error})));
    let run: RunStatus = lab.start_run(question(), &[]).exits(1).json();
    let trial = &lab.results(&run)[0];
    assert_eq!((trial.state, score(trial)), (TrialState::Errored, Value::Null));
    assert!(json!(trial).to_string().contains("connection_lost"));
}

#[test]
fn the_wait_for_a_first_byte_is_not_charged() {
    let row = script([say("Rome").after(Duration::from_secs(2))]);
    let trial = Lab::new().trial(json!({"dataset": [row], "limits": {"time": 1.5}}));
    assert_eq!(trial.outcome.ended_by, Some(EndedBy::Reply));
}

#[test]
fn a_daily_quota_pauses_the_run() {
    let lab = Lab::new();
    let details = json!([{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}]);
    let _server = provider(&lab, "", move |_, _| (429, json!({"error": {"message": "Spent", "details": details}})));
    let run: Value = lab.start_run(question(), &[]).exits(1).json();
    assert_eq!(run["state"], "paused");
}

#[test]
fn a_header_is_sent_and_its_value_is_not_stored() {
    let lab = Lab::new();
    let _server = provider(&lab, "headers = { X-Team = 'Team-5f1c0b7e' }", |_, headers| {
        let value = headers["x-team"].to_str().unwrap();
        completion(&format!("{value} {}", value == "Team-5f1c0b7e"), "stop")
    });
    let trial = json!(lab.trial(question()));
    assert!(trial["output"] == "[redacted] true" && !trial.to_string().contains("5f1c0b7e"), "{trial}");
}

#[test]
fn validation_refuses_what_a_request_would() {
    let lab = Lab::new();
    for key in ["system", "background", "stream"] {
        let eval = lab.eval(json!({"dataset": [script([say("Rome")])], "generate": {key: "x"}}));
        assert!(lab.evalq(&["validate", eval]).exits(2).stderr.contains(key));
    }
}
