//! Fetches a set of Harbor tasks from a git repository or a `registry.json`, into a folder. Only the CLI does this.

mod address;
mod git;
mod registry;
#[cfg(test)]
mod tests;

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use evalq_core::diagnostics::{Diagnostic, excerpt};
use evalq_core::report::TaskSource;
use tempfile::TempDir;

use self::address::{Address, without_login};
use self::git::Cache;
use crate::settings::user_folder;

/// Where Harbor looks in a repository.
const USUAL_FOLDER: &str = "tasks";
const MAX_DEPTH: usize = 256;

pub(crate) struct TaskSet {
    /// Holds the tasks for as long as this lives, and has the set's name.
    pub folder: PathBuf,
    pub sources: Vec<TaskSource>,
    pub notes: Vec<String>,
    _parent: TempDir,
}

/// `name` is a git URL, or with `registry` one of its `NAME[@VERSION]`. `None` if it is neither.
pub(crate) fn fetch(name: &Path, registry: Option<&str>) -> Result<Option<TaskSet>, Diagnostic> {
    let name = name.to_string_lossy();
    if registry.is_none() && !address::is_url(&name) {
        return Ok(None);
    }
    let cache = user_folder("XDG_CACHE_HOME", ".cache").context("there is no home folder; set XDG_CACHE_HOME");
    let fetched = cache.and_then(|cache| fetch_into(&cache.join("tasks"), &name, registry));
    let place = without_login(registry.unwrap_or(&name));
    fetched.map(Some).map_err(|error| Diagnostic::in_file(place, format!("{error:#}")))
}

fn fetch_into(cache: &Path, name: &str, registry: Option<&str>) -> anyhow::Result<TaskSet> {
    fs::create_dir_all(cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let cache = Cache(cache);
    if let Some(registry) = registry {
        return registry::fetch(&cache, registry, name);
    }
    let Address { url, revision, folder: given } = Address::parse(name)?;
    let mut folder = given.clone().unwrap_or(USUAL_FOLDER.into());
    let mut checkout = cache.checkout(&url, revision.as_deref(), &[&folder])?;
    if given.is_none() && !checkout.folder.join(USUAL_FOLDER).is_dir() {
        folder.clear();
        checkout = cache.checkout(&url, Some(&checkout.source.commit), &[&folder])?;
    }
    let mut set = TaskSet::new(&cache, given.as_deref().filter(|it| !it.is_empty()).unwrap_or(url.name()))?;
    link_tree(&checkout.path(&folder)?, &set.folder, 0)?;
    set.sources.push(checkout.source);
    Ok(set)
}

impl TaskSet {
    fn new(cache: &Cache, name: &str) -> io::Result<Self> {
        let parent = tempfile::Builder::new().prefix("set-").tempdir_in(cache.0)?;
        let folder = parent.path().join(last_name(name));
        Ok(Self { folder, sources: Vec::new(), notes: Vec::new(), _parent: parent })
    }
}

/// A name for a folder, whatever `path` holds.
fn last_name(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty() && !part.starts_with('.')).unwrap_or(USUAL_FOLDER)
}

/// Copies a folder by hard links where it can. A symbolic link is never followed.
fn link_tree(from: &Path, to: &Path, depth: usize) -> anyhow::Result<()> {
    if depth > MAX_DEPTH {
        bail!("a task's folders are nested over {MAX_DEPTH} deep");
    }
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from).with_context(|| format!("`{}`", excerpt(&from.to_string_lossy())))? {
        let entry = entry?;
        let (kind, from, to) = (entry.file_type()?, entry.path(), to.join(entry.file_name()));
        if kind.is_dir() {
            link_tree(&from, &to, depth + 1)?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
        } else if kind.is_file() && fs::hard_link(&from, &to).is_err() {
            fs::copy(from, to)?;
        }
    }
    Ok(())
}
