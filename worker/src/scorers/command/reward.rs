//! The folder where a Harbor verifier leaves its reward.

use evalq_core::trial::Scores;

use super::{MOST_BYTES, Scoring};
use crate::context::TrialError;
use crate::sandboxes::Sandbox;
use crate::scorers::values;

pub const FOLDER: &str = "/logs/verifier";

impl Scoring<'_> {
    /// The inner error says why there is no score.
    pub(super) async fn reward(&self, sandbox: &Sandbox, folder: &str) -> Result<Result<Scores, String>, TrialError> {
        let read =
            async |file| sandbox.read(self.spec.service.as_deref(), &format!("{folder}/{file}"), MOST_BYTES).await;
        Ok(values::reward(self.name, read("reward.json").await?.as_deref(), read("reward.txt").await?.as_deref()))
    }
}
