//! Reduces the epochs of one sample to one value.

use evalq_core::plan::Reduce;
use evalq_core::trial::Cause;

use super::moments::Moments;

/// A score at or above this is a pass, for `pass_at_K` and for `safety`.
pub const PASS: f64 = 1.0;

pub fn is_zero_or_one(value: f64) -> bool {
    value == 0.0 || value == 1.0
}

/// What the finished trials of one sample gave for one score.
#[derive(Clone, Debug, Default)]
pub struct Epochs {
    pub values: Vec<f64>,
    pub unscored: u64,
    pub errored: u64,
    /// Of those values that have one.
    pub causes: Vec<Cause>,
}

impl Epochs {
    /// The trials that have no value.
    pub fn lost(&self) -> u64 {
        self.unscored + self.errored
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.lost() == 0
    }

    pub fn clear(&mut self) {
        self.values.clear();
        self.causes.clear();
        (self.unscored, self.errored) = (0, 0);
    }

    /// Whether the reduced value is a pass rate, and so bound to lie from 0 to 1.
    pub fn is_rate(&self, reduce: Reduce) -> bool {
        matches!(reduce, Reduce::PassAt(_)) || self.values.iter().copied().all(is_zero_or_one)
    }

    /// `None` when too few epochs are scored.
    pub fn value(&self, reduce: Reduce) -> Option<f64> {
        self.with_zeros(0, reduce)
    }

    /// The value with each lost trial as 0.
    pub fn worst_case(&self, reduce: Reduce) -> Option<f64> {
        self.with_zeros(self.lost(), reduce)
    }

    fn with_zeros(&self, zeros: u64, reduce: Reduce) -> Option<f64> {
        let values = self.values.iter().copied().chain((0..zeros).map(|_| 0.0));
        let count = self.values.len() as u64 + zeros;
        match reduce {
            Reduce::Mean if count > 1 => {
                let mut moments = Moments::new(1);
                values.for_each(|value| moments.add(value, None));
                moments.mean()
            }
            Reduce::Mean | Reduce::Max => values.reduce(f64::max),
            Reduce::PassAt(k) => pass_at(k.into(), count, values.filter(|&value| value < PASS).count() as u64),
        }
    }
}

/// The chance that `k` of the `tries`, drawn without replacement, are not all failures.
fn pass_at(k: u64, tries: u64, failures: u64) -> Option<f64> {
    (tries >= k).then(|| {
        let all_fail = (0..k).map(|drawn| failures.saturating_sub(drawn) as f64 / (tries - drawn) as f64);
        1.0 - all_fail.product::<f64>()
    })
}
