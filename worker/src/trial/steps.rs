//! A Harbor task's steps. Each is set up, solved and verified in the one sandbox, until one of them says to stop.
//!
//! Each step clears the state's messages, so solvers need not know about steps, and its reward is an event, so the
//! trial's reward follows from its log.

use std::sync::Arc;

use evalq_core::events::Event;
use evalq_core::plan::{Hook, Phase, REWARD, Step};
use evalq_core::sample::Input;
use evalq_core::trial::{EndedBy, Score, Scores};
use evalq_evalfile::template::Context;

use super::{TrialRunner, oracle};
use crate::context::{Clock, Recipient, Scorer, TrialContext, TrialError, duration, single};
use crate::output;
use crate::sandboxes::{Command, Program, Sandbox};
use crate::scorers::steps::rewards;

/// Harbor has no limit.
const HOOK_SECONDS: f64 = 24.0 * 3600.0;

impl TrialRunner {
    /// A checkpoint is taken only between two turns, so `history` is empty or ends within a step.
    pub(super) async fn solve_steps(
        &self,
        trial: &mut TrialContext,
        steps: &[Step],
        mut history: Vec<Event>,
    ) -> Result<EndedBy, TrialError> {
        trial.provisioner().check().await?;
        let starts = history.iter().enumerate().filter_map(|(position, event)| match event {
            Event::Step { seconds, .. } => Some((position + 1, *seconds)),
            _ => None,
        });
        let (done, (position, mut began)) = starts.enumerate().last().unwrap_or_default();
        trial.restore(history.drain(..position));
        let mut ended_by = EndedBy::Exit;
        for (index, step) in steps.iter().enumerate().skip(done) {
            if history.is_empty() {
                began = trial.clock.elapsed().as_secs_f64();
                trial.restore(step.name.clone().map(|name| Event::Step { name, seconds: began }));
                match set_up(trial, step).await? {
                    Ok(()) => {}
                    Err(why) if index == 0 => return Err(TrialError::transient(why)),
                    // The agent's earlier work may be the cause.
                    Err(why) => {
                        trial.log.note(Event::Verified { scores: single(REWARD, Score::unscored(why)) });
                        break;
                    }
                }
            }
            if let Some(instruction) = step.instruction.as_ref().filter(|_| index > 0) {
                trial.log.set_input(Input::Text(instruction.clone()));
            }
            restart_clock(trial, began + step.time.unwrap_or(trial.task().limits.time)).await?;
            ended_by = self.solve_step(trial, step, std::mem::take(&mut history)).await?;
            if trial.has_rebuilt() {
                break;
            }
            collect(trial, step).await?;
            let Some(verifier) = &step.verifier else { continue };
            let scores = verifier.score(REWARD, trial.state(), trial).await?;
            let goes_on = passes(step, &scores);
            trial.log.note(Event::Verified { scores });
            if !goes_on {
                break;
            }
        }
        Ok(ended_by)
    }

    async fn solve_step(
        &self,
        trial: &mut TrialContext,
        step: &Step,
        history: Vec<Event>,
    ) -> Result<EndedBy, TrialError> {
        let sandbox = trial.sandbox().await?.clone();
        match &step.network {
            Some(network) => sandbox.set_network(network)?,
            None => sandbox.enter(Phase::Agent),
        }
        sandbox.act_as(step.user.clone());
        trial.checkpoints.mid_call = false;
        let ended_by = match (&step.solution, trial.limit_reached()) {
            (Some(solution), _) => oracle::solve(trial, &sandbox, solution).await,
            // Earlier steps have used up the trial's tokens or money.
            (None, Some(limit)) if history.is_empty() => Ok(limit),
            (None, _) => self.take_turns(trial, history).await,
        };
        sandbox.act_as(None);
        ended_by
    }
}

/// `limit` includes the time that earlier steps were charged.
async fn restart_clock(trial: &mut TrialContext, limit: f64) -> Result<(), TrialError> {
    let cpu_wait = trial.sandbox().await?.cpu_wait();
    trial.clock = Arc::new(Clock::new(limit, trial.clock.elapsed().as_secs_f64(), trial.clock.waited().as_secs_f64()));
    trial.clock.leave_out(cpu_wait);
    Ok(())
}

fn passes(step: &Step, scores: &Scores) -> bool {
    rewards(scores).is_some_and(|rewards| {
        step.min_reward.iter().all(|(name, least)| rewards.get(name.as_str()).is_some_and(|value| value >= least))
    })
}

/// The inner error says what failed in the sandbox.
async fn set_up(trial: &TrialContext, step: &Step) -> Result<Result<(), String>, TrialError> {
    let sandbox = trial.sandbox().await?;
    sandbox.enter(Phase::Setup);
    let run_all = async {
        let (root, context) = (Recipient { service: None, user: Some("0") }, Context::new(trial.state()));
        trial.provisioner().put_files(sandbox, root, &step.files, &context, |_| true).await?;
        for hook in &step.setup {
            let done = sandbox.exec(command(hook)).await?;
            if let Some(failure) = output::failure(&done) {
                return Ok(Err(format!("{} failed ({failure}): {}", hook.name, output::ending(&done))));
            }
        }
        has_user(sandbox, step).await.map(Ok)
    };
    match run_all.await {
        Err(error) if error.ends_trial() => Ok(Err(error.to_string())),
        other => other,
    }
}

/// Later on, a user who is missing would pass for the agent's doing.
async fn has_user(sandbox: &Sandbox, step: &Step) -> Result<(), TrialError> {
    if step.user.is_some() {
        sandbox.exec(Command { user: step.user.clone(), ..Command::new(Program::Shell("true".into())) }).await?;
    }
    Ok(())
}

async fn collect(trial: &TrialContext, step: &Step) -> Result<(), TrialError> {
    for hook in &step.collect {
        let sandbox = trial.sandbox().await?;
        sandbox.enter(Phase::Setup);
        match sandbox.exec(command(hook)).await.map_err(TrialError::from) {
            Err(error) if !error.ends_trial() => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

fn command(Hook { run, user, service, timeout, .. }: &Hook) -> Command {
    Command {
        user: user.clone(),
        service: service.clone(),
        timeout: duration(timeout.unwrap_or(HOOK_SECONDS)),
        ..Command::new(Program::Shell(run.clone()))
    }
}
