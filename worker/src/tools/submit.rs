//! `submit`, which ends the trial, and may take the answer.

use evalq_core::exact_json::ExactJson;
use evalq_core::plan::SUBMIT;
use evalq_core::transcript::ToolKind;
use evalq_core::words::plain;
use serde_json::json;

use crate::context::TrialContext;

pub fn definition(takes_answer: bool) -> ToolKind {
    let (description, schema) = if takes_answer {
        let answer = json!({"type": "string", "description": "The final answer, and nothing else."});
        let schema = json!({"type": "object", "properties": {"answer": answer}, "required": ["answer"]});
        ("Ends the task with your final answer.", schema)
    } else {
        let description = "Ends the task. It takes no arguments: give any final answer as text before you call it.";
        (description, json!({"type": "object", "properties": {}}))
    };
    ToolKind::Function { description: description.into(), schema }
}

/// The answer in these arguments, if that is the output. An error tells the model why its answer would be lost.
pub fn answer_in(arguments: &ExactJson, trial: &TrialContext) -> Result<Option<String>, &'static str> {
    let ExactJson::Map(arguments) = arguments else { return Ok(None) };
    let text = |answer: &ExactJson| answer.as_scalar().map_or_else(|| answer.to_string(), Into::into);
    let answer = arguments.get("answer").filter(|answer| !answer.rounded().is_null());
    if trial.plan().submit_takes_answer() {
        return answer.map(text).map(Some).ok_or("`submit` needs your final answer in `answer`");
    }
    let state = trial.state();
    let mut values = arguments.values().map(|value| plain(&value.rounded()));
    if !values.any(|value| !value.trim().is_empty() && value.trim() != state.output.trim()) {
        return Ok(None);
    }
    if !state.messages.iter().filter_map(|message| message.as_tool_result()).any(|result| result.name == SUBMIT) {
        return Err("`submit` takes no arguments: give your answer as text, and then call it with none");
    }
    // The model has been told, and may still give its answer nowhere else.
    let said_nothing = trial.log.replies().next().is_some_and(|(_, reply)| reply.content.trim().is_empty());
    Ok(answer.or(arguments.values().next().filter(|_| arguments.len() == 1)).filter(|_| said_nothing).map(text))
}
