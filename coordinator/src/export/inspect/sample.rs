//! One finished trial as an Inspect sample, in full and as a line of `summaries.json`.

use std::borrow::Cow;

use evalq_core::hash::short_hash;
use evalq_core::sample::Input;
use evalq_core::transcript::{Message, Reply};
use evalq_core::trial::{EndedBy, Score, TrialRecord};
use serde_json::{Map, Value, json};

use super::events::events;
use super::messages::{error, message, model_output, score, usage};
use super::{Log, without_nulls};
use crate::export::table::{input_text, scores};

/// The viewer loads every summary at once, so their texts are cut to this many bytes.
const MAX_SUMMARY_TEXT: usize = 1024;

/// A longer id is shortened, since it has to fit in a member's name.
const MAX_ID_BYTES: usize = 1024;

/// An id goes into a member's name as it is. The viewer splits that at `_epoch_`, zip readers cut it at NUL, and
/// unpacking it would follow `..`. Such an id is respelled, with a hash that keeps it unique.
pub fn safe_id(id: &str) -> Cow<'_, str> {
    let has_parent = id.split('/').any(|part| part == "..");
    if !has_parent && !id.contains("_epoch") && !id.contains(['\0', '\\']) && id.len() <= MAX_ID_BYTES {
        return id.into();
    }
    let plain = cut(id, MAX_ID_BYTES).replace("_epoch", "-epoch").replace(['\0', '\\', '/'], "-");
    format!("{plain}~{}", short_hash(id)).into()
}

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

fn messages(list: &[Message]) -> Value {
    list.iter().enumerate().map(|(place, entry)| message(place, entry)).collect()
}

pub struct Sample<'a> {
    log: &'a Log<'a>,
    trial: &'a TrialRecord,
    id: Cow<'a, str>,
}

impl<'a> Sample<'a> {
    pub fn new(log: &'a Log<'a>, trial: &'a TrialRecord) -> Self {
        Self { log, trial, id: safe_id(&trial.sample_id) }
    }

    pub fn file_name(&self) -> String {
        format!("samples/{}_epoch_{}.json", self.id, self.trial.epoch)
    }

    pub fn in_full(&self) -> Value {
        let trial = self.trial;
        let mut sample = self.common();
        sample["input"] = match &trial.input {
            Input::Text(text) => text.as_str().into(),
            Input::Messages(list) => messages(list),
        };
        sample["messages"] = messages(&trial.messages);
        sample["output"] = self.output();
        sample["scores"] = self.scores(score);
        sample["events"] = events(self.log, trial).into();
        sample["store"] = json!({});
        sample["attachments"] = json!({});
        sample["error"] = trial.outcome.error.as_deref().map(error).into();
        sample["limit"] = self.limit().map(|(kind, limit)| json!({"type": kind, "limit": limit})).into();
        let unscored = trial.outcome.scores.iter().filter(|(_, score)| score.value.is_none());
        for (name, score) in unscored {
            sample["metadata"]["unscored"][name] = score.explanation.clone().unwrap_or_default().into();
        }
        without_nulls(sample)
    }

    pub fn summary(&self) -> Value {
        let trial = self.trial;
        let answer =
            |score: &Score| cut(score.answer.as_ref().unwrap_or(&trial.outcome.output), MAX_SUMMARY_TEXT).to_owned();
        let mut summary = self.common();
        summary["input"] = cut(&input_text(&trial.input), MAX_SUMMARY_TEXT).into();
        summary["scores"] = self.scores(|score| Some(json!({"value": score.value?, "answer": answer(score)})));
        summary["error"] = trial.outcome.error.as_deref().map(|error| cut(error, MAX_SUMMARY_TEXT)).into();
        summary["limit"] = self.limit().map(|(kind, _)| kind).into();
        summary["retries"] = trial.attempts.saturating_sub(1).into();
        summary["message_count"] = trial.messages.len().into();
        summary["completed"] = true.into();
        without_nulls(summary)
    }

    fn common(&self) -> Value {
        let TrialRecord { sample_id, epoch, attempts, outcome, target, group, .. } = self.trial;
        let metadata = json!({
            "sample_id": (self.id != *sample_id).then_some(sample_id),
            "group": group,
            "ended_by": outcome.ended_by,
            "attempts": attempts,
        });
        json!({
            "id": self.id,
            "epoch": epoch,
            "uuid": format!("{}-{}-{epoch}", self.log.run.id, short_hash(sample_id)),
            "target": target,
            "metadata": without_nulls(metadata),
            "model_usage": {self.log.model: usage(&outcome.usage)},
            "total_time": outcome.seconds,
            "working_time": outcome.seconds,
        })
    }

    fn scores(&self, convert: impl Fn(&Score) -> Option<Value>) -> Value {
        let given = scores(self.trial).into_iter().flatten();
        given.filter_map(|(name, score)| Some((name.clone(), convert(score)?))).collect::<Map<_, _>>().into()
    }

    /// The last reply, with the text that was scored as its completion.
    fn output(&self) -> Value {
        let last = self.last_reply().map(|(place, reply)| model_output(self.log.model, place, reply));
        let mut output = last.unwrap_or_else(|| json!({"model": self.log.model, "choices": []}));
        output["completion"] = self.trial.outcome.output.as_str().into();
        output
    }

    /// With its place in the transcript.
    fn last_reply(&self) -> Option<(usize, &Reply)> {
        self.trial.messages.iter().enumerate().rev().find_map(|(place, entry)| Some((place, entry.as_reply()?)))
    }

    /// Inspect's name for the limit that ended the trial, and its size.
    fn limit(&self) -> Option<(&'static str, f64)> {
        let limits = self.log.plan.task(&self.trial.sample_id).limits;
        Some(match self.trial.outcome.ended_by? {
            EndedBy::Turns => ("turn", limits.turns.into()),
            EndedBy::Time => ("time", limits.time),
            EndedBy::Tokens => ("token", limits.tokens? as f64),
            EndedBy::Cost => ("cost", limits.cost?),
            // Inspect has no limit for one reply. The reply's own length is the cap that it met.
            EndedBy::Length => (
                "token",
                self.last_reply().and_then(|(_, reply)| reply.usage).map_or(-1.0, |usage| usage.output_tokens as f64),
            ),
            // The window's size is not known, and Inspect wants a number.
            EndedBy::Context => ("context", -1.0),
            _ => return None,
        })
    }
}
