//! What each text scorer makes of outputs as models write them.

use evalq_shared::sample::{Input, Sample, Target};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn value(spec: &Value, output: &str, targets: &[&str]) -> Option<f64> {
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
    build(&serde_json::from_value(spec.clone()).unwrap()).unwrap().unwrap().score(&state).value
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
fn a_pattern_with_no_group_must_find_a_target_that_it_fits() {
    check(json!({"type": "regex", "pattern": r"\d+"}), &["42"], &["It is 42."], &["17", "420", "none"]);
    check(json!({"type": "regex", "pattern": r"\d+"}), &["-5"], &[], &["17", "5"]);
    check(json!({"type": "regex", "pattern": "^So"}), &["42"], &["So 17"], &["42"]);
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
fn choice_reads_the_last_answer_line() {
    let right = [
        "ANSWER: B",
        "Answer: A?\nNo.\n**Answer:** (b).\nHope that helps.",
        r"ANSWER: $\boxed{B}$",
        "**ANSWER**:\nB",
        "ANSWER: B) Vitamin C",
        "ANSWER: B. USA",
        "ANSWER: B) O",
        "**B**.",
        "B) O",
        "ANSWER: **B**. A fine city",
    ];
    let wrong = [
        "B is wrong",
        "ANSWER: B\nANSWER: C",
        "ANSWER: B or C",
        "ANSWER: B\nWait. Final answer: none of these",
        "ANSWER: (B) or (C)",
        "ANSWER: B, C",
        "ANSWER: Both",
        "",
    ];
    check(json!({"type": "choice"}), &["B"], &right, &wrong);
    check(json!({"type": "choice"}), &["A"], &[], &["ANSWER: A good question", "ANSWER: A) red, C) blue"]);
    check(json!({"type": "choice"}), &["D"], &["ANSWER: D) Both (A) and (B)."], &["ANSWER: D) and (A)", "ANSWER: D-A"]);
    for targets in [&["A", "C"][..], &["A,C"], &["AC"]] {
        check(json!({"type": "choice"}), targets, &["ANSWER: C, A", "ANSWER: A and C", "ANSWER: AC"], &["ANSWER: A"]);
    }
}

#[test]
fn f1_counts_repeats_and_knows_numbers() {
    let spec = json!({"type": "f1"});
    assert_eq!(value(&spec, "the red red fox", &["dog", "red fox"]), Some(0.8));
    check(spec.clone(), &["well known 1000"], &["A well-known 1,000.0!"], &["", "-1000"]);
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
