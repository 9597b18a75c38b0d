//! Loads the Inspect tasks that a command names in a Python host, and makes a submission of each.

use evalq_core::plan::InspectSource;
use evalq_evalfile::options::Options;
use evalq_evalfile::submission::Submission;
use evalq_worker::python::inspect::{Hosts, Question};
use indexmap::IndexMap;
use tempfile::TempDir;
use tokio::task::block_in_place;

use crate::app::App;
use crate::cli::SourceArgs;
use crate::exit::Failure;

/// More hosts than this are started only once there are trials for them.
const MAX_SPARE_HOSTS: usize = 3;

/// One for each task, model and combination of arguments. `runs_here` says that this process goes on to run them.
pub async fn submissions(
    app: &App,
    source: &SourceArgs,
    options: &Options,
    runs_here: bool,
) -> Result<Vec<Submission>, Failure> {
    let task = source.eval.display().to_string();
    if options.oracle || options.limit == Some(0) {
        let why = if options.oracle { "--oracle is for Harbor tasks" } else { "--limit must be at least 1" };
        return Err(Failure::bad_input(why));
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let hosts = Hosts::new(
        &app.catalogue,
        if runs_here && options.python_image.is_none() { MAX_SPARE_HOSTS.min(cores - 1) } else { 0 },
    );
    let hosts = hosts.map_err(Failure::bad_input)?;
    let hosts = app.inspect_hosts.get_or_init(|| hosts);

    let models: Vec<_> = options.models.iter().map(|model| Some(model.as_str())).collect();
    let (roles, mut submissions) = (IndexMap::from_iter(source.model_role.clone()), Vec::new());
    for arguments in combinations(&options.set) {
        let source = InspectSource { task: task.clone(), arguments, roles: roles.clone(), ..InspectSource::default() };
        for &model in if models.is_empty() { &[None][..] } else { &models } {
            let folder = TempDir::with_prefix("evalq-")?;
            let (limit, epochs, lists_imports) =
                (options.limit, options.epochs, app.has_cluster() || options.python_image.is_some());
            let question = Question {
                source: &source,
                model,
                ids: &options.ids,
                limit,
                epochs,
                lists_imports,
                folder: folder.path(),
            };
            let described = hosts.describe(&question).await;
            for description in described.map_err(|why| Failure::bad_input(format!("{task}: {why}")))? {
                submissions.push(block_in_place(|| Submission::from_inspect(&description, options))?);
            }
        }
    }
    Ok(submissions)
}

/// A name that is given twice makes one run for each value.
fn combinations(set: &[(String, String)]) -> Vec<IndexMap<String, String>> {
    let mut values: IndexMap<_, Vec<_>> = IndexMap::new();
    set.iter().for_each(|(name, value)| values.entry(name).or_default().push(value));
    values.into_iter().fold(vec![IndexMap::new()], |so_far, (name, values)| {
        let with = |mut chosen: IndexMap<_, _>, value: &String| {
            chosen.insert(name.clone(), value.clone());
            chosen
        };
        so_far.iter().flat_map(|chosen| values.iter().map(|value| with(chosen.clone(), value))).collect()
    })
}
