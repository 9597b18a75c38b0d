//! Worked examples, shown as earlier turns of the conversation. No sample is shown its own.

use evalq_core::sample::Input;
use evalq_core::transcript::{Message, Reply};

use super::{MAX_EXAMPLES, Row, stable_hash};
use crate::limits::MAX_ROW_BYTES;

#[derive(Default)]
pub(super) struct Examples {
    /// How many each sample is shown. One more is kept, to stand in for the sample's own.
    count: Option<usize>,
    turns: Vec<(Question, Vec<Message>)>,
    bytes: usize,
}

/// Tells a sample's own example from the others.
#[derive(Clone, Copy)]
pub(super) struct Question {
    /// Equal for two samples that ask the same, whatever their case, spacing, system prompt and order of options.
    input: u64,
    /// An `input` that reads `sample_id` can differ between a row's sample and its example.
    row: u64,
}

impl Question {
    pub fn of(row: &Row, input: &Input, options: &[String]) -> Self {
        let plain = |text: &str| text.split_whitespace().collect::<String>().to_lowercase();
        let mut parts: Vec<_> = options.iter().map(|option| plain(option)).collect();
        parts.sort();
        for message in input.messages() {
            if let Message::User { content, images } = message {
                parts.push(plain(&content));
                parts.extend(images.into_iter().map(|image| image.data));
            }
        }
        let row = serde_json::to_vec(&row.fields).unwrap_or_default();
        Self { input: stable_hash(parts.iter().map(String::as_bytes)), row: stable_hash([&row[..]]) }
    }

    fn is_same(self, other: Self) -> bool {
        self.input == other.input || self.row == other.row
    }
}

impl Examples {
    pub fn new(count: Option<usize>) -> Self {
        Self { count, ..Self::default() }
    }

    pub fn wants_more(&self) -> bool {
        self.count.is_none_or(|count| self.turns.len() <= count)
    }

    pub fn add(&mut self, question: Question, input: &Input, answer: String) -> Result<(), String> {
        if answer.trim().is_empty() {
            return Err("an example needs a target to show as its answer".into());
        } else if self.turns.iter().any(|(asked, _)| asked.is_same(question)) {
            return Ok(());
        }
        let mut turns = input.messages();
        turns.retain(|message| !matches!(message, Message::System { .. }));
        turns.push(Message::Assistant(Reply { content: answer, ..Reply::default() }));
        self.bytes += serde_json::to_vec(&turns).map_or(0, |json| json.len());
        if self.turns.len() > MAX_EXAMPLES || self.bytes > MAX_ROW_BYTES {
            let limits = format!("{MAX_EXAMPLES} rows or {} MiB", MAX_ROW_BYTES >> 20);
            return Err(format!("the examples are over the limit of {limits}; set `fewshot.count`"));
        }
        self.turns.push((question, turns));
        Ok(())
    }

    pub fn check_count(&self) -> Result<(), String> {
        match (self.turns.len(), self.count) {
            (found, Some(count)) if found < count => {
                Err(format!("{count} examples are asked for, and there are {found}"))
            }
            (0, None) => Err("there are no examples".into()),
            _ => Ok(()),
        }
    }

    pub fn put_before(&self, question: Question, input: Input) -> Input {
        let others =
            self.turns.iter().filter(|(asked, _)| !asked.is_same(question)).take(self.count.unwrap_or(usize::MAX));
        let mut messages = input.messages();
        let start = messages.iter().take_while(|message| matches!(message, Message::System { .. })).count();
        messages.splice(start..start, others.flat_map(|(_, turns)| turns.iter().cloned()));
        Input::Messages(messages)
    }
}
