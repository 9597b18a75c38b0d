//! A `registry.json`, as Harbor has it: task sets by name and version, each a list of repositories and paths.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use evalq_core::diagnostics::{excerpt, suggest};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;

use super::address::{Address, GitUrl, checked_revision, inner_path, is_url};
use super::git::Cache;
use super::{TaskSet, last_name, link_tree};
use crate::text::decoded;

const FILE_NAME: &str = "registry.json";
const MAX_BYTES: u64 = 256 << 20;

#[derive(Deserialize)]
struct Dataset {
    name: String,
    version: String,
    tasks: Vec<Task>,
    #[serde(default)]
    metrics: Vec<Value>,
}

#[derive(Deserialize)]
struct Task {
    git_url: Option<String>,
    git_commit_id: Option<String>,
    path: String,
}

/// Where the registry is, which is where a task with no `git_url` is.
enum RegistryLocation {
    Folder(PathBuf),
    Repository(GitUrl, String),
    Server { is_loopback: bool },
}

pub(super) fn fetch(cache: &Cache, registry: &str, wanted: &str) -> Result<TaskSet> {
    let (bytes, home) = read(cache, registry)?;
    let mut json = serde_json::Deserializer::from_slice(&bytes);
    let datasets: Vec<Dataset> =
        serde_path_to_error::deserialize(&mut json).context("this is not a list of task sets")?;
    json.end().context("this is not one list of task sets")?;
    let dataset = choose(&datasets, wanted)?;
    ensure!(!dataset.tasks.is_empty(), "`{}` has no tasks", excerpt(wanted));
    let mut set = TaskSet::new(cache, &dataset.name)?;
    if dataset.metrics.iter().any(|metric| metric["type"].as_str().is_some_and(|kind| kind != "mean")) {
        set.notes.push("the registry's `metrics` are not computed; each score is the mean of the rewards".into());
    }

    // A folder for each task keeps the registry's order, and apart two tasks whose folders have one name.
    let place = |n: usize, name: &str| set.folder.join(format!("{n:06}")).join(last_name(name));
    let mut repositories = IndexMap::<_, Vec<_>>::new();
    for (n, task) in dataset.tasks.iter().enumerate() {
        let mut sort = || match (task.repository(&home)?, &home) {
            (Some(repository), _) => {
                repositories.entry(repository).or_default().push((n, inner_path(&task.path)?));
                Ok(())
            }
            (None, RegistryLocation::Folder(folder)) => {
                link_tree(&beside(folder, &task.path)?, &place(n, &task.path), 0)
            }
            (None, _) => bail!("a registry on a server needs a `git_url` for each task"),
        };
        sort().with_context(|| format!("task {} of `{}`", n + 1, excerpt(wanted)))?;
    }
    for ((url, revision), tasks) in repositories {
        let checkout =
            cache.checkout(&url, revision.as_deref(), &Vec::from_iter(tasks.iter().map(|it| it.1.as_str())))?;
        for (n, path) in &tasks {
            let folder = checkout.path(path)?;
            ensure!(folder.join("task.toml").exists(), "`{}` in {} has no task.toml", excerpt(path), url.shown());
            link_tree(&folder, &place(*n, if path.is_empty() { url.name() } else { path }), 0)?;
        }
        set.sources.push(checkout.source);
    }
    Ok(set)
}

impl Task {
    fn repository(&self, home: &RegistryLocation) -> Result<Option<(GitUrl, Option<String>)>> {
        let revision = self.git_commit_id.as_deref().map(checked_revision).transpose()?;
        let is_here = match home {
            RegistryLocation::Repository(url, commit)
                if self.git_url.as_deref().is_none_or(|own| own == url.with_login()) =>
            {
                return Ok(Some((url.clone(), revision.or(Some(commit.clone())))));
            }
            RegistryLocation::Repository(url, _) => url.is_local(),
            RegistryLocation::Server { is_loopback } => *is_loopback,
            RegistryLocation::Folder(_) => true,
        };
        let url = self.git_url.as_deref().map(GitUrl::parse).transpose()?;
        ensure!(
            is_here || !url.as_ref().is_some_and(GitUrl::is_local),
            "a registry elsewhere cannot name a local repository"
        );
        Ok(url.map(|url| (url, revision)))
    }
}

/// Harbor starts such a path at the current folder, which is usually the registry's.
fn beside(registry: &Path, path: &str) -> Result<PathBuf> {
    let found = [registry, Path::new(".")].into_iter().find_map(|start| start.join(path).canonicalize().ok());
    let found = found.filter(|task| task.starts_with(registry) && task.join("task.toml").exists());
    found.with_context(|| format!("`{}` is not a task inside the registry's folder", excerpt(path)))
}

fn read(cache: &Cache, registry: &str) -> Result<(Vec<u8>, RegistryLocation)> {
    let in_folder = |path: PathBuf| if path.is_dir() { path.join(FILE_NAME) } else { path };
    let is_json = |path: &str| path.split('?').next().is_some_and(|path| path.ends_with(".json"));
    let names_git = [".git/", ".git@", ".git#", "/tree/"].iter().any(|sign| format!("{registry}/").contains(sign));
    let (source, home): (Box<dyn Read>, _) =
        if !is_url(registry) || (registry.starts_with("file://") && is_json(registry) && !registry.contains('#')) {
            let file = in_folder(registry.trim_start_matches("file://").into()).canonicalize()?;
            (Box::new(File::open(&file)?), RegistryLocation::Folder(file.parent().unwrap_or(&file).into()))
        } else if registry.starts_with("http") && !names_git {
            evalq_core::tls::install_tls_provider();
            let response = reqwest::blocking::get(registry).and_then(|response| response.error_for_status());
            let response = response.map_err(|error| anyhow!(error.without_url()))?;
            let is_loopback = matches!(response.url().host_str(), Some("127.0.0.1" | "localhost" | "[::1]"));
            (Box::new(response), RegistryLocation::Server { is_loopback })
        } else {
            let Address { url, revision, folder } = Address::parse(registry)?;
            let folder = folder.unwrap_or_default();
            let path = if is_json(&folder) { folder } else { inner_path(&format!("./{folder}/{FILE_NAME}"))? };
            let checkout = cache.checkout(&url, revision.as_deref(), &[&path])?;
            (Box::new(File::open(checkout.path(&path)?)?), RegistryLocation::Repository(url, checkout.source.commit))
        };
    let mut bytes = Vec::new();
    decoded(source).take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "this is over the limit of {} MiB", MAX_BYTES >> 20);
    Ok((bytes, home))
}

fn choose<'a>(datasets: &'a [Dataset], wanted: &str) -> Result<&'a Dataset> {
    let (name, version) = wanted.split_once('@').map_or((wanted, None), |(name, version)| (name, Some(version)));
    let named: Vec<_> = datasets.iter().filter(|dataset| dataset.name == name).collect();
    if named.is_empty() {
        bail!("it has no task set `{}`{}", excerpt(name), suggest(name, datasets.iter().map(|it| it.name.as_str())));
    }
    let fitting = named.iter().filter(|dataset| version.is_none_or(|version| dataset.version == version));
    fitting.max_by_key(|dataset| rank(&dataset.version)).copied().with_context(|| {
        let versions = Vec::from_iter(named.iter().map(|dataset| excerpt(&dataset.version))).join(", ");
        format!("it has no `{}`; the versions are {versions}", excerpt(wanted))
    })
}

/// Harbor's order: `head`, then the highest number, with a release after its candidates, then the last by name.
fn rank(version: &str) -> (bool, Vec<u64>, bool, &str) {
    let text = version.strip_prefix('v').unwrap_or(version);
    let (release, rest) = text.split_at(text.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(text.len()));
    (version == "head", release.split('.').map_while(|part| part.parse().ok()).collect(), rest.is_empty(), version)
}
