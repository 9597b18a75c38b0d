//! The events that Inspect's viewer shows as a sample's transcript, rebuilt from its messages.
//!
//! Only durations are stored, so the timestamps count from the run's submission.

use std::collections::VecDeque;

use evalq_core::sample::Input;
use evalq_core::transcript::{Message, Reply, ToolCall, ToolResult};
use evalq_core::trial::TrialRecord;
use serde_json::{Value, json};

use super::messages::{arguments, error, message, message_id, model_output, score, tool_error, tool_metadata};
use super::{Log, without_nulls};
use crate::export::table::scores;

pub fn events(log: &Log, trial: &TrialRecord) -> Vec<Value> {
    let mut timeline = Timeline { log, events: Vec::new(), elapsed: 0.0 };
    let mut unanswered = VecDeque::new();
    let mut shown = 0;
    // The replies that came with the input are worked examples, not calls.
    let mut examples = match &trial.input {
        Input::Text(_) => 0,
        Input::Messages(input) => input.iter().filter(|entry| matches!(entry, Message::Assistant(_))).count(),
    };
    for (place, entry) in trial.messages.iter().enumerate() {
        match entry {
            Message::Assistant(_) if examples > 0 => examples -= 1,
            Message::Assistant(reply) => {
                // Only what is new: the whole history in each event would grow with the square of the turns.
                let input = (shown..).zip(&trial.messages[shown..place]).map(|(place, new)| message(place, new));
                timeline.model(place, reply, input.collect());
                unanswered = reply.tool_calls.iter().collect();
                shown = place + 1;
            }
            Message::Tool(result) => {
                // Ids may repeat, so each call is used once.
                let answered = unanswered.iter().position(|call| call.id == result.tool_call_id);
                if let Some(call) = answered.and_then(|at| unanswered.remove(at)) {
                    timeline.tool(place, call, result);
                }
            }
            _ => {}
        }
    }
    for (name, given) in scores(trial).into_iter().flatten() {
        if let Some(score) = score(given) {
            timeline.push(json!({"event": "score", "scorer": name, "score": score, "target": trial.target}), None);
        }
    }
    if let Some(message) = &trial.outcome.error {
        timeline.push(json!({"event": "error", "error": error(message)}), None);
    }
    timeline.events
}

struct Timeline<'a> {
    log: &'a Log<'a>,
    events: Vec<Value>,
    elapsed: f64,
}

impl Timeline<'_> {
    fn push(&mut self, mut event: Value, seconds: Option<f64>) {
        event["uuid"] = format!("event-{}", self.events.len()).into();
        event["timestamp"] = self.log.time(self.elapsed).into();
        event["working_start"] = self.elapsed.into();
        if let Some(seconds) = seconds {
            self.elapsed += seconds;
            event["completed"] = self.log.time(self.elapsed).into();
            event["working_time"] = seconds.into();
        }
        self.events.push(without_nulls(event));
    }

    fn model(&mut self, place: usize, reply: &Reply, input: Value) {
        let mut event =
            json!({"event": "model", "model": self.log.model, "tools": [], "tool_choice": "auto", "config": {}});
        event["input"] = input;
        event["output"] = model_output(self.log.model, place, reply);
        self.push(event, reply.seconds);
    }

    fn tool(&mut self, place: usize, call: &ToolCall, result: &ToolResult) {
        let event = json!({
            "event": "tool",
            "type": "function",
            "id": call.id,
            "function": call.name,
            "arguments": arguments(call).0,
            "result": result.content,
            "error": tool_error(result),
            "events": [],
            "message_id": message_id(place),
            "metadata": tool_metadata(result),
        });
        self.push(event, result.seconds);
        if let Some(interim) = &result.interim
            && let Some(value) = interim.value
        {
            let score = json!({"value": value});
            self.push(json!({"event": "score", "scorer": interim.scorer, "score": score, "intermediate": true}), None);
        }
    }
}
