//! One trial: the model's part, then scoring, going on from wherever its last checkpoint stands.

mod agent;
mod calls;
mod checkpoints;
mod clock;
mod monitor;
mod provision;
mod proxy;
mod scoring;
mod turns;
mod user;
mod workspace;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use evalq_shared::providers::Price;
use evalq_shared::sample::{Sample, TaskState};
use evalq_shared::spec::Task;
use evalq_shared::store::{Checkpoint, patiently};
use evalq_shared::template::Context;
use evalq_shared::transcript::{Message, Reply, Stop, Usage};
use evalq_shared::trial::{EndedBy, Lease, Outcome};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use self::checkpoints::Progress;
use self::clock::Clock;
pub(crate) use self::clock::duration;
pub(crate) use self::provision::{Recipient, script_program};
pub(crate) use self::workspace::AgentFiles;
use self::workspace::Workspace;
use crate::Setback;
use crate::engine::{Host, Run, Signal};
use crate::models::{Caller, ModelError};
use crate::tools::SUBMIT;

/// How long a command that was interrupted gets to hand over what it printed.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// A trial in progress, as tools and scorers see it.
pub struct Trial {
    pub(crate) host: Arc<Host>,
    pub(crate) run: Arc<Run>,
    pub(crate) lease: Lease,
    pub(crate) clock: Clock,
    state: TaskState,
    /// How many messages the transcript began with. Replies among them are examples, not the model's turns.
    opening: usize,
    turns: u32,
    /// Of the model under test.
    usage: Usage,
    /// The seconds that earlier attempts waited, and when the model's part began in this one while it lasts.
    waited: (f64, Option<Instant>),
    workspace: Workspace,
    progress: Progress,
}

impl Trial {
    pub(crate) fn new(
        host: Arc<Host>,
        run: Arc<Run>,
        lease: Lease,
        (sample, epoch): (Sample, u32),
        checkpoint: Checkpoint,
        sandbox_seat: Option<OwnedSemaphorePermit>,
    ) -> Self {
        let eval = &run.plan.eval;
        Self {
            clock: Clock::stopped(eval.task(&sample.id).limits.time, checkpoint.seconds),
            state: TaskState::new(sample, epoch, eval.params.clone()),
            opening: 0,
            turns: 0,
            usage: checkpoint.usage,
            waited: (checkpoint.waited, None),
            workspace: Workspace::new(checkpoint.files.clone(), sandbox_seat),
            progress: Progress::new(checkpoint),
            host,
            run,
            lease,
        }
    }

    /// What the trial knows so far.
    pub fn state(&self) -> &TaskState {
        &self.state
    }

    pub(crate) fn task(&self) -> Task<'_> {
        self.run.plan.eval.task(&self.state.sample_id)
    }

    pub(crate) fn render(&self, template: &str, context: &Context) -> Result<String, Setback> {
        self.host.templates.render(template, context).map_err(|error| Setback::of_template(error, template))
    }

    pub(crate) async fn play(&mut self) -> Result<Outcome, Setback> {
        self.recall().await?;
        let ended_by = match self.progress.ended_by() {
            Some(ended_by) => ended_by,
            None => self.generate().await?,
        };
        let scores = self.score_finally(ended_by).await?;
        Ok(Outcome { ended_by: Some(ended_by), scores, ..self.outcome_so_far() })
    }

    pub(crate) fn outcome_so_far(&self) -> Outcome {
        let seconds = self.clock.elapsed().as_secs_f64();
        Outcome {
            output: self.state.output.clone(),
            usage: self.usage,
            seconds,
            waited: self.waited(),
            ..Outcome::default()
        }
    }

    fn waited(&self) -> f64 {
        let since = |began: Instant| began.elapsed().saturating_sub(self.clock.elapsed()).as_secs_f64();
        self.waited.0 + self.waited.1.map_or(0.0, since)
    }

    /// Loads the transcript that the checkpoint covers.
    async fn recall(&mut self) -> Result<(), Setback> {
        let covered = self.progress.stored_messages();
        if covered == 0 {
            return Ok(());
        }
        let store = &self.host.services.store;
        let history = Box::pin(patiently(|| store.history(&self.run.id, self.lease.trial, covered))).await?;
        // A command-line agent writes its own opening, and all the replies in it are its model's.
        self.opening = match self.task().agent {
            Some(_) => 0,
            None => self.state.input.messages().len() + usize::from(self.run.plan.eval.system.is_some()),
        };
        history.into_iter().for_each(|message| self.append(message));
        Ok(())
    }

    async fn generate(&mut self) -> Result<EndedBy, Setback> {
        if let Some(original) = &self.run.plan.rescores {
            return Err(Setback::Fatal(format!("the model did not finish this trial in run {original}")));
        }
        self.pin_images().await?;
        self.waited.1 = Instant::now().checked_sub(self.clock.elapsed());
        self.clock.excuse(false);
        let plan = self.run.plan.clone();
        let result = match plan.eval.task(&self.state.sample_id).agent {
            Some(agent) => Box::pin(self.run_agent(agent)).await,
            None => self.take_turns().await,
        };
        self.clock.excuse(true);
        self.waited = (self.waited(), None);
        let was_cut_off = self.replies().next().is_some_and(|(_, reply)| reply.stop == Some(Stop::Length));
        match result.or_else(|setback| self.ending(setback))? {
            EndedBy::Reply | EndedBy::Stalled | EndedBy::User | EndedBy::Exit if was_cut_off => Ok(EndedBy::Length),
            ended_by => Ok(ended_by),
        }
    }

    fn ending(&self, setback: Setback) -> Result<EndedBy, Setback> {
        match setback {
            Setback::Ended(EndedBy::Context, why) if self.turns == 0 => {
                Err(Setback::Fatal(format!("the first request did not fit: {why}")))
            }
            Setback::Ended(ended_by, _) => Ok(ended_by),
            other => Err(other),
        }
    }

    fn append(&mut self, message: Message) {
        match &message {
            Message::Assistant(reply) if self.state.messages.len() >= self.opening => {
                self.turns += 1;
                if !reply.content.trim().is_empty() {
                    self.state.output.clone_from(&reply.content);
                }
            }
            Message::Tool(result) if result.name == SUBMIT && result.error.is_none() && self.task().agent.is_none() => {
                if let Some(answer) = self.submitted_answer() {
                    self.state.output = answer;
                }
            }
            _ => {}
        }
        self.state.messages.push(message);
    }

    fn append_reply(&mut self, reply: Reply) {
        self.usage += reply.usage.unwrap_or_default();
        self.append(Message::Assistant(reply));
    }

    /// The limit, if any, that forbids another turn.
    fn limit_reached(&self) -> Option<EndedBy> {
        let limits = self.task().limits;
        let reached = [
            (EndedBy::Time, self.clock.has_run_out()),
            (EndedBy::Turns, self.turns >= limits.turns),
            (EndedBy::Tokens, limits.tokens.is_some_and(|limit| self.usage.tokens() >= limit)),
            (EndedBy::Cost, limits.cost.zip(self.usage.cost).is_some_and(|(limit, cost)| cost >= limit)),
        ];
        reached.into_iter().find_map(|(limit, reached)| reached.then_some(limit))
    }

    /// Gives up `work`, which must leave nothing half-done, when time runs out or the worker must leave.
    async fn within_time<T>(&self, work: impl Future<Output = Result<T, Setback>>) -> Result<T, Setback> {
        tokio::select! {
            biased;
            result = work => result,
            () = self.clock.run_out() => Err(Setback::Ended(EndedBy::Time, "the trial's time ran out".into())),
            () = self.run.signalled(&self.host, Signal::DropTurn) => Err(Setback::Halted),
        }
    }

    /// Stops the sandbox's commands, and waits briefly for `running`, which is one of them, to hand over its output.
    async fn interrupt<T>(&self, running: impl Future<Output = T>) -> Option<T> {
        self.interrupt_commands().await;
        timeout(LAST_WORDS, running).await.ok()
    }
}

#[async_trait]
impl Caller for Trial {
    async fn admit(&self) -> Result<(), ModelError> {
        let Self { host, run, .. } = self;
        let checks = async {
            host.ledger.until_sure().await;
            if run.signal(host) == Signal::Go {
                let exhausted = run.meter.exhausted(host).await;
                match exhausted.map_err(|error| ModelError::Unavailable(error.to_string()))? {
                    Some(reason) => run.pause(host, &reason).await,
                    None => return Ok(()),
                }
            }
            Err(ModelError::Halted)
        };
        self.clock.excusing(checks).await
    }

    async fn halted(&self) {
        self.run.signalled(&self.host, Signal::Halt).await;
    }

    fn price(&self, model: &str) -> Option<Price> {
        self.run.plan.prices.get(model).copied()
    }

    async fn spent(&self, usage: Usage) {
        self.clock.excusing(self.run.meter.add(&self.host, usage)).await;
    }

    fn excuse(&self, waiting: bool) {
        self.clock.excuse(waiting);
    }

    fn refund(&self, lost: Duration) {
        self.clock.refund(lost);
    }
}
