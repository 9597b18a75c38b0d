//! Exit codes, and the failures that lead to them.

use std::io;
use std::process::ExitCode;

use evalq_backends::store::StoreError;
use evalq_core::diagnostics::Diagnostics;
use evalq_core::report::{Metric, RunStatus};
use evalq_core::trial::RunState;

pub type Outcome = Result<Exit, Failure>;

/// Of several runs, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Fine,
    /// The run has errored or unscored trials or a failed metric, was cancelled, or is paused.
    Incomplete,
    BadInput,
    /// A service could not be reached, or refused us.
    Service,
    /// The eval's `require` was missed.
    Missed,
    /// That of the command which `shell` ran.
    Passed(u8),
}

impl Exit {
    pub fn of(run: &RunStatus) -> Self {
        let too_many_errors = run.trials.errored > run.max_errored.unwrap_or(0);
        let unscored = run.scores.values().any(|score| score.unscored > 0);
        let metric_failed = run.metrics.values().any(Metric::has_failed);
        match run.state {
            RunState::Completed if !run.missed.is_empty() => Self::Missed,
            RunState::Paused | RunState::Cancelled => Self::Incomplete,
            _ if too_many_errors || unscored || metric_failed => Self::Incomplete,
            _ => Self::Fine,
        }
    }

    /// For a command that waited, so that a run which is still unfinished is not fine.
    pub fn after_waiting(runs: &[RunStatus]) -> Self {
        let of = |run: &RunStatus| if run.state == RunState::Running { Self::Incomplete } else { Self::of(run) };
        runs.iter().map(of).max().unwrap_or(Self::Fine)
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(match exit {
            Exit::Fine => 0,
            Exit::Incomplete => 1,
            Exit::BadInput => 2,
            Exit::Service => 3,
            Exit::Missed => 4,
            Exit::Passed(code) => code,
        })
    }
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

impl Failure {
    pub fn bad_input(message: impl std::fmt::Display) -> Self {
        Self { exit: Exit::BadInput, message: format!("{message:#}") }
    }

    pub fn service(message: impl std::fmt::Display) -> Self {
        Self { exit: Exit::Service, message: format!("{message:#}") }
    }
}

impl From<Diagnostics> for Failure {
    fn from(diagnostics: Diagnostics) -> Self {
        if diagnostics.0.iter().all(|diagnostic| diagnostic.is_service_error) {
            Self::service(diagnostics)
        } else {
            Self::bad_input(diagnostics)
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // A reader such as `head` has closed the pipe.
            io::ErrorKind::BrokenPipe => Self { exit: Exit::Fine, message: String::new() },
            _ => Self::service(error),
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::service(error)
    }
}
