//! A real Prometheus scrapes a live cluster, and answers the dashboards, alerts and autoscaler in `deploy/`.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{
    Cluster, Lab, OUTPUT_TOKENS, bash, call, free_address, get, http, say, script, submit, until, until_some,
};

const DASHBOARDS: [&str; 2] = [
    include_str!("../../deploy/grafana/dashboards/fleet.json"),
    include_str!("../../deploy/grafana/dashboards/trials.json"),
];
const AUTOSCALER: &str = include_str!("../../deploy/helm/templates/autoscaling.yaml");
const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/prometheus/alerts.yml");

const SETTINGS: &str = "
[providers.keyless]
api = 'openai-chat'
base_url = 'http://127.0.0.1:1/v1'
api_key_env = 'UNSET_API_KEY'

[prices.'mock/script']
input = 1.0
output = 2.0";

struct Prometheus {
    url: String,
}

impl Prometheus {
    fn ask(&self, path: &str, parameters: &[(&str, &str)]) -> Option<Value> {
        let response = http().get(format!("{}/api/v1/{path}", self.url)).query(parameters).send().ok()?;
        response.error_for_status().ok()?.json().ok()
    }

    /// One for each series. A quantile or a ratio of nothing is NaN, which is no data either.
    fn values(&self, query: &str) -> Vec<f64> {
        let answer = self.ask("query", &[("query", query)]).unwrap_or_else(|| panic!("refused: {query}"));
        let values = items(&answer["data"]["result"]).map(|series| series["value"][1].as_str().unwrap());
        values.map(|value| value.parse::<f64>().unwrap()).filter(|value| !value.is_nan()).collect()
    }

    #[track_caller]
    fn comes_to(&self, query: &str, values: &[f64]) {
        until(&format!("{query} is {values:?}"), || self.values(query) == values);
    }

    fn alerts(&self) -> Vec<String> {
        until_some("Prometheus has loaded the alerts", || {
            let answer = self.ask("rules", &[])?;
            let rules = answer["data"]["groups"][0]["rules"].as_array()?;
            Some(rules.iter().map(|rule| rule["query"].as_str().unwrap().into()).collect())
        })
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn dashboard_queries() -> Vec<String> {
    let dashboards = DASHBOARDS.map(|text| serde_json::from_str::<Value>(text).unwrap());
    let panels = dashboards.iter().flat_map(|dashboard| items(&dashboard["panels"]));
    let targets = panels.flat_map(|panel| items(&panel["targets"]));
    targets.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "5m")).collect()
}

fn autoscaler_query() -> &'static str {
    AUTOSCALER.split_once("query: |").unwrap().1.split_once("ignoreNullValues").unwrap().0
}

/// One trial that touches every metric of tools and scorers, and is throttled until the model is healed.
fn busy_eval() -> Value {
    let score = || call("run_scorer", json!({"name": "ok"}));
    let calls = bash("true").and(call("bash", "{")).and(call("PRIVATE", "{}")).and(score()).and(score());
    let mut row = script([calls.failing(429, "rate_limit_exceeded"), submit()]);
    row["id"] = json!("PRIVATE");
    json!({
        "name": "PRIVATE",
        "dataset": [row],
        "tools": {
            "bash": {"builtin": "bash"},
            "run_scorer": {"builtin": "run_scorer", "scorers": [{"name": "ok", "max_calls": 1}]},
        },
    })
}

fn questions(model: &str, count: usize) -> Value {
    let mut row = script([say("42").behind("gate")]);
    row["target"] = json!("42");
    json!({"model": model, "dataset": vec![row; count], "scorers": {"right": {"type": "numeric"}}})
}

#[test]
fn every_query_has_data_on_a_live_cluster_and_two_coordinators_count_nothing_twice() {
    let lab = Lab::with_settings(SETTINGS);
    let mut cluster = Cluster::new(&lab);
    let mut second = cluster.another_coordinator();
    let workers = [(); 2].map(|()| {
        let address = free_address().to_string();
        (cluster.worker_with(&["--concurrency", "2"], &[("EVALQ_METRICS_LISTEN", &address)]), address)
    });
    let coordinators = [cluster.coordinator.url(), second.url()].map(|url| url.replace("http://", ""));
    let targets = [&coordinators[0], &coordinators[1], &workers[0].1, &workers[1].1];
    for target in targets {
        until("it is ready, and says so with no token", || get(&format!("http://{target}/healthz")).is_some());
    }

    let scrape = json!({"job_name": "evalq", "scrape_interval": "1s", "static_configs": [{"targets": targets}]});
    lab.write("prometheus.yml", json!({"rule_files": [ALERTS], "scrape_configs": [scrape]}).to_string());
    let address = free_address();
    let _process = lab.start(
        Command::new("prometheus")
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=series"])
            .arg(format!("--web.listen-address={address}"))
            .current_dir(lab.path("")),
    );
    let prometheus = Prometheus { url: format!("http://{address}") };
    let (no_coordinator, alerts): (Vec<_>, _) =
        prometheus.alerts().into_iter().partition(|query| query.starts_with("absent"));

    // Four trials running, three behind them, and five that no worker has the key for.
    let stuck = lab.submit(questions("keyless/script", 5));
    let held = lab.submit(questions("mock/script", 7));
    until("both workers are full", || lab.model.arrivals("gate") == 4);
    prometheus.comes_to("evalq_workers", &[2., 2.]);
    prometheus.comes_to("sum by (instance) (evalq_backlog_trials)", &[8., 8.]);
    prometheus.comes_to(autoscaler_query(), &[12.]);
    lab.model.open("gate");
    lab.wait(&held);

    let (before, throttled) = (lab.model.requests(), lab.submit(busy_eval()));
    until("the model has throttled", || lab.model.requests() > before);
    lab.model.heal();
    lab.wait(&throttled);

    // A rate needs a series to grow between scrapes, on whichever worker takes the trial. Some worker takes two.
    for finished in [8., 9., 10.] {
        prometheus.comes_to("sum(evalq_trials_finished_total)", &[finished]);
        lab.run(busy_eval(), &[]);
    }
    prometheus.comes_to("sum(evalq_trials_finished_total)", &[11.]);
    // With each threshold made into a sum, an alert has data whether or not it would fire.
    let unconditional = alerts.iter().map(|query| query.replace(" > ", " + ").replace(" == ", " + "));
    for query in dashboard_queries().into_iter().chain(unconditional) {
        // At any time so far, since a model's gauges go soon after its last call.
        let so_far = format!("last_over_time(({query})[10m:1s])");
        until(&format!("there is data for {query}"), || !prometheus.values(&so_far).is_empty());
    }

    // Seven trials of one reply, and four of two.
    prometheus
        .comes_to("sum(gen_ai_client_token_usage_sum{gen_ai_token_type='output'})", &[15. * OUTPUT_TOKENS as f64]);
    prometheus.comes_to("sum(evalq_scorer_calls_total) by (outcome)", &[4., 4.]);
    let unserved = alerts.iter().find(|query| query.contains("unless")).unwrap();
    prometheus.comes_to(unserved, &[5.]);
    let series = prometheus.ask("series", &[("match[]", "{job='evalq'}")]).unwrap().to_string();
    assert!(series.contains("evalq_workers") && !series.contains("PRIVATE") && !series.contains(&throttled.id.0));

    lab.evalq(&["cancel", &stuck.id.0]).answers();
    prometheus.comes_to("evalq_backlog_trials", &[]);
    second.process.kill();
    prometheus.comes_to("evalq_workers", &[2.]);
    prometheus.comes_to(autoscaler_query(), &[0.]);
    prometheus.comes_to(&no_coordinator[0], &[]);
    cluster.coordinator.process.kill();
    prometheus.comes_to(&no_coordinator[0], &[1.]);
    prometheus.comes_to(autoscaler_query(), &[]);
}
