//! Reading whole trials page by page, so that memory does not grow with the run. Their numbers have no gaps, so a page is
//! a range of them.

use std::ops::Range;
use std::sync::Arc;

use evalq_core::sample::Sample;
use evalq_core::trial::{LoggedTrial, RunId, TrialNumber, TrialRecord};
use futures::{Stream, TryStreamExt, stream};
use sqlx::Row;
use sqlx::any::AnyRow;
use tokio::task::{JoinHandle, spawn_blocking};

use super::blobs::LongTexts;
use super::sql::Columns;
use super::trials::{RECORD_COLUMNS, logged_trial, parse_logs};
use super::{Result, RunRow, Store, StoreError, with_retry};

/// Pages are sized to about this many bytes of samples and logs.
pub(super) const PAGE_BYTES: usize = 4 << 20;
pub(super) const FIRST_PAGE: i64 = 8;
pub(super) const LARGEST_PAGE: i64 = 1024;
const PARSED_AT_ONCE: usize = 2;

/// Of a row of `samples`, once it is whole.
pub(super) const SAMPLE_BYTES: &str = "octet_length(body) + long_text_bytes";

/// A page as it is stored. Parsing it takes no database.
struct StoredPage {
    numbers: Range<TrialNumber>,
    trials: Vec<AnyRow>,
    samples: Vec<AnyRow>,
    pieces: Vec<AnyRow>,
    texts: LongTexts,
}

impl StoredPage {
    fn parse(self, run: &RunRow) -> Result<Vec<LoggedTrial>> {
        let samples = self.samples.iter().map(|row| self.texts.json(row, 2)).collect::<Result<Vec<Sample>>>()?;
        let mut logs = parse_logs(&self.pieces, &self.texts)?;
        let read = |row: &AnyRow| {
            let trial = row.number(0)?;
            let sample = samples.get((trial / run.epochs - self.numbers.start / run.epochs) as usize);
            logged_trial(run, row, sample.ok_or_else(being_deleted)?, logs.remove(&trial).unwrap_or_default())
        };
        self.trials.iter().map(read).collect()
    }
}

fn being_deleted() -> StoreError {
    StoreError::Failed("the run is being deleted".into())
}

async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    task.await.map_err(std::io::Error::from)?
}

impl Store {
    /// The first of these samples: a few megabytes of them at most, or one that is larger.
    pub async fn page_of_samples(&self, run: &RunId, positions: Range<i64>) -> Result<Range<i64>> {
        self.fitting(run, positions, 1).await
    }

    /// The first of these trials whose samples fit in a page, when each sample has `epochs` of them.
    async fn fitting(&self, run: &RunId, trials: Range<TrialNumber>, epochs: i64) -> Result<Range<TrialNumber>> {
        let end = trials.end.min(trials.start + LARGEST_PAGE);
        let find = self
            .query(&format!("SELECT {SAMPLE_BYTES} FROM samples WHERE run = $1 AND n >= $2 AND n <= $3 ORDER BY n"));
        let sizes =
            find.bind(&run.0).bind(trials.start / epochs).bind((end - 1) / epochs).fetch_all(&self.reader).await?;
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

    async fn stored_page(&self, run: &RunRow, numbers: Range<TrialNumber>) -> Result<StoredPage> {
        let read = |text: &str, range: Range<i64>| {
            self.query(text).bind(&run.id.0).bind(range.start).bind(range.end).fetch_all(&self.reader)
        };
        // Read before the history, so that no trial is seen finished without the end of its transcript.
        let trials = format!("SELECT {RECORD_COLUMNS} FROM trials WHERE run = $1 AND n >= $2 AND n < $3 ORDER BY n");
        let trials = read(&trials, numbers.clone()).await?;
        // In the columns of the history, so that a long text which is in both is fetched once.
        let samples = "SELECT n, n, body FROM samples WHERE run = $1 AND n >= $2 AND n < $3 ORDER BY 1";
        let mut samples = read(samples, numbers.start / run.epochs..(numbers.end - 1) / run.epochs + 1).await?;
        let count = samples.len();
        samples.extend(self.log_pieces(&run.id, numbers.clone()).await?);
        let (texts, pieces) = (self.long_texts(&samples, 2).await?, samples.split_off(count));
        Ok(StoredPage { numbers, trials, samples, pieces, texts })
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
                let numbers = with_retry(|| store.fitting(&run.id, most.clone(), run.epochs)).await?;
                let page = with_retry(|| store.stored_page(&run, numbers.clone())).await?;
                if page.trials.len() == numbers.count() { Ok(page) } else { Err(being_deleted()) }
            };
            (start < end).then(|| (tokio::spawn(page), size))
        };
        let stored = stream::try_unfold((fetch(trials.start, FIRST_PAGE), fetch), async |(next, fetch)| {
            let Some((task, size)) = next else { return Ok::<_, StoreError>(None) };
            let page = joined(task).await?;
            let bytes = whole_bytes(&page.samples, 2, &page.texts)? + whole_bytes(&page.pieces, 2, &page.texts)?;
            let next = fetch(page.numbers.end, next_page_size(size, page.trials.len(), bytes));
            Ok(Some((page, (next, fetch))))
        });
        let parse = move |page: StoredPage| {
            let run = parsed_for.clone();
            joined(spawn_blocking(move || page.parse(&run).map(convert)))
        };
        stored.map_ok(parse).try_buffered(PARSED_AT_ONCE)
    }
}

/// Of a column of these rows, with its long texts.
pub(super) fn whole_bytes(rows: &[AnyRow], column: usize, texts: &LongTexts) -> Result<usize> {
    rows.iter().map(|row| Ok(texts.length(row.try_get(column)?))).sum()
}

/// By what the last page weighed for each trial. It at most doubles, and does not grow after a short page.
pub(super) fn next_page_size(size: i64, trials: usize, bytes: usize) -> i64 {
    let fitting = (PAGE_BYTES * trials).checked_div(bytes).map_or(LARGEST_PAGE, |fitting| fitting as i64);
    size.max(2 * trials as i64).min(fitting).clamp(1, LARGEST_PAGE)
}
