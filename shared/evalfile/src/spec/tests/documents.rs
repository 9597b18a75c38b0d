//! Files as people save and type them, and files that are too much.

use std::path::Path;

use super::Format::{Json, Toml, Yaml};
use super::*;

const TOML_HEAD: &str = "model = 'a/b'\nscorers.ok.type = 'exact'\n";

fn yaml(rest: &str) -> Value {
    stored(Yaml, format!("{HEAD}{rest}"))
}

fn json_with(entries: &str) -> String {
    format!("{{\"model\": \"a/b\", \"scorers\": {{\"ok\": {{\"type\": \"exact\"}}}},\n{entries}}}")
}

#[track_caller]
fn assert_refused(format: Format, text: impl AsRef<[u8]>, words: &str) {
    let refusal = refusal(format, text);
    assert!(refusal.contains(words), "{refusal}");
}

#[test]
fn the_extension_names_the_format() {
    for (name, format) in [("a.yaml", Yaml), ("a.YML", Yaml), ("a.b.Json", Json), ("a.toml", Toml)] {
        assert_eq!(Format::of_path(Path::new(name)), Ok(format));
    }
    assert!(Format::of_path(Path::new("yaml")).is_err());
}

#[test]
fn byte_order_marks_and_line_ends_make_no_difference() {
    for (format, text) in [
        (Yaml, format!("{HEAD}system: |\n  é\n  b\n")),
        (Json, json_with(r#""system": "é\nb\n""#)),
        (Toml, format!("{TOML_HEAD}system = '''\né\nb\n'''\n")),
    ] {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = |order: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(order).collect::<Vec<_>>();
        for bytes in [saved.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(stored(format, bytes)["system"], "é\nb\n");
        }
        assert_refused(format, b"\xe9 = 1", "save it as UTF-8");
        assert_refused(format, " \n", "the file is empty");
    }
}

#[test]
fn an_empty_value_is_no_value() {
    assert_eq!(yaml("tools:\nsandbox:\nlimits:\n  turns:\nname:\n---\n"), yaml(""));
    assert_eq!(yaml("sandbox: {env: {A: }}")["sandbox"]["env"], json!({"A": ""}));
    assert_refused(Yaml, format!("{HEAD}tools:\n  bash:\n"), "4:3: tools.bash: a tool needs a source");
    assert_refused(Yaml, format!("{HEAD}tools: {{t: {{schema: null, run: x}}}}"), "needs a `schema`");
    assert_refused(Yaml, format!("{HEAD}tools: {{t: {{builtin: bash, deny: [~]}}}}"), "expected text, not nothing");
}

#[test]
fn a_scalar_is_read_as_its_key_wants() {
    let eval = yaml("name: 1.10\nsubmit: no\nlimits: {tokens: 1_000, time: 1e3}\nsandbox: {env: {A: 007, B: True}}");
    assert_eq!((&eval["name"], &eval["submit"]), (&json!("1.10"), &json!(false)));
    assert_eq!((&eval["limits"]["tokens"], &eval["limits"]["time"]), (&json!(1000), &json!(1000.0)));
    assert_eq!(eval["sandbox"]["env"], json!({"A": "007", "B": "True"}));
    let free = yaml("generate: {a: 0.70, b: 1e3, c: 007, d: no, e: False, f: !!str 1, g: 0x10, 1: ~}");
    let expected = json!({"a": 0.7, "b": 1000.0, "c": "007", "d": "no", "e": false, "f": "1", "g": 16, "1": null});
    assert_eq!(free["generate"], expected);
    assert_eq!(stored(Toml, format!("{TOML_HEAD}name = 2024-01-02"))["name"], "2024-01-02");
}

#[test]
fn a_rows_scalars_print_as_they_were_typed() {
    for typed in
        ["007", "1.10", "no", "1e3", "+1", "0x1F", "1_000", ".5", "12:30", "1e999", "NaN", "-0", "18446744073709551616"]
    {
        let eval = yaml(&format!("dataset: [{{id: {typed}, target: [{typed}], answer: {typed}}}]"));
        assert_eq!(eval["dataset"], json!([{"id": typed, "target": [typed], "answer": typed}]));
    }
    let plain = yaml("dataset: [{id: 7, n: -2.5, hard: False, target: True}]");
    assert_eq!(plain["dataset"], json!([{"id": 7, "n": -2.5, "hard": false, "target": "True"}]));
    let row = json!([{"target": "1.10", "n": 0.00001}]);
    assert_eq!(stored(Json, json_with(r#""dataset": [{"target": 1.10, "n": 1e-05}]"#))["dataset"], row);
    assert_eq!(stored(Toml, format!("{TOML_HEAD}[[dataset]]\ntarget = 1.10\nn = 1e-05"))["dataset"], row);
}

#[test]
fn a_key_given_twice_is_an_error_anywhere() {
    assert_refused(Yaml, format!("{HEAD}model: c/d"), "3:1: model: this key is given twice, first on line 1");
    assert_refused(Yaml, format!("{HEAD}dataset: [{{1: a, '1': b}}]"), "dataset[0][1]: this key is given twice");
    assert_refused(Yaml, format!("{HEAD}generate: {{<<: {{a: 1, a: 2}}}}"), "generate.a: this key is given twice");
    assert_refused(
        Json,
        json_with(r#""generate": {"a": 1, "\u0061": 1}"#),
        "2:22: generate.a: this key is given twice",
    );
    assert_refused(Json, json_with(r#""tools": null, "tools": {}"#), "tools: this key is given twice");
    let tools = format!("{TOML_HEAD}epochs = 0\n[tools.probe]\nlibrary = 1\n[tools.probe]\nlibrary = 2\n");
    assert_refused(Toml, &tools, "6:8: probe: this key is given twice");
    assert_refused(Toml, &tools, "3:1: epochs");
    assert_refused(Toml, format!("{TOML_HEAD}generate = {{a = 1, a = 2}}"), "a: this key is given twice");
    assert_refused(Toml, format!("{TOML_HEAD}model = 'c/d'\n{}", "#\n".repeat(1 << 20)), "duplicate key, at `model`");
}

#[test]
fn a_number_that_is_not_finite_is_refused_by_its_key() {
    let refused = |format, text: String| assert_refused(format, text, "tools.t.schema.examples[0][0]: `");
    for number in [".nan", "-.inf", ".INF", "1e999", "NaN", "inf", "!!float .nan"] {
        refused(Yaml, format!("{HEAD}tools: {{t: {{run: x, schema: {{examples: [[{number}]]}}}}}}"));
    }
    for number in ["NaN", "Infinity", "-Infinity", "1e999"] {
        refused(
            Json,
            json_with(&format!(r#""tools": {{"t": {{"run": "x", "schema": {{"examples": [[{number}]]}}}}}}"#)),
        );
        assert_refused(Json, json_with(&format!(r#""dataset": [{{"target": {number}}}]"#)), "not a finite number");
    }
    for number in ["nan", "-nan", "inf", "+inf", "1e999"] {
        refused(Toml, format!("{TOML_HEAD}tools.t = {{run = 'x', schema.examples = [[{number}]]}}"));
        assert_refused(Toml, format!("{TOML_HEAD}limits.cost = {number}"), "limits.cost: expected a number");
    }
}

#[test]
fn aliases_and_merge_keys_work() {
    let eval =
        yaml("params: {a: &a {x: 1, y: 1}, b: &b {y: 2, z: 2}}\ngenerate: {<<: [*a, *b], x: 0, all: *b, '<<': 1}");
    assert_eq!(eval["generate"], json!({"x": 0, "y": 1, "z": 2, "all": {"y": 2, "z": 2}, "<<": 1}));
}

#[test]
fn a_syntax_error_has_a_place_and_a_hint() {
    for (format, text, words) in [
        (Yaml, "a: 1\ninput: {{ row.q }}", "2:8: a key must be text; a value that starts with `{{`"),
        (Yaml, "a: 1\ninput: {{ row.q }} and more", "needs quotes"),
        (Yaml, "a: 1\ninput: Q: what", "holds `: ` needs quotes"),
        (Yaml, "run: ! grep x", "takes `!` for a tag"),
        (Yaml, "a: !include x", "takes `!include` for a tag"),
        (Yaml, "a: 1\n---\nb: 1", "3:1: a second document"),
        (Yaml, "a: &a [*a]", "inside its anchor"),
        (Yaml, "a: {<<: 1}", "takes a map"),
        (Yaml, "a: {<<: {}, <<: {}}", "given twice"),
        (Yaml, "# only this", "the file is empty"),
        (Yaml, "- a", "1:1: expected a map"),
        (Json, "{\"é\": [1,\n]}", "2:1: not valid JSON: expected a value (remove the last comma)"),
        (Json, "{\"é\": 1 // x\n}", "1:9: not valid JSON: expected `,` or `}` (JSON has no comments)"),
        (Json, "{\"a\": 007}", "expected a value"),
        (Json, "{\"a\": \"\\ud800\"}", "1:7: not valid JSON"),
        (Json, "{} {}", "the end of the file"),
        (Json, "{\"a\": ", "the file ends"),
        (Toml, "a = 1\nb = oops", "2:5: not valid TOML"),
    ] {
        assert_refused(format, text, words);
    }
}

#[test]
fn a_row_can_be_found_in_a_long_file() {
    let rows: Vec<_> = (0..2000).map(|n| json!({"input": format!("é{n}")})).collect();
    let mut eval = eval_with("");
    eval["dataset"] = rows.into();
    let one_line = (Json, eval.to_string());
    for (format, text) in FORMATS.map(|format| (format, spell(&eval, format))).into_iter().chain([one_line]) {
        let diagnostic = parse_as(format, &text).unwrap().places.diagnostic(&["dataset", "1500", "input"], "no");
        assert_eq!(diagnostic.key.as_deref(), Some("dataset[1500].input"));
        let rest = text.split_inclusive('\n').skip(diagnostic.line.unwrap() - 1).flat_map(str::chars);
        let there: String = rest.skip(diagnostic.column.unwrap() - 1).take(30).collect();
        assert!(there.contains("é1500"), "{format:?}: {there}");
    }
    assert_eq!(Places::default().diagnostic(&["a", "b"], "no").to_string(), "a.b: no");
}

#[test]
fn nesting_is_refused_past_its_limit() {
    let nested = |depth: usize| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    let texts = |depth| {
        let list = nested(depth - 2);
        let json = json_with(&format!("\"generate\": {{\"a\": {list}}}"));
        [
            (Yaml, format!("{HEAD}generate: {{a: {list}}}")),
            (Json, json),
            (Toml, format!("{TOML_HEAD}generate.a = {list}")),
        ]
    };
    assert!(texts(MAX_NESTING).iter().all(|(format, text)| parse_as(*format, text).is_ok()));
    texts(MAX_NESTING + 1).iter().for_each(|(format, text)| assert_refused(*format, text, "at most 64 deep"));
    assert!(texts(100_000).iter().all(|(format, text)| parse_as(*format, text).is_err()));
    assert!(parse_as(Yaml, "- ".repeat(100_000)).is_err());
    assert!(parse_as(Toml, format!("{}a = 1", "a.".repeat(100_000))).is_err());
    assert!(
        parse_as(Toml, format!("{}1{}", format!("{}a = {{", "a.".repeat(78)).repeat(78) + "a = ", "}".repeat(78)))
            .is_err()
    );
    assert_refused(Yaml, format!("a: &a {}\nb: {}", nested(40), nested(40).replace("[]", "[*a]")), "at most 64 deep");
    let schema = format!("{}{{}}{}", "{not: ".repeat(MAX_NESTING - 4), "}".repeat(MAX_NESTING - 4));
    assert!(parse_as(Yaml, format!("{HEAD}tools: {{t: {{run: x, schema: {schema}}}}}")).is_ok());
}

#[test]
fn size_aliases_and_errors_are_bounded() {
    assert_refused(Json, vec![b' '; MAX_FILE_BYTES + 1], "over 64 MiB");
    let level = |n: usize| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n}, ").repeat(9));
    let bomb: String = (0..20).map(level).collect();
    assert_refused(Yaml, format!("a0: &a0 {}\n{bomb}", "x".repeat(1000)), "aliases may copy at most");
    let unknown: String = (0..5000).map(|n| format!("key{n}: 1\n")).collect();
    let diagnostics = parse_as(Yaml, format!("{HEAD}{unknown}")).unwrap_err().0;
    assert_eq!((diagnostics.len(), diagnostics[200].message.as_str()), (201, "only the first 200 faults are shown"));
}
