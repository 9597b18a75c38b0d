//! YAML, JSON and TOML read into one tree, which keeps what a `Value` would lose: where each part stands, keys that
//! are given twice, and numbers as they were typed.

mod json;
mod number;
mod toml;
mod yaml;

use std::borrow::Cow;
use std::path::Path;

use evalq_core::diagnostics::{Diagnostic, Diagnostics};

pub(super) use self::number::Number;
use super::source::Source;

pub(super) const MAX_DIAGNOSTICS: usize = 200;
pub(super) const GIVEN_TWICE: &str = "this key is given twice";
/// Lists and maps inside each other.
pub const MAX_NESTING: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Yaml,
    Json,
    Toml,
}

impl Format {
    pub fn of_path(path: &Path) -> Result<Self, Diagnostics> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("yaml" | "yml") => Ok(Self::Yaml),
            Some("json") => Ok(Self::Json),
            Some("toml") => Ok(Self::Toml),
            Some("csv" | "tsv" | "jsonl" | "parquet" | "gz") => {
                let message = "this is a dataset; give an eval that names it in `dataset`, such as `evalq init` writes";
                Err(Diagnostic::in_file(path.display(), message).into())
            }
            _ => Err(Diagnostic::in_file(path.display(), "the name must end in .yaml, .yml, .json or .toml").into()),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Node<'a> {
    /// A byte offset. For the value of a key, it is the key's.
    pub at: usize,
    pub kind: Kind<'a>,
}

#[derive(Clone, Debug)]
pub(super) enum Kind<'a> {
    Null,
    Text(Cow<'a, str>),
    Bool(Cow<'a, str>),
    Number(Cow<'a, str>),
    List(Vec<Node<'a>>),
    Map(Vec<Entry<'a>>),
}

pub(super) type Entry<'a> = (Cow<'a, str>, Node<'a>);

impl<'a> Kind<'a> {
    /// Spare capacity would be most of a million small rows.
    fn list(mut items: Vec<Node<'a>>) -> Self {
        items.shrink_to_fit();
        Self::List(items)
    }

    fn map(mut entries: Vec<Entry<'a>>) -> Self {
        entries.shrink_to_fit();
        Self::Map(entries)
    }
}

/// Something after which the rest of the file cannot be read.
struct Unreadable {
    at: usize,
    message: String,
}

impl Unreadable {
    fn new(at: usize, message: impl Into<String>) -> Self {
        Self { at, message: message.into() }
    }
}

fn check_nesting(depth: usize, at: usize) -> Result<(), Unreadable> {
    if depth > MAX_NESTING {
        return Err(Unreadable::new(at, format!("lists and maps may be nested at most {MAX_NESTING} deep")));
    }
    Ok(())
}

/// Adds to `diagnostics` those that leave the rest readable.
pub(super) fn read<'a>(
    source: &'a Source,
    format: Format,
    diagnostics: &mut Vec<Diagnostic>,
) -> Result<Node<'a>, Diagnostic> {
    let root = match format {
        _ if source.text.trim().is_empty() => Ok(Node { at: 0, kind: Kind::Null }),
        Format::Yaml => yaml::read(&source.text),
        Format::Json => json::read(&source.text),
        Format::Toml => toml::read(source, diagnostics),
    };
    match root.map_err(|error| source.diagnostic(error.at, &[""; 0], error.message))? {
        Node { at, kind: Kind::Null } => Err(source.diagnostic(at, &[""; 0], "the file is empty")),
        root => Ok(root),
    }
}
