//! Keeps a short window of ready trials on each flow's queue, taken from the flow's runs in turn.
//!
//! Nothing about this is stored. Whenever the window may be wrong, because a run came or went or a pending trial was
//! passed over, the queue is emptied and filled again from the start. That one step gives a new run its place at the
//! front, and brings back trials that were handed back, reaped, or lost with the broker.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use evalq_backends::active_runs::{ActiveRuns, Update};
use evalq_backends::queue::Pointer;
use evalq_backends::services::Services;
use evalq_backends::store::ActiveRun;
use evalq_backends::telemetry::{metrics, spans};
use evalq_core::flow::Flow;
use evalq_core::trial::{RunId, TrialNumber};
use tokio::time::Instant;
use tracing::Instrument;

pub const WINDOW: usize = 1024;
/// The time between checks for trials that were passed over, and the least time between two fresh starts.
pub const GRACE: Duration = Duration::from_millis(400);
/// A run with no more trials left than this has them all in one turn, so that it does not wait for several rounds.
const LAST_FEW: usize = 8;

#[derive(Default)]
pub struct Dispatcher {
    active: ActiveRuns,
    windows: HashMap<Flow, Window>,
}

impl Dispatcher {
    /// Learns which runs have come, gone or changed.
    pub async fn refresh(&mut self, services: &Services) -> Result<()> {
        for Update { old, new } in self.active.refresh(services).await? {
            if let Some(old) = old.filter(|old| new.as_ref().is_none_or(|new| new.flow != old.flow))
                && let Some(window) = self.windows.get_mut(&old.flow)
            {
                window.remove(&old.id);
            }
            if let Some(new) = new {
                self.windows.entry(new.flow.clone()).or_insert_with(Window::new).update(new);
            }
        }
        self.windows.retain(|_, window| !window.cursors.is_empty());
        Ok(())
    }

    /// Says whether any queue is moving, in which case the next pass should come soon.
    pub async fn pass(&mut self, services: &Services) -> Result<bool> {
        let mut moving = false;
        for (flow, window) in &mut self.windows {
            moving |= window.pass(services, flow).await?;
        }
        Ok(moving)
    }
}

struct Window {
    cursors: HashMap<RunId, Cursor>,
    /// The latest pointers published. The last `depth` of them are still on the queue.
    published: VecDeque<(RunId, TrialNumber)>,
    depth: usize,
    /// Counts the pointers that have been published.
    turn: u64,
    /// Nothing is known of the queue: the window is new, or a pass failed half-way.
    is_unknown: bool,
    /// A run has come, and should not wait behind the queue, or one has gone that is still on it.
    is_outdated: bool,
    /// When it may next start afresh for that.
    next_start: Instant,
    checked: Instant,
    /// Whether the queue seemed to lack a pointer at the last check. A worker may have held it for a moment.
    was_short: bool,
}

struct Cursor {
    run: Arc<ActiveRun>,
    /// The turn of its last pointer that a worker has taken, and of its last that was published.
    served: u64,
    offered: u64,
    place: PublishProgress,
}

#[derive(Default)]
struct PublishProgress {
    /// Trials before this one have been published.
    next: TrialNumber,
    /// Trials before this one had left the queue at the last check.
    gone: TrialNumber,
    /// No trial before this one was pending when last asked, and the run has not changed since.
    claimed: TrialNumber,
    /// It had no more pending trials when last asked, and has not changed since.
    is_exhausted: bool,
}

impl Window {
    fn new() -> Self {
        let (cursors, published, now) = (HashMap::new(), VecDeque::new(), Instant::now());
        let (is_unknown, is_outdated, was_short) = (true, false, false);
        Self {
            cursors,
            published,
            depth: 0,
            turn: 0,
            is_unknown,
            is_outdated,
            next_start: now,
            checked: now,
            was_short,
        }
    }

    fn update(&mut self, run: Arc<ActiveRun>) {
        match self.cursors.get_mut(&run.id) {
            Some(cursor) => (cursor.run, cursor.place.claimed, cursor.place.is_exhausted) = (run, 0, false),
            None => {
                self.cursors
                    .insert(run.id.clone(), Cursor { run, served: 0, offered: 0, place: PublishProgress::default() });
                self.is_outdated = true;
            }
        }
    }

    fn remove(&mut self, run: &RunId) {
        let last_taken = self.turn.saturating_sub(self.depth as u64);
        self.is_outdated |= self.cursors.remove(run).is_some_and(|cursor| cursor.offered > last_taken);
    }

    async fn pass(&mut self, services: &Services, flow: &Flow) -> Result<bool> {
        let was_unknown = std::mem::replace(&mut self.is_unknown, true);
        let depth = services.queue.depth(flow).await?;
        let mut moving = std::mem::replace(&mut self.depth, depth) != depth;
        self.forget_taken();
        self.is_outdated &= depth > 0;
        let is_due = self.is_outdated && Instant::now() >= self.next_start;
        if is_due {
            self.next_start = Instant::now() + GRACE;
        }
        if was_unknown || is_due || (self.checked.elapsed() >= GRACE && self.has_skipped_trials(services).await?) {
            services.queue.purge(flow).await?;
            self.start_afresh();
        }
        if self.depth <= WINDOW / 2 {
            moving |= self.fill(services, flow).await?;
        }
        self.is_unknown = false;
        Ok(moving)
    }

    /// Keeps a window's worth of those that have left the queue, since a worker may give them back.
    fn forget_taken(&mut self) {
        let kept = self.published.len().min(self.depth + WINDOW);
        self.note_served(self.published.len() - kept);
    }

    /// Drops the first `count` pointers, whose runs have had their turn.
    fn note_served(&mut self, count: usize) {
        let first = self.turn + 1 - self.published.len() as u64;
        for (turn, (run, _)) in (first..).zip(self.published.drain(..count)) {
            self.cursors.entry(run).and_modify(|cursor| cursor.served = turn);
        }
    }

    /// The runs keep their order, or those at the back would never have a turn while new ones keep coming.
    fn start_afresh(&mut self) {
        self.note_served(self.published.len().saturating_sub(self.depth));
        self.published.clear();
        self.cursors
            .values_mut()
            .for_each(|cursor| (cursor.offered, cursor.place) = (cursor.served, PublishProgress::default()));
        (self.depth, self.is_outdated, self.was_short, self.checked) = (0, false, false, Instant::now());
    }

    async fn has_skipped_trials(&mut self, services: &Services) -> Result<bool> {
        let queued = self.published.iter().rev().take(self.depth);
        let first_queued = HashMap::<_, _>::from_iter(queued.map(|(run, trial)| (run, *trial)));
        let mut unsure = Vec::new();
        for (run, Cursor { place, .. }) in &mut self.cursors {
            let first_queued = first_queued.get(run).copied().unwrap_or(place.next);
            let gone = std::mem::replace(&mut place.gone, first_queued).min(first_queued);
            if gone > place.claimed {
                unsure.push((run, gone, place));
            }
        }
        let asked = Vec::from_iter(unsure.iter().map(|(run, gone, _)| (*run, *gone)));
        let mut has_earlier_pending = false;
        for (pending, (_, gone, place)) in services.store.count_pending(&asked).await?.into_iter().zip(unsure) {
            match pending {
                0 => place.claimed = gone,
                _ => has_earlier_pending = true,
            }
        }
        // Workers give pointers back and so take them out of order. An earlier one may still be on the queue, unless the
        // queue holds fewer than it should.
        let is_short = has_earlier_pending && self.published_and_pending(services).await? > self.queued_and_wanted();
        self.checked = Instant::now();
        Ok(std::mem::replace(&mut self.was_short, is_short) && is_short)
    }

    async fn published_and_pending(&self, services: &Services) -> Result<usize> {
        let unsure = self.cursors.iter().filter(|(_, cursor)| cursor.place.next > cursor.place.claimed);
        let asked = Vec::from_iter(unsure.map(|(run, cursor)| (run, cursor.place.next)));
        Ok(services.store.count_pending(&asked).await?.into_iter().sum())
    }

    fn queued_and_wanted(&self) -> usize {
        let unwanted = self.published.iter().rev().take(self.depth).filter(|(run, _)| !self.cursors.contains_key(run));
        self.depth - unwanted.count()
    }

    /// Tops the queue up with an equal share from each run, those first that have waited longest for a turn. Says
    /// whether there were any.
    async fn fill(&mut self, services: &Services, flow: &Flow) -> Result<bool> {
        let mut waiting = Vec::from_iter(self.cursors.values_mut().filter(|cursor| !cursor.place.is_exhausted));
        waiting.sort_unstable_by_key(|cursor| (cursor.offered, cursor.run.unfinished, cursor.run.created_at));
        let mut room = WINDOW - self.depth;
        let share = room.div_ceil(waiting.len().max(1));
        let is_nearly_done = |cursor: &Cursor| cursor.run.unfinished <= LAST_FEW as u64;
        let fitting = waiting.iter().take_while(|cursor| {
            let wanted = if is_nearly_done(cursor) { cursor.run.unfinished as usize } else { share };
            let left = room.saturating_sub(wanted);
            std::mem::replace(&mut room, left) > 0
        });
        waiting.truncate(fitting.count());

        let limit = share.max(LAST_FEW + 1);
        let asked = Vec::from_iter(waiting.iter().map(|cursor| (&cursor.run.id, cursor.place.next)));
        let mut picked = Vec::new();
        for (at, mut trials) in services.store.pending(&asked, limit).await?.into_iter().enumerate() {
            let (cursor, found) = (&mut *waiting[at], trials.len());
            let is_whole = is_nearly_done(cursor);
            trials.truncate(if is_whole { limit } else { share });
            cursor.place.is_exhausted = found < limit && trials.len() == found;
            cursor.place.next = trials.last().map_or(cursor.place.next, |last| last + 1);
            picked.extend(trials.into_iter().enumerate().map(|(round, n)| (if is_whole { 0 } else { round }, at, n)));
        }
        if picked.is_empty() {
            return Ok(false);
        }
        picked.sort_unstable();

        let mut pointers = Vec::with_capacity(picked.len());
        for (_, at, trial) in picked {
            self.turn += 1;
            waiting[at].offered = self.turn;
            let ActiveRun { id, traceparent, .. } = &*waiting[at].run;
            self.published.push_back((id.clone(), trial));
            pointers.push(Pointer { run: id.clone(), trial, traceparent: traceparent.clone() });
        }
        self.depth += pointers.len();
        let (system, lane) = (services.queue.system(), flow.lane().as_str());
        services.queue.publish(flow, &pointers).instrument(spans::send(system, lane, pointers.len())).await?;
        metrics::messages_sent(system, lane, pointers.len() as u64);
        Ok(true)
    }
}
