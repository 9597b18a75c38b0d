//! Removes dropped sandboxes in the background, a bounded number at a time.

use std::sync::Arc;

use futures::future::{BoxFuture, join_all};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use crate::resources::memory::Reservation;

const REMOVALS_AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct TeardownQueue {
    tasks: TaskTracker,
    permits: Arc<Semaphore>,
}

impl TeardownQueue {
    pub fn new() -> Self {
        let tasks = TaskTracker::new();
        // A closed tracker still takes tasks. Closing only lets `wait` return whenever there are none.
        tasks.close();
        Self { tasks, permits: Arc::new(Semaphore::new(REMOVALS_AT_ONCE)) }
    }

    /// Queues behind the removals that are waiting, so that sandboxes never start faster than they end.
    pub async fn admit(&self, memory: Option<Reservation>) -> Teardown {
        drop(self.permits.acquire().await);
        Teardown {
            queue: self.clone(),
            runtime: Handle::current(),
            first: Vec::new(),
            last: Vec::new(),
            memory,
            trial: Arc::default(),
        }
    }

    pub async fn drain(&self) {
        self.tasks.wait().await;
    }
}

/// The steps that end one sandbox. They run when this is dropped, even if the sandbox is only half started.
pub struct Teardown {
    queue: TeardownQueue,
    runtime: Handle,
    first: Vec<BoxFuture<'static, ()>>,
    last: Vec<BoxFuture<'static, ()>>,
    memory: Option<Reservation>,
    trial: Arc<()>,
}

impl Teardown {
    pub fn add(&mut self, step: impl Future<Output = ()> + Send + 'static) {
        self.first.push(Box::pin(step));
    }

    pub fn finally(&mut self, step: impl Future<Output = ()> + Send + 'static) {
        self.last.push(Box::pin(step));
    }

    /// A trial holds `trial`, and so does each of its sandboxes.
    pub fn join_trial(&mut self, trial: &Arc<()>) {
        self.trial = trial.clone();
    }

    /// Whether the trial has another sandbox.
    pub fn trial_has_other_sandbox(&self) -> bool {
        Arc::strong_count(&self.trial) > 2
    }

    /// For work that must not stop halfway, and that `drain` has to wait for.
    pub fn tasks(&self) -> TaskTracker {
        self.queue.tasks.clone()
    }
}

impl Drop for Teardown {
    fn drop(&mut self) {
        let (first, last, permits) =
            (std::mem::take(&mut self.first), std::mem::take(&mut self.last), self.queue.permits.clone());
        let memory = self.memory.take().inspect(Reservation::end);
        let steps = async move {
            let _permit = permits.acquire().await;
            join_all(first).await;
            join_all(last).await;
            drop(memory);
        };
        self.queue.tasks.spawn_on(steps, &self.runtime);
    }
}
