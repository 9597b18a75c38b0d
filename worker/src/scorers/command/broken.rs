//! Tells a scorer that lacks a program or module from a model that failed to supply one.

use anyhow::Context as _;
use evalq_core::hash::short_hash;
use evalq_core::plan::ValueFrom;
use evalq_core::transcript::Message;
use evalq_core::trial::{Pending, Score, Scores};
use evalq_evalfile::template::Context;
use serde_json::to_vec;

use super::{Launched, Scoring};
use crate::context::TrialError;
use crate::output::{self, missing::Missing};
use crate::sandboxes::{Command, Exit};

/// What a trial can show about the things that its scorer lacked in others.
#[derive(Clone, Copy, Debug)]
enum Evidence {
    /// On files that the agent had changed, it got further than it does in a fresh sandbox.
    Ran,
    /// It gave more than 0.
    Passed,
}

impl Scoring<'_> {
    /// The score with the scorer's own name, or else the first.
    fn own(&self, scores: &Scores) -> Score {
        scores.get(self.name).or(scores.values().next()).cloned().unwrap_or_default()
    }

    /// A scorer that lacks something gives no score, until that is shown to be the model's to supply.
    pub(super) async fn unless_broken(
        &self,
        scores: Scores,
        mut missing: Vec<Missing>,
        command: &Command,
    ) -> Result<Scores, TrialError> {
        let Self { spec, state, trial, .. } = *self;
        let own = self.own(&scores);
        let (lacks_nothing, is_verifier, has_passed) =
            (missing.is_empty(), spec.value == ValueFrom::Reward, own.value > Some(0.0));
        let steps = trial.task().steps;
        // An early step often passes with no work at all, so a fresh sandbox would show nothing.
        if has_passed && !lacks_nothing && spec.harbor.is_some() && self.has_steps() {
            return Ok(scores);
        }
        // A Harbor task has no `agent_supplies`, so its instruction stands in for that.
        let instruction = if is_verifier && !lacks_nothing { state.input.messages() } else { Vec::new() };
        let of_steps = || steps.iter().filter_map(|step| step.instruction.as_deref()).filter(|_| is_verifier);
        // Its hidden tests may also import what the fix has to add to the project.
        let to_add = missing.iter().filter(|it| is_verifier && it.is_in_project);
        let to_add = Vec::from_iter(to_add.map(|it| it.name.clone()));
        let supplied = || {
            let instructions = instruction.iter().map(Message::content).chain(of_steps());
            spec.agent_supplies.iter().chain(&to_add).map(String::as_str).chain(instructions)
        };
        missing.retain(|it| !supplied().any(|text| it.is_named_in(text)));

        let is_cleared = !has_passed
            && missing.iter().all(|it| self.could_supply(it, command))
            && trial.runtime.is_supplied(&self.key(Evidence::Passed)?);
        let lacking =
            if missing.is_empty() || is_cleared { None } else { self.lacks_anyway(&missing, own.value).await? };
        // With no number printed, the scorer crashed on what the model failed to supply.
        let zero = (own.value.is_none() && !is_verifier).then_some(0.0);
        let Some((lacking, evidence)) = lacking else {
            if has_passed {
                trial.runtime.record_supplied(&self.key(Evidence::Passed)?).await?;
            }
            if has_passed || (lacks_nothing && own.cause.is_none() && trial.workspace.has_changes()) {
                trial.runtime.record_supplied(&self.key(Evidence::Ran)?).await?;
            }
            return Ok(if own.value.is_none() && !lacks_nothing {
                self.single(Score { value: zero, ..own })
            } else {
                scores
            });
        };
        let name = &lacking.name;
        let why =
            format!("the scorer fails on `{name}` in a fresh sandbox too. Fix that, or list it in `agent_supplies`");
        let printed = scores.values().find_map(|score| score.explanation.as_deref());
        let unscored = Score::unscored(output::with_line(why, printed.unwrap_or_default()));
        if has_passed || !self.could_supply(lacking, command) {
            return Ok(self.single(unscored));
        }
        let key = Pending::key_for(&self.key(evidence)?, name);
        let held = |(name, score): (String, Score)| {
            let pending = Pending { key: key.clone(), value: score.value.or(zero), explanation: score.explanation };
            (name, Score { pending: Some(Box::new(pending)), ..unscored.clone() })
        };
        Ok(scores.into_iter().map(held).collect())
    }

    /// The first of `missing` that the scorer also lacks with none of the model's work, and what would clear it.
    async fn lacks_anyway<'m>(
        &self,
        missing: &'m [Missing],
        value: Option<f64>,
    ) -> Result<Option<(&'m Missing, Evidence)>, TrialError> {
        let Self { spec, trial, .. } = *self;
        let sandbox = self.fresh_sandbox().await?;
        let launch = async |state| {
            let context = Context::new(state);
            let mut command = self.command(state, &context).await?;
            Ok::<_, TrialError>((self.launch(&sandbox, &mut command, &context).await?, command))
        };
        let start = self.state.at_start();
        let launched = match launch(&start).await {
            // A template that cannot do without the model's reply gets the real one.
            Err(TrialError::Template { .. }) => launch(self.state).await,
            launched => launched,
        };
        let (launched, command) = launched.map_err(|error| error.outside("the scorer"))?;
        let (fresh_scores, fresh_missing) = match launched {
            Launched::Scored(scores, missing) => (scores, missing),
            _ => Default::default(),
        };
        for got_past in fresh_missing.iter().filter(|it| trial.workspace.has_changes() && !missing.contains(it)) {
            trial.runtime.record_supplied(&Pending::key_for(&self.key(Evidence::Ran)?, &got_past.name)).await?;
        }
        // A pass counts unless no work at all passes too, as it does with `missing-program | tail`. A verifier may give
        // partial credit for no work.
        let fresh = self.own(&fresh_scores).value;
        if value > Some(0.0) && (fresh <= Some(0.0) || (spec.value == ValueFrom::Reward && value > fresh)) {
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

    /// A model with no sandbox installs nothing, and other rows say nothing about what only its own row needs.
    fn could_supply(&self, missing: &Missing, command: &Command) -> bool {
        self.trial.plan().gives_sandbox(self.trial.task())
            || !(missing.needs_installing(command) || missing.is_named_in(&self.state.row.to_string()))
    }

    /// Names one kind of evidence about this scorer on this image.
    fn key(&self, evidence: Evidence) -> Result<String, TrialError> {
        let Self { spec, name, state, trial } = *self;
        let sandbox = spec.sandbox.as_ref().unwrap_or(trial.task().sandbox);
        let image = sandbox.image.as_ref().or(sandbox.build.as_ref());
        let image = image.map(|image| trial.render(image, &Context::new(&state.at_start()))).transpose()?;
        let hash = short_hash(to_vec(&(name, spec, image)).context("cannot describe the scorer")?);
        Ok(format!("{evidence:?}-{hash}"))
    }
}
