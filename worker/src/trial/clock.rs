//! The time that is charged to a trial's `time` limit. Waiting that is not the model's doing is left out.

use std::time::Duration;

use evalq_shared::awake;
use parking_lot::Mutex;
use tokio::time::sleep;

pub struct Clock {
    limit: Duration,
    state: Mutex<State>,
}

struct State {
    charged: Duration,
    since: awake::Instant,
    /// How many excused waits are going on. The clock runs only when there are none.
    waits: u32,
}

impl State {
    fn elapsed(&self) -> Duration {
        self.charged + if self.waits == 0 { self.since.elapsed() } else { Duration::ZERO }
    }
}

pub fn duration(seconds: f64) -> Duration {
    // A timer cannot be set much further ahead than this.
    Duration::from_secs_f64(seconds.clamp(0.0, 1e9))
}

impl Clock {
    /// It starts stopped, as if in one excused wait.
    pub fn stopped(limit: f64, charged: f64) -> Self {
        Self {
            limit: duration(limit),
            state: Mutex::new(State { charged: duration(charged), since: awake::Instant::now(), waits: 1 }),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.state.lock().elapsed()
    }

    pub fn excuse(&self, waiting: bool) {
        let mut state = self.state.lock();
        *state = State {
            charged: state.elapsed(),
            since: awake::Instant::now(),
            waits: if waiting { state.waits + 1 } else { state.waits.saturating_sub(1) },
        };
    }

    /// Gives back time that has just run. A clock that is stopped has charged none of it.
    pub fn refund(&self, lost: Duration) {
        let mut state = self.state.lock();
        if state.waits == 0 {
            *state = State { charged: state.elapsed().saturating_sub(lost), since: awake::Instant::now(), waits: 0 };
        }
    }

    /// Runs `wait` off the clock.
    pub async fn excusing<T>(&self, wait: impl Future<Output = T>) -> T {
        struct Excused<'a>(&'a Clock);
        impl Drop for Excused<'_> {
            fn drop(&mut self) {
                self.0.excuse(false);
            }
        }
        self.excuse(true);
        let _excused = Excused(self);
        wait.await
    }

    pub fn has_run_out(&self) -> bool {
        self.elapsed() >= self.limit
    }

    pub async fn run_out(&self) {
        while !self.has_run_out() {
            sleep(self.limit.saturating_sub(self.elapsed()).max(Duration::from_millis(10))).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn excused_waits_push_the_limit_back() {
        let began = Instant::now();
        let clock = Clock::stopped(10.0, 4.0);
        clock.excuse(false);
        let waits = async {
            sleep(Duration::from_secs(1)).await;
            tokio::join!(
                clock.excusing(sleep(Duration::from_secs(100))),
                clock.excusing(sleep(Duration::from_secs(30)))
            );
        };
        tokio::join!(waits, clock.run_out());
        assert_eq!((began.elapsed().as_secs(), clock.elapsed().as_secs()), (106, 10));
    }
}
