//! A reply with a digest of the request that it answered, and how a trial's log gives those back.
//!
//! The digests for `--reuse` are computed from the other run's log when a trial is claimed, so a run that nobody reuses
//! pays nothing and there is no cache to expire.

use std::cmp::Reverse;
use std::collections::HashMap;

use evalq_core::calls::{Answered, answered};
use evalq_core::events::{Event, Shape};
use evalq_core::transcript::{Message, Reply, ToolDefinition};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::models::Request;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StoredReply {
    /// A digest of the request.
    pub request: String,
    pub reply: Reply,
    /// The response that a command-line agent got, unless it got an error.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub answer: Value,
    /// The seconds that the trial had been charged when the reply was in.
    #[serde(default)]
    pub elapsed: f64,
    /// Of the request. Only a fork reads it, from a log.
    #[serde(skip)]
    pub shape: Shape,
}

/// A request that is apart from the transcript, as the log has it.
#[derive(Deserialize)]
struct Logged {
    generate: Map<String, Value>,
    tools: Vec<ToolDefinition>,
    messages: Vec<Message>,
}

fn digest(request: &impl Serialize) -> String {
    hex::encode(Sha256::digest(serde_json::to_vec(request).unwrap_or_default()))
}

/// The order in which settings were written asks nothing else of the model.
fn sorted(generate: &Map<String, Value>) -> Map<String, Value> {
    let mut generate = generate.clone();
    generate.sort_keys();
    generate
}

/// Of what the model is shown, which leaves out durations and the like.
pub fn digest_of(Request { model, messages, tools, generate, .. }: &Request) -> String {
    let shown = messages.iter().map(|message| {
        let (role, calls, answers) = match message {
            Message::System { .. } => ("system", None, None),
            Message::User { .. } => ("user", None, None),
            Message::Assistant(reply) => ("assistant", Some(&reply.tool_calls), None),
            Message::Tool(result) => ("tool", None, Some(&result.tool_call_id)),
        };
        (role, message.content(), message.images(), calls, answers)
    });
    digest(&(model, Vec::from_iter(shown), tools, sorted(generate)))
}

/// Of a command-line agent's request, with what the eval lays over it.
pub fn digest_of_proxied((model, generate): (&str, &Map<String, Value>), own_digest: &str) -> String {
    digest(&(model, sorted(generate), own_digest))
}

/// Each call of a log that got a reply, in order. `generate` is that of the log's run.
pub fn calls_in<'a>(log: &'a [Event], generate: &Map<String, Value>) -> Vec<(Answered<'a>, StoredReply)> {
    let (mut calls, mut found) = (answered(log).peekable(), Vec::new());
    let (mut transcript, mut offered, mut last_requests) = (Vec::new(), &[][..], HashMap::<_, String>::new());
    for (position, event) in log.iter().enumerate() {
        let call = match event {
            Event::ModelCall(call) => call,
            _ if calls.peek().is_none() => break,
            other => {
                match other {
                    Event::Message(message) => transcript.push(message.clone()),
                    Event::Step { .. } => transcript.clear(),
                    Event::Tools { tools } => offered = tools,
                    _ => {}
                }
                continue;
            }
        };
        // A call that failed is still a link in its thread's chain of edits.
        let text = call.request.as_ref().filter(|_| call.proxied.is_none()).map(|edit| {
            let last = last_requests.entry((call.role, call.thread)).or_default();
            *last = edit.apply(last).unwrap_or_default();
            last.as_str()
        });
        let Some(answered) = calls.next_if(|answered| answered.position == position) else { continue };
        let of = |messages, tools, generate| {
            let request = Request { model: &call.model, messages, tools, generate, row: &Value::Null };
            (digest_of(&request), Shape::of(messages, !tools.is_empty()))
        };
        let (request, shape) = match (&call.proxied, &text.map(serde_json::from_str::<Logged>)) {
            (Some(proxied), _) => (digest_of_proxied((&call.model, generate), &proxied.digest), proxied.shape),
            (None, None) => of(&transcript, offered, generate),
            (None, Some(Ok(logged))) => of(&logged.messages, &logged.tools, &logged.generate),
            (None, Some(Err(_))) => continue,
        };
        let answer = call.proxied.as_ref().map(|proxied| proxied.response.clone()).unwrap_or_default();
        let elapsed = call.elapsed.unwrap_or_default();
        found.push((answered, StoredReply { request, reply: answered.reply.clone(), answer, elapsed, shape }));
    }
    found
}

/// The replies that another trial offers. An Inspect task's log keeps each round of scoring, and the last comes first.
pub fn replies_in(log: &[Event], generate: &Map<String, Value>) -> Vec<StoredReply> {
    let ends = Vec::from_iter((0..log.len()).filter(|at| matches!(log[*at], Event::Inspect(_))));
    let mut calls = calls_in(log, generate);
    calls.sort_by_key(|(call, _)| Reverse(ends.partition_point(|end| *end < call.position)));
    calls.into_iter().map(|(_, stored)| stored).collect()
}

#[cfg(test)]
mod tests {
    use evalq_core::events::Role;

    use super::*;
    use crate::context::{Prompt, TestTrial};
    use crate::models::ModelError;

    #[tokio::test]
    async fn a_log_gives_each_reply_under_the_digest_of_its_request() {
        let timed = |text: &str| Reply { seconds: Some(1.0), ..text.into() };
        let scripted = TestTrial::new("question", "").reply(timed("turn")).failure(ModelError::Rejected("".into()));
        let (mut trial, generate) = (scripted.reply(timed("verdict")).start(), &Map::new());
        let model = TestTrial::MODEL;
        trial.generate(&[]).await.unwrap();
        for text in ["refused", "judge this"] {
            let _ = trial.ask(Prompt { role: Role::Judge, model, messages: &[Message::user(text)], generate }).await;
        }
        let of = |text| {
            digest_of(&Request { model, messages: &[Message::user(text)], tools: &[], generate, row: &Value::Null })
        };
        let found = replies_in(&trial.events(), generate).into_iter().map(|it| (it.request, it.reply.content));
        assert_eq!(Vec::from_iter(found), [(of("question"), "turn".into()), (of("judge this"), "verdict".into())]);
    }
}
