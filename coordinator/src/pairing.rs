//! Compares two runs, once it has checked that their samples are the same questions, if perhaps in other words.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use evalq_backends::store::RunRow;
use evalq_core::blocking::blocking;
use evalq_core::diagnostics::excerpt;
use evalq_core::plan::Plan;

use crate::Coordinator;
use crate::error::{Error, Result};
use crate::reports::{self, Comparison, SampleScores};

impl Coordinator {
    pub async fn sample_scores(&self, run: &RunRow, plan: &Plan) -> Result<SampleScores> {
        let mut collector = SampleScores::collector(plan);
        self.scan(run, |row| collector.add(&row)).await?;
        Ok(collector.finish())
    }

    pub async fn compare(&self, a: &RunRow, b: &RunRow) -> Result<Comparison> {
        if let Some(run) = [a, b].into_iter().find(|run| run.trials.finished() == 0) {
            return Err(Error::invalid(format!("run {} has no finished trial", run.id)));
        }
        let plans = tokio::try_join!(self.store.plan(&a.id), self.store.plan(&b.id))?;
        let scores = tokio::try_join!(self.sample_scores(a, &plans.0), self.sample_scores(b, &plans.1))?;
        let reworded = self.reworded((a, &scores.0), (b, &scores.1)).await?;
        let comparison = blocking(move || reports::compare(&scores.0, &scores.1).map_err(Error::invalid)).await?;
        let note = (reworded > 0).then(|| {
            format!("the prompts differ in {reworded} of the shared samples, whose rows and targets are equal")
        });
        let system = (plans.0.system != plans.1.system).then(|| "the system prompts differ".to_owned());
        Ok(Comparison { prompts_differ: reworded, notes: note.into_iter().chain(system).collect(), ..comparison })
    }

    /// How many shared samples differ only in their prompts. It refuses any that differ in their rows or targets too.
    pub(crate) async fn reworded(&self, a: (&RunRow, &SampleScores), b: (&RunRow, &SampleScores)) -> Result<u64> {
        let (changed, hasher) = (reports::changed_samples(a.1, b.1), RandomState::new());
        let (in_a, in_b) = changed.iter().map(|(_, in_a, in_b)| (*in_a, *in_b)).unzip();
        let (in_a, in_b) = tokio::try_join!(self.questions(a.0, in_a, &hasher), self.questions(b.0, in_b, &hasher))?;
        let mut others = changed.iter().filter(|(_, a, b)| in_a.get(a).is_none_or(|hash| Some(hash) != in_b.get(b)));
        match others.next() {
            None => Ok(changed.len() as u64),
            Some((first, ..)) => Err(Error::invalid(format!(
                "the runs did not ask the same thing: the row or target differs in {} of the shared samples, first in `{}`",
                others.count() + 1,
                excerpt(first)
            ))),
        }
    }

    /// A hash of the row and the target of the sample at each position.
    async fn questions(&self, run: &RunRow, mut wanted: Vec<i64>, hasher: &RandomState) -> Result<HashMap<i64, u64>> {
        wanted.sort_unstable();
        let (mut hashes, mut left) = (HashMap::new(), wanted.as_slice());
        while let (Some(first), Some(last)) = (left.first(), left.last()) {
            let page = self.store.page_of_samples(run, *first..last + 1).await?;
            for (position, mut sample) in page.clone().zip(self.store.samples(&run.id, page.clone()).await?) {
                sample.row.sort_all_objects();
                hashes.insert(position, hasher.hash_one((sample.row.to_string(), sample.target.all())));
            }
            left = &left[left.partition_point(|position| *position < page.end)..];
        }
        Ok(hashes)
    }
}
