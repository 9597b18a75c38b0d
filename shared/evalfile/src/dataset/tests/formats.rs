use std::io::Write;
use std::sync::Arc;

use flate2::write::GzEncoder;
use parquet::data_type::{ByteArrayType, FloatType, Int32Type};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::dataset::Row;
use crate::options::Options;
use crate::submission::tests::{Folder, brief};

const EXPECTED: [&str; 2] = ["1|Say \"007\"|007", "2|é, ok;\nfine|1.50"];
const CSV: &str = "input,target\n\"Say \"\"007\"\"\",007\n\"é, ok;\nfine\",1.50\n";
const FIRST: &str = r#"{"input": "Say \"007\"", "target": "007"}"#;
const SECOND: &str = r#"{"INPUT": "é, ok;\nfine", "Target ": 1.50}"#;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn read(name: &str, content: impl AsRef<[u8]>) -> Vec<String> {
    brief(&Folder::new().write(name, content).samples(&format!("dataset: {name}")))
}

/// The text as it is, and as other systems save it.
fn saved_forms(text: &str) -> Vec<Vec<u8>> {
    let marked = format!("\u{feff}{text}");
    vec![
        text.into(),
        text.trim_end().into(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        gzip(marked.as_bytes()),
        marked.into(),
    ]
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let with =
        |separator: &str| CSV.replace("\",", &format!("\"{separator}")).replace("t,t", &format!("t{separator}t"));
    for text in [
        CSV.to_owned(),
        with(";"),
        with("\t"),
        with("|"),
        with(", "),
        format!("sep=;\n{}", with(";")),
        format!("My questions, second draft\nInput\n\n{CSV},\n\n"),
        format!("Title;;\n;;\n{}", with(";")),
        CSV.replace("input,target", " Input , \"TARGET\""),
        ",input,,target,\n0,\"Say \"\"007\"\"\",,007,\n,,,,\n1,\"é, ok;\nfine\",,1.50\n".into(),
    ] {
        for (name, content) in ["rows.csv", "rows.TSV.gz"].iter().cycle().zip(saved_forms(&text)) {
            assert_eq!(read(name, content), EXPECTED, "{name}: {text}");
        }
    }
    assert_eq!(read("rows.tsv", "input\ttarget\n\"Stop,\" she said\t5\" nail\n"), ["1|\"Stop,\" she said|5\" nail"]);
}

#[test]
fn json_reads_the_same_however_it_was_saved() {
    let indented = |row: &str| row.replace('{', "{\n  ");
    for (name, text) in [
        ("rows.jsonl", format!("{FIRST}\n\n{SECOND}\n")),
        ("rows.jsonl", format!("[{FIRST}, {SECOND}]")),
        ("rows.ndjson", format!("{}\n{}\n", indented(FIRST), indented(SECOND))),
        ("rows.json", format!("[\n{FIRST},\n{SECOND}\n]\n")),
        ("rows.json", format!("{FIRST}\n{SECOND}\n")),
        ("rows.json", format!("{{\"canary\": [\"x\"], \"examples\": [{FIRST}, {SECOND}]}}")),
    ] {
        for content in saved_forms(&text) {
            assert_eq!(read(name, content), EXPECTED, "{name}: {text}");
        }
    }
}

#[test]
fn parquet_is_read_gzipped_or_not() {
    let columns = "required binary Input; required float target; required int32 id (DECIMAL(4,0));";
    let schema = parse_message_type(&format!("message rows {{ {columns} }}")).unwrap();
    let mut writer = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<ByteArrayType>().write_batch(&["a".into(), "b".into()], None, None).unwrap();
    column.close().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<FloatType>().write_batch(&[0.1, 2.5], None, None).unwrap();
    column.close().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int32Type>().write_batch(&[1, 2], None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    let bytes = writer.into_inner().unwrap();
    assert_eq!(read("rows.parquet", &bytes), ["1|a|0.1", "2|b|2.5"]);
    assert_eq!(read("rows.parquet.gz", gzip(&bytes)), ["1|a|0.1", "2|b|2.5"]);
    Folder::new().write("cut.parquet", &bytes[..40]).refuses("dataset: cut.parquet", "cut.parquet: Parquet");
}

#[test]
fn a_broken_file_is_refused_with_its_line_and_cause() {
    let cut = gzip(format!("{FIRST}\n").repeat(9).as_bytes());
    let deep = format!("{{\"a\": {}{}}}", "[".repeat(5000), "]".repeat(5000));
    for (name, content, words) in [
        ("a.csv", &b"input,target\na,b\nc,d,e\n"[..], "a.csv:3: the row has 3 cells and the header on line 1 has 2"),
        ("a.csv", b"input,target\n\"a\nb\",c\nd\n", "a.csv:4: the row has 1 cell"),
        ("a.csv", b"input,target\na,\"b\nc,d\n", "a.csv:2: a quote opens"),
        ("a.csv", b"input,target\n\"a,b\n\"c\",d\n", "a.csv:2: a quote opens"),
        ("a.csv", b"input,target,input\na,b,c\n", "a.csv:1: the header has the column `input` twice"),
        ("a.csv", b"input,target\na,b\ninput,target\n", "a.csv:3: the row repeats the header"),
        ("a.csv", b"input,target,Target\na,b,c\n", "a.csv:2: `target` could mean the column `target` or `Target`"),
        ("a.csv", b"input,target\na,b\ncaf\xe9,c\n", "a.csv:3: this is not UTF-8"),
        ("a.csv", b"question;answer\nx, y, z;b\n", "no column `input` among [`question`, `answer`]"),
        ("a.jsonl", b"\n{\"input\": \"a\",}\n", "a.jsonl:2: not valid JSON"),
        ("a.jsonl", b"{\"input\": NaN}\n", "JSON has no NaN"),
        ("a.jsonl", b"{\"input\": \"a\", \"input\": \"b\"}\n", "a.jsonl:1: the key `input` is given twice"),
        ("a.jsonl", b"{\"a\": [{\"b\": 1, \"b\": 2}]}\n", "the key `b` is given twice"),
        ("a.jsonl", b"7\n", "a row, which is a JSON object"),
        ("a.jsonl", deep.as_bytes(), "64 levels"),
        ("a.jsonl.gz", &cut[..cut.len() - 9], "cannot be read"),
        ("a.json", b"[\n{\n\"input\": 'a'}]", "a.json:3: not valid JSON"),
        ("a.json", b"[\n{\"input\": \"a\", \"target\": 1},\n", "a.json:3: the file ends before the list"),
        ("a.json", b"[\n{\"input\": \"a}]", "a.json:2: the row that starts here is never closed"),
        ("a.csv", b"```csv\ninput,target\na,b\n```\n", "a.csv: the file is inside a Markdown code fence"),
        ("a.jsonl", b"// rows\n", "JSON has no comments"),
        ("a.json", b"// rows\n[]", "a.json:1: JSON has no comments"),
        ("a.xlsx", b"", "save it as CSV"),
    ] {
        Folder::new().write(name, content).refuses(&format!("dataset: {name}"), words);
    }
}

#[test]
fn numbers_keep_their_meaning() {
    let folder = Folder::new();
    folder.write("rows.jsonl", r#"{"N": 123456789012345678901234567890, "price": 1.50, "any": [1.0, 2e3], "q": 7}"#);
    let eval = "dataset: rows.jsonl\nid: '{{ row.n }}'\ninput: '{{ row.price * 2 }}'\n";
    for (target, expected) in [("price", "1.50"), ("any", "1.0+2e3"), ("q", "7")] {
        let samples = folder.samples(&format!("{eval}target: '{{{{ row.{target} }}}}'"));
        assert_eq!(brief(&samples), [format!("123456789012345678901234567890|3.0|{expected}")]);
    }
}

#[test]
fn templates_find_a_column_by_any_spelling() {
    let folder = Folder::new();
    folder.write("rows.csv", "Task ID;question;a;A;_id;metadata\n007;Why?;1;2;x;\"{\"\"topic\"\": \"\"owls\"\"}\"\n");
    let eval = "dataset: rows.csv\nid: '{{ row.task_id }}'\ntarget: '{{ row.a }}{{ row.A }}'\n\
                input: '{{ row.Question }} {{ row[\"QUESTION\"] }} {{ row.metadata.topic }}'\nsystem: '{{ row.TaskId }}'";
    let samples = folder.samples(eval);
    assert_eq!(brief(&samples), ["007|Why? Why? owls|12"]);
    assert_eq!((&samples[0].row["TaskId"], &samples[0].row["Task ID"]), (&json!("007"), &json!("007")));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_a_csv_writer_wrote_is_read_back(
        rows in prop::collection::vec(("x[a,;\t\"\n é|]{0,8}", "[a,;\t\"\n é|]{0,8}y"), 1..5),
        separator in prop::sample::select(&b",;\t|"[..]),
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
        writer.write_record(["input", "target"]).unwrap();
        rows.iter().for_each(|(input, target)| writer.write_record([input, target]).unwrap());
        let expected: Vec<_> = (1..).zip(&rows).map(|(n, (input, target))| format!("{n}|{input}|{target}")).collect();
        let folder = Folder::new();
        folder.write("rows.csv", writer.into_inner().unwrap());
        prop_assert_eq!(brief(&folder.samples("dataset: {path: rows.csv, quotes: true}")), expected);
    }

    #[test]
    fn any_text_gives_samples_or_errors(text in r#"(input|target|[\[\]{}",:;\n\r\\é1 ]){0,30}"#) {
        prop_assert_eq!(Row::parse(&text).is_ok(), serde_json::from_str::<serde_json::Map<_, _>>(&text).is_ok());
        for name in ["a.csv", "a.tsv", "a.json", "a.jsonl", "a.parquet"] {
            match Folder::new().write(name, &text).sweep(&format!("dataset: {name}"), &Options::default()) {
                Ok(submissions) => prop_assert!(submissions[0].sample_count > 0),
                Err(diagnostics) => prop_assert!(diagnostics.contains(name), "{}", diagnostics),
            }
        }
    }
}

#[test]
fn whole_columns_and_markdown_tables_are_not_taken_for_rows() {
    for (name, content, cause) in [
        ("a.json", r#"{"input": ["a", "b"], "target": ["c", "d"]}"#, "whole columns"),
        ("a.json", r#"{"input": {"0": "a", "1": "b"}, "target": {"0": "c", "1": "d"}}"#, "whole columns"),
        ("a.csv", "| input | target |\n|---|:--|\n| a | c |\n", "Markdown"),
    ] {
        let folder = Folder::new();
        folder
            .write(name, content)
            .write("e.yaml", format!("model: a/b\nscorers: {{ok: {{type: exact}}}}\ndataset: {name}"));
        let refusal = folder.open("e.yaml", &Options::default()).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert_eq!(read("a.json", r#"{"input": "a", "target": ["c", "d"]}"#).len(), 1);
}
