//! Why a call to a model, or one request of it, failed.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use evalq_core::transcript::Stop;

use crate::redact::Redactor;
use crate::throttle::{Refusal, Unit};

const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Debug, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ModelError {
    #[error("the context is full: {0}")]
    ContextFull(Cause),
    #[error("the provider declined the content: {0}")]
    Refusal(Cause),
    /// No request can succeed as the provider is set up: a bad key, a wrong address or no such model.
    #[error("the key, the address or the model is wrong: {0}")]
    BadKey(Cause),
    /// The account has no credit, or has used up a quota that will not return soon.
    #[error("the account cannot pay: {0}")]
    Billing(Cause),
    /// The same request would fail again.
    #[error("the request was rejected: {0}")]
    Rejected(Cause),
    /// The server kept failing on this request, while it answered others.
    #[error("the provider is unavailable: {0}")]
    Unavailable(Cause),
    /// The model has answered none of this process's requests for longer than is waited.
    #[error("the provider does not answer: {0}")]
    Outage(Cause),
    /// The server is up, but even after retries sent nothing that can be taken for a reply, such as an unknown ending.
    #[error("the provider's response cannot be used: {0}")]
    InvalidResponse(Cause),
    #[error("the trial was told to stop")]
    Halted,
}

impl ModelError {
    /// For `error.type` in spans and metrics.
    pub fn kind(&self) -> &'static str {
        self.into()
    }
}

/// What went wrong. It holds no key by the time it leaves this crate.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Cause {
    /// An error that the server sent.
    #[error("HTTP {status}{}{code}: {message}", if code.is_empty() { "" } else { " " })]
    Api { status: u16, code: String, message: String },
    #[error("{}", chain(.0.as_ref()))]
    Transport(Arc<reqwest::Error>),
    #[error("invalid JSON: {0}")]
    Json(Arc<serde_json::Error>),
    /// Something that evalq found itself.
    #[error("{0}")]
    Message(String),
    #[error("{model} has not answered for {seconds} s; the last error was from {last}")]
    Outage { model: String, seconds: u64, last: Box<Cause> },
    #[error("{0}: {1}")]
    Provider(String, Box<Cause>),
    #[error("{0} ({1})")]
    WithNote(Box<Cause>, String),
}

fn chain(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |&cause| cause.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl From<reqwest::Error> for Cause {
    /// Without the URL, whose query may hold a secret.
    fn from(error: reqwest::Error) -> Self {
        Self::Transport(error.without_url().into())
    }
}

impl From<serde_json::Error> for Cause {
    fn from(error: serde_json::Error) -> Self {
        Self::Json(error.into())
    }
}

impl From<String> for Cause {
    fn from(message: String) -> Self {
        Self::Message(message)
    }
}

impl From<&str> for Cause {
    fn from(message: &str) -> Self {
        Self::Message(message.into())
    }
}

impl Cause {
    /// Removes secrets before the text is cut, or a part of one could stay.
    fn sanitise(&mut self, redactor: &Redactor) {
        let clean = |text: &mut String| {
            redactor.text(text);
            text.truncate(text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].trim_end().len());
        };
        match self {
            Self::Api { code, message, .. } => [code, message].into_iter().for_each(clean),
            Self::Message(message) => clean(message),
            Self::Provider(_, cause) | Self::WithNote(cause, _) | Self::Outage { last: cause, .. } => {
                cause.sanitise(redactor)
            }
            Self::Transport(_) | Self::Json(_) => {}
        }
    }
}

/// One failed request.
#[derive(Debug)]
pub struct RequestError {
    pub kind: ErrorKind,
    pub cause: Cause,
    pub is_retryable: bool,
    pub retry_after: Option<Duration>,
    /// The status says that the server has nothing at this path.
    pub no_route: bool,
    /// The response's own, or the one that an error inside a 200 stands for.
    pub status: Option<u16>,
    /// What a rate limit counts, and how much of that it is said to allow in a minute.
    pub unit: Unit,
    pub per_minute: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    RateLimited,
    Unavailable,
    InvalidResponse,
    ContextFull,
    Refusal,
    BadKey,
    Billing,
    Rejected,
    /// The server sent an error in place of what the model wrote. It counts as a turn, since a retry would hide it.
    Turn(Stop),
}

impl RequestError {
    pub fn new(kind: ErrorKind, cause: impl Into<Cause>) -> Self {
        let is_retryable = matches!(kind, ErrorKind::Unavailable | ErrorKind::InvalidResponse);
        let (retry_after, no_route, status, unit, per_minute) = Default::default();
        Self { kind, cause: cause.into(), is_retryable, retry_after, no_route, status, unit, per_minute }
    }

    /// If sending less may help.
    pub fn refusal(&self) -> Option<Refusal> {
        let Self { unit, per_minute, retry_after, .. } = *self;
        let is_overload = self.kind == ErrorKind::Unavailable && matches!(self.status, Some(503 | 504 | 529));
        (is_overload || self.kind == ErrorKind::RateLimited).then_some(Refusal {
            unit,
            per_minute,
            retry_after,
            is_overload,
        })
    }

    pub fn unavailable(cause: impl Into<Cause>) -> Self {
        Self::new(ErrorKind::Unavailable, cause)
    }

    pub fn invalid(cause: impl Into<Cause>) -> Self {
        Self::new(ErrorKind::InvalidResponse, cause)
    }

    pub fn with_note(self, note: String) -> Self {
        Self { cause: Cause::WithNote(self.cause.into(), note), ..self }
    }

    /// Fit to log and to store.
    pub fn sanitised(mut self, provider: &str, redactor: &Redactor) -> Self {
        self.cause.sanitise(redactor);
        Self { cause: Cause::Provider(provider.into(), self.cause.into()), ..self }
    }

    /// For `error.type` in metrics.
    pub fn label(&self) -> &'static str {
        match self.kind {
            ErrorKind::RateLimited => "429",
            _ if self.is_retryable => "transient",
            kind => kind.with("".into()).kind(),
        }
    }

    /// False when the request was turned away before any generation, even if a stream had opened.
    pub fn may_be_billed(&self) -> bool {
        !matches!(self.kind, ErrorKind::RateLimited | ErrorKind::ContextFull | ErrorKind::BadKey | ErrorKind::Billing)
    }
}

impl ErrorKind {
    fn with(self, cause: Cause) -> ModelError {
        let error = match self {
            Self::RateLimited | Self::Unavailable => ModelError::Unavailable,
            Self::InvalidResponse | Self::Turn(_) => ModelError::InvalidResponse,
            Self::ContextFull => ModelError::ContextFull,
            Self::Refusal => ModelError::Refusal,
            Self::BadKey => ModelError::BadKey,
            Self::Billing => ModelError::Billing,
            Self::Rejected => ModelError::Rejected,
        };
        error(cause)
    }
}

impl From<RequestError> for ModelError {
    fn from(error: RequestError) -> Self {
        error.kind.with(error.cause)
    }
}
