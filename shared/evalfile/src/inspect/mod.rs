//! Turns a host's description of an Inspect task into an eval, whose samples the host has written to a file.

mod sandbox;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use evalq_core::diagnostics::{Diagnostic, Diagnostics};
use evalq_core::plan::{HostImage, InspectSource, InspectTask, Limits, PythonSpec, Reduce, Reductions};
use evalq_core::words::is_replay;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value};

use self::sandbox::Compose;
use crate::options::Options;
use crate::spec::{Eval, Override};

/// Inspect limits neither of these. A stuck trial should still end.
const SECONDS: f64 = 24.0 * 3600.0;
const TURNS: u32 = 10_000;

#[derive(Debug, Deserialize)]
pub struct Description {
    name: String,
    source: InspectSource,
    /// The task's own, if it has one, as in Inspect.
    model: Option<String>,
    models: Vec<String>,
    pub(crate) params: Map<String, Value>,
    epochs: u32,
    reducers: Vec<String>,
    scores: Vec<String>,
    time: Option<f64>,
    cost: Option<f64>,
    sandboxes: Vec<Compose>,
    /// By sample id, a place in `sandboxes`.
    uses: IndexMap<String, usize>,
    packages: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
    header: String,
    /// Of all the task's samples, chosen or not. Empty without `--sample` and `--skip`.
    #[serde(default)]
    ids: Vec<String>,
    /// JSON Lines.
    pub(crate) samples: PathBuf,
}

/// Whether `evalq run` was given `task.py`, `task.py@name`, or `package/name` where there is no such path.
pub fn names_a_task(path: &Path) -> bool {
    let text = path.to_string_lossy();
    let is_name = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
    let is_registered = text.split_once('/').is_some_and(|(package, name)| is_name(package) && is_name(name));
    let file = text.rsplit_once('@').filter(|(_, name)| is_name(name)).map_or(&*text, |(file, _)| file);
    file.ends_with(".py") && !path.is_dir() || is_registered && !path.exists()
}

impl Description {
    /// For a package's task, this names no file.
    pub(crate) fn file(&self) -> &Path {
        Path::new(self.source.task.rsplit_once('@').map_or(&*self.source.task, |(file, _)| file))
    }

    /// The eval names its folders from the root, since a package's tasks are anywhere.
    pub(crate) fn eval(&self, options: &Options) -> Result<Eval, Diagnostics> {
        let mut id_filter = options.ids.id_filter();
        self.ids.iter().for_each(|id| _ = id_filter.keeps(id));
        id_filter.finish().map_err(|why| Diagnostic::in_file(&self.source.task, why))?;
        let sandboxes = self.sandboxes.iter().map(|compose| compose.sandbox(&options.pass_env));
        let sandboxes = sandboxes.collect::<Result<Vec<_>, _>>()?;
        let own = self.uses.iter().filter(|(_, place)| **place > 0);
        let own = own.map(|(id, place)| {
            (id.clone(), Override { sandbox: sandboxes.get(*place).cloned(), ..Override::default() })
        });
        if self.model.is_none() || is_replay(self.model.as_deref()) {
            return Err(Diagnostic::in_file(&self.source.task, "name the model to evaluate with --model").into());
        }
        let task = InspectTask {
            source: self.source.clone(),
            scores: self.scores.clone(),
            has_sandbox: !sandboxes.is_empty(),
            image: options.python_image.clone().map(|name| HostImage { name, files: self.files.clone() }),
            header: self.header.clone(),
        };
        let python = PythonSpec {
            models: self.models.iter().filter(|model| self.model.as_ref() != Some(model)).cloned().collect(),
            packages: if task.image.is_some() { BTreeMap::new() } else { self.packages.clone() },
            ..PythonSpec::default()
        };
        Ok(Eval {
            python: Some(python),
            budget: options.budget.unwrap_or_default(),
            name: self.name.clone(),
            model: self.model.clone(),
            epochs: self.epochs,
            reduce: reductions(&self.reducers),
            limits: Limits { turns: TURNS, time: self.time.unwrap_or(SECONDS), tokens: None, cost: self.cost },
            sandbox: sandboxes.first().cloned().unwrap_or_default(),
            overrides: own.collect(),
            inspect: Some(task),
            ..Eval::default()
        })
    }
}

/// Those that evalq has too, with the mean in place of a first that it lacks. The task's own metrics have them all.
fn reductions(reducers: &[String]) -> Reductions {
    let mut known = reducers.iter().map(|name| Reduce::try_from(name.clone()).ok());
    let first = known.next().flatten().unwrap_or_default();
    match Vec::from_iter([first].into_iter().chain(known.flatten().filter(|other| *other != first))) {
        all if all.len() > 1 => Reductions::Several(all),
        _ => Reductions::One(first),
    }
}
