//! Turns the evals and flags of a command line into checked submissions.

use std::collections::BTreeSet;
use std::path::PathBuf;

use evalq_core::diagnostics::excerpt;
use evalq_evalfile::dataset::IdGlobs;
use evalq_evalfile::inspect::names_a_task;
use evalq_evalfile::options::Options;
use evalq_evalfile::settings;
use evalq_evalfile::submission::{MAX_RUNS, Submission};
use evalq_worker::python::check_functions;
use indexmap::{IndexMap, IndexSet};
use tokio::task::block_in_place;

use super::inspect;
use crate::app::App;
use crate::cli::{EvalArgs, SourceArgs};
use crate::display;
use crate::exit::Failure;

pub fn options(app: &App, source: &SourceArgs) -> Result<Options, Failure> {
    // Ignoring an `evalq.toml` beside the eval could send the prompts to the wrong provider address.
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

/// `runs_here` says that this process goes on to run them.
pub async fn read(
    app: &App,
    source: &SourceArgs,
    options: &Options,
    runs_here: bool,
) -> Result<Vec<Submission>, Failure> {
    if source.registry.is_none() && names_a_task(&source.eval) {
        if options.agent.is_some() {
            return Err(Failure::bad_input("--agent is for eval files and Harbor tasks; an Inspect task has its own"));
        }
        return inspect::submissions(app, source, options, runs_here).await;
    } else if !source.model_role.is_empty() || source.python_image.is_some() {
        return Err(Failure::bad_input("--model-role and --python-image are for Inspect tasks"));
    }
    Ok(block_in_place(|| Submission::from_path(&source.eval, options))?)
}

/// One submission for each run of each eval's sweep.
pub async fn prepare(
    app: &App,
    EvalArgs { source, more, model, agent, oracle, limit, epochs }: EvalArgs,
    runs_here: bool,
) -> Result<Vec<Submission>, Failure> {
    let mut evals = IndexMap::<_, Vec<Submission>>::new();
    for eval in IndexSet::<_>::from_iter([source.eval.clone()].into_iter().chain(more)) {
        let (source, models, agent) = (SourceArgs { eval, ..source.clone() }, model.clone(), agent.clone());
        let options = Options { models, agent, oracle, limit, epochs, ..options(app, &source)? };
        let mut submissions = read(app, &source, &options, runs_here).await?;
        if !model.is_empty() {
            submissions.iter_mut().for_each(|submission| submission.places.take_model_from_flag());
        }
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
    let submissions = with_distinct_names(evals);
    notes_of(&submissions).iter().for_each(|note| display::note(note));
    Ok(submissions)
}

/// `table` groups runs by name, so evals that share one, as `a/eval.yaml` and `b/eval.yaml` may, get their paths added.
fn with_distinct_names(evals: IndexMap<PathBuf, Vec<Submission>>) -> Vec<Submission> {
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

/// The runs of a sweep have the same functions, so only the first is checked.
pub async fn check_python(app: &App, submissions: &mut [Submission]) -> Result<(), Failure> {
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

pub fn notes_of(submissions: &[Submission]) -> BTreeSet<String> {
    submissions.iter().flat_map(|submission| submission.notes.clone()).collect()
}
