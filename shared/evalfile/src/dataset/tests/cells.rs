//! Cells that hold lists, options, quotes or nothing.

use std::sync::Arc;

use parquet::data_type::ByteArrayType;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::dataset::options::Options;
use crate::literal;
use crate::submission::tests::{Folder, PNG, brief};

const CHOICE: &str = "scorers: {ok: {type: choice}}";

fn with_rows(rows: &Value, keys: &str) -> String {
    format!("dataset: {rows}\n{keys}")
}

#[test]
fn lists_are_read_as_json_python_and_numpy_write_them() {
    for (text, expected) in [
        (r#"["a\/", "\ud83d\ude00", 1.50, null]"#, json!(["a/", "😀", "1.50", null])),
        (
            r#"['a, b', "it's", 'x\'"\n\xa0', u'\\frac', True,]"#,
            json!(["a, b", "it's", "x'\"\n\u{a0}", "\\frac", "True"]),
        ),
        ("['Oslo' 'La Paz'\n 'Rome']", json!(["Oslo", "La Paz", "Rome"])),
        ("[ 1. 20.5 -3e-05]", json!(["1", "20.5", "-3e-05"])),
        ("[np.str_('a'), np.int64(2)]", json!(["a", "2"])),
        ("('a',)", json!(["a"])),
        ("{'text': array(['a',\n  'b'], dtype='<U1')}", json!({"text": ["a", "b"]})),
    ] {
        assert_eq!(literal::parse(text), Ok(expected));
    }
    for (text, words) in [
        ("['a' 'b' ... 'z']", "left out"),
        ("['a' 'b', 'c']", "a comma is missing"),
        ("['it's']", "not escaped"),
        ("[red, green]", "needs quotes"),
        (r"['\frac']", "backslash"),
        ("['a', 'b'", "not closed"),
        ("['a'] or b", "more text"),
        (&"[".repeat(500), "too deep"),
    ] {
        assert!(literal::parse(text).unwrap_err().contains(words), "{text}");
    }
}

#[test]
fn a_target_that_may_be_a_list_needs_a_filter() {
    let folder = Folder::new();
    let target = |keys: &str| folder.samples(&format!("dataset: rows.tsv\n{keys}")).remove(0).target.all().join("+");
    for (cell, expected) in
        [("['Oslo', 'La Paz']", "Oslo+La Paz"), ("['Oslo' 'La Paz']", "Oslo+La Paz"), ("[1, 2]", "1+2")]
    {
        folder.write("rows.tsv", format!("input\ttarget\nq\t{cell}\n"));
        folder.refuses("dataset: rows.tsv", "| fromlist");
        folder.refuses("dataset: rows.tsv\ntarget: '{{ row.target | trim }}'", "rows.tsv:2");
        assert_eq!(target("target: '{{ row.target | fromlist }}'"), expected);
        assert_eq!(target("target: '{{ row.target | string }}'"), cell);
        assert_eq!(target("scorers: {ok: {type: command, run: 'true'}}"), cell);
    }
    for plain in ["[0, 1)", "(1, 2)", "[citation needed]"] {
        folder.write("rows.tsv", format!("input\ttarget\nq\t{plain}\n"));
        assert_eq!(target(""), plain);
    }
    assert_eq!(brief(&folder.samples("dataset: [{input: q, target: '[0, 1]'}]")), ["1|q|[0, 1]"]);
    folder.refuses("dataset: [{input: q, target: {text: [a]}}]", "holds a map");
    folder.write("rows.tsv", "input\ttarget\n[{'role': 'user', 'content': 'Hi'}]\ta\n");
    folder.refuses("dataset: rows.tsv", "a list of messages written as text");
    assert_eq!(brief(&folder.samples("dataset: rows.tsv\ninput: '{{ row.input | fromlist }}'")), ["1|Hi|a"]);
}

#[test]
fn a_list_with_no_quotes_is_no_target() {
    let folder = Folder::new();
    folder
        .write("rows.csv", "input,target\nq,\"[Oslo,La Paz]\"\n")
        .refuses("dataset: rows.csv", "a list with no quotes");
    folder.refuses("dataset: [{input: q, target: '[Oslo; La Paz]'}]", "a list with no quotes");
    let target = |code| folder.samples(&format!("dataset: rows.csv\ntarget: \"{{{{ {code} }}}}\"")).remove(0).target;
    assert_eq!(target("row.target[1:-1].split(',')").all(), ["Oslo", "La Paz"]);
    assert_eq!(target("row.target | string").all(), ["[Oslo,La Paz]"]);
    assert_eq!(brief(&folder.samples("dataset: [{input: q, target: '[a, b]'}]")), ["1|q|[a, b]"]);
}

#[test]
fn options_are_read_in_every_clear_shape() {
    let (texts, letters) = (["old oak", "young elm", "ash"], ["A", "B", "C"]);
    for given in [
        json!("old oak|young elm|ash"),
        json!("old oak; young elm; ash"),
        json!("old oak\r\nyoung elm\r\nash\r\n"),
        json!("old oak, young elm, ash"),
        json!("['old oak' 'young elm' 'ash']"),
        json!("'old oak', 'young elm', 'ash'"),
        json!("A) old oak B) young elm C) ash"),
        json!("a ) old oak , b ) young elm , c ) ash"),
        json!(["(A)old oak", "(B)young elm", "(C)ash"]),
        json!(["B. young elm", "A. old oak", "C. ash"]),
        json!(["1. old oak", "2. young elm", "3. ash"]),
        json!({"text": texts, "label": letters}),
        json!({"1": "old oak", "2": "young elm", "3": "ash"}),
        texts.iter().zip(letters).map(|(text, label)| json!({"text": text, "label": label})).collect(),
    ] {
        assert_eq!(
            Options::read(given.clone()).map(|options| options.texts),
            Ok(texts.map(String::from).into()),
            "{given}"
        );
    }
    for kept in [["E. coli", "B. cereus"], ["1.5", "2.5"], ["(1) and (2)", "(2) only"], ["A.D. 79", "B.C. 44"]] {
        assert_eq!(Options::read(json!(kept)).unwrap().texts, kept);
    }
    for unclear in [
        "old oak young elm",
        "a, b; c",
        "|x|, |y|",
        "(1, 2), (3, 4)",
        "1,000,2,000",
        "1,250,2,500",
        "1 000 2 000",
        "a / b",
    ] {
        assert!(Options::read(json!(unclear)).is_err_and(|cause| cause.contains("write a JSON list")), "{unclear}");
    }
}

#[test]
fn keys_that_mix_letters_and_numbers_are_never_counted_from_zero() {
    let folder = Folder::new();
    let row = |labels: [&str; 3], key| json!({"input": "q", "target": key, "choices": {"text": ["x", "y", "z"], "label": labels}});
    let rows = json!([row(["A", "B", "C"], "B"), row(["1", "2", "3"], "2")]);
    let targets = |rows: &Value, keys: &str| {
        let samples = folder.samples(&with_rows(rows, &format!("{CHOICE}\n{keys}")));
        Vec::from_iter(samples.iter().map(|sample| sample.target.all().concat()))
    };
    assert_eq!(targets(&rows, ""), ["B", "B"]);
    folder.refuses(&with_rows(&rows, &format!("{CHOICE}\nchoices: row.choices.text")), "{target: label}");
    assert_eq!(targets(&rows, "choices: {options: row.choices.text, target: label}"), ["B", "B"]);

    let one = |target| json!([{"input": "q", "target": target, "choices": ["A) x", "B) y", "C) z"]}]);
    for (target, expected) in [("B) y", "B"), ("y", "B"), ("['A', 'C']", "AC"), ("[0 2]", "AC")] {
        assert_eq!(targets(&one(target), ""), [expected]);
    }
    folder.refuses(&with_rows(&one("B) z"), CHOICE), "names none");
    folder.refuses(&with_rows(&one("[0, 1, 0]"), CHOICE), "a 0 or 1 for each option");
}

#[test]
fn options_that_refer_to_positions_keep_their_order() {
    let refers = |last: &str| Options::read(json!(["oak", "elm", "ash", last])).unwrap().refer_to_positions();
    for last in [
        "Both A and B",
        "(a) and (c)",
        "B only",
        "1 and 3",
        "All of the above.",
        "None of these",
        "Same as option b",
        "The first two",
        "A y C",
        "以上都对",
        "Todas las anteriores",
    ] {
        assert!(refers(last), "{last}");
    }
    for last in ["A tall birch", "Vitamin C", "2", "1.2", "I and II", "Above the clouds", "An answer sheet", "a 猫"] {
        assert!(!refers(last), "{last}");
    }
    let row = json!({"input": "q", "target": "D", "choices": ["oak", "elm", "ash", "Both A and B"]});
    let samples = Folder::new().samples(&with_rows(&json!(vec![&row; 8]), &format!("{CHOICE}\nshuffle: true")));
    assert!(samples.iter().all(|sample| json!(sample.choices) == row["choices"] && sample.target.all() == ["D"]));
}

#[test]
fn the_model_sees_the_options_under_one_set_of_letters() {
    let folder = Folder::new();
    let eval =
        |input, keys: &str| with_rows(&json!([{"input": input, "target": "B", "choices": ["oak", "elm"]}]), keys);
    let shuffled = format!("{CHOICE}\nshuffle: true");
    folder.refuses(&eval("Which?\nA. oak\nB. elm", &shuffled), "lists the options itself");
    folder.refuses(&eval("Which?", ""), "the model is not shown the row's `choices`");
    for (input, keys) in [("An oak or an elm?", &*shuffled), ("A. oak B. elm", ""), ("Which?", "choices: false")] {
        assert_eq!(folder.samples(&eval(input, keys)).len(), 1);
    }
}

#[test]
fn stray_quotes_join_no_rows() {
    let folder = Folder::new();
    for (name, separator) in [("rows.tsv", "\t"), ("rows.csv", ",")] {
        folder.write(name, "input|target\n\"Wait|1\nSo|2\nA 9\"|3\n".replace('|', separator));
        folder.refuses(&format!("dataset: {name}"), &format!("{name}:2: a quote in this row joins lines"));
        let with = |quotes| brief(&folder.samples(&format!("dataset: {{path: {name}, quotes: {quotes}}}")));
        assert_eq!(with(false), ["1|\"Wait|1", "2|So|2", "3|A 9\"|3"]);
        assert_eq!(with(true).len(), 1);
    }
    for text in [
        "input,target\n\"Wait, she said,1\nSo,2\nA 9\",3\n",
        "input,target\n\"Wait,1\nSo, then,2\nA long, thin 9\",3\n",
        "input, target\n\"Wait, 1\nSo, 2\nA 9\", 3\n",
    ] {
        folder.write("rows.csv", text).refuses("dataset: rows.csv", "rows.csv:2: a quote in this row joins lines");
    }
    folder.write("rows.csv", "input,target\n\"Well, then\nwhat\",1\n");
    assert_eq!(brief(&folder.samples("dataset: rows.csv")), ["1|Well, then\nwhat|1"]);
}

#[test]
fn columns_name_a_table_with_no_header() {
    let (folder, eval) = (Folder::new(), "dataset: {path: rows.csv, columns: [input, '', target]}");
    for text in ["a,x,1\n\nb,y,2\n", "a;x,w;1\nb;y;2", "sep=|\na|x|1\nb|y|2", "a, x, 1\nb, y, 2"] {
        assert_eq!(brief(&folder.write("rows.csv", text).samples(eval)), ["1|a|1", "2|b|2"]);
    }
    folder.refuses("dataset: rows.csv", "set `dataset.columns`");
    folder.write("rows.csv", "a,x,1\nb,2\n").refuses(eval, "rows.csv:2: the row has 2 cells and `columns` has 3");
    folder.write("rows.csv", "Input,,Target\na,x,1\n").refuses(eval, "only for a table with no header");
    folder.refuses("dataset: {rows: [{input: a}], columns: [input]}", "only for CSV and TSV");
}

#[test]
fn json_columns_of_parquet_are_read_as_values() {
    let columns = "required binary input (STRING); required binary target (JSON);
        required group meta { required group all (LIST) { repeated group list { required binary element (JSON); } } }";
    let schema = parse_message_type(&format!("message rows {{ {columns} }}")).unwrap();
    let mut writer = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for cells in [["\"q\"", "7"], ["\"Oslo\"", r#"["a", "b"]"#], [r#"{"n": 1}"#, "2"]] {
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&cells.map(Into::into), Some(&[1, 1]), Some(&[0, 0])).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    let samples = Folder::new().write("rows.parquet", writer.into_inner().unwrap()).samples("dataset: rows.parquet");
    assert_eq!(brief(&samples), ["1|\"q\"|Oslo", "2|7|a+b"]);
    assert_eq!(samples[0].row["meta"], json!({"all": [{"n": 1}]}));
}

#[test]
fn an_empty_image_is_no_image() {
    let folder = Folder::new();
    folder.write("pics/a.png", PNG);
    let counts = |cells: Value, image: &str| {
        let rows = cells.as_array().unwrap().iter().map(|cell| json!({"pic": cell, "target": "a"})).collect();
        let samples = folder.samples(&with_rows(&rows, &format!("input: [{{text: q}}, {{image: '{image}'}}]")));
        Vec::from_iter(samples.iter().map(|sample| json!(sample.input)[0]["images"].as_array().map_or(0, Vec::len)))
    };
    let cells = json!([null, "", {"bytes": null, "path": null}, "pics/a.png", ["pics/a.png", null, "pics/a.png"]]);
    assert_eq!(counts(cells, "{{ row.pic }}"), [0, 0, 0, 1, 2]);
    assert_eq!(counts(json!([null, "", "a"]), "pics/{{ row.pic }}.png"), [0, 0, 1]);
    folder.refuses("dataset: [{input: [{text: q}, {image: pics/b.png}], target: a}]", "No such file");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 256, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_printed_list_is_read_back(items in prop::collection::vec(r#"[aé,'"\\\n \[\]]{0,6}"#, 0..5)) {
        let quoted = |item: &String| format!("'{}'", item.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n"));
        let printed = |between: &str| format!("[{}]", Vec::from_iter(items.iter().map(quoted)).join(between));
        for text in [json!(items).to_string(), printed(", "), printed("\n ")] {
            prop_assert_eq!(literal::parse(&text), Ok(json!(items)));
        }
    }

    #[test]
    fn any_cell_gives_filled_options_or_a_cause(cell in r#"(array|[ABab12é、,;|'"\\ \n.:(){}\[\]]){0,16}"#) {
        match Options::read(json!(cell)) {
            Ok(options) => prop_assert!(options.texts.iter().all(|text| !text.is_empty())),
            Err(cause) => prop_assert!(cause.contains("choice"), "{}", cause),
        }
    }
}
