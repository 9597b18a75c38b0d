//! Everything that can cut a step of a trial short, sorted by what happens to the trial.

use evalq_shared::store::StoreError;
use evalq_shared::template::TemplateError;
use evalq_shared::trial::EndedBy;

use crate::models::ModelError;
use crate::sandboxes::SandboxError;

/// A mistake by the model is none of these. It is a tool result with `error` set, and the trial goes on.
#[derive(Clone, Debug)]
pub enum Setback {
    /// The model's part is over, and the trial is scored as it stands.
    Ended(EndedBy, String),
    /// A template cannot be rendered with what the model said. Were that an error, a model could leave the mean at will.
    Unfit(String),
    /// The infrastructure failed. The trial is tried again, up to three attempts.
    Fault(String),
    /// The same, where the provider is down. That says nothing about the eval, so it never pauses the run.
    Outage(String),
    /// Trying again cannot help. The trial is errored.
    Fatal(String),
    /// No trial can go on until somebody acts. The run is paused, and the trial handed back.
    Pause(String),
    /// The run is paused or the worker is leaving. The trial is handed back.
    Halted,
}

impl From<ModelError> for Setback {
    fn from(error: ModelError) -> Self {
        match error {
            ModelError::ContextFull(why) => Self::Ended(EndedBy::Context, why),
            ModelError::Refusal(why) => Self::Ended(EndedBy::Refusal, why),
            ModelError::BadKey(why) | ModelError::Billing(why) => Self::Pause(why),
            ModelError::Rejected(why) => Self::Fatal(why),
            ModelError::Unavailable(why) => Self::Outage(why),
            ModelError::InvalidResponse(why) => Self::Fault(why),
            ModelError::Halted => Self::Halted,
        }
    }
}

impl From<SandboxError> for Setback {
    fn from(error: SandboxError) -> Self {
        match error {
            SandboxError::Broken(why) => Self::Ended(EndedBy::Sandbox, why),
            SandboxError::Infrastructure(_) => Self::Fault(error.to_string()),
            SandboxError::Refused(why) => Self::Fatal(why),
        }
    }
}

impl From<StoreError> for Setback {
    fn from(error: StoreError) -> Self {
        Self::Fault(error.to_string())
    }
}

impl Setback {
    pub(crate) fn of_template(error: TemplateError, code: &str) -> Self {
        let why = format!("a template failed: {error}");
        if error.is_due_to_the_reply(code) { Self::Unfit(why) } else { Self::Fatal(why) }
    }

    /// For a step that is not the model's doing, such as set-up or a simulated user, and so cannot end its trial.
    pub(crate) fn not_the_models(self, whose: &str) -> Self {
        match self {
            Self::Ended(_, why) | Self::Unfit(why) => Self::Fatal(format!("{whose}: {why}")),
            other => other,
        }
    }
}
