//! A run and a filter on its trials, as they stand in an address. Links to transcripts keep the filter.

use std::str::FromStr;

use evalq_backends::store::{Excerpt, RunRow, Seek, Store, TrialFilter, TrialLine, ValueFilter};
use evalq_core::trial::{RunId, TrialNumber};
use serde::{Deserialize, Serialize};

use super::address;
use crate::error::{Error, Result};

const LONGEST_SEARCH: usize = 1000;
const CANDIDATES_AT_ONCE: usize = 64;
/// A text such as `content` is in the JSON of every trial, and in the messages of none.
const MOST_CANDIDATES: usize = 2048;

/// Trials, nearest first.
#[derive(Default)]
pub struct Found {
    pub lines: Vec<(TrialLine, Option<Excerpt>)>,
    /// The last trial that a search looked at, if it gave up there.
    pub stopped_at: Option<TrialNumber>,
}

/// A form sends an empty text for what is not set.
#[serde_with::apply(String => #[serde(skip_serializing_if = "String::is_empty")])]
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub run: String,
    pub state: String,
    pub ended_by: String,
    pub score: String,
    pub value: String,
    pub group: String,
    pub sample: String,
    /// A text to search for.
    pub q: String,
}

fn given(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}

fn parsed<T: FromStr<Err = String>>(text: &str) -> Result<Option<T>> {
    given(text).map(|text| text.parse().map_err(Error::invalid)).transpose()
}

fn valued(text: &str) -> Option<ValueFilter> {
    let end = |text: &str, open: f64| match text.trim() {
        "" => Some(open),
        text => text.parse().ok().filter(|number: &f64| number.is_finite()),
    };
    if text == "unscored" {
        return Some(ValueFilter::Unscored);
    }
    if let Ok(cause) = text.parse() {
        return Some(ValueFilter::Because(cause));
    }
    let (low, high) = text.split_once("..").unwrap_or((text, text));
    Some(ValueFilter::Within(end(low, f64::MIN)?..=end(high, f64::MAX)?))
}

impl Selection {
    pub fn all(run: &RunId) -> Self {
        Self { run: run.0.clone(), ..Self::default() }
    }

    pub fn is_filtered(&self) -> bool {
        [&self.state, &self.ended_by, &self.value, &self.group, &self.sample, &self.q]
            .iter()
            .any(|part| !part.is_empty())
    }

    pub fn filter(&self) -> Result<TrialFilter> {
        let unreadable =
            || Error::invalid("a value is a number, a range such as 0.5..1, unscored, unread or timed_out");
        if self.q.len() > LONGEST_SEARCH {
            return Err(Error::invalid(format!("a search takes at most {LONGEST_SEARCH} bytes")));
        }
        let score = match (given(&self.score), self.value.trim()) {
            (_, "") => None,
            (None, _) => return Err(Error::invalid("a value needs the name of a score")),
            (Some(name), value) => Some((name, valued(value).ok_or_else(unreadable)?)),
        };
        Ok(TrialFilter {
            state: parsed(&self.state)?,
            ended_by: parsed(&self.ended_by)?,
            score,
            zero_of: None,
            group: given(&self.group),
            sample_id: given(&self.sample),
            among: None,
        })
    }

    pub async fn find(&self, store: &Store, run: &RunRow, mut seek: Seek, limit: usize) -> Result<Found> {
        let (mut filter, mut found) = (self.filter()?, Found::default());
        if self.score.contains('.') {
            filter.zero_of = store.plan(&run.id).await?.scorer_whose_zero_counts_for(&self.score).map(String::from);
        }
        if self.q.is_empty() {
            found.lines.extend(store.browse(run, &filter, seek, limit).await?.into_iter().map(|line| (line, None)));
            return Ok(found);
        }
        for _ in 0..MOST_CANDIDATES / CANDIDATES_AT_ONCE {
            let candidates = store.candidates(run, &self.q, seek, CANDIDATES_AT_ONCE).await?;
            let Some(&last) = candidates.last() else { return Ok(Found { stopped_at: None, ..found }) };
            let is_last = candidates.len() < CANDIDATES_AT_ONCE;
            let filter = TrialFilter { among: Some(candidates), ..filter.clone() };
            let lines = store.browse(run, &filter, seek, CANDIDATES_AT_ONCE).await?;
            let mut matches = store.matches(run, &self.q, &Vec::from_iter(lines.iter().map(|it| it.row.trial))).await?;
            found.lines.extend(
                lines
                    .into_iter()
                    .filter_map(|line| matches.remove(&line.row.trial).map(|excerpt| (line, Some(excerpt)))),
            );
            if is_last || found.lines.len() >= limit {
                found.lines.truncate(limit);
                return Ok(Found { stopped_at: None, ..found });
            }
            (seek, found.stopped_at) = (seek.past(last), Some(last));
        }
        Ok(found)
    }

    /// The run's page, at its table of samples.
    pub fn table_address(&self) -> String {
        address("run", self) + "#samples"
    }

    pub fn trial_address(&self, trial: TrialNumber) -> String {
        format!("{}&n={trial}", address("trial", self))
    }
}
