//! The replies with which a fork's trials begin.
//!
//! Reuse ends at the first request that differs. A fork must have its turns whatever the tools print this time, so such a
//! request gets the next reply that stood at the same place in a conversation, and the run says so.

use std::collections::VecDeque;

use evalq_core::events::{Event, Role, Shape};
use evalq_core::fork::Fork;
use evalq_core::plan::Plan;
use parking_lot::Mutex;

use super::stored_replies::{StoredReply, calls_in};

/// What the forked trial was answered up to the fork.
#[derive(Default)]
pub struct ForkedReplies {
    /// Each with the model that wrote it. In a fork of a fork they may differ.
    turns: Vec<(String, StoredReply)>,
    /// Of monitors, simulated users and judges that the agent called.
    pub others: Vec<StoredReply>,
}

impl ForkedReplies {
    pub fn new(plan: &Plan, fork: &Fork, log: &[Event]) -> Self {
        let mut replies = Self::default();
        // The calls of the first round of scoring come after the last turn, and each continuation is judged anew.
        for (answered, mut stored) in calls_in(log, &plan.generate) {
            match answered.call.role {
                Role::Agent if replies.turns.len() == fork.from.turn as usize => break,
                Role::Agent => {
                    stored.reply.reused = true;
                    if plan.model.as_ref() != Some(&answered.call.model) {
                        // Only the model that wrote it can read its signed reasoning.
                        stored.reply.raw = None;
                    }
                    replies.turns.push((answered.call.model.clone(), stored));
                }
                Role::Judge if replies.turns.len() == fork.from.turn as usize && !fork.stops => {}
                _ => replies.others.push(stored),
            }
        }
        replies
    }
}

/// The turns that one trial has yet to be given, each with its number.
#[derive(Default)]
pub struct PendingTurns(Mutex<VecDeque<(usize, String, StoredReply)>>);

impl PendingTurns {
    /// `taken` is how many turns the trial's checkpoint covers.
    pub fn load(&self, replies: &ForkedReplies, taken: usize) {
        let numbered = (1..).zip(&replies.turns).skip(taken);
        *self.0.lock() = numbered.map(|(turn, (model, stored))| (turn, model.clone(), stored.clone())).collect();
    }

    /// The reply, with the number of its turn if the request is not the one that was recorded. `digest` gives the
    /// request's, as if it were for the model named.
    pub fn next(&self, digest: impl FnOnce(&str) -> String, shape: Shape) -> Option<(StoredReply, Option<usize>)> {
        let turns = &mut *self.0.lock();
        let digest = digest(&turns.front()?.1);
        let same = turns.iter().position(|(.., stored)| stored.request == digest);
        let place = same.or_else(|| turns.iter().position(|(.., stored)| stored.shape == shape))?;
        turns.remove(place).map(|(turn, _, stored)| (stored, same.is_none().then_some(turn)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_side_request_takes_no_turn_of_the_agents() {
        let shape = |turns, has_tools| Shape { turns, has_tools };
        let turns = [("title", shape(0, false)), ("first", shape(0, true)), ("second", shape(1, true))];
        let stored = |(text, shape): (&str, _)| StoredReply {
            request: text.into(),
            reply: text.into(),
            shape,
            ..Default::default()
        };
        let pending = PendingTurns::default();
        pending.load(
            &ForkedReplies { turns: turns.map(|turn| (String::new(), stored(turn))).into(), others: Vec::new() },
            0,
        );
        let next = |digest: &str, shape| {
            pending.next(|_| digest.into(), shape).map(|(stored, turn)| (stored.reply.content, turn))
        };
        assert_eq!(next("changed", shape(0, true)), Some(("first".into(), Some(2))));
        assert_eq!(next("title", shape(0, false)), Some(("title".into(), None)));
        assert_eq!(next("summary", shape(0, false)), None);
        assert_eq!(next("second", shape(1, true)), Some(("second".into(), None)));
    }
}
