//! One trial: its solver, then its scorers, going on from wherever its last checkpoint stands.

mod oracle;
mod registry;
mod scoring;
mod steps;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use evalq_core::events::Event;
use evalq_core::plan::{Plan, ScorerSpec, SolverSpec};
use evalq_core::transcript::{Message, Reply, Stop};
use evalq_core::trial::{EndedBy, Outcome};
use evalq_evalfile::template::{Context, Templates};
use indexmap::IndexMap;

pub use self::registry::Registry;
use crate::context::{Scorers, TrialContext, TrialError};
use crate::python::{FunctionBlueprint, Functions};
use crate::solvers::Solver;
use crate::tools::{Blueprints, Toolbox};

/// How long a solver may go on after the trial's time has run out. One that calls a model or a tool ends at once.
const OVERTIME: Duration = Duration::from_secs(10);

/// A plan's solvers, tools and scorers, built once for all its trials.
pub struct TrialRunner {
    tools: Blueprints,
    solver: Arc<dyn Solver>,
    /// By sample id.
    overridden_solvers: HashMap<String, Arc<dyn Solver>>,
}

impl TrialRunner {
    /// The scorers go into the run's context, where tools and solvers can call them too.
    pub fn new(plan: &Arc<Plan>, registry: &Registry, templates: &Arc<Templates>) -> anyhow::Result<(Self, Scorers)> {
        let functions = Arc::new(Functions::new(plan.clone()));
        let make_scorers = |specs: &IndexMap<String, ScorerSpec>| -> anyhow::Result<_> {
            let make = |(name, spec): (&String, _)| {
                let scorer = registry.make_scorer(spec, &functions);
                Ok((name.clone(), scorer.with_context(|| format!("the scorer `{name}` cannot be built"))?))
            };
            specs.iter().map(make).collect()
        };
        let mut scorers = Scorers { usual: make_scorers(&plan.default_task.scorers)?, ..Scorers::default() };
        let mut overridden_solvers = HashMap::new();
        for (id, own) in &plan.overrides {
            scorers
                .overridden
                .extend(own.scorers.as_ref().map(make_scorers).transpose()?.map(|made| (id.clone(), made)));
            let solver = own.solver.as_ref().map(|solver| registry.make_solver(solver, &functions)).transpose()?;
            overridden_solvers.extend(solver.map(|solver| (id.clone(), solver)));
        }
        // A run that only scores needs neither of these, and this worker may lack them.
        let solving = if plan.rescores.is_some() { &Arc::default() } else { plan };
        let tools = Blueprints::new(solving, templates, &registry.tools, |spec| {
            Arc::new(FunctionBlueprint::new(functions.clone(), spec))
        })?;
        Ok((
            Self { tools, solver: registry.make_solver(&solving.default_task.solver, &functions)?, overridden_solvers },
            scorers,
        ))
    }

    /// `history` is the part of the log that the trial's checkpoint covers.
    pub async fn run(&self, trial: &mut TrialContext, history: Vec<Event>) -> Result<Outcome, TrialError> {
        let ended_by = match trial.checkpoints.stored.ended_by {
            Some(ended_by) => {
                trial.restore(history);
                ended_by
            }
            None => {
                let ended_by = self.solve(trial, history).await?;
                Box::pin(trial.check_recorded_turns()).await?;
                ended_by
            }
        };
        let scores = scoring::score(trial, ended_by).await?;
        Ok(Outcome { ended_by: Some(ended_by), scores, ..trial.outcome_so_far() })
    }

    async fn solve(&self, trial: &mut TrialContext, history: Vec<Event>) -> Result<EndedBy, TrialError> {
        if let Some(original) = trial.plan().rescores.clone() {
            trial.restore(history);
            return Err(TrialError::permanent(format!("the model did not finish this trial in run {original}")));
        }
        let run = trial.run.clone();
        match run.plan.task(&trial.state().sample_id).steps {
            [] => self.take_turns(trial, history).await,
            steps => Box::pin(self.solve_steps(trial, steps, history)).await,
        }
    }

    async fn take_turns(&self, trial: &mut TrialContext, history: Vec<Event>) -> Result<EndedBy, TrialError> {
        let tools = self.open(trial, history).await?;
        trial.provisioner().check().await?;
        let solver = self.overridden_solvers.get(&trial.state().sample_id).unwrap_or(&self.solver);
        let clock = trial.clock.clone();
        clock.start();
        let overtime = async {
            clock.run_out().await;
            tokio::time::sleep(OVERTIME).await;
        };
        let is_custom = matches!(trial.task().solver, SolverSpec::Custom(_) | SolverSpec::Function(_));
        let result = tokio::select! {
            biased;
            result = solver.solve(trial, &tools) => result,
            () = overtime, if is_custom => Ok(EndedBy::Time),
        };
        clock.stop();
        let ended_by = result.or_else(TrialError::into_ending);
        let was_cut_off = |reply: Option<(_, &Reply)>| reply.is_some_and(|(_, reply)| reply.stop == Some(Stop::Length));
        let last_was_cut_off = was_cut_off(trial.log.replies().next());
        let output = &trial.state().output;
        let output_was_cut_off =
            !output.is_empty() && was_cut_off(trial.log.replies().find(|(_, reply)| reply.content == *output));
        Ok(match ended_by? {
            EndedBy::Reply | EndedBy::Stalled | EndedBy::User | EndedBy::Exit if last_was_cut_off => EndedBy::Length,
            EndedBy::Submit | EndedBy::Stalled if output_was_cut_off => EndedBy::Length,
            ended_by => ended_by,
        })
    }

    /// Starts the transcript or takes it up, and builds the tools from its opening, so they are the same on every attempt.
    async fn open(&self, trial: &mut TrialContext, history: Vec<Event>) -> Result<Toolbox, TrialError> {
        let mut history = history.into_iter();
        if let SolverSpec::Agent(_) = trial.task().solver {
            return Ok(Toolbox::default());
        }
        // Each of a task's steps has its own.
        trial.log.set_opening(trial.state().input.count() + usize::from(trial.plan().system.is_some()));
        if history.len() > 0 {
            trial.restore(history.by_ref().take(trial.log.opening()));
        } else {
            let system = trial.plan().system.as_ref().map(|system| trial.render(system, &Context::new(trial.state())));
            let system = system.transpose()?.map(|content| Message::System { content });
            system.into_iter().chain(trial.state().input.messages()).for_each(|message| trial.record(message));
        }
        let tools = self.tools.build(trial).await;
        trial.restore(history);
        tools
    }
}
