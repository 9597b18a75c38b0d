//! The `command` scorer, and the three places where it can run.

use std::time::Duration;

use async_trait::async_trait;
use evalq_shared::sample::TaskState;
use evalq_shared::spec::{CommandScorer, Place, ValueFrom};
use evalq_shared::template::Context;
use evalq_shared::trial::{EndedBy, Score, Scores};

use super::reward::RewardFolder;
use super::{Scorer, single, values};
use crate::sandboxes::{Command, Exit, Output, Sandbox, fits_in_a_variable};
use crate::tools::output;
use crate::trial::{AgentFiles, duration};
use crate::{Setback, Trial};

const DEFAULT_TIMEOUT: f64 = 180.0;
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

struct Scoring<'a> {
    spec: &'a CommandScorer,
    name: &'a str,
    state: &'a TaskState,
    trial: &'a Trial,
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
        let sandbox = match (spec.place, trial.clock.excusing(trial.agent_files()).await?) {
            (_, AgentFiles::Unavailable(why)) => return Ok(self.single(Score::unscored(why))),
            (Place::Clean, files @ (AgentFiles::Untouched | AgentFiles::Changed { .. })) => {
                trial.clock.excusing(self.clean_sandbox(&files)).await?
            }
            (_, files) => trial.clock.excusing(trial.copy_of(&files)).await?,
        };
        self.run_in(&sandbox).await
    }

    async fn clean_sandbox(&self, files: &AgentFiles) -> Result<Sandbox, Setback> {
        let sandbox = self.trial.start_fresh(self.spec.sandbox.as_ref().unwrap_or(self.trial.task().sandbox)).await?;
        if let AgentFiles::Changed { snapshot, .. } = files {
            sandbox.restore(snapshot, Some(&self.spec.carry)).await?;
        }
        Ok(sandbox)
    }

    async fn run_in(&self, sandbox: &Sandbox) -> Result<Scores, Setback> {
        let Self { spec, name, state, trial } = *self;
        let context = Context::new(state);
        let command = self.command(&context).await?;
        self.check_variables(&command).await?;
        let done = self.launch(sandbox, command.clone(), &context).await;
        if let Ok((Output { exit: Exit::NotStarted(why), .. }, _)) | Err(Setback::Fatal(why)) = &done
            && trial.clock.excusing(self.starts_without_the_agent(command, &context)).await?
        {
            return Err(Setback::Ended(EndedBy::Sandbox, format!("the agent's changes broke the scorer: {why}")));
        }
        let (done, rewards) = done?;

        let explanation = output::with_line(
            output::ending(&done),
            output::failure(&done).map(|f| format!("[{f}]")).unwrap_or_default(),
        );
        let mut scores = match (&done.exit, spec.value) {
            (Exit::NotStarted(_), _) | (Exit::TimedOut, ValueFrom::Reward) => self.single(Score::default()),
            (Exit::TimedOut, _) => self.single(Score::of(0.0)),
            (Exit::Code(code), ValueFrom::Exit) => self.single(Score::passed(*code == 0)),
            (Exit::Code(_), ValueFrom::Stdout) => {
                self.or_unscored(values::last_line(name, &stdout(&done)), &explanation)
            }
            (Exit::Code(_), ValueFrom::Json) => self.or_unscored(values::named(name, &stdout(&done)), &explanation),
            (Exit::Code(_), ValueFrom::Reward) => self.or_unscored(rewards.scores(name).await?, &explanation),
        };
        if let Some((_, first)) = scores.first_mut().filter(|_| !explanation.is_empty()) {
            first.explanation.get_or_insert(explanation);
        }
        Ok(scores)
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

    async fn launch<'a>(
        &'a self,
        sandbox: &'a Sandbox,
        command: Command,
        context: &Context,
    ) -> Result<(Output, RewardFolder<'a>), Setback> {
        let Self { spec, trial, .. } = *self;
        // Emptying one of these folders would throw away the work that is to be scored.
        let holds_work = |folder: &str| {
            let mut work = [".", "/tmp"].into_iter().chain(spec.carry.iter().map(String::as_str));
            work.any(|path| sandbox.is_within(path, folder))
        };
        trial.put_files(sandbox, spec.service.as_deref(), &spec.files, context, holds_work).await?;
        let mut rewards = RewardFolder::new(sandbox, spec.service.as_deref());
        if spec.value == ValueFrom::Reward {
            rewards.clear(spec.place).await?;
        }
        Ok((sandbox.exec(command).await?, rewards))
    }

    /// Tells a scorer that is wrong in itself from one whose interpreter, user or folders the agent took away.
    async fn starts_without_the_agent(&self, command: Command, context: &Context) -> Result<bool, Setback> {
        let Self { spec, trial, .. } = *self;
        let fresh = trial.start_fresh(spec.sandbox.as_ref().unwrap_or(trial.task().sandbox)).await?;
        let done = self.launch(&fresh, Command { timeout: Duration::ZERO, ..command }, context).await;
        let (done, _) = done.map_err(|error| error.not_the_models("the scorer"))?;
        Ok(!matches!(done.exit, Exit::NotStarted(_)))
    }

    fn or_unscored(&self, read: Result<Scores, String>, explanation: &str) -> Scores {
        read.unwrap_or_else(|why| self.single(Score::unscored(output::with_line(why, explanation))))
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
            timeout: duration(spec.timeout.unwrap_or(DEFAULT_TIMEOUT)),
            max_output: MOST_BYTES,
            attachment: attachment.transpose().map_err(|error| Setback::Fatal(error.to_string()))?,
            ..Command::new(trial.program(spec.run.as_deref(), spec.script.as_deref()).await?)
        })
    }
}

fn stdout(done: &Output) -> String {
    output::text(&done.stdout)
}
