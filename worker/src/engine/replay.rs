//! Answers model calls from replies that are already paid for: by an earlier attempt at a solver that can only start
//! again, or by a run that this one reuses.
//!
//! The n-th identical request gets the n-th stored reply, and each reply is used once.

use std::collections::{HashMap, VecDeque};

use evalq_backends::store::{self, LogPiece};
use parking_lot::Mutex;

use super::stored_replies::StoredReply;

#[derive(Default)]
pub struct Replay {
    state: Mutex<State>,
}

type ByRequest = HashMap<String, VecDeque<StoredReply>>;

#[derive(Default)]
struct State {
    unused: ByRequest,
    /// How many of the trial's own replies the store has.
    saved: usize,
    unsaved: Vec<StoredReply>,
}

fn add(lists: &mut ByRequest, replies: Vec<StoredReply>) {
    replies.into_iter().for_each(|stored| lists.entry(stored.request.clone()).or_default().push_back(stored));
}

impl Replay {
    /// Takes one other trial's replies. Two trials may hold the same ones, so only one of them answers each request.
    pub fn reuse(&self, mut replies: Vec<StoredReply>) {
        replies.iter_mut().for_each(|stored| stored.reply.reused = true);
        let (mut offered, unused) = (ByRequest::new(), &mut self.state.lock().unused);
        add(&mut offered, replies);
        offered.retain(|request, replies| unused.get(request).is_none_or(|known| known.len() < replies.len()));
        unused.extend(offered);
    }

    /// Takes the trial's own. They were asked for when those of other trials had run out, and so come after them.
    pub fn load(&self, replies: Vec<StoredReply>) {
        let state = &mut *self.state.lock();
        state.saved = replies.len();
        add(&mut state.unused, replies);
    }

    pub fn has_unused(&self) -> bool {
        !self.state.lock().unused.is_empty()
    }

    pub fn take(&self, request: &str) -> Option<StoredReply> {
        let unused = &mut self.state.lock().unused;
        let replies = unused.get_mut(request)?;
        let first = replies.pop_front();
        if replies.is_empty() {
            unused.remove(request);
        }
        first
    }

    pub fn keep(&self, reply: StoredReply) {
        self.state.lock().unsaved.push(reply);
    }

    /// The replies that the store lacks, which the caller must now write.
    pub fn drain(&self) -> store::Result<LogPiece> {
        let state = &mut *self.state.lock();
        let (start, unsaved) = (state.saved, std::mem::take(&mut state.unsaved));
        state.saved += unsaved.len();
        LogPiece::new(start, &unsaved)
    }

    pub fn is_in_store(&self) -> bool {
        self.state.lock().saved > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(pairs: &[(&str, &str)]) -> Vec<StoredReply> {
        let one = |(request, text): &(&str, &str)| StoredReply {
            request: (*request).into(),
            reply: (*text).into(),
            ..StoredReply::default()
        };
        pairs.iter().map(one).collect()
    }

    fn answers(replay: &Replay, requests: &str) -> String {
        let answer = |request| replay.take(request).map_or("-".into(), |stored| stored.reply.content);
        Vec::from_iter(requests.split(' ').map(answer)).join(" ")
    }

    #[test]
    fn each_reply_answers_its_own_request_once_and_in_order() {
        let replay = Replay::default();
        replay.load(stored(&[("a", "first"), ("b", "other"), ("a", "second")]));
        assert_eq!(answers(&replay, "a c a a"), "first - second -");
    }

    #[test]
    fn a_reply_that_two_runs_hold_is_given_once_and_before_the_trials_own() {
        let replay = Replay::default();
        replay.reuse(stored(&[("a", "first"), ("b", "other")]));
        replay.reuse(stored(&[("a", "first"), ("a", "second"), ("b", "later")]));
        replay.load(stored(&[("a", "own")]));
        assert_eq!(answers(&replay, "a a a a b b"), "first second own - other -");
    }
}
