//! The commands that take an eval: `validate`, `run`, `submit` and `rescore`; and `wait`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use evalq_coordinator::{Ownership, Submitter, check_locally};
use evalq_core::diagnostics::{Diagnostics, excerpt};
use evalq_core::plan::Plan;
use evalq_core::providers::split_model;
use evalq_core::report::RunStatus;
use evalq_evalfile::dataset::IdGlobs;
use evalq_evalfile::inspect::names_a_task;
use evalq_evalfile::options::Options;
use evalq_evalfile::settings;
use evalq_evalfile::spec::Places;
use evalq_evalfile::submission::{MAX_RUNS, Submission};
use evalq_worker::install::{InstallError, Installer, is_installed};
use evalq_worker::python::check_functions;
use evalq_worker::{Disposition, preflight};
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use serde_json::json;
use tokio::task::block_in_place;

use super::inspect;
use crate::app::App;
use crate::cli::{Capacity, EvalArgs, SourceArgs};
use crate::client::{ApiCall, Client};
use crate::display::{self, progress, summary};
use crate::embedded::Embedded;
use crate::exit::{Exit, Failure, Outcome};
use crate::signals;

fn options(app: &App, source: &SourceArgs) -> Result<Options, Failure> {
    // Passing over them could send the prompts to another address than they give for a provider.
    let beside = source.eval.ancestors().find(|path| path.is_dir()).map(|folder| folder.join(settings::FILE_NAME));
    if let Some(file) = beside.filter(|file| file.is_file() && app.settings.file.is_none() && !app.has_cluster()) {
        let file = file.display();
        let advice = format!("run evalq there, or set EVALQ_CONFIG={file}");
        return Err(Failure::bad_input(format!("{file}: settings are read only from the current folder; {advice}")));
    }
    Ok(Options {
        ids: IdGlobs { sample: source.sample.clone(), skip: source.skip.clone() },
        set: source.set.clone(),
        registry: source.registry.clone(),
        pass_env: source.pass_env.clone(),
        python_image: source.python_image.clone(),
        budget: source.budget,
        skip_unsupported: source.skip_unsupported,
        extensions: app.registry.extensions(),
        ..Options::default()
    })
}

/// `will_work` says that this process goes on to run them.
async fn read(app: &App, source: &SourceArgs, options: &Options, will_work: bool) -> Result<Vec<Submission>, Failure> {
    if source.registry.is_none() && names_a_task(&source.eval) {
        if options.agent.is_some() {
            return Err(Failure::bad_input("--agent is for eval files and Harbor tasks; an Inspect task has its own"));
        }
        return inspect::submissions(app, source, options, will_work).await;
    } else if !source.model_role.is_empty() || source.python_image.is_some() {
        return Err(Failure::bad_input("--model-role and --python-image are for Inspect tasks"));
    }
    Ok(block_in_place(|| Submission::from_path(&source.eval, options))?)
}

/// One submission for each run of each eval's sweep.
async fn prepare(
    app: &App,
    EvalArgs { source, more, model, agent, oracle, limit, epochs }: EvalArgs,
    will_work: bool,
) -> Result<Vec<Submission>, Failure> {
    let mut evals = IndexMap::<_, Vec<Submission>>::new();
    for eval in IndexSet::<_>::from_iter([source.eval.clone()].into_iter().chain(more)) {
        let (source, models, agent) = (SourceArgs { eval, ..source.clone() }, model.clone(), agent.clone());
        let options = Options { models, agent, oracle, limit, epochs, ..options(app, &source)? };
        let mut submissions = read(app, &source, &options, will_work).await?;
        check_python(app, &mut submissions).await?;
        for submission in &submissions {
            let checked = app.registry.check(&submission.compile(&Default::default()));
            checked.map_err(|error| Failure::bad_input(format!("{}: {error:#}", source.eval.display())))?;
        }
        evals.insert(source.eval, submissions);
        if evals.len() > 1 && evals.values().map(Vec::len).sum::<usize>() > MAX_RUNS {
            return Err(Failure::bad_input(format!("the evals make more than the limit of {MAX_RUNS} runs")));
        }
    }
    let submissions = told_apart(evals);
    notes_of(&submissions).iter().for_each(|note| display::note(&format!("note: {note}")));
    Ok(submissions)
}

/// A table goes by names, so evals that share one, as `a/eval.yaml` and `b/eval.yaml` may, are named by their paths.
fn told_apart(evals: IndexMap<PathBuf, Vec<Submission>>) -> Vec<Submission> {
    let names = |submissions: &Vec<Submission>| BTreeSet::from_iter(submissions.iter().map(|it| it.eval.name.clone()));
    let names = Vec::from_iter(evals.values().flat_map(names));
    let mut all = Vec::new();
    for (path, mut submissions) in evals {
        for eval in submissions.iter_mut().map(|submission| &mut submission.eval) {
            if names.iter().filter(|name| **name == eval.name).count() > 1 {
                eval.name = format!("{} ({})", excerpt(&eval.name), excerpt(&path.display().to_string()));
            }
        }
        all.extend(submissions);
    }
    all
}

/// The runs of a sweep have the same functions, so the first stands for all.
async fn check_python(app: &App, submissions: &mut [Submission]) -> Result<(), Failure> {
    let Some((first, others)) = submissions.split_first_mut().filter(|(it, _)| it.eval.inspect.is_none()) else {
        return Ok(());
    };
    match check_functions(first).await {
        Ok(mistakes) if mistakes.0.is_empty() => {}
        Ok(mistakes) => return Err(mistakes.into()),
        // Its workers may be able to run them.
        Err(error) if app.has_cluster() => {
            first.notes.push(format!("the Python functions were not checked, nor their packages pinned: {error:#}"));
        }
        Err(error) => return Err(Failure::service(format!("{error:#}"))),
    }
    others.iter_mut().for_each(|other| other.eval.python.clone_from(&first.eval.python));
    Ok(())
}

fn notes_of(submissions: &[Submission]) -> BTreeSet<String> {
    submissions.iter().flat_map(|submission| submission.notes.clone()).collect()
}

fn missing_keys(app: &App, plan: &Plan, places: &Places) -> Diagnostics {
    let missing = plan.models().into_iter().filter_map(|model| {
        let why = app.catalogue.has_key(split_model(model)?.0).err()?;
        Some(places.diagnostic_with_model(plan, model, why))
    });
    Diagnostics(missing.collect())
}

/// All that the embedded engine can know to be wrong before it stores or spends anything.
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
        display::note(&format!("Installing {} from {}, once for this machine.", agent.name, agent.package));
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
    notes.iter().for_each(|note| display::note(&format!("note: {note}")));
    notes.extend(notes_of(&submissions));
    let samples: u64 = submissions.iter().map(|submission| submission.sample_count).sum();
    let trials: u64 =
        submissions.iter().map(|submission| submission.sample_count * u64::from(submission.eval.epochs)).sum();
    let of_each_eval = IndexMap::<_, _>::from_iter(submissions.iter().map(|it| (&it.eval.name, &it.skipped)));
    let skipped = Vec::from_iter(of_each_eval.into_values().flatten().cloned());
    summary::skipped(&skipped).for_each(|line| display::note(&line));
    let mut report =
        json!({"valid": true, "runs": submissions.len(), "samples": samples, "trials": trials, "notes": notes});
    if !skipped.is_empty() {
        report["skipped"] = json!(skipped);
    }
    let counts = [(submissions.len() as u64, "run"), (samples, "sample"), (trials, "trial")];
    app.print(&report, |_| format!("Valid: {}.", counts.map(|(count, noun)| display::counted(count, noun)).join(", ")))
}

/// What a new run is given beside its eval.
struct Terms {
    priority: Option<i32>,
    reuse: Vec<String>,
}

impl Terms {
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

async fn upload(client: &Client, submissions: &[Submission], terms: &Terms) -> Result<Vec<RunStatus>, Failure> {
    let mut runs = Vec::new();
    for submission in submissions {
        let run: RunStatus = client.json(ApiCall::post(&["runs"]).query(terms.query()).upload(submission)).await?;
        display::note(&format!("Submitted run {}.", run.id));
        runs.push(run);
    }
    Ok(runs)
}

pub async fn submit(app: &App, eval: EvalArgs) -> Outcome {
    let terms = Terms::of(app, &eval.source).await?;
    let submissions = prepare(app, eval, false).await?;
    if !app.has_cluster() {
        return Err(Failure::bad_input("`submit` needs a cluster: set EVALQ_SERVER, or use `evalq run`"));
    }
    summary::print(app.json, &upload(&app.client().await?, &submissions, &terms).await?)
}

pub async fn run(app: &App, eval: EvalArgs, capacity: Capacity, one_run: bool) -> Outcome {
    let terms = Terms::of(app, &eval.source).await?;
    let submissions = prepare(app, eval, !app.has_cluster()).await?;
    if one_run && submissions.len() > 1 {
        let advice = "choose one task, one model and one value for each of `params`, or use `evalq.sweep`";
        return Err(Failure::bad_input(format!("the eval makes {} runs; {advice}", submissions.len())));
    }
    if app.has_cluster() {
        if capacity != Capacity::default() {
            display::note(
                "note: in a cluster, --concurrency, --sandboxes, --memory and --grace belong to `evalq worker`",
            );
        }
        let client = app.client().await?;
        let runs: Vec<_> = upload(&client, &submissions, &terms).await?.into_iter().map(|run| run.id).collect();
        drop(submissions);
        return report_runs(app, &progress::follow(&client, &runs).await?);
    }

    for submission in &submissions {
        check_this_machine(app, &submission.compile(&Default::default()), &submission.places).await?;
    }
    let (engine, mut owned) = (app.embedded().await?, Vec::new());
    for submission in submissions {
        let ownership = engine.own_new_run()?;
        engine.coordinator.admit(ownership.run.clone(), submission, terms.submitter()).await?;
        owned.push(ownership);
    }
    work(app, &engine, owned, capacity).await
}

pub async fn wait(app: &App, run: &str) -> Outcome {
    let client = app.client().await?;
    let run = client.status(run).await?.id;
    report_runs(app, &progress::follow(&client, &[run]).await?)
}

pub async fn rescore(app: &App, original: &str, source: SourceArgs, capacity: Capacity) -> Outcome {
    let (client, mut options) = (app.client().await?, options(app, &source)?);
    let (original, terms) = (client.status(original).await?, Terms::of(app, &source).await?);
    // The eval may leave the model, the epochs and a sweep's values to the command line. They are the original's.
    options.models = Vec::from_iter(original.model.clone());
    options.epochs = Some(original.epochs);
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
            .json(ApiCall::post(&["runs", &original.id.0, "rescore"]).query(terms.query()).upload(&submission))
            .await?;
        return report_runs(app, &progress::follow(&client, &[run.id]).await?);
    }
    let plan = Plan { rescores: Some(original.id.clone()), ..submission.compile(&Default::default()) };
    check_this_machine(app, &plan, &submission.places).await?;
    let engine = app.embedded().await?;
    let (ownership, original) = (engine.own_new_run()?, engine.coordinator.find(&original.id.0).await?);
    engine.coordinator.rescore(ownership.run.clone(), &original, submission, terms.submitter()).await?;
    work(app, &engine, vec![ownership], capacity).await
}

pub async fn work(app: &App, engine: &Embedded, owned: Vec<Ownership>, capacity: Capacity) -> Outcome {
    report_runs(app, &work_until_at_rest(app, engine, owned, capacity).await?)
}

/// Has the embedded engine work on the runs, and shows how far it is. Ctrl-C pauses them.
pub async fn work_until_at_rest(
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
        display::note("Stopping: saving the trials in hand. Press Ctrl-C again to leave at once.");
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
