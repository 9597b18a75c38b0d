//! Where each key of an eval stands in its file, for diagnostics that are found after the file was read.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use evalq_core::diagnostics::Diagnostic;
use evalq_core::plan::Plan;

use super::document::{Kind, Node};
use super::source::{Source, key_of};

/// The keys that may hold rows.
const ROW_HOLDERS: [&str; 2] = ["dataset", "fewshot"];

/// Cheap to clone. The default knows no file, and names keys alone.
#[derive(Clone, Default)]
pub struct Places {
    file: Option<Arc<(Source, Place)>>,
    model_is_from_flag: bool,
}

impl Places {
    pub(super) fn new(source: Source, root: Place) -> Self {
        Self { file: Some(Arc::new((source, root))), model_is_from_flag: false }
    }

    /// From now on a fault of the model under test is reported at `--model`.
    pub fn take_model_from_flag(&mut self) {
        self.model_is_from_flag = true;
    }

    /// A diagnostic at `path`, or at its nearest ancestor that is in the file. A list's items are `"0"`, `"1"` and so
    /// on.
    pub fn diagnostic(&self, path: &[impl AsRef<str>], message: impl Display) -> Diagnostic {
        if self.model_is_from_flag && matches!(path, [key] if key.as_ref() == "model") {
            return Diagnostic { key: Some("--model".into()), ..Diagnostic::new(message) };
        }
        match self.file.as_deref() {
            Some((source, root)) => source.diagnostic(root.nearest(path).at, path, message),
            None => Diagnostic { key: key_of(path), ..Diagnostic::new(message) },
        }
    }

    /// The keys that the file itself has in the map at `path`.
    pub(crate) fn keys(&self, path: &[&str]) -> Vec<&str> {
        let root = self.file.as_deref().map(|(_, root)| root);
        let keys = path.iter().fold(root.and_then(Place::keys), |keys, step| keys?.get(*step)?.keys());
        let mut keys = Vec::from_iter(keys.into_iter().flatten());
        keys.sort_by_key(|(_, place)| place.at);
        keys.into_iter().map(|(key, _)| key.as_str()).collect()
    }

    pub(crate) fn has(&self, path: &[&str]) -> bool {
        path.split_last().is_some_and(|(key, holder)| self.keys(holder).contains(key))
    }

    /// A diagnostic at the key that names one of the plan's models.
    pub fn diagnostic_with_model(&self, plan: &Plan, model: &str, message: impl Display) -> Diagnostic {
        let own = plan.overrides.iter().filter_map(|(id, own)| Some((vec!["overrides", id], own.scorers.as_ref()?)));
        let judge = [(Vec::new(), &plan.default_task.scorers)].into_iter().chain(own).find_map(|(key, scorers)| {
            let (name, _) = scorers.iter().find(|(_, scorer)| scorer.model() == Some(model))?;
            Some([key, vec!["scorers", name, "model"]].concat())
        });
        let key = match judge {
            _ if plan.model.as_deref() == Some(model) => vec!["model"],
            Some(key) => key,
            None if plan.inspect.is_some() => Vec::new(),
            None if plan.python.iter().flat_map(|python| &python.models).any(|it| it == model) => {
                vec!["python", "models"]
            }
            None if plan.monitor.as_ref().is_some_and(|monitor| monitor.model == model) => vec!["monitor", "model"],
            None if plan.user.is_some() => vec!["user", "model"],
            None => vec!["solver", "options", "model"],
        };
        self.diagnostic(&key, message)
    }
}

impl fmt::Debug for Places {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Places").finish_non_exhaustive()
    }
}

pub(super) struct Place {
    at: usize,
    inside: Option<Box<Inside>>,
}

enum Inside {
    Items(Vec<Place>),
    Keys(HashMap<String, Place>),
}

impl Place {
    pub fn of(root: &Node<'_>) -> Self {
        Self::of_node(root, 0, false)
    }

    /// A row has a place, and its cells have none: they would be most of a large file.
    fn of_node(node: &Node<'_>, depth: usize, holds_rows: bool) -> Self {
        let inside = match &node.kind {
            Kind::List(rows) if holds_rows => {
                Some(Inside::Items(rows.iter().map(|row| Self { at: row.at, inside: None }).collect()))
            }
            Kind::List(items) => {
                Some(Inside::Items(items.iter().map(|item| Self::of_node(item, depth + 1, false)).collect()))
            }
            Kind::Map(entries) => {
                // Backwards, so that the first of two equal keys stays.
                let keys = entries.iter().rev().map(|(key, value)| {
                    let holds_rows = holds_rows || (depth == 0 && ROW_HOLDERS.contains(&key.as_ref()));
                    (key.to_string(), Self::of_node(value, depth + 1, holds_rows))
                });
                Some(Inside::Keys(keys.collect()))
            }
            _ => None,
        };
        Self { at: node.at, inside: inside.map(Box::new) }
    }

    fn keys(&self) -> Option<&HashMap<String, Self>> {
        if let Inside::Keys(keys) = self.inside.as_deref()? { Some(keys) } else { None }
    }

    fn nearest(&self, path: &[impl AsRef<str>]) -> &Self {
        let child = path.split_first().and_then(|(step, rest)| {
            let child = match self.inside.as_deref()? {
                Inside::Items(items) => items.get(step.as_ref().parse::<usize>().ok()?),
                Inside::Keys(keys) => keys.get(step.as_ref()),
            };
            Some(child?.nearest(rest))
        });
        child.unwrap_or(self)
    }
}
