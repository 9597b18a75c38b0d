//! Keeps a short window of ready trials on each lane's queue, taken from the lane's runs in turn.
//!
//! Nothing about this is stored. Whenever the window may be wrong, because a run came or went or a pending trial was
//! passed over, the queue is emptied and filled again from the start. That one step gives a new run its place at the
//! front, and brings back trials that were handed back, reaped, or lost with the broker.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use anyhow::Result;
use evalq_backends::queue::Pointer;
use evalq_backends::services::Services;
use evalq_backends::store::ActiveRun;
use evalq_backends::telemetry::{metrics, spans};
use evalq_core::lane::Lane;
use evalq_core::trial::TrialNumber;
use tokio::time::Instant;
use tracing::Instrument;

pub const WINDOW: usize = 1024;
/// The time between checks for trials that were passed over.
pub const GRACE: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Dispatcher {
    windows: HashMap<Lane, Window>,
}

impl Dispatcher {
    /// Says whether any queue is moving, in which case the next pass should come soon.
    pub async fn pass(&mut self, services: &Services) -> Result<bool> {
        let mut lanes: HashMap<Lane, Vec<ActiveRun>> = HashMap::new();
        for run in services.active_runs().await? {
            lanes.entry(run.lane.clone()).or_default().push(run);
        }
        self.windows.retain(|lane, _| lanes.contains_key(lane));
        let mut moving = false;
        for (lane, runs) in lanes {
            // Taken out, so that a pass which fails half-way is followed by a fresh start.
            let mut window = match self.windows.remove(&lane) {
                Some(window)
                    if window.cursors.iter().map(|cursor| &cursor.run.id).eq(runs.iter().map(|run| &run.id)) =>
                {
                    window
                }
                _ => Window::start(services, &lane, runs.clone()).await?,
            };
            let mut depth = services.queue.depth(&lane).await?;
            if window.checked.elapsed() >= GRACE && window.has_skipped_trials(services, depth).await? {
                (window, depth) = (Window::start(services, &lane, runs).await?, 0);
            }
            moving |= std::mem::replace(&mut window.depth, depth) != depth;
            if depth <= WINDOW / 2 {
                moving |= window.fill(services, &lane, WINDOW - depth).await?;
            }
            self.windows.insert(lane, window);
        }
        Ok(moving)
    }
}

struct Window {
    cursors: Vec<Cursor>,
    /// The latest pointers published, as cursor and trial. The last `depth` of them are still on the queue.
    published: VecDeque<(usize, TrialNumber)>,
    depth: usize,
    /// Whose turn it is.
    turn: usize,
    checked: Instant,
    /// Whether the queue seemed to lack a pointer at the last check. A worker may have held it for a moment.
    was_short: bool,
}

struct Cursor {
    run: ActiveRun,
    /// Trials before this one have been published.
    next: TrialNumber,
    /// Trials before this one had left the queue at the last check.
    gone: TrialNumber,
    /// It had no more pending trials when last asked, and is not asked again before the next check.
    exhausted: bool,
}

impl Window {
    async fn start(services: &Services, lane: &Lane, runs: Vec<ActiveRun>) -> Result<Self> {
        services.queue.purge(lane).await?;
        let cursors = runs.into_iter().map(|run| Cursor { run, next: 0, gone: 0, exhausted: false }).collect();
        Ok(Self { cursors, published: VecDeque::new(), depth: 0, turn: 0, checked: Instant::now(), was_short: false })
    }

    async fn has_skipped_trials(&mut self, services: &Services, depth: usize) -> Result<bool> {
        let mut first_queued: Vec<_> = self.cursors.iter().map(|cursor| cursor.next).collect();
        for &(cursor, trial) in self.published.iter().rev().take(depth) {
            first_queued[cursor] = trial;
        }
        let mut has_earlier_pending = false;
        for (cursor, first_queued) in self.cursors.iter_mut().zip(first_queued) {
            let gone = std::mem::replace(&mut cursor.gone, first_queued).min(first_queued);
            cursor.exhausted = false;
            if gone > 0 && !has_earlier_pending {
                has_earlier_pending =
                    services.store.pending(&cursor.run.id, 0, 1).await?.first().is_some_and(|&trial| trial < gone);
            }
        }
        // Workers give pointers back and so take them out of order. An earlier one may still be on the queue, unless the
        // queue holds fewer than it should.
        let is_short = has_earlier_pending && self.published_and_pending(services).await? > depth;
        self.checked = Instant::now();
        Ok(std::mem::replace(&mut self.was_short, is_short) && is_short)
    }

    async fn published_and_pending(&self, services: &Services) -> Result<usize> {
        let mut count = 0;
        for cursor in &self.cursors {
            count += services.store.count_pending(&cursor.run.id, cursor.next).await?;
        }
        Ok(count)
    }

    /// Publishes about `room` pointers, an equal share from each run that has any. Says whether there were any.
    async fn fill(&mut self, services: &Services, lane: &Lane, room: usize) -> Result<bool> {
        let count = self.cursors.len();
        let waiting = (0..count).map(|step| (self.turn + step) % count).filter(|&at| !self.cursors[at].exhausted);
        let waiting: Vec<_> = waiting.take(room).collect();
        let share = room.div_ceil(waiting.len().max(1));
        let mut picked = Vec::new();
        for at in waiting {
            let cursor = &mut self.cursors[at];
            let trials = services.store.pending(&cursor.run.id, cursor.next, share).await?;
            cursor.exhausted = trials.len() < share;
            cursor.next = trials.last().map_or(cursor.next, |last| last + 1);
            picked.extend(trials.into_iter().enumerate().map(|(rank, trial)| (rank, at, trial)));
            self.turn = at + 1;
        }
        if picked.is_empty() {
            return Ok(false);
        }
        picked.sort_by_key(|&(rank, ..)| rank);

        let pointer = |&(_, at, trial): &(usize, usize, TrialNumber)| {
            let ActiveRun { id, traceparent, .. } = &self.cursors[at].run;
            Pointer { run: id.clone(), trial, traceparent: traceparent.clone() }
        };
        let (pointers, system) = (Vec::from_iter(picked.iter().map(pointer)), services.queue.system());
        services.queue.publish(lane, &pointers).instrument(spans::send(system, lane.as_str(), pointers.len())).await?;
        metrics::messages_sent(system, lane.as_str(), pointers.len() as u64);
        self.published.extend(picked.into_iter().map(|(_, at, trial)| (at, trial)));
        self.published.drain(..self.published.len().saturating_sub(2 * WINDOW));
        Ok(true)
    }
}
