//! Adds Harbor task folders to an eval, with a sample and an override for each task.

mod agent;
mod compose;
mod env_file;
mod environment;
mod healthcheck;
mod mounts;
mod scripts;
mod section;
mod settings;
mod steps;
mod task;
#[cfg(test)]
mod tests;
mod variables;
mod verifier;

use std::path::Path;
use std::{fs, io};

use evalq_core::diagnostics::{Diagnostic, Diagnostics};
use evalq_core::plan::{Network, Template};
use evalq_core::report::Skipped;
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

pub(crate) use self::compose::read_services;
use self::section::Collector;
use self::settings::Settings;
use self::task::{Task, TaskFolder};
use self::variables::Variables;
pub(crate) use self::variables::not_passed;
use crate::dataset::ReadFile;
use crate::options::Options;
use crate::spec::{self, Dataset, Draft, Eval, Flags, Format};
use crate::template::is_template;

/// How far below the given folder tasks are looked for. Harbor's own cache keeps them two deep.
const MAX_DEPTH: usize = 3;
/// Of the reason for which a task is skipped.
const MAX_REASON_BYTES: usize = 1000;

/// Where the tasks are.
pub(crate) struct Source<'a> {
    /// A task folder, or one that holds some.
    pub root: &'a Path,
    /// What the eval's paths into `root` start with: nothing, or a name and a slash.
    pub prefix: &'a str,
}

/// The eval's files, by its own paths.
pub(crate) trait TaskFiles {
    fn read(&self, path: &str, limit: u64) -> Result<Vec<u8>, String>;
    /// Copies the files of one sample, and says what fails.
    fn copy_ahead(&mut self, eval: &Eval, sample_id: &str) -> Vec<String>;
}

/// What the user should know of a set.
#[derive(Default)]
pub(crate) struct ImportReport {
    pub notes: Vec<String>,
    pub skipped: Vec<Skipped>,
}

/// Every file is read through `assets`, which keeps inside the source.
pub(crate) fn add_tasks(
    draft: &mut Draft,
    Source { root, prefix }: Source,
    assets: &mut impl TaskFiles,
    options: &Options,
) -> Result<ImportReport, Diagnostics> {
    let refuse = |message: &dyn std::fmt::Display| Diagnostic::in_file(root.display(), message);
    let mut folders = Vec::new();
    find_tasks(root, "", 0, &mut folders).map_err(|error| refuse(&error))?;
    if folders.is_empty() {
        return Err(refuse(&"this folder holds no Harbor task (a folder with a task.toml); name an eval file").into());
    }
    let settings = Settings::take(draft, root, options)?;
    if !options.ids.is_empty() {
        let mut id_filter = options.ids.id_filter();
        let read_file = |path: &str, limit| assets.read(&format!("{prefix}{path}"), limit);
        folders.retain(|inner| id_filter.keeps(&task_id(root, inner, &read_file)));
        id_filter.finish().map_err(|why| refuse(&why))?;
    }

    let (mut tasks, mut refused) = (IndexMap::<String, (&String, Task)>::new(), Vec::new());
    let mut notes = IndexSet::new();
    for inner in &folders {
        if options
            .limit
            .is_some_and(|limit| tasks.len() + refused.len() * usize::from(!options.skip_unsupported) >= limit)
        {
            break;
        }
        let (collector, variables) = (Collector::default(), Variables::new(&options.pass_env));
        let read_file = |path: &str, limit| assets.read(&format!("{prefix}{path}"), limit);
        let folder = TaskFolder { root, prefix, inner, read_file: &read_file, collector: &collector, variables };
        let (id, task) = (task_id(root, inner, &read_file), folder.convert(&settings));
        if let Some((first, _)) = tasks.get(&id) {
            folder.diagnostic("task.toml", format!("the task in `{first}` is also named `{id}`"));
        }
        let checked = collector.finish().and_then(|own_notes| {
            let task = task.ok_or_else(|| Diagnostic::in_file(root.join(inner).display(), "this cannot be read"))?;
            check(&id, &task, &root.join(inner), assets, options)?;
            notes.extend(own_notes);
            Ok(task)
        });
        match checked {
            Ok(task) => drop(tasks.insert(id, (inner, task))),
            Err(diagnostics) => refused.push((id, diagnostics)),
        }
    }
    if tasks.is_empty() || !(refused.is_empty() || options.skip_unsupported) {
        let (count, all) = (refused.len(), refused.len() + tasks.len());
        let last = match (count, tasks.len()) {
            (0, _) => "no task is chosen".to_owned(),
            (_, 0) => "there is no task that evalq can run, so --skip-unsupported would leave none".to_owned(),
            _ => format!("evalq cannot run {count} of the {all} tasks; --skip-unsupported runs the others"),
        };
        return Err(Diagnostics(refused.into_iter().flat_map(|(_, found)| found.0).chain([refuse(&last)]).collect()));
    }

    let sandboxes = tasks.values().flat_map(|(_, task)| &task.settings.sandbox);
    let online = sandboxes.filter(|sandbox| sandbox.network == Network::Public).count();
    if online > 0 {
        notes.insert(format!(
            "the agent can reach the public internet, as is Harbor's default, in {online} of the tasks"
        ));
    }
    fill(&mut draft.eval, tasks.into_iter().map(|(id, (_, task))| (id, task)));
    let skipped = refused.into_iter().map(|(id, found)| skipped(&id, found, root)).collect();
    Ok(ImportReport { notes: notes.into_iter().collect(), skipped })
}

fn fill(eval: &mut Eval, tasks: impl IntoIterator<Item = (String, Task)>) {
    let mut rows = Vec::new();
    for (id, Task { input, metadata, mut settings }) in tasks {
        rows.push(json!({ "id": id, "input": input, "metadata": metadata }));
        settings.scorers.get_or_insert_default().extend(eval.scorers.clone());
        eval.overrides.insert(id, settings);
    }
    eval.dataset = Some(Dataset::Rows(rows));
    // No sample uses the eval's own settings. The first task's stand there, so that it asks for nothing extra.
    let first = eval.overrides.values().next().cloned().unwrap_or_default();
    (eval.sandbox, eval.scorers) = (first.sandbox.unwrap_or_default(), first.scorers.unwrap_or_default());
}

/// Validates a task by itself, as any eval, and copies its files. So no fault of its own can stop the others later.
fn check(
    id: &str,
    task: &Task,
    folder: &Path,
    assets: &mut impl TaskFiles,
    options: &Options,
) -> Result<(), Diagnostics> {
    let mut eval = Eval { name: "task".into(), model: Some("any/model".into()), ..Eval::default() };
    fill(&mut eval, [(id.to_owned(), task.clone())]);
    let json = serde_json::to_vec(&Eval { dataset: None, ..eval.clone() }).map_err(Diagnostics::one)?;
    let faults = match spec::parse("task", &json, Format::Json, &Flags::default(), &options.extensions) {
        Ok(_) => Vec::from_iter(assets.copy_ahead(&eval, id).into_iter().map(Diagnostic::new)),
        Err(diagnostics) => diagnostics.0,
    };
    // No user has seen this eval's text, and it has each part twice.
    let faults = faults.into_iter().map(|Diagnostic { key, message, .. }| {
        let own = ["sandbox", "scorers", "limits", "agent", "steps"].into_iter();
        let key = key.map(|key| {
            let start = own.filter_map(|part| key.find(&format!(".{part}"))).min();
            start.filter(|_| key.starts_with("overrides")).map_or(key.clone(), |start| key[start + 1..].to_owned())
        });
        Diagnostic { key, ..Diagnostic::in_file(folder.display(), message) }
    });
    let faults = Vec::from_iter(IndexSet::<_>::from_iter(faults));
    if faults.is_empty() { Ok(()) } else { Err(Diagnostics(faults)) }
}

/// With paths that start at the set, since the run is read elsewhere.
fn skipped(id: &str, found: Diagnostics, root: &Path) -> Skipped {
    let reasons = found.0.into_iter().map(|diagnostic| {
        let inner =
            |file: String| Path::new(&file).strip_prefix(root).map_or(file.clone(), |it| it.display().to_string());
        Diagnostic { file: diagnostic.file.map(inner), ..diagnostic }.to_string()
    });
    let cut = |text: &str| text[..text.floor_char_boundary(MAX_REASON_BYTES)].to_owned();
    Skipped { id: cut(id), reason: cut(&Vec::from_iter(reasons).join("; ")) }
}

/// `[task].name`, else the folder's name, however broken the task is.
fn task_id(root: &Path, inner: &str, read_file: ReadFile) -> String {
    let bytes = read_file(&format!("{inner}task.toml"), spec::MAX_FILE_BYTES as u64).unwrap_or_default();
    let config = spec::read_document("task.toml", &bytes, Format::Toml).map(|(config, _)| config).unwrap_or_default();
    config["task"]["name"].as_str().map_or_else(|| folder_name(&root.join(inner)), str::to_owned).trim().to_owned()
}

/// Adds each task's folder, relative to `root` and ending in a slash, in the order of their names.
fn find_tasks(root: &Path, inner: &str, depth: usize, found: &mut Vec<String>) -> io::Result<()> {
    let folder = root.join(inner);
    // A task that has lost its task.toml is reported, not passed over.
    if ["task.toml", "instruction.md"].iter().any(|file| folder.join(file).exists()) {
        found.push(inner.to_owned());
    } else if depth < MAX_DEPTH {
        for name in names_in(&folder)?.iter().filter(|name| !name.starts_with('.') && folder.join(name).is_dir()) {
            find_tasks(root, &format!("{inner}{name}/"), depth + 1, found)?;
        }
    }
    Ok(())
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

fn folder_name(folder: &Path) -> String {
    let real = folder.canonicalize().unwrap_or_default();
    folder.file_name().or(real.file_name()).map_or_else(|| "harbor".into(), |name| name.to_string_lossy().into_owned())
}

/// A template that gives exactly this text.
fn literal(text: &str) -> Template {
    if is_template(text) { quoted(text) } else { text.to_owned() }
}

fn quoted(text: &str) -> Template {
    format!("{{{{ {} }}}}", Value::from(text))
}
