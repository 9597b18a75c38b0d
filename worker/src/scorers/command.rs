//! The `command` scorer, and the three places where it can run.

use std::time::Duration;

use async_trait::async_trait;
use evalq_shared::sample::TaskState;
use evalq_shared::spec::{CommandScorer, Place, ValueFrom};
use evalq_shared::template::Context;
use evalq_shared::transcript::Message;
use evalq_shared::trial::{Cause, Pending, Score, Scores};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use super::missing::{self, Missing};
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
    /// With what it printed that it did not find.
    Scored(Scores, Vec<Missing>),
}

/// What a trial can show about the things that its scorer lacked in others.
#[derive(Clone, Copy, Debug)]
enum Evidence {
    /// It lacked nothing, on files that the agent had changed.
    Ran,
    /// It gave more than 0.
    Passed,
}

fn passed(scores: &Scores) -> bool {
    scores.values().next().is_some_and(|score| score.value.is_some_and(|value| value > 0.0))
}

impl Scoring<'_> {
    fn single(&self, score: Score) -> Scores {
        single(self.name, score)
    }

    async fn place_and_run(&self) -> Result<Scores, Setback> {
        let Self { spec, trial, .. } = *self;
        if spec.place == Place::Live {
            // Validation refuses this, but a stored run may be older than that.
            if let Some(key) = spec.exposed_key().filter(|_| self.state.interim) {
                return Ok(self.single(Score::unscored(format!("the agent could read the scorer's `{key}`"))));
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
        let mut command = self.command(self.state, &context).await?;
        if let Some((variable, _)) = command.env.iter().find(|it| !fits_in_a_variable(it)) {
            let why = format!("the text is too long for `{variable}`, which holds 128 KiB; use `stdin` or `files`");
            return Ok(self.single(Score::unscored(why)));
        }
        let score = match self.launch(sandbox, &mut command, &context).await {
            Ok(Reach::Scored(scores, _)) if self.state.interim => return Ok(scores),
            Ok(Reach::Scored(scores, missing)) => return Box::pin(self.unless_broken(scores, missing)).await,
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

    /// A scorer that lacks a program or module gives no score, unless that is shown to be the model's to supply.
    async fn unless_broken(&self, scores: Scores, mut missing: Vec<Missing>) -> Result<Scores, Setback> {
        let Self { spec, state, trial, .. } = *self;
        let (lacks_nothing, is_verifier) = (missing.is_empty(), spec.value == ValueFrom::Reward);
        // A Harbor task has no `agent_supplies`, so its instruction stands in for that.
        let instruction = if is_verifier { state.input.messages() } else { Vec::new() };
        missing.retain(|it| {
            !spec
                .agent_supplies
                .iter()
                .map(String::as_str)
                .chain(instruction.iter().map(Message::content))
                .any(|text| it.is_named_in(text))
        });
        let own = scores.values().next().cloned().unwrap_or_default();
        // With no number printed, the scorer crashed on what the model failed to supply.
        let value = own.value.or((!is_verifier).then_some(0.0));
        let Some((lacking, evidence)) = self.lacks_anyway(&missing, passed(&scores)).await? else {
            if passed(&scores) {
                trial.run.supplied(&trial.host, &self.key(Evidence::Passed)?).await?;
            }
            if passed(&scores) || (lacks_nothing && own.cause.is_none() && trial.has_agent_files()) {
                trial.run.supplied(&trial.host, &self.key(Evidence::Ran)?).await?;
            }
            return Ok(if own.value.is_none() && !lacks_nothing {
                self.single(Score { value, ..own })
            } else {
                scores
            });
        };
        let why = format!(
            "the scorer lacks `{}`, even in a fresh sandbox. Install it, or list it in `agent_supplies`",
            lacking.name
        );
        let unscored = Score::unscored(output::with_line(why, own.explanation.as_deref().unwrap_or_default()));
        // Other rows say nothing about what only this one needs, unless an agent could have supplied it.
        let is_rows_own = self.row_names(std::slice::from_ref(lacking));
        let pending = Pending { key: self.key(evidence)?, value, explanation: own.explanation };
        let pending = (!is_rows_own && !passed(&scores)).then(|| Box::new(pending));
        Ok(self.single(Score { pending, ..unscored }))
    }

    /// The first of `missing` that the scorer also lacks with none of the model's work, and what would clear it.
    async fn lacks_anyway<'m>(
        &self,
        missing: &'m [Missing],
        has_passed: bool,
    ) -> Result<Option<(&'m Missing, Evidence)>, Setback> {
        let Self { spec, trial, .. } = *self;
        if missing.is_empty()
            || (!has_passed && trial.run.is_supplied(&self.key(Evidence::Passed)?) && !self.row_names(missing))
        {
            return Ok(None);
        }
        let state = self.state.at_start();
        let context = Context::new(&state);
        // A template that cannot do without the model's reply gets the real one.
        let (mut command, context) = match self.command(&state, &context).await {
            Ok(command) => (command, context),
            Err(_) => (self.command(self.state, &Context::new(self.state)).await?, Context::new(self.state)),
        };
        let sandbox = self.fresh_sandbox().await?;
        let launched = match self.launch(&sandbox, &mut command, &context).await {
            Err(Setback::Unfit(_)) => self.launch(&sandbox, &mut command, &Context::new(self.state)).await,
            launched => launched,
        };
        let (fresh_scores, fresh_missing) = match launched.map_err(|setback| setback.not_the_models("the scorer"))? {
            Reach::Scored(scores, missing) => (scores, missing),
            _ => Default::default(),
        };
        // A pass counts unless no work at all passes too, as it does with `missing-program | tail`.
        if has_passed && !passed(&fresh_scores) {
            return Ok(None);
        }
        if let Some(same) = missing.iter().find(|it| fresh_missing.contains(it)) {
            return Ok(Some((same, Evidence::Ran)));
        }
        // With no work to score, the scorer may have stopped before it needed the name.
        for it in missing {
            if let Some(probe) = it.probe(&command, spec.files.keys())
                && matches!(sandbox.exec(probe).await?.exit, Exit::Code(0))
            {
                return Ok(Some((it, Evidence::Passed)));
            }
        }
        Ok(None)
    }

    fn row_names(&self, missing: &[Missing]) -> bool {
        !self.trial.run.plan.lane().keeps_sandbox()
            && missing.iter().any(|it| it.is_named_in(&self.state.row.to_string()))
    }

    /// Names one kind of evidence about this scorer on this image.
    fn key(&self, evidence: Evidence) -> Result<String, Setback> {
        let Self { spec, name, state, trial } = *self;
        let sandbox = spec.sandbox.as_ref().unwrap_or(trial.task().sandbox);
        let image = sandbox.image.as_ref().or(sandbox.build.as_ref());
        let image = image.map(|image| trial.render(image, &Context::new(&state.at_start()))).transpose()?;
        Ok(format!("{evidence:?}-{}", hex::encode(&Sha256::digest(json!([name, spec, image]).to_string())[..8])))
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

        let failure = output::failure(&done).map(|failure| format!("[{failure}]")).unwrap_or_default();
        let explanation = output::with_line(output::ending(&done), failure);
        let read = match (&done.exit, rewards) {
            (Exit::NotStarted(_), _) => return Ok(Reach::NotStarted(explanation)),
            (Exit::TimedOut, Some(_)) => Ok(self.single(Score::unscored(&explanation))),
            (Exit::TimedOut, None) => Ok(self.single(Score { cause: Some(Cause::TimedOut), ..Score::of(0.0) })),
            (Exit::Code(_), Some(rewards)) => match (rewards.scores(name).await?, rewards.open_scores(name).await?) {
                (Err(_), Some(scores)) => return Ok(Reach::InReplacedFolder(scores)),
                (read, _) => read,
            },
            (Exit::Code(code), None) => self.printed_scores(*code, &output::text(&done.stdout)),
        };
        let mut scores = match read {
            Ok(scores) => scores,
            Err(why) => self.single(Score::unscored(output::with_line(why, &explanation))),
        };
        if let Some((_, first)) = scores.first_mut().filter(|_| !explanation.is_empty()) {
            first.explanation.get_or_insert(explanation);
        }
        Ok(Reach::Scored(scores, missing::in_output(&done)))
    }

    fn printed_scores(&self, exit_code: i32, stdout: &str) -> Result<Scores, String> {
        match self.spec.value {
            ValueFrom::Stdout => values::last_line(self.name, stdout),
            ValueFrom::Json => values::named(self.name, stdout),
            ValueFrom::Exit | ValueFrom::Reward => Ok(self.single(Score::passed(exit_code == 0))),
        }
    }

    async fn command(&self, state: &TaskState, context: &Context) -> Result<Command, Setback> {
        let Self { spec, trial, .. } = *self;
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
