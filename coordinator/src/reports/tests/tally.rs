//! Summaries: reducers, intervals, lost trials and score names.

use evalq_core::report::ScoreSummary;
use serde_json::{Value, json};

use super::{assert_close, assert_interval, clustered, rows, summary, tally};

#[test]
fn zero_or_one_values_get_scipys_wilson_interval() {
    for (passes, samples, expected) in [
        (0, 1, [0.0, 0.7934506856227626]),
        (0, 5, [0.0, 0.43448246478317476]),
        (5, 5, [0.5655175352168251, 1.0]),
        (3, 10, [0.10779126740630102, 0.6032218525388546]),
        (742, 1319, [0.5356326528399583, 0.5890988475978164]),
    ] {
        let values = (0..samples).map(|sample| u8::from(sample < passes)).collect();
        assert_interval(summary(json!({}), values).ci95, expected);
    }
}

#[test]
fn other_values_get_scipys_t_interval_at_any_offset() {
    let values = [3.0, 7.5, 4.0, 9.0, 1.0, 6.0];
    assert_interval(summary(json!({}), json!(values)).ci95, [1.9628427373115955, 8.203823929355071]);
    assert_close(summary(json!({}), json!(values.map(|value| value + 1e8))).stderr.unwrap(), 1.213923848975343);
    assert_close(summary(json!({}), json!(values.map(|value| value * 1e307))).stderr.unwrap(), 1.213923848975343e307);
}

#[test]
fn one_sample_says_nothing_about_spread() {
    let one = summary(json!({}), json!([7]));
    assert_eq!((one.mean, one.stderr, one.ci95), (Some(7.0), None, None));
}

#[test]
fn epochs_are_reduced_before_the_error_is_taken() {
    let repeated = summary(json!({"epochs": 3}), json!([[1, 1, 1], [1, 1, 1], [0, 0, 0], [0, 0, 0]]));
    let once = summary(json!({}), json!([1, 1, 0, 0]));
    assert_eq!((repeated.scored, repeated.stderr, repeated.ci95), (12, once.stderr, once.ci95));
    assert_close(once.stderr.unwrap(), (1.0_f64 / 12.0).sqrt());
}

#[test]
fn reducers_skip_lost_epochs_and_the_worst_case_counts_them() {
    let samples = json!([[1, 0, 0, 0], [1, null, "errored", "pending"], [0, 0, "running", "cancelled"]]);
    for (reduce, mean, worst_case) in
        [("mean", 1.25 / 3.0, 7.0 / 36.0), ("max", 2.0 / 3.0, 2.0 / 3.0), ("pass_at_2", 0.25, 7.0 / 18.0)]
    {
        let found = summary(json!({"epochs": 4, "reduce": reduce}), samples.clone());
        assert_eq!((found.scored, found.unscored), (7, 1));
        assert_close(found.mean.unwrap(), mean);
        assert_close(found.worst_case.unwrap(), worst_case);
    }
}

#[test]
fn unfinished_trials_are_not_lost() {
    let partial = summary(json!({}), json!([1, "pending", "running", "cancelled"]));
    assert_eq!((partial.mean, partial.worst_case), (Some(1.0), None));
    assert_eq!(summary(json!({}), json!([])), Default::default());
    let errored = summary(json!({}), json!(["errored"]));
    assert_eq!((errored.mean, errored.unscored, errored.worst_case), (None, 0, Some(0.0)));
}

#[test]
fn clusters_widen_the_error_and_the_interval() {
    let by_cluster = |values, size| tally(json!({"cluster_by": "row.c"}), &clustered(rows(values), size))["ok"].clone();
    let two = by_cluster(json!([1, 1, 0, 0]), 2);
    assert_eq!((two.stderr, two.ci95), (Some(0.5), summary(json!({}), json!([1, 0])).ci95));
    assert_eq!(by_cluster(json!(vec![1; 40]), 20).ci95, summary(json!({}), json!([1, 1])).ci95);
    assert_eq!(by_cluster(json!([1, 0, 1]), 3).stderr, None);
    let means = summary(json!({}), json!([3, 7, 2]));
    assert_interval(by_cluster(json!([2, 4, 5, 9, 1, 3]), 2).ci95, means.ci95.unwrap());
}

#[test]
fn each_group_has_its_own_summary() {
    let mut rows = rows(json!([1, 0, "errored", 0]));
    rows.iter_mut().zip(["a", "b", "a", "b"]).for_each(|(row, group)| row.group = Some(group.into()));
    let groups = &tally(json!({"group_by": "row.g"}), &rows)["ok"].groups;
    let alone = |samples| ScoreSummary { histogram: Vec::new(), ..summary(json!({}), samples) };
    assert_eq!(groups["a"], alone(json!([1, "errored"])));
    assert_eq!(groups["b"], alone(json!([0, 0])));
}

fn command(value: &str) -> Value {
    json!({"type": "command", "run": "true", "value": value})
}

#[test]
fn a_failed_scorer_counts_against_its_named_values_even_before_they_appear() {
    for (value, name) in [("json", "tests.passed"), ("reward", "reward")] {
        let settings = json!({"epochs": 2, "scorers": {"ok": {"type": "exact"}, "tests": command(value)}});
        let (failed, passed) = (json!({"ok": 1, "tests": null}), json!({"ok": 1, name: 1}));
        let scores = tally(settings.clone(), &rows(json!([["errored", failed], [failed, passed], [passed, failed]])));
        assert!(scores.keys().eq(["ok", "tests", name]));
        let named = &scores[name];
        assert_eq!((named.mean, named.scored, named.unscored, named.worst_case), (Some(1.0), 2, 3, Some(1.0 / 3.0)));
        assert_eq!((scores["tests"].unscored, scores["tests"].worst_case, scores["ok"].unscored), (3, None, 0));

        assert!(tally(settings.clone(), &rows(json!([[passed, "errored"]]))).keys().eq(["ok", name]));
        assert!(tally(settings, &[]).keys().eq(["ok", "tests"]));
    }
}

#[test]
fn a_value_that_a_working_scorer_leaves_out_is_not_lost() {
    let samples = json!([{"t": 1, "t.a": 1, "t.b": 1}, {"t": 0, "t.a": null}, {}]);
    let scores = tally(json!({"scorers": {"t": command("json")}}), &rows(samples));
    let counts: Vec<_> = scores.values().map(|score| (score.scored, score.unscored)).collect();
    assert_eq!(counts, [(2, 1), (1, 2), (1, 1)]);
}

#[test]
fn a_sample_owes_only_the_scores_of_its_own_scorers() {
    let own = json!({"scorers": {"other": {"type": "exact"}}});
    let scores = tally(json!({"overrides": {"1": own, "2": own}}), &rows(json!([1, {"other": 1}, "errored"])));
    assert_eq!((scores["ok"].unscored, scores["ok"].worst_case), (0, None));
    assert_eq!((scores["other"].unscored, scores["other"].worst_case), (0, Some(0.5)));
}

#[test]
fn a_timeout_is_0_in_every_named_value_too() {
    let settings = json!({"scorers": {"ok": {"type": "command", "run": "true", "value": "json"}}});
    let trials = json!([{"ok": 0}, {"ok.a": 1}, {"ok": 0}, {"ok": 0, "ok.b": 1}]);
    let scores = tally(settings.clone(), &rows(trials));
    assert_eq!([&scores["ok.a"], &scores["ok.b"]].map(|score| (score.mean, score.scored)), [(Some(1.0 / 3.0), 3); 2]);
    assert_eq!(scores["ok"].mean, Some(0.0));
    let with_no_own_value = tally(settings, &rows(json!([{"ok": 0}, {"ok.a": 1}])));
    assert!(with_no_own_value.keys().eq(["ok.a"]));
}

#[test]
fn the_first_of_several_reductions_is_the_mean() {
    let settings = json!({"epochs": 4, "reduce": ["pass_at_1", "pass_at_2", "max"]});
    let score = summary(settings, json!([[1, 0, 0, 0], [0, 0, 0, 0]]));
    let means = score.reductions.iter().map(|(name, score)| (name.as_str(), score.mean.unwrap()));
    assert_eq!(Vec::from_iter(means), [("pass_at_1", 0.125), ("pass_at_2", 0.25), ("max", 0.5)]);
    assert_eq!((score.mean, score.ci95), (Some(0.125), score.reductions[0].ci95));
    assert!(summary(json!({}), json!([1])).reductions.is_empty());
}

#[test]
fn a_macro_average_counts_each_group_alike() {
    let average = |samples, cluster_by: Value| {
        let mut rows = clustered(rows(samples), 3);
        rows.iter_mut().for_each(|row| row.group = Some((row.trial < 4).to_string()));
        tally(json!({"cluster_by": cluster_by}), &rows)["ok"].macro_average.unwrap()
    };
    // The groups have means 5 and 20, and squared errors of 5/3 and 100.
    let found = average(json!([2, 4, 6, 8, 10, 30]), Value::Null);
    assert_eq!(found.mean, Some(12.5));
    assert_close(found.stderr.unwrap(), (5. / 3. + 100_f64).sqrt() / 2.);
    assert_interval(found.ci95, [-46.8519629566925, 71.8519629566925]);
    assert_eq!(average(json!([2, 4, 6, 8, 10, 30, 50]), json!("row.c")).stderr, None);
    assert_eq!(average(json!([2, 4, 6, 8, null]), Value::Null).mean, None);
    assert_eq!(summary(json!({}), json!([1, 0])).macro_average, None);
}
