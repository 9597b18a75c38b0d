//! The `command` scorer, and the three places where it can run.

use std::time::Duration;

use async_trait::async_trait;
use evalq_shared::sample::TaskState;
use evalq_shared::spec::{CommandScorer, Place, ValueFrom};
use evalq_shared::template::Context;
use evalq_shared::trial::{EndedBy, Score, Scores};
use tokio::time::timeout;

use super::reward::RewardFolder;
use super::{Scorer, single, values};
use crate::engine::Signal;
use crate::sandboxes::{Command, DEFAULT_TIMEOUT, Exit, Sandbox, fits_in_a_variable};
use crate::tools::output;
use crate::trial::{AgentFiles, Recipient, duration};
use crate::{Setback, Trial};

/// Of each stream.
const MOST_BYTES: usize = 1 << 20;

#[async_trait]
impl Scorer for CommandScorer {
    async fn score(&self, name: &str, state: &TaskState, trial: &Trial) -> Result<Scores, Setback> {
        let scoring = Scoring { spec: self, name, state, trial };
        match scoring.place_and_run().await {
            // The agent's work broke the sandbox. Were that unscored, an agent could drop out of the mean at will.
            Err(Setback::Ended(_, why)) => Ok(scoring.single(Score::of(0.0).because(why))),
            other => other,
        }
    }
}

/// The exit code of a shell that cannot find a program.
const NOT_FOUND: i32 = 127;
/// The exit code of a command that SIGTERM ended.
const TERMINATED: i32 = 143;
/// How much later than a command the worker may notice a signal that was sent to both.
const SIGNAL_DELAY: Duration = Duration::from_secs(1);

struct Scoring<'a> {
    spec: &'a CommandScorer,
    name: &'a str,
    state: &'a TaskState,
    trial: &'a Trial,
}

/// How far the command got.
enum Reach {
    NotStarted(String),
    /// The reward folder was replaced, by the scorer or by the agent, and the new one holds these.
    InReplacedFolder(Scores),
    Scored(Scores),
}

impl Scoring<'_> {
    fn single(&self, score: Score) -> Scores {
        single(self.name, score)
    }

    async fn place_and_run(&self) -> Result<Scores, Setback> {
        let Self { spec, trial, .. } = *self;
        if spec.place == Place::Live {
            if self.state.interim && (spec.script.is_some() || spec.stdin.is_some() || !spec.env.is_empty()) {
                let name = self.name;
                let warning = format!(
                    "`{name}` ran `live` for `run_scorer`, so the agent could read its `script`, `env` and `stdin`"
                );
                trial.run.note(&trial.host, &warning).await?;
            }
            return match trial.live_sandbox_is_gone() {
                Some(why) => Ok(self.single(Score::unscored(why))),
                None => self.run_in(trial.sandbox().await?).await,
            };
        }
        let files = trial.clock.excusing(trial.agent_files()).await?;
        let sandbox = match (spec.place, &files) {
            (_, AgentFiles::Unavailable(why)) => return Ok(self.single(Score::unscored(why))),
            (Place::Clean, AgentFiles::Untouched | AgentFiles::Changed { .. }) => {
                trial.clock.excusing(self.clean_sandbox(&files)).await?
            }
            _ => trial.clock.excusing(trial.copy_of(&files)).await?,
        };
        self.run_in(&sandbox).await
    }

    async fn fresh_sandbox(&self) -> Result<Sandbox, Setback> {
        self.trial.start_fresh(self.spec.sandbox.as_ref().unwrap_or(self.trial.task().sandbox)).await
    }

    async fn clean_sandbox(&self, files: &AgentFiles) -> Result<Sandbox, Setback> {
        let sandbox = self.fresh_sandbox().await?;
        if let AgentFiles::Changed { snapshot, .. } = files {
            sandbox.restore(snapshot, Some(&self.spec.carry)).await?;
        }
        Ok(sandbox)
    }

    /// Where the agent may have tampered with the scorer, a launch without its work shows whether it did.
    async fn run_in(&self, sandbox: &Sandbox) -> Result<Scores, Setback> {
        let context = Context::new(self.state);
        let mut command = self.command(&context).await?;
        self.check_variables(&command).await?;
        let score = match self.launch(sandbox, &mut command, &context).await {
            Ok(Reach::Scored(scores)) => return Ok(scores),
            Ok(Reach::InReplacedFolder(scores)) => match self.launch_without_the_agent(command, &context).await? {
                Reach::InReplacedFolder(_) => return Ok(scores),
                _ => Score::unscored("the agent replaced the reward folder"),
            },
            Ok(Reach::NotStarted(why)) | Err(Setback::Fatal(why) | Setback::Ended(_, why)) => {
                match self.launch_without_the_agent(Command { timeout: Duration::ZERO, ..command }, &context).await? {
                    Reach::NotStarted(why) => Score::unscored(why),
                    _ => Score::of(0.0).because(format!("the agent's changes broke the scorer: {why}")),
                }
            }
            Err(setback) => return Err(setback),
        };
        Ok(self.single(score))
    }

    /// Leaving a trial unscored for the length of its answer would let a model drop out of the mean.
    async fn check_variables(&self, command: &Command) -> Result<(), Setback> {
        let Self { spec, name, state, trial } = *self;
        let Some((variable, _)) = command.env.iter().find(|it| !fits_in_a_variable(it)) else { return Ok(()) };
        let at_start = trial.render_env(&spec.env, &Context::new(&state.at_start())).unwrap_or_default();
        if !at_start.iter().all(fits_in_a_variable) {
            return Ok(());
        }
        let why = format!("the model's text is too long for `{variable}`, which holds 128 KiB");
        trial.run.note(&trial.host, &format!("`{name}` gave 0 where {why}; use `stdin` or `files`")).await?;
        Err(Setback::Ended(EndedBy::Sandbox, why))
    }

    async fn launch_without_the_agent(&self, mut command: Command, context: &Context) -> Result<Reach, Setback> {
        let launch = async { self.launch(&self.fresh_sandbox().await?, &mut command, context).await };
        self.trial.clock.excusing(launch).await.map_err(|setback| setback.not_the_models("the scorer"))
    }

    /// `command` keeps the kind of reward folder that it got, so that a second launch gets the same.
    async fn launch(&self, sandbox: &Sandbox, command: &mut Command, context: &Context) -> Result<Reach, Setback> {
        let Self { spec, name, trial, .. } = *self;
        // Emptying one of these folders would throw away the work that is to be scored.
        let holds_work = |folder: &str| {
            let mut work = [".", "/tmp"].into_iter().chain(spec.carry.iter().map(String::as_str));
            work.any(|path| sandbox.is_within(path, folder))
        };
        let recipient = Recipient { service: spec.service.as_deref(), user: spec.user.as_deref() };
        trial.put_files(sandbox, recipient, &spec.files, context, holds_work).await?;
        let rewards = match spec.value {
            ValueFrom::Reward => Some(RewardFolder::give_to(command, sandbox).await?),
            _ => None,
        };
        let done = sandbox.exec(command.clone()).await?;
        // A supervisor that stops the worker may send SIGTERM to every process under it, this command included.
        if matches!(done.exit, Exit::Code(TERMINATED))
            && timeout(SIGNAL_DELAY, trial.run.signalled(&trial.host, Signal::Halt)).await.is_ok()
        {
            return Err(Setback::Halted);
        }

        if matches!(done.exit, Exit::Code(NOT_FOUND)) && !self.state.interim {
            let note = format!("`{name}` exited with {NOT_FOUND} in some trials: a program that it runs is missing");
            trial.run.note(&trial.host, &note).await?;
        }

        let failure = output::failure(&done).map(|failure| format!("[{failure}]")).unwrap_or_default();
        let explanation = output::with_line(output::ending(&done), failure);
        let read = match (&done.exit, rewards) {
            (Exit::NotStarted(_), _) => return Ok(Reach::NotStarted(explanation)),
            (Exit::TimedOut, Some(_)) => Ok(self.single(Score::unscored(&explanation))),
            (Exit::TimedOut, None) => Ok(self.single(Score::of(0.0))),
            (Exit::Code(_), Some(rewards)) => match (rewards.scores(name).await?, rewards.open_scores(name).await?) {
                (Err(_), Some(scores)) => return Ok(Reach::InReplacedFolder(scores)),
                (read, _) => read,
            },
            (Exit::Code(code), None) => self.printed_scores(*code, &output::text(&done.stdout)),
        };
        let mut scores = match read {
            Ok(scores) => scores,
            Err(why) => return Ok(Reach::Scored(self.single(Score::unscored(output::with_line(why, explanation))))),
        };
        if let Some((_, first)) = scores.first_mut().filter(|_| !explanation.is_empty()) {
            first.explanation.get_or_insert(explanation);
        }
        Ok(Reach::Scored(scores))
    }

    fn printed_scores(&self, exit_code: i32, stdout: &str) -> Result<Scores, String> {
        match self.spec.value {
            ValueFrom::Stdout => values::last_line(self.name, stdout),
            ValueFrom::Json => values::named(self.name, stdout),
            ValueFrom::Exit | ValueFrom::Reward => Ok(self.single(Score::passed(exit_code == 0))),
        }
    }

    async fn command(&self, context: &Context) -> Result<Command, Setback> {
        let Self { spec, state, trial, .. } = *self;
        let mut env = trial.render_env(&spec.env, context)?;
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
            attachment: attachment.transpose().map_err(|error| Setback::Fatal(error.to_string()))?,
            ..Command::new(trial.program(spec.run.as_deref(), spec.script.as_deref()).await?)
        })
    }
}
