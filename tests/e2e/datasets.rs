//! What a row's cells come to mean in a trial.

use serde_json::json;

use crate::support::{Lab, bash, say, script, submit, tool_results};

#[test]
fn an_empty_path_sends_no_file() {
    let lab = Lab::new();
    lab.write("data/answers.txt", "secret");
    lab.write("data/notes.txt", "notes");
    let rows = [json!("notes.txt"), json!(""), json!(" "), json!("."), json!(null)].map(|file| {
        let mut row = script([bash("cat /files/* 2>/dev/null; echo end"), submit()]);
        row["file"] = file;
        row
    });
    // The scorer has the folder sent along, so a trial could be given it.
    let scorer = json!({"type": "command", "run": "test -f /key/answers.txt", "files": {"/key": {"path": "data"}}});
    let run = lab.run(
        json!({
            "dataset": rows,
            "tools": {"bash": {"builtin": "bash"}},
            "sandbox": {"files": {"/files/": {"path": "data/{{ row.file }}"}}},
            "scorers": {"ok": scorer},
        }),
        &[],
    );
    let seen = Vec::from_iter(lab.results(&run).iter().map(|trial| tool_results(trial)[0].content.trim().to_owned()));
    assert_eq!(seen, ["notesend", "end", "end", "end", "end"]);
    assert_eq!(run.scores["ok"].mean, Some(1.0));
}

#[test]
fn a_table_with_no_header_and_options_in_one_cell_is_scored() {
    let lab = Lab::new();
    lab.model.fix("last", say("ANSWER: C"));
    lab.write("rows.tsv", "Which are trees?\told oak|young elm|Both A and B\tC\n".repeat(6));
    let dataset = json!({"path": "rows.tsv", "columns": ["input", "choices", "target"]});
    let spec =
        json!({"model": "mock/last", "dataset": dataset, "shuffle": true, "scorers": {"ok": {"type": "choice"}}});
    let run = lab.run(spec, &[]);
    assert_eq!((run.trials.completed, run.scores["ok"].mean), (6, Some(1.0)));
}
