//! The dashboards, alerts and autoscaler in `deploy/` name only metrics and labels that evalq exports.

use std::collections::BTreeSet;

use evalq_shared::telemetry::{self, metrics};
use evalq_shared::transcript::Usage;
use evalq_shared::trial::{EndedBy, TrialState};

const QUERYING_FILES: [&str; 4] = [
    include_str!("../../deploy/grafana/dashboards/fleet.json"),
    include_str!("../../deploy/grafana/dashboards/trials.json"),
    include_str!("../../deploy/prometheus/alerts.yml"),
    include_str!("../../deploy/kubernetes/autoscaling.yaml"),
];

fn names_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    words
        .filter(|word| ["evalq_", "gen_ai_", "messaging_", "error_"].iter().any(|ours| word.starts_with(ours)))
        .collect()
}

#[tokio::test]
async fn every_name_in_a_query_is_in_a_scrape() {
    let _telemetry = telemetry::init("test", true).unwrap();
    metrics::trial_finished(TrialState::Completed, Some(EndedBy::Submit), 1.);
    metrics::backlog(&[("plain".into(), 1, 1.)]);
    metrics::workers_alive(1);
    metrics::worker_load(1, 1, 1, 1);
    metrics::messages_sent("memory", "plain", 1);
    metrics::messages_consumed("memory", "plain", 1);
    metrics::store_transaction("claim");
    metrics::counter_call();
    metrics::model_call("local", "small", 1., Some("429"));
    metrics::model_usage("local", "small", &Usage { cost: Some(1.), ..Usage::default() });
    metrics::sandbox_started("docker", 1.);
    metrics::tool_call("bash", 1., true);

    let scrape = telemetry::prometheus_text();
    let exported = names_in(&scrape);
    for file in QUERYING_FILES {
        let queried = names_in(file);
        assert!(!queried.is_empty());
        assert_eq!(&queried - &exported, BTreeSet::new());
    }

    metrics::backlog(&[]);
    assert!(!telemetry::prometheus_text().contains("evalq_backlog_trials{"), "a lane that is gone is still reported");
}
