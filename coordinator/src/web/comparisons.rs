//! The last few comparisons. One reads every score of both runs, so the page of two large runs does not wait for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use evalq_backends::store::RunRow;
use evalq_core::trial::RunId;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::Coordinator;
use crate::error::Error;
use crate::reports::Comparison;

const KEPT: usize = 16;
const PAGE_WAIT: Duration = Duration::from_millis(100);
/// While a run is moving, a comparison is shown for this long before another is made.
const CACHE_TTL: Duration = Duration::from_secs(30);

pub type Compared = Arc<Result<Comparison, Error>>;

struct Entry {
    runs: [RunId; 2],
    revisions: [i64; 2],
    began: Instant,
    work: Shared<BoxFuture<'static, Compared>>,
}

#[derive(Clone, Default)]
pub struct Comparisons(Arc<Mutex<VecDeque<Entry>>>);

impl Comparisons {
    /// `None` while it is being worked out.
    pub async fn get(&self, coordinator: &Coordinator, pair: [&RunRow; 2]) -> Option<Compared> {
        let compared = timeout(PAGE_WAIT, self.find_or_start(coordinator, pair)).await.ok()?;
        if matches!(*compared, Err(Error::Store(_) | Error::Io(_))) {
            self.0.lock().retain(|entry| entry.runs != pair.map(|run| run.id.clone()));
        }
        Some(compared)
    }

    fn find_or_start(&self, coordinator: &Coordinator, pair: [&RunRow; 2]) -> Shared<BoxFuture<'static, Compared>> {
        let (runs, revisions) = (pair.map(|run| run.id.clone()), pair.map(|run| run.revision));
        let moving = pair.iter().any(|run| !run.trials.are_all_finished());
        let serves = |entry: &Entry| {
            entry.revisions == revisions
                || (moving && (entry.began.elapsed() < CACHE_TTL || entry.work.peek().is_none()))
        };
        let mut entries = self.0.lock();
        entries.retain(|entry| entry.runs != runs || serves(entry));
        if let Some(entry) = entries.iter().find(|entry| entry.runs == runs) {
            return entry.work.clone();
        }
        let (coordinator, [a, b]) = (coordinator.clone(), pair.map(RunRow::clone));
        let work = async move { Arc::new(coordinator.compare(&a, &b).await) }.boxed().shared();
        tokio::spawn(work.clone());
        entries.truncate(KEPT - 1);
        entries.push_front(Entry { runs, revisions, began: Instant::now(), work: work.clone() });
        work
    }
}
