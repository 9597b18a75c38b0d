//! `fork`: a new run that continues a trial from one of its turns.

use evalq_coordinator::{Caller, Submitter};
use evalq_core::fork::NewFork;
use evalq_core::report::RunStatus;
use evalq_evalfile::spec::Places;
use serde_json::json;

use super::run::{report_runs, run_embedded};
use super::validate::check_this_machine;
use crate::app::App;
use crate::cli::{Capacity, ForkArgs};
use crate::client::ApiCall;
use crate::display::{self, progress};
use crate::exit::{Failure, Outcome};

pub async fn fork(app: &App, arguments: ForkArgs, capacity: Capacity) -> Outcome {
    let ForkArgs { trial, turn, model, epochs, say, limits, priority } = arguments;
    let (sample, epoch, limits) = (trial.sample, Some(trial.epoch), limits.unwrap_or_default());
    let new = NewFork { sample, epoch, turn, model, epochs, say, limits, stop: false };
    let run = start(app, &trial.run, &new, priority, capacity).await?;
    if !app.has_cluster() {
        return report_runs(app, &[run]);
    }
    display::inform(&format!("Submitted run {}.", run.id));
    report_runs(app, &progress::follow(&app.client().await?, &[run.id]).await?)
}

/// On a cluster it only submits the fork. Otherwise it runs the fork until that stops.
pub async fn start(
    app: &App,
    source: &str,
    new: &NewFork,
    priority: Option<i32>,
    capacity: Capacity,
) -> Result<RunStatus, Failure> {
    if app.has_cluster() {
        let client = app.client().await?;
        // By its id, since `latest` is the fork itself if the request is sent again.
        let source = client.status(source).await?.id;
        let path = ["runs", &source.0, "fork"];
        return client
            .json(ApiCall::post(&path).query([("priority", priority)]).json(&json!(new)).with_idempotency_key())
            .await;
    }
    let engine = app.embedded_if_present().await?;
    let source = engine.coordinator.find_for(&Caller::Operator, source).await?;
    let draft = engine.coordinator.draft_fork(&source, new).await?;
    check_this_machine(app, draft.plan(), &Places::default()).await?;
    let (ownership, submitter) =
        (engine.own_new_run()?, Submitter { priority: priority.unwrap_or(0), ..Default::default() });
    engine.coordinator.fork(ownership.run.clone(), draft, submitter).await?;
    let run = run_embedded(app, &engine, vec![ownership], capacity).await?.pop();
    run.ok_or_else(|| Failure::service("the fork is gone"))
}
