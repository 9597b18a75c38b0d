//! What holds for any scores.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{clustered, collect, rows, summary, tally};
use crate::reports::compare;

fn any_trial() -> impl Strategy<Value = Value> {
    let extremes = prop::sample::select(vec![f64::MAX, f64::MIN, f64::MIN_POSITIVE, 1e121, -1e200]);
    let value = prop_oneof![prop::num::f64::NORMAL, -3.0..3.0, extremes].prop_map(Value::from);
    prop_oneof![6 => value, 2 => (0..2).prop_map(Value::from), 1 => Just(Value::Null), 1 => Just(json!("errored"))]
}

fn any_run() -> impl Strategy<Value = Value> {
    vec(vec(any_trial(), 2), 1..8).prop_map(Value::from)
}

fn settings(reduce: usize) -> Value {
    json!({"epochs": 2, "cluster_by": "row.c", "reduce": (["mean", "max", "pass_at_2"][reduce])})
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_pass_rate_is_exact_and_inside_an_interval_with_width(
        samples in (1..8_usize).prop_flat_map(|epochs| vec(vec(0..2_u32, epochs), 1..40)),
    ) {
        let found = summary(json!({"epochs": samples[0].len()}), json!(samples));
        let rate = f64::from(samples.concat().iter().sum::<u32>()) / samples.concat().len() as f64;
        let [low, high] = found.ci95.unwrap();
        prop_assert_eq!(found.mean, Some(rate));
        prop_assert!(0.0 <= low && low <= rate && rate <= high && high <= 1.0 && high - low > 0.01);
    }

    #[test]
    fn the_standard_error_is_that_of_two_passes(values in vec(-1e3..1e3_f64, 2..50), offset in -1e7..1e7_f64) {
        let n = values.len() as f64;
        let mean = values.iter().sum::<f64>() / n;
        let expected = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (n - 1.0) / n).sqrt();
        let found = summary(json!({}), values.iter().map(|value| value + offset).collect());
        prop_assert!((found.stderr.unwrap() - expected).abs() < 1e-7);
    }

    #[test]
    fn pass_at_k_is_the_share_of_draws_that_pass(passes in 0..256_u32, k in 1..=8_u32) {
        let draws = || (0..256_u32).filter(|draw| draw.count_ones() == k);
        let expected = draws().filter(|draw| draw & passes != 0).count() as f64 / draws().count() as f64;
        let epochs: Value = (0..8).map(|epoch| passes >> epoch & 1).collect();
        let found = summary(json!({"epochs": 8, "reduce": format!("pass_at_{k}")}), json!([epochs]));
        prop_assert!((found.mean.unwrap() - expected).abs() < 1e-12);
    }

    #[test]
    fn the_worst_case_is_the_mean_with_lost_trials_as_zero(run in any_run(), reduce in 0..3_usize) {
        let zeroed = run.to_string().replace("null", "0").replace("\"errored\"", "0");
        let found = summary(settings(reduce), run);
        let expected = summary(settings(reduce), zeroed.parse().unwrap()).mean.unwrap();
        prop_assert!((found.worst_case.or(found.mean).unwrap() - expected).abs() <= 1e-12 * expected.abs());
    }

    #[test]
    fn summaries_are_finite(run in any_run(), reduce in 0..3_usize, size in 1..7_usize) {
        let found = &tally(settings(reduce), &clustered(rows(run), size))["ok"];
        let ends = found.ci95.into_iter().flatten();
        prop_assert!([found.mean, found.stderr, found.worst_case].into_iter().flatten().chain(ends).all(f64::is_finite));
        prop_assert!(found.ci95.zip(found.mean).is_none_or(|([low, high], mean)| low <= mean && mean <= high));
    }

    #[test]
    fn comparisons_are_finite_and_mirror(a in any_run(), b in any_run(), reduce in 0..3_usize, size in 1..7_usize) {
        let [a, b] = [a, b].map(|run| collect(settings(reduce), &clustered(rows(run), size)));
        let [there, back] = [compare(&a, &b), compare(&b, &a)].map(|found| found.unwrap().scores["ok"].clone());
        prop_assert!(there.difference.into_iter().chain(there.ci95.into_iter().flatten()).all(f64::is_finite));
        prop_assert!(there.p_value.is_none_or(|p| (0.0..=1.0).contains(&p)));
        prop_assert!(there.ci95.zip(there.difference).is_none_or(|([low, high], mean)| low <= mean && mean <= high));
        prop_assert_eq!((there.difference, there.p_value), (back.difference.map(|mean| -mean), back.p_value));
    }
}
