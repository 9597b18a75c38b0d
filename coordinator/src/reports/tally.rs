//! A run's summary of each score, made in one pass. Memory grows with groups and clusters, never with trials.

use evalq_core::plan::{Plan, Reduce, Reductions};
use evalq_core::report::{MacroAverage, ScoreSummary};
use evalq_core::trial::{Cause, ScoreRow};
use indexmap::IndexMap;

use super::columns::{Columns, Finished, Sample, Sink};
use super::distributions::{Z, t_critical, wilson};
use super::epochs::Epochs;
use super::histogram::Histogram;
use super::moments::{Moments, Spread, saturate};

pub struct Tally(Columns<Reduced>);

impl Tally {
    pub fn new(plan: &Plan) -> Self {
        let grouped = |reduce: &Reduce| Grouped { whole: Totals::new(*reduce, plan.epochs), groups: IndexMap::new() };
        let (each, is_list) = (plan.reduce.all().iter().map(grouped), matches!(plan.reduce, Reductions::Several(_)));
        Self(Columns::new(plan, &Reduced { each: each.collect(), is_list, histogram: Histogram::default() }))
    }

    pub fn add(&mut self, row: &ScoreRow) {
        self.0.add(row);
    }

    pub fn finish(self) -> IndexMap<String, ScoreSummary> {
        let summarise = |Finished { name, is_only_a_prefix, sink }: Finished<Reduced>| {
            let summary = sink.summary();
            if !is_only_a_prefix {
                return Some((name, summary));
            }
            // Only its named values have means, so the scorer's own name is there just to show its failures.
            let ScoreSummary { unscored, unread, timed_out, .. } = summary;
            let failures = ScoreSummary { unscored, unread, timed_out, ..ScoreSummary::default() };
            (unscored + unread + timed_out > 0).then_some((name, failures))
        };
        self.0.finish().into_iter().filter_map(summarise).collect()
    }
}

/// One score, by each of the eval's reductions.
#[derive(Clone)]
struct Reduced {
    each: Vec<Grouped>,
    is_list: bool,
    histogram: Histogram,
}

impl Sink for Reduced {
    fn take(&mut self, sample: &Sample, epochs: &Epochs) {
        self.each.iter_mut().for_each(|grouped| grouped.take(sample, epochs));
        epochs.values.iter().for_each(|&value| self.histogram.add(value));
    }
}

impl Reduced {
    fn summary(self) -> ScoreSummary {
        let each = self.each.into_iter().map(|grouped| (grouped.whole.reduce.to_string(), grouped.summary()));
        let mut reductions = IndexMap::from_iter(each);
        let first = reductions.values().next().cloned().unwrap_or_default();
        reductions.retain(|_, _| self.is_list);
        ScoreSummary { reductions, histogram: self.histogram.finish(), ..first }
    }
}

#[derive(Clone)]
struct Grouped {
    whole: Totals,
    groups: IndexMap<String, Totals>,
}

impl Sink for Grouped {
    fn take(&mut self, sample: &Sample, epochs: &Epochs) {
        self.whole.take(sample, epochs);
        let Some(name) = &sample.group else { return };
        if let Some(group) = self.groups.get_mut(name) {
            group.take(sample, epochs);
        } else {
            let mut group = Totals::new(self.whole.reduce, self.whole.epochs);
            group.take(sample, epochs);
            self.groups.insert(name.clone(), group);
        }
    }
}

impl Grouped {
    fn summary(self) -> ScoreSummary {
        // Whether a score is a pass rate is judged over the whole run: a small group may hold only 0 and 1 by chance.
        let (is_rate, bounded) = (self.whole.is_rate, self.whole.values.within_unit_range());
        let macro_average = (!self.groups.is_empty()).then(|| self.macro_average(bounded).unwrap_or_default());
        let groups = self.groups.into_iter().map(|(name, group)| (name, group.summary(is_rate, bounded))).collect();
        ScoreSummary { groups, macro_average, ..self.whole.summary(is_rate, bounded) }
    }

    /// The groups are taken as fixed, and the samples of each as drawn at random.
    fn macro_average(&self, bounded: bool) -> Option<MacroAverage> {
        let (groups, count) = (|| self.groups.values().map(|group| &group.values), self.groups.len() as f64);
        let mean = groups().map(|group| Some(group.mean()? / count)).sum::<Option<f64>>()?;
        let are_independent = groups().map(Moments::units).sum::<u64>() == self.whole.values.units();
        let spreads = groups().map(Moments::spread).collect::<Option<Vec<_>>>().filter(|_| are_independent);
        let spread = spreads.map(|spreads| Spread::of_mean(&spreads));
        let ci95 = spread.map(|spread| match bounded {
            true if spread.stderr == 0.0 => {
                wilson(mean, count * count / groups().map(|group| 1.0 / group.effective_units()).sum::<f64>())
            }
            true => spread.around(mean).map(|end| end.clamp(0.0, 1.0)),
            false => spread.around(mean),
        });
        Some(MacroAverage { mean: Some(saturate(mean)), stderr: spread.map(|spread| spread.stderr), ci95 })
    }
}

#[derive(Clone)]
struct Totals {
    reduce: Reduce,
    epochs: u32,
    values: Moments,
    worst_case: Moments,
    is_rate: bool,
    errored: u64,
    /// Holds only the counts.
    counts: ScoreSummary,
}

impl Sink for Totals {
    fn take(&mut self, sample: &Sample, epochs: &Epochs) {
        self.counts.scored += epochs.values.len() as u64;
        self.counts.unscored += epochs.unscored;
        self.errored += epochs.errored;
        for cause in &epochs.causes {
            match cause {
                Cause::Unread => self.counts.unread += 1,
                Cause::TimedOut => self.counts.timed_out += 1,
            }
        }
        self.is_rate &= epochs.is_rate(self.reduce);
        let value = epochs.value(self.reduce);
        if let Some(value) = value {
            self.values.add(value, sample.cluster);
        }
        if let Some(worst) = if epochs.lost() == 0 { value } else { epochs.worst_case(self.reduce) } {
            self.worst_case.add(worst, None);
        }
    }
}

impl Totals {
    fn new(reduce: Reduce, epochs: u32) -> Self {
        let (values, worst_case) = (Moments::new(epochs), Moments::new(epochs));
        Self { reduce, epochs, values, worst_case, is_rate: true, errored: 0, counts: ScoreSummary::default() }
    }

    /// `bounded` says that every value lies from 0 to 1.
    fn summary(&self, is_rate: bool, bounded: bool) -> ScoreSummary {
        let (mean, spread) = (self.values.mean(), self.values.spread());
        let varying = spread.filter(|spread| spread.stderr > 0.0);
        let ci95 = mean.and_then(|mean| match varying {
            Some(spread) if is_rate => Some(wilson(mean, self.effective_tries(mean, spread))),
            Some(spread) if bounded => Some(spread.around(mean).map(|end| end.clamp(0.0, 1.0))),
            None if bounded => Some(wilson(mean, self.values.effective_units())),
            _ => spread.map(|spread| spread.around(mean)),
        });
        ScoreSummary {
            mean,
            stderr: spread.map(|spread| spread.stderr),
            ci95,
            worst_case: self.worst_case.mean().filter(|_| self.counts.unscored + self.errored > 0),
            ..self.counts.clone()
        }
    }

    /// How many independent 0/1 tries would give this spread (Korn and Graubard). That is no fewer than the samples
    /// or clusters, and no more than the trials. For plain 0/1 values it comes to their number.
    fn effective_tries(&self, rate: f64, spread: Spread) -> f64 {
        let tries = rate * (1.0 - rate) * (Z / t_critical(spread.freedom) / spread.stderr).powi(2);
        tries.min(self.values.scores()).max(self.values.effective_units())
    }
}
