//! The folder where a Harbor verifier leaves its reward.

use evalq_core::trial::Scores;

use crate::context::TrialError;
use crate::sandboxes::{Command, Sandbox};
use crate::scorers::values;

const FOLDER: &str = "/logs/verifier";
const MOST_BYTES: usize = 1 << 20;

pub struct RewardFolder<'a> {
    sandbox: &'a Sandbox,
    service: Option<String>,
    path: String,
}

impl<'a> RewardFolder<'a> {
    /// Empty, and closed to the processes that the agent left behind.
    pub async fn give_to(verifier: &mut Command, sandbox: &'a Sandbox) -> Result<Self, TrialError> {
        Ok(Self { sandbox, service: verifier.service.clone(), path: sandbox.give_folder(verifier, FOLDER).await? })
    }

    /// The inner error says why there is no score.
    pub async fn scores(&self, name: &str) -> Result<Result<Scores, String>, TrialError> {
        self.scores_in(&self.path, name).await
    }

    /// What is in an open folder that somebody has put in place of the closed one.
    pub async fn open_scores(&self, name: &str) -> Result<Option<Scores>, TrialError> {
        Ok(self.scores_in(FOLDER, name).await?.ok())
    }

    async fn scores_in(&self, folder: &str, name: &str) -> Result<Result<Scores, String>, TrialError> {
        let read =
            async |file| self.sandbox.read(self.service.as_deref(), &format!("{folder}/{file}"), MOST_BYTES).await;
        Ok(values::reward(name, read("reward.json").await?.as_deref(), read("reward.txt").await?.as_deref()))
    }
}
