//! Time in which this process was running. It does not advance while evalq is stopped, as by Ctrl-Z or a laptop's
//! sleep.
//!
//! A thread reads the clock ten times a second, and a much longer gap between two readings counts as a stop.

use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;

const BEAT: Duration = Duration::from_millis(100);
/// A shorter gap may be ordinary scheduling.
const SHORTEST_STOP: Duration = Duration::from_millis(500);

struct Heartbeat {
    last: std::time::Instant,
    stopped: Duration,
}

impl Heartbeat {
    /// The length of all stops up to `now`.
    fn beat(&mut self, now: std::time::Instant) -> Duration {
        let gap = now.saturating_duration_since(self.last);
        if gap >= SHORTEST_STOP {
            self.stopped += gap - BEAT;
        }
        self.last = now;
        self.stopped
    }
}

/// Every reader updates the heartbeat too, since a timer may fire after a stop before the thread has run.
fn stopped() -> Duration {
    static HEARTBEAT: LazyLock<Mutex<Heartbeat>> = LazyLock::new(|| {
        std::thread::spawn(|| {
            loop {
                std::thread::sleep(BEAT);
                stopped();
            }
        });
        Mutex::new(Heartbeat { last: std::time::Instant::now(), stopped: Duration::ZERO })
    });
    HEARTBEAT.lock().beat(std::time::Instant::now())
}

/// Like Tokio's, whose paused clock it follows.
#[derive(Clone, Copy, Debug)]
pub struct Instant {
    at: tokio::time::Instant,
    stopped: Duration,
}

impl Instant {
    pub fn now() -> Self {
        Self { stopped: stopped(), at: tokio::time::Instant::now() }
    }

    pub fn elapsed(&self) -> Duration {
        self.at.elapsed().saturating_sub(stopped() - self.stopped)
    }
}

pub async fn sleep(duration: Duration) {
    let start = Instant::now();
    while let Some(left) = duration.checked_sub(start.elapsed()).filter(|left| !left.is_zero()) {
        tokio::time::sleep(left).await;
    }
}

/// `None` if `work` takes longer than `duration`.
pub async fn timeout<T>(duration: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        value = work => Some(value),
        () = sleep(duration) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_gap_is_a_stop() {
        let start = std::time::Instant::now();
        let mut heartbeat = Heartbeat { last: start, stopped: Duration::ZERO };
        let mut beat_at = |millis| heartbeat.beat(start + Duration::from_millis(millis)).as_millis();
        assert_eq!([100, 400, 7500, 7600].map(&mut beat_at), [0, 0, 7000, 7000]);
    }
}
