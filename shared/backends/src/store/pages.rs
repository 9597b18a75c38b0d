//! Reading whole trials page by page, so that memory does not grow with the run. Their numbers have no gaps, so a page is
//! a range of them.

use std::ops::Range;
use std::sync::Arc;

use evalq_core::blocking::blocking;
use evalq_core::trial::{LoggedTrial, TrialNumber, TrialRecord};
use futures::{Stream, TryStreamExt, stream};

use super::trials::{StoredTrials, being_deleted, record_columns};
use super::{Result, RunRow, Store, StoreError, with_retry};

/// Pages are sized to about this many bytes of samples and logs.
pub(super) const PAGE_BYTES: usize = 4 << 20;
pub(super) const FIRST_PAGE: i64 = 8;
pub(super) const LARGEST_PAGE: i64 = 1024;
const PARSED_AT_ONCE: usize = 2;

/// Of a row of `samples`, once it is whole.
pub(super) const SAMPLE_BYTES: &str = "octet_length(body) + long_text_bytes";

impl Store {
    /// The first of these samples: a few megabytes of them at most, or one that is larger.
    pub async fn page_of_samples(&self, run: &RunRow, positions: Range<i64>) -> Result<Range<i64>> {
        self.fitting(run, positions, 1).await
    }

    /// The first of these trials whose samples fit in a page, when each sample has `epochs` of them.
    async fn fitting(&self, run: &RunRow, trials: Range<TrialNumber>, epochs: i64) -> Result<Range<TrialNumber>> {
        let end = trials.end.min(trials.start + LARGEST_PAGE);
        if run.sample_bytes * (trials.start..end).count() <= PAGE_BYTES {
            return Ok(trials.start..end);
        }
        let find = self
            .query(&format!("SELECT {SAMPLE_BYTES} FROM samples WHERE run = $1 AND n >= $2 AND n <= $3 ORDER BY n"));
        let sizes =
            find.bind(&run.id.0).bind(trials.start / epochs).bind((end - 1) / epochs).fetch_all(&self.reader).await?;
        let mut bytes = 0;
        for trial in trials.start..end {
            if bytes >= PAGE_BYTES as i64 {
                return Ok(trials.start..trial);
            }
            bytes += sizes.get((trial / epochs - trials.start / epochs) as usize).map_or(Ok(0), |row| row.number(0))?;
        }
        Ok(trials.start..end)
    }

    /// Whole trials, transcripts included.
    pub async fn records(&self, run: &RunRow, trials: Range<TrialNumber>) -> Result<Vec<TrialRecord>> {
        Ok(self.stored_page(run, trials).await?.parse(run)?.into_iter().map(|trial| trial.record).collect())
    }

    async fn stored_page(&self, run: &RunRow, trials: Range<TrialNumber>) -> Result<StoredTrials> {
        // Read before the history, so that no trial is seen finished without the end of its transcript.
        let find = format!("SELECT {} FROM trials WHERE run = $1 AND n >= $2 AND n < $3 ORDER BY n", record_columns());
        let rows =
            self.query(&find).bind(&run.id.0).bind(trials.start).bind(trials.end).fetch_all(&self.reader).await?;
        self.stored_trials(rows, self.log_pieces(&run.id, trials).await?).await
    }

    /// Gives what `convert` makes of each page, in order. Pages are parsed and converted on other threads, while the next
    /// one is fetched.
    pub fn pages<T: Send + 'static>(
        &self,
        run: RunRow,
        trials: Range<TrialNumber>,
        convert: fn(Vec<LoggedTrial>) -> T,
    ) -> impl Stream<Item = Result<T>> + Send + use<T> {
        let (store, run, end) = (self.clone(), Arc::new(run), trials.end);
        let parsed_for = run.clone();
        // As a task, since a statement that waited for a slow reader would keep its connection.
        let fetch = move |start: TrialNumber, size: i64| {
            let (store, run, most) = (store.clone(), run.clone(), start..end.min(start + size));
            let page = async move {
                let numbers = with_retry(|| store.fitting(&run, most.clone(), run.epochs)).await?;
                let page = with_retry(|| store.stored_page(&run, numbers.clone())).await?;
                if page.rows.len() == numbers.clone().count() { Ok((page, numbers.end)) } else { Err(being_deleted()) }
            };
            (start < end).then(|| (tokio::spawn(page), size))
        };
        let stored = stream::try_unfold((fetch(trials.start, FIRST_PAGE), fetch), async |(next, fetch)| {
            let Some((task, size)) = next else { return Ok::<_, StoreError>(None) };
            let (page, end) = task.await.map_err(std::io::Error::from)??;
            let next = fetch(end, next_page_size(size, page.rows.len(), page.bytes()?));
            Ok(Some((page, (next, fetch))))
        });
        let parse = move |page: StoredTrials| {
            let run = parsed_for.clone();
            blocking(move || page.parse(&run).map(convert))
        };
        stored.map_ok(parse).try_buffered(PARSED_AT_ONCE)
    }
}

/// By what the last page weighed for each trial. It at most doubles, and does not grow after a short page.
pub(super) fn next_page_size(size: i64, trials: usize, bytes: usize) -> i64 {
    let fitting = (PAGE_BYTES * trials).checked_div(bytes).map_or(LARGEST_PAGE, |fitting| fitting as i64);
    size.max(2 * trials as i64).min(fitting).clamp(1, LARGEST_PAGE)
}
