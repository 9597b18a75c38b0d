//! `run_scorer`: the agent scores itself in the middle of a trial, a limited number of times.

use std::sync::Arc;

use async_trait::async_trait;
use evalq_backends::telemetry::metrics;
use evalq_core::plan::{OfferedScorer, Plan, ScorerOffer, Template};
use evalq_core::sample::TaskState;
use evalq_core::transcript::{InterimScore, ToolKind, ToolResult};
use evalq_core::trial::Score;
use evalq_core::words::shortened;
use evalq_evalfile::template::{Context, Templates};
use serde_json::json;

use super::{Call, DeferredTool, Tool, answer, mistake};
use crate::context::{Disposition, TrialError, single};
use crate::sandboxes::DEFAULT_MAX_OUTPUT;

pub struct RunScorerBlueprint {
    pub offer: ScorerOffer,
    pub introduction: Option<Template>,
    pub plan: Arc<Plan>,
    pub templates: Arc<Templates>,
}

impl DeferredTool for RunScorerBlueprint {
    fn build(&self, state: &TaskState) -> Result<Option<Box<dyn Tool>>, String> {
        let context = Context::new(state);
        let render = |template: &str| self.templates.render(template, &context).map_err(|error| error.to_string());
        let offered = self.offer.among(self.plan.task(&state.sample_id).scorers);
        let introduction = "Scores your work as it stands now. This does not end the task.";
        let mut description = self.introduction.as_deref().map_or(Ok(introduction.into()), render)? + "\nScorers:";
        for OfferedScorer { name, description: about, max_calls, .. } in &offered {
            let limit = max_calls.map_or("no limit on calls".into(), |limit| format!("at most {limit} calls"));
            let about = about.as_deref().map(render).transpose()?.map(|about| format!(": {about}")).unwrap_or_default();
            description += &format!("\n- {name} ({limit}){about}");
        }
        let max_output = self.offer.max_output.unwrap_or(DEFAULT_MAX_OUTPUT);
        Ok(Some(Box::new(RunScorer { offered, description, max_output })))
    }
}

struct RunScorer {
    offered: Vec<OfferedScorer>,
    description: String,
    /// Of the feedback.
    max_output: usize,
}

#[async_trait]
impl Tool for RunScorer {
    fn definition(&self) -> ToolKind {
        let names: Vec<_> = self.offered.iter().map(|scorer| &scorer.name).collect();
        let schema = json!({
            "type": "object",
            "properties": {"name": {"type": "string", "enum": names, "description": "The scorer to run."}},
            "required": ["name"],
        });
        ToolKind::Function { description: self.description.clone(), schema }
    }

    async fn call(&self, call: Call<'_>) -> Result<ToolResult, TrialError> {
        let Some(scorer) = self.offered.iter().find(|scorer| call.arguments["name"] == *scorer.name) else {
            return Ok(mistake("there is no such scorer"));
        };
        let name = &scorer.name;
        let calls_left = match scorer.max_calls {
            Some(limit) => reserve(&call, name, limit).await.map(|granted| Some(limit.saturating_sub(granted))),
            None => Some(None),
        };
        metrics::scorer_call(calls_left.is_some());
        let Some(calls_left) = calls_left else {
            return Ok(mistake(format!("the scorer `{name}` has no calls left")));
        };

        let scores = match call.trial.score(name).await {
            // Unfinished work may be what broke the scorer. To error the trial would take it out of the mean.
            Err(error) if error.disposition() == Disposition::Error => {
                single(name, Score::unscored("the scorer failed"))
            }
            scores => scores?,
        };
        if call.trial.clock.has_run_out() {
            // A scorer that was interrupted has given no verdict.
            return Ok(mistake("the trial's time ran out"));
        }
        // The scorer's own score stands for all its named values. One of those could pass for the whole verdict.
        let score = scores.get(name).or(scores.values().next()).cloned().unwrap_or_default();
        let value = if scores.len() > 1 && !scores.contains_key(name) {
            scores.iter().map(|(name, score)| (name.clone(), score.value)).collect()
        } else {
            json!(score.value)
        };
        let mut shown = json!({"name": name, "value": value, "calls_left": calls_left});
        if scorer.feedback == Some(true) {
            shown["feedback"] = score.explanation.map(|text| shortened(text, self.max_output, 0)).into();
        }
        let interim = InterimScore { scorer: name.clone(), value: value.as_f64(), reservation: call.place() };
        Ok(ToolResult { interim: Some(interim), ..answer(shown.to_string()) })
    }
}

async fn reserve(call: &Call<'_>, scorer: &str, limit: u32) -> Option<u32> {
    let trial = call.trial;
    let granted = trial.state().messages.iter().filter_map(|message| message.as_tool_result()?.interim.as_ref());
    let earlier: Vec<_> =
        granted.filter(|score| score.scorer == scorer).map(|score| score.reservation.as_str()).collect();
    trial
        .wait_for("the count of scorer calls", trial.runtime.reserve_call(scorer, &call.place(), limit, &earlier))
        .await
}
