//! Makes one transcript of the requests of a command-line agent, each of which repeats its history.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use evalq_core::transcript::Message;
use indexmap::IndexSet;

/// What has passed between the agent and the model.
#[derive(Default)]
pub struct Dialogue {
    /// The identity of each message that the agent has sent.
    seen: HashSet<u64>,
    /// The identity of each conversation's opening, in the order of their first requests.
    threads: IndexSet<Vec<u64>>,
}

impl Dialogue {
    /// An agent sends its whole history each time, perhaps cut or abridged. This gives the part of it that
    /// `transcript` lacks. The model's turns are recorded as they arrive, and not as the agent repeats them.
    pub fn unrecorded(&mut self, mut messages: Vec<Message>, transcript: &[Message]) -> Vec<Message> {
        let is_turn = |message: &Message| matches!(message, Message::Assistant(_));
        // What follows a new turn is new, even if the same was said before.
        let last_turn = messages.iter().rposition(is_turn).filter(|_| transcript.last().is_some_and(is_turn));
        let answers = messages.split_off(last_turn.map_or(messages.len(), |position| position + 1));
        if !transcript.is_empty() {
            messages.retain(|message| !is_turn(message) && !self.seen.contains(&identity(message)));
        }
        messages.extend(answers);
        self.seen.extend(messages.iter().map(identity));
        messages
    }

    pub fn is_empty(&self) -> bool {
        self.seen.is_empty()
    }

    /// A sub-agent, a side request and a compacted history each start with other messages than the agent's own.
    pub fn thread_of(&mut self, messages: &[Message]) -> u32 {
        let opening =
            messages.iter().position(|message| matches!(message, Message::User { .. })).map_or(0, |at| at + 1);
        self.threads.insert_full(messages[..opening].iter().map(identity).collect()).0 as u32
    }

    /// Tells the agent's own requests from those on the side, such as one that the model's command makes.
    pub fn goes_on_in(&self, messages: &[Message]) -> bool {
        messages.iter().any(|message| self.seen.contains(&identity(message)))
    }
}

fn identity(message: &Message) -> u64 {
    let mut hasher = DefaultHasher::new();
    let call = message.as_tool_result().map(|result| &result.tool_call_id);
    (std::mem::discriminant(message), call, message.content()).hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use evalq_core::transcript::Reply;

    use super::*;

    #[test]
    fn a_history_that_is_sent_again_or_cut_is_recorded_once() {
        let message = |word: &str| match word.strip_prefix('>') {
            Some(_) => Message::Assistant(Reply { content: word.into(), ..Reply::default() }),
            None => Message::user(word),
        };
        let (mut dialogue, mut transcript) = (Dialogue::default(), Vec::new());
        for (request, reply) in [
            ("example >shown task", Some(">a")),
            ("example >shown task >a ok", None),
            ("example >shown task >a ok", Some(">b")),
            ("task >reworded ok", Some(">c")),
            ("task summary", Some(">d")),
        ] {
            let unrecorded = dialogue.unrecorded(request.split(' ').map(message).collect(), &transcript);
            transcript.extend(unrecorded.into_iter().chain(reply.map(message)));
        }
        let words: Vec<_> = transcript.iter().map(Message::content).collect();
        assert_eq!(words.join(" "), "example >shown task >a ok >b ok >c summary >d");
    }
}
