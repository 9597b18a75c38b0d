//! Reading trials, their samples and their logs.

use std::collections::HashMap;
use std::ops::Range;

use evalq_core::checkpoint::Checkpoint;
use evalq_core::events::Event;
use evalq_core::sample::Sample;
use evalq_core::trial::{LoggedTrial, Outcome, RunId, TrialNumber, TrialRecord, TrialState};
use serde::de::DeserializeOwned;

use super::blobs::LongTexts;
use super::sql::{ROW_STRIDE, Row, strides};
use super::{Result, RunRow, Store, StoreError};

/// Inside a JSON string the quotes would be escaped.
pub(super) const SAVED_FILES: &str = r#"checkpoint LIKE '%"files":{"saved"%'"#;

/// Selects, beside a row of `trials`, an expression over the row of its sample.
pub(super) fn of_sample(expression: &str) -> String {
    format!("(SELECT {expression} FROM samples WHERE samples.run = trials.run AND samples.n = trials.sample)")
}

/// Of the table `trials`. The sample stands in the same column as the events do in a piece of a log.
pub(super) fn record_columns() -> String {
    format!("n, fence, {}, state, attempts, outcome, failed_attempts", of_sample("body"))
}

/// Rows of [`record_columns`] and the pieces of their logs, as they are stored. Parsing them takes no database.
pub(super) struct StoredTrials {
    pub rows: Vec<Row>,
    pieces: Vec<Row>,
    texts: LongTexts,
}

impl StoredTrials {
    /// With their long texts.
    pub fn bytes(&self) -> Result<usize> {
        self.rows.iter().chain(&self.pieces).map(|row| Ok(self.texts.length(json_in(row)?))).sum()
    }

    pub fn parse(&self, run: &RunRow) -> Result<Vec<LoggedTrial>> {
        let mut logs = parse_logs(&self.pieces, &self.texts)?;
        let parse = |row: &Row| self.trial(run, row, logs.remove(&row.number(0)?).unwrap_or_default());
        self.rows.iter().map(parse).collect()
    }

    fn trial(&self, run: &RunRow, row: &Row, log: Vec<Event>) -> Result<LoggedTrial> {
        let (sample, epoch) = (self.texts.json::<Sample>(row, 2)?, (row.number(0)? % run.epochs + 1) as u32);
        let (messages, threads, other_replies, refused, diverged) = Default::default();
        let record = TrialRecord {
            input: sample.input_in(epoch).clone(),
            sample_id: sample.id,
            epoch,
            state: run.state_of(row.parsed(3)?),
            attempts: row.number(4)? as u32,
            failed_attempts: row.text(6)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?,
            outcome: row.json::<Option<Outcome>>(5)?.unwrap_or_default(),
            target: sample.target,
            group: sample.group,
            messages,
            threads,
            other_replies,
            refused,
            diverged,
            run: run.id.clone(),
            model: run.header.model.clone(),
            params: run.header.params.clone(),
            row: sample.row,
        };
        Ok(LoggedTrial::new(record, log))
    }
}

fn json_in(row: &Row) -> Result<&str> {
    row.maybe_str(2)?.ok_or_else(being_deleted)
}

pub(super) fn being_deleted() -> StoreError {
    StoreError::Failed("the run is being deleted".into())
}

impl Store {
    pub async fn checkpoint(&self, run: &RunRow, trial: TrialNumber) -> Result<(TrialState, Checkpoint)> {
        let find = self.query("SELECT state, checkpoint FROM trials WHERE run = $1 AND n = $2");
        let row = find.bind(&run.id.0).bind(trial).fetch_one(&self.reader).await?;
        Ok((run.state_of(row.parsed(0)?), row.json::<Option<_>>(1)?.unwrap_or_default()))
    }

    /// Whether any of its trials saved a sandbox's files, even if they have expired since.
    pub async fn has_saved_files(&self, run: &RunRow) -> Result<bool> {
        let find = format!("SELECT n FROM trials WHERE run = $1 AND n >= $2 AND n < $3 AND {SAVED_FILES} LIMIT 1");
        for (start, end) in strides(run.trials.total as i64, ROW_STRIDE) {
            if self.query(&find).bind(&run.id.0).bind(start).bind(end).fetch_optional(&self.reader).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// With the id of its sample. It reads no image or long text, so it works when one is lost.
    pub async fn outcome(&self, run: &RunId, trial: TrialNumber) -> Result<Option<(String, Outcome)>> {
        let find = self.query(&format!(
            "SELECT {}, outcome FROM trials WHERE run = $1 AND n = $2 AND outcome IS NOT NULL",
            of_sample("id")
        ));
        let found = find.bind(&run.0).bind(trial).fetch_optional(&self.reader).await?;
        found.map(|row| Ok((row.json(0)?, row.json(1)?))).transpose()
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
        let pieces = self.log_pieces(run, trials).await?;
        parse_logs(&pieces, &self.long_texts(&pieces, 2).await?)
    }

    pub(super) async fn log_pieces(&self, run: &RunId, trials: Range<TrialNumber>) -> Result<Vec<Row>> {
        let find = self.query(
            "SELECT trial, start, events FROM history WHERE run = $1 AND trial >= $2 AND trial < $3
             ORDER BY trial, start",
        );
        find.bind(&run.0).bind(trials.start).bind(trials.end).fetch_all(&self.reader).await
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

    pub async fn samples(&self, run: &RunId, positions: Range<i64>) -> Result<Vec<Sample>> {
        let find = self.query("SELECT body FROM samples WHERE run = $1 AND n >= $2 AND n < $3 ORDER BY n");
        let rows = find.bind(&run.0).bind(positions.start).bind(positions.end).fetch_all(&self.reader).await?;
        let texts = self.long_texts(&rows, 0).await?;
        rows.iter().map(|row| texts.json(row, 0)).collect()
    }

    /// The numbers of a sample's trials.
    pub async fn trials_of(&self, run: &RunRow, sample_id: &str) -> Result<Option<Range<TrialNumber>>> {
        let find = self.query("SELECT n FROM samples WHERE run = $1 AND id = $2 LIMIT 1");
        let found = find.bind(&run.id.0).bind(serde_json::to_string(sample_id)?).fetch_optional(&self.reader).await?;
        found.map(|row| row.number(0).map(|n| n * run.epochs..(n + 1) * run.epochs)).transpose()
    }

    /// One trial with its whole log, and if it is running, with what it has done since its last checkpoint.
    pub async fn latest(&self, run: &RunRow, trial: TrialNumber) -> Result<Option<(TrialRecord, Vec<Event>)>> {
        let find = self.query(&format!("SELECT {} FROM trials WHERE run = $1 AND n = $2", record_columns()));
        let Some(row) = find.bind(&run.id.0).bind(trial).fetch_optional(&self.reader).await? else { return Ok(None) };
        // One statement, so that a trial which ends meanwhile is seen with one or the other.
        let find = self.query(
            "SELECT trial, start, events, 0 FROM history WHERE run = $1 AND trial = $2 UNION ALL
             SELECT trial, start, events, 1 FROM progress WHERE run = $1 AND trial = $2 AND fence = $3 ORDER BY 4, 2",
        );
        let fence = if run.state_of(row.parsed(3)?) == TrialState::Running { row.number(1)? } else { -1 };
        let pieces = find.bind(&run.id.0).bind(trial).bind(fence).fetch_all(&self.reader).await?;
        let stored = self.stored_trials(vec![row], pieces).await?;
        let log = parse_logs(&stored.pieces, &stored.texts)?.remove(&trial).unwrap_or_default();
        Ok(Some((stored.trial(run, &stored.rows[0], log.clone())?.record, log)))
    }

    /// Fetches their long texts. One that is in both a sample and its log is fetched once.
    pub(super) async fn stored_trials(&self, mut rows: Vec<Row>, pieces: Vec<Row>) -> Result<StoredTrials> {
        rows.iter().try_for_each(|row| json_in(row).map(drop))?;
        let count = rows.len();
        rows.extend(pieces);
        let (texts, pieces) = (self.long_texts(&rows, 2).await?, rows.split_off(count));
        Ok(StoredTrials { rows, pieces, texts })
    }
}

/// From rows of `trial, start, events`, in that order.
fn parse_logs(pieces: &[Row], texts: &LongTexts) -> Result<HashMap<TrialNumber, Vec<Event>>> {
    let mut logs = HashMap::<_, Vec<Event>>::new();
    for piece in pieces {
        let log = logs.entry(piece.number(0)?).or_default();
        log.truncate(piece.number(1)? as usize);
        log.extend(texts.json::<Vec<Event>>(piece, 2)?);
    }
    Ok(logs)
}
