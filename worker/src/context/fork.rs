//! A trial of a fork, while it plays the recorded turns again: it checks what their tools give against the record.

use std::collections::HashMap;

use evalq_core::calls::{identity, turns};
use evalq_core::events::{Event, transcript};
use evalq_core::fork::Divergence;
use evalq_core::threads::threads;
use evalq_core::transcript::{Message, Reply, ToolResult};
use evalq_core::words::shortened;
use serde_json::json;

use super::{TrialContext, TrialError};
use crate::models::without_stamps;

const MOST_SHOWN: usize = 2000;

pub struct RecordedTurn {
    model: String,
    reply: Reply,
    /// What followed it in its thread, up to the next reply. It is empty for a reply that is not in the transcript.
    following: Vec<Message>,
}

/// A log's first turns.
pub fn recorded_turns(log: &[Event], count: u32) -> Vec<RecordedTurn> {
    let (messages, threads) = (transcript(log.iter().cloned()), threads(log));
    let whole = threads.is_empty().then(|| Vec::from_iter(0..messages.len()));
    let mut by_reply = HashMap::<_, Vec<_>>::new();
    for thread in threads.into_iter().map(|thread| thread.messages).chain(whole) {
        for chunk in thread.chunk_by(|_, next| messages[*next].as_reply().is_none()) {
            // What a command-line agent printed in the end answers no call.
            let is_sent_to_model =
                |it: &&Message| it.as_tool_result().is_none_or(|result| !result.tool_call_id.is_empty());
            let following =
                Vec::from_iter(chunk[1..].iter().map(|at| &messages[*at]).filter(is_sent_to_model).cloned());
            if let Some(reply) = messages[chunk[0]].as_reply() {
                by_reply.entry(identity(reply)).or_default().push(following);
            }
        }
    }
    by_reply.values_mut().for_each(|alike| alike.reverse());
    let recorded = turns(log).take(count as usize).map(|turn| {
        let following = by_reply.get_mut(&identity(turn.reply)).and_then(Vec::pop).unwrap_or_default();
        RecordedTurn { model: turn.call.model.clone(), reply: turn.reply.clone(), following }
    });
    recorded.collect()
}

fn divergence(turn: u32, recorded: &Message, rebuilt: &Message) -> Option<Divergence> {
    let shown = |message: &Message| without_stamps(&json!([message.content(), message.images()]));
    let short = |message: &Message| shortened(message.content().into(), MOST_SHOWN, 0);
    (shown(recorded) != shown(rebuilt)).then(|| Divergence { turn, recorded: short(recorded), rebuilt: short(rebuilt) })
}

impl TrialContext {
    /// Whether it is only there to rebuild a turn's files, and has had that turn.
    pub(crate) fn has_rebuilt(&self) -> bool {
        self.plan().fork.as_ref().is_some_and(|fork| fork.stops && self.log.turns() >= fork.from.turn)
    }

    /// The model that wrote this reply, if it is one of a fork's recorded turns.
    pub(super) fn recorded_model(&self, reply: &Reply) -> Option<&str> {
        let mut recorded = self.run.recorded.iter().filter(|_| reply.reused);
        recorded.find(|turn| identity(&turn.reply) == identity(reply)).map(|turn| turn.model.as_str())
    }

    /// What the user of a fork says after the last turn, until that is in the transcript.
    pub(crate) fn pending_user_message(&self) -> Option<&str> {
        let text = self.plan().fork.as_ref()?.said.get(&self.log.turns())?;
        let mut since_reply = self.log.own_messages().iter().rev().take_while(|message| message.as_reply().is_none());
        (!since_reply.any(|message| matches!(message, Message::User { .. }))).then_some(text)
    }

    /// The result of the last reply's next call, as the model first saw it if that turn is a recorded one. The later
    /// turns were written in answer to that.
    pub(crate) async fn as_recorded(&self, rebuilt: ToolResult) -> Result<ToolResult, TrialError> {
        if self.run.recorded.is_empty() {
            return Ok(rebuilt);
        }
        let (turn, position) = (self.log.turns(), self.log.answered_calls());
        let recorded = self.run.recorded.get((turn as usize).wrapping_sub(1)).and_then(|it| it.following.get(position));
        let Some(message @ Message::Tool(ToolResult { content, images, error, .. })) = recorded else {
            return Ok(rebuilt);
        };
        if let Some(divergence) = divergence(turn, message, &Message::Tool(rebuilt.clone())) {
            self.note_divergence(divergence).await?;
        }
        Ok(ToolResult { content: content.clone(), images: images.clone(), error: error.clone(), ..rebuilt })
    }

    /// For when the solver is done. One that runs its own tools shows only now what they gave.
    pub(crate) async fn check_recorded_turns(&self) -> Result<(), TrialError> {
        let Some(fork) = &self.plan().fork else { return Ok(()) };
        let is_loop = self.plan().has_loop_for(&self.state().sample_id);
        let mut rebuilt = recorded_turns(&self.events(), u32::MAX);
        rebuilt.retain(|turn| turn.reply.reused);
        if rebuilt.len() < self.run.recorded.len() {
            let (played, wanted) = (rebuilt.len(), self.run.recorded.len());
            return Err(TrialError::permanent(format!(
                "the trial went another way, or reached a limit, after {played} of the {wanted} recorded turns"
            )));
        }
        for (turn, RecordedTurn { reply, following: recorded, .. }) in (1..).zip(&self.run.recorded) {
            // An agent's requests may come in another order than they first did.
            let Some(at) = rebuilt.iter().position(|it| identity(&it.reply) == identity(reply)) else { continue };
            let following = &rebuilt.remove(at).following;
            // After the last of them, the user may say something else in the built-in loop.
            let may_differ = |it: &Message| is_loop && turn == fork.from.turn && it.as_tool_result().is_none();
            let pairs = recorded.iter().zip(following).filter(|(_, following)| !may_differ(following));
            if let Some(divergence) = pairs.filter_map(|(a, b)| divergence(turn, a, b)).next() {
                self.note_divergence(divergence).await?;
            }
        }
        Ok(())
    }

    async fn note_divergence(&self, divergence: Divergence) -> Result<(), TrialError> {
        let is_first = !self.events().iter().any(|event| matches!(event, Event::Diverged(_)));
        let note = format!(
            "running turn {} again gave other output than was recorded, so the files may differ from the original's",
            divergence.turn
        );
        self.log.note(Event::Diverged(divergence));
        if is_first { self.clock.pause_for(self.runtime.note(&note)).await } else { Ok(()) }
    }
}
