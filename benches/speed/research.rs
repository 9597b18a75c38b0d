//! Reusing a run, searching it, a table of many runs, and a fork of a long trial.

use serde_json::{Value, json};

use crate::data::{quiz, with};
use crate::measure::{self, Table, evalq, median, time};
use crate::pages::Pages;
use crate::support::{Cluster, Lab, bash, say, script, submit, tool_results};

const TRIALS: usize = 100_000;
/// Evals, models and samples.
const TABLE: (usize, usize, usize) = (10, 20, 200);
const TURNS: usize = 100;

pub fn research() {
    let mut table = Table::default();
    for clustered in [false, true] {
        table.column(if clustered { "Cluster" } else { "Embedded" });
        let lab = Lab::new();
        let cluster = clustered.then(|| Cluster::new(&lab));
        let _worker = cluster.as_ref().map(|cluster| cluster.worker(&[]));
        fork(&mut table, &lab);
        let pages = Pages::of(&lab, cluster.as_ref());
        grid(&mut table, &lab, &pages);
        reuse_and_search(&mut table, &lab, &pages);
    }
    table.print();
}

fn reuse_and_search(table: &mut Table, lab: &Lab, pages: &Pages) {
    let eval = quiz(lab, TRIALS);
    let mut first = median(|| measure::run(lab, eval.clone(), &[]));
    table.cell(&format!("{TRIALS} trials against an instant model"), &first);
    let id = first.run().id.0;
    let mut again = median(|| measure::run(lab, eval.clone(), &["--reuse", &id]));
    assert_eq!(again.run().reused_calls, TRIALS as u64);
    table.cell("The same, all reused", again);
    for (row, text) in [("A search of it that finds nothing", "the+elephant"), ("A search that finds a page", "apples")]
    {
        table.cell(row, median(|| pages.get(&format!("run?run={id}&q={text}"))));
    }
}

fn grid(table: &mut Table, lab: &Lab, pages: &Pages) {
    let (evals, models, samples) = TABLE;
    let models = Vec::from_iter((0..models).map(|n| format!("mock/model-{n}")));
    for (n, model) in models.iter().enumerate() {
        lab.model.fix(&model[5..], say(&(41 + n % 3).to_string()));
    }
    let mut ids = Vec::new();
    for n in 0..evals {
        let eval = with(quiz(lab, samples), "name", json!(format!("eval-{n}")));
        let runs: Vec<Value> = measure::run(lab, eval, &["--model", &models.join(",")]).json();
        ids.extend(runs.iter().map(|run| run["id"].as_str().unwrap().to_owned()));
    }
    let row = format!("The table's page, {} runs of {samples} samples", ids.len());
    table.cell(&row, pages.get(&format!("table?runs={}", ids.join(","))));
    let command = Vec::from_iter(["table"].into_iter().chain(ids.iter().map(String::as_str)));
    table.cell("`table` of them, with all its tests", median(|| evalq(lab, &command)));
}

fn fork(table: &mut Table, lab: &Lab) {
    let steps = (0..TURNS).map(|turn| bash(&format!("echo {turn} >>log; wc -l log"))).chain([submit()]);
    let eval = json!({"dataset": [script(steps)], "tools": {"bash": {"builtin": "bash"}}});
    let id = measure::run(lab, eval, &[]).run().id.0;
    let mut forked = median(|| evalq(lab, &["fork", &id, "1", "--turn", &TURNS.to_string(), "--json"]));
    let trial = &lab.results(&forked.run())[0];
    let commands: f64 = tool_results(trial).iter().filter_map(|result| result.seconds).sum();
    table.cell(&format!("A whole fork at turn {TURNS}, less its commands' time"), time(forked.seconds - commands));
}
