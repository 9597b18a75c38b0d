//! A failed request: what to do about it, how long to wait first, and what to tell the user.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use serde_json::Value;

use super::ModelError;
use super::complaint::Complaint;
use super::scrub::Redactor;

const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Debug)]
pub struct Failure {
    pub remedy: Remedy,
    pub message: String,
    /// How long the server asked to be left alone.
    pub wait: Option<Duration>,
    /// The status says that the server has nothing at this path.
    pub no_route: bool,
    /// The server could not read what the model wrote. To ask again or to give up would hide the model's mistake.
    pub is_malformed_turn: bool,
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
        Self { remedy, message: message.into(), wait: None, no_route: false, is_malformed_turn: false }
    }

    pub fn transient(message: impl Into<String>) -> Self {
        Self::new(Remedy::Retry, message)
    }

    pub fn malformed(message: impl Into<String>) -> Self {
        Self { is_malformed_turn: true, ..Self::transient(message) }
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
        let complaint = Complaint::read(body);
        let (remedy, status) = (complaint.remedy(status), status.unwrap_or(200));
        let message = match complaint.codes.first() {
            _ if (300..400).contains(&status) => format!("HTTP {status}: redirects are not followed; fix `base_url`"),
            Some(code) => format!("HTTP {status} {code}: {}", complaint.text),
            None => format!("HTTP {status}: {}", complaint.text),
        };
        let wait = complaint.retry_delay().and_then(seconds);
        let (no_route, is_malformed_turn) = (matches!(status, 404 | 405 | 501), complaint.is_of_the_models_turn());
        Self { wait, no_route, is_malformed_turn, ..Self::new(remedy, message) }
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
