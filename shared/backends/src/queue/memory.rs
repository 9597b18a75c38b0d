//! The queue of the embedded engine.

use std::collections::{HashMap, VecDeque};

use async_trait::async_trait;
use evalq_core::lane::Lane;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Pointer, Queue, QueueError, Subscription};

type Waiting = watch::Sender<VecDeque<Pointer>>;

#[derive(Default)]
pub struct MemoryQueue {
    lanes: Mutex<HashMap<Lane, Waiting>>,
}

impl MemoryQueue {
    fn lane(&self, lane: &Lane) -> Waiting {
        self.lanes.lock().entry(lane.clone()).or_default().clone()
    }
}

#[async_trait]
impl Queue for MemoryQueue {
    fn system(&self) -> &'static str {
        "memory"
    }

    async fn publish(&self, lane: &Lane, pointers: &[Pointer]) -> Result<(), QueueError> {
        self.lane(lane).send_modify(|waiting| waiting.extend(pointers.iter().cloned()));
        Ok(())
    }

    async fn depth(&self, lane: &Lane) -> Result<usize, QueueError> {
        Ok(self.lane(lane).borrow().len())
    }

    async fn purge(&self, lane: &Lane) -> Result<(), QueueError> {
        self.lane(lane).send_modify(VecDeque::clear);
        Ok(())
    }

    async fn subscribe(&self, lane: &Lane, _prefetch: u16) -> Result<Box<dyn Subscription>, QueueError> {
        Ok(Box::new(MemorySubscription(self.lane(lane))))
    }
}

struct MemorySubscription(Waiting);

#[async_trait]
impl Subscription for MemorySubscription {
    async fn ready(&mut self) -> Result<(), QueueError> {
        let mut changes = self.0.subscribe();
        changes.wait_for(|waiting| !waiting.is_empty()).await.map(drop).map_err(QueueError::from)
    }

    async fn take(&mut self, most: usize) -> Result<Vec<Pointer>, QueueError> {
        let mut taken = Vec::new();
        self.0.send_modify(|waiting| taken.extend(waiting.drain(..most.min(waiting.len()))));
        Ok(taken)
    }
}
