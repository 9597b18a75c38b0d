//! Fills in `${VAR}`. A task that someone else wrote reads no host variable unless the user names it, and the value of
//! such a one is never read here: the run holds its name, and the worker fills it in.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use evalq_core::diagnostics::excerpt;
use evalq_core::plan::Template;
use indexmap::IndexMap;

use super::literal;
use crate::template::is_template;

/// Stands on both sides of a passed variable's name, in text that is filled in otherwise. No real value can hold it.
const MARK: char = '\0';
const MAX_DEPTH: usize = 20;
/// Over all of a task, since each of a million lines could copy one long value.
const MAX_COPIED_BYTES: usize = 16 << 20;

/// Those of one task.
pub(super) struct Variables<'a> {
    passed: &'a [String],
    used: RefCell<BTreeSet<String>>,
    copied_bytes: Cell<usize>,
}

pub(crate) fn not_passed(name: &str) -> String {
    format!("this reads the host's variable {name}; allow that with --pass-env {name}", name = excerpt(name))
}

/// Text that is filled in, as a value of `env`.
pub(super) fn env_value(text: &str) -> Result<Template, String> {
    if !text.contains(MARK) {
        // The worker leaves a `${` alone only in a template.
        return Ok(if text.contains("${") { super::quoted(text) } else { literal(text) });
    }
    if is_template(text) {
        return Err("evalq does not support `{{` or `{%` beside a passed variable".into());
    }
    let parts = text.split(MARK).enumerate();
    Ok(parts.map(|(n, part)| if n % 2 == 1 { format!("${{{part}}}") } else { part.to_owned() }).collect())
}

/// Text that is filled in, for a place where it is stored as it is.
pub(super) fn plain(text: String) -> Result<String, String> {
    if text.contains(MARK) {
        Err("evalq does not support a passed variable outside `environment`".into())
    } else {
        Ok(text)
    }
}

impl<'a> Variables<'a> {
    pub fn new(passed: &'a [String]) -> Self {
        Self { passed, used: RefCell::default(), copied_bytes: Cell::new(0) }
    }

    fn get(&self, name: &str) -> Option<String> {
        let name = self.passed.iter().find(|passed| *passed == name)?;
        self.used.borrow_mut().insert(name.clone());
        Some(format!("{MARK}{name}{MARK}"))
    }

    pub fn is_passed(&self, name: &str) -> bool {
        self.passed.iter().any(|passed| passed == name)
    }

    pub fn used(&self) -> Vec<String> {
        self.used.borrow().iter().cloned().collect()
    }

    /// In task.toml only a value that is wholly `${VAR}` or `${VAR:-default}` is filled in.
    pub fn whole(&self, text: &str) -> Result<String, String> {
        let Some(inside) = text.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')) else {
            return Ok(text.into());
        };
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        if name.is_empty() || name.contains(['}', ':']) {
            return Ok(text.into());
        }
        self.get(name).or(default.map(str::to_owned)).ok_or_else(|| not_passed(name))
    }

    /// In a Compose file any `$VAR` is. `own` are the variables that Harbor and the task give to Compose.
    pub fn interpolate(&self, text: &str, own: &IndexMap<String, String>) -> Result<String, String> {
        self.fill(text, own, 0)
    }

    fn fill(&self, mut text: &str, own: &IndexMap<String, String>, depth: usize) -> Result<String, String> {
        let name_length =
            |text: &str| text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
        let mut filled = String::new();
        while let Some((before, after)) = text.split_once('$') {
            filled.push_str(before);
            let (reference, rest) = match after.strip_prefix('{') {
                Some(inside) => split_at_closing_brace(inside).ok_or("a `${` is not closed")?,
                None if after.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') => {
                    after.split_at(name_length(after))
                }
                None => {
                    filled.push('$');
                    text = after.strip_prefix('$').unwrap_or(after);
                    continue;
                }
            };
            let (name, modifier) = reference.split_at(name_length(reference));
            let value = own.get(name).cloned().or_else(|| self.get(name));
            self.copied_bytes.update(|bytes| bytes + value.as_ref().map_or(0, String::len));
            if self.copied_bytes.get() > MAX_COPIED_BYTES {
                return Err(format!("the task's variables expand to over {} MiB", MAX_COPIED_BYTES >> 20));
            }
            let value = value.filter(|value| !(modifier.starts_with(':') && value.is_empty()));
            filled.push_str(&match (modifier.trim_start_matches(':').split_at_checked(1), value) {
                _ if depth == MAX_DEPTH => return Err(format!("variables are nested over {MAX_DEPTH} deep")),
                (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => self.fill(other, own, depth + 1)?,
                (Some(("+", _)), None) => String::new(),
                (None | Some(("-" | "?", _)), value) => value.ok_or_else(|| not_passed(name))?,
                _ => return Err(format!("evalq does not support the form `${{{}}}`", excerpt(reference))),
            });
            text = rest;
        }
        Ok(filled + text)
    }
}

/// `text` follows a `${`, and may hold others.
fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let mut open = 1;
    let (end, _) = text.match_indices(['{', '}']).find(|(at, brace)| {
        open += if *brace == "}" { -1 } else { i32::from(text[..*at].ends_with('$')) };
        open == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}
