//! A stand-in for a model behind OpenAI's Chat Completions API.
//!
//! It answers with the step that was fixed for the model's name, else as [`Model::when_asked`] said, else by the script
//! in the first user message, else with [`GENERIC_ANSWER`] and a call to `submit` if that is offered. It needs only
//! `script` and `server`, so a benchmark can include the three files.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::script::{Script, Step, say, submit};
use super::server::Server;

pub const GENERIC_ANSWER: &str = "The answer is 42.";
/// The one key that it refuses.
pub const STALE_KEY: &str = "sk-stale-0123456789";
/// The usage of every reply.
pub const INPUT_TOKENS: u64 = 100;
pub const OUTPUT_TOKENS: u64 = 10;

pub struct Model {
    server: Server,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    memory: Mutex<Memory>,
    open_gates: watch::Sender<HashSet<String>>,
}

#[derive(Default)]
struct Memory {
    fixed: HashMap<String, Step>,
    /// A model, a phrase, and the steps that it takes when a user message has that phrase.
    by_phrase: Vec<(String, String, Vec<Step>)>,
    healed: bool,
    is_down: bool,
    requests: usize,
    /// Hashes of model, prompt and turn number.
    turns: HashSet<u64>,
    arrivals: HashMap<String, usize>,
    keys: HashSet<String>,
    last_request: Bytes,
}

impl Model {
    pub fn start() -> Self {
        let shared = Arc::<Shared>::default();
        let routes = Router::new().route("/v1/chat/completions", post(complete)).with_state(shared.clone());
        Self { server: Server::http(routes), shared }
    }

    pub fn base_url(&self) -> String {
        format!("{}/v1", self.server.url())
    }

    /// Makes the model of this name give one reply, whatever it is asked: a judge, say.
    pub fn fix(&self, name: &str, step: Step) {
        self.memory().fixed.insert(name.into(), step);
    }

    /// Makes the model of this name take these steps when a user message has the phrase. The last step repeats.
    pub fn when_asked(&self, name: &str, phrase: &str, steps: impl Into<Vec<Step>>) {
        self.memory().by_phrase.push((name.into(), phrase.into(), steps.into()));
    }

    pub fn heal(&self) {
        self.memory().healed = true;
    }

    /// While it is down, it answers every request with 503, and counts none.
    pub fn set_down(&self, is_down: bool) {
        self.memory().is_down = is_down;
    }

    pub fn open(&self, gate: &str) {
        self.shared.open_gates.send_if_modified(|open| open.insert(gate.into()));
    }

    /// How many requests have come to this gate so far.
    pub fn arrivals(&self, gate: &str) -> usize {
        self.memory().arrivals.get(gate).copied().unwrap_or(0)
    }

    pub fn requests(&self) -> usize {
        self.memory().requests
    }

    /// Requests for a turn that had been asked for before. A second epoch repeats every turn.
    pub fn repeats(&self) -> usize {
        let memory = self.memory();
        memory.requests - memory.turns.len()
    }

    pub fn keys(&self) -> HashSet<String> {
        self.memory().keys.clone()
    }

    pub fn last_request(&self) -> Value {
        serde_json::from_slice(&self.memory().last_request).expect("the model has had no request")
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.shared.memory.lock().unwrap()
    }
}

impl Memory {
    fn step_for(&mut self, request: &Value) -> Step {
        let model = request["model"].as_str().unwrap();
        let with_role = |role| items(&request["messages"]).filter(move |message| message["role"] == role);
        let prompt = with_role("user").next().map(|message| text(&message["content"])).unwrap_or_default();
        let turn = with_role("assistant").count();
        self.requests += 1;
        self.turns.insert(BuildHasherDefault::<DefaultHasher>::new().hash_one((model, &prompt, turn)));

        let is_asked = |phrase: &str| with_role("user").any(|message| text(&message["content"]).contains(phrase));
        let scripted = || {
            let steps = match self.by_phrase.iter().find(|(name, phrase, _)| name == model && is_asked(phrase)) {
                Some((.., steps)) => steps.clone(),
                None => serde_json::from_str::<Script>(&prompt).ok()?.steps,
            };
            steps.into_iter().take(turn + 1).next_back()
        };
        let mut step = self.fixed.get(model).cloned().or_else(scripted).unwrap_or_else(|| generic(request));
        step.failure.take_if(|_| self.healed);
        if let Some(gate) = &step.gate {
            *self.arrivals.entry(gate.clone()).or_default() += 1;
        }
        step
    }
}

async fn complete(State(shared): State<Arc<Shared>>, headers: HeaderMap, body: Bytes) -> Response {
    let request: Value = serde_json::from_slice(&body).unwrap();
    let key = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let (step, number) = {
        let mut memory = shared.memory.lock().unwrap();
        if key == Some(STALE_KEY) {
            return refusal(401, "invalid_api_key");
        } else if memory.is_down {
            return refusal(503, "starting_up");
        }
        memory.keys.extend(key.map(String::from));
        memory.last_request = body;
        (memory.step_for(&request), memory.requests)
    };
    if let Some(gate) = &step.gate {
        shared.open_gates.subscribe().wait_for(|open| open.contains(gate)).await.unwrap();
    }
    if !step.delay.is_zero() {
        tokio::time::sleep(step.delay).await;
    }
    match &step.failure {
        Some((status, code)) => refusal(*status, code),
        None => reply(&request, &step, number),
    }
}

fn refusal(status: u16, code: &str) -> Response {
    let error = json!({"error": {"message": "as the script asked", "type": code, "code": code}});
    (StatusCode::from_u16(status).unwrap(), Json(error)).into_response()
}

fn reply(request: &Value, step: &Step, number: usize) -> Response {
    let mut message = json!({"role": "assistant", "content": step.text});
    let mut finish_reason = "stop";
    if !step.calls.is_empty() {
        let calls = step.calls.iter().enumerate().map(|(index, (name, arguments))| {
            let function = json!({"name": name, "arguments": arguments});
            json!({"index": index, "id": format!("call_{number}_{index}"), "type": "function", "function": function})
        });
        message["tool_calls"] = calls.collect();
        finish_reason = "tool_calls";
    }
    if step.is_cut_off {
        finish_reason = "length";
    }
    let total = INPUT_TOKENS + OUTPUT_TOKENS;
    let usage = json!({"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS, "total_tokens": total});
    let envelope = |object: &str, choices: Value, usage: Value| {
        let id = format!("chatcmpl-{number}");
        json!({"id": id, "object": object, "created": 1, "model": request["model"], "choices": choices, "usage": usage})
    };
    if request["stream"] != true {
        let choices = json!([{"index": 0, "message": message, "finish_reason": finish_reason}]);
        return Json(envelope("chat.completion", choices, usage)).into_response();
    }

    let event = |choices, usage| format!("data: {}\n\n", envelope("chat.completion.chunk", choices, usage));
    let mut events = event(json!([{"index": 0, "delta": message, "finish_reason": null}]), Value::Null);
    if step.never_ends {
        let body = stream::once(async { Ok::<_, std::io::Error>(events) }).chain(stream::pending());
        return ([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(body)).into_response();
    }
    events += &event(json!([{"index": 0, "delta": {}, "finish_reason": finish_reason}]), Value::Null);
    if request["stream_options"]["include_usage"] == true {
        events += &event(json!([]), usage);
    }
    ([(header::CONTENT_TYPE, "text/event-stream")], events + "data: [DONE]\n\n").into_response()
}

fn generic(request: &Value) -> Step {
    let may_submit = items(&request["tools"]).any(|tool| tool["function"]["name"] == "submit");
    if may_submit { say(GENERIC_ANSWER).and(submit()) } else { say(GENERIC_ANSWER) }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(content: &Value) -> String {
    content.as_str().into_iter().chain(items(content).filter_map(|part| part["text"].as_str())).collect()
}
