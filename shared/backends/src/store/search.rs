//! Finds the trials whose messages hold a text. The database looks through the stored JSON, where the text may also be a
//! key or a judge's words, so its candidates are then read and checked. ASCII letters match in either case.

use std::collections::HashMap;

use evalq_core::events::Event;
use evalq_core::sample::Sample;
use evalq_core::transcript::Message;
use evalq_core::trial::TrialNumber;
use futures::future::try_join_all;
use serde_json::Value;
use sqlx::Row;

use super::blobs::without_long_texts;
use super::sql::{Columns, ROW_STRIDE, strides};
use super::{Result, RunRow, Seek, Store};

/// So many strides of a run are looked through side by side.
const STRIDES_AT_ONCE: usize = 4;
/// Bytes on each side of a match, in its excerpt.
const CONTEXT: usize = 60;

/// The longest part of the text that JSON stores as it is, even inside a tool call's arguments.
fn pattern(text: &str) -> String {
    let parts = text.split(|character: char| matches!(character, '"' | '\\') || character.is_control());
    let longest = parts.max_by_key(|part| part.len()).unwrap_or_default().to_ascii_lowercase();
    format!("%{}%", longest.replace('%', r"\%").replace('_', r"\_"))
}

/// Tool calls are read as a person would, and not as JSON.
fn texts(message: &Message) -> Vec<String> {
    fn strings(value: Value, found: &mut Vec<String>) {
        match value {
            Value::String(text) => found.push(text),
            Value::Array(items) => items.into_iter().for_each(|item| strings(item, found)),
            Value::Object(fields) => fields.into_values().for_each(|field| strings(field, found)),
            other => found.push(other.to_string()),
        }
    }
    let mut found = vec![message.content().to_owned()];
    if let Some(reply) = message.as_reply() {
        found.extend(reply.reasoning.clone());
        for call in &reply.tool_calls {
            found.push(call.name.clone());
            strings(
                serde_json::from_str(&call.arguments).unwrap_or_else(|_| call.arguments.as_str().into()),
                &mut found,
            );
        }
    }
    found
}

/// What comes before the match, the match, and what follows.
pub type Excerpt = [String; 3];

fn excerpt(whole: &str, wanted: &str) -> Option<Excerpt> {
    let start = whole.to_ascii_lowercase().find(&wanted.to_ascii_lowercase())?;
    let (end, from) = (start + wanted.len(), whole.floor_char_boundary(start.saturating_sub(CONTEXT)));
    Some([from..start, start..end, end..whole.ceil_char_boundary(end + CONTEXT)].map(|part| whole[part].to_owned()))
}

impl Store {
    /// The nearest trials that may hold the text, nearest first. There are fewer than `limit` only at the run's end.
    pub async fn candidates(&self, run: &RunRow, text: &str, seek: Seek, limit: usize) -> Result<Vec<TrialNumber>> {
        let (start, end, order) = seek.within(0..run.trials.total as i64);
        let holds = |column| format!(r"{} LIKE $4 ESCAPE '\'", (self.dialect.caseless)(column));
        let mut find =
            format!("SELECT trial FROM history WHERE run = $1 AND trial >= $2 AND trial < $3 AND {}", holds("events"));
        if run.trials.completed < run.trials.total {
            // A trial that has stored nothing yet has only its input.
            let (epochs, holds) = (run.epochs, holds("body"));
            find += &format!(
                " UNION ALL SELECT n FROM trials WHERE run = $1 AND n >= $2 AND n < $3 AND state || '' <> 'completed'
                  AND (sample IN (SELECT n FROM samples WHERE run = $1 AND n >= $2 / {epochs} AND n <= $3 / {epochs}
                                  AND {holds})) IS TRUE"
            );
        }
        let find = format!("SELECT DISTINCT trial FROM ({find}) AS found ORDER BY trial {order} LIMIT {limit}");
        let mut parts = Vec::from_iter(strides(end - start, ROW_STRIDE).map(|(from, to)| (start + from, start + to)));
        if matches!(seek, Seek::Before(_)) {
            parts.reverse();
        }
        let mut found = Vec::new();
        // The first goes alone, since a common word is found at once.
        let (first, rest) = parts.split_at(parts.len().min(1));
        for together in [first].into_iter().chain(rest.chunks(STRIDES_AT_ONCE)) {
            let reads = together.iter().map(|(from, to)| {
                self.query(&find).bind(&run.id.0).bind(from).bind(to).bind(pattern(text)).fetch_all(&self.reader)
            });
            for row in try_join_all(reads).await?.iter().flatten() {
                found.push(row.number(0)?);
            }
            if found.len() >= limit {
                break;
            }
        }
        found.truncate(limit);
        Ok(found)
    }

    /// The first match in each of these trials that has one. Images and long texts are not read.
    pub async fn matches(
        &self,
        run: &RunRow,
        text: &str,
        trials: &[TrialNumber],
    ) -> Result<HashMap<TrialNumber, Excerpt>> {
        let read = async |select: &str| {
            let select = format!("WITH v (v_run, v_n) AS ({{rows}}) {select}");
            self.read_batch((&select, 2), trials, |statement, n| statement.bind(&run.id.0).bind(n)).await
        };
        let mut logs = HashMap::<_, Vec<Event>>::new();
        let pieces =
            "SELECT trial, start, events FROM v CROSS JOIN history WHERE run = v_run AND trial = v_n ORDER BY start";
        for piece in read(pieces).await? {
            let log = logs.entry(piece.number(0)?).or_default();
            log.truncate(piece.number(1)? as usize);
            log.extend(without_long_texts::<Vec<Event>>(piece.try_get(2)?)?);
        }
        let samples =
            format!("SELECT v_n, body FROM v CROSS JOIN samples WHERE run = v_run AND n = v_n / {}", run.epochs);
        let mut found = HashMap::new();
        for row in read(&samples).await? {
            let (trial, sample) = (row.number(0)?, without_long_texts::<Sample>(row.try_get(1)?)?);
            let input = sample.input_in((trial % run.epochs + 1) as u32).messages().into_iter().map(Event::Message);
            let mut texts = logs.remove(&trial).into_iter().flatten().chain(input).flat_map(|event| match event {
                Event::Message(message) => texts(&message),
                Event::Output { text } => vec![text],
                _ => Vec::new(),
            });
            found.extend(texts.find_map(|whole| excerpt(&whole, text)).map(|excerpt| (trial, excerpt)));
        }
        Ok(found)
    }
}
