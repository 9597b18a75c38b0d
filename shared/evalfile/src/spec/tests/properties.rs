//! What holds for any input.

use indexmap::IndexMap;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::Map;

use super::rules::{ACCEPTED, expand, lines};
use super::*;

const PIECES: [&str; 32] = [
    "{", "}", "[", "]", ":", ": ", ",", "\"", "'", "\n", "\n  ", "- ", "=", ".", "&a ", "*a", "<<: ", "!!", "#",
    "---\n", "{{", "{%", "\\", "\0", "é", "\u{feff}", "null", "-1", "1e999", "? ", "|\n", "\t",
];

fn sound_eval() -> impl Strategy<Value = Value> {
    select(lines(ACCEPTED).map(expand).collect::<Vec<_>>())
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        any::<Option<bool>>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-2..9).prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<String>().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        let key =
            prop_oneof![select(vec!["type", "run", "name", "path", "id"]).prop_map(String::from), any::<String>()];
        prop_oneof![vec(inner.clone(), 0..3).prop_map(Value::from), vec((key, inner), 0..3).prop_map(Value::from_iter)]
    })
}

/// Walks down by `steps`, as far as the value goes.
fn descend<'a>(value: &'a mut Value, steps: &[Index]) -> &'a mut Value {
    let width = value.as_array().map(Vec::len).or(value.as_object().map(Map::len)).unwrap_or(0);
    match (steps.split_first().filter(|_| width > 0), value) {
        (Some((step, rest)), Value::Array(items)) => descend(&mut items[step.index(width)], rest),
        (Some((step, rest)), Value::Object(map)) => descend(map.values_mut().nth(step.index(width)).unwrap(), rest),
        (_, value) => value,
    }
}

/// A file is refused with a reason, or gives an eval that survives being stored.
fn assert_settled(format: Format, bytes: &[u8]) {
    match parse_as(format, bytes) {
        Err(diagnostics) => {
            assert!(!diagnostics.0.is_empty() && diagnostics.0.iter().all(|diagnostic| !diagnostic.message.is_empty()))
        }
        Ok(parsed) => {
            let json = serde_json::to_string(&parsed.eval).unwrap();
            let again = parse_as(Format::Json, &json).unwrap().eval;
            assert_eq!(format!("{again:?}"), format!("{:?}", parsed.eval));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_bytes_are_read_or_refused(bytes in vec(any::<u8>(), 0..40), pieces in vec(select(&PIECES[..]), 0..20)) {
        for format in FORMATS {
            assert_settled(format, &bytes);
            assert_settled(format, pieces.concat().as_bytes());
        }
    }

    #[test]
    fn a_damaged_file_is_read_or_refused(eval in sound_eval(), cuts in vec((any::<Index>(), 0..4_usize, select(&PIECES[..])), 1..3)) {
        for format in FORMATS {
            let mut bytes = spell(&eval, format).into_bytes();
            for (at, length, piece) in &cuts {
                let at = at.index(bytes.len());
                bytes.splice(at..bytes.len().min(at + length), piece.bytes());
            }
            assert_settled(format, &bytes);
        }
    }

    #[test]
    fn any_value_at_any_key_is_read_or_refused(mut eval in sound_eval(), steps in vec(any::<Index>(), 1..6), value in any_json()) {
        *descend(&mut eval, &steps) = value;
        assert_settled(Format::Json, eval.to_string().as_bytes());
    }

    #[test]
    fn json_reads_as_serde_json_reads_it(value in any_json()) {
        let mut eval = eval_with("");
        eval["generate"] = json!({"a": value});
        prop_assert_eq!(&stored(Format::Json, eval.to_string())["generate"], &eval["generate"]);
    }

    #[test]
    fn no_accepted_schema_holds_a_number_that_is_not_finite(
        in_lists in vec(any::<bool>(), 0..8),
        spellings in select(vec![[".nan", "NaN", "nan"], ["-.inf", "-Infinity", "-inf"], ["1e999"; 3], ["-2.5E+400"; 3]]),
    ) {
        let held = in_lists.iter().fold(json!(12345), |inner, list| if *list { json!([0, inner]) } else { json!({"a": inner}) });
        let mut eval = expand("tools: {t: {INLINE}}");
        eval["tools"]["t"]["schema"]["default"] = held;
        for (format, number) in FORMATS.into_iter().zip(spellings) {
            let text = spell(&eval, format);
            prop_assert!(parse_as(format, &text).is_ok());
            prop_assert!(refusal(format, text.replace("12345", number)).contains("not a finite number"));
        }
    }

    #[test]
    fn keys_that_differ_by_case_collide_unless_both_are_looked_up(tools in vec(("[aA][bB]?", 0..4_usize), 0..5)) {
        let sources = ["INLINE", "builtin: bash", "library: latest", "native: web_search"];
        let tools: Vec<_> = tools.into_iter().collect::<IndexMap<_, _>>().into_iter().collect();
        let collide = tools.iter().any(|(key, source)| {
            *source < 2 && tools.iter().any(|(other, _)| other != key && other.eq_ignore_ascii_case(key))
        });
        let entries: String = tools.iter().map(|(key, source)| format!("{key}: {{{}}}, ", sources[*source])).collect();
        for format in FORMATS {
            prop_assert_eq!(parse_as(format, spell(&expand(&format!("tools: {{{entries}}}")), format)).is_err(), collide);
        }
    }
}
