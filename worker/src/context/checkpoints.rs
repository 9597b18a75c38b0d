//! Saving a trial so that another worker can go on with it. A checkpoint is exact or is not taken.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use evalq_backends::store::{LogPiece, StoreError};
use evalq_backends::telemetry::spans;
use evalq_core::checkpoint::{Checkpoint, Files};
use evalq_core::trial::Outcome;
use tokio::time::Instant;
use tracing::Instrument;

use super::log::EventLog;
use super::{TrialContext, TrialError};

/// Checkpoints of a large workspace are spaced out to this many times their own length.
const SPACING: u32 = 10;

pub struct Checkpoints {
    /// The last one that the database has.
    pub stored: Checkpoint,
    /// A later one, which goes with the next write.
    pub staged: Option<Checkpoint>,
    /// A tool call has not come to its end, so the sandbox is ahead of the log.
    pub mid_call: bool,
    /// How many events readers can see.
    shown: AtomicUsize,
    interval: Duration,
    due: Instant,
}

impl Checkpoints {
    pub fn new(stored: Checkpoint, interval: Duration) -> Self {
        Self {
            shown: stored.events.into(),
            stored,
            staged: None,
            mid_call: false,
            interval,
            due: Instant::now() + interval,
        }
    }

    /// The events that the database lacks: all of them if the trial ends, and else those of the staged checkpoint.
    pub fn unsaved(&self, log: &EventLog, trial_ends: bool) -> Result<LogPiece, StoreError> {
        // The stored log of a rescored trial goes on with the other run's judges.
        if trial_ends && self.stored.ended_by.is_some() && log.len() == self.stored.events {
            return Ok(LogPiece::end_at(log.len()));
        }
        log.piece(
            self.stored.events,
            if trial_ends { log.len() } else { self.staged.as_ref().unwrap_or(&self.stored).events },
        )
    }
}

impl TrialContext {
    /// The trial as it stands, with these files.
    pub(crate) fn checkpoint(&self, files: Files) -> Checkpoint {
        let Outcome { usage, seconds, waited, .. } = self.outcome_so_far();
        Checkpoint { events: self.log.len(), usage, seconds, waited, files, ..Checkpoint::default() }
    }

    /// Comes before a wait in the middle of the model's part. A trial of one turn has nothing to show.
    pub(crate) fn show_progress(&self) {
        let start = self.checkpoints.shown.load(Ordering::Relaxed);
        let events = self.log.events_from(start);
        if !events.is_empty() {
            self.checkpoints.shown.store(start + events.len(), Ordering::Relaxed);
            self.runtime.show(start, events);
        }
    }

    /// For a solver that can go on from the log and the files alone.
    pub(crate) async fn checkpoint_if_due(&mut self) -> Result<(), TrialError> {
        let began = Instant::now();
        if began >= self.checkpoints.due {
            let staged = self.stage_if_exact().await?;
            if staged {
                self.clock.pause_for(self.save_staged()).await?;
                self.checkpoints.stored = self.checkpoints.staged.take().unwrap_or_default();
            }
            // Held up by a background process, it is tried again at the next turn. That check costs next to nothing.
            let interval = if staged { self.checkpoints.interval } else { Duration::ZERO };
            self.checkpoints.due = Instant::now() + interval.max(began.elapsed() * SPACING);
        }
        Ok(())
    }

    /// Keeps the turns since the last checkpoint, if they can be kept, when such a solver stops short.
    pub(crate) async fn stage_progress(&mut self) {
        if self.turns() > 0
            && self.log.len() > self.checkpoints.stored.events
            && let Err(error) = self.stage_if_exact().await
        {
            tracing::warn!(sample = ?self.state().sample_id, "no checkpoint could be taken: {error}");
        }
    }

    /// Leaves the checkpoint staged. The next write repeats it, to the same effect.
    pub(crate) async fn save_staged(&self) -> Result<(), TrialError> {
        match &self.checkpoints.staged {
            Some(staged) => self.runtime.save(staged, self.checkpoints.unsaved(&self.log, false)?).await,
            None => Ok(()),
        }
    }

    /// Stages a checkpoint in the middle of the model's part, if the log and the files hold all of its state.
    async fn stage_if_exact(&mut self) -> Result<bool, TrialError> {
        if self.checkpoints.mid_call {
            return Ok(false);
        }
        let Some(files) = self.clock.pause_for(self.exact_files()).instrument(spans::checkpoint()).await? else {
            return Ok(false);
        };
        self.checkpoints.staged = Some(self.checkpoint(files));
        Ok(true)
    }

    /// Stores the files if they are all of the sandbox's state, and else notes on the run why they are not.
    async fn exact_files(&self) -> Result<Option<Files>, TrialError> {
        let why = if let Some(sandbox) = self.workspace.started()
            && sandbox.has_background().await?
        {
            "a background process or a service was running"
        } else {
            match self.workspace.store_files(&*self.runtime).await? {
                files @ (Files::Untouched | Files::Saved { whole: true, .. }) => return Ok(Some(files)),
                Files::Saved { .. } => "its files were changing, or their paths were too long or deep",
                Files::Broken(_) | Files::Dropped(_) => {
                    "its files could not be read, or were over the sandbox's `disk`"
                }
            }
        };
        let note = format!("a trial got no checkpoint because {why}; if it is interrupted, it repeats those turns");
        self.runtime.note(&note).await.map(|()| None)
    }
}
