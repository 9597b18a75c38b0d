//! How much a worker takes on at once.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use evalq_backends::telemetry::metrics;
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedRwLockWriteGuard, OwnedSemaphorePermit, RwLock, Semaphore};

/// Trials mostly wait for a model, so this does not follow the cores. A provider's 429 lowers it as needed.
const DEFAULT_CONCURRENCY: usize = 128;
const SANDBOXES_PER_CORE: usize = 8;
const MOST_PERMITS: usize = 1_000_000;
/// How long a suspect waits behind others before it is left to another worker.
const ISOLATION_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Permits {
    pub concurrency: usize,
    pub sandboxes: usize,
    for_trials: Arc<Semaphore>,
    for_sandboxes: Arc<Semaphore>,
    /// Trials share it, and one that is suspected of killing workers holds it alone.
    pub shared: Arc<RwLock<()>>,
    /// Held by the suspect whose turn it is. Intake waits behind every suspect in hand.
    next_suspect: Arc<Mutex<()>>,
}

/// While it is held, the worker runs no other trial.
pub type Isolation = (OwnedRwLockWriteGuard<()>, OwnedMutexGuard<()>);

/// Room for one trial.
pub struct Permit {
    _trial: OwnedSemaphorePermit,
    pub sandbox: Option<OwnedSemaphorePermit>,
}

async fn acquire(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    match semaphore.clone().acquire_owned().await {
        Ok(permit) => permit,
        Err(_) => unreachable!("the semaphores are never closed"),
    }
}

impl Permits {
    pub fn new(concurrency: Option<NonZeroUsize>, sandboxes: Option<NonZeroUsize>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let sandboxes = sandboxes.map_or(cores * SANDBOXES_PER_CORE, usize::from).min(MOST_PERMITS);
        let concurrency = concurrency.map_or(DEFAULT_CONCURRENCY.max(sandboxes), usize::from).min(MOST_PERMITS);
        Self {
            concurrency,
            sandboxes,
            for_trials: Arc::new(Semaphore::new(concurrency)),
            for_sandboxes: Arc::new(Semaphore::new(sandboxes)),
            shared: Arc::default(),
            next_suspect: Arc::default(),
        }
    }

    pub async fn sandbox(&self) -> OwnedSemaphorePermit {
        acquire(&self.for_sandboxes).await
    }

    pub async fn isolate(&self) -> Option<Isolation> {
        let turn = tokio::time::timeout(ISOLATION_TIMEOUT, self.next_suspect.clone().lock_owned()).await.ok()?;
        Some((self.shared.clone().write_owned().await, turn))
    }

    pub async fn wait(&self, with_sandbox: bool) -> Permit {
        drop(self.next_suspect.lock().await);
        // The same order as a trial that starts its sandbox late, so the two cannot wait for each other.
        let trial = acquire(&self.for_trials).await;
        Permit { _trial: trial, sandbox: if with_sandbox { Some(self.sandbox().await) } else { None } }
    }

    pub fn free(&self, with_sandbox: bool) -> Option<Permit> {
        let trial = self.for_trials.clone().try_acquire_owned().ok()?;
        let sandbox = if with_sandbox { Some(self.for_sandboxes.clone().try_acquire_owned().ok()?) } else { None };
        Some(Permit { _trial: trial, sandbox })
    }

    pub fn report_load(&self) {
        let running = self.concurrency - self.for_trials.available_permits();
        metrics::worker_load(
            running,
            self.concurrency,
            self.sandboxes - self.for_sandboxes.available_permits(),
            self.sandboxes,
        );
    }
}
