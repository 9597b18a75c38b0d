//! Tools that run a command in the agent's sandbox: `bash`, and those defined inline or in the library.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use evalq_core::exact_json::ExactJson;
use evalq_core::plan::CommandTool as Spec;
use evalq_core::sample::TaskState;
use evalq_core::transcript::{Message, ToolKind, ToolResult};
use evalq_evalfile::template::{Context, Templates};
use serde_json::json;

use super::{Call, DeferredTool, Tool};
use crate::context::{TrialContext, TrialError, duration};
use crate::output::{
    self,
    missing::{self, Missing},
};
use crate::sandboxes::{Command, DEFAULT_MAX_OUTPUT, DEFAULT_TIMEOUT, Exit, Output, Program, fits_in_a_variable};

/// Linux usually takes 2 MiB, which the arguments share with the command and the sandbox's own variables.
const MOST_ENVIRONMENT_BYTES: usize = 500_000;

pub struct CommandBlueprint {
    pub spec: Arc<Spec>,
    pub templates: Arc<Templates>,
}

impl DeferredTool for CommandBlueprint {
    fn build(&self, state: &TaskState) -> Result<Option<Box<dyn Tool>>, String> {
        let kind = match &self.spec.program {
            Some((schema, _)) => {
                let schema =
                    self.templates.render_value(schema, &Context::new(state)).map_err(|error| error.to_string())?;
                ToolKind::Function { description: String::new(), schema }
            }
            None => ToolKind::Function {
                description:
                    "Runs a bash command and returns its output. Each call starts a new shell, so variables and \
                              the current directory do not carry over, but files and background processes do."
                        .into(),
                schema: json!({
                    "type": "object",
                    "properties": {"cmd": {"type": "string", "description": "The command to run."}},
                    "required": ["cmd"],
                }),
            },
        };
        Ok(Some(Box::new(CommandTool { spec: self.spec.clone(), kind })))
    }
}

struct CommandTool {
    spec: Arc<Spec>,
    kind: ToolKind,
}

#[async_trait]
impl Tool for CommandTool {
    fn definition(&self) -> ToolKind {
        self.kind.clone()
    }

    async fn call(&self, Call { arguments, exact, trial }: Call<'_>) -> Result<ToolResult, TrialError> {
        let (spec, is_bash) = (&self.spec, self.spec.program.is_none());
        let mut command = Command::new(match &spec.program {
            Some((_, source)) => trial.provisioner().program(source).await?,
            None => Program::LoginShell(arguments["cmd"].as_str().unwrap_or_default().into()),
        });
        if !is_bash {
            (command.stdin, command.env) = (exact.to_string().into(), variables(exact));
        }
        let timeout = spec.timeout.map_or(DEFAULT_TIMEOUT, duration);
        let max_output = spec.max_output.unwrap_or(DEFAULT_MAX_OUTPUT);
        let (user, service) = (spec.user.clone(), spec.service.clone());
        let command = Command { user, service, timeout, max_output, ..command };

        let done = trial.exec(command.clone()).await?;
        if !is_bash && output::failure(&done).is_some() {
            Box::pin(trial.clock.pause_for(check_own_programs(trial, command, &done))).await?;
        }
        let failure = match done.exit {
            Exit::TimedOut if trial.clock.has_run_out() => Some("stopped, since the trial's time ran out".into()),
            Exit::TimedOut => Some(format!("timed out after {} s", timeout.as_secs_f64())),
            _ => output::failure(&done),
        };
        let last_line = failure.as_ref().map(|failure| format!("[{failure}]")).unwrap_or_default();
        // A shell command that fails is an ordinary result.
        let error = failure.filter(|_| !(is_bash && matches!(done.exit, Exit::Code(_))));
        Ok(ToolResult {
            content: output::with_line(output::shortened(&done, max_output), last_line),
            error,
            ..ToolResult::default()
        })
    }
}

/// A tool that names a program or module which no sandbox of this eval has can never work, and that is not the model's doing.
async fn check_own_programs(trial: &TrialContext, command: Command, done: &Output) -> Result<(), TrialError> {
    let is_broken = async |command: Command, shows_it: fn(&Exit) -> bool| {
        let fresh = trial.fresh_sandbox().await?;
        Ok::<_, TrialError>(shows_it(&fresh.exec(command).await?.exit))
    };
    // What the task or the model has named may be the model's to supply, or its own mistake.
    let is_mentioned = |it: &Missing| {
        trial.state().messages.iter().any(|message| match message {
            Message::Tool(_) => false,
            Message::Assistant(reply) if reply.tool_calls.iter().any(|call| it.is_named_in(&call.arguments)) => true,
            message => it.is_named_in(message.content()),
        })
    };
    let missing = missing::in_output(done).into_iter().find(|it| it.needs_installing(&command) && !is_mentioned(it));
    let broken = match (&done.exit, missing.and_then(|it| it.probe(&command, [].iter()))) {
        (Exit::NotStarted(_), _) => {
            let command = Command { timeout: Duration::ZERO, stdin: Bytes::new(), env: Vec::new(), ..command };
            is_broken(command, |exit| matches!(exit, Exit::NotStarted(_))).await?
        }
        (_, Some(probe)) => is_broken(probe, |exit| matches!(exit, Exit::Code(0))).await?,
        _ => false,
    };
    if broken {
        let why = output::with_line(output::failure(done).unwrap_or_default(), output::ending(done));
        return Err(TrialError::permanent(format!("a tool cannot run, even in a fresh sandbox: {why}")));
    }
    Ok(())
}

/// `EVALQ_ARG_<name>` for each top-level scalar that fits in a variable.
fn variables(arguments: &ExactJson) -> Vec<(String, String)> {
    let ExactJson::Map(fields) = arguments else { return Vec::new() };
    let mut room = MOST_ENVIRONMENT_BYTES;
    let scalars =
        fields.iter().filter_map(|(name, value)| Some((format!("EVALQ_ARG_{name}"), value.as_scalar()?.to_owned())));
    let fitting = scalars.filter(fits_in_a_variable).filter(|(name, value)| {
        let size = name.len() + value.len();
        let fits = size <= room && !name.contains(['=', '\0']) && !value.contains('\0');
        room -= if fits { size } else { 0 };
        fits
    });
    fitting.collect()
}
