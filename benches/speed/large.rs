//! Runs whose trials are large: long prompts, long streamed replies, and an image in each row.

use axum::Router;
use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::routing::post;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::data::{MODEL, answer_questions, questions, write_rows};
use crate::measure::{self, Table, evalq, median};
use crate::pages::Pages;
use crate::support::server::Server;
use crate::support::{Cluster, Lab, png};

const SIZES: [usize; 2] = [100, 1000];
const PROMPT_WORDS: usize = 15_000;
const REPLY_EVENTS: usize = 4000;
const IMAGE_BYTES: usize = 200_000;

type Shape = fn(&Lab, usize) -> Value;

pub fn large() {
    let streaming = streaming_model();
    let settings = format!("[providers.streaming]\napi = 'openai-chat'\nbase_url = '{}/v1'", streaming.url());
    let shapes: [(_, Shape); _] = [("prompts", long_prompts), ("replies", long_replies), ("images", images)];
    for clustered in [false, true] {
        let mut table = Table::default();
        for (name, shape) in shapes {
            for size in SIZES {
                table.column(format!("{}, {size} {name}", if clustered { "Cluster" } else { "Embedded" }));
                let lab = Lab::with_settings(&settings);
                answer_questions(&lab);
                let cluster = clustered.then(|| Cluster::new(&lab));
                let _worker = cluster.as_ref().map(|cluster| cluster.worker(&[]));
                let mut eval = shape(&lab, size);
                eval["scorers"] = json!({"correct": {"type": "numeric"}});
                commands(&mut table, &lab, eval, &Pages::of(&lab, cluster.as_ref()));
            }
        }
        table.print();
        println!();
    }
}

fn commands(table: &mut Table, lab: &Lab, eval: Value, pages: &Pages) {
    let mut measured = measure::run(lab, eval, &[]);
    table.cell("`run`", &measured);
    let run = measured.run();
    assert_eq!(run.scores["correct"].mean, Some(0.5));
    let id = run.id.0;
    table.cell("`results`", evalq(lab, &["results", &id]));
    for format in ["csv", "parquet", "inspect", "atif"] {
        table.cell(&format!("`export`, {format}"), evalq(lab, &["export", &id, "--format", format]));
    }
    for (row, page) in [
        ("Page: the run", format!("run?run={id}")),
        ("Page: a search that finds nothing", format!("run?run={id}&q=the+elephant")),
        ("Page: a trial", format!("trial?run={id}&n=0")),
    ] {
        table.cell(row, median(|| pages.get(&page)));
    }
}

/// Made-up words, of which a few are common and most are rare, so that they compress about as prose does.
fn words(seed: u64) -> impl Iterator<Item = String> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    std::iter::repeat_with(move || {
        let rank = 50_000_f64.powf(random.random()) as u64;
        let mut spelling = Xoshiro256PlusPlus::seed_from_u64(rank);
        String::from_iter((0..=rank.ilog(3)).map(|_| spelling.random_range('a'..='z')).chain([' ']))
    })
}

fn long_prompts(lab: &Lab, size: usize) -> Value {
    let rows = (0..).zip(questions(size)).map(|(seed, mut row)| {
        row["input"] = String::from_iter(words(seed).take(PROMPT_WORDS)).into();
        row
    });
    json!({"model": MODEL, "dataset": write_rows(lab, rows)})
}

fn long_replies(lab: &Lab, size: usize) -> Value {
    json!({"model": "streaming/long", "dataset": write_rows(lab, questions(size))})
}

fn images(lab: &Lab, size: usize) -> Value {
    let (mut random, mut noise) = (Xoshiro256PlusPlus::seed_from_u64(7), vec![0; IMAGE_BYTES]);
    for n in 0..size {
        random.fill_bytes(&mut noise);
        lab.write(&format!("images/q{n}.png"), [&png(0), &noise[..]].concat());
    }
    let input =
        json!([{"role": "user", "content": [{"text": "{{ row.input }}"}, {"image": "images/{{ row.id }}.png"}]}]);
    json!({"model": MODEL, "dataset": write_rows(lab, questions(size)), "input": input})
}

/// Always gives the same reply, a word to an event, with the fields that OpenAI's events have.
fn streaming_model() -> Server {
    let event = |delta: Value, finish_reason: Option<&str>| {
        let choice = json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": finish_reason});
        let chunk = json!({
            "id": "chatcmpl-0123456789abcdefghijklmnopqrs", "object": "chat.completion.chunk", "created": 1_800_000_000,
            "model": "long", "service_tier": "default", "system_fingerprint": "fp_0123456789", "choices": [choice],
            "usage": null,
        });
        format!("data: {chunk}\n\n")
    };
    let said = words(0).take(REPLY_EVENTS).chain(["\nANSWER: 42".into()]);
    let events = String::from_iter(said.map(|word| event(json!({"content": word}), None)));
    let body = Bytes::from(events + &event(json!({}), Some("stop")) + "data: [DONE]\n\n");
    let reply = async move |_: Bytes| ([(CONTENT_TYPE, "text/event-stream")], body);
    Server::http(Router::new().route("/v1/chat/completions", post(reply)))
}
