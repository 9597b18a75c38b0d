//! What a failed request means. Status and error codes decide; prose does only for a full context, which most
//! servers give no code, and for an empty account at Anthropic.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use serde_json::Value;

use super::ModelError;
use super::scrub::Redactor;

const MAX_MESSAGE_BYTES: usize = 1000;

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
/// How Anthropic's message for an empty account starts. Its status and code are those of any bad request.
const NO_CREDIT: &str = "Your credit balance is too low to access the Anthropic API";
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
const CONTEXT: &[&str] = &["context_length_exceeded", "exceed_context_size_error"];
const CONTEXT_PHRASES: &[&str] = &[
    "prompt is too long",
    "input is too long",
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

#[derive(Debug)]
pub struct Failure {
    pub remedy: Remedy,
    pub message: String,
    /// How long the server asked to be left alone.
    pub wait: Option<Duration>,
    /// The status says that the server has nothing at this path.
    pub no_route: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Remedy {
    /// Throttled: ask again for as long as it takes.
    Wait,
    /// Ask again a few times.
    Retry,
    GiveUp(fn(String) -> ModelError),
}

impl Failure {
    pub fn new(remedy: Remedy, message: impl Into<String>) -> Self {
        Self { remedy, message: message.into(), wait: None, no_route: false }
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(Remedy::Retry, message)
    }

    /// A response whose status is not a success.
    pub fn of_status(status: u16, headers: &HeaderMap, body: &Value) -> Self {
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).map(str::trim);
        let mut failure = Self::of_error(Some(status), body);
        failure.remedy = match (failure.remedy, header("x-should-retry")) {
            (Remedy::Retry, Some("false")) => Remedy::GiveUp(ModelError::Unavailable),
            (_, Some("true")) if failure.kind() == "rejected" => Remedy::Retry,
            (remedy, _) => remedy,
        };
        let until =
            |date| Some(httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
        failure.wait = (header("retry-after-ms").and_then(seconds).map(|wait| wait / 1000))
            .or_else(|| header("retry-after").and_then(|wait| seconds(wait).or_else(|| until(wait))))
            .or(failure.wait);
        failure
    }

    /// The error in a body or an event that came with status 200, if it holds one.
    pub fn within(body: &Value) -> Option<Self> {
        let body = body.get(0).unwrap_or(body);
        let has_error = body["error"].as_object().is_some_and(|error| !error.is_empty())
            || body["error"].as_str().is_some_and(|error| !error.is_empty());
        (has_error || body["type"] == "error" || body["object"] == "error").then(|| Self::of_error(None, body))
    }

    fn of_error(status: Option<u16>, body: &Value) -> Self {
        // Gemini wraps its errors in a list, and vLLM does not wrap them at all.
        let body = body.get(0).unwrap_or(body);
        let error = body.get("error").unwrap_or(body);
        let details = || error["details"].as_array().into_iter().flatten();
        let codes: Vec<&str> = [&error["code"], &error["details"]["error_code"], &error["type"], &error["status"]]
            .into_iter()
            .chain(details().map(|detail| &detail["reason"]))
            .filter_map(Value::as_str)
            .collect();
        let has = |known: &[&str]| codes.iter().any(|code| known.contains(code));

        let text = error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), String::from);
        let overflows = || {
            let text = format!("{text} {}", error["metadata"]["raw"]).to_lowercase();
            CONTEXT_PHRASES.iter().any(|phrase| text.contains(phrase))
        };
        let implied = status
            .or_else(|| {
                error["code"].to_string().trim_matches('"').parse().ok().filter(|code| (400..600).contains(code))
            })
            .or_else(|| STATUS_OF_CODE.iter().find(|(code, _)| codes.contains(code)).map(|(_, status)| *status));
        let remedy = match implied {
            _ if has(BILLING) => Remedy::GiveUp(ModelError::Billing),
            Some(402) => Remedy::GiveUp(ModelError::Billing),
            Some(400) if text.starts_with(NO_CREDIT) => Remedy::GiveUp(ModelError::Billing),
            Some(429) => Remedy::Wait,
            _ if has(CONTEXT) => Remedy::GiveUp(ModelError::ContextFull),
            _ if has(REFUSAL) => Remedy::GiveUp(ModelError::Refusal),
            _ if has(BAD_SETUP) => Remedy::GiveUp(ModelError::BadKey),
            // OpenRouter's moderation.
            Some(403) if error["metadata"]["reasons"].is_array() => Remedy::GiveUp(ModelError::Refusal),
            None | Some(400 | 413 | 422) if overflows() => Remedy::GiveUp(ModelError::ContextFull),
            Some(300..400 | 401 | 403 | 404 | 405) => Remedy::GiveUp(ModelError::BadKey),
            None | Some(408 | 409 | 498 | 500..) => Remedy::Retry,
            Some(_) => Remedy::GiveUp(ModelError::Rejected),
        };

        let status = status.unwrap_or(200);
        let message = match codes.first() {
            _ if (300..400).contains(&status) => format!("HTTP {status}: redirects are not followed; fix `base_url`"),
            Some(code) => format!("HTTP {status} {code}: {text}"),
            None => format!("HTTP {status}: {text}"),
        };
        let wait = details().find_map(|detail| seconds(detail["retryDelay"].as_str()?.strip_suffix('s')?));
        Self { remedy, message, wait, no_route: matches!(status, 404 | 405 | 501) }
    }

    /// For `error.type` in metrics.
    pub fn kind(&self) -> &'static str {
        match self.remedy {
            Remedy::Wait => "429",
            Remedy::Retry => "transient",
            Remedy::GiveUp(error) => error(String::new()).kind(),
        }
    }

    /// False when the request was turned away before any generation, even if a stream had opened.
    pub fn may_be_billed(&self) -> bool {
        matches!(self.kind(), "transient" | "rejected" | "refusal")
    }

    /// Fit to log and to store. The key goes before the text is cut, or a part of it could stay.
    pub fn scrubbed(mut self, provider: &str, key: Option<&str>) -> Self {
        Redactor::for_errors(key).text(&mut self.message);
        let kept = &self.message[..self.message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        self.message = format!("{provider}: {}", kept.trim_end());
        self
    }
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_header(status: u16, name: &'static str, value: &str) -> Failure {
        let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
        Failure::of_status(status, &headers, &Value::Null)
    }

    #[test]
    fn codes_decide_and_prose_does_not() {
        let spend_limit =
            json!({"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}});
        for (status, error, expected) in [
            (429, json!({"code": "rate_limit_exceeded", "message": "insufficient_quota, see billing"}), "429"),
            (429, json!({"message": "reduce the length of the messages"}), "429"),
            (429, json!({"type": "insufficient_quota"}), "billing"),
            (429, spend_limit, "billing"),
            (402, json!({"message": "Insufficient Balance"}), "billing"),
            (400, json!({"type": "invalid_request_error", "message": format!("{NO_CREDIT}. Please go")}), "billing"),
            (400, json!({"type": "invalid_request_error", "message": format!("bad text: {NO_CREDIT}")}), "rejected"),
            (400, json!({"message": "rate limit: invalid_api_key, content_filter, 429"}), "rejected"),
            (400, json!({"status": "INVALID_ARGUMENT", "details": [{"reason": "API_KEY_INVALID"}]}), "bad_key"),
            (400, json!({"message": "Prompt is too long: 9 tokens > 8"}), "context_full"),
            (400, json!({"code": 400, "type": "exceed_context_size_error"}), "context_full"),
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

    #[test]
    fn the_servers_wishes_are_read_in_every_form() {
        let wait = |name, value| with_header(429, name, value).wait.map(|wait| wait.as_secs_f64());
        assert_eq!(wait("retry-after", "1.5"), Some(1.5));
        assert_eq!(wait("retry-after-ms", "250"), Some(0.25));
        assert_eq!(wait("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), Some(0.0));
        assert!(wait("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT") > Some(1e6));
        for nonsense in ["-1", "NaN", "1e99", "soon"] {
            assert_eq!(wait("retry-after", nonsense), None);
        }
        let gemini = json!([{"error": {"details": [{"retryDelay": "7s"}]}}]);
        assert_eq!(Failure::of_status(429, &HeaderMap::new(), &gemini).wait, Some(Duration::from_secs(7)));
        assert_eq!(with_header(503, "x-should-retry", "false").kind(), "unavailable");
        assert_eq!(with_header(400, "x-should-retry", "true").kind(), "transient");
    }
}
