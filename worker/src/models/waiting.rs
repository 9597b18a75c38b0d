//! Waits that are no fault of the trial's, and so are not charged to its time.

use super::{Caller, ModelError};

/// Runs `wait` with the caller's clock stopped, and gives it up when the caller is halted.
pub async fn off_the_clock<T>(caller: &dyn Caller, wait: impl Future<Output = T>) -> Result<T, ModelError> {
    let _excused = Excused::new(caller);
    tokio::select! {
        biased;
        outcome = wait => Ok(outcome),
        () = caller.halted() => Err(ModelError::Halted),
    }
}

/// Starts the clock again however the wait ends, a dropped future included.
struct Excused<'a>(&'a dyn Caller);

impl<'a> Excused<'a> {
    fn new(caller: &'a dyn Caller) -> Self {
        caller.excuse(true);
        Self(caller)
    }
}

impl Drop for Excused<'_> {
    fn drop(&mut self) {
        self.0.excuse(false);
    }
}
