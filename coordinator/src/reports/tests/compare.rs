//! Paired tests, and the `require` gate that rests on them.

use std::collections::HashMap;

use evalq_core::report::TrialCounts;
use serde_json::{Value, json};

use super::{assert_close, assert_interval, clustered, collect, rows, tally};
use crate::reports::{Comparison, Flip, PairedScore, PairedTest, compare, missed};

fn comparison(a: Value, b: Value) -> Result<Comparison, String> {
    compare(&collect(json!({}), &rows(a)), &collect(json!({}), &rows(b)))
}

fn paired(a: Value, b: Value) -> PairedScore {
    comparison(a, b).unwrap().scores["ok"].clone()
}

#[test]
fn zero_or_one_scores_get_mcnemars_test() {
    let a = (0..100).map(|n| u8::from(n >= 10)).collect();
    let found = paired(a, (0..100).map(|n| u8::from(n != 10 && n != 11)).collect());
    assert_eq!((found.test, found.pairs, found.improved, found.worsened), (Some(PairedTest::Mcnemar), 100, 10, 2));
    assert_eq!((found.mean_a, found.mean_b, found.difference), (Some(0.9), Some(0.98), Some(0.08)));
    assert_close(found.p_value.unwrap(), 158.0 / 4096.0);
    assert_eq!(found.flipped[10], Flip { sample_id: "10".into(), a: 1.0, b: 0.0 });
}

#[test]
fn other_scores_get_scipys_paired_t_test() {
    let found = paired(json!([3, 7.5, 4, 9, 1, 6]), json!([4, 7, 6.5, 9.5, 3, 6]));
    assert_eq!(found.test, Some(PairedTest::PairedT));
    assert_close(found.p_value.unwrap(), 0.11028323452805577);
    assert_interval(found.ci95, [-0.2988981579029205, 2.132231491236254]);
}

#[test]
fn copies_within_a_cluster_add_no_evidence() {
    let copied = |values: [f64; 4]| {
        let values = values.into_iter().flat_map(|value| [value; 10]).collect();
        collect(json!({"cluster_by": "row.c"}), &clustered(rows(values), 10))
    };
    let found = &compare(&copied([0.0; 4]), &copied([1.0, 1.0, 0.0, 0.0])).unwrap().scores["ok"];
    assert_eq!(found.test, Some(PairedTest::ClusteredT));
    assert_close(found.p_value.unwrap(), paired(json!([0, 0, 0, 0]), json!([2, 2, 0, 0])).p_value.unwrap());
}

#[test]
fn a_macro_average_is_tested_with_every_group_counting_alike() {
    let grouped = |values: Value, groups: &str| {
        let mut rows = rows(values);
        rows.iter_mut().zip(groups.chars()).for_each(|(row, group)| row.group = Some(group.into()));
        collect(json!({}), &rows)
    };
    let found = |in_a, in_b| {
        let (a, b) = (grouped(json!([0, 0, 0, 0, 1, 1]), in_a), grouped(json!([1, 1, 1, 0, 0, 0]), in_b));
        compare(&a, &b).unwrap().scores["ok"].clone()
    };
    // The large group gains and the small one loses more.
    let uneven = found("xxxxyy", "xxxxyy").macro_average.unwrap();
    let weighted = paired(json!([0, 0, 0, 0, 0, 0]), json!([0.75, 0.75, 0.75, 0, -1.5, -1.5]));
    assert_eq!((uneven.difference, Some(uneven.p_value)), ((0.75 - 1.0) / 2.0, weighted.p_value));
    let even = found("xxxyyy", "xxxyyy");
    assert_eq!(even.macro_average.map(|it| it.p_value), even.p_value);
    assert_eq!([found("xxxxyy", "xxxyyy"), found("", "")].map(|score| score.macro_average), [None; 2]);
}

#[test]
fn too_little_evidence_is_never_significant() {
    let same = paired(json!([1, 1, 0]), json!([1, 1, 0]));
    assert_eq!((same.difference, same.p_value), (Some(0.0), Some(1.0)));
    assert!(same.ci95.is_some_and(|[low, high]| low < -0.3 && high > 0.3));

    let shifted = paired(json!([0.1, 0.2]), json!([0.2, 0.3]));
    assert_eq!((shifted.test, shifted.p_value), (Some(PairedTest::Sign), Some(0.5)));

    let rounded = paired(json!([[0.1, 0.2, 0.3], 2]), json!([[0.3, 0.2, 0.1], 2]));
    assert_eq!((rounded.p_value, rounded.flipped), (Some(1.0), vec![]));

    let one = paired(json!([2]), json!([5]));
    assert_eq!((one.difference, one.p_value, one.ci95), (Some(3.0), Some(1.0), None));

    assert_eq!(paired(json!([1, null]), json!(["errored", 1])), PairedScore { unpaired: 2, ..Default::default() });
}

#[test]
fn samples_are_matched_by_id_and_flips_are_capped() {
    let a = rows((0..300).map(|n| n % 2).collect());
    let mut b = rows((0..250).map(|n| 1 - n % 2).collect());
    b.reverse();
    let found = &compare(&collect(json!({}), &a), &collect(json!({}), &b)).unwrap().scores["ok"];
    assert_eq!((found.pairs, found.unpaired, found.improved, found.worsened), (250, 50, 125, 125));
    assert_eq!(found.flipped.len(), 200);
}

#[test]
fn changed_samples_are_found_and_unrelated_runs_are_refused() {
    let a = collect(json!({}), &rows(json!([1, 1])));
    let mut changed = rows(json!([1, "pending"]));
    changed[1].fingerprint = 9;
    assert_eq!(crate::reports::changed_samples(&a, &collect(json!({}), &changed)), [("1", 1, 1)]);
    assert_eq!(comparison(json!([1]), json!([])).unwrap_err(), "the runs share no sample id");
    let renamed = collect(json!({"scorers": {"right": {"type": "exact"}}}), &rows(json!([{"right": 1}])));
    assert!(compare(&a, &renamed).unwrap_err().contains("share no score"));
}

fn gate(require: Value, baseline: Value, samples: Value) -> Vec<String> {
    let errored = samples.as_array().unwrap().iter().filter(|trial| *trial == "errored").count() as u64;
    let baselines = HashMap::from([("base".to_owned(), comparison(baseline, samples.clone()))]);
    let counts = TrialCounts { errored, ..Default::default() };
    missed(&serde_json::from_value(require).unwrap(), &counts, &tally(json!({}), &rows(samples)), &baselines)
}

#[test]
fn a_minimum_needs_a_mean_that_reaches_it() {
    let missed = |min: f64, samples| gate(json!({"ok": {"min": min}}), json!([]), samples);
    assert!(missed(0.4, json!([0.1, 0.7])).is_empty());
    assert_eq!(missed(0.6, json!([1, 0])), ["ok: the mean 0.5 is below the minimum 0.6"]);
    assert_eq!(missed(0.0, json!([null])), ["ok: no sample has a value, and the minimum is 0"]);
    let misspelt = gate(json!({"ko": {"min": 0}}), json!([]), json!([1]));
    assert_eq!(misspelt, ["ko: the run has no such score; it has `ok`"]);
}

#[test]
fn a_baseline_is_missed_by_a_significant_drop_or_when_it_cannot_be_compared() {
    let missed = |baseline, samples| gate(json!({"ok": {"no_worse_than": "base"}}), baseline, samples);
    assert!(missed(json!(vec![1; 5]), json!(vec![0; 5])).is_empty());
    assert!(missed(json!(vec![0; 9]), json!(vec![1; 9])).is_empty());
    assert!(missed(json!(vec![1; 6]), json!(vec![0; 6]))[0].contains("worse than run base"));
    assert!(missed(json!([null]), json!([1]))[0].contains("no sample has a value in both"));
    assert!(missed(json!([]), json!([1]))[0].contains("share no sample id"));
    assert!(gate(json!({"ok": {"no_worse_than": "gone"}}), json!([1]), json!([1]))[0].contains("not found"));
}

#[test]
fn max_errored_allows_exactly_that_many() {
    assert!(gate(json!({"max_errored": 1}), json!([]), json!(["errored"])).is_empty());
    assert_eq!(gate(json!({"max_errored": 0}), json!([]), json!(["errored"])).len(), 1);
}
