//! Several evals on several models as one table, and what results say of their run.

use evalq_core::report::RunStatus;
use serde_json::{Value, json};

use crate::support::{Cluster, Lab, say};

/// Two evals on three models, of which `mock/good` is right and `mock/bad` is wrong. Only the first has enough samples
/// to show that.
pub fn sweep(lab: &Lab) -> Vec<RunStatus> {
    lab.model.fix("good", say("42"));
    lab.model.fix("bad", say("41"));
    for (folder, samples) in [("sums", 12), ("riddles", 6)] {
        let rows = (0..samples).map(|n| json!({"input": format!("{folder} {n}"), "target": "42", "level": n % 2}));
        let eval =
            json!({"dataset": Value::from_iter(rows), "params": {"k": 1}, "scorers": {"ok": {"type": "numeric"}}});
        lab.write(&format!("{folder}/eval.json"), eval.to_string());
    }
    lab.json(&["run", "sums", "riddles", "--model", "mock/good,mock/bad,mock/other"])
}

fn a_sweep_becomes_a_table(lab: &Lab) {
    let runs = sweep(lab);
    let table = [&["table"], &*Vec::from_iter(runs.iter().map(|run| &*run.id.0))].concat();
    let written = |flags: &[&str]| lab.evalq(&[&table, flags].concat()).exits(0).stdout;
    let expected = "\
| eval | score | mock/good | mock/bad | mock/other |
| --- | --- | ---: | ---: | ---: |
| eval (sums) | ok | **1.000 ± 0.000** | 0.000 ± 0.000 ↓ | **1.000 ± 0.000** |
| eval (riddles) | ok | **1.000 ± 0.000** | 0.000 ± 0.000 | **1.000 ± 0.000** |
";
    assert!(written(&["--format", "markdown"]).starts_with(expected), "{}", written(&[]));
    // Six samples give p = 1/32, which three pairs make 3/32.
    let grid: Value = lab.json(&table);
    let cell = &grid["rows"][1]["cells"][1];
    assert!((cell["p_value"].as_f64().unwrap() - 0.09375).abs() < 1e-9, "{cell}");
    assert_eq!((&cell["run"], &cell["per_trial"]["tokens"]), (&json!(runs[4].id), &json!(110.)));
    assert!(lab.evalq(&[&table, &["--score", "ko"][..]].concat()).exits(2).stderr.contains("they have `ok`"));

    let trial = &lab.results(&runs[1])[1];
    assert_eq!((&trial.run, trial.model.as_deref()), (&runs[1].id, Some("mock/bad")));
    assert_eq!((&trial.params["k"], &trial.row["level"]), (&json!(1), &json!(1)));
    let csv = lab.evalq(&["export", &runs[1].id.0, "--output", "-"]).exits(0).stdout;
    let end = format!(r#"41,{},"eval (sums)","mock/bad",1,"sums 1",42,1"#, runs[1].id);
    assert!(csv.lines().nth(2).unwrap().replace('"', "").ends_with(&end.replace('"', "")), "{csv}");

    let eval: Value = lab.json(&["status", &runs[1].id.0, "--eval"]);
    assert_eq!((&eval["model"], &eval["scorers"]["ok"]["type"]), (&json!("mock/bad"), &json!("numeric")));
}

#[test]
fn several_evals_and_models_make_one_table() {
    a_sweep_becomes_a_table(&Lab::new());
}

#[test]
fn several_evals_and_models_make_one_table_on_a_cluster() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    a_sweep_becomes_a_table(&lab);
}

#[test]
fn macro_averages_are_tested_too() {
    let lab = Lab::new();
    lab.model.fix("good", say("42"));
    lab.model.fix("bad", say("41"));
    let rows = Value::from_iter((0..12).map(|n| json!({"input": n.to_string(), "target": "42", "hard": n < 4})));
    let eval = json!({"dataset": rows, "group_by": "row.hard", "scorers": {"ok": {"type": "numeric"}}});
    let [good, bad] = ["mock/good", "mock/bad"].map(|model| lab.run(eval.clone(), &["--model", model]).id.0);
    let row = &lab.json::<Value>(&["table", &good, &bad])["rows"][1];
    assert_eq!((&row["is_macro"], &row["cells"][1]["significant"]), (&json!(true), &json!(true)));
    let compared = lab.evalq(&["compare", &good, &bad]).exits(0).stdout;
    assert!(compared.contains("Macro-average of ok, B - A: -1.000"), "{compared}");
}

#[test]
fn a_table_says_what_it_left_out_and_could_not_test() {
    let lab = Lab::new();
    let eval = |target, scorer| json!({"dataset": [{"input": "Hi", "target": target}], "scorers": {"ok": scorer}});
    let runs = ["42", "7"].map(|target| lab.run(eval(target, json!({"type": "numeric"})), &[]));
    let unscored = eval("42", json!({"type": "judge", "model": "mock/judge", "rubric": "Right?"}));
    lab.start_run(unscored, &[]).exits(1);
    let grid: Value = lab.json(&["table", &runs[0].id.0, &runs[1].id.0, "latest"]);
    assert_eq!(grid["columns"], json!(["mock/script", "mock/script (2)", "mock/script (3)"]));
    let cells = &grid["rows"][0]["cells"];
    assert!(cells[1]["untested"].as_str().unwrap().contains("row or target differs"));
    assert_eq!((&cells[2]["mean"], &cells[2]["incomplete"]), (&Value::Null, &json!(true)));
}
