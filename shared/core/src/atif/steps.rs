//! Turns the messages of one conversation into steps. A tool's result goes into the step that called it.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indexmap::IndexMap;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::format::{
    Content, Extra, FinalMetrics, ImageSource, Metrics, ObservationResult, Part, Step, SubagentRef, ToolCall, extra,
};
use crate::transcript::{self, Image, Message, Piece, Reply, ToolResult, Usage};

/// By path. A file is named after its content.
pub type Images = IndexMap<String, Vec<u8>>;

#[derive(Default)]
pub struct Steps {
    pub steps: Vec<Step>,
    pub images: Images,
    /// Of the calls in these steps.
    pub usage: Usage,
    /// The last step that made a call with each id. Some servers use an id again.
    callers: HashMap<String, usize>,
}

impl Steps {
    /// `is_copied` says that no call of this trial gave the message, if it is a reply.
    pub fn add(&mut self, message: &Message, is_copied: bool) -> serde_json::Result<()> {
        let step = match message {
            Message::System { content } => Step { source: "system", message: text(content), ..Step::default() },
            Message::User { content, images } => {
                Step { source: "user", message: self.content(content, images), ..Step::default() }
            }
            Message::Assistant(reply) => self.reply(reply, is_copied)?,
            Message::Tool(result) => {
                self.add_result(result);
                return Ok(());
            }
        };
        self.push(step);
        Ok(())
    }

    /// From here on the model no longer sees the earlier steps. The keys are those that Harbor's own agents write.
    pub fn add_boundary(&mut self, kind: &str, message: &str) {
        let extra = extra(json!({"context_management": {"type": kind, "boundary": "replace"}}));
        self.push(Step { source: "system", message: text(message), extra, ..Step::default() });
    }

    /// Notes that a call of the step at `place` started a sub-agent.
    pub fn add_subagent(&mut self, place: usize, call: usize, trajectory_id: String) {
        let Some(step) = self.steps.get_mut(place) else { return };
        let source_call_id = step.tool_calls.get(call).map(|call| call.tool_call_id.clone());
        let results = &mut step.observation.get_or_insert_default().results;
        let own = results.iter().position(|result| result.source_call_id == source_call_id).unwrap_or_else(|| {
            results.push(ObservationResult { source_call_id, ..ObservationResult::default() });
            results.len() - 1
        });
        results[own].subagent_trajectory_ref.push(SubagentRef { trajectory_id });
    }

    pub fn totals(&self, usage: Usage) -> FinalMetrics {
        FinalMetrics {
            total_prompt_tokens: usage.input_tokens,
            total_completion_tokens: usage.output_tokens,
            total_cached_tokens: usage.cache_read_tokens,
            total_cost_usd: usage.cost,
            total_steps: self.steps.len(),
            extra: other_counts(usage),
        }
    }

    fn push(&mut self, step: Step) {
        self.steps.push(Step { step_id: self.steps.len() + 1, ..step });
    }

    fn reply(&mut self, reply: &Reply, is_copied: bool) -> serde_json::Result<Step> {
        self.callers.extend(reply.tool_calls.iter().map(|call| (call.id.clone(), self.steps.len())));
        let metrics = (!is_copied && (reply.usage.is_some() || reply.has_tokens())).then(|| Metrics {
            prompt_tokens: reply.usage.map(|usage| usage.input_tokens),
            completion_tokens: reply.usage.map(|usage| usage.output_tokens),
            cached_tokens: reply.usage.map(|usage| usage.cache_read_tokens),
            cost_usd: reply.usage.and_then(|usage| usage.cost),
            prompt_token_ids: reply.prompt_token_ids.clone(),
            completion_token_ids: reply.token_ids.clone(),
            logprobs: reply.logprobs.iter().map(|token| token.logprob).collect(),
            extra: reply.usage.and_then(other_counts),
        });
        self.usage += reply.usage.filter(|_| !is_copied).unwrap_or_default();
        Ok(Step {
            source: "agent",
            message: text(&reply.content),
            reasoning_content: reply.reasoning.clone(),
            tool_calls: reply.tool_calls.iter().map(tool_call).collect::<Result<_, _>>()?,
            llm_call_count: metrics.is_some().then_some(1),
            metrics,
            is_copied_context: is_copied.then_some(true),
            extra: extra(json!({"stop": reply.stop, "seconds": reply.seconds})),
            ..Step::default()
        })
    }

    /// One that answers no call, such as what a command-line agent printed, gets a step of its own.
    fn add_result(&mut self, result: &ToolResult) {
        let caller = self.callers.get(&result.tool_call_id).copied();
        let (name, flags) = (caller.is_none().then_some(&result.name), Some(&result.flags).filter(|it| !it.is_empty()));
        let observed = ObservationResult {
            source_call_id: caller.map(|_| result.tool_call_id.clone()),
            content: Some(self.content(&result.content, &result.images)),
            extra: extra(json!({
                "name": name, "error": result.error, "flags": flags, "monitor": result.monitor, "seconds": result.seconds,
            })),
            ..ObservationResult::default()
        };
        let place = caller.unwrap_or_else(|| {
            self.push(Step { source: "system", ..Step::default() });
            self.steps.len() - 1
        });
        self.steps[place].observation.get_or_insert_default().results.push(observed);
    }

    fn content(&mut self, content: &str, images: &[Image]) -> Content {
        if images.is_empty() {
            return text(content);
        }
        let parts = Piece::all(content, images).map(|piece| match piece {
            Piece::Text(text) => Part::Text { text: text.into() },
            Piece::Image(image) => self.image(image).unwrap_or_else(|| Part::Text {
                text: format!("[an image of the type {}, which ATIF cannot hold]", image.media_type),
            }),
        });
        Content::Parts(parts.collect())
    }

    fn image(&mut self, image: &Image) -> Option<Part> {
        let kind = image.media_type.strip_prefix("image/").filter(|it| ["jpeg", "png", "gif", "webp"].contains(it))?;
        let bytes = BASE64_STANDARD.decode(&image.data).ok()?;
        let path = format!("images/{}.{kind}", hex::encode(Sha256::digest(&bytes)));
        self.images.insert(path.clone(), bytes);
        Some(Part::Image { source: ImageSource { media_type: image.media_type.clone(), path } })
    }
}

fn text(text: &str) -> Content {
    Content::Text(text.into())
}

fn tool_call(call: &transcript::ToolCall) -> serde_json::Result<ToolCall> {
    let is_object = serde_json::from_str::<Map<String, Value>>(&call.arguments).is_ok();
    Ok(ToolCall {
        tool_call_id: call.id.clone(),
        function_name: call.name.clone(),
        arguments: RawValue::from_string(if is_object { call.arguments.clone() } else { "{}".into() })?,
        extra: extra(json!({"raw_arguments": (!is_object).then_some(&call.arguments)})),
    })
}

fn other_counts(usage: Usage) -> Extra {
    let some = |count: u64| (count > 0).then_some(count);
    extra(json!({
        "cache_creation_input_tokens": some(usage.cache_write_tokens),
        "reasoning_tokens": some(usage.reasoning_tokens),
        "estimated": usage.estimated.then_some(true),
    }))
}
