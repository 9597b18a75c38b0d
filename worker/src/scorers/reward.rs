//! The folder where a Harbor verifier leaves its reward. A process that the agent left behind can write there too, so
//! the folder is then watched before and after the verifier. Only a separate sandbox rules such a writer out.

use std::time::Duration;

use evalq_shared::spec::Place;
use evalq_shared::trial::Scores;

use super::values;
use crate::Setback;
use crate::sandboxes::Sandbox;

const FOLDER: &str = "/logs/verifier";
const MOST_BYTES: usize = 1 << 20;
/// Just over the period of a loop with `sleep 1`.
const WATCH: Duration = Duration::from_millis(1200);

pub struct RewardFolder<'a> {
    sandbox: &'a Sandbox,
    service: Option<&'a str>,
    /// Whether processes of the agent's were alive when the verifier started.
    has_company: bool,
    is_planted: bool,
}

impl<'a> RewardFolder<'a> {
    pub fn new(sandbox: &'a Sandbox, service: Option<&'a str>) -> Self {
        Self { sandbox, service, has_company: false, is_planted: false }
    }

    /// Comes before the verifier.
    pub async fn clear(&mut self, place: Place) -> Result<(), Setback> {
        self.has_company = place == Place::Live && self.sandbox.has_background().await?;
        self.is_planted = self.has_company && self.fills_by_itself().await?;
        Ok(self.sandbox.reset_folder(self.service, FOLDER).await?)
    }

    /// Comes after the verifier. The inner error says why there is no score.
    pub async fn scores(&self, name: &str) -> Result<Result<Scores, String>, Setback> {
        let [json, text] = self.read().await?;
        let scores = values::reward(name, json.as_deref(), text.as_deref());
        // A planted reward.json would win over the verifier's reward.txt.
        let is_overruled = match (&scores, values::reward(name, None, text.as_deref())) {
            (Ok(winner), Ok(plain)) => winner.get(name).is_some_and(|score| Some(score) != plain.get(name)),
            _ => false,
        };
        if self.is_planted || (self.has_company && (is_overruled || self.fills_by_itself().await?)) {
            return Ok(Err("a process that the agent left behind seems to write reward files".into()));
        }
        Ok(scores)
    }

    async fn fills_by_itself(&self) -> Result<bool, Setback> {
        self.sandbox.reset_folder(self.service, FOLDER).await?;
        tokio::time::sleep(WATCH).await;
        Ok(self.read().await? != [None, None])
    }

    async fn read(&self) -> Result<[Option<Vec<u8>>; 2], Setback> {
        let read = async |file| self.sandbox.read(self.service, &format!("{FOLDER}/{file}"), MOST_BYTES).await;
        Ok([read("reward.json").await?, read("reward.txt").await?])
    }
}
