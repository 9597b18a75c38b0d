//! Finding the trials that a reader asks for. The database does the filtering, and stops at the end of the page.

use std::ops::{Range, RangeInclusive};

use evalq_core::sample::Target;
use evalq_core::trial::{Cause, EndedBy, Outcome, RunState, ScoreRow, TrialNumber, TrialState};
use serde::Deserialize;
use serde_json::to_string;

use super::blobs::parse_skipping_long_texts;
use super::scores::{score_columns, score_row};
use super::sql::Row;
use super::trials::of_sample;
use super::{Result, RunRow, Store};

/// SQLite may read a number's last digit differently than it was written, so a range is widened by this share.
const RANGE_TOLERANCE: f64 = 1e-14;

/// A trial must meet every part that is set.
#[derive(Clone, Debug, Default)]
pub struct TrialFilter {
    pub state: Option<TrialState>,
    pub ended_by: Option<EndedBy>,
    /// A score's name, and what its value is.
    pub score: Option<(String, ValueFilter)>,
    /// The scorer whose 0, with no named value beside it, stands for that score.
    pub zero_of: Option<String>,
    pub group: Option<String>,
    pub sample_id: Option<String>,
    /// Not empty.
    pub among: Option<Vec<TrialNumber>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ValueFilter {
    /// The trial completed, and has no such value.
    Unscored,
    Because(Cause),
    Within(RangeInclusive<f64>),
}

/// Where to look. The nearest trials come first.
#[derive(Clone, Copy, Debug)]
pub enum Seek {
    After(TrialNumber),
    Before(TrialNumber),
}

/// A trial without its transcript.
#[derive(Clone, Debug)]
pub struct TrialLine {
    pub row: ScoreRow,
    pub outcome: Option<Outcome>,
    pub target: Target,
}

#[derive(Deserialize)]
struct TargetOnly {
    target: Target,
}

impl Seek {
    /// The part of `all` that lies that way, and the order in which it is read.
    pub(super) fn within(self, all: Range<TrialNumber>) -> (TrialNumber, TrialNumber, &'static str) {
        match self {
            Self::After(trial) => (all.start.max(trial.saturating_add(1)), all.end, "ASC"),
            Self::Before(trial) => (all.start, all.end.min(trial), "DESC"),
        }
    }

    /// The same way, from beyond this trial.
    #[must_use]
    pub fn past(self, trial: TrialNumber) -> Self {
        if matches!(self, Self::After(_)) { Self::After(trial) } else { Self::Before(trial) }
    }
}

impl Store {
    /// In the dataset's order.
    pub async fn first_sample_ids(&self, run: &RunRow, count: i64) -> Result<Vec<String>> {
        let find = self.query("SELECT id FROM samples WHERE run = $1 AND n < $2 ORDER BY n");
        find.bind(&run.id.0).bind(count).fetch_all(&self.reader).await?.iter().map(|row| row.json(0)).collect()
    }

    pub async fn browse(&self, run: &RunRow, filter: &TrialFilter, seek: Seek, limit: usize) -> Result<Vec<TrialLine>> {
        let all = match &filter.sample_id {
            Some(id) => self.trials_of(run, id).await?.unwrap_or_default(),
            None => 0..run.trials.total as i64,
        };
        let (start, end, order) = seek.within(all);
        let (conditions, texts) = self.conditions(run, filter)?;
        let find = self.query(&format!(
            "SELECT {}, outcome, {}
             FROM trials WHERE run = $1 AND n >= $2 AND n < $3 {conditions} ORDER BY n {order} LIMIT {limit}",
            score_columns(),
            of_sample("body")
        ));
        let find = texts.iter().fold(find.bind(&run.id.0).bind(start).bind(end), |find, text| find.bind(text));
        let rows = find.fetch_all(&self.reader).await?;
        let line = |found: &Row| {
            let TargetOnly { target } = parse_skipping_long_texts(found.str(8)?)?;
            let mut line = TrialLine { row: score_row(run, found)?, outcome: found.json(7)?, target };
            for (name, score) in line.outcome.iter().flat_map(|outcome| &outcome.scores) {
                line.row.add_score(name.clone(), score.value, score.cause);
            }
            Ok(line)
        };
        rows.iter().map(line).collect()
    }

    /// SQL, and the texts for its placeholders from `$4` on. Only constants and numbers go into the SQL itself.
    fn conditions(&self, run: &RunRow, filter: &TrialFilter) -> Result<(String, Vec<String>)> {
        let mut texts = Vec::new();
        let mut placeholder = |text: String| {
            texts.push(text);
            format!("${}", texts.len() + 3)
        };
        let mut conditions = Vec::new();
        // Cancelling a run rewrites none of its trials.
        conditions.extend(filter.state.map(|state| match (run.state, state) {
            (RunState::Cancelled, TrialState::Cancelled) => "state IN ('pending', 'running')".into(),
            (RunState::Cancelled, TrialState::Pending | TrialState::Running) => "1 = 0".into(),
            _ => format!("state = '{state}'"),
        }));
        conditions.extend(filter.ended_by.map(|ended_by| format!("ended_by = '{ended_by}'")));
        conditions.extend(
            filter
                .among
                .iter()
                .map(|trials| format!("n IN ({})", Vec::from_iter(trials.iter().map(ToString::to_string)).join(", "))),
        );
        if let Some((name, valued)) = &filter.score {
            let mut is_named = format!("name = {}", placeholder(to_string(name)?));
            if let Some(scorer) = &filter.zero_of {
                // Names are stored as JSON, so a prefix has no closing quote.
                let own = to_string(scorer)?;
                let (prefix, own) = (placeholder(format!("{}.", &own[..own.len() - 1])), placeholder(own));
                is_named += &format!(
                    " OR name = {own} AND value = 0 AND NOT EXISTS (SELECT 1 FROM scores named
                      WHERE named.run = $1 AND named.trial = scores.trial
                      AND substr(named.name, 1, length({prefix})) = {prefix})"
                );
            }
            let has = |condition: String| {
                let trials = "SELECT trial FROM scores WHERE run = $1 AND trial >= $2 AND trial < $3";
                format!("(n IN ({trials} AND ({is_named}) AND {condition})) IS TRUE")
            };
            let bound = |end: f64, outward: f64| {
                let widened = (end + outward * RANGE_TOLERANCE * end.abs()).clamp(f64::MIN, f64::MAX);
                format!("CAST('{widened:e}' AS DOUBLE PRECISION)")
            };
            conditions.push(match valued {
                ValueFilter::Unscored => format!("state = 'completed' AND NOT ({})", has("value IS NOT NULL".into())),
                ValueFilter::Because(cause) => has(format!("cause = '{cause}'")),
                ValueFilter::Within(range) => {
                    has(format!("value BETWEEN {} AND {}", bound(*range.start(), -1.0), bound(*range.end(), 1.0)))
                }
            });
        }
        if let Some(group) = &filter.group {
            // A label is `[id,group,…`. `IS TRUE` makes Postgres gather the samples once, and not look up each trial's.
            let (group, epochs) = (placeholder(to_string(group)?), run.epochs);
            conditions.push(format!(
                "(sample IN (SELECT n FROM samples WHERE run = $1 AND n >= $2 / {epochs} AND n <= $3 / {epochs}
                             AND substr(label, length(id) + 3, length({group})) = {group})) IS TRUE"
            ));
        }
        Ok((conditions.iter().map(|condition| format!(" AND {condition}")).collect(), texts))
    }

    /// How many trials have finished in all runs, and the database's clock in milliseconds.
    pub async fn finished_trials(&self) -> Result<(u64, i64)> {
        let sum = self.query("SELECT CAST(coalesce(sum(completed + errored), 0) AS BIGINT), {now} FROM runs");
        let row = sum.fetch_one(&self.reader).await?;
        Ok((row.number(0)? as u64, row.number(1)?))
    }
}
