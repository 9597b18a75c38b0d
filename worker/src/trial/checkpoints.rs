//! Saving a trial so that another worker can go on with it. A checkpoint is exact or is not taken.

use std::time::Duration;

use evalq_shared::store::{self, Change, Checkpoint, Files, Write};
use evalq_shared::telemetry::spans;
use evalq_shared::trial::{EndedBy, Outcome, Scores};
use indexmap::IndexMap;
use tokio::time::Instant;
use tracing::Instrument;

use super::Trial;
use crate::Setback;

const INTERVAL: Duration = Duration::from_secs(30);
/// Checkpoints of a large workspace are spaced out to this many times their own length.
const SPACING: u32 = 10;

pub struct Progress {
    /// The last checkpoint that the database has.
    stored: Checkpoint,
    /// A later one, which goes with the next write.
    staged: Option<Checkpoint>,
    due: Instant,
    pub mid_call: bool,
}

impl Progress {
    pub fn new(stored: Checkpoint) -> Self {
        Self { stored, staged: None, due: Instant::now() + INTERVAL, mid_call: false }
    }

    pub fn ended_by(&self) -> Option<EndedBy> {
        self.stored.ended_by
    }

    pub fn stored_messages(&self) -> usize {
        self.stored.messages
    }

    pub fn has_files(&self) -> bool {
        self.staged.as_ref().unwrap_or(&self.stored).files != Files::Untouched
    }

    pub fn scored(&self) -> &IndexMap<String, Scores> {
        &self.stored.scored
    }
}

impl Trial {
    pub(super) fn stage(&mut self, files: Files, ended_by: Option<EndedBy>, scored: IndexMap<String, Scores>) {
        let (messages, seconds) = (self.state.messages.len(), self.clock.elapsed().as_secs_f64());
        self.progress.staged =
            Some(Checkpoint { messages, usage: self.usage, seconds, waited: self.waited(), files, ended_by, scored });
    }

    /// Stages a checkpoint in the middle of the model's part, if the transcript and files hold all of its state.
    async fn stage_if_exact(&mut self) -> Result<bool, Setback> {
        let save = async {
            let has_services = !self.task().sandbox.services.is_empty();
            if self.progress.mid_call {
                return Ok(None);
            }
            if let Some(sandbox) = self.workspace.started()
                && (has_services || sandbox.has_background().await?)
            {
                return Ok(None);
            }
            self.store_files().await.map(Some)
        };
        let files = self.clock.excusing(save).instrument(spans::checkpoint()).await?;
        let Some(files @ (Files::Untouched | Files::Saved { whole: true, .. })) = files else { return Ok(false) };
        self.stage(files, None, IndexMap::new());
        Ok(true)
    }

    pub(super) async fn checkpoint_if_due(&mut self) -> Result<(), Setback> {
        let began = Instant::now();
        if began >= self.progress.due {
            let staged = self.stage_if_exact().await?;
            if staged {
                if !self.clock.excusing(self.write(&Change::Progress)).await? {
                    return Err(Setback::Halted);
                }
                self.progress.stored = self.progress.staged.take().unwrap_or_default();
            }
            // Held up by a background process, it is tried again at the next turn. That check costs next to nothing.
            let interval = if staged { INTERVAL } else { Duration::ZERO };
            self.progress.due = Instant::now() + interval.max(began.elapsed() * SPACING);
        }
        Ok(())
    }

    /// Keeps the turns since the last checkpoint, if they can be kept, when an attempt stops short.
    pub(super) async fn salvage(&mut self) {
        if self.turns > 0 && self.state.messages.len() > self.progress.stored.messages {
            let _ = self.stage_if_exact().await;
        }
    }

    /// Writes the staged checkpoint without taking it off the stage. The next write repeats it, to the same effect.
    pub(super) async fn write_staged_early(&self) {
        if self.progress.staged.is_some() {
            let _ = self.write(&Change::Progress).await;
        }
    }

    /// Writes a change with the staged checkpoint, and says whether the lease still held. The history gets the messages
    /// that the checkpoint covers, or all of them if the trial ends.
    pub(crate) async fn write(&self, change: &Change) -> store::Result<bool> {
        let Progress { stored, staged, .. } = &self.progress;
        let end = match (change, staged) {
            (Change::Finish(_), _) => self.state.messages.len(),
            (_, Some(staged)) => staged.messages,
            (_, None) => stored.messages,
        };
        let messages = self.state.messages.get(stored.messages..end).unwrap_or_default();
        let write = Write::new(self.lease, change, staged.as_ref(), stored.messages, messages)?;
        self.host.ledger.write(&self.run.id, write).await
    }

    /// The last resort, when the database refuses the trial's own content.
    pub(crate) async fn write_only_error(&self, why: String) -> bool {
        tracing::error!(run = %self.run.id, "{why}");
        let change = Change::Finish(Outcome { error: Some(why), ..Outcome::default() });
        let write =
            async { self.host.ledger.write(&self.run.id, Write::new(self.lease, &change, None, 0, &[])?).await };
        write.await.unwrap_or(false)
    }
}
