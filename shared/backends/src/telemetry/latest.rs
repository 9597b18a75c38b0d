//! A value read from the database, which expires unless it is renewed.
//!
//! A coordinator that is cut off would otherwise report its last backlog for ever, and `max` would prefer it.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub const MAX_AGE: Duration = Duration::from_secs(30);

pub struct Latest<T>(Mutex<Option<(Instant, T)>>);

impl<T: Clone> Latest<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn set(&self, value: T) {
        *self.0.lock() = Some((Instant::now(), value));
    }

    pub fn get(&self) -> Option<T> {
        self.0.lock().clone().filter(|(read, _)| read.elapsed() < MAX_AGE).map(|(_, value)| value)
    }
}
