//! Finds the trials whose messages hold a text. The database looks through the stored JSON, where the text may also be a
//! key or a judge's words, so its candidates are then read and checked. Letters match in either case.
//!
//! The database cannot look into a long text, which is a blob, so every trial that has one is a candidate.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use evalq_core::events::Event;
use evalq_core::sample::Sample;
use evalq_core::trial::TrialNumber;
use futures::future::try_join_all;
use serde_json::Value;

use super::blobs::{has_long_text, hash_in_placeholder, parse_with_placeholders};
use super::sql::{ROW_STRIDE, strides};
use super::{Result, RunRow, Seek, Store};

/// So many strides of a run are looked through side by side.
const STRIDES_AT_ONCE: usize = 4;
/// Bytes on each side of a match, in its excerpt.
const CONTEXT: usize = 60;
/// The database folds only ASCII, and each other letter of a pattern costs it one more pass over the text.
const MOST_FOLDED_LETTERS: usize = 6;
/// The keys under which a log or a sample holds the texts that are searched.
const TEXT_KEYS: [&str; 5] = ["content", "reasoning", "arguments", "text", "input"];

/// The capital of a small letter, if it is one character of the same length that folds back to that letter.
fn capital(small: char) -> Option<char> {
    let mut upper = small.to_uppercase();
    let capital = upper.next().filter(|capital| upper.len() == 0 && capital.len_utf8() == small.len_utf8())?;
    (capital != small && capital.to_lowercase().eq([small])).then_some(capital)
}

/// In small letters, with every character at the byte where it was.
fn folded(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    let fold = |it: char| it.to_lowercase().find(|small| *small != it && capital(*small) == Some(it)).unwrap_or(it);
    text.chars().map(fold).collect()
}

/// What the database looks for.
struct Pattern {
    like: String,
    /// Its letters outside ASCII, each as its capital and itself.
    letters: BTreeSet<(char, char)>,
}

impl Pattern {
    /// From the longest part of the text that JSON stores as it is, even inside a tool call's arguments.
    fn of(text: &str) -> Self {
        let parts = text.split(|character: char| matches!(character, '"' | '\\') || character.is_control());
        let (mut start, mut letters) = (String::new(), BTreeSet::new());
        for character in folded(parts.max_by_key(|part| part.len()).unwrap_or_default()).chars() {
            let letter = capital(character).filter(|_| !character.is_ascii()).map(|capital| (capital, character));
            if letter.is_some_and(|letter| letters.len() == MOST_FOLDED_LETTERS && !letters.contains(&letter)) {
                break;
            }
            letters.extend(letter);
            start.push(character);
        }
        Self { like: format!("%{}%", start.replace('%', r"\%").replace('_', r"\_")), letters }
    }

    /// An SQL expression for the column with those letters made small.
    fn fold(&self, column: String) -> String {
        self.letters.iter().fold(column, |text, (capital, small)| format!("replace({text}, '{capital}', '{small}')"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Form {
    Plain,
    /// A tool call's arguments, which are read as a person would, and not as JSON.
    Arguments,
}

fn texts(event: &Event) -> Vec<(&str, Form)> {
    match event {
        Event::Output { text } => vec![(text, Form::Plain)],
        Event::Message(message) => {
            let mut found = vec![(message.content(), Form::Plain)];
            if let Some(reply) = message.as_reply() {
                found.extend(reply.reasoning.as_deref().map(|reasoning| (reasoning, Form::Plain)));
                for call in &reply.tool_calls {
                    found.extend([(call.name.as_str(), Form::Plain), (call.arguments.as_str(), Form::Arguments)]);
                }
            }
            found
        }
        _ => Vec::new(),
    }
}

/// What comes before the match, the match, and what follows.
pub type Excerpt = [String; 3];

/// `wanted` is folded.
fn excerpt(whole: &str, form: Form, wanted: &str) -> Option<Excerpt> {
    if form == Form::Arguments
        && let Ok(arguments) = serde_json::from_str(whole)
    {
        return excerpt_in_json(&arguments, wanted);
    }
    let start = folded(whole).find(wanted)?;
    let (end, from) = (start + wanted.len(), whole.floor_char_boundary(start.saturating_sub(CONTEXT)));
    Some([from..start, start..end, end..whole.ceil_char_boundary(end + CONTEXT)].map(|part| whole[part].to_owned()))
}

fn excerpt_in_json(value: &Value, wanted: &str) -> Option<Excerpt> {
    match value {
        Value::String(text) => excerpt(text, Form::Plain, wanted),
        Value::Array(items) => items.iter().find_map(|item| excerpt_in_json(item, wanted)),
        Value::Object(fields) => fields.values().find_map(|field| excerpt_in_json(field, wanted)),
        other => excerpt(&other.to_string(), Form::Plain, wanted),
    }
}

impl Store {
    /// The nearest trials that may hold the text, nearest first. There are fewer than `limit` only at the run's end.
    pub async fn candidates(&self, run: &RunRow, text: &str, seek: Seek, limit: usize) -> Result<Vec<TrialNumber>> {
        let (start, end, order) = seek.within(0..run.trials.total as i64);
        let (pattern, may_have_long_texts) = (Pattern::of(text), self.may_have_long_texts(&run.id).await?);
        let holds = |column| {
            let inline = format!(r"{} LIKE $4 ESCAPE '\'", pattern.fold((self.dialect.caseless)(column)));
            if may_have_long_texts { format!("({inline} OR {})", has_long_text(column, &TEXT_KEYS)) } else { inline }
        };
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
                self.query(&find).bind(&run.id.0).bind(from).bind(to).bind(&pattern.like).fetch_all(&self.reader)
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

    /// The first match in each of these trials that has one. Long texts are read one at a time, each once, and
    /// images not at all.
    pub async fn matches(
        &self,
        run: &RunRow,
        text: &str,
        trials: &[TrialNumber],
    ) -> Result<HashMap<TrialNumber, Excerpt>> {
        let read = async |select: &str| {
            let select = format!("WITH v (v_run, v_n) AS ({{rows}}) {select}");
            self.batch(&select, trials, |statement, n| statement.bind(&run.id.0).bind(n)).fetch_all(&self.reader).await
        };
        let pieces =
            "SELECT trial, start, events FROM v CROSS JOIN history WHERE run = v_run AND trial = v_n ORDER BY start";
        let pieces = read(pieces).await?;
        let mut logs = HashMap::<_, (Vec<Event>, Vec<&str>)>::new();
        for piece in &pieces {
            let ((log, stored), events) = (logs.entry(piece.number(0)?).or_default(), piece.str(2)?);
            log.truncate(piece.number(1)? as usize);
            log.extend(parse_with_placeholders::<Vec<Event>>(events)?);
            stored.push(events);
        }
        let samples =
            format!("SELECT v_n, body FROM v CROSS JOIN samples WHERE run = v_run AND n = v_n / {}", run.epochs);
        let samples = read(&samples).await?;
        let (wanted, mut found, mut in_long_texts) = (folded(text), HashMap::new(), HashMap::new());
        for row in &samples {
            let (trial, body) = (row.number(0)?, row.str(1)?);
            let (mut log, mut stored) = logs.remove(&trial).unwrap_or_default();
            let sample = parse_with_placeholders::<Sample>(body)?;
            log.extend(sample.input_in((trial % run.epochs + 1) as u32).messages().into_iter().map(Event::Message));
            stored.push(body);
            for (whole, form) in Vec::from_iter(log.iter().flat_map(texts)) {
                let first = match hash_in_placeholder(whole, &stored) {
                    None => excerpt(whole, form, &wanted),
                    Some(hash) => match in_long_texts.entry((hash.to_owned(), form)) {
                        Entry::Occupied(known) => Option::clone(known.get()),
                        Entry::Vacant(new) => {
                            let whole = self.decoded_long_text(hash).await?;
                            new.insert(whole.and_then(|whole| excerpt(&whole, form, &wanted))).clone()
                        }
                    },
                };
                if let Some(first) = first {
                    found.insert(trial, first);
                    break;
                }
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_moves_no_character() {
        assert!((char::MIN..=char::MAX).all(|it| folded(&it.to_string()).len() == it.len_utf8()));
        assert_eq!(folded("ÉCOLE Привет İß"), "école привет İß");
    }

    #[test]
    fn a_pattern_ends_before_it_has_too_many_letters_to_fold() {
        let pattern = Pattern::of("A_Достопримечательность");
        assert_eq!((pattern.like.as_str(), pattern.letters.len()), (r"%a\_достопр%", MOST_FOLDED_LETTERS));
    }
}
