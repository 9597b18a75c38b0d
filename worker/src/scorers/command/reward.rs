//! The folder where a Harbor verifier leaves its reward and its output.

use std::time::Duration;

use evalq_core::plan::Place;
use evalq_core::trial::Scores;

use super::{MOST_BYTES, Scoring};
use crate::context::{Disposition, TrialError};
use crate::output;
use crate::sandboxes::{Command, Content, Output, Program, Sandbox};
use crate::scorers::values;

pub const FOLDER: &str = "/logs/verifier";
const OUTPUT_FILE: &str = "test-stdout.txt";
const REWARD_FILES: [&str; 2] = ["reward.json", "reward.txt"];
/// Of the output, and of all the files together that were in the folder before.
const MOST_READ: usize = 64 << 20;
const PREPARE_TIMEOUT: Duration = Duration::from_secs(600);

impl Scoring<'_> {
    /// Gives the command a folder with no reward in it, and says where that is. It is closed to the processes that the
    /// agent left behind, unless the verifier needs it open.
    pub(super) async fn reward_folder(&self, sandbox: &Sandbox, command: &mut Command) -> Result<String, TrialError> {
        let Some(verifier) = &self.spec.harbor else { return Ok(sandbox.make_output_folder(command, FOLDER).await?) };
        let earlier = earlier_files(sandbox, verifier.prepare.as_deref().unwrap_or_default()).await?;
        let folder = if verifier.changes_user {
            sandbox.put(None, FOLDER, Content::WorldWritableFolder).await?;
            FOLDER.to_owned()
        } else {
            sandbox.make_output_folder(command, FOLDER).await?
        };
        for (name, content) in earlier {
            let path = format!("{folder}/{name}");
            sandbox.put_as(self.spec.user.as_deref(), None, &path, Content::Bytes(content.into())).await?;
        }
        Ok(folder)
    }

    /// The agent's sandbox outlives a step's verifier, whose output may hold the expected answers or its secrets. Neither
    /// the next step's agent nor the trial's stored files may have it.
    pub(super) async fn clear_after_step(&self, sandbox: &Sandbox, command: &Command) -> Result<(), TrialError> {
        if self.spec.harbor.is_none() || self.spec.place != Place::Live || !self.has_steps() {
            return Ok(());
        }
        let private = command.private_folder.iter().filter_map(|(_, folder)| folder.to_str());
        for folder in private.chain([FOLDER]) {
            match sandbox.put(None, folder, Content::WorldWritableFolder).await.map_err(TrialError::from) {
                Err(error) if error.disposition() == Disposition::Retry => return Err(error),
                // The agent has broken the sandbox, and the step's reward stands.
                _ => {}
            }
        }
        Ok(())
    }

    /// A Harbor verifier prints to a file, which some read back.
    pub(super) async fn with_output(
        &self,
        sandbox: &Sandbox,
        folder: &str,
        mut done: Output,
    ) -> Result<Output, TrialError> {
        if self.spec.harbor.is_some()
            && let Some(printed) = sandbox.read(None, &format!("{folder}/{OUTPUT_FILE}"), MOST_READ).await?
        {
            let printed = sandbox.secrets.hide(&printed);
            done.stdout.head = printed[printed.len().saturating_sub(MOST_BYTES)..].to_vec();
        }
        Ok(done)
    }

    /// The inner error says why there is no score.
    pub(super) async fn reward(&self, sandbox: &Sandbox, folder: &str) -> Result<Result<Scores, String>, TrialError> {
        let read =
            async |file| sandbox.read(self.spec.service.as_deref(), &format!("{folder}/{file}"), MOST_BYTES).await;
        let [json, text] = REWARD_FILES;
        let scores = values::reward(self.name, read(json).await?.as_deref(), read(text).await?.as_deref());
        Ok(scores.and_then(|scores| match scores.iter().find(|(_, score)| score.value.is_none()) {
            Some((name, _)) if self.spec.harbor.is_some() => Err(format!("`{name}` in reward.json is not a number")),
            _ => Ok(scores),
        }))
    }
}

/// Runs `prepare`, and reads the regular files in the folder. The agent may have broken `find`, so nothing that it
/// lists is trusted, and a file that cannot be had is left out.
async fn earlier_files(sandbox: &Sandbox, prepare: &str) -> Result<Vec<(String, Vec<u8>)>, TrialError> {
    let list = Program::Shell(format!("( {prepare}\n:) >&2; cd {FOLDER} && find . -type f -print0"));
    let list = Command { user: Some("0".into()), timeout: PREPARE_TIMEOUT, ..Command::new(list) };
    let names = output::text(&sandbox.exec(Command { max_output: MOST_BYTES, ..list }).await?.stdout);
    let (mut files, mut room) = (Vec::new(), MOST_READ);
    for name in names.split('\0').filter_map(|name| name.strip_prefix("./")) {
        let is_plain = name.split('/').all(|part| !matches!(part, "" | "." | ".."));
        let top = name.split('/').next().unwrap_or(name);
        if !is_plain || top == OUTPUT_FILE || REWARD_FILES.contains(&top) {
            continue;
        }
        let content = sandbox.read(None, &format!("{FOLDER}/{name}"), room + 1).await?;
        if let Some(content) = content.filter(|content| content.len() <= room) {
            room -= content.len();
            files.push((name.to_owned(), content));
        }
    }
    Ok(files)
}
