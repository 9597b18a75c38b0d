//! Renews a worker's leases, and writes its trials' results to the database in batches.
//!
//! A batch is whatever arrived while the last one was being written, so a lone result waits for nothing. It is one
//! transaction, however many runs it has trials of, so many small runs cost about as much as one large run.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use evalq_backends::store::{self, Spend, Store, Write, with_retry};
use evalq_backends::telemetry::metrics;
use evalq_core::transcript::Usage;
use evalq_core::trial::{Lease, RunId};
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Run;

pub(super) const RENEWALS_PER_LEASE: u32 = 5;
/// How long spend may go unrecorded when no trial has anything to write.
const SPEND_DELAY: Duration = Duration::from_millis(500);
const BATCH_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct BatchWriter(Arc<Inner>);

struct Inner {
    store: Store,
    unwritten: Mutex<Unwritten>,
    arrived: Notify,
    held: Mutex<HashMap<RunId, HashMap<Lease, Held>>>,
    renewed: Mutex<Instant>,
}

#[derive(Default)]
struct Unwritten {
    entries: Vec<Entry>,
    meters: HashMap<(RunId, String), Usage>,
}

struct Entry {
    run: RunId,
    write: Write,
    done: oneshot::Sender<store::Result<bool>>,
}

struct Held {
    run: Arc<Run>,
    lost: CancellationToken,
}

/// Keeps a lease renewed until it is dropped.
pub struct LeaseGuard {
    writer: BatchWriter,
    run: RunId,
    lease: Lease,
    /// Cancelled when the database no longer knows the lease.
    pub lost: CancellationToken,
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        if let Some(leases) = self.writer.0.held.lock().get_mut(&self.run) {
            leases.remove(&self.lease);
        }
    }
}

impl BatchWriter {
    pub fn new(store: Store) -> Self {
        let (unwritten, arrived, held) = Default::default();
        Self(Arc::new(Inner { store, unwritten, arrived, held, renewed: Mutex::new(Instant::now()) }))
    }

    pub fn hold(&self, run: &Arc<Run>, lease: Lease) -> LeaseGuard {
        let lost = CancellationToken::new();
        let held = Held { run: run.clone(), lost: lost.clone() };
        self.0.held.lock().entry(run.id.clone()).or_default().insert(lease, held);
        LeaseGuard { writer: self.clone(), run: run.id.clone(), lease, lost }
    }

    pub fn holding(&self) -> IndexMap<RunId, usize> {
        let held = self.0.held.lock();
        held.iter().filter(|(_, leases)| !leases.is_empty()).map(|(run, leases)| (run.clone(), leases.len())).collect()
    }

    pub fn held_runs(&self) -> Vec<Arc<Run>> {
        let held = self.0.held.lock();
        let runs = held.values().flat_map(HashMap::values).map(|held| (Arc::as_ptr(&held.run), &held.run));
        runs.collect::<HashMap<_, _>>().into_values().cloned().collect()
    }

    /// Waits while the leases may have run out unnoticed, so that a worker that is cut off stops spending.
    pub async fn until_leases_hold(&self) {
        while self.0.renewed.lock().elapsed() > self.0.store.lease() {
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Resolves once the write is stored, with false if its lease no longer held.
    pub async fn write(&self, run: &RunId, write: Write) -> store::Result<bool> {
        self.enqueue(run, self.0.store.move_long_texts_to_blobs(run, write).await?).await
    }

    /// The same for a write whose long texts have been moved. It is stored even if the future is dropped.
    pub fn enqueue(&self, run: &RunId, write: Write) -> impl Future<Output = store::Result<bool>> {
        let (done, stored) = oneshot::channel();
        self.0.unwritten.lock().entries.push(Entry { run: run.clone(), write, done });
        self.0.arrived.notify_one();
        async { stored.await.unwrap_or(Ok(false)) }
    }

    /// The reading is stored with the next write, if not before.
    pub fn record_spend(&self, run: &RunId, meter: &str, reading: Usage) {
        self.0.unwritten.lock().meters.insert((run.clone(), meter.into()), reading);
    }

    /// Never returns. Renewing and writing take turns, because they lock the same rows.
    pub async fn run(&self) {
        loop {
            let _ = timeout(SPEND_DELAY, self.0.arrived.notified()).await;
            if self.0.renewed.lock().elapsed() > self.0.store.lease() / RENEWALS_PER_LEASE {
                self.renew().await;
            }
            self.flush().await;
        }
    }

    async fn renew(&self) {
        let leases: Vec<(RunId, Lease)> = {
            let mut held = self.0.held.lock();
            held.retain(|_, leases| !leases.is_empty());
            held.iter().flat_map(|(run, leases)| leases.keys().map(|lease| (run.clone(), *lease))).collect()
        };
        if !leases.is_empty() {
            let kept = match with_retry(|| self.0.store.renew(&leases)).await {
                Ok(kept) => kept,
                Err(error) => return tracing::error!("cannot renew leases: {error}"),
            };
            let held = self.0.held.lock();
            let lost = leases.iter().filter(|lease| !kept.contains(lease));
            lost.filter_map(|(run, lease)| held.get(run)?.get(lease)).for_each(|held| held.lost.cancel());
        }
        *self.0.renewed.lock() = Instant::now();
    }

    pub async fn flush(&self) {
        let Unwritten { mut entries, meters } = std::mem::take(&mut *self.0.unwritten.lock());
        let mut spend = Vec::from_iter(meters.into_iter().map(|((run, meter), usage)| Spend { run, meter, usage }));
        while !(entries.is_empty() && spend.is_empty()) {
            // One statement can apply only one write to a trial, so a second goes in the next batch.
            let (mut bytes, mut leases) = (0, HashSet::new());
            let fitting = entries.iter().take_while(|Entry { run, write, .. }| {
                bytes += write.size();
                bytes - write.size() < BATCH_BYTES && leases.insert((run, write.lease()))
            });
            let rest = entries.split_off(fitting.count());
            self.commit(std::mem::replace(&mut entries, rest), &std::mem::take(&mut spend)).await;
        }
    }

    /// If the batch is refused, each part is written alone, so that one bad row does not take the others with it.
    async fn commit(&self, entries: Vec<Entry>, spend: &[Spend]) {
        let store = &self.0.store;
        let writes: Vec<_> = entries.iter().map(|entry| (&entry.run, &entry.write)).collect();
        let together = with_retry(|| store.commit(&writes, spend)).await;
        if together.is_err() {
            for alone in spend.chunks(1) {
                if let Err(error) = with_retry(|| store.commit(&[], alone)).await {
                    tracing::error!("cannot record what run {} has spent: {error}", alone[0].run);
                }
            }
        }
        for Entry { run, write, done } in entries {
            let accepted = match &together {
                Ok(accepted) => Ok(accepted.contains(&(run, write.lease()))),
                Err(_) => {
                    let alone = [(&run, &write)];
                    with_retry(|| store.commit(&alone, &[])).await.map(|accepted| !accepted.is_empty())
                }
            };
            if matches!(accepted, Ok(false)) {
                metrics::stale_writes(1);
            }
            let _ = done.send(accepted);
        }
    }
}
