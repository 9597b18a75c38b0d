//! The one validation of an eval. It is pure: the CLI and the coordinator both run it before they touch anything.
//!
//! A file is read into a tree (`document`), fitted to the types' shape (`conform`), and checked for sense (`checks`).

use std::path::Path;
use std::sync::LazyLock;

use evalq_core::diagnostics::Faults;
use evalq_core::plan::ToolEntry;
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::conform::Conformer;
use super::document::Node;
use super::findings::{Findings, Key};
use super::places::Place;
use super::shape::{Shape, schema_of};
use super::source::Source;
use super::{Eval, Format, Places, checks, document, shorthand};

/// The names of the solvers, tools and scorers that a custom binary adds.
#[derive(Clone, Debug, Default)]
pub struct Extensions {
    pub solvers: Vec<String>,
    pub tools: Vec<String>,
    pub scorers: Vec<String>,
}

/// What the command line replaces in the file.
#[derive(Clone, Debug, Default)]
pub struct Flags {
    pub model: Option<String>,
    pub epochs: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Parsed {
    pub eval: Eval,
    pub places: Places,
}

/// Reads an eval, or reports every fault in it. Whether it has a dataset, and what is in it, is not judged here.
pub fn parse(
    file_name: &str,
    bytes: &[u8],
    format: Format,
    flags: &Flags,
    extensions: &Extensions,
) -> Result<Parsed, Faults> {
    static SHAPE: LazyLock<Shape> = LazyLock::new(|| Shape::of(&json_schema()));
    let (mut eval, mut findings) = read::<Eval>(file_name, bytes, format, &SHAPE, shorthand::expand)?;
    if eval.name.trim().is_empty() {
        eval.name = Path::new(file_name).file_stem().unwrap_or_default().to_string_lossy().into_owned();
    }
    eval.model = flags.model.clone().or(eval.model);
    eval.epochs = flags.epochs.unwrap_or(eval.epochs);
    checks::eval(&eval, flags, extensions, &mut findings);
    Ok(Parsed { eval, places: findings.finish()? })
}

/// Reads a map of tools for the library: inline and native entries only.
pub fn parse_library(file_name: &str, bytes: &[u8], format: Format) -> Result<IndexMap<String, ToolEntry>, Faults> {
    let shape = Shape::of(&schema_of::<IndexMap<String, ToolEntry>>());
    let (tools, mut findings) = read(file_name, bytes, format, &shape, shorthand::expand_library)?;
    checks::library(&tools, &mut findings);
    findings.finish().map(|_| tools)
}

/// Reads a file of any shape, such as a Harbor task's, with the places of its keys.
pub(crate) fn read_document(file_name: &str, bytes: &[u8], format: Format) -> Result<(Value, Places), Faults> {
    let (value, findings) = read(file_name, bytes, format, &Shape { anything: true, ..Shape::default() }, |_| {})?;
    Ok((value, findings.finish()?))
}

/// The eval file's JSON Schema, for editors.
pub fn json_schema() -> Value {
    schema_of::<Eval>()
}

/// As much of the file as has the right shape, and the faults of the rest.
fn read<T: DeserializeOwned>(
    file: &str,
    bytes: &[u8],
    format: Format,
    shape: &Shape,
    expand: fn(&mut Node<'_>),
) -> Result<(T, Findings), Faults> {
    let source = Source::decode(file, bytes)?;
    let (mut findings, mut faults) = (Findings::default(), Vec::new());
    let mut root = document::read(&source, format, &mut faults)?;
    expand(&mut root);
    faults.into_iter().for_each(|fault| findings.add(|| fault));
    let place = Place::of(&root);
    let value = Conformer { source: &source, format, findings: &mut findings, path: Vec::new() }.value(root, shape);
    findings.places = Places::new(source, place);
    match value.map(serde_path_to_error::deserialize) {
        Some(Ok(read)) => return Ok((read, findings)),
        // A rule that the schema does not state.
        Some(Err(error)) => {
            let steps = error.path().iter().map(|step| step.to_string().trim_matches(['[', ']']).to_owned());
            findings.refuse(&Key(steps.collect()), error.inner());
        }
        None => {}
    }
    Err(findings.into_faults())
}
