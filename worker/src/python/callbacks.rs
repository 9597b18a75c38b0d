//! What a host may ask of a trial: the methods of [`TrialContext`], with evalq's own JSON, and bytes as base64.

use std::ops::Deref;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use evalq_core::events::Role;
use evalq_core::transcript::{Message, ToolDefinition};
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tokio::sync::{RwLock, RwLockMappedWriteGuard, RwLockReadGuard, RwLockWriteGuard};

use crate::context::{Prompt, TrialContext, TrialError, duration};
use crate::output;
use crate::sandboxes::{Command, Content, DEFAULT_TIMEOUT, Exit, Program};

/// Of a file that is read, and of each stream of a command.
const MOST_BYTES: usize = 100 << 20;
const DEFAULT_OUTPUT_BYTES: usize = 10 << 20;

/// The trial that a request is about. Callbacks that only read it run side by side.
pub enum Access<'a> {
    None,
    Shared(&'a TrialContext),
    Exclusive(RwLock<&'a mut TrialContext>),
}

impl<'a> From<&'a TrialContext> for Access<'a> {
    fn from(trial: &'a TrialContext) -> Self {
        Self::Shared(trial)
    }
}

impl<'a> From<&'a mut TrialContext> for Access<'a> {
    fn from(trial: &'a mut TrialContext) -> Self {
        Self::Exclusive(RwLock::new(trial))
    }
}

pub enum ReadGuard<'a> {
    Shared(&'a TrialContext),
    Locked(RwLockReadGuard<'a, TrialContext>),
}

impl Deref for ReadGuard<'_> {
    type Target = TrialContext;

    fn deref(&self) -> &TrialContext {
        match self {
            Self::Shared(trial) => trial,
            Self::Locked(trial) => trial,
        }
    }
}

impl<'a> Access<'a> {
    pub async fn read(&self) -> Result<ReadGuard<'_>, CallbackError> {
        match self {
            Self::None => Err(CallbackError::Invalid("there is no trial here".into())),
            Self::Shared(trial) => Ok(ReadGuard::Shared(trial)),
            Self::Exclusive(trial) => Ok(ReadGuard::Locked(RwLockReadGuard::map(trial.read().await, |it| &**it))),
        }
    }

    pub async fn write(&self) -> Result<RwLockMappedWriteGuard<'_, TrialContext>, CallbackError> {
        match self {
            Self::Exclusive(trial) => Ok(RwLockWriteGuard::map(trial.write().await, |it| &mut **it)),
            _ => Err(CallbackError::Invalid("only a solver can add to the transcript".into())),
        }
    }

    /// The lock keeps the compiler from doing this itself.
    pub(super) fn shorten<'b>(self) -> Access<'b>
    where
        'a: 'b,
    {
        match self {
            Self::None => Access::None,
            Self::Shared(trial) => Access::Shared(trial),
            Self::Exclusive(trial) => trial.into_inner().into(),
        }
    }
}

#[derive(Debug)]
pub enum CallbackError {
    /// The code asked for something that makes no sense. It gets a `ValueError`.
    Invalid(String),
    Trial(TrialError),
}

impl<E: Into<TrialError>> From<E> for CallbackError {
    fn from(error: E) -> Self {
        Self::Trial(error.into())
    }
}

/// A caller's own callbacks.
#[async_trait]
pub trait Callbacks: Send + Sync {
    /// `None` leaves the method to the callbacks that every request has.
    async fn call(&self, method: &str, params: &RawValue, trial: &Access<'_>) -> Result<Option<Value>, CallbackError>;
}

pub fn parse<T: DeserializeOwned>(params: &RawValue) -> Result<T, CallbackError> {
    serde_json::from_str(params.get()).map_err(|error| CallbackError::Invalid(error.to_string()))
}

fn decode(base64: &str) -> Result<Bytes, CallbackError> {
    BASE64_STANDARD.decode(base64).map(Bytes::from).map_err(|error| CallbackError::Invalid(error.to_string()))
}

#[derive(Deserialize)]
struct Generate {
    tools: Vec<ToolDefinition>,
}

#[derive(Deserialize)]
struct Ask {
    role: Role,
    /// The default is the model under test.
    model: Option<String>,
    messages: Vec<Message>,
    #[serde(default)]
    generate: Map<String, Value>,
}

#[derive(Deserialize)]
struct Exec {
    command: String,
    #[serde(default)]
    env: IndexMap<String, String>,
    #[serde(default)]
    stdin: String,
    user: Option<String>,
    service: Option<String>,
    timeout: Option<f64>,
    max_output: Option<usize>,
}

#[derive(Deserialize)]
struct File {
    path: String,
    service: Option<String>,
    /// For `write`.
    #[serde(default)]
    content: String,
}

pub(super) async fn call(method: &str, params: &RawValue, trial: &Access<'_>) -> Result<Value, CallbackError> {
    Ok(match method {
        "generate" => json!(trial.write().await?.generate(&parse::<Generate>(params)?.tools).await?),
        "ask" => ask(parse(params)?, &*trial.read().await?).await?,
        "record" => {
            trial.write().await?.record(parse(params)?);
            Value::Null
        }
        "set_output" => {
            trial.write().await?.set_output(parse::<String>(params)?);
            Value::Null
        }
        "store" => {
            trial.read().await?.change_store(parse(params)?);
            Value::Null
        }
        "score" => json!(trial.read().await?.score(&parse::<String>(params)?).await?),
        "exec" => exec(parse(params)?, &*trial.read().await?).await?,
        "read" => read(parse(params)?, &*trial.read().await?).await?,
        "write" => write(parse(params)?, &*trial.read().await?).await?,
        _ => return Err(CallbackError::Invalid(format!("there is no callback `{method}` here"))),
    })
}

async fn ask(Ask { role, model, messages, generate }: Ask, trial: &TrialContext) -> Result<Value, CallbackError> {
    let model = model.as_deref().or(trial.model()).unwrap_or_default();
    if evalq_core::providers::split_model(model).is_none() {
        return Err(CallbackError::Invalid(format!("`{model}` is not written as provider/model")));
    }
    let is_placed = |message: &Message| {
        let offsets = || message.images().iter().map(|image| image.at);
        offsets().is_sorted() && offsets().all(|at| message.content().is_char_boundary(at))
    };
    if !messages.iter().all(is_placed) {
        return Err(CallbackError::Invalid("an image's `at` is not a place in its text".into()));
    }
    // The trial's limits and the eval's `generate` are for the model under test alone.
    let role = if role == Role::Agent && trial.model() != Some(model) { Role::User } else { role };
    let mut settings = if role == Role::Agent { trial.plan().generate.clone() } else { Map::new() };
    settings.extend(generate);
    Ok(json!(trial.ask(Prompt { role, model, messages: &messages, generate: &settings }).await?))
}

/// `exit_code` is null for a command that timed out.
async fn exec(exec: Exec, trial: &TrialContext) -> Result<Value, CallbackError> {
    let command = Command {
        env: exec.env.into_iter().collect(),
        stdin: decode(&exec.stdin)?,
        user: exec.user,
        service: exec.service,
        timeout: exec.timeout.map_or(DEFAULT_TIMEOUT, duration),
        max_output: exec.max_output.unwrap_or(DEFAULT_OUTPUT_BYTES).min(MOST_BYTES),
        ..Command::new(Program::Shell(exec.command))
    };
    let done = trial.exec(command).await?;
    let (exit_code, stderr) = match &done.exit {
        Exit::Code(code) => (Some(*code), output::text(&done.stderr)),
        Exit::TimedOut => (None, output::text(&done.stderr)),
        // As a shell reports a program that it cannot run.
        Exit::NotStarted(why) => (Some(126), why.clone()),
    };
    let omitted = done.stdout.omitted + done.stderr.omitted;
    Ok(json!({"exit_code": exit_code, "stdout": output::text(&done.stdout), "stderr": stderr, "omitted": omitted}))
}

/// Null if there is no such file.
async fn read(File { path, service, .. }: File, trial: &TrialContext) -> Result<Value, CallbackError> {
    match trial.sandbox().await?.read(service.as_deref(), &path, MOST_BYTES + 1).await? {
        Some(content) if content.len() > MOST_BYTES => {
            Err(CallbackError::Invalid(format!("`{path}` is over the limit of {} MiB", MOST_BYTES >> 20)))
        }
        content => Ok(json!(content.map(|content| BASE64_STANDARD.encode(content)))),
    }
}

async fn write(File { path, service, content }: File, trial: &TrialContext) -> Result<Value, CallbackError> {
    trial.sandbox().await?.put(service.as_deref(), &path, Content::Bytes(decode(&content)?)).await?;
    Ok(Value::Null)
}
