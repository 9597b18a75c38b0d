//! A second model scores a trial by a rubric. What it judges is untrusted, and may try to speak for it.

mod prompt;
#[cfg(test)]
mod tests;
mod verdict;

use evalq_core::events::Role;
use evalq_core::plan::{Scale, Sees};
use evalq_core::sample::TaskState;
use evalq_core::transcript::Stop;
use evalq_core::trial::Score;
use serde::Serialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use self::verdict::Grading;
use super::values::shortened;
use crate::context::{Prompt, TrialContext, TrialError};
use crate::models::ModelError;

/// The end of a longer reply is kept, since the verdict is there.
const MAX_EXPLANATION_BYTES: usize = 16 << 10;

/// Sets the judged text apart. The judged model cannot know it, so it cannot end its section or pose as another.
/// It is a keyed hash and not random, so that a request repeats and its reply can be reused.
fn marker(question: &Question, state: &TaskState, trial: &TrialContext, material: &impl Serialize) -> String {
    // A judge may quote its marker in feedback to the model. The model never sees what the monitor says, so there one
    // marker serves a whole trial, and each request extends the last.
    let material = (question.role != Role::Monitor).then_some(material);
    let keyed = serde_json::to_vec(&(trial.runtime.secret(), question.role, &state.sample_id, material));
    hex::encode(&Sha256::digest(keyed.unwrap_or_default())[..8])
}

#[derive(Clone, Copy, Debug)]
pub struct Question<'a> {
    pub role: Role,
    pub model: &'a str,
    /// Already rendered.
    pub rubric: &'a str,
    pub scale: Option<Scale>,
    pub sees: Sees,
    pub generate: &'a Map<String, Value>,
}

/// Unscored when the judge gives no one readable verdict. An error is the provider's, and says nothing of the trial.
pub async fn judge(question: Question<'_>, state: &TaskState, trial: &TrialContext) -> Result<Score, TrialError> {
    let grading = Grading::new(question.scale, question.rubric);
    let prompt = prompt::write(&question, grading, state, trial);
    let messages = [prompt.message];
    let Question { role, model, generate, .. } = question;
    let reply = match trial.ask(Prompt { role, model, messages: &messages, generate }).await {
        Err(TrialError::Model(error @ (ModelError::ContextFull(_) | ModelError::Refusal(_)))) => {
            return Ok(Score::unscored(format!("the judge gave no verdict: {error}")));
        }
        outcome => outcome?,
    };
    let said = reply.content.trim();
    let explanation = &said[said.ceil_char_boundary(said.len().saturating_sub(MAX_EXPLANATION_BYTES))..];
    // `GRADE: 1` may be what is left of `GRADE: 100`.
    let verdict = match reply.stop {
        Some(Stop::Length) => Err("the judge was cut off; raise its `generate.max_tokens`"),
        Some(_) => Err("the judge refused, or did not finish"),
        None => grading.read(said, prompt.had_claims),
    };
    let answer =
        Some(shortened(state.output.trim())).filter(|answer| question.sees == Sees::Output && !answer.is_empty());
    Ok(match verdict {
        Ok(value) => Score { answer, ..Score::of(value).because(explanation) },
        Err(why) => Score::unscored(format!("{why}: {explanation}")),
    })
}
