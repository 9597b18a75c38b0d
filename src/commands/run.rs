//! `run`, `submit`, `wait` and `rescore`.

use evalq_coordinator::{Ownership, Submitter};
use evalq_core::plan::Plan;
use evalq_core::report::RunStatus;
use evalq_evalfile::submission::Submission;
use serde::Serialize;

use super::prepare::{check_python, options, prepare, read};
use super::validate::check_this_machine;
use crate::app::App;
use crate::cli::{Capacity, EvalArgs, SourceArgs};
use crate::client::{ApiCall, Client};
use crate::display::{self, progress, summary};
use crate::embedded::Embedded;
use crate::exit::{Exit, Failure, Outcome};
use crate::signals;

/// What a new run is given beside its eval.
struct RunOptions {
    priority: Option<i32>,
    reuse: Vec<String>,
}

impl RunOptions {
    /// Finds the runs to reuse now, while `latest` is not yet one of the new ones.
    async fn of(app: &App, source: &SourceArgs) -> Result<Self, Failure> {
        let mut reuse = Vec::new();
        for name in &source.reuse {
            reuse.push(app.client().await?.status(name).await?.id.0);
        }
        Ok(Self { priority: source.priority, reuse })
    }

    fn query(&self) -> impl Serialize {
        (("priority", self.priority), ("reuse", (!self.reuse.is_empty()).then(|| self.reuse.join(","))))
    }

    fn submitter(&self) -> Submitter {
        Submitter { priority: self.priority.unwrap_or(0), reuse: self.reuse.clone(), ..Submitter::default() }
    }
}

async fn upload(
    client: &Client,
    submissions: &[Submission],
    run_options: &RunOptions,
) -> Result<Vec<RunStatus>, Failure> {
    let mut runs = Vec::new();
    for submission in submissions {
        let run: RunStatus =
            client.json(ApiCall::post(&["runs"]).query(run_options.query()).upload(submission)).await?;
        display::inform(&format!("Submitted run {}.", run.id));
        runs.push(run);
    }
    Ok(runs)
}

pub async fn submit(app: &App, eval: EvalArgs) -> Outcome {
    let run_options = RunOptions::of(app, &eval.source).await?;
    let submissions = prepare(app, eval, false).await?;
    if !app.has_cluster() {
        return Err(Failure::bad_input("`submit` needs a cluster: set EVALQ_SERVER, or use `evalq run`"));
    }
    summary::print(app.json, &upload(&app.client().await?, &submissions, &run_options).await?)
}

pub async fn run(app: &App, eval: EvalArgs, capacity: Capacity, one_run: bool) -> Outcome {
    let run_options = RunOptions::of(app, &eval.source).await?;
    let submissions = prepare(app, eval, !app.has_cluster()).await?;
    if one_run && submissions.len() > 1 {
        let advice = "choose one task, one model and one value for each of `params`, or use `evalq.sweep`";
        return Err(Failure::bad_input(format!("the eval makes {} runs; {advice}", submissions.len())));
    }
    if app.has_cluster() {
        if capacity != Capacity::default() {
            display::note("in a cluster, --concurrency, --sandboxes, --memory and --grace belong to `evalq worker`");
        }
        let client = app.client().await?;
        let runs: Vec<_> = upload(&client, &submissions, &run_options).await?.into_iter().map(|run| run.id).collect();
        drop(submissions);
        return report_runs(app, &progress::follow(&client, &runs).await?);
    }

    for submission in &submissions {
        check_this_machine(app, &submission.compile(&Default::default()), &submission.places).await?;
    }
    let (engine, mut owned) = (app.embedded().await?, Vec::new());
    for submission in submissions {
        let ownership = engine.own_new_run()?;
        engine.coordinator.admit(ownership.run.clone(), submission, run_options.submitter()).await?;
        owned.push(ownership);
    }
    run_embedded_and_report(app, &engine, owned, capacity).await
}

pub async fn wait(app: &App, run: &str) -> Outcome {
    let client = app.client().await?;
    let run = client.status(run).await?.id;
    report_runs(app, &progress::follow(&client, &[run]).await?)
}

pub async fn rescore(app: &App, original: &str, source: SourceArgs, capacity: Capacity) -> Outcome {
    let (client, mut options) = (app.client().await?, options(app, &source)?);
    let (original, run_options) = (client.status(original).await?, RunOptions::of(app, &source).await?);
    // The eval may leave the model, the epochs and a sweep's values to the command line. They are the original's.
    options.models = Vec::from_iter(original.model.clone());
    options.epochs = Some(original.epochs);
    options.original_params.clone_from(&original.params);
    options.rescores = true;
    let mut submissions = read(app, &source, &options, !app.has_cluster()).await?;
    if submissions.len() > 1 {
        submissions.retain(|submission| submission.eval.params == original.params);
    }
    check_python(app, &mut submissions).await?;
    let [submission] = <[_; 1]>::try_from(submissions)
        .map_err(|_| Failure::bad_input("the eval makes several runs; choose one value for each list with --set"))?;

    if app.has_cluster() {
        let run: RunStatus = client
            .json(ApiCall::post(&["runs", &original.id.0, "rescore"]).query(run_options.query()).upload(&submission))
            .await?;
        return report_runs(app, &progress::follow(&client, &[run.id]).await?);
    }
    let plan = Plan { rescores: Some(original.id.clone()), ..submission.compile(&Default::default()) };
    check_this_machine(app, &plan, &submission.places).await?;
    let engine = app.embedded().await?;
    let (ownership, original) = (engine.own_new_run()?, engine.coordinator.find(&original.id.0).await?);
    engine.coordinator.rescore(ownership.run.clone(), &original, submission, run_options.submitter()).await?;
    run_embedded_and_report(app, &engine, vec![ownership], capacity).await
}

pub async fn run_embedded_and_report(
    app: &App,
    engine: &Embedded,
    owned: Vec<Ownership>,
    capacity: Capacity,
) -> Outcome {
    report_runs(app, &run_embedded(app, engine, owned, capacity).await?)
}

/// Executes the runs in this process, and shows their progress. Ctrl-C pauses them.
pub async fn run_embedded(
    app: &App,
    engine: &Embedded,
    owned: Vec<Ownership>,
    capacity: Capacity,
) -> Result<Vec<RunStatus>, Failure> {
    let interrupted = signals::stop_requested()?;
    let mut work = engine.start(owned, app.worker_options(capacity, app.embedded_policy()));
    let (client, runs) = (engine.client(), work.runs.clone());
    let followed = work.supervise(interrupted.run_until_cancelled(progress::follow(&client, &runs))).await?;
    if followed.is_none() {
        display::inform("Stopping: saving the trials in progress. Press Ctrl-C again to exit at once.");
        work.interrupt().await?;
    }
    let runs = work.finish().await;
    followed.transpose()?;
    runs
}

pub fn report_runs(app: &App, runs: &[RunStatus]) -> Outcome {
    summary::print(app.json, runs)?;
    Ok(Exit::after_waiting(runs))
}
