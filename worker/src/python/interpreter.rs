//! Finds the Python that runs users' code, and learns where its files are and which packages it has.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use evalq_core::plan::package_name;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::process::Command;

const VARIABLE: &str = "EVALQ_PYTHON";
/// The start of a run asks several times.
const FRESH_FOR: Duration = Duration::from_secs(10);
const PROBE: &str = include_str!("../../python/_host/probe.py");

#[derive(Clone, Debug, Deserialize)]
pub struct Interpreter {
    /// Absolute, and past any shim.
    pub executable: PathBuf,
    /// The links on the way to the program that lie outside `visible`, and where they end.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The files and folders that it needs. A folder comes before what it holds.
    pub visible: Vec<PathBuf>,
    /// What lies in those but is no part of the environment.
    pub hidden: Vec<PathBuf>,
    /// Those that its search path depends on.
    pub variables: BTreeMap<String, String>,
    /// Versions, by the distribution's normalised name.
    pub packages: BTreeMap<String, String>,
}

impl Interpreter {
    /// The one that `EVALQ_PYTHON` names, else that of the environment that evalq is installed in, else `python3`.
    pub async fn find() -> anyhow::Result<Self> {
        static LAST: Mutex<Option<(Instant, Interpreter)>> = Mutex::new(None);
        if let Some((_, found)) = LAST.lock().as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return Ok(found.clone());
        }
        let named = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()).map(PathBuf::from);
        let beside = || Some(std::env::current_exe().ok()?.with_file_name("python3")).filter(|path| path.is_file());
        let program = named.or_else(beside).unwrap_or_else(|| "python3".into());
        let unusable = format!("cannot use `{}`; set {VARIABLE} to the Python for your code", program.display());
        let found = Self::describe(program).await.context(unusable)?;
        *LAST.lock() = Some((Instant::now(), found.clone()));
        Ok(found)
    }

    async fn describe(program: PathBuf) -> anyhow::Result<Self> {
        let mut probe = Command::new(program);
        let done = probe.args(["-E", "-c", PROBE]).stdin(Stdio::null()).kill_on_drop(true).output().await?;
        ensure!(done.status.success(), "{} ({})", String::from_utf8_lossy(&done.stderr).trim(), done.status);
        let printed = String::from_utf8_lossy(&done.stdout);
        serde_json::from_str(printed.lines().next_back().unwrap_or_default())
            .context("it did not answer as Python does")
    }

    /// How its packages differ from `wanted`, if they do.
    pub fn differences(&self, wanted: &BTreeMap<String, String>) -> Option<String> {
        let differences = wanted.iter().filter_map(|(name, version)| match self.packages.get(&package_name(name)) {
            Some(own) if own == version => None,
            Some(own) => Some(format!("{name} {own} in place of {version}")),
            None => Some(format!("no {name} {version}")),
        });
        let differences = Vec::from_iter(differences).join(", ");
        (!differences.is_empty()).then(|| format!("{} has {differences}", self.executable.display()))
    }
}
