//! The last few results of work that reads every score of some runs. The page of large runs does not wait for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use evalq_backends::store::RunRow;
use evalq_core::trial::RunId;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::error::{Error, Result};

const KEPT: usize = 16;
const PAGE_WAIT: Duration = Duration::from_millis(80);
/// While a run is moving, a result is shown for this long before another is made.
const CACHE_TTL: Duration = Duration::from_secs(30);

type Work<T> = Shared<BoxFuture<'static, Arc<Result<T>>>>;

struct Entry<T> {
    key: (Vec<RunId>, String),
    /// Of each run, its revision and when it finished. Its metrics come with no new revision.
    versions: Vec<(i64, Option<i64>)>,
    began: Instant,
    work: Work<T>,
}

pub struct Background<T>(Arc<Mutex<VecDeque<Entry<T>>>>);

impl<T> Clone for Background<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Background<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// `None` while it is being worked out. `options` is whatever else the result depends on.
    pub async fn get<F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        runs: &[RunRow],
        options: &str,
        work: impl FnOnce(Vec<RunRow>) -> F,
    ) -> Option<Arc<Result<T>>> {
        let key = (runs.iter().map(|run| run.id.clone()).collect(), options.to_owned());
        let result = timeout(PAGE_WAIT, self.find_or_start(&key, runs, work)).await.ok()?;
        if matches!(*result, Err(Error::Store(_) | Error::Io(_))) {
            self.0.lock().retain(|entry| entry.key != key);
        }
        Some(result)
    }

    fn find_or_start<F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        key: &(Vec<RunId>, String),
        runs: &[RunRow],
        work: impl FnOnce(Vec<RunRow>) -> F,
    ) -> Work<T> {
        let versions = Vec::from_iter(runs.iter().map(|run| (run.revision, run.finished_at)));
        let moving = runs.iter().any(|run| !run.is_at_rest());
        let serves = |entry: &Entry<T>| {
            entry.versions == versions || (moving && (entry.began.elapsed() < CACHE_TTL || entry.work.peek().is_none()))
        };
        let mut entries = self.0.lock();
        entries.retain(|entry| entry.key != *key || serves(entry));
        if let Some(entry) = entries.iter().find(|entry| entry.key == *key) {
            return entry.work.clone();
        }
        let work = work(runs.to_vec()).map(Arc::new).boxed().shared();
        tokio::spawn(work.clone());
        entries.truncate(KEPT - 1);
        entries.push_front(Entry { key: key.clone(), versions, began: Instant::now(), work: work.clone() });
        work
    }
}

#[cfg(test)]
mod tests {
    use evalq_core::trial::RunState;

    use super::*;
    use crate::tests::Fixture;

    #[tokio::test(start_paused = true)]
    async fn a_result_is_made_again_once_a_run_has_its_metrics() {
        let fixture = Fixture::new().await;
        let waiting = fixture.coordinator.find(&fixture.run_of(1).await.0).await.unwrap();
        let finished = RunRow { state: RunState::Completed, finished_at: Some(1), ..waiting.clone() };
        let (background, mut results) = (Background::new(), Vec::new());
        for (run, value) in [(waiting, 1), (finished.clone(), 2), (finished, 3)] {
            let result = background.get(&[run], "", async move |_| Ok(value)).await.unwrap();
            results.push(*result.as_ref().as_ref().unwrap());
        }
        assert_eq!(results, [1, 2, 2]);
    }
}
