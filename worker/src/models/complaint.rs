//! What a provider's error means. Status and error codes decide, and words only where a provider gives no code.

use serde_json::Value;

use super::ModelError;
use super::failure::Remedy;
use super::providers::loose_json::{items, text};

const BILLING: &[&str] = &[
    "insufficient_quota",
    "billing_error",
    "billing_hard_limit_reached",
    "billing_not_active",
    "credit_balance_exhausted",
    "enforced_spend_limit_reached",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "project_spend_limit_exceeded",
];
/// How Anthropic's messages for an empty account and a spend limit start. Their code is that of any bad request.
const BILLING_OPENINGS: &[&str] =
    &["Your credit balance is too low to access the Anthropic API", "You have reached your specified "];
/// How OpenAI's 429 starts for a request that is over the account's whole limit, which no wait can mend.
const OVER_ANY_LIMIT: &[&str] = &["Request too large for "];
/// Groq's codes for a turn that it cannot read, and how Ollama's and llama.cpp's messages start.
const MALFORMED: &[&str] = &["tool_use_failed", "output_parse_failed", "json_validate_failed"];
const MALFORMED_OPENINGS: &[&str] = &[
    "error parsing tool call",
    "Failed to parse tool call arguments",
    "The model produced output that does not match",
];
const BAD_SETUP: &[&str] = &[
    "invalid_api_key",
    "API_KEY_INVALID",
    "authentication_error",
    "model_not_found",
    "model_decommissioned",
    "not_found_error",
];
const REFUSAL: &[&str] = &[
    "content_filter",
    "content_policy_violation",
    "image_content_policy_violation",
    "invalid_prompt",
    "bio_policy",
    "cyber_policy",
    "misalignment_policy_violation",
];
const REFUSAL_OPENINGS: &[&str] = &["Output blocked by content filtering policy"];
const CONTEXT: &[&str] = &["context_length_exceeded", "exceed_context_size_error", "input_too_large"];
/// OpenAI's codes for a limit on one field. In the history, the model can reach these before the context is full.
const FIELD_TOO_LONG: &[&str] = &["array_above_max_length", "string_above_max_length"];
const CONTEXT_PHRASES: &[&str] = &[
    "prompt is too long",
    "input is too long",
    "input too large",
    "longer than the model's context length",
    "exceeded model token limit",
    "`inputs` tokens + `max_new_tokens` must be",
    "max_tokens must be at least 1, got -",
    "maximum context length",
    "maximum model length",
    "exceed context limit",
    "exceeds the context window",
    "exceeds the available context size",
    "exceeds the maximum number of tokens allowed",
    "reduce the length of the messages",
];
/// The status that an error inside a 200 would have had.
const STATUS_OF_CODE: [(&str, u16); 8] = [
    ("rate_limit_exceeded", 429),
    ("rate_limit_error", 429),
    ("RESOURCE_EXHAUSTED", 429),
    ("permission_error", 403),
    ("request_too_large", 413),
    ("invalid_request_error", 400),
    ("invalid_image", 400),
    ("INVALID_ARGUMENT", 400),
];

/// The error in a response's body.
pub struct Complaint<'a> {
    error: &'a Value,
    pub codes: Vec<&'a str>,
    pub text: String,
}

impl<'a> Complaint<'a> {
    pub fn read(body: &'a Value) -> Self {
        // Gemini wraps its errors in a list, and vLLM does not wrap them at all.
        let body = body.get(0).unwrap_or(body);
        let error = body.get("error").unwrap_or(body);
        let codes = [&error["code"], &error["details"]["error_code"], &error["type"], &error["status"]]
            .into_iter()
            .chain(items(&error["details"]).map(|detail| &detail["reason"]))
            .filter_map(Value::as_str)
            .collect();
        let text = error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), String::from);
        Self { error, codes, text }
    }

    /// `status` is `None` for an error inside a 200.
    pub fn remedy(&self, status: Option<u16>) -> Remedy {
        match status.or_else(|| self.implied_status()) {
            _ if self.has(BILLING) => Remedy::GiveUp(ModelError::Billing),
            Some(402) => Remedy::GiveUp(ModelError::Billing),
            Some(400) if self.opens_with(BILLING_OPENINGS) => Remedy::GiveUp(ModelError::Billing),
            Some(429) if self.opens_with(OVER_ANY_LIMIT) => Remedy::GiveUp(ModelError::Rejected),
            Some(429) => Remedy::Wait,
            _ if self.has(CONTEXT) || (self.has(FIELD_TOO_LONG) && self.is_of_the_history()) => {
                Remedy::GiveUp(ModelError::ContextFull)
            }
            _ if self.has(REFUSAL) || self.opens_with(REFUSAL_OPENINGS) => Remedy::GiveUp(ModelError::Refusal),
            _ if self.has(BAD_SETUP) => Remedy::GiveUp(ModelError::BadKey),
            // OpenRouter's moderation.
            Some(403) if self.error["metadata"]["reasons"].is_array() => Remedy::GiveUp(ModelError::Refusal),
            None | Some(400 | 413 | 422) if self.says_too_long() => Remedy::GiveUp(ModelError::ContextFull),
            Some(300..400 | 401 | 403 | 404 | 405) => Remedy::GiveUp(ModelError::BadKey),
            None | Some(408 | 409 | 498 | 500..) => Remedy::Retry,
            Some(_) => Remedy::GiveUp(ModelError::Rejected),
        }
    }

    pub fn is_of_the_models_turn(&self) -> bool {
        self.has(MALFORMED) || self.opens_with(MALFORMED_OPENINGS)
    }

    /// The seconds that Gemini asks to be left alone.
    pub fn retry_delay(&self) -> Option<&str> {
        items(&self.error["details"]).find_map(|detail| detail["retryDelay"].as_str()?.strip_suffix('s'))
    }

    fn implied_status(&self) -> Option<u16> {
        let own = self.error["code"].to_string().trim_matches('"').parse().ok();
        own.filter(|code| (400..600).contains(code))
            .or_else(|| STATUS_OF_CODE.iter().find(|(code, _)| self.codes.contains(code)).map(|(_, status)| *status))
    }

    fn has(&self, known: &[&str]) -> bool {
        self.codes.iter().any(|code| known.contains(code))
    }

    /// Only the start counts, since the rest may quote the request.
    fn opens_with(&self, openings: &[&str]) -> bool {
        openings.iter().any(|opening| self.text.starts_with(opening))
    }

    fn is_of_the_history(&self) -> bool {
        ["messages", "input"].iter().any(|field| text(&self.error["param"]).starts_with(field))
    }

    fn says_too_long(&self) -> bool {
        let text = format!("{} {}", self.text, self.error["metadata"]["raw"]).to_lowercase();
        CONTEXT_PHRASES.iter().any(|phrase| text.contains(phrase))
    }
}

#[cfg(test)]
mod tests {
    use reqwest::header::HeaderMap;
    use serde_json::json;

    use super::*;
    use crate::models::failure::Failure;

    #[test]
    fn codes_decide_and_prose_does_not() {
        let no_credit = BILLING_OPENINGS[0];
        let spend_limit =
            json!({"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}});
        for (status, error, expected) in [
            (429, json!({"code": "rate_limit_exceeded", "message": "insufficient_quota, see billing"}), "429"),
            (429, json!({"message": "reduce the length of the messages"}), "429"),
            (429, json!({"type": "insufficient_quota"}), "billing"),
            (429, spend_limit, "billing"),
            (402, json!({"message": "Insufficient Balance"}), "billing"),
            (400, json!({"type": "invalid_request_error", "message": format!("{no_credit}. Please go")}), "billing"),
            (400, json!({"type": "invalid_request_error", "message": format!("bad text: {no_credit}")}), "rejected"),
            (400, json!({"message": "rate limit: invalid_api_key, content_filter, 429"}), "rejected"),
            (400, json!({"status": "INVALID_ARGUMENT", "details": [{"reason": "API_KEY_INVALID"}]}), "bad_key"),
            (400, json!({"message": "Prompt is too long: 9 tokens > 8"}), "context_full"),
            (400, json!({"code": 400, "type": "exceed_context_size_error"}), "context_full"),
            (400, json!({"code": "array_above_max_length", "param": "messages[3].tool_calls"}), "context_full"),
            (400, json!({"code": "array_above_max_length", "param": "tools"}), "rejected"),
            (400, json!({"message": "The input (9 tokens) is longer than the model's context length"}), "context_full"),
            (400, json!({"message": "You have reached your specified API usage limits."}), "billing"),
            (429, json!({"code": "rate_limit_exceeded", "message": "Request too large for gpt-4o"}), "rejected"),
            (400, json!({"message": "Output blocked by content filtering policy"}), "refusal"),
            (400, json!({"code": "content_filter"}), "refusal"),
            (403, json!({"metadata": {"reasons": ["violence"]}}), "refusal"),
            (403, json!("forbidden"), "bad_key"),
            (404, json!({}), "bad_key"),
            (408, json!({}), "transient"),
            (500, json!({"message": "maximum context length"}), "transient"),
            (529, json!({"type": "overloaded_error"}), "transient"),
        ] {
            for body in [json!({"error": error}), json!([{"error": error}]), error.clone()] {
                assert_eq!(Failure::of_status(status, &HeaderMap::new(), &body).kind(), expected, "{body}");
            }
        }
    }

    #[test]
    fn an_error_inside_a_success_is_judged_alike() {
        for (body, expected) in [
            (json!({"error": {"code": 429}}), "429"),
            (json!({"error": {"code": "402"}}), "billing"),
            (json!({"type": "error", "code": "rate_limit_exceeded"}), "429"),
            (json!({"type": "error", "error": {"type": "invalid_request_error"}}), "rejected"),
            (json!({"error": "upstream went away"}), "transient"),
        ] {
            assert_eq!(Failure::within(&body).unwrap().kind(), expected, "{body}");
        }
        assert!(Failure::within(&json!({"error": null, "choices": []})).is_none());
    }
}
