//! Made-up questions, the same on every machine.

use std::fs::File;
use std::io::{BufWriter, Write};

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::{Lab, say};

const WORDS: [&str; 12] =
    ["apples", "train", "each", "costs", "twice", "naïve", "\"quoted\",", "week", "then", "remain", "how", "many"];

/// The model that [`answer_questions`] sets up.
pub const MODEL: &str = "mock/answers";

/// Makes [`MODEL`] give one worked answer, of the usual length, that is right for half of the questions.
pub fn answer_questions(lab: &Lab) {
    lab.model.fix("answers", say(&format!("{}So the answer is 42", "First, 6 × 7 = 42 of them are left. ".repeat(8))));
}

/// Of about 300 bytes each.
pub fn questions(count: usize) -> impl Iterator<Item = Value> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(7);
    (0..count).map(move |n| {
        let words = Vec::from_iter((0..random.random_range(20..70)).map(|_| *WORDS.choose(&mut random).unwrap()));
        json!({"id": format!("q{n}"), "input": words.join(" ") + "?", "target": (42 + n % 2).to_string()})
    })
}

/// Writes rows as JSON Lines, and gives the file's name.
pub fn write_rows(lab: &Lab, rows: impl IntoIterator<Item = Value>) -> &'static str {
    let mut file = BufWriter::new(File::create(lab.path("rows.jsonl")).unwrap());
    rows.into_iter().for_each(|row| writeln!(file, "{row}").unwrap());
    "rows.jsonl"
}

/// An eval of one model call for each question.
pub fn quiz(lab: &Lab, count: usize) -> Value {
    answer_questions(lab);
    json!({"model": MODEL, "dataset": write_rows(lab, questions(count)), "scorers": {"correct": {"type": "numeric"}}})
}

pub fn with(mut eval: Value, key: &str, value: Value) -> Value {
    eval[key] = value;
    eval
}

/// Each way to run a sandbox on one machine: its title, the runtime, and the image.
pub fn backends() -> [(&'static str, &'static str, Option<String>); 3] {
    let image = Some(crate::support::test_image());
    [("bubblewrap", "auto", None), ("Native", "native", image.clone()), ("Docker", "docker", image)]
}
