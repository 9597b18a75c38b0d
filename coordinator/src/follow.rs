//! A run's trials in the order in which they finish. The reader sets the pace, and holds nothing in the database.

use std::time::Duration;

use evalq_backends::store::{Cursor, RunRow, with_retry};
use evalq_core::trial::FinishedTrial;
use futures::{Stream, stream};
use tokio::time::sleep;

use crate::Coordinator;
use crate::error::{Error, Result};

const POLL: Duration = Duration::from_millis(20);
/// The run's own row is larger, and only says when to end.
const POLLS_FOR_EACH_LOOK_AT_THE_RUN: u32 = 5;

impl Coordinator {
    /// Ends when the run is at rest and every trial that finished has been given.
    pub(crate) fn follow(&self, run: RunRow, after: i64) -> impl Stream<Item = Result<Vec<FinishedTrial>>> + use<> {
        stream::try_unfold((self.clone(), run, Cursor::after(after)), async |(coordinator, run, cursor)| {
            let next = coordinator.next_finished(&run, cursor).await?;
            Ok(next.map(|(page, cursor)| (page, (coordinator, run, cursor))))
        })
    }

    async fn next_finished(&self, run: &RunRow, cursor: Cursor) -> Result<Option<(Vec<FinishedTrial>, Cursor)>> {
        // Learned before the last look for trials, so that none can finish between the two.
        let (mut is_over, mut polls) = (false, 0_u32);
        loop {
            let page = with_retry(|| self.store.finished(run, cursor)).await?;
            if page.is_some() || is_over {
                return Ok(page);
            }
            if polls.is_multiple_of(POLLS_FOR_EACH_LOOK_AT_THE_RUN) {
                let now = with_retry(|| self.store.run(&run.id)).await?;
                is_over = self.has_nothing_to_wait_for(&now.ok_or_else(Error::deleted)?);
            }
            if !is_over {
                sleep(POLL).await;
            }
            polls = polls.wrapping_add(1);
        }
    }
}
