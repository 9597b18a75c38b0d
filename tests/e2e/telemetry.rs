//! What coordinators and workers tell a collector, and that a dead one does no harm.

use std::net::TcpListener;

use opentelemetry_proto::tonic::common::v1::any_value::Value::StringValue;
use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::{Value, json};

use crate::support::{API_KEY, Cluster, Collector, Lab, Service, bash, call, say, script, submit, until};

const PROTOCOLS: [&str; 2] = ["http/protobuf", "grpc"];

fn lab_exporting_to(endpoint: &str, protocol: &str) -> Lab {
    let lab = Lab::new();
    lab.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
    lab.set_env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
    lab
}

fn agent_eval() -> Value {
    json!({
        "dataset": [script([bash("echo PRIVATE").and(call("PRIVATE", "{}")), say("PRIVATE").and(submit())])],
        "tools": {"bash": {"builtin": "bash"}},
        "scorers": {"ok": {"type": "command", "run": "echo PRIVATE"}},
    })
}

#[track_caller]
fn named<'a>(spans: &'a [Span], start: &str) -> &'a Span {
    spans.iter().find(|span| span.name.starts_with(start)).unwrap_or_else(|| panic!("no `{start}`: {spans:?}"))
}

fn text<'a>(span: &'a Span, key: &str) -> Option<&'a str> {
    match span.attributes.iter().find(|attribute| attribute.key == key)?.value.as_ref()?.value.as_ref()? {
        StringValue(text) => Some(text),
        _ => None,
    }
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
        let named = |start| named(&spans, start);
        let (attempt, submission) = (named("process "), named("submit"));
        assert!(attempt.parent_span_id.is_empty());
        assert_eq!([attempt, submission].map(|span| text(span, "evalq.run.id")), [Some(run.id.0.as_str()); 2]);
        assert_eq!(text(attempt, "evalq.ended_by"), Some("submit"));
        assert_eq!(
            (&attempt.links[0].trace_id, &attempt.links[0].span_id),
            (&submission.trace_id, &submission.span_id)
        );
        for child in ["claim", "chat script", "execute_tool bash", "execute_tool unknown", "score ok"] {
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
        for url in Service::ALL.map(Service::shared_url) {
            assert!(!collector.saw(&format!(":{}@", url.password().unwrap_or_default())), "{}", url.scheme());
        }
    }
}

#[test]
fn a_refused_submission_is_a_failed_span() {
    let collector = Collector::start();
    let lab = lab_exporting_to(&collector.url(), "http/protobuf");
    lab.set_env("OTEL_BSP_SCHEDULE_DELAY", 50);
    let _cluster = Cluster::new(&lab);
    let mut eval = agent_eval();
    eval["tools"]["missing"] = json!({"library": "latest"});
    lab.start_run(eval, &[]).exits(2);
    until("the refusal is exported", || !collector.spans().is_empty());
    assert_eq!(text(named(&collector.spans(), "submit"), "error.type"), Some("not_admitted"));
}

#[test]
fn a_debug_line_that_quotes_an_output_stays_on_the_host() {
    let collector = Collector::start();
    let lab = lab_exporting_to(&collector.url(), "http/protobuf");
    lab.set_env("EVALQ_LOG", "evalq=debug");
    let mut eval = agent_eval();
    eval["sandbox"] = json!({"setup": "echo PRIVATE; false"});
    assert!(
        lab.start_run(eval, &[]).exits(1).stderr.lines().any(|line| line.contains("DEBUG") && line.contains("PRIVATE"))
    );
    assert!(!collector.spans().is_empty() && !collector.saw("PRIVATE"));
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
fn a_broken_endpoint_is_refused_without_its_password() {
    for protocol in PROTOCOLS {
        let lab = lab_exporting_to("http://user:PRIVATE@127.0.0.1:1/a b", protocol);
        let complaint = lab.start_run(agent_eval(), &[]).exits(2).stderr;
        assert!(complaint.contains("OTEL_EXPORTER_OTLP_ENDPOINT") && !complaint.contains("PRIVATE"), "{complaint}");
    }
}
