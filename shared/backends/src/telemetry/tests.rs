//! What telemetry decides by itself. `tests/e2e/telemetry.rs` checks what leaves a real process.

use std::sync::Arc;
use std::time::SystemTime;

use evalq_core::transcript::{Message, Reply, ToolResult, Usage};
use evalq_core::trial::{RunId, Score};
use opentelemetry::trace::{SpanId, Status};
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use parking_lot::Mutex;

use super::otlp::Route;
use super::*;

fn route(variables: &[(&str, &str)]) -> anyhow::Result<Option<Route>> {
    Route::of("TRACES", |name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()))
}

#[test]
fn a_signal_is_exported_only_when_asked_for() {
    let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4318");
    let exported = |variables: &[(&str, &str)]| route(variables).unwrap().is_some();
    assert!(exported(&[endpoint]));
    assert!(exported(&[("OTEL_TRACES_EXPORTER", "console, otlp")]));
    assert!(!exported(&[]));
    assert!(!exported(&[("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", "http://127.0.0.1:4318/v1/logs")]));
    assert!(!exported(&[endpoint, ("OTEL_TRACES_EXPORTER", "none")]));
    assert!(!exported(&[endpoint, ("OTEL_SDK_DISABLED", "TRUE")]));
}

#[test]
fn a_signals_own_variables_win() {
    let found = route(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4318"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "https://127.0.0.1:4317"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "250"),
    ]);
    assert_eq!(found.unwrap(), Some(Route { grpc: true, tls: true, timeout: Duration::from_millis(250) }));
}

#[test]
fn an_unknown_protocol_is_refused_by_name() {
    let error = route(&[("OTEL_TRACES_EXPORTER", "otlp"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")]).unwrap_err();
    assert!(error.to_string().contains("http/json"), "{error}");
}

#[test]
fn captured_input_starts_after_the_models_last_turn() {
    let example = Message::Assistant(Reply { content: "example".into(), ..Reply::default() });
    let mut asked = vec![Message::user("question"), example];
    assert!(content::input(&asked).contains("question"));

    asked.push(Message::Assistant(Reply { usage: Some(Usage::default()), ..Reply::default() }));
    asked.push(Message::Tool(ToolResult { content: "€".repeat(100_000), ..ToolResult::default() }));
    let input = content::input(&asked);
    assert!(input.contains('€') && !input.contains("question") && input.len() < 17_000);
}

#[tokio::test(start_paused = true)]
async fn a_reading_that_is_not_renewed_lapses() {
    let workers = latest::Latest::new();
    workers.set(3);
    assert_eq!(workers.get(), Some(3));
    tokio::time::advance(latest::MAX_AGE).await;
    assert_eq!(workers.get(), None);
}

/// Accepts nothing while the test holds the lock.
#[derive(Clone, Debug, Default)]
struct Collected(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Collected {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().extend(batch);
        Ok(())
    }
}

fn one_attempt(submission: Option<&str>) {
    let attempt = spans::attempt(spans::AttemptInfo {
        system: "memory",
        lane: "plain",
        run: &RunId::random(),
        sample_id: "7",
        epoch: 1,
        attempt: 1,
        submission,
        claimed: SystemTime::now()..SystemTime::now(),
    });
    let _entered = attempt.enter();
    let reply = Reply { content: "PRIVATE".into(), usage: Some(Usage::default()), ..Reply::default() };
    spans::record_reply(&spans::chat("local", "small"), &[Message::user("PRIVATE")], &reply);
    spans::record_error(&spans::execute_tool("bash", "call_1"), "timeout");
    spans::record_score(&spans::score("tests"), "tests", &Score::of(1.).because("PRIVATE"));
    tracing::error!("PRIVATE");
}

#[test]
fn a_burst_of_attempts_outlasts_a_stalled_collector_as_linked_traces_without_content() {
    const ATTEMPTS: usize = 4000;
    let collected = Collected::default();
    let provider = traces::provider(collected.clone(), resource("test"), Deliveries::default());
    tracing::subscriber::with_default(tracing_subscriber::registry().with(traces::layer(&provider)), || {
        let _stalled = collected.0.lock();
        let submit = spans::submit(&RunId::random(), "burst");
        let header = traceparent(&submit);
        submit.in_scope(|| (0..ATTEMPTS).for_each(|_| one_attempt(header.as_deref())));
    });
    provider.shutdown_with_timeout(Duration::from_secs(60)).unwrap();

    let all = collected.0.lock();
    assert_eq!(all.len(), ATTEMPTS * 5 + 1);
    let (submit, [children @ .., attempt]) = (all.last().unwrap(), &all[..5]) else { unreachable!() };
    assert_eq!((&*attempt.name, attempt.parent_span_id), ("process plain", SpanId::INVALID));
    assert_eq!(attempt.links[0].span_context.span_id(), submit.span_context.span_id());
    assert_ne!(attempt.span_context.trace_id(), submit.span_context.trace_id());
    let names: Vec<_> = children.iter().map(|span| &*span.name).collect();
    assert_eq!(names, ["claim", "chat small", "execute_tool bash", "score tests"]);
    assert!(children.iter().all(|span| span.parent_span_id == attempt.span_context.span_id()));
    assert_eq!(children[2].status, Status::error("timeout"));
    assert!(!format!("{:?}", &all[..5]).contains("PRIVATE"));
}
