//! The `command` scorer, and the three places where it can run.

mod broken;
mod logs;
mod reward;
mod trajectory;

use std::time::Duration;

use anyhow::Context as _;
use async_trait::async_trait;
use evalq_core::plan::{CommandScorer, Phase, Place, Source, ValueFrom};
use evalq_core::sample::TaskState;
use evalq_core::trial::{Cause, Score, Scores};
use evalq_evalfile::template::Context;
use tokio::time::timeout;

use super::values;
use crate::context::{AgentFiles, Disposition, Recipient, Scorer, Signal, TrialContext, TrialError, duration, single};
use crate::output::{
    self,
    missing::{self, Missing},
};
use crate::sandboxes::{Command, DEFAULT_TIMEOUT, Exit, Sandbox, fits_in_a_variable};

/// Of each stream, and of a reward file.
const MOST_BYTES: usize = 1 << 20;

#[async_trait]
impl Scorer for CommandScorer {
    async fn score(&self, name: &str, state: &TaskState, trial: &TrialContext) -> Result<Scores, TrialError> {
        let scoring = Scoring { spec: self, name, state, trial };
        match scoring.place_and_run().await {
            // The agent's work broke the sandbox. Were that unscored, an agent could drop out of the mean at will.
            Err(error) if error.ends_trial() => Ok(scoring.single(Score::of(0.0).because(error.to_string()))),
            other => other,
        }
    }
}

/// The exit code of a command that SIGTERM ended.
const TERMINATED: i32 = 143;
/// How much later than a command the worker may notice a signal that was sent to both.
const SIGNAL_DELAY: Duration = Duration::from_secs(1);

struct Scoring<'a> {
    spec: &'a CommandScorer,
    name: &'a str,
    state: &'a TaskState,
    trial: &'a TrialContext,
}

/// How far the command got.
enum Launched {
    NotStarted(String),
    /// The reward folder was replaced, by the scorer or by the agent, and the new one holds these.
    InReplacedFolder(Scores),
    /// With what it printed that it did not find.
    Scored(Scores, Vec<Missing>),
}

impl Scoring<'_> {
    fn single(&self, score: Score) -> Scores {
        single(self.name, score)
    }

    /// Whether the task's steps have verifiers of their own.
    fn has_steps(&self) -> bool {
        self.trial.task().steps.iter().any(|step| step.verifier.is_some())
    }

    async fn place_and_run(&self) -> Result<Scores, TrialError> {
        let Self { spec, trial, .. } = *self;
        if spec.place == Place::Live {
            // Validation refuses this, but a stored run may be older than that.
            if let Some(key) = spec.exposed_key().filter(|_| self.state.interim) {
                return Ok(self.single(Score::unscored(format!("the agent could read the scorer's `{key}`"))));
            }
            return match trial.workspace.why_gone() {
                Some(why) => Ok(self.single(Score::unscored(why))),
                None => self.run_in(trial.sandbox().await?).await,
            };
        }
        let files = trial.clock.pause_for(trial.workspace.agent_files(&*trial.runtime)).await?;
        let sandbox = match (spec.place, &files) {
            (_, AgentFiles::Unavailable(why)) => return Ok(self.single(Score::unscored(why))),
            (Place::Clean, AgentFiles::Untouched | AgentFiles::Changed { .. }) => {
                trial.clock.pause_for(self.clean_sandbox(&files)).await?
            }
            _ => trial.clock.pause_for(files.restore(&trial.provisioner())).await?,
        };
        self.run_in(&sandbox).await
    }

    async fn fresh_sandbox(&self) -> Result<Sandbox, TrialError> {
        self.trial.provisioner().start_fresh(self.spec.sandbox.as_ref().unwrap_or(self.trial.task().sandbox)).await
    }

    async fn clean_sandbox(&self, files: &AgentFiles) -> Result<Sandbox, TrialError> {
        let sandbox = self.fresh_sandbox().await?;
        if let AgentFiles::Changed { snapshot, .. } = files {
            sandbox.restore(snapshot, Some(&self.spec.carry)).await?;
        }
        Ok(sandbox)
    }

    /// Where the agent may have tampered with the scorer, a launch without its work shows whether it did.
    async fn run_in(&self, sandbox: &Sandbox) -> Result<Scores, TrialError> {
        let context = Context::new(self.state);
        let mut command = self.command(self.state, &context).await?;
        if let Some((variable, _)) = command.env.iter().find(|it| !fits_in_a_variable(it)) {
            let why = format!("the text is too long for `{variable}`, which holds 128 KiB; use `stdin` or `files`");
            return Ok(self.single(Score::unscored(why)));
        }
        let launch = async {
            let written = self.put_trajectory(sandbox).await?;
            let launched = self.launch(sandbox, &mut command, &context).await?;
            trajectory::remove(sandbox, written).await;
            Ok::<_, TrialError>(launched)
        };
        let launched = Box::pin(launch).await;
        if launched.is_ok() && self.spec.value == ValueFrom::Reward && !self.state.interim {
            logs::keep(self.trial, self.name, sandbox, &command).await;
            self.clear_after_step(sandbox, &command).await?;
        }
        let why_not_started = match launched {
            Ok(Launched::Scored(scores, _)) if self.state.interim => return Ok(scores),
            Ok(Launched::Scored(scores, missing)) => {
                return Box::pin(self.unless_broken(scores, missing, &command)).await;
            }
            Ok(Launched::InReplacedFolder(scores)) => {
                return Ok(match self.launch_without_the_agent(command, &context).await? {
                    Launched::InReplacedFolder(_) => scores,
                    _ => self.single(Score::unscored("the agent replaced the reward folder")),
                });
            }
            Ok(Launched::NotStarted(why)) => why,
            Err(error) if error.is_due_to_reply() => return Err(error),
            Err(error) if error.ends_trial() || error.disposition() == Disposition::Error => error.to_string(),
            Err(error) => return Err(error),
        };
        let score =
            match self.launch_without_the_agent(Command { timeout: Duration::ZERO, ..command }, &context).await? {
                Launched::NotStarted(why) => Score::unscored(why),
                _ => Score::of(0.0).because(format!("the agent's changes broke the scorer: {why_not_started}")),
            };
        Ok(self.single(score))
    }

    async fn launch_without_the_agent(&self, mut command: Command, context: &Context) -> Result<Launched, TrialError> {
        let launch = async { self.launch(&self.fresh_sandbox().await?, &mut command, context).await };
        self.trial.clock.pause_for(launch).await.map_err(|error| error.outside("the scorer"))
    }

    /// `command` keeps the kind of reward folder that it got, so that a second launch gets the same.
    async fn launch(
        &self,
        sandbox: &Sandbox,
        command: &mut Command,
        context: &Context,
    ) -> Result<Launched, TrialError> {
        let Self { spec, trial, .. } = *self;
        // Emptying one of these folders would throw away the work that is to be scored.
        let holds_work = |folder: &str| {
            let mut work = [".", "/tmp"].into_iter().chain(spec.carry.iter().map(String::as_str));
            work.any(|path| sandbox.is_within(path, folder)) || (spec.harbor.is_some() && folder.ends_with('/'))
        };
        let recipient = Recipient { service: spec.service.as_deref(), user: spec.user.as_deref() };
        trial.provisioner().put_files(sandbox, recipient, &spec.files, context, holds_work).await?;
        let rewards = match spec.value {
            ValueFrom::Reward => Some(self.reward_folder(sandbox, command).await?),
            _ => None,
        };
        // An agent that is still at work in this sandbox keeps its own network.
        if !(self.state.interim && spec.place == Place::Live) {
            sandbox.enter(Phase::Scoring);
        }
        if let Some(network) = spec.harbor.as_ref().and_then(|verifier| verifier.network.as_ref()) {
            sandbox.set_network(network)?;
        }
        let mut done = sandbox.exec(command.clone()).await?;
        if let Some(folder) = &rewards {
            done = self.with_output(sandbox, folder, done).await?;
        }
        // A supervisor that stops the worker may send SIGTERM to every process under it, this command included.
        if matches!(done.exit, Exit::Code(TERMINATED))
            && timeout(SIGNAL_DELAY, trial.runtime.signalled(Signal::Halt)).await.is_ok()
        {
            return Err(TrialError::Interrupted);
        }

        let failure = output::failure(&done).map(|failure| format!("[{failure}]")).unwrap_or_default();
        let explanation = output::with_line(output::ending(&done), failure);
        let read = match (&done.exit, rewards) {
            (Exit::NotStarted(_), _) => return Ok(Launched::NotStarted(explanation)),
            (Exit::TimedOut, Some(_)) => Ok(self.single(Score::unscored(&explanation))),
            (Exit::TimedOut, None) => Ok(self.single(Score { cause: Some(Cause::TimedOut), ..Score::of(0.0) })),
            (Exit::Code(_), Some(rewards)) => {
                match (self.reward(sandbox, &rewards).await?, self.reward(sandbox, reward::FOLDER).await?) {
                    // Somebody has put an open folder in place of the closed one.
                    (Err(_), Ok(scores)) => return Ok(Launched::InReplacedFolder(scores)),
                    (read, _) => read,
                }
            }
            (Exit::Code(code), None) => self.printed_scores(*code, &output::text(&done.stdout)),
        };
        let mut scores = match read {
            Ok(scores) => scores,
            Err(why) => self.single(Score::unscored(output::with_line(why, &explanation))),
        };
        if let Some((_, first)) = scores.first_mut().filter(|_| !explanation.is_empty()) {
            first.explanation.get_or_insert(explanation);
        }
        Ok(Launched::Scored(scores, missing::in_output(&done)))
    }

    fn printed_scores(&self, exit_code: i32, stdout: &str) -> Result<Scores, String> {
        match self.spec.value {
            ValueFrom::Stdout => values::last_line(self.name, stdout),
            ValueFrom::Json => values::named(self.name, stdout),
            ValueFrom::Exit | ValueFrom::Reward => Ok(self.single(Score::passed(exit_code == 0))),
        }
    }

    async fn command(&self, state: &TaskState, context: &Context) -> Result<Command, TrialError> {
        let Self { spec, trial, .. } = *self;
        let mut env = trial.provisioner().render_env(&spec.env, context)?;
        // A variable cannot hold a NUL, and a model's text can.
        env.iter_mut().for_each(|(_, value)| *value = value.replace('\0', "\u{fffd}"));
        env.push(("EVALQ_INTERIM".into(), u8::from(state.interim).to_string()));
        // The state holds the target, which an agent that is still at work must not find.
        let hidden = state.interim && spec.place == Place::Live;
        let attachment = (!hidden).then(|| serde_json::to_vec(state).map(|json| ("EVALQ_STATE".into(), json.into())));
        Ok(Command {
            env,
            stdin: spec
                .stdin
                .as_ref()
                .map(|stdin| trial.render(stdin, context))
                .transpose()?
                .unwrap_or_default()
                .into(),
            user: spec.user.clone(),
            service: spec.service.clone(),
            timeout: spec.timeout.map_or(DEFAULT_TIMEOUT, duration),
            max_output: MOST_BYTES,
            attachment: attachment.transpose().context("cannot write the state")?,
            ..Command::new(trial.provisioner().program(&Source::of(spec.run.as_ref(), spec.script.as_ref())).await?)
        })
    }
}
