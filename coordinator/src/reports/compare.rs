//! A paired test of two runs, for each score that they share.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::distributions::{paired_rates, sign_test, t_test, wilson};
use super::epochs::is_zero_or_one;
use super::moments::{Cluster, Moments, saturate};
use super::sample_scores::{SampleScores, Values};

/// How many improved samples are listed for a score, and how many worsened ones.
pub const MAX_FLIPS_LISTED: u64 = 100;

/// A two-sided p-value below this shows a difference.
pub const SIGNIFICANT: f64 = 0.05;

/// Two means this close, relative to their size, differ only by the order in which their terms were added.
const ROUNDING: f64 = 1e-13;

pub fn nearly_equal(a: f64, b: f64) -> bool {
    (a - b).abs() <= ROUNDING * a.abs().max(b.abs())
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Comparison {
    #[schema(value_type = HashMap<String, PairedScore>)]
    pub scores: IndexMap<String, PairedScore>,
    /// How many shared samples have the same row and target, and another input.
    #[serde(default)]
    pub prompts_differ: u64,
    /// How the runs' questions differ, in words.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Over the samples that have a value in both runs. With none, the numbers are absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PairedScore {
    pub pairs: u64,
    /// The samples that have a value in only one run, and are left out.
    pub unpaired: u64,
    pub mean_a: Option<f64>,
    pub mean_b: Option<f64>,
    /// B minus A.
    pub difference: Option<f64>,
    #[schema(value_type = Option<Vec<f64>>)]
    pub ci95: Option<[f64; 2]>,
    /// Two-sided.
    pub p_value: Option<f64>,
    pub test: Option<PairedTest>,
    /// How many samples score higher in B.
    pub improved: u64,
    pub worsened: u64,
    /// The first 100 that improved and the first 100 that worsened, in B's order.
    pub flipped: Vec<Flip>,
    /// Present where both runs put each pair in the same group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub macro_average: Option<PairedMacroAverage>,
}

/// The difference with every group counting alike.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PairedMacroAverage {
    /// B minus A.
    pub difference: f64,
    #[schema(value_type = Option<Vec<f64>>)]
    pub ci95: Option<[f64; 2]>,
    /// Two-sided.
    pub p_value: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
pub enum PairedTest {
    #[strum(to_string = "exact McNemar")]
    Mcnemar,
    #[strum(to_string = "paired t")]
    PairedT,
    #[strum(to_string = "clustered t")]
    ClusteredT,
    /// The differences show no spread, so t is undefined.
    #[strum(to_string = "sign")]
    Sign,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Flip {
    pub sample_id: String,
    pub a: f64,
    pub b: f64,
}

/// The shared samples whose input or target differs, each with its position in both runs.
pub fn changed_samples<'a>(a: &'a SampleScores, b: &SampleScores) -> Vec<(&'a str, i64, i64)> {
    let places = (0..).zip(places(a, b)).zip(&b.samples);
    let changed = places.filter_map(|((in_b, in_a), sample)| {
        let other = &a.samples[in_a?];
        (other.fingerprint != sample.fingerprint).then_some((&*other.id, in_a? as i64, in_b))
    });
    changed.collect()
}

/// For each of B's samples, its place in A.
fn places(a: &SampleScores, b: &SampleScores) -> Vec<Option<usize>> {
    let by_id: HashMap<_, _> = a.samples.iter().map(|sample| &*sample.id).zip(0..).collect();
    b.samples.iter().map(|sample| by_id.get(&*sample.id).copied()).collect()
}

/// It takes samples with one id for the same question. [`changed_samples`] lists those that may not be.
pub fn compare(a: &SampleScores, b: &SampleScores) -> Result<Comparison, String> {
    let runs = Matched::by_id(a, b)?;
    let shared = b.scores.iter().filter_map(|(name, in_b)| Some((name.clone(), runs.test(a.scores.get(name)?, in_b))));
    let scores: IndexMap<_, _> = shared.collect();
    if scores.is_empty() {
        let [in_a, in_b] = [a, b].map(|run| listed(run.scores.keys()));
        return Err(format!("the runs share no score: the first has {in_a}, and the second has {in_b}"));
    }
    Ok(Comparison { scores, ..Comparison::default() })
}

/// Score names for a message.
pub fn listed<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let names: Vec<_> = names.map(|name| format!("`{name}`")).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

struct Matched<'a> {
    a: &'a SampleScores,
    b: &'a SampleScores,
    /// For each of B's samples, its place in A.
    places: Vec<Option<usize>>,
}

/// A sample that has a value in both runs.
struct Pair<'a> {
    id: &'a str,
    a: f64,
    b: f64,
    difference: f64,
    cluster: Option<Cluster>,
    /// `None` also where the runs disagree on it.
    group: Option<u64>,
}

impl<'a> Matched<'a> {
    fn by_id(a: &'a SampleScores, b: &'a SampleScores) -> Result<Self, String> {
        let places = places(a, b);
        if places.iter().all(Option::is_none) {
            return Err("the runs share no sample id".into());
        }
        Ok(Self { a, b, places })
    }

    fn pairs(&self, in_a: &Values, in_b: &Values) -> impl Iterator<Item = Pair<'a>> {
        in_b.by_place.iter().filter_map(move |&(place_b, b)| {
            let place_a = self.places[place_b]?;
            let (a, of_a, of_b) = (in_a.at(place_a)?, &self.a.samples[place_a], &self.b.samples[place_b]);
            let difference = if nearly_equal(a, b) { 0.0 } else { saturate(b - a) };
            let group = of_b.group.filter(|_| of_a.group == of_b.group);
            Some(Pair { id: &of_b.id, a, b, difference, cluster: of_b.cluster.or(of_a.cluster), group })
        })
    }

    fn test(&self, in_a: &Values, in_b: &Values) -> PairedScore {
        let mut score = PairedScore::default();
        let [mut all_a, mut all_b, mut differences] = [1; 3].map(Moments::new);
        let mut zero_or_one = true;
        for Pair { id, a, b, difference, cluster, .. } in self.pairs(in_a, in_b) {
            all_a.add(a, None);
            all_b.add(b, None);
            differences.add(difference, cluster);
            zero_or_one &= is_zero_or_one(a) && is_zero_or_one(b);
            if difference != 0.0 {
                let count = if difference > 0.0 { &mut score.improved } else { &mut score.worsened };
                *count += 1;
                if *count <= MAX_FLIPS_LISTED {
                    score.flipped.push(Flip { sample_id: id.into(), a, b });
                }
            }
        }
        score.pairs = differences.count();
        score.unpaired = (in_a.by_place.len() + in_b.by_place.len()) as u64 - 2 * score.pairs;
        (score.mean_a, score.mean_b, score.difference) = (all_a.mean(), all_b.mean(), differences.mean());
        let Some(mean) = score.difference else { return score };

        // McNemar's test takes the pairs to be independent, which those of one cluster are not.
        let independent = differences.units() == score.pairs;
        let (test, p_value, ci95) = if zero_or_one && independent {
            let (up, down) = (score.improved, score.worsened);
            (PairedTest::Mcnemar, sign_test(up, down), Some(paired_rates(up, down, score.pairs)))
        } else {
            test_mean(mean, &differences, in_a.is_rate && in_b.is_rate)
        };
        let macro_average = self.test_macro_average(in_a, in_b, PairedMacroAverage { difference: mean, ci95, p_value });
        PairedScore { test: Some(test), p_value: Some(p_value), ci95, macro_average, ..score }
    }

    /// Weights the differences so that every group counts alike. With groups of one size that is the `plain` test.
    fn test_macro_average(
        &self,
        in_a: &Values,
        in_b: &Values,
        plain: PairedMacroAverage,
    ) -> Option<PairedMacroAverage> {
        let mut sizes = HashMap::<_, f64>::new();
        for pair in self.pairs(in_a, in_b) {
            *sizes.entry(pair.group?).or_default() += 1.0;
        }
        let mean_size = sizes.values().sum::<f64>() / sizes.len() as f64;
        if sizes.values().all(|size| *size == mean_size) {
            return Some(plain);
        }
        let mut weighted = Moments::new(1);
        for pair in self.pairs(in_a, in_b) {
            weighted.add(saturate(pair.difference * (mean_size / sizes[&pair.group?])), pair.cluster);
        }
        let difference = weighted.mean()?;
        let (_, p_value, ci95) = test_mean(difference, &weighted, in_a.is_rate && in_b.is_rate);
        Some(PairedMacroAverage { difference, ci95, p_value })
    }
}

/// Tests whether the mean of the differences is 0. Those of `rates` are bound to lie from -1 to 1.
fn test_mean(mean: f64, differences: &Moments, rates: bool) -> (PairedTest, f64, Option<[f64; 2]>) {
    let spread = differences.spread();
    if let Some(spread) = spread.filter(|spread| spread.stderr > ROUNDING * mean.abs()) {
        let independent = differences.units() == differences.count();
        let test = if independent { PairedTest::PairedT } else { PairedTest::ClusteredT };
        let ci95 = spread.around(mean).map(|end| if rates { end.clamp(-1.0, 1.0) } else { end });
        return (test, t_test(mean / spread.stderr, spread.freedom), Some(ci95));
    }
    // Every unit moved alike. SciPy's t-test answers 0 or NaN here, however few they are.
    let moved = if mean == 0.0 { 0 } else { differences.units() };
    let ci95 = if rates {
        // Up to this share of samples could behave in any other way and still not have shown up.
        let [_, unseen] = wilson(0.0, differences.effective_units());
        Some([-1.0, 1.0].map(|bound| mean + unseen * (bound - mean)))
    } else {
        spread.map(|spread| spread.around(mean))
    };
    (PairedTest::Sign, sign_test(moved, 0), ci95)
}
