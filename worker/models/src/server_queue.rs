//! Notices that a server works through a queue, so that a request which waits in it is not taken for lost.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use evalq_backends::counters::{Queued, RateLimiter};
use evalq_core::awake;
use parking_lot::Mutex;
use tokio::time::Instant;

pub struct ServerQueue {
    model: Arc<str>,
    /// The requests ahead of this worker's may all be other workers'.
    fleet: Arc<dyn RateLimiter>,
    started: Instant,
    read_timeout: Duration,
    /// For the requests that were sent in each second, when the last reply to one of them began.
    replies: Mutex<BTreeMap<u64, awake::Instant>>,
}

impl ServerQueue {
    pub fn new(model: &str, read_timeout: Duration, fleet: Arc<dyn RateLimiter>) -> Self {
        Self { model: model.into(), fleet, started: Instant::now(), read_timeout, replies: Mutex::default() }
    }

    /// The fleet hears only of requests that wait this long, so a server with no queue costs it nothing.
    fn long_wait(&self) -> Duration {
        self.read_timeout / 4
    }

    pub fn reply_began(&self, sent: Instant) {
        self.moved_ahead_of(sent);
        let (request, period) = (Queued { waited: sent.elapsed(), is_answered: true }, self.read_timeout);
        if request.waited > self.long_wait() {
            let (fleet, model) = (self.fleet.clone(), self.model.clone());
            tokio::spawn(async move { fleet.queue_has_moved(&model, request, period).await });
        }
    }

    /// Asks the fleet about the requests ahead, for as long as this one has no reply.
    pub async fn follow(&self, sent: Instant, has_reply: impl Fn() -> bool) -> Infallible {
        loop {
            tokio::time::sleep(self.long_wait()).await;
            let request = Queued { waited: sent.elapsed(), is_answered: false };
            if !has_reply() && self.fleet.queue_has_moved(&self.model, request, self.read_timeout).await {
                self.moved_ahead_of(sent);
            }
        }
    }

    fn moved_ahead_of(&self, sent: Instant) {
        let mut replies = self.replies.lock();
        while let Some(oldest) = replies.first_entry().filter(|oldest| oldest.get().elapsed() > self.read_timeout) {
            oldest.remove();
        }
        replies.insert((sent - self.started).as_secs(), awake::Instant::now());
    }

    /// What is left of the read timeout, counted from the last reply to a request that may be ahead of this one.
    pub fn time_left(&self, sent: Instant) -> Duration {
        // Requests that are sent together arrive in any order.
        let last_ahead = (sent - self.started).as_secs() + 1;
        let silence = self.replies.lock().range(..=last_ahead).map(|(_, began)| began.elapsed()).min();
        silence.map_or(Duration::ZERO, |silence| self.read_timeout.saturating_sub(silence))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_replies_to_earlier_requests_give_more_time() {
        let alone = Arc::new(evalq_backends::counters::MemoryCounters::default());
        let (queue, first) = (ServerQueue::new("m", Duration::from_secs(10), alone), Instant::now());
        advance(Duration::from_secs(5)).await;
        let second = Instant::now();
        queue.reply_began(second);
        advance(Duration::from_secs(3)).await;
        assert_eq!([first, second].map(|sent| queue.time_left(sent).as_secs()), [0, 7]);
        queue.reply_began(first);
        assert_eq!([first, second].map(|sent| queue.time_left(sent).as_secs()), [10, 10]);
    }
}
