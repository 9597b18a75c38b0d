//! The `command` scorer, and the three places where it can run.

use std::time::Duration;

use async_trait::async_trait;
use evalq_shared::sample::TaskState;
use evalq_shared::spec::{CommandScorer, Place, ValueFrom};
use evalq_shared::template::Context;
use evalq_shared::trial::{Score, Scores};

use super::{Scorer, single, values};
use crate::sandboxes::{Command, Exit, Output, Sandbox};
use crate::tools::output;
use crate::trial::{AgentFiles, duration};
use crate::{Setback, Trial};

const DEFAULT_TIMEOUT: f64 = 180.0;
/// Of each stream, and of a reward file.
const MOST_BYTES: usize = 1 << 20;
const REWARD_FOLDER: &str = "/logs/verifier";
/// How long a reward file is watched for a writer other than the verifier.
const PLANT_WATCH: Duration = Duration::from_millis(1200);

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
        let (context, service) = (Context::new(state), spec.service.as_deref());
        trial.put_files(sandbox, service, &spec.files, &context).await?;
        if spec.value == ValueFrom::Reward {
            sandbox.reset_folder(service, REWARD_FOLDER).await?;
        }
        let done = sandbox.exec(self.command(&context).await?).await?;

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
            (Exit::Code(_), ValueFrom::Reward) => self.or_unscored(self.reward(sandbox).await?, &explanation),
        };
        if let Some((_, first)) = scores.first_mut().filter(|_| !explanation.is_empty()) {
            first.explanation.get_or_insert(explanation);
        }
        Ok(scores)
    }

    fn or_unscored(&self, read: Result<Scores, String>, explanation: &str) -> Scores {
        read.unwrap_or_else(|why| self.single(Score::unscored(output::with_line(why, explanation))))
    }

    async fn command(&self, context: &Context) -> Result<Command, Setback> {
        let Self { spec, state, trial, .. } = *self;
        let mut env = trial.render_env(&spec.env, context)?;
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

    async fn reward(&self, sandbox: &Sandbox) -> Result<Result<Scores, String>, Setback> {
        let service = self.spec.service.as_deref();
        let read = async || {
            let read = async |file| sandbox.read(service, &format!("{REWARD_FOLDER}/{file}"), MOST_BYTES).await;
            Ok::<_, Setback>((read("reward.json").await?, read("reward.txt").await?))
        };
        let (json, text) = read().await?;
        if self.spec.place == Place::Live && sandbox.has_background().await? {
            // The verifier has ended, so a reward that comes back is being written by something that the agent left.
            sandbox.reset_folder(service, REWARD_FOLDER).await?;
            tokio::time::sleep(PLANT_WATCH).await;
            if read().await? != (None, None) {
                return Ok(Err("a process that the agent left behind writes reward files".into()));
            }
        }
        Ok(values::reward(self.name, json.as_deref(), text.as_deref()))
    }
}

fn stdout(done: &Output) -> String {
    output::text(&done.stdout)
}
