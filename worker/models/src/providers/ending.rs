//! What a server's word for the end of a reply means. Gateways pass on each other's, so one table serves every API.

use evalq_core::transcript::Stop;
use evalq_core::words::plain;
use serde_json::Value;

use crate::error::{ErrorKind, RequestError};

/// `Ok(None)` for a finished reply. Any word that is not known is an error, since the reply may be incomplete.
pub fn read(reason: &str) -> Result<Option<Stop>, RequestError> {
    known(reason).unwrap_or_else(|| Err(RequestError::invalid(format!("the reply has the unknown ending `{reason}`"))))
}

/// The same for a field that may be missing, or be no word at all.
pub fn read_field(reason: &Value) -> Result<Option<Stop>, RequestError> {
    if reason.is_null() { Ok(None) } else { read(&plain(reason)) }
}

/// `None` for a word that is not known.
pub fn known(reason: &str) -> Option<Result<Option<Stop>, RequestError>> {
    let ended = || format!("the reply ended with `{reason}`");
    // Gemini writes `content_filter: NAME` and `function_call_filter: MALFORMED_FUNCTION_CALL`.
    Some(Ok(match reason.to_ascii_lowercase().as_str() {
        "" | "stop" | "stop_sequence" | "end_turn" | "eos" | "eos_token" | "complete" | "completed" => None,
        "tool_calls" | "tool_call" | "tool_use" | "function_call" => None,
        "length" | "max_tokens" | "max_output_tokens" | "max_completion_tokens" => Some(Stop::Length),
        "model_length" | "model_context_window_exceeded" | "context_length_exceeded" => Some(Stop::Context),
        "refusal" | "sensitive" | "guardrail_intervened" => Some(Stop::Refusal),
        "safety" | "recitation" | "blocklist" | "prohibited_content" | "spii" => Some(Stop::Refusal),
        word if word.starts_with("content_filter") => Some(Stop::Refusal),
        "pause_turn" => Some(Stop::Paused),
        word if word.ends_with("malformed_function_call") || word == "schema_enforcement_failed" => {
            return Some(Err(RequestError::new(ErrorKind::Turn(Stop::Malformed), ended())));
        }
        "error" | "abort" | "network_error" | "server_timeout" | "insufficient_system_resource" => {
            return Some(Err(RequestError::invalid(ended())));
        }
        _ => return None,
    }))
}
