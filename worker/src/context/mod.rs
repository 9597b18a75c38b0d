//! [`TrialContext`]: all that a solver, a tool or a scorer can see and do.

mod calls;
mod checkpoints;
mod clock;
mod error;
mod fork;
mod log;
mod provision;
mod runtime;
mod saved;
mod scorer;
mod testing;
mod workspace;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use evalq_core::checkpoint::Checkpoint;
use evalq_core::events::{Event, StoreChange};
use evalq_core::plan::{Plan, SolverSpec, Task};
use evalq_core::sample::TaskState;
use evalq_core::transcript::{Message, Usage};
use evalq_core::trial::{EndedBy, Outcome, Scores};
use evalq_evalfile::template::{Context, Templates};
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::time::timeout;

pub use self::calls::Prompt;
pub(crate) use self::calls::UncountedCall;
use self::checkpoints::Checkpoints;
pub use self::clock::Clock;
pub(crate) use self::clock::duration;
pub use self::error::{Disposition, TrialError};
use self::fork::RecordedTurn;
pub(crate) use self::fork::recorded_turns;
use self::log::EventLog;
pub(crate) use self::provision::{Provisioner, Recipient, prepare_with};
pub(crate) use self::runtime::{Asset, Runtime, SandboxHost, Signal};
pub use self::saved::{Blobs, reopen};
pub(crate) use self::scorer::Scorers;
pub use self::scorer::{Scorer, single};
pub use self::testing::TestTrial;
pub(crate) use self::workspace::AgentFiles;
use self::workspace::Workspace;
use crate::sandboxes::{Command, Output, Program, Sandbox, SandboxError};

/// How long a command that was interrupted gets to hand over what it printed.
const OUTPUT_GRACE: Duration = Duration::from_secs(3);
/// A shorter wait is not worth an event.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

/// What the trials of one run share.
pub(crate) struct RunContext {
    pub plan: Arc<Plan>,
    pub templates: Arc<Templates>,
    pub scorers: Scorers,
    /// Of a fork.
    pub recorded: Vec<RecordedTurn>,
    checkpoint_interval: Duration,
}

impl RunContext {
    pub fn new(plan: Arc<Plan>, templates: Arc<Templates>, scorers: Scorers, checkpoint_interval: Duration) -> Self {
        Self { plan, templates, scorers, recorded: Vec::new(), checkpoint_interval }
    }
}

/// A trial in progress. A solver may add to its transcript, while tools and scorers only read it.
pub struct TrialContext {
    pub(crate) run: Arc<RunContext>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) log: EventLog,
    pub(crate) clock: Arc<Clock>,
    pub(crate) workspace: Workspace,
    pub(crate) checkpoints: Checkpoints,
    /// The turns and the usage of the model under test.
    used: Mutex<(u32, Usage)>,
}

impl TrialContext {
    pub(crate) fn new(run: Arc<RunContext>, runtime: Arc<dyn Runtime>, state: TaskState, from: Checkpoint) -> Self {
        let task = run.plan.task(&state.sample_id);
        // A command-line agent writes its own opening.
        let opening = match task.solver {
            SolverSpec::Agent(_) => 0,
            _ => state.input.count() + usize::from(run.plan.system.is_some()),
        };
        Self {
            clock: Arc::new(Clock::new(task.limits.time, from.seconds, from.waited)),
            log: EventLog::new(state, opening),
            used: Mutex::new((0, from.usage)),
            workspace: Workspace::new(from.files.clone()),
            checkpoints: Checkpoints::new(from, run.checkpoint_interval),
            runtime,
            run,
        }
    }

    /// The sample, the transcript and the output so far.
    pub fn state(&self) -> &TaskState {
        self.log.state()
    }

    /// Everything that has happened so far.
    pub fn events(&self) -> Vec<Event> {
        self.log.events_from(0)
    }

    /// The time that is charged to `limits.time`.
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Adds a message to the transcript. One from the assistant becomes the output, unless it is blank.
    pub fn record(&mut self, message: Message) {
        self.log.append(Event::Message(message));
    }

    /// Makes this the answer that scorers read, until the model next says something.
    pub fn set_output(&mut self, text: impl Into<String>) {
        self.log.append(Event::Output { text: text.into() });
    }

    /// JSON that the trial's solver, tools and scorers keep for each other. It is saved with the log.
    pub fn store(&self) -> Map<String, Value> {
        self.log.store()
    }

    pub fn change_store(&self, change: StoreChange) {
        self.log.note(Event::Store(change));
    }

    /// Runs one of the eval's scorers on the work so far. The result is no part of the final scores.
    pub async fn score(&self, name: &str) -> Result<Scores, TrialError> {
        self.run.scorers.score(name, &TaskState { interim: true, ..self.state().clone() }, self).await
    }

    /// The agent's own sandbox, which this starts if need be. Starting it is not charged to the trial's time.
    pub async fn sandbox(&self) -> Result<&Arc<Sandbox>, TrialError> {
        match (self.workspace.started(), self.workspace.why_gone()) {
            (Some(sandbox), _) => Ok(sandbox),
            // One that is restored without the agent's processes could give a wrong score.
            (None, Some(why)) => Err(TrialError::permanent(why)),
            (None, None) => Box::pin(self.start_sandbox()).await,
        }
    }

    async fn start_sandbox(&self) -> Result<&Arc<Sandbox>, TrialError> {
        let mut spec = Cow::Borrowed(self.task().sandbox);
        // A scorer's sandbox has no use for the agent.
        if let (SolverSpec::Agent(agent), None) = (self.task().solver, self.plan().rescores.as_ref())
            && let Some(named) = self.plan().named_agent(agent)
        {
            let installed = self.wait_for("installing the agent", self.runtime.install(&named.package)).await;
            spec.to_mut().programs = Some(installed?);
        }
        self.wait_for("the sandbox", self.workspace.start(&Provisioner { spec: &spec, ..self.provisioner() })).await
    }

    /// Runs a command in the agent's sandbox.
    pub async fn exec(&self, command: Command) -> Result<Output, TrialError> {
        let (user, service) = (command.user.clone(), command.service.clone());
        let refusal = match self.sandbox().await?.exec(command).await {
            Err(refusal @ SandboxError::Refused(_)) => refusal,
            done => return Ok(done?),
        };
        // The command's user is missing. If a fresh sandbox has it, the agent removed it.
        let fresh = self.fresh_sandbox().await?;
        fresh.exec(Command { user, service, ..Command::new(Program::Shell("true".into())) }).await?;
        Err(TrialError::Ended(EndedBy::Sandbox, refusal.to_string()))
    }

    /// Another sandbox, as the agent first found its own.
    pub(crate) async fn fresh_sandbox(&self) -> Result<Sandbox, TrialError> {
        self.wait_for("a sandbox", Box::pin(self.provisioner().start_fresh(self.task().sandbox))).await
    }

    pub(crate) fn plan(&self) -> &Plan {
        &self.run.plan
    }

    pub(crate) fn task(&self) -> Task<'_> {
        self.plan().task(&self.state().sample_id)
    }

    pub(crate) fn provisioner(&self) -> Provisioner<'_> {
        let (templates, spec, state) = (&self.run.templates, self.task().sandbox, self.state());
        Provisioner { runtime: &*self.runtime, templates, clock: &self.clock, log: &self.log, spec, state }
    }

    pub(crate) fn render(&self, template: &str, context: &Context) -> Result<String, TrialError> {
        self.provisioner().render(template, context)
    }

    /// Takes up the log that the last checkpoint covers.
    pub(crate) fn restore(&mut self, events: impl IntoIterator<Item = Event>) {
        events.into_iter().for_each(|event| self.log.append(event));
        self.used.get_mut().0 = self.log.replies().count() as u32;
    }

    pub(crate) fn turns(&self) -> u32 {
        self.used.lock().0
    }

    pub(crate) fn outcome_so_far(&self) -> Outcome {
        Outcome {
            output: self.state().output.clone(),
            usage: self.used.lock().1,
            seconds: self.clock.elapsed().as_secs_f64(),
            waited: self.clock.waited().as_secs_f64(),
            reused_calls: self.reused_calls(),
            ..Outcome::default()
        }
    }

    fn reused_calls(&self) -> u32 {
        let plan = self.plan();
        if plan.reuses.is_empty() && plan.fork.is_none() {
            return 0;
        }
        // What a rescored trial was copied with is the other run's.
        self.log.reused_calls_from(if plan.rescores.is_some() { self.checkpoints.stored.events } else { 0 })
    }

    /// Runs `wait` with the clock paused, and logs it if it is long.
    pub(crate) async fn wait_for<T>(&self, what: &str, wait: impl Future<Output = T>) -> T {
        let before = self.clock.waited();
        let value = self.clock.pause_for(wait).await;
        let waited = self.clock.waited().saturating_sub(before);
        if waited >= SHORTEST_WAIT {
            self.log.note(Event::Wait { on: what.into(), seconds: waited.as_secs_f64() });
        }
        value
    }

    /// Gives up `work`, which must leave nothing half-done, when time runs out or the worker must leave.
    pub(crate) async fn within_time<T>(&self, work: impl Future<Output = T>) -> Result<T, TrialError> {
        within_time(&*self.runtime, &self.clock, work).await
    }

    /// Stops the sandbox's commands, and waits briefly for `running`, which is one of them, to hand over its output.
    pub(crate) async fn interrupt<T>(&self, running: impl Future<Output = T>) -> Option<T> {
        if let Some(sandbox) = self.workspace.started() {
            sandbox.interrupt().await;
        }
        timeout(OUTPUT_GRACE, running).await.ok()
    }
}

async fn within_time<T>(runtime: &dyn Runtime, clock: &Clock, work: impl Future<Output = T>) -> Result<T, TrialError> {
    tokio::select! {
        biased;
        value = work => Ok(value),
        () = clock.run_out() => Err(TrialError::out_of_time()),
        () = runtime.signalled(Signal::DropTurn) => Err(TrialError::Interrupted),
    }
}
