//! The eval's `require` gate. Whatever cannot be shown to hold is missed.

use std::collections::HashMap;

use evalq_core::plan::Require;
use evalq_core::report::{ScoreSummary, TrialCounts};
use indexmap::IndexMap;

use super::compare::{Comparison, PairedScore, SIGNIFICANT, listed, nearly_equal};

/// One sentence for each requirement that is missed. `baselines` holds, for each `no_worse_than`, the comparison
/// that has that run as A and this one as B.
pub fn missed(
    require: &Require,
    counts: &TrialCounts,
    scores: &IndexMap<String, ScoreSummary>,
    baselines: &HashMap<String, Result<Comparison, String>>,
) -> Vec<String> {
    let mut missed = Vec::new();
    for (name, requirement) in &require.scores {
        let Some(summary) = scores.get(name) else {
            missed.push(format!("{name}: the run has no such score; it has {}", listed(scores.keys())));
            continue;
        };
        let too_low = requirement.min.and_then(|min| below(summary.mean, min));
        let worse = requirement.no_worse_than.as_ref().and_then(|run| worse_than(run, baselines.get(run), name));
        missed.extend(too_low.into_iter().chain(worse).map(|why| format!("{name}: {why}")));
    }
    if let Some(most) = require.max_errored.filter(|&most| counts.errored > most) {
        missed.push(format!("max_errored: {} errored, and at most {most} may", counts.errored));
    }
    missed
}

fn below(mean: Option<f64>, min: f64) -> Option<String> {
    match mean {
        Some(mean) if mean >= min || nearly_equal(mean, min) => None,
        Some(mean) => Some(format!("the mean {mean} is below the minimum {min}")),
        None => Some(format!("no sample has a value, and the minimum is {min}")),
    }
}

fn worse_than(run: &str, comparison: Option<&Result<Comparison, String>>, name: &str) -> Option<String> {
    let why_not = match comparison.map(|result| result.as_ref().map(|comparison| comparison.scores.get(name))) {
        Some(Ok(Some(&PairedScore { difference: Some(difference), p_value: Some(p), pairs, .. }))) => {
            return (difference < 0.0 && p < SIGNIFICANT)
                .then(|| format!("worse than run {run} by {:.4} over {pairs} samples (p = {p:.1e})", -difference));
        }
        Some(Ok(Some(_))) => "no sample has a value in both",
        Some(Ok(None)) => "it has no such score",
        Some(Err(why)) => why.as_str(),
        None => "it was not found",
    };
    Some(format!("cannot be compared with run {run}: {why_not}"))
}
