//! What coordinators and workers tell a collector, and that a dead one does no harm.

use std::net::TcpListener;

use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::{Value, json};

use crate::support::{API_KEY, Cluster, Collector, Lab, bash, free_address, get, say, script, submit, until};

const PROTOCOLS: [&str; 2] = ["http/protobuf", "grpc"];

fn lab_exporting_to(endpoint: &str, protocol: &str) -> Lab {
    let lab = Lab::new();
    lab.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
    lab.set_env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
    lab
}

fn agent_eval() -> Value {
    json!({
        "dataset": [script([bash("echo PRIVATE"), say("PRIVATE").and(submit())])],
        "tools": {"bash": {"builtin": "bash"}},
        "scorers": {"ok": {"type": "command", "run": "echo PRIVATE"}},
    })
}

#[test]
fn an_attempt_is_one_trace_linked_to_its_submission_with_no_prompt_or_key() {
    for protocol in PROTOCOLS {
        let collector = Collector::start();
        let lab = lab_exporting_to(&collector.url(), protocol);
        let cluster = Cluster::new(&lab);
        let worker = cluster.worker(&[]);
        let run = lab.run(agent_eval(), &[]);
        worker.terminate();
        cluster.coordinator.process.terminate();

        let spans = collector.spans();
        let named = |start: &str| -> &Span {
            spans.iter().find(|span| span.name.starts_with(start)).unwrap_or_else(|| panic!("no `{start}`: {spans:?}"))
        };
        let (attempt, submission) = (named("process "), named("submit"));
        assert!(attempt.parent_span_id.is_empty());
        assert_eq!(
            (&attempt.links[0].trace_id, &attempt.links[0].span_id),
            (&submission.trace_id, &submission.span_id)
        );
        for child in ["claim", "chat script", "execute_tool bash", "score ok"] {
            assert_eq!(named(child).parent_span_id, attempt.span_id, "{child}");
        }
        assert_eq!(named("start sandbox").trace_id, attempt.trace_id);
        assert!(named("chat").attributes.iter().any(|attribute| attribute.key == "gen_ai.usage.input_tokens"));

        let metrics = collector.metrics();
        for name in ["gen_ai.client.token.usage", "messaging.client.sent.messages", "evalq.trials.finished"] {
            assert!(metrics.iter().any(|metric| metric.name == name), "{name}");
        }
        assert!(!format!("{metrics:?}").contains(&run.id.0));
        assert!(!collector.logs().is_empty());
        assert!(collector.saw("rabbitmq") && !collector.saw("PRIVATE") && !collector.saw(API_KEY));
    }
}

#[test]
fn prompts_are_exported_when_asked_for() {
    let collector = Collector::start();
    let lab = lab_exporting_to(&collector.url(), "http/protobuf");
    lab.set_env("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true");
    lab.run(agent_eval(), &[]);
    assert!(collector.saw("gen_ai.input.messages") && collector.saw("PRIVATE") && !collector.saw(API_KEY));
}

#[test]
fn a_collector_that_never_answers_loses_no_trial_and_holds_up_no_exit() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    for protocol in PROTOCOLS {
        let lab = lab_exporting_to(&format!("http://{}", silent.local_addr().unwrap()), protocol);
        // Far beyond the test's patience, so that any wait for an export fails it.
        lab.set_env("OTEL_EXPORTER_OTLP_TIMEOUT", 3_600_000);
        let rows = vec![json!({"input": "Well?", "target": "42"}); 500];
        let run = lab.run(json!({"dataset": rows, "scorers": {"right": {"type": "numeric"}}}), &[]);
        assert_eq!(run.scores["right"].scored, 500);
    }
}

#[test]
fn coordinators_and_workers_serve_metrics_with_no_token() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let address = free_address().to_string();
    let _worker = cluster.worker_with(&[], &[("EVALQ_METRICS_LISTEN", &address)]);
    until("the worker is ready", || get(&format!("http://{address}/healthz")).is_some());
    lab.run(agent_eval(), &[]);

    let shows = |url: &str, line: &str| get(&format!("{url}/metrics")).is_some_and(|text| text.contains(line));
    until("the coordinator counts the worker", || shows(&cluster.coordinator.url(), "evalq_workers 1"));
    until("the worker counts the tool call", || shows(&format!("http://{address}"), "gen_ai_tool_name=\"bash\""));
}
