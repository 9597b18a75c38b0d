//! `validate`, and the checks of this machine that come before an embedded run.

use std::collections::BTreeSet;

use evalq_coordinator::check_locally;
use evalq_core::diagnostics::Diagnostics;
use evalq_core::plan::Plan;
use evalq_core::providers::split_model;
use evalq_evalfile::spec::Places;
use evalq_worker::install::{InstallError, Installer, is_installed};
use evalq_worker::{Disposition, preflight};
use indexmap::IndexMap;
use serde_json::json;

use super::prepare::{notes_of, prepare};
use crate::app::App;
use crate::cli::EvalArgs;
use crate::display::{self, summary};
use crate::exit::{Failure, Outcome};

pub async fn validate(app: &App, eval: EvalArgs) -> Outcome {
    let submissions = prepare(app, eval, false).await?;
    let mut notes = BTreeSet::new();
    for submission in &submissions {
        // A cluster's providers and policy are its own, and its keys are on its workers.
        if !app.has_cluster() {
            let plan = submission.compile(&Default::default());
            check_locally(&plan, &submission.places, &app.rules(app.embedded_policy()), &[])?;
            notes.extend(
                missing_keys(app, &plan, &submission.places)
                    .0
                    .iter()
                    .map(|diagnostic| format!("to run it: {}", diagnostic.message)),
            );
        }
    }
    notes.iter().for_each(|note| display::note(note));
    notes.extend(notes_of(&submissions));
    let samples: u64 = submissions.iter().map(|submission| submission.sample_count).sum();
    let trials: u64 =
        submissions.iter().map(|submission| submission.sample_count * u64::from(submission.eval.epochs)).sum();
    let of_each_eval = IndexMap::<_, _>::from_iter(submissions.iter().map(|it| (&it.eval.name, &it.skipped)));
    let skipped = Vec::from_iter(of_each_eval.into_values().flatten().cloned());
    summary::skipped(&skipped).for_each(|line| display::inform(&line));
    let mut report =
        json!({"valid": true, "runs": submissions.len(), "samples": samples, "trials": trials, "notes": notes});
    if !skipped.is_empty() {
        report["skipped"] = json!(skipped);
    }
    let counts = [(submissions.len() as u64, "run"), (samples, "sample"), (trials, "trial")];
    app.print(&report, |_| format!("Valid: {}.", counts.map(|(count, noun)| display::counted(count, noun)).join(", ")))
}

fn missing_keys(app: &App, plan: &Plan, places: &Places) -> Diagnostics {
    let missing = plan.models().into_iter().filter_map(|model| {
        let why = app.catalogue.has_key(split_model(model)?.0).err()?;
        Some(places.diagnostic_with_model(plan, model, why))
    });
    Diagnostics(missing.collect())
}

/// Checks the policy, the keys and the sandbox, and installs named agents, before anything is stored or spent.
pub async fn check_this_machine(app: &App, plan: &Plan, places: &Places) -> Result<(), Failure> {
    let policy = app.embedded_policy();
    check_locally(plan, places, &app.rules(policy.clone()), &[])?;
    let missing = missing_keys(app, plan, places);
    if !missing.0.is_empty() {
        return Err(missing.into());
    }
    preflight(plan, policy, app.settings.runtime()).await.map_err(|error| match error.disposition() {
        Disposition::Retry => Failure::service(error.to_string()),
        _ => Diagnostics::from(places.diagnostic(&["sandbox", "image"], error)).into(),
    })?;
    let mut missing = plan.named_agents();
    missing.retain(|agent| plan.rescores.is_none() && !is_installed(&agent.package));
    for agent in missing {
        display::inform(&format!("Installing {} from {}, once for this machine.", agent.name, agent.package));
        Installer::default().install(&agent.package).await.map_err(|error| {
            let message = format!("cannot install {}: {error}", agent.package);
            match *error {
                InstallError::Refused(_) => Diagnostics::from(places.diagnostic(&["agent"], message)).into(),
                InstallError::Failed(_) => Failure::service(message),
            }
        })?;
    }
    Ok(())
}
