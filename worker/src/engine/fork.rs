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
pub struct Opening {
    turns: Vec<StoredReply>,
    /// Of monitors, simulated users and judges that the agent called.
    pub others: Vec<StoredReply>,
}

impl Opening {
    pub fn new(plan: &Plan, fork: &Fork, log: &[Event]) -> Self {
        let mut opening = Self::default();
        // The calls of the first round of scoring come after the last turn, and each continuation is judged anew.
        for (answered, mut stored) in calls_in(log, &plan.generate) {
            match answered.call.role {
                Role::Agent if opening.turns.len() == fork.from.turn as usize => break,
                Role::Agent => {
                    stored.reply.reused = true;
                    if plan.model.as_ref() != Some(&answered.call.model) {
                        // Only the model that wrote it can read its signed reasoning.
                        stored.reply.raw = None;
                    }
                    opening.turns.push(stored);
                }
                Role::Judge if opening.turns.len() == fork.from.turn as usize && !fork.stops => {}
                _ => opening.others.push(stored),
            }
        }
        opening
    }
}

/// The turns that one trial has yet to be given, each with its number.
#[derive(Default)]
pub struct Script(Mutex<VecDeque<(usize, StoredReply)>>);

impl Script {
    /// `taken` is how many turns the trial's checkpoint covers.
    pub fn load(&self, opening: &Opening, taken: usize) {
        *self.0.lock() = (1..).zip(&opening.turns).skip(taken).map(|(turn, stored)| (turn, stored.clone())).collect();
    }

    pub fn is_over(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// The reply, with the number of its turn if the request is not the one that was recorded.
    pub fn next(&self, digest: &str, shape: Shape) -> Option<(StoredReply, Option<usize>)> {
        let turns = &mut *self.0.lock();
        let same = turns.iter().position(|(_, stored)| stored.request == digest);
        let place = same.or_else(|| turns.iter().position(|(_, stored)| stored.shape == shape))?;
        turns.remove(place).map(|(turn, stored)| (stored, same.is_none().then_some(turn)))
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
        let script = Script::default();
        script.load(&Opening { turns: turns.map(stored).into(), others: Vec::new() }, 0);
        let next = |digest, shape| script.next(digest, shape).map(|(stored, turn)| (stored.reply.content, turn));
        assert_eq!(next("changed", shape(0, true)), Some(("first".into(), Some(2))));
        assert_eq!(next("title", shape(0, false)), Some(("title".into(), None)));
        assert_eq!((next("summary", shape(0, false)), script.is_over()), (None, false));
    }
}
