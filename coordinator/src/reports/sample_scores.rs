//! Each sample's reduced scores, kept compactly enough to hold two runs of a million samples.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use evalq_core::plan::{Plan, Reduce};
use evalq_core::trial::ScoreRow;
use indexmap::IndexMap;

use super::columns::{Columns, Sample, Sink};
use super::epochs::Epochs;
use super::moments::Cluster;

#[derive(Debug)]
pub struct SampleScores {
    pub(super) samples: Vec<Identity>,
    pub(super) scores: IndexMap<String, Values>,
}

#[derive(Debug)]
pub(super) struct Identity {
    pub id: Box<str>,
    pub fingerprint: i64,
    pub cluster: Option<Cluster>,
    /// A hash of its name.
    pub group: Option<u64>,
}

#[derive(Clone, Debug)]
pub(super) struct Values {
    reduce: Reduce,
    /// The place in `samples` of each sample that has a value, rising, and that value.
    pub by_place: Vec<(usize, f64)>,
    pub is_rate: bool,
}

impl Values {
    pub fn at(&self, place: usize) -> Option<f64> {
        let found = self.by_place.binary_search_by_key(&place, |&(place, _)| place).ok()?;
        Some(self.by_place[found].1)
    }
}

impl Sink for Values {
    fn take(&mut self, sample: &Sample, epochs: &Epochs) {
        self.is_rate &= epochs.is_rate(self.reduce);
        self.by_place.extend(epochs.value(self.reduce).map(|value| (sample.number - 1, value)));
    }
}

impl SampleScores {
    pub fn collector(plan: &Plan) -> SampleCollector {
        let values = Values { reduce: plan.reduce.first(), by_place: Vec::new(), is_rate: true };
        SampleCollector { samples: Vec::new(), columns: Columns::new(plan, &values) }
    }

    /// Each score's name, with the id and value of every sample that has one.
    pub fn scores(&self) -> impl Iterator<Item = (&str, impl Iterator<Item = (&str, f64)>)> {
        self.scores.iter().map(|(name, values)| {
            (name.as_str(), values.by_place.iter().map(|&(place, value)| (&*self.samples[place].id, value)))
        })
    }
}

pub struct SampleCollector {
    samples: Vec<Identity>,
    columns: Columns<Values>,
}

impl SampleCollector {
    pub fn add(&mut self, row: &ScoreRow) {
        if let Some(Sample { id, cluster, group, .. }) = self.columns.add(row) {
            let group = group.as_ref().map(|name| BuildHasherDefault::<DefaultHasher>::new().hash_one(name));
            self.samples.push(Identity {
                id: id.as_str().into(),
                fingerprint: row.fingerprint,
                cluster: *cluster,
                group,
            });
        }
    }

    pub fn finish(self) -> SampleScores {
        let columns = self.columns.finish().into_iter();
        let scores = columns.filter(|column| !column.is_only_a_prefix);
        SampleScores { samples: self.samples, scores: scores.map(|column| (column.name, column.sink)).collect() }
    }
}
