//! Timeouts that leave out the time in which a sandbox waited for CPU that others held.
//!
//! While a command runs, each guest is asked a few times a second how many threads are runnable and how much CPU they
//! have used. Alone, they would have used as many cores as they have threads, up to the sandbox's own limit. The
//! shortfall is the wait, as far as other processes on the host used that CPU.

use std::sync::{Arc, Weak};
use std::time::Duration;

use evalq_core::awake::{self, Instant};
use evalq_guest::protocol::CpuSample;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::guest::Guest;

/// A command that takes this many times its timeout in wall time is given up.
pub const MAX_SLOWDOWN: u32 = 10;
/// Commands wait to start above this load, so that sandboxes alone cannot slow each other by `MAX_SLOWDOWN`.
const MAX_LOAD_PER_CORE: f64 = 4.0;
/// A command that ends sooner is never sampled.
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_PERIOD: Duration = Duration::from_millis(500);
/// How long a measured shortage of CPU is assumed to last.
const SHORTAGE_LIFETIME: Duration = Duration::from_secs(30);
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a sandbox's commands have waited for CPU that others held. It outlives the sandbox.
#[derive(Clone, Default)]
pub struct CpuWait(Arc<Mutex<Estimate>>);

#[derive(Default)]
struct Estimate {
    measured: f64,
    /// The share of time that was spent waiting at the last measurement, which is assumed to go on.
    trend: Option<(Instant, f64)>,
    reported: f64,
}

impl CpuWait {
    /// Never decreases, and is current while a command runs.
    pub fn total(&self) -> Duration {
        let mut estimate = self.0.lock();
        let since = estimate.trend.map_or(0.0, |(at, share)| at.elapsed().as_secs_f64() * share);
        estimate.reported = estimate.reported.max(estimate.measured + since);
        Duration::from_secs_f64(estimate.reported)
    }

    /// Adds `share` of `interval`. A negative share cancels the sampling error of earlier intervals.
    fn record(&self, interval: Duration, share: f64) {
        let (mut estimate, interval) = (self.0.lock(), interval.as_secs_f64());
        estimate.measured = (estimate.measured + interval * share).max(estimate.reported - interval);
        estimate.trend = Some((Instant::now(), share.max(0.0)));
    }

    fn stop(&self) {
        let total = self.total().as_secs_f64();
        *self.0.lock() = Estimate { measured: total, trend: None, reported: total };
    }
}

/// Makes new commands wait, in order, while the running ones want far more CPU than they get.
#[derive(Default)]
pub struct CpuLoad {
    cores: watch::Sender<Cores>,
    queue: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Cores {
    wanted: f64,
    /// A moving average of what the commands got while they were waiting. Other programs may hold most of the host.
    obtained: Option<(Instant, f64)>,
}

impl Cores {
    fn available(&self, on_host: f64) -> f64 {
        let recent = self.obtained.filter(|(at, _)| at.elapsed() < SHORTAGE_LIFETIME);
        recent.map_or(on_host, |(_, cores)| cores.min(on_host))
    }

    fn have_room(&self, on_host: f64) -> bool {
        self.wanted < (self.available(on_host) * MAX_LOAD_PER_CORE).max(0.5)
    }

    /// Takes in that one busy sandbox has waited for this share of the time.
    fn observe(&mut self, share: f64, on_host: f64) {
        let obtained = if share > 0.5 { self.wanted * (1.0 - share) } else { on_host };
        self.obtained = Some((Instant::now(), 0.8 * self.available(on_host) + 0.2 * obtained));
    }
}

/// One sandbox's part of the load and its wait.
pub struct CpuMonitor {
    pub wait: CpuWait,
    load: Arc<CpuLoad>,
    host_cores: f64,
    activity: tokio::sync::Mutex<Weak<Activity>>,
}

/// A stretch of time in which a sandbox runs at least one command.
struct Activity {
    wait: CpuWait,
    load: Arc<CpuLoad>,
    host_cores: f64,
    wanted: Mutex<f64>,
    last: tokio::sync::Mutex<Samples>,
}

struct Samples {
    /// The wait is recorded up to here.
    until: Instant,
    taken: Option<(Instant, Vec<Option<CpuSample>>)>,
}

impl CpuMonitor {
    pub fn new(load: Arc<CpuLoad>, host_cores: f64) -> Self {
        Self { wait: CpuWait::default(), load, host_cores, activity: Default::default() }
    }

    /// Waits until the host has CPU for another command, unless this sandbox runs one already.
    pub async fn timer(&self, timeout: Duration) -> Timer {
        let mut current = self.activity.lock().await;
        let activity = match current.upgrade() {
            Some(activity) => activity,
            None => Arc::new(self.begin().await),
        };
        *current = Arc::downgrade(&activity);
        Timer { activity, timeout }
    }

    async fn begin(&self) -> Activity {
        let last = Samples { until: Instant::now(), taken: None }.into();
        let mut activity = Activity {
            wait: self.wait.clone(),
            load: self.load.clone(),
            host_cores: self.host_cores,
            wanted: 0.0.into(),
            last,
        };
        self.wait.record(Duration::ZERO, 1.0);
        let _first = self.load.queue.lock().await;
        let _ = self.load.cores.subscribe().wait_for(|cores| cores.have_room(self.host_cores)).await;
        self.wait.stop();
        activity.last.get_mut().until = Instant::now();
        // Until the first sample shows what it wants.
        activity.want(1.0);
        activity
    }
}

impl Activity {
    fn want(&self, cores: f64) {
        let change = cores - std::mem::replace(&mut *self.wanted.lock(), cores);
        self.load.cores.send_modify(|cores| cores.wanted += change);
    }

    async fn sample(&self, guests: &[&Guest]) {
        let mut last = self.last.lock().await;
        if last.taken.as_ref().is_some_and(|(at, _)| at.elapsed() < SHORTEST_PERIOD / 2) {
            return;
        }
        let ask = async |guest: &&Guest| awake::timeout(SAMPLE_TIMEOUT, guest.cpu_sample()).await?.ok();
        let samples = join_all(guests.iter().map(ask)).await;
        let now = || guests.iter().map(|guest| guest.cores).zip(samples.iter().map(Option::as_ref));
        self.want(now().filter_map(|(cores, sample)| Some(cores.min(sample?.runnable.into()))).sum());
        if let Some((_, earlier)) = &last.taken {
            let shares = now()
                .zip(earlier)
                .filter_map(|((cores, after), before)| Some(waiting_share(before.as_ref()?, after?, cores)));
            // A command may depend on any of the services. The first interval also stands for the time before it.
            let share = shares.reduce(f64::max).unwrap_or(0.0);
            self.wait.record(last.until.elapsed(), share);
            if *self.wanted.lock() > 0.0 {
                self.load.cores.send_modify(|cores| cores.observe(share, self.host_cores));
            }
            last.until = Instant::now();
        }
        last.taken = Some((Instant::now(), samples));
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.wait.stop();
        self.want(0.0);
    }
}

/// The share of the time between two samples that was lost to others, by a container that may use `cores`.
fn waiting_share(before: &CpuSample, after: &CpuSample, cores: f64) -> f64 {
    let interval = after.at.saturating_sub(before.at).max(1) as f64;
    let used = (after.used as f64 - before.used as f64) / interval;
    let by_others = (after.used_on_host as f64 - before.used_on_host as f64) / interval - used;
    let wanted = cores.min(after.runnable.into());
    let share = (wanted - used).min(by_others.max(0.0)) / cores.min(after.runnable.max(1).into());
    if share.is_finite() { share.clamp(-1.0, 1.0) } else { 0.0 }
}

pub struct Timer {
    activity: Arc<Activity>,
    timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expiry {
    TimedOut,
    /// The timeout was not used up within `MAX_SLOWDOWN` times its length.
    Starved,
}

impl Timer {
    pub async fn expired(&self, guests: &[&Guest]) -> Expiry {
        let wait = &self.activity.wait;
        let (start, waited) = (Instant::now(), wait.total());
        let left = || self.timeout.saturating_add(wait.total() - waited).saturating_sub(start.elapsed());
        while !left().is_zero() {
            if start.elapsed() >= self.timeout.saturating_mul(MAX_SLOWDOWN) {
                return Expiry::Starved;
            }
            awake::sleep((start.elapsed() / 8).clamp(SHORTEST_PERIOD, LONGEST_PERIOD).min(left())).await;
            self.activity.sample(guests).await;
        }
        Expiry::TimedOut
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn only_cpu_that_others_held_is_a_wait() {
        // Runnable threads, the container's cores, the cores that it used, those that others used, and the share.
        let cases = [
            (1, 2.0, 1.0, 1.0, 0.0),
            (1, 2.0, 0.125, 1.875, 0.875),
            (4, 2.0, 0.5, 1.5, 0.75),
            (50, 2.0, 2.0, 0.0, 0.0),
            (50, 0.5, 0.5, 1.5, 0.0),
            (50, 0.5, 0.25, 1.75, 0.5),
            (0, 2.0, 0.0, 2.0, 0.0),
            // Threads that pinned themselves to one core of an idle host.
            (50, 64.0, 1.0, 0.0, 0.0),
        ];
        let before = CpuSample { at: 0, runnable: 0, used: 0, used_on_host: 0 };
        for (runnable, cores, used, others, share) in cases {
            let micros = |seconds: f64| (seconds * 1e6) as u64;
            let after =
                CpuSample { at: micros(1.0), runnable, used: micros(used), used_on_host: micros(used + others) };
            assert_eq!(waiting_share(&before, &after, cores), share, "{after:?} on {cores}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_total_is_current_and_sampling_errors_cancel() {
        let wait = CpuWait::default();
        wait.record(4 * SECOND, 0.5);
        sleep(2 * SECOND).await;
        assert_eq!(wait.total(), 3 * SECOND);
        wait.stop();
        sleep(SECOND).await;
        for share in [0.5, -0.5].repeat(100) {
            wait.record(SECOND, share);
            assert_eq!(wait.total(), 3 * SECOND + SECOND / 2);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_command_waits_to_start_on_an_overloaded_host_and_is_not_charged() {
        let load = Arc::new(CpuLoad::default());
        let monitors = [(); 5].map(|()| CpuMonitor::new(load.clone(), 1.0));
        let mut running = join_all(monitors[..4].iter().map(|monitor| monitor.timer(SECOND))).await;
        assert!(monitors[0].timer(SECOND).now_or_never().is_some());
        let end_one = async {
            sleep(7 * SECOND).await;
            running.pop();
        };
        tokio::join!(monitors[4].timer(SECOND), end_one);
        assert_eq!((monitors[4].wait.total(), monitors[0].wait.total()), (7 * SECOND, Duration::ZERO));
    }

    #[tokio::test(start_paused = true)]
    async fn fewer_commands_start_while_other_programs_hold_the_host() {
        let mut cores = Cores { wanted: 4.0, obtained: None };
        assert!(cores.have_room(2.0));
        (0..20).for_each(|_| cores.observe(0.9, 2.0));
        assert!(!cores.have_room(2.0));
        sleep(SHORTAGE_LIFETIME).await;
        assert!(cores.have_room(2.0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_timer_stretches_by_the_wait_up_to_a_limit() {
        for (waited, expiry, seconds) in
            [(0, Expiry::TimedOut, 2), (9, Expiry::TimedOut, 11), (99, Expiry::Starved, 20)]
        {
            let monitor = CpuMonitor::new(Arc::default(), 1.0);
            let (timer, start) = (monitor.timer(2 * SECOND).await, Instant::now());
            let wait = async {
                sleep(SECOND).await;
                monitor.wait.record(waited * SECOND, 1.0);
                monitor.wait.stop();
            };
            assert_eq!((tokio::join!(timer.expired(&[]), wait).0, start.elapsed().as_secs()), (expiry, seconds));
        }
    }
}
