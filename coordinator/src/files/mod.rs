//! A trial's files: what the agent changed, and its scorers' logs, as a listing or a tar.

mod archive;
pub mod changes;
mod index;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use evalq_backends::store::{Fact, Owner, RunRow};
use evalq_core::blocking::blocking;
use evalq_core::checkpoint::{Checkpoint, Files};
use evalq_core::events::Event;
use evalq_core::files::TrialFiles;
use evalq_core::plan::SolverSpec;
use evalq_core::saved_sandbox::SavedSandbox;
use evalq_core::trial::{TrialNumber, TrialState};
use tar::{EntryType, Header};
use tempfile::TempPath;

use self::archive::Archive;
use self::index::{Action, Index};
use crate::Coordinator;
use crate::error::{Error, Result};

/// One stored archive.
struct Source {
    file: TempPath,
    /// `None` for the agent's.
    scorer: Option<String>,
    /// How many sets of logs came after it.
    age: usize,
}

impl Source {
    /// Earlier logs are put beside the last, as `/logs.1` and so on.
    fn place(&self, path: &Path) -> PathBuf {
        match path.strip_prefix("/logs") {
            Ok(inner) if self.age > 0 => Path::new(&format!("/logs.{}", self.age)).join(inner),
            _ => path.into(),
        }
    }
}

pub struct StoredFiles {
    sources: Vec<Source>,
    index: Index,
    missing: Vec<String>,
}

impl Coordinator {
    async fn checkpoint_with_files(&self, run: &RunRow, trial: TrialNumber) -> Result<(TrialState, Checkpoint)> {
        let (state, checkpoint) = self.store.checkpoint(run, trial).await?;
        if !run.keeps_files && state != TrialState::Errored && !self.store.has_files(&run.id, trial).await? {
            let why = format!("the files of run {} have passed `keep_files_days` and are gone", run.id);
            return Err(Error::Conflict(why));
        }
        Ok((state, checkpoint))
    }

    pub(crate) async fn saved_sandbox(&self, run: &RunRow, trial: TrialNumber) -> Result<SavedSandbox> {
        let (checkpoint, plan) = (self.checkpoint_with_files(run, trial).await?.1, self.store.plan(&run.id).await?);
        let sample = self.store.samples(&run.id, trial / run.epochs..trial / run.epochs + 1).await?.pop();
        let sample = sample.ok_or_else(Error::deleted)?;
        let task = plan.task(&sample.id);
        let agents_user = if let SolverSpec::Agent(agent) = task.solver { agent.user.clone() } else { None };
        Ok(SavedSandbox {
            spec: task.sandbox.clone(),
            user: agents_user.or_else(|| task.steps.last()?.user.clone()),
            epoch: plan.seen_epoch.unwrap_or((trial % run.epochs + 1) as u32),
            params: plan.params.clone(),
            files: checkpoint.files,
            is_final: checkpoint.ended_by.is_some(),
            images: self.store.facts(&run.id, Fact::Image).await?.into_iter().collect(),
            assets: self.store.facts(&run.id, Fact::Asset).await?.into_iter().collect(),
            sample,
        })
    }

    pub(crate) async fn files(&self, run: &RunRow, trial: TrialNumber) -> Result<StoredFiles> {
        let (state, checkpoint) = self.checkpoint_with_files(run, trial).await?;
        let (mut sources, mut missing) = (Vec::new(), Vec::new());
        let events = self.store.logs(&run.id, trial..trial + 1).await?.remove(&trial).unwrap_or_default();
        for event in events.into_iter().rev() {
            let Event::ScorerLogs(logs) = event else { continue };
            if !logs.whole {
                missing.push(format!("the scorer `{}` left more logs than are kept", logs.scorer));
            }
            let file = self.store.get_blob(&run.id, Owner::Logs(trial), &logs.blob).await?;
            sources.push(Source { file, scorer: Some(logs.scorer), age: sources.len() });
        }
        if checkpoint.ended_by.is_none() {
            missing.push(format!("the trial is {state}, and its files are only those of its last checkpoint, if any"));
        }
        match checkpoint.files {
            Files::Untouched => {}
            Files::Saved { blob, .. } => {
                let file = self.store.get_blob(&run.id, Owner::Trial(trial), &blob).await?;
                sources.push(Source { file, scorer: None, age: 0 });
            }
            Files::Broken(why) | Files::Dropped(why) => missing.push(why),
        }
        blocking(move || match Index::of(&sources) {
            Ok(index) => Ok(StoredFiles { sources, index, missing }),
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => Err(Error::TooLarge(error.to_string())),
            Err(error) => Err(error.into()),
        })
        .await
    }
}

impl StoredFiles {
    pub fn listing(self) -> TrialFiles {
        TrialFiles { files: self.index.files, missing: self.missing }
    }

    /// Of a mode, only whether the file is a program is kept.
    pub fn write_tar(&self, out: impl Write) -> io::Result<()> {
        let mut tar = tar::Builder::new(out);
        for (source, actions) in self.sources.iter().zip(&self.index.actions) {
            let mut archive = Archive::open(&source.file)?;
            for (path, action) in actions {
                let Some(entry) = archive.entry()? else { break };
                let mode = if entry.mode & 0o111 == 0 { 0o644 } else { 0o755 };
                let header = |kind, mode, size| tar_header(kind, mode, size, entry.modified.0);
                match action {
                    Action::Skip => {}
                    Action::Folder => {
                        tar.append_data(&mut header(EntryType::Directory, 0o755, 0), path, io::empty())?
                    }
                    Action::File(size) => {
                        tar.append_data(&mut header(EntryType::Regular, mode, *size), path, archive.content(*size))?
                    }
                    Action::Link(original) => tar.append_link(&mut header(EntryType::Link, mode, 0), path, original)?,
                }
            }
        }
        tar.into_inner()?.flush()
    }
}

/// `modified` is in seconds since 1970.
pub(crate) fn tar_header(kind: EntryType, mode: u32, size: u64, modified: i64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(modified.max(0) as u64);
    header
}
