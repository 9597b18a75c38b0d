//! Finds the trial that kills its workers, without slowing the others much.
//!
//! All trials running at two deaths are suspects. Only some of them run at once, so each further death leaves fewer,
//! until one runs alone and can be blamed.

use std::sync::Arc;
use std::time::Duration;

use evalq_backends::store::SUSPICIOUS_DEATHS;
use tokio::sync::{
    Mutex, OwnedMutexGuard, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, OwnedSemaphorePermit, RwLock, Semaphore,
};
use tokio::time::timeout;

/// How long a suspect waits behind others before it is left to another worker.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// So few suspects each run alone.
const FEW: usize = 4;
/// A suspect in a group of n takes an n-th of these.
const UNITS: usize = 1 << 24;

/// How many may run at once, of the `suspects` that were running at `deaths` deaths or more.
pub fn group_size(suspects: usize, deaths: u32) -> usize {
    match suspects {
        ..=FEW => 1,
        // Two lost machines are mostly chance, and half of them keeps half the pace.
        _ if deaths <= SUSPICIOUS_DEATHS => suspects.div_ceil(2),
        _ => suspects.div_ceil(8),
    }
}

pub struct Quarantine {
    /// Trials share it, and one that runs alone holds it by itself.
    worker: Arc<RwLock<()>>,
    /// Held by the suspect whose turn it is to be alone.
    next_alone: Arc<Mutex<()>>,
    group: Arc<Semaphore>,
}

/// Lets a trial run, beside others or alone. It is held for as long as the trial runs.
pub enum Pass {
    Shared { _worker: OwnedRwLockReadGuard<()>, _group: Option<OwnedSemaphorePermit> },
    Alone { _worker: OwnedRwLockWriteGuard<()>, _next: OwnedMutexGuard<()> },
}

impl Pass {
    /// That of a trial which is no suspect.
    pub fn cleared(self) -> Self {
        match self {
            Self::Shared { _worker, .. } => Self::Shared { _worker, _group: None },
            Self::Alone { _worker, .. } => Self::Shared { _worker: _worker.downgrade(), _group: None },
        }
    }
}

impl Quarantine {
    pub fn new() -> Self {
        Self { worker: Arc::default(), next_alone: Arc::default(), group: Arc::new(Semaphore::new(UNITS)) }
    }

    /// For a trial that is no suspect. `None` if another worker can run it sooner than a suspect here will end.
    pub fn pass(&self) -> Option<Pass> {
        Some(Pass::Shared { _worker: self.worker.clone().try_read_owned().ok()?, _group: None })
    }

    /// `None` if its turn does not come soon.
    pub async fn enter(&self, group_size: usize) -> Option<Pass> {
        if group_size > 1 {
            let part = self.group.clone().acquire_many_owned((UNITS / group_size) as u32);
            let _group = Some(timeout(LONGEST_WAIT, part).await.ok()?.ok()?);
            return Some(Pass::Shared { _worker: self.worker.clone().try_read_owned().ok()?, _group });
        }
        let _next = timeout(LONGEST_WAIT, self.next_alone.clone().lock_owned()).await.ok()?;
        Some(Pass::Alone { _worker: self.worker.clone().write_owned().await, _next })
    }

    /// Waits behind every claimed suspect that is to run alone.
    pub async fn until_open(&self) {
        drop(self.next_alone.lock().await);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_killer_among_many_is_alone_after_a_few_deaths() {
        let deaths_before_alone = |mut suspects| {
            (SUSPICIOUS_DEATHS..).find(|&deaths| {
                suspects = group_size(suspects, deaths);
                suspects == 1
            })
        };
        assert_eq!([1, 4, 128, 2000].map(deaths_before_alone), [2, 2, 4, 6].map(Some));
    }

    #[tokio::test(start_paused = true)]
    async fn a_group_runs_beside_other_trials_and_one_alone_beside_none() {
        let quarantine = Quarantine::new();
        let group = [quarantine.enter(2).await.unwrap(), quarantine.enter(2).await.unwrap()];
        assert!(quarantine.enter(2).await.is_none() && quarantine.pass().is_some());
        let mut alone = Box::pin(quarantine.enter(1));
        assert!((&mut alone).now_or_never().is_none());
        drop(group);
        let alone = alone.await.unwrap();
        assert!(quarantine.pass().is_none() && quarantine.until_open().now_or_never().is_none());
        let _cleared = alone.cleared();
        assert!(quarantine.pass().is_some() && quarantine.until_open().now_or_never().is_some());
    }
}
