//! Reading trials. Their numbers have no gaps, so a page is a range of them.

use std::collections::HashMap;
use std::ops::Range;

use evalq_core::checkpoint::Checkpoint;
use evalq_core::events::Event;
use evalq_core::sample::Sample;
use evalq_core::transcript::Message;
use evalq_core::trial::{LoggedTrial, Outcome, RunId, TrialNumber, TrialRecord, TrialState};
use futures::{Stream, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use sqlx::any::AnyRow;

use super::sql::Columns;
use super::{Result, RunRow, Store, StoreError};

/// A stream of records sizes its pages to about this many bytes of transcript.
pub(super) const PAGE_BYTES: usize = 4 << 20;
pub(super) const FIRST_PAGE: i64 = 8;
pub(super) const LARGEST_PAGE: i64 = 1024;

/// Of a row of `samples`, once it is whole.
pub(super) const SAMPLE_BYTES: &str = "octet_length(body) + long_text_bytes";
pub(super) const RECORD_COLUMNS: &str = "n, state, attempts, outcome, failed_attempts";

impl Store {
    pub async fn checkpoint(&self, run: &RunRow, trial: TrialNumber) -> Result<(TrialState, Checkpoint)> {
        let find = self.query("SELECT state, checkpoint FROM trials WHERE run = $1 AND n = $2");
        let row = find.bind(&run.id.0).bind(trial).fetch_one(&self.reader).await?;
        Ok((run.state_of(row.parsed(0)?), row.json::<Option<_>>(1)?.unwrap_or_default()))
    }

    /// With the id of its sample. It reads no image or long text, so it works when one is lost.
    pub async fn outcome(&self, run: &RunId, trial: TrialNumber) -> Result<Option<(String, Outcome)>> {
        let find = self.query(
            "SELECT (SELECT id FROM samples WHERE samples.run = trials.run AND samples.n = trials.sample), outcome
             FROM trials WHERE run = $1 AND n = $2 AND outcome IS NOT NULL",
        );
        let rows = find.bind(&run.0).bind(trial).fetch_all(&self.reader).await?;
        rows.first().map(|row| Ok((row.json(0)?, row.json(1)?))).transpose()
    }

    /// The first `count` events of a trial, where that is the end of a checkpoint.
    pub async fn history(&self, run: &RunId, trial: TrialNumber, count: usize) -> Result<Vec<Event>> {
        let mut events = self.logs(run, trial..trial + 1).await?.remove(&trial).unwrap_or_default();
        if events.len() < count {
            return Err(StoreError::Failed(format!("a checkpoint has {} of its {count} events", events.len())));
        }
        events.truncate(count);
        Ok(events)
    }

    /// What each of these trials has logged. Its failed attempts and final scores are in its record.
    pub async fn logs(&self, run: &RunId, trials: Range<TrialNumber>) -> Result<HashMap<TrialNumber, Vec<Event>>> {
        let find = self.query(
            "SELECT trial, start, events FROM history WHERE run = $1 AND trial >= $2 AND trial < $3
             ORDER BY trial, start",
        );
        self.gather_logs(&find.bind(&run.0).bind(trials.start).bind(trials.end).fetch_all(&self.reader).await?).await
    }

    /// Those that a trial's earlier attempts kept, in order.
    pub async fn replies<T: DeserializeOwned>(&self, run: &RunId, trial: TrialNumber) -> Result<Vec<T>> {
        let find = self.query("SELECT replies FROM replies WHERE run = $1 AND trial = $2 ORDER BY start");
        let mut replies = Vec::new();
        for piece in find.bind(&run.0).bind(trial).fetch_all(&self.reader).await? {
            replies.extend(piece.json::<Vec<T>>(0)?);
        }
        Ok(replies)
    }

    /// From rows of `trial, start, events`, in that order.
    pub(super) async fn gather_logs(&self, pieces: &[AnyRow]) -> Result<HashMap<TrialNumber, Vec<Event>>> {
        let (texts, mut logs) = (self.long_texts(pieces, 2).await?, HashMap::<_, Vec<Event>>::new());
        for piece in pieces {
            let log = logs.entry(piece.number(0)?).or_default();
            log.truncate(piece.number(1)? as usize);
            log.extend(texts.json::<Vec<Event>>(piece, 2)?);
        }
        Ok(logs)
    }

    pub async fn samples(&self, run: &RunId, positions: Range<i64>) -> Result<Vec<Sample>> {
        let find = self.query("SELECT body FROM samples WHERE run = $1 AND n >= $2 AND n < $3 ORDER BY n");
        let rows = find.bind(&run.0).bind(positions.start).bind(positions.end).fetch_all(&self.reader).await?;
        let texts = self.long_texts(&rows, 0).await?;
        rows.iter().map(|row| texts.json(row, 0)).collect()
    }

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

    /// The numbers of a sample's trials.
    pub async fn trials_of(&self, run: &RunRow, sample_id: &str) -> Result<Option<Range<TrialNumber>>> {
        let find = self.query("SELECT n FROM samples WHERE run = $1 AND id = $2 LIMIT 1");
        let found = find.bind(&run.id.0).bind(serde_json::to_string(sample_id)?).fetch_all(&self.reader).await?;
        found.first().map(|row| row.number(0).map(|n| n * run.epochs..(n + 1) * run.epochs)).transpose()
    }

    /// One trial with its whole log, and if it is running, with what it has done since its last checkpoint.
    pub async fn latest(&self, run: &RunRow, trial: TrialNumber) -> Result<Option<(TrialRecord, Vec<Event>)>> {
        let find = self.query(&format!("SELECT {RECORD_COLUMNS}, fence FROM trials WHERE run = $1 AND n = $2"));
        let Some(row) = find.bind(&run.id.0).bind(trial).fetch_all(&self.reader).await?.pop() else { return Ok(None) };
        let Some(sample) = self.samples(&run.id, trial / run.epochs..trial / run.epochs + 1).await?.pop() else {
            return Ok(None);
        };
        // One statement, so that a trial which ends meanwhile is seen with one or the other.
        let find = self.query(
            "SELECT trial, start, events, 0 FROM history WHERE run = $1 AND trial = $2 UNION ALL
             SELECT trial, start, events, 1 FROM progress WHERE run = $1 AND trial = $2 AND fence = $3 ORDER BY 4, 2",
        );
        let fence = if run.state_of(row.parsed(1)?) == TrialState::Running { row.number(5)? } else { -1 };
        let pieces = find.bind(&run.id.0).bind(trial).bind(fence).fetch_all(&self.reader).await?;
        let log = self.gather_logs(&pieces).await?.remove(&trial).unwrap_or_default();
        Ok(Some((logged_trial(run, &row, &sample, log.clone())?.record, log)))
    }

    /// Whole trials, transcripts included.
    pub async fn records(&self, run: &RunRow, trials: Range<TrialNumber>) -> Result<Vec<TrialRecord>> {
        Ok(self.logged(run, trials).await?.into_iter().map(|trial| trial.record).collect())
    }

    async fn logged(&self, run: &RunRow, trials: Range<TrialNumber>) -> Result<Vec<LoggedTrial>> {
        // Read before the history, so that no trial is seen finished without the end of its transcript.
        let find = self
            .query(&format!("SELECT {RECORD_COLUMNS} FROM trials WHERE run = $1 AND n >= $2 AND n < $3 ORDER BY n"));
        let rows = find.bind(&run.id.0).bind(trials.start).bind(trials.end).fetch_all(&self.reader).await?;
        let first_sample = trials.start / run.epochs;
        let samples = self.samples(&run.id, first_sample..(trials.end - 1) / run.epochs + 1).await?;
        let mut logs = self.logs(&run.id, trials.clone()).await?;
        let read = |row: &AnyRow| {
            let trial = row.number(0)?;
            let sample = samples.get((trial / run.epochs - first_sample) as usize);
            let sample = sample.ok_or_else(|| StoreError::Failed("the run is being deleted".into()))?;
            logged_trial(run, row, sample, logs.remove(&trial).unwrap_or_default())
        };
        rows.iter().map(read).collect()
    }

    /// [`Store::records`] page by page, so that memory does not grow with the run.
    pub fn record_pages(
        &self,
        run: RunRow,
        trials: Range<TrialNumber>,
    ) -> impl Stream<Item = Result<Vec<TrialRecord>>> + Send + use<> {
        self.logged_pages(run, trials).map_ok(|page| page.into_iter().map(|trial| trial.record).collect())
    }

    /// The same, with the rest of each trial's log.
    pub fn logged_pages(
        &self,
        run: RunRow,
        trials: Range<TrialNumber>,
    ) -> impl Stream<Item = Result<Vec<LoggedTrial>>> + Send + use<> {
        let start = (self.clone(), run, trials, FIRST_PAGE);
        stream::try_unfold(start, async |(store, run, left, size)| {
            if left.is_empty() {
                return Ok::<_, StoreError>(None);
            }
            let most = left.start..left.end.min(left.start + size);
            let end = super::with_retry(|| store.fitting(&run.id, most.clone(), run.epochs)).await?.end;
            let page = super::with_retry(|| store.logged(&run, left.start..end)).await?;
            if page.len() as i64 != end - left.start {
                return Err(StoreError::Failed("the run is being deleted".into()));
            }
            let size = next_page_size(size, page.iter().map(|trial| &trial.record));
            Ok(Some((page, (store, run, end..left.end, size))))
        })
        .into_stream()
    }
}

/// `row` starts with [`RECORD_COLUMNS`].
pub(super) fn logged_trial(run: &RunRow, row: &AnyRow, sample: &Sample, log: Vec<Event>) -> Result<LoggedTrial> {
    let epoch = (row.number(0)? % run.epochs + 1) as u32;
    let (messages, threads, other_replies, refused, diverged) = Default::default();
    let record = TrialRecord {
        sample_id: sample.id.clone(),
        epoch,
        state: run.state_of(row.parsed(1)?),
        attempts: row.number(2)? as u32,
        failed_attempts: row.text(4)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?,
        outcome: row.json::<Option<Outcome>>(3)?.unwrap_or_default(),
        input: sample.input_in(epoch).clone(),
        target: sample.target.clone(),
        group: sample.group.clone(),
        messages,
        threads,
        other_replies,
        refused,
        diverged,
        run: run.id.clone(),
        model: run.header.model.clone(),
        params: run.header.params.clone(),
        row: sample.row.clone(),
    };
    Ok(LoggedTrial::new(record, log))
}

/// By what the last page weighed for each trial. It at most doubles, and does not grow after a short page.
pub(super) fn next_page_size<'a>(size: i64, page: impl ExactSizeIterator<Item = &'a TrialRecord>) -> i64 {
    let trials = page.len();
    let bytes: usize = page.flat_map(|record| &record.messages).map(Message::size).sum();
    let fitting = (PAGE_BYTES * trials).checked_div(bytes).map_or(LARGEST_PAGE, |fitting| fitting as i64);
    size.max(2 * trials as i64).min(fitting).clamp(1, LARGEST_PAGE)
}
