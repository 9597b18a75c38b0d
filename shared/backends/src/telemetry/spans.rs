//! The spans that evalq makes. Each attempt is a trace of its own, linked to the submission of its run.
//!
//! Nothing here records a prompt, an output or an error's text, unless [`content::wanted`].

use std::collections::HashMap;
use std::ops::Range;
use std::time::SystemTime;

use evalq_core::transcript::{Message, Reply};
use evalq_core::trial::{EndedBy, RunId, Score};
use futures::TryFutureExt;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanBuilder, Status, TraceContextExt};
use opentelemetry::{Array, Context, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Instrument, Span, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::traces::TRACER;
use super::{content, names};

const TRACEPARENT: &str = "traceparent";

/// Does `work` inside `span`, which gets the error kind `failure` if it fails.
pub fn within<T, E>(
    span: Span,
    failure: &'static str,
    work: impl Future<Output = Result<T, E>>,
) -> impl Future<Output = Result<T, E>> {
    work.instrument(span.clone()).inspect_err(move |_| record_error(&span, failure))
}

pub fn submit(run: &RunId, run_name: &str) -> Span {
    info_span!("submit", { names::RUN_ID } = run.0.as_str(), "evalq.run.name" = run_name)
}

pub fn send(system: &'static str, lane: &str, messages: usize) -> Span {
    info_span!(
        "send",
        otel.name = ["send ", lane].concat(),
        otel.kind = "producer",
        { names::MESSAGING_SYSTEM } = system,
        { names::MESSAGING_OPERATION } = "send",
        { names::MESSAGING_OPERATION_TYPE } = "send",
        { names::DESTINATION } = lane,
        "messaging.batch.message_count" = signed(messages),
    )
}

pub struct AttemptInfo<'a> {
    /// `rabbitmq` or `memory`.
    pub system: &'static str,
    pub lane: &'a str,
    pub run: &'a RunId,
    pub sample_id: &'a str,
    pub epoch: u32,
    pub attempt: u32,
    /// The [`traceparent`] of the run's submission.
    pub submission: Option<&'a str>,
    /// When the claim was asked for and when it was granted.
    pub claimed: Range<SystemTime>,
}

/// The root of a new trace, whatever span is current.
pub fn attempt(info: AttemptInfo) -> Span {
    let span = info_span!(
        parent: None,
        "process",
        otel.name = ["process ", info.lane].concat(),
        otel.kind = "consumer",
        { names::MESSAGING_SYSTEM } = info.system,
        { names::MESSAGING_OPERATION } = "process",
        { names::MESSAGING_OPERATION_TYPE } = "process",
        { names::DESTINATION } = info.lane,
        { names::RUN_ID } = info.run.0.as_str(),
        "evalq.sample.id" = info.sample_id,
        "evalq.epoch" = i64::from(info.epoch),
        "evalq.attempt" = i64::from(info.attempt),
    );
    let Some(tracer) = TRACER.get().filter(|_| !span.is_disabled()) else { return span };
    if let Some(header) = info.submission {
        let headers = HashMap::from([(TRACEPARENT.to_owned(), header.to_owned())]);
        let submission = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        span.add_link(submission.span().span_context().clone());
    }
    // Claims are made in batches, before it is known which attempts they start.
    let claim = SpanBuilder::from_name("claim").with_start_time(info.claimed.start);
    let mut claim = claim.start_with_context(tracer, &span.context());
    opentelemetry::trace::Span::end_with_timestamp(&mut claim, info.claimed.end);
    span
}

pub fn sandbox_start(kind: &str) -> Span {
    info_span!("start sandbox", "evalq.sandbox.kind" = kind)
}

pub fn chat(provider: &str, model: &str) -> Span {
    info_span!(
        "chat",
        otel.name = ["chat ", model].concat(),
        otel.kind = "client",
        { names::OPERATION } = "chat",
        { names::PROVIDER } = provider,
        { names::MODEL } = model,
    )
}

pub fn execute_tool(name: &str, call_id: &str) -> Span {
    info_span!(
        "execute_tool",
        otel.name = ["execute_tool ", name].concat(),
        { names::OPERATION } = "execute_tool",
        { names::TOOL_NAME } = name,
        "gen_ai.tool.call.id" = call_id,
    )
}

pub fn score(scorer: &str) -> Span {
    info_span!("score", otel.name = ["score ", scorer].concat(), "evalq.scorer" = scorer)
}

pub fn checkpoint() -> Span {
    info_span!("checkpoint")
}

/// Adds a turn's usage to its [`chat`] span.
pub fn record_reply(span: &Span, asked: &[Message], reply: &Reply) {
    if span.is_disabled() {
        return;
    }
    let context = span.context();
    let span = context.span();
    let reasons = Array::String(vec![content::finish_reason(reply).into()]);
    span.set_attribute(KeyValue::new("gen_ai.response.finish_reasons", Value::Array(reasons)));
    if let Some(usage) = reply.usage {
        let totals =
            [("gen_ai.usage.input_tokens", usage.input_tokens), ("gen_ai.usage.output_tokens", usage.output_tokens)];
        let cached = [
            ("gen_ai.usage.cache_read.input_tokens", usage.cache_read_tokens),
            ("gen_ai.usage.cache_creation.input_tokens", usage.cache_write_tokens),
        ];
        let counts = totals.into_iter().chain(cached.into_iter().filter(|(_, count)| *count > 0));
        let cost = usage.cost.map(|cost| KeyValue::new("evalq.cost", cost));
        span.set_attributes(counts.map(|(name, count)| KeyValue::new(name, signed(count))).chain(cost));
    }
    if content::wanted() && span.is_recording() {
        span.set_attributes([
            KeyValue::new("gen_ai.input.messages", content::input(asked)),
            KeyValue::new("gen_ai.output.messages", content::output(reply)),
        ]);
    }
}

/// Takes a kind and no message, since a message may quote a prompt or a command's output.
pub fn record_error(span: &Span, kind: &'static str) {
    span.set_attribute(names::ERROR_TYPE, kind);
    span.set_status(Status::error(kind));
}

/// Says on an [`attempt`] span how its trial ended.
pub fn record_ending(span: &Span, ended_by: Option<EndedBy>) {
    if let Some(ended_by) = ended_by {
        span.set_attribute("evalq.ended_by", ended_by.as_str());
    }
}

pub fn record_score(span: &Span, name: &str, score: &Score) {
    if span.is_disabled() {
        return;
    }
    let value = match score.value {
        Some(value) => KeyValue::new("gen_ai.evaluation.score.value", value),
        None => KeyValue::new("gen_ai.evaluation.score.label", "unscored"),
    };
    let mut attributes = vec![KeyValue::new("gen_ai.evaluation.name", name.to_owned()), value];
    if let Some(explanation) = score.explanation.as_deref().filter(|_| content::wanted()) {
        attributes.push(KeyValue::new("gen_ai.evaluation.explanation", content::cut(explanation).to_owned()));
    }
    span.add_event("gen_ai.evaluation.result", attributes);
}

/// The W3C header that names a span to another process. `None` when traces are off.
pub fn traceparent(span: &Span) -> Option<String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers.remove(TRACEPARENT)
}

/// OTLP's only integer type.
fn signed(count: impl TryInto<i64>) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
