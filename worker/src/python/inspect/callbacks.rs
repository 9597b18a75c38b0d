//! What a hosted sample asks of its trial: a model's reply, a command, or the time that is left.

use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evalq_core::events::Role;
use evalq_core::transcript::{Message, ToolDefinition};
use evalq_core::trial::EndedBy;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::context::{Disposition, Prompt, TrialContext, TrialError, duration};
use crate::python::{Access, CallbackError, Callbacks, parse};
use crate::sandboxes::{Captured, Command, Exit, Program};

/// Only in `Solve` does the clock run, and can anything count against the model.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Phase {
    Setup,
    Solve,
    Score,
}

#[derive(Deserialize)]
struct PhaseParams {
    phase: Phase,
}

#[derive(Deserialize)]
struct Ask {
    role: Role,
    model: String,
    messages: Vec<Message>,
    tools: Vec<ToolDefinition>,
    generate: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Line {
    Shell(String),
    Words(Vec<String>),
}

#[derive(Deserialize)]
struct Exec {
    program: Line,
    /// Base64.
    stdin: String,
    #[serde(default)]
    env: IndexMap<String, String>,
    user: Option<String>,
    service: Option<String>,
    timeout: Option<f64>,
    max_output: usize,
}

#[derive(Default)]
pub struct SampleCallbacks {
    is_solving: AtomicBool,
    is_scoring: AtomicBool,
}

impl SampleCallbacks {
    /// Ends the model's part, once: nothing that a scorer does is charged to it, or gets into its files.
    pub async fn begin_scoring(&self, trial: &mut TrialContext) -> Result<(), TrialError> {
        if !self.is_scoring.load(Ordering::Relaxed) {
            trial.clock.stop();
            trial.workspace.freeze(&*trial.runtime).await?;
            self.is_scoring.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

#[async_trait]
impl Callbacks for SampleCallbacks {
    async fn call(&self, method: &str, params: &RawValue, trial: &Access<'_>) -> Result<Option<Value>, CallbackError> {
        let PhaseParams { phase } = parse(params)?;
        if phase == Phase::Score && !self.is_scoring.load(Ordering::Relaxed) {
            self.begin_scoring(&mut *trial.write().await?).await?;
        }
        let trial = &*trial.read().await?;
        // No sooner, since a host's first trial waits for it to build the task.
        if phase == Phase::Solve && !self.is_solving.swap(true, Ordering::Relaxed) {
            trial.clock.start();
        }
        let result = match method {
            "model" => ask(parse(params)?, trial).await,
            "command" => exec(parse(params)?, phase, trial).await,
            "time_left" if trial.clock.has_run_out() => Err(TrialError::out_of_time()),
            "time_left" => Ok(json!({"seconds": trial.task().limits.time - trial.clock.elapsed().as_secs_f64()})),
            _ => return Ok(None),
        };
        let error = match result {
            Ok(answer) => return Ok(Some(answer)),
            Err(error) => error,
        };
        match (phase, error.disposition()) {
            (Phase::Solve, Disposition::Score(ended_by)) => {
                Ok(Some(json!({"ended_by": ended_by, "message": error.to_string(), "limit": limit(trial, ended_by)})))
            }
            (Phase::Solve, _) => Err(error.outside("a model that is not under test").into()),
            (Phase::Setup, _) => Err(error.outside("setting up the sample").into()),
            (Phase::Score, _) => Err(error.outside("a scorer").into()),
        }
    }
}

fn limit(trial: &TrialContext, ended_by: EndedBy) -> Option<f64> {
    let limits = trial.task().limits;
    match ended_by {
        EndedBy::Time => Some(limits.time),
        EndedBy::Turns => Some(limits.turns.into()),
        EndedBy::Cost => limits.cost,
        _ => None,
    }
}

async fn ask(Ask { role, model, messages, tools, generate }: Ask, trial: &TrialContext) -> Result<Value, TrialError> {
    let prompt = Prompt { role, model: &model, messages: &messages, generate: &generate };
    Ok(json!({"reply": trial.ask_with_tools(prompt, &tools).await?}))
}

/// `code` is null for a command that timed out.
async fn exec(exec: Exec, phase: Phase, trial: &TrialContext) -> Result<Value, TrialError> {
    if let Some(why) = trial.workspace.why_gone() {
        return Err(TrialError::permanent(why));
    }
    let command = Command {
        env: exec.env.into_iter().collect(),
        stdin: BASE64_STANDARD.decode(exec.stdin).map_err(anyhow::Error::new)?.into(),
        user: exec.user,
        service: exec.service,
        timeout: duration(exec.timeout.unwrap_or(trial.task().limits.time)),
        max_output: exec.max_output,
        ..Command::new(match exec.program {
            Line::Shell(script) => Program::Shell(script),
            Line::Words(words) => Program::Words(words),
        })
    };
    let done = match phase {
        Phase::Solve => trial.within_time(trial.exec(command)).await??,
        Phase::Setup | Phase::Score => trial.clock.pause_for(trial.exec(command)).await?,
    };
    let code = match done.exit {
        Exit::Code(code) => Some(code),
        Exit::TimedOut => None,
        Exit::NotStarted(why) => return Ok(json!({"not_started": why})),
    };
    let encode = |stream: &Captured| BASE64_STANDARD.encode([&stream.head[..], &stream.tail].concat());
    let is_cut = done.stdout.omitted > 0;
    Ok(json!({"code": code, "stdout": encode(&done.stdout), "stderr": encode(&done.stderr), "is_cut": is_cut}))
}
