//! The time that is charged to a trial's `time` limit. Waiting that is not the model's doing is left out.

use std::time::Duration;

use evalq_core::awake;
use evalq_core::plan::rules::MAX_SECONDS;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::sandboxes::CpuWait;

/// It runs between `start` and `stop`, except while it is paused, evalq is stopped, or a sandbox waits for CPU.
pub struct Clock {
    limit: Duration,
    state: Mutex<State>,
}

struct State {
    /// Until `since`.
    charged: Duration,
    since: awake::Instant,
    pauses: u32,
    /// Calls that run side by side. The clock stops only when there is a pause for each.
    shares: u32,
    sandboxes: Vec<CpuWait>,
    /// Their total at `since`.
    cpu_wait: Duration,
    /// Charged or not, until `started`.
    wall: Duration,
    started: Option<Instant>,
}

impl State {
    fn cpu_wait(&self) -> Duration {
        self.sandboxes.iter().map(CpuWait::total).sum()
    }

    fn is_running(&self) -> bool {
        self.started.is_some() && self.pauses < self.shares.max(1)
    }

    fn elapsed(&self) -> Duration {
        if !self.is_running() {
            return self.charged;
        }
        self.charged + self.since.elapsed().saturating_sub(self.cpu_wait().saturating_sub(self.cpu_wait))
    }

    fn wall(&self) -> Duration {
        self.wall + self.started.map_or(Duration::ZERO, |started| started.elapsed())
    }
}

pub fn duration(seconds: f64) -> Duration {
    // A timer cannot be set much further ahead than this.
    Duration::from_secs_f64(seconds.clamp(0.0, MAX_SECONDS.into()))
}

impl Clock {
    /// In seconds: the limit, and what earlier attempts were charged and waited.
    pub(crate) fn new(limit: f64, charged: f64, waited: f64) -> Self {
        let state = State {
            charged: duration(charged),
            since: awake::Instant::now(),
            pauses: 0,
            shares: 0,
            sandboxes: Vec::new(),
            cpu_wait: Duration::ZERO,
            wall: duration(charged) + duration(waited),
            started: None,
        };
        Self { limit: duration(limit), state: Mutex::new(state) }
    }

    /// Charges the time so far, and then changes the state.
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        (state.charged, state.since) = (state.elapsed(), awake::Instant::now());
        change(&mut state);
        state.cpu_wait = state.cpu_wait();
    }

    pub(crate) fn start(&self) {
        self.update(|state| state.started = Some(Instant::now()));
    }

    pub(crate) fn stop(&self) {
        self.update(|state| (state.wall, state.started) = (state.wall(), None));
    }

    /// Each call with true needs one with false.
    pub(crate) fn set_paused(&self, paused: bool) {
        self.update(|state| state.pauses = if paused { state.pauses + 1 } else { state.pauses.saturating_sub(1) });
    }

    /// Until the result is dropped, another call's pause does not stop the clock unless this one pauses it too.
    pub(crate) fn share(&self) -> impl Send {
        self.update(|state| state.shares += 1);
        scopeguard::guard(self, |clock| clock.update(|state| state.shares -= 1))
    }

    /// Gives back time that has just run. A clock that is not running has charged none of it.
    pub(crate) fn refund(&self, lost: Duration) {
        self.update(|state| {
            if state.is_running() {
                state.charged = state.charged.saturating_sub(lost);
            }
        });
    }

    /// Charges time that has just passed in a pause. A clock that is not running would not have counted it.
    pub(crate) fn charge(&self, time: Duration) {
        self.update(|state| {
            if state.is_running() {
                state.charged += time;
            }
        });
    }

    /// Charges for a call that was answered from the store: up to where the clock first stood at its end, but no more
    /// than it took. Says whether that has used up the time.
    pub(crate) fn catch_up(&self, stood_at: Duration, took: Duration) -> bool {
        let mut has_run_out = false;
        self.update(|state| {
            if state.is_running() {
                state.charged = stood_at.clamp(state.charged, state.charged + took).min(self.limit.max(state.charged));
                has_run_out = state.charged >= self.limit;
            }
        });
        has_run_out
    }

    pub(crate) fn leave_out(&self, cpu_wait: CpuWait) {
        self.update(|state| state.sandboxes.push(cpu_wait));
    }

    /// Runs `wait` with the clock paused.
    pub async fn pause_for<T>(&self, wait: impl Future<Output = T>) -> T {
        self.set_paused(true);
        scopeguard::defer!(self.set_paused(false));
        wait.await
    }

    /// The time that is charged.
    pub fn elapsed(&self) -> Duration {
        self.state.lock().elapsed()
    }

    /// The rest of the wall time of the model's part.
    pub fn waited(&self) -> Duration {
        let state = self.state.lock();
        state.wall().saturating_sub(state.elapsed())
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
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn seconds(clock: &Clock) -> (u64, u64) {
        (clock.elapsed().as_secs(), clock.waited().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_push_the_limit_back_and_count_as_waits() {
        let (began, clock) = (Instant::now(), Clock::new(10.0, 4.0, 2.0));
        clock.start();
        let waits = async {
            sleep(SECOND).await;
            tokio::join!(clock.pause_for(sleep(100 * SECOND)), clock.pause_for(sleep(30 * SECOND)));
        };
        tokio::join!(waits, clock.run_out());
        assert_eq!((began.elapsed().as_secs(), seconds(&clock)), (106, (10, 102)));
    }

    #[tokio::test(start_paused = true)]
    async fn calls_side_by_side_stop_the_clock_only_while_all_of_them_wait() {
        let clock = Clock::new(100.0, 0.0, 0.0);
        clock.start();
        let call = async |waits: u32, writes: u32| {
            let _share = clock.share();
            clock.pause_for(sleep(waits * SECOND)).await;
            sleep(writes * SECOND).await;
        };
        tokio::join!(call(2, 3), call(9, 1), call(3, 1));
        assert_eq!(seconds(&clock), (4, 6));
    }

    #[tokio::test(start_paused = true)]
    async fn nothing_counts_before_the_start_or_after_the_stop() {
        let clock = Clock::new(10.0, 0.0, 0.0);
        sleep(5 * SECOND).await;
        clock.start();
        sleep(3 * SECOND).await;
        clock.stop();
        clock.pause_for(sleep(5 * SECOND)).await;
        sleep(20 * SECOND).await;
        assert_eq!((seconds(&clock), clock.has_run_out()), ((3, 0), false));
    }

    #[tokio::test(start_paused = true)]
    async fn stored_calls_are_charged_as_they_first_were() {
        let clock = Clock::new(10.0, 0.0, 0.0);
        clock.start();
        // Two that ran side by side, and one after a tool that is quicker now.
        assert!(!clock.catch_up(3 * SECOND, 3 * SECOND) && !clock.catch_up(4 * SECOND, 4 * SECOND));
        assert!(!clock.catch_up(20 * SECOND, 2 * SECOND));
        assert_eq!(seconds(&clock), (6, 0));
        assert!(clock.catch_up(30 * SECOND, 9 * SECOND));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_running_clock_gives_a_refund() {
        let clock = Clock::new(10.0, 0.0, 0.0);
        clock.start();
        sleep(5 * SECOND).await;
        clock.refund(SECOND);
        clock.pause_for(async { clock.refund(SECOND) }).await;
        clock.stop();
        clock.refund(SECOND);
        assert_eq!(seconds(&clock), (4, 1));
    }
}
