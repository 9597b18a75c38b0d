//! `replay/<anything>`: not a model, but the turns recorded in the row's `replay` column, played back in order.

use evalq_core::transcript::{Reply, ToolCall, Usage};
use serde::Deserialize;
use serde_json::Value;

use crate::error::ModelError;
use crate::request::Request;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Turn {
    say: Option<String>,
    tool: Option<String>,
    args: Option<Value>,
}

pub fn next_turn(request: &Request) -> Result<Reply, ModelError> {
    let reject =
        |why: String| ModelError::Rejected(format!("`{}` replays recorded turns, {why}", request.model).into());
    let number = request.messages.iter().filter(|message| message.is_generated()).count() + 1;

    let turns = request.row["replay"].as_array();
    let turns = turns.ok_or_else(|| {
        reject("but the row has no `replay` column with a list of them, which a CSV cell cannot be".into())
    })?;
    let turn = turns.get(number - 1);
    let turn = turn.ok_or_else(|| reject(format!("but the row has {} and this is turn {number}", turns.len())))?;
    let turn = Turn::deserialize(turn).map_err(|error| reject(format!("but turn {number} is unreadable: {error}")))?;
    if turn.tool.is_none() && (turn.say.is_none() || turn.args.is_some()) {
        return Err(reject(format!("but turn {number} is not `{{say}}`, `{{tool, args}}` or both")));
    }

    let arguments = match turn.args {
        Some(Value::String(text)) => text,
        args => args.map_or_else(|| "{}".into(), |args| args.to_string()),
    };
    let call = turn.tool.map(|name| ToolCall { id: format!("replay_{number}"), name, arguments });
    Ok(Reply {
        content: turn.say.unwrap_or_default(),
        tool_calls: call.into_iter().collect(),
        usage: Some(Usage::default()),
        seconds: Some(0.0),
        ..Reply::default()
    })
}
