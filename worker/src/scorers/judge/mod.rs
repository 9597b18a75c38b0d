//! A second model scores a trial by a rubric. What it judges is untrusted, and may try to speak for it.

mod labels;
mod prompt;
#[cfg(test)]
mod tests;
mod verdict;

use evalq_core::events::Role;
use evalq_core::hash::short_hash;
use evalq_core::plan::{JudgeScorer, Scale, Sees};
use evalq_core::sample::TaskState;
use evalq_core::transcript::{Message, Stop};
use evalq_core::trial::Score;
use evalq_evalfile::template::Context;
use serde::Serialize;
use serde_json::{Map, Value};

pub use self::labels::Labels;
use self::verdict::Grading;
use super::values::short_answer;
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
    short_hash(keyed.unwrap_or_default())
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
    let output = (question.sees == Sees::Output).then_some(state.output.as_str());
    let read = |said: &str| grading.read(said, prompt.had_claims);
    ask(Prompt { role, model, messages: &messages, generate }, output, read, trial).await
}

/// The same for a judge with a `prompt` of its own, which goes as it is written.
pub async fn judge_as_written(
    JudgeScorer { model, system, prompt, generate, .. }: &JudgeScorer,
    labels: &Labels,
    state: &TaskState,
    trial: &TrialContext,
) -> Result<Score, TrialError> {
    let context = Context::new(state);
    let render = |text: &Option<String>| text.as_ref().map(|text| trial.render(text, &context)).transpose();
    let system = render(system)?.map(|content| Message::System { content });
    let messages = Vec::from_iter(system.into_iter().chain(render(prompt)?.map(Message::user)));
    let prompt = Prompt { role: Role::Judge, model, messages: &messages, generate };
    ask(prompt, Some(&state.output), |said| labels.read(said), trial).await
}

/// `output` is the answer that is judged, if it is one answer.
async fn ask(
    prompt: Prompt<'_>,
    output: Option<&str>,
    read: impl FnOnce(&str) -> Result<f64, &'static str>,
    trial: &TrialContext,
) -> Result<Score, TrialError> {
    let reply = match trial.ask(prompt).await {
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
        None => read(said),
    };
    let answer = output.map(|output| short_answer(output.trim())).filter(|answer| !answer.is_empty());
    Ok(match verdict {
        Ok(value) => Score { answer, ..Score::of(value).because(explanation) },
        Err(why) => Score::unscored(format!("{why}: {explanation}")),
    })
}
