//! What each text scorer makes of outputs as models write them.

use evalq_core::sample::{Input, Sample, Target};
use evalq_core::trial::Cause;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn value(spec: &Value, output: &str, targets: &[&str]) -> Option<f64> {
    score(spec, output, targets).value
}

fn score(spec: &Value, output: &str, targets: &[&str]) -> Score {
    let target = match targets {
        [one] => Target::One(one.to_string()),
        _ => Target::Any(targets.iter().map(ToString::to_string).collect()),
    };
    let is_lettered = targets.iter().all(|target| target.starts_with(['A', 'B', 'C', 'D']) && target.len() == 1);
    let options = ["Rome", "O", "DNA", "Both (A) and (B)"].map(String::from);
    let choices = if is_lettered || spec["type"] == "choice" { options.into() } else { Vec::new() };
    let input = Input::Text(String::new());
    let sample = Sample {
        id: "1".into(),
        input,
        later_inputs: Vec::new(),
        target,
        row: Value::Null,
        choices,
        group: None,
        cluster: None,
    };
    let state = TaskState { output: output.into(), ..TaskState::new(sample, 1, Default::default()) };
    build(&serde_json::from_value(spec.clone()).unwrap()).unwrap().unwrap().score(&state)
}

fn check(spec: Value, targets: &[&str], right: &[&str], wrong: &[&str]) {
    for (outputs, expected) in [(right, 1.0), (wrong, 0.0)] {
        for output in outputs {
            assert_eq!(value(&spec, output, targets), Some(expected), "{spec} on {output:?}");
        }
    }
}

#[test]
fn exact_and_includes_ignore_case_and_take_any_target() {
    check(json!({"type": "exact"}), &["Straße ", "b"], &[" STRASSE\n", "B"], &["b.", "a b", ""]);
    check(json!({"type": "exact"}), &["New\u{a0}York"], &["new york", "New\u{202f}York"], &["NewYork"]);
    check(json!({"type": "includes"}), &["paris", ""], &["It is PARIS."], &["Rome", ""]);
}

#[test]
fn includes_takes_whole_words_unless_it_is_partial() {
    check(json!({"type": "includes"}), &["art"], &["Modern art."], &["Start here"]);
    check(json!({"type": "includes", "partial": true}), &["art"], &["Start here"], &["Stop"]);
}

#[test]
fn typography_makes_no_difference_and_accents_do() {
    for spec in [
        json!({"type": "exact"}),
        json!({"type": "includes"}),
        json!({"type": "f1"}),
        json!({"type": "regex", "pattern": "([a-zé']+)"}),
    ] {
        check(spec, &["l'été"], &["L’e\u{301}te\u{301}"], &["l'ete"]);
    }
    check(json!({"type": "regex", "pattern": "I can't"}), &[], &["I can’t"], &["I can"]);
    check(json!({"type": "regex", "pattern": "^[^—]*$"}), &[], &["a-b"], &["a—b"]);
}

#[test]
fn what_was_read_is_kept_and_a_missing_answer_is_unread() {
    for (spec, target, output, answer, no_answer) in [
        (json!({"type": "exact"}), "x", " y ", "y", ""),
        (json!({"type": "includes"}), "x", "x or y", "x", ""),
        (json!({"type": "f1"}), "x", "y", "y", " "),
        (json!({"type": "numeric"}), "1", "So -2.5 m", "-2.5", "2^8"),
        (json!({"type": "choice"}), "A", "ANSWER: c, b", "B,C", "No idea."),
        (json!({"type": "regex", "pattern": "is (.)"}), "x", "It is y", "y", "x"),
        (json!({"type": "json"}), "[1]", "So [1, 2].", "[1,2]", "[1,"),
    ] {
        let (read, unread) = (score(&spec, output, &[target]), score(&spec, no_answer, &[target]));
        assert_eq!((read.answer.as_deref(), read.cause), (Some(answer), None), "{spec}");
        assert_eq!((unread.value, unread.answer, unread.cause), (Some(0.0), None, Some(Cause::Unread)), "{spec}");
    }
    let long = score(&json!({"type": "exact"}), &"é".repeat(999), &["x"]);
    assert_eq!(long.answer.unwrap().chars().count(), 201);
}

#[test]
fn numeric_takes_the_last_number() {
    check(
        json!({"type": "numeric"}),
        &["1,000"],
        &["7 gives $1000.00.", "1e3"],
        &["1000 or 7", "-1000", "11000", "none"],
    );
}

#[test]
fn a_target_that_cannot_be_met_is_unscored_and_not_wrong() {
    for (kind, target) in [("exact", " "), ("includes", ""), ("numeric", "many"), ("choice", "Paris"), ("json", "{")] {
        assert_eq!(value(&json!({"type": kind}), "", &[target]), None, "{kind}");
    }
}

#[test]
fn regex_compares_the_groups_of_its_first_match() {
    let spec = json!({"type": "regex", "pattern": r"is (\w+)|got (\w+)"});
    check(spec, &["red"], &["It IS Red", "got red, is blue"], &["is blue, is red", "red"]);
    check(json!({"type": "regex", "pattern": "is (.+)", "ignore_case": false}), &["red"], &["is red"], &["is Red"]);
    check(json!({"type": "regex", "pattern": r"^\d+$"}), &[], &["12\n"], &["12a"]);
}

#[test]
fn a_pattern_with_no_group_must_find_the_target() {
    check(json!({"type": "regex", "pattern": r"\d+"}), &["42"], &["It is 42."], &["17", "420", "none"]);
    assert_eq!(value(&json!({"type": "regex", "pattern": r"\d+"}), "17", &["-5"]), None);
    for pattern in [r"^\d+$", r"^(\d)+$"] {
        check(json!({"type": "regex", "pattern": pattern, "ignore_target": true}), &["42"], &["17"], &["x"]);
    }
}

#[test]
fn lettered_options_are_read_as_a_choice_by_exact_and_includes() {
    for kind in ["exact", "includes"] {
        check(json!({"type": kind}), &["A"], &["A", "ANSWER: A"], &["ANSWER: B"]);
    }
}

#[test]
fn choice_needs_all_of_the_targets_letters_and_no_other() {
    check(json!({"type": "choice"}), &["B"], &["ANSWER: B"], &["ANSWER: B, C", "ANSWER: B or C", ""]);
    for targets in [&["A", "C"][..], &["A,C"], &["AC"]] {
        check(json!({"type": "choice"}), targets, &["ANSWER: C, A", "ANSWER: A and C", "ANSWER: AC"], &["ANSWER: A"]);
    }
}

#[test]
fn f1_counts_repeats_and_knows_numbers() {
    let spec = json!({"type": "f1"});
    assert_eq!(value(&spec, "the red red fox", &["dog", "red fox"]), Some(0.8));
    check(spec.clone(), &["well known 1000"], &["A well-known 1,000.0!"], &["", "-1000"]);
    assert_eq!(value(&spec, "東京都", &["東京"]), Some(0.8));
    check(spec, &["A"], &["a."], &["the", ""]);
}

#[test]
fn json_is_found_checked_and_compared() {
    let right =
        [r#"{"b": [1.0], "a": "x"}"#, "[sic]\n```json\n{\"a\":\"x\",\"b\":[1]}\n```", r#"So: {"a":"x","b":[1]}."#];
    let wrong = [r#"{"a": "X", "b": [1]}"#, r#"{"a": "x"}"#, r#"[{"a": "x", "b": [1]}"#, "no"];
    check(json!({"type": "json"}), &[r#"{"a": "x", "b": [1]}"#], &right, &wrong);
    let schema = json!({"type": "object", "required": ["a"]});
    check(json!({"type": "json", "schema": schema}), &["Paris"], &[r#"{"a": 1}"#], &["{}", r#"{"b": {"a": 1}"#]);
    check(json!({"type": "json", "ignore_target": true}), &["42"], &["{}"], &["{"]);
    check(json!({"type": "json"}), &["[1]", "[2]"], &["[2]", "[[1], [2]]"], &["[3]"]);
    check(
        json!({"type": "json"}),
        &["[18446744073709551617]"],
        &["[18446744073709551617.0]"],
        &["[18446744073709551618]"],
    );
    check(json!({"type": "json"}), &["[true]"], &["[true]"], &["[false]", "[null]", r#"["true"]"#]);
}

#[test]
fn json_is_found_beside_other_brackets() {
    let right = [
        r#"It is {"k": "}"}, see [2]."#,
        r#"By [2] and [a link](x), on [0, 1): {"k": "}"}"#,
        r#"Not {"k": 0} but {"k": "}"} for each {name}"#,
    ];
    let wrong = [r#"{"k": "}"} or rather {"k": 0}"#, r#"{all: {"k": "}"}}"#, r#"{"all": {"k": "}"}, "more": ["#];
    check(json!({"type": "json"}), &[r#"{"k": "}"}"#], &right, &wrong);
    check(json!({"type": "json"}), &["[3, 4]"], &[r#"It is [3, 4] for {"n": 2}, see [1]."#], &["[[3, 4], oops]"]);
}

#[test]
fn the_last_json_that_could_be_the_answer_is_read() {
    for (target, right, wrong) in [
        (r#"{"a": 1}"#, r#"From {"a": 1, "b": 2} I get {"a": 1}"#, r#"From {"a": 1} I get {"a": 1, "b": 2}"#),
        ("[-1, 2]", r"\[ x^2 - x = 2 \] or \[ 2x^2 - 2x = 4 \] has the roots [-1, 2]", "Not [-1, 2] but [1, 2]"),
        ("[[1], [3]]", "It is [[1], [3]], with the shape [2, 1].", "Not [[1], [3]] but [[1, 3]]"),
        ("[3, 4]", "It is [3, 4], see [[1]](page).", "Not [3, 4] but [3, 5]"),
        ("[5]", "Filtering [-3, 5] gives [5]", "Adding to [5] gives [-3, 5]"),
        (r#"["a"]"#, r#"Of ["a", "b"] only ["a"] is left, see [1, 2]"#, r#"Not ["a"] but ["b"]"#),
    ] {
        check(json!({"type": "json"}), &[target], &[right], &[wrong]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn any_text_scores_from_0_to_1(output in r#"(ANSWER:|```|[-aB1é.,(){}\[\]" \n]){0,20}"#, target in "[-aB1é.,]{0,4}") {
        for kind in ["exact", "includes", "numeric", "choice", "f1", "json"] {
            let score = value(&json!({"type": kind}), &output, &[&target]);
            prop_assert!(score.is_none_or(|score| (0.0..=1.0).contains(&score)));
        }
    }

    #[test]
    fn the_target_itself_is_right(target in r"[b-z]\PC{0,20}") {
        for kind in ["exact", "includes", "f1"] {
            prop_assert_eq!(value(&json!({"type": kind}), &target, &[&target]), Some(1.0));
        }
    }
}
