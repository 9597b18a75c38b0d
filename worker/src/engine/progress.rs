//! The events that a running trial has shown to its readers, until they are stored.

use evalq_backends::store::{self, LogPiece};
use evalq_core::events::Event;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Progress(Mutex<State>);

#[derive(Default)]
struct State {
    /// The position of the first in the log.
    start: usize,
    unsaved: Vec<Event>,
    is_in_store: bool,
}

impl Progress {
    /// The events go on from those that were added before.
    pub fn add(&self, start: usize, events: Vec<Event>) {
        let state = &mut *self.0.lock();
        if state.unsaved.is_empty() {
            state.start = start;
        }
        state.unsaved.extend(events);
    }

    /// Those that the store lacks, which the caller must now write.
    pub fn drain(&self) -> store::Result<LogPiece> {
        let state = &mut *self.0.lock();
        state.is_in_store |= !state.unsaved.is_empty();
        LogPiece::new(state.start, &std::mem::take(&mut state.unsaved))
    }

    pub fn is_in_store(&self) -> bool {
        self.0.lock().is_in_store
    }
}
