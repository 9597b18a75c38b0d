//! The columns of the two tabular exports, with one row for each trial.

use std::borrow::Cow;

use evalq_core::plan::Plan;
use evalq_core::report::RunStatus;
use evalq_core::sample::{Input, Target};
use evalq_core::transcript::Message;
use evalq_core::trial::{Scores, TrialRecord, TrialState};
use evalq_core::words::plain;
use serde_json::{Value, json};

use super::row_columns::{Kind, RowColumns};

pub struct Column {
    pub name: String,
    pub cell: Cell,
}

type ReadText = dyn Fn(&TrialRecord) -> Option<Cow<'_, str>>;
type Read<T> = dyn Fn(&TrialRecord) -> Option<T>;

/// How a column reads its cell from a trial.
pub enum Cell {
    Text(Box<ReadText>),
    Whole(Box<Read<i64>>),
    Number(Box<Read<f64>>),
}

fn text(name: &str, read: impl Fn(&TrialRecord) -> Option<Cow<'_, str>> + 'static) -> Column {
    Column { name: name.into(), cell: Cell::Text(Box::new(read)) }
}

fn whole(name: &str, read: fn(&TrialRecord) -> u64) -> Column {
    Column { name: name.into(), cell: Cell::Whole(Box::new(move |trial| read(trial).try_into().ok())) }
}

fn number(name: &str, read: impl Fn(&TrialRecord) -> Option<f64> + 'static) -> Column {
    Column { name: name.into(), cell: Cell::Number(Box::new(read)) }
}

/// What both tables hold. A score's column has a prefix, so that no score can take another column's name.
pub fn columns(run: &RunStatus, plan: &Plan, rows: &RowColumns) -> Vec<Column> {
    let mut columns = vec![
        text("sample_id", |trial| Some(trial.sample_id.as_str().into())),
        whole("epoch", |trial| trial.epoch.into()),
        text("state", |trial| Some(trial.state.as_str().into())),
    ];
    columns.extend(run.scores.keys().cloned().map(|name| {
        let scorer = plan.scorer_whose_zero_counts_for(&name).map(String::from);
        number(&format!("score_{name}"), move |trial| {
            let scores = scores(trial)?;
            scores.get(&name).map_or_else(|| bare_zero(scores, scorer.as_deref()?), |score| score.value)
        })
    }));
    columns.extend([
        text("group", |trial| trial.group.as_deref().map(Cow::from)),
        text("ended_by", |trial| trial.outcome.ended_by.map(|why| why.as_str().into())),
        whole("attempts", |trial| trial.attempts.into()),
        number("seconds", |trial| Some(trial.outcome.seconds)),
        whole("input_tokens", |trial| trial.outcome.usage.input_tokens),
        whole("output_tokens", |trial| trial.outcome.usage.output_tokens),
        number("cost", |trial| trial.outcome.usage.cost),
        text("error", |trial| trial.outcome.error.as_deref().map(Cow::from)),
        text("input", |trial| Some(input_text(&trial.input))),
        text("target", |trial| match &trial.target {
            Target::One(target) => Some(target.into()),
            Target::Any(targets) => serde_json::to_string(targets).ok().map(Cow::from),
        }),
        text("output", |trial| Some(trial.outcome.output.as_str().into())),
    ]);
    columns.extend(run.scores.keys().cloned().map(|name| {
        text(&format!("answer_{name}"), move |trial| trial.outcome.scores.get(&name)?.answer.as_deref().map(Cow::from))
    }));
    let fixed = [("run", json!(run.id)), ("eval", json!(run.name)), ("model", json!(run.model))];
    let params = run.params.iter().map(|(name, value)| (format!("param_{name}"), value.clone()));
    columns.extend(
        fixed
            .map(|(name, value)| (name.to_owned(), value))
            .into_iter()
            .chain(params)
            .map(|(name, value)| typed(&name, Kind::of(&value), move |_| Some(Cow::Owned(value.clone())))),
    );
    columns.extend(rows.0.clone().into_iter().map(|(name, (pointer, kind))| {
        typed(&format!("row_{name}"), kind, move |trial| trial.row.pointer(&pointer).map(Cow::Borrowed))
    }));
    columns
}

/// In a column of text, any other value is written as JSON.
fn typed(name: &str, kind: Kind, read: impl Fn(&TrialRecord) -> Option<Cow<'_, Value>> + 'static) -> Column {
    match kind {
        Kind::Whole => Column { name: name.into(), cell: Cell::Whole(Box::new(move |trial| read(trial)?.as_i64())) },
        Kind::Number => number(name, move |trial| read(trial)?.as_f64()),
        Kind::Empty | Kind::Text => text(name, move |trial| match read(trial)? {
            Cow::Borrowed(Value::String(text)) => Some(text.into()),
            value => (!value.is_null()).then(|| plain(&value).into()),
        }),
    }
}

/// What is too bulky for a spreadsheet.
pub fn detail_columns(run: &RunStatus) -> impl Iterator<Item = Column> {
    let explanations = run.scores.keys().cloned().map(|name| {
        text(&format!("explanation_{name}"), move |trial| {
            trial.outcome.scores.get(&name)?.explanation.as_deref().map(Cow::from)
        })
    });
    explanations.chain([text("messages", |trial| serde_json::to_string(&trial.messages).ok().map(Cow::from))])
}

/// Only a completed trial's scores count, as in the summary.
pub fn scores(trial: &TrialRecord) -> Option<&Scores> {
    (trial.state == TrialState::Completed).then_some(&trial.outcome.scores)
}

/// The scorer's 0, if no named value stands beside it.
fn bare_zero(scores: &Scores, scorer: &str) -> Option<f64> {
    let is_bare = !scores.keys().any(|other| other.split_once('.').is_some_and(|(prefix, _)| prefix == scorer));
    scores.get(scorer)?.value.filter(|value| is_bare && *value == 0.0)
}

/// The text of the input, without images, and with a blank line between messages.
pub fn input_text(input: &Input) -> Cow<'_, str> {
    match input {
        Input::Text(text) => text.into(),
        Input::Messages(messages) => messages.iter().map(Message::content).collect::<Vec<_>>().join("\n\n").into(),
    }
}
