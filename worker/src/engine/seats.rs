//! How much a worker takes on at once.

use std::num::NonZeroUsize;
use std::sync::Arc;

use evalq_shared::telemetry::metrics;
use tokio::sync::{Mutex, OwnedSemaphorePermit, RwLock, Semaphore};

/// Trials mostly wait for a model, so this does not follow the cores. A provider's 429 lowers it as needed.
const DEFAULT_CONCURRENCY: usize = 128;
const SANDBOXES_PER_CORE: usize = 8;
const MOST_SEATS: usize = 1_000_000;

pub struct Seats {
    pub concurrency: usize,
    pub sandboxes: usize,
    for_trials: Arc<Semaphore>,
    for_sandboxes: Arc<Semaphore>,
    /// Trials share it, and one that is suspected of killing workers holds it alone. Intake waits while it does.
    pub company: Arc<RwLock<()>>,
    /// Held by the suspect whose turn is next.
    pub next_suspect: Mutex<()>,
}

/// Room for one trial.
pub struct Seat {
    _trial: OwnedSemaphorePermit,
    pub sandbox: Option<OwnedSemaphorePermit>,
}

async fn acquire(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    match semaphore.clone().acquire_owned().await {
        Ok(permit) => permit,
        Err(_) => unreachable!("the semaphores are never closed"),
    }
}

impl Seats {
    pub fn new(concurrency: Option<NonZeroUsize>, sandboxes: Option<NonZeroUsize>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let sandboxes = sandboxes.map_or(cores * SANDBOXES_PER_CORE, usize::from).min(MOST_SEATS);
        let concurrency = concurrency.map_or(DEFAULT_CONCURRENCY.max(sandboxes), usize::from).min(MOST_SEATS);
        Self {
            concurrency,
            sandboxes,
            for_trials: Arc::new(Semaphore::new(concurrency)),
            for_sandboxes: Arc::new(Semaphore::new(sandboxes)),
            company: Arc::default(),
            next_suspect: Mutex::default(),
        }
    }

    pub async fn sandbox(&self) -> OwnedSemaphorePermit {
        acquire(&self.for_sandboxes).await
    }

    pub async fn wait(&self, with_sandbox: bool) -> Seat {
        drop(self.company.read().await);
        // The same order as a trial that starts its sandbox late, so the two cannot wait for each other.
        let trial = acquire(&self.for_trials).await;
        Seat { _trial: trial, sandbox: if with_sandbox { Some(self.sandbox().await) } else { None } }
    }

    pub fn free(&self, with_sandbox: bool) -> Option<Seat> {
        let trial = self.for_trials.clone().try_acquire_owned().ok()?;
        let sandbox = if with_sandbox { Some(self.for_sandboxes.clone().try_acquire_owned().ok()?) } else { None };
        Some(Seat { _trial: trial, sandbox })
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
