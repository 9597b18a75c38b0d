//! Each export, written to a file and read back.

use std::fs::File;
use std::io::{self, Read, Seek};

use evalq_core::report::RunStatus;
use evalq_core::trial::{LoggedTrial, TrialRecord};
use evalq_evalfile::spec::Eval;
use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::{Value, json};
use zip::ZipArchive;

use super::{ExportFormat, RowColumns, export};

fn trial(id: &str, changes: Value) -> TrialRecord {
    let mut trial = json!({
        "sample_id": id, "epoch": 1, "state": "completed", "attempts": 1, "input": "Why?", "target": "So.",
        "output": "So.", "scores": {"ok": {"value": 1.0}}, "messages": [{"role": "user", "content": "Why?"}],
    });
    trial.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value(trial).unwrap()
}

fn run() -> RunStatus {
    let run = json!({
        "id": "abc", "name": "demo", "model": "m/x", "state": "completed", "created_at": "2026-01-01T00:00:00Z",
        "seconds": 1.0, "epochs": 2, "partial": false, "usage": {},
        "trials": {"total": 2, "pending": 0, "running": 0, "completed": 2, "errored": 0, "cancelled": 0},
        "scores": {"ok": {"mean": 0.5, "scored": 1, "unscored": 1, "reductions": {
            "max": {"mean": 0.5, "scored": 1, "unscored": 1}, "mean": {"mean": 0.25, "scored": 1, "unscored": 1},
        }}},
        "metrics": {"weighted": {"value": 0.75}},
    });
    serde_json::from_value(run).unwrap()
}

fn try_export(format: ExportFormat, trials: impl Iterator<Item = io::Result<TrialRecord>>) -> io::Result<File> {
    let eval = json!({"epochs": 2, "reduce": "max", "scorers": {"ok": {"type": "exact"}}});
    let (mut file, trials, mut rows) = (tempfile::tempfile()?, Vec::from_iter(trials), RowColumns::default());
    trials.iter().flatten().for_each(|trial| rows.add(&trial.row));
    export(
        format,
        &run(),
        &serde_json::from_value::<Eval>(eval)?.compile(&Default::default()),
        None,
        &rows,
        trials.into_iter().map(|record| Ok(LoggedTrial { record: record?, events: Vec::new() })),
        file.try_clone()?,
    )?;
    file.rewind()?;
    Ok(file)
}

fn exported(format: ExportFormat, trials: impl IntoIterator<Item = TrialRecord>) -> File {
    try_export(format, trials.into_iter().map(Ok)).unwrap()
}

fn csv_column(trials: impl IntoIterator<Item = TrialRecord>, name: &str) -> Vec<String> {
    let mut reader = csv::Reader::from_reader(exported(ExportFormat::Csv, trials));
    let place = reader.headers().unwrap().iter().position(|header| header == name).unwrap();
    reader.records().map(|record| record.unwrap()[place].to_owned()).collect()
}

fn member(log: &mut ZipArchive<File>, name: &str) -> Value {
    serde_json::from_reader(log.by_name(name).unwrap()).unwrap()
}

fn inspect(trials: impl IntoIterator<Item = TrialRecord>) -> ZipArchive<File> {
    ZipArchive::new(exported(ExportFormat::Inspect, trials)).unwrap()
}

#[test]
fn no_csv_cell_starts_a_formula() {
    let formulas = ["=1+1", "+1", "-1+2", "@SUM(A1)", "  =1", "\n=1", "\u{1}\u{200b}=1", "\tx", "\rx", "＝1"];
    let trials =
        formulas.map(|text| trial(text, json!({"output": text, "input": text, "target": text, "group": text})));
    for name in ["sample_id", "output", "input", "target", "group"] {
        assert_eq!(csv_column(trials.clone(), name), formulas.map(|text| format!("'{text}")));
    }
}

#[test]
fn csv_keeps_other_text_and_negative_scores() {
    let text = "a \"b\",\r\n=é;";
    let trials = [
        trial("1", json!({"output": text, "scores": {"ok": {"value": -2.5}}})),
        trial("2", json!({"output": "a\0b", "scores": {"ok": {"value": null}}})),
        trial("3", json!({"state": "errored"})),
    ];
    assert_eq!(csv_column(trials.clone(), "output"), [text, "a\u{fffd}b", "So."]);
    assert_eq!(csv_column(trials, "score_ok"), ["-2.5", "", ""]);
    let mut empty = String::new();
    exported(ExportFormat::Csv, []).read_to_string(&mut empty).unwrap();
    assert!(empty.starts_with("\u{feff}\"sample_id\",") && empty.ends_with("\"model\"\r\n"));
}

#[test]
fn parquet_is_typed_and_exact() {
    let trials = [trial("007", json!({"output": "=a\0"})), trial("2", json!({"state": "pending", "scores": {}}))];
    let reader = SerializedFileReader::new(exported(ExportFormat::Parquet, trials)).unwrap();
    let rows: Vec<_> = reader.into_iter().map(|row| row.unwrap().to_json_value()).collect();
    let cells = |row: &Value| json!([row["sample_id"], row["epoch"], row["score_ok"], row["output"]]);
    assert_eq!(rows.iter().map(cells).collect::<Value>(), json!([["007", 1, 1.0, "=a\0"], ["2", 1, null, "So."]]));
    assert_eq!(rows[0]["messages"], r#"[{"role":"user","content":"Why?"}]"#);
}

#[test]
fn the_datasets_columns_get_the_type_that_holds_all_their_values() {
    let rows = [
        json!({"n": 1, "x": 1, "mixed": 1, "a/b": "=1", "metadata": {"level": "hard"}}),
        json!({"n": null, "x": 0.5, "mixed": [true], "late": 9007199254740993_u64}),
    ];
    let scores = json!({"ok": {"value": 1, "answer": "So"}});
    let trials = rows.map(|row| trial("1", json!({"row": row, "scores": scores})));
    assert_eq!(csv_column(trials.clone(), "row_a/b"), ["'=1", ""]);
    let reader = SerializedFileReader::new(exported(ExportFormat::Parquet, trials)).unwrap();
    let names = ["row_n", "row_x", "row_mixed", "row_metadata.level", "row_late", "answer_ok", "run", "model"];
    let cells = |row: Value| Value::from_iter(names.map(|name| row[name].clone()));
    let expected = json!([
        [1, 1.0, "1", "hard", null, "So", "abc", "m/x"],
        [null, 0.5, "[true]", null, "9007199254740993", "So", "abc", "m/x"],
    ]);
    assert_eq!(Value::from_iter(reader.into_iter().map(|row| cells(row.unwrap().to_json_value()))), expected);
}

#[test]
fn parquet_row_groups_are_bounded() {
    let large = trial("1", json!({"output": "x".repeat(12 << 20)}));
    let reader = SerializedFileReader::new(exported(ExportFormat::Parquet, std::iter::repeat_n(large, 4))).unwrap();
    assert!(reader.metadata().row_groups().iter().map(|group| group.num_rows()).eq([3, 1]));
}

#[test]
fn a_failure_to_read_trials_fails_the_export() {
    for format in [ExportFormat::Csv, ExportFormat::Parquet, ExportFormat::Inspect, ExportFormat::Atif] {
        let trials = [Ok(trial("1", json!({}))), Err(io::Error::other("gone"))];
        assert_eq!(try_export(format, trials.into_iter()).unwrap_err().to_string(), "gone");
    }
}

#[test]
fn an_inspect_log_holds_finished_trials_and_no_null_score() {
    let mut log = inspect([
        trial("a", json!({"scores": {"ok": {"value": 0.0}}, "ended_by": "turns"})),
        trial("a", json!({"epoch": 2})),
        trial("b", json!({"scores": {"ok": {"value": null, "explanation": "no verdict"}}})),
        trial("b", json!({"epoch": 2, "state": "errored", "error": "400"})),
        trial("c", json!({"state": "pending"})),
    ]);
    let summaries = member(&mut log, "summaries.json");
    assert_eq!((summaries.as_array().unwrap().len(), &summaries[3]["error"]), (4, &json!("400")));
    assert_eq!(member(&mut log, "samples/a_epoch_1.json")["limit"], json!({"type": "turn", "limit": 250.0}));
    let unscored = member(&mut log, "samples/b_epoch_1.json");
    assert_eq!((&unscored["scores"], &unscored["metadata"]["unscored"]), (&json!({}), &json!({"ok": "no verdict"})));
    let reductions = json!([{"scorer": "ok", "reducer": "max", "samples": [{"sample_id": "a", "value": 1.0}]}]);
    assert_eq!(member(&mut log, "reductions.json"), reductions);
    let scores = &member(&mut log, "header.json")["results"]["scores"];
    assert_eq!(scores[0]["metrics"], json!({"mean": {"name": "mean", "value": 0.5, "params": {}}}));
    assert_eq!((&scores[1]["reducer"], &scores[1]["metrics"]["mean"]["value"]), (&json!("mean"), &json!(0.25)));
    assert_eq!(scores[2]["metrics"]["weighted"]["value"], 0.75);
}

#[test]
fn an_inspect_log_lists_its_samples_and_keeps_answers_and_cut_replies() {
    let reply = json!({"role": "assistant", "content": "So", "usage": {"input_tokens": 3, "output_tokens": 16}});
    let scores = json!({"ok": {"value": 0.0, "cause": "unread"}});
    let mut log = inspect([
        trial("a", json!({"scores": {"ok": {"value": 1.0, "answer": "B"}}})),
        trial("a", json!({"epoch": 2, "ended_by": "length", "messages": [reply], "scores": scores})),
        trial("b", json!({})),
    ]);
    assert_eq!(member(&mut log, "header.json")["eval"]["dataset"]["sample_ids"], json!(["a", "b"]));
    assert_eq!(member(&mut log, "samples/a_epoch_1.json")["scores"]["ok"]["answer"], "B");
    assert_eq!(member(&mut log, "summaries.json")[0]["scores"]["ok"]["answer"], "B");
    let cut = member(&mut log, "samples/a_epoch_2.json");
    assert_eq!(cut["limit"], json!({"type": "token", "limit": 16.0}));
    assert_eq!(cut["scores"]["ok"]["metadata"]["cause"], "unread");
}

#[test]
fn every_inspect_sample_is_found_by_the_id_in_its_summary() {
    let long = "é".repeat(40_000);
    let ids = ["org/name", "a_epoch_1", "a-epoch_1", "a_epoch", "../up", "n\0l", "n\0k", "", &long];
    let mut log = inspect(ids.map(|id| trial(id, json!({}))));
    let summaries = member(&mut log, "summaries.json");
    assert_eq!(summaries[0]["id"], "org/name");
    for (place, id) in ids.into_iter().enumerate() {
        let name = format!("samples/{}_epoch_1.json", summaries[place]["id"].as_str().unwrap());
        assert_eq!(name.split_once("_epoch_").unwrap().1, "1.json");
        assert!(!name.contains("../") && !name.contains('\0'));
        let sample = member(&mut log, &name);
        assert_eq!(sample["metadata"].get("sample_id").unwrap_or(&sample["id"]), id);
    }
}

#[test]
fn inspect_events_follow_the_transcript() {
    let image = json!({"media_type": "image/png", "data": "AAAA", "at": 2});
    let input = [
        json!({"role": "assistant", "content": "An example."}),
        json!({"role": "user", "content": "é?", "images": [image]}),
    ];
    let call = |arguments| json!({"id": "same", "name": "bash", "arguments": arguments});
    let result = json!({"role": "tool", "name": "bash", "tool_call_id": "same", "content": "out"});
    let calls = json!({"role": "assistant", "content": "", "tool_calls": [call(r#"{"cmd": "ls"}"#), call("{oops")]});
    let messages = json!([input[0], input[1], calls, result, result, {"role": "assistant", "content": "Done."}]);
    let mut log = inspect([trial("1", json!({"input": input, "messages": messages}))]);
    let sample = member(&mut log, "samples/1_epoch_1.json");

    let events = sample["events"].as_array().unwrap();
    assert!(events.iter().map(|event| &event["event"]).eq(["model", "tool", "tool", "model", "score"]));
    assert_eq!((&events[1]["arguments"], &events[2]["arguments"]), (&json!({"cmd": "ls"}), &json!({"raw": "{oops"})));
    assert_eq!(events[3]["input"].as_array().unwrap().len(), 2);
    let parts = json!([
        {"type": "text", "text": "é"},
        {"type": "image", "image": "data:image/png;base64,AAAA"},
        {"type": "text", "text": "?"},
    ]);
    assert_eq!(sample["messages"][1]["content"], parts);
}
