//! An eval made ready to run: its samples made and checked, and the files that it names copied.
//!
//! The CLI makes one from a path, and a coordinator makes it again from the upload. Both go through `prepare`.

mod archive;
mod assets;
mod checks;
mod compile;
mod dry_run;
mod functions;
mod harbor;
mod inspect;
mod library;
mod lints;
mod prepare;
mod row_path;
mod spool;
mod sweep;
#[cfg(test)]
pub(crate) mod tests;
mod upload;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use evalq_core::diagnostics::{Diagnostic, Diagnostics};
use evalq_core::files::AssetKind;
use evalq_core::report::{Skipped, TaskSource};
use evalq_core::sample::StoredSample;
use indexmap::IndexSet;
use tempfile::TempDir;

use self::assets::Assets;
pub use self::library::library_from_path;
use self::prepare::{RowSource, prepare};
pub use self::row_path::{EmptyPathPart, gap_in};
use self::spool::Spool;
pub use self::upload::UPLOAD_MEDIA_TYPE;
use crate::dataset::{Finder, IdGlobs, Problem};
use crate::harbor::{ImportReport, not_passed};
use crate::options::Options;
use crate::spec::{self, Draft, Eval, Flags, Format, Parsed, Places};
use crate::task_source;

pub const MAX_SAMPLES: u64 = 10_000_000;
pub const MAX_TOTAL_SAMPLE_BYTES: u64 = 64 << 30;
/// Of an id, a group or a cluster.
pub const MAX_NAME_BYTES: usize = 1024;
pub const MAX_ASSETS: usize = 100_000;
pub const MAX_ASSET_BYTES: u64 = 512 << 20;
pub const MAX_TOTAL_ASSET_BYTES: u64 = 32 << 30;
pub const MAX_FOLDER_ENTRIES: usize = 1_000_000;
/// In one sweep.
pub const MAX_RUNS: usize = 256;

/// What messages call an eval that is read from standard input. It is also its default name.
const STDIN: &str = "eval";

#[derive(Clone, Debug)]
pub struct Submission {
    /// With no `dataset` or `fewshot`, which are in the samples, and with one value for each of `params`.
    pub eval: Eval,
    pub places: Places,
    pub sample_count: u64,
    pub assets: Vec<Asset>,
    /// What the user should know, though it stops nothing.
    pub notes: Vec<String>,
    pub skipped: Vec<Skipped>,
    /// Where its Harbor tasks were fetched from.
    pub sources: Vec<TaskSource>,
    spool: Spool,
    /// Holds the assets' files.
    _copies: Option<Arc<TempDir>>,
}

/// A file or folder that trials need.
#[derive(Clone, Debug)]
pub struct Asset {
    /// `asset_name` of the path as rendered.
    pub name: String,
    pub kind: AssetKind,
    /// SHA-256 of `file`, in hex.
    pub hash: String,
    /// A private copy, which lives as long as the submission.
    pub file: PathBuf,
}

impl Submission {
    /// From an eval file or its folder, a Harbor task folder or a folder of those: one for each combination of a sweep.
    pub fn from_path(path: &Path, options: &Options) -> Result<Vec<Self>, Diagnostics> {
        if options.limit == Some(0) {
            return Err(Diagnostics::one("--limit must be at least 1"));
        }
        let mut path = eval_in(path).unwrap_or_else(|| path.into());
        let mut fetched = if path.is_file() { None } else { task_source::fetch(&path, options.registry.as_deref())? };
        fetched.iter().for_each(|set| path.clone_from(&set.folder));
        let path = &path;
        let folder = if path.is_dir() { path } else { folder_of(path) };
        let mut assets = Assets::in_folder(folder).map_err(|error| Diagnostic::in_file(path.display(), error))?;
        let models: IndexSet<_> = options.models.iter().collect();
        let mut draft = if path.is_dir() {
            Draft::default()
        } else {
            let (name, bytes, format) = read_file(path)?;
            Draft::read(&name, &bytes, format)?
        };
        lints::harbor_only_keys(&draft.eval).map_err(|problem| problem.diagnostic(draft.places()))?;
        let remarks = harbor::add_tasks(&mut draft, path, &mut assets, &mut fetched, options)?;
        // Harbor tasks are chosen before they are read, so that one which is left out cannot refuse the set.
        let ids = if remarks.is_some() { &IdGlobs::default() } else { &options.ids };
        let ImportReport { mut notes, skipped } = remarks.unwrap_or_default();
        let mut parsed = for_each_model(&models, options, |flags| draft.clone().check(flags, &options.extensions))?;
        // A task runs outside any sandbox, and an eval file must be safe to run whoever wrote it.
        if parsed.eval.inspect.is_some() {
            let message = "an eval file cannot name an Inspect task; use `evalq run task.py`";
            return Err(parsed.places.diagnostic(&["inspect"], message).into());
        }
        parsed.eval.budget = options.budget.unwrap_or(parsed.eval.budget);
        for parts in parsed.eval.parts() {
            let mut passed = parts.sandbox.into_iter().flat_map(|sandbox| &sandbox.pass_env);
            if let Some(name) = passed.find(|name| !options.pass_env.contains(name)) {
                return Err(parsed.places.diagnostic(&parts.key_of(&["sandbox", "pass_env"]), not_passed(name)).into());
            }
        }
        sweep::keep_original(&mut parsed.eval, &options.original_params);
        let placed = |problem: Problem| problem.diagnostic(&parsed.places);
        let combinations = sweep::combinations(&parsed.eval, &options.set, models.len().max(1)).map_err(placed)?;
        notes.extend(lints::templates_in_commands(&parsed.eval).map_err(placed)?);
        lints::unsent_programs(&parsed.eval, folder).map_err(placed)?;
        notes.extend(sweep::unread(&parsed.eval, &combinations).map_err(placed)?);
        let (mut finder, mut submissions) = (Finder::new(folder), Vec::new());
        for (parsed, params) in std::iter::repeat_n(parsed, combinations.len()).zip(combinations) {
            let row_source = RowSource::Local { finder: &mut finder, ids, limit: options.limit };
            let next = assets.without_copies();
            let mut submission = prepare(parsed, params, std::mem::replace(&mut assets, next), row_source)?;
            submission.skipped.clone_from(&skipped);
            if let Some(set) = &fetched {
                submission.sources.clone_from(&set.sources);
                submission.notes.extend(set.notes.clone());
            }
            submission.notes.extend(lints::same_input(&submission).into_iter().chain(notes.clone()));
            // No sample depends on the model, so those runs share them.
            let others: Vec<_> = models.iter().skip(1).map(|model| submission.with_model(model)).collect();
            submissions.extend([submission].into_iter().chain(others));
        }
        Ok(submissions)
    }

    /// In the dataset's order, read from disk as they are asked for.
    pub fn samples(&self) -> impl Iterator<Item = io::Result<StoredSample>> + Send + use<> {
        self.spool.samples()
    }

    fn with_model(&self, model: &str) -> Self {
        let mut other = self.clone();
        other.eval.model = Some(model.to_owned());
        other
    }
}

/// A folder stands for its eval file, unless it is a Harbor task.
fn eval_in(folder: &Path) -> Option<PathBuf> {
    let mut files = ["eval.yaml", "eval.yml", "eval.json", "eval.toml"].into_iter().map(|name| folder.join(name));
    files.find(|file| file.is_file()).filter(|_| !folder.join("task.toml").exists())
}

/// Validates the eval with each model, and keeps it as it is with the first.
fn for_each_model(
    models: &IndexSet<&String>,
    options: &Options,
    parse: impl Fn(&Flags) -> Result<Parsed, Diagnostics>,
) -> Result<Parsed, Diagnostics> {
    let flags = |model: Option<&&String>| Flags {
        model: model.map(ToString::to_string),
        epochs: options.epochs,
        agent: options.agent.clone(),
    };
    let first = parse(&flags(models.first()))?;
    models.iter().skip(1).try_for_each(|model| parse(&flags(Some(model))).map(drop))?;
    Ok(first)
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

fn read_file(path: &Path) -> Result<(String, Vec<u8>, Format), Diagnostics> {
    if path == Path::new("-") {
        let bytes = read_eval(io::stdin()).map_err(|error| Diagnostic::in_file(STDIN, error))?;
        return Ok((STDIN.into(), bytes, Format::Json));
    }
    let bytes = File::open(path).and_then(read_eval).map_err(|error| Diagnostic::in_file(path.display(), error))?;
    Ok((path.display().to_string(), bytes, Format::of_path(path)?))
}

/// One byte past the limit at most, which is enough for validation to refuse it.
fn read_eval(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(spec::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
