//! A histogram made in one pass and in constant memory, with no range known beforehand.
//!
//! Each distinct value has a bin until there are too many. Then bins get a width, a power of two, which doubles
//! whenever the values outgrow it. Doubling only ever joins whole bins, so the counts stay exact.

use evalq_core::report::Bin;

const MOST_BINS: usize = 12;

#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// 0 while each value has its own bin.
    width: f64,
    /// Rising, and none empty.
    bins: Vec<Bin>,
}

impl Histogram {
    pub fn add(&mut self, value: f64) {
        let place = self.bins.partition_point(|bin| self.cell(bin.low) < self.cell(value));
        if self.bins.get(place).is_some_and(|bin| self.cell(bin.low) == self.cell(value)) {
            join(&mut self.bins[place], Bin { low: value, high: value, count: 1 });
            return;
        }
        self.bins.insert(place, Bin { low: value, high: value, count: 1 });
        while self.is_crowded() {
            self.width = (self.width * 2.0).max(f64::MIN_POSITIVE);
            let mut bins = std::mem::take(&mut self.bins);
            bins.dedup_by(|later, kept| {
                let together = self.cell(later.low) == self.cell(kept.low) && self.cell(kept.low).is_finite();
                together.then(|| join(kept, *later)).is_some()
            });
            self.bins = bins;
        }
    }

    /// Where bins have a width, the empty ones in between are there too.
    pub fn finish(self) -> Vec<Bin> {
        let mut all: Vec<Bin> = Vec::new();
        for &bin in &self.bins {
            if let Some(last) = all.last().filter(|_| self.width > 0.0).map(|last| self.cell(last.low)) {
                let edge = |step: usize| (last + step as f64) * self.width;
                let gap = 1..(self.cell(bin.low) - last) as usize;
                all.extend(gap.map(|step| Bin { low: edge(step), high: edge(step + 1), count: 0 }));
            }
            all.push(bin);
        }
        all
    }

    fn cell(&self, value: f64) -> f64 {
        if self.width == 0.0 {
            return value;
        }
        // A tiny negative value over a huge width would come to 0.
        (value / self.width).floor().min(if value < 0.0 { -1.0 } else { f64::INFINITY })
    }

    fn is_crowded(&self) -> bool {
        match self.bins.as_slice() {
            [first, .., last] if self.width > 0.0 => {
                // Under a width that is far too small, cells overflow.
                let span = self.cell(last.low) - self.cell(first.low);
                span.is_nan() || span >= MOST_BINS as f64
            }
            bins => bins.len() > MOST_BINS,
        }
    }
}

fn join(bin: &mut Bin, other: Bin) {
    *bin = Bin { low: bin.low.min(other.low), high: bin.high.max(other.high), count: bin.count + other.count };
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn bins(values: &[f64]) -> Vec<Bin> {
        let mut histogram = Histogram::default();
        values.iter().for_each(|&value| histogram.add(value));
        histogram.finish()
    }

    #[test]
    fn a_few_distinct_values_keep_their_own_bins() {
        let shown: Vec<_> = bins(&[1.0, 0.0, 1.0, 1e9]).iter().map(|bin| (bin.low, bin.high, bin.count)).collect();
        assert_eq!(shown, [(0.0, 0.0, 1), (1.0, 1.0, 2), (1e9, 1e9, 1)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_bin_counts_exactly_the_values_in_its_range(values in prop_oneof![
            prop::collection::vec(-3.0..100.0, 0..200),
            prop::collection::vec(any::<f64>(), 0..60),
        ]) {
            let bins = bins(&values);
            prop_assert!(bins.len() <= MOST_BINS);
            prop_assert_eq!(bins.iter().map(|bin| bin.count).sum::<u64>(), values.len() as u64);
            for bin in bins.iter().filter(|bin| bin.count > 0) {
                let within = values.iter().filter(|value| (bin.low..=bin.high).contains(value));
                prop_assert_eq!(within.count() as u64, bin.count);
            }
        }
    }
}
