//! Admits a sandbox when the host has the memory that it asks for.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use smart_default::SmartDefault;
use tokio::sync::oneshot;

/// Groups the sandboxes of one trial, which may need a second before it can give up its first.
#[derive(SmartDefault)]
pub struct MemoryAccount {
    #[default(rand::random())]
    id: u64,
    has_started: AtomicBool,
    /// Each of them holds a copy.
    pub(crate) sandboxes: Arc<()>,
}

#[derive(Clone, Default)]
pub struct MemoryPool(Arc<Mutex<Requests>>);

#[derive(Default)]
struct Requests {
    by_arrival: BTreeMap<u64, Request>,
    /// What the host had free when no sandbox had a reservation.
    free: Option<u64>,
}

struct Request {
    account: u64,
    /// Trials that have started go first, since they free memory by ending.
    is_first: bool,
    bytes: u64,
    total: u64,
    state: State,
}

enum State {
    Waiting(oneshot::Sender<()>),
    Held,
    /// The sandbox is being removed.
    Ending,
}

/// Dropping it frees the memory.
pub struct Reservation {
    pool: MemoryPool,
    key: u64,
}

impl MemoryPool {
    /// Waits for `bytes` of a host that has `total`. `free` measures what other programs leave, if that is known.
    pub async fn reserve(
        &self,
        account: &MemoryAccount,
        bytes: u64,
        total: u64,
        free: impl FnOnce() -> Option<u64>,
    ) -> Reservation {
        let (sender, admitted) = oneshot::channel();
        let is_first = !account.has_started.swap(true, Ordering::Relaxed);
        let reservation = {
            let mut requests = self.0.lock();
            if requests.by_arrival.is_empty() {
                requests.free = free();
            }
            let key = requests.by_arrival.last_key_value().map_or(0, |(last, _)| last + 1);
            let request = Request { account: account.id, is_first, bytes, total, state: State::Waiting(sender) };
            requests.by_arrival.insert(key, request);
            requests.admit();
            Reservation { pool: self.clone(), key }
        };
        let _ = admitted.await;
        reservation
    }
}

impl Requests {
    fn admit(&mut self) {
        while let Some(request) = self.next().and_then(|key| self.by_arrival.get_mut(&key)) {
            if let State::Waiting(sender) = std::mem::replace(&mut request.state, State::Held) {
                let _ = sender.send(());
            }
        }
    }

    fn next(&self) -> Option<u64> {
        let (mut reserved, mut held, mut waiting) = (0, HashMap::<u64, u64>::new(), Vec::new());
        for (&key, request) in &self.by_arrival {
            match request.state {
                State::Waiting(_) => waiting.push((key, request)),
                State::Ending => reserved += request.bytes,
                State::Held => {
                    reserved += request.bytes;
                    *held.entry(request.account).or_default() += request.bytes;
                }
            }
        }
        let &(key, first) = waiting.iter().min_by_key(|(_, request)| request.is_first)?;
        if reserved == 0 || reserved + first.bytes <= first.total.min(self.free.unwrap_or(u64::MAX)) {
            return Some(key);
        }
        // If every trial that holds memory waits for more, none would ever free any. The largest goes over the limit.
        let blocked: Vec<_> =
            waiting.iter().filter_map(|(key, request)| Some((held.remove(&request.account)?, *key))).collect();
        let is_deadlock = blocked.iter().map(|(bytes, _)| bytes).sum::<u64>() == reserved;
        blocked.into_iter().max().map(|(_, key)| key).filter(|_| is_deadlock)
    }
}

impl Reservation {
    /// The memory will be free soon, whatever its trial does.
    pub fn end(&self) {
        if let Some(request) = self.pool.0.lock().by_arrival.get_mut(&self.key) {
            request.state = State::Ending;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut requests = self.pool.0.lock();
        requests.by_arrival.remove(&self.key);
        requests.admit();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::future::join_all;
    use futures::{FutureExt, poll};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    async fn reserve(pool: &MemoryPool, account: &MemoryAccount, bytes: u64) -> Reservation {
        pool.reserve(account, bytes, 10, || None).await
    }

    #[tokio::test]
    async fn a_sandbox_waits_until_an_earlier_one_is_gone() {
        let (pool, [a, b, c]) = (MemoryPool::default(), [(); 3].map(|()| MemoryAccount::default()));
        let (first, _second) = (reserve(&pool, &a, 6).await, reserve(&pool, &b, 4).await);
        let mut third = Box::pin(reserve(&pool, &c, 1));
        first.end();
        assert!(poll!(&mut third).is_pending());
        drop(first);
        assert!(poll!(&mut third).is_ready());
    }

    #[tokio::test]
    async fn memory_that_other_programs_use_is_not_shared_out() {
        let (pool, [a, b]) = (MemoryPool::default(), [(); 2].map(|()| MemoryAccount::default()));
        let _alone = pool.reserve(&a, 6, 10, || Some(5)).await;
        assert!(reserve(&pool, &b, 1).now_or_never().is_none());
    }

    #[tokio::test]
    async fn one_trial_goes_over_the_limit_only_when_all_wait_for_more() {
        let (pool, [a, b]) = (MemoryPool::default(), [(); 2].map(|()| MemoryAccount::default()));
        let _held = (reserve(&pool, &a, 5).await, reserve(&pool, &b, 4).await);
        let (mut more_a, mut more_b) = (Box::pin(reserve(&pool, &a, 5)), Box::pin(reserve(&pool, &b, 4)));
        assert!(poll!(&mut more_a).is_pending() && poll!(&mut more_b).is_pending());
        let over = more_a.await;
        assert!(poll!(&mut more_b).is_pending());
        drop(over);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn trials_that_nest_sandboxes_all_end(trials in vec(vec((1..=10u64, 0..5u64), 1..4), 1..8)) {
            let pool = MemoryPool::default();
            let play = async |sandboxes: &Vec<(u64, u64)>| {
                let (account, mut held) = (MemoryAccount::default(), Vec::new());
                for &(bytes, seconds) in sandboxes {
                    held.push(reserve(&pool, &account, bytes).await);
                    tokio::time::sleep(Duration::from_secs(seconds)).await;
                }
            };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
            let all = async { tokio::time::timeout(Duration::from_secs(999), join_all(trials.iter().map(play))).await };
            prop_assert!(runtime.block_on(all).is_ok());
            prop_assert!(pool.0.lock().by_arrival.is_empty());
        }
    }
}
