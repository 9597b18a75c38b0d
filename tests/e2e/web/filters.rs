//! Every filter of the sample table, on SQLite and on Postgres.

use evalq_core::report::RunStatus;
use evalq_core::tls::install_tls_provider;
use reqwest::Url;
use reqwest::blocking::Client;
use reqwest::header::{AUTHORIZATION, COOKIE, HeaderName, SET_COOKIE};
use reqwest::redirect::Policy;
use serde_json::{Value, json};

use super::{TOKEN, view};
use crate::support::{Cluster, Lab, http};

/// Sample `e` has no turns to replay, so it is errored. The score `number` is whatever was said. The input
/// of `b` is long enough to be a blob.
fn eval() -> Value {
    let said =
        [("a", "50%", "0.1"), ("b", "50%", "-2e-7"), ("c\"", "50", "10"), ("d", "é'\"", "words"), ("f", "50", "1")];
    let row = |(id, group, said)| json!({"id": id, "input": "?", "group": group, "replay": [{"say": said}]});
    let mut rows = Vec::from(said.map(row));
    rows.insert(4, json!({"id": "e", "input": "?", "group": "50", "replay": []}));
    rows[1]["input"] = format!("?{} Déjà VU", " and so on".repeat(7000)).into();
    rows[2]["input"] = "? École, Привет".into();
    let number = json!({"type": "command", "run": "cat", "stdin": "{{ output }}", "value": "stdout"});
    // Only `a` and `b` have the named value, and `c` has a 0 in its place.
    let run =
        r#"case $(cat) in 0.1) echo '{"score": 0, "x": 1}';; -*) echo '{"x": 0}';; 10) echo '{"score": 0}';; esac"#;
    let named = json!({"type": "command", "run": run, "stdin": "{{ output }}", "value": "json"});
    let scorers = json!({"number": number, "one": {"type": "exact"}, "named": named});
    json!({"model": "replay/it", "dataset": rows, "target": "1", "group_by": "row.group", "scorers": scorers})
}

/// Where the pages are, and the header that lets a request in.
struct Reader(Url, HeaderName, String);

/// The first letters of the samples in the table.
fn found(Reader(home, header, value): &Reader, query: &str) -> String {
    let request = http().get(home.join(&format!("run?run=latest&{query}")).unwrap()).header(header, value);
    let page = request.send().unwrap().error_for_status().unwrap().text().unwrap();
    if page.contains("This filter cannot be used") {
        return "refused".into();
    }
    page.split("<a class=\"name\"").skip(1).map(|link| &link.split_once('>').unwrap().1[..1]).collect()
}

fn check(reader: &Reader) {
    for (query, expected) in [
        ("", "abcdef"),
        ("state=errored", "e"),
        ("q=WORDS", "d"),
        ("q=éCOLE", "c"),
        ("q=пРИВЕТ", "c"),
        ("q=DÉJÀ+vu", "b"),
        ("q=1", "acf"),
        ("q=1&score=number&value=1..", "cf"),
        ("q=1&before=3", "ac"),
        ("q=%3F", "abcdef"),
        ("q=content", ""),
        ("q=%25", ""),
        ("q=w_rds", ""),
        ("q=%22%5C%00", ""),
        ("state=cancelled", ""),
        ("ended_by=reply", "abcdf"),
        ("ended_by=submit", ""),
        ("score=number&value=0.1", "a"),
        ("score=number&value=1", "f"),
        ("score=number&value=0.1..10", "acf"),
        ("score=number&value=..0", "b"),
        ("score=number&value=1..", "cf"),
        ("score=number&value=unscored", "d"),
        ("score=one&value=0", "abcd"),
        ("score=named.x&value=0", "bc"),
        ("score=named.x&value=unscored", "df"),
        ("score=%00%27&value=0", ""),
        ("group=50", "cef"),
        ("group=50%25", "ab"),
        ("group=é'%22", "d"),
        ("group=%00", ""),
        ("sample=c%22", "c"),
        ("sample=nobody", ""),
        ("group=50&state=completed&score=one&value=0", "c"),
        ("group=50&after=2", "ef"),
        ("group=50&before=5", "ce"),
        ("after=9223372036854775807", ""),
        ("state=asleep", "refused"),
        ("score=one&value=NaN", "refused"),
    ] {
        assert_eq!(found(reader, query), expected, "{query}");
    }
}

#[test]
fn on_sqlite() {
    let lab = Lab::new();
    lab.start_run(eval(), &[]).exits(1);
    let (_viewer, link) = view(&lab);
    install_tls_provider();
    let client = Client::builder().no_proxy().tls_certs_only([]).redirect(Policy::none()).build().unwrap();
    let signed_in = client.get(link.clone()).send().unwrap();
    check(&Reader(link, COOKIE, signed_in.headers()[SET_COOKIE].to_str().unwrap().into()));
}

#[test]
fn on_postgres() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let (home, worker) = (cluster.coordinator.url().parse().unwrap(), cluster.worker(&[]));
    lab.start_run(eval(), &[]).exits(1);
    let reader = Reader(home, AUTHORIZATION, format!("Bearer {TOKEN}"));
    check(&reader);

    worker.terminate();
    let unstarted: RunStatus = lab.submit(eval());
    lab.evalq(&["cancel", &unstarted.id.0]).answers();
    assert_eq!(["state=cancelled", "state=pending"].map(|query| found(&reader, query)), ["abcdef", ""]);
}
