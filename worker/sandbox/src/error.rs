//! Why a sandbox failed, sorted by who caused it.

use std::fmt::{Debug, Display};
use std::sync::Arc;

#[derive(Clone, Debug, thiserror::Error)]
pub enum SandboxError {
    /// The agent's own commands are shown to have damaged the sandbox, or passed one of its limits.
    #[error("{0}")]
    Broken(String),
    /// The policy or the eval does not allow it, so another attempt cannot help.
    #[error("{0}")]
    Refused(String),
    /// Anything else, so another attempt may work. It holds the chain of causes, and prints all of them.
    #[error("{0:#}")]
    Infrastructure(Arc<anyhow::Error>),
}

#[derive(Debug, thiserror::Error)]
#[error("{error}. {advice}")]
struct WithAdvice {
    error: SandboxError,
    advice: &'static str,
}

impl SandboxError {
    pub(crate) fn infrastructure(message: impl Display + Debug + Send + Sync + 'static) -> Self {
        Self::Infrastructure(Arc::new(anyhow::Error::msg(message)))
    }

    pub(crate) fn cannot(action: &str, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Infrastructure(Arc::new(anyhow::Error::new(cause).context(format!("cannot {action}"))))
    }

    /// Adds how to repair the infrastructure, if that is what failed.
    pub(crate) fn with_advice(self, advice: &'static str) -> Self {
        match self {
            Self::Infrastructure(_) => Self::infrastructure(WithAdvice { error: self, advice }),
            other => other,
        }
    }
}
